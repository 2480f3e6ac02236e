"""Plans for a ProductProblem: `dense`, `masked`, `packed` or `segmented`.

Each of those chooses between a portable kernel and the one for Hopper.
"""
