"""Plans for a ProductProblem.

Each schedule has a planner: `dense`, `masked` or `segmented`. It transposes the product if that
helps, makes the lists that the kernel follows, and passes it to `gemm`, which picks the kernel and
its tiles. What planners know of an operand's format is in `loaders`.
"""
