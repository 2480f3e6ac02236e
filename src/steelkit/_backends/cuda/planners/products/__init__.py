"""Plans for a ProductProblem.

Each schedule has a planner: `dense`, `masked` or `segmented`. It turns the product the best way
round, makes the lists that the kernel follows, and passes it to `gemm`. That picks the kernel and
its tiles. What planners know of an operand's format is in `loaders`.
"""
