"""A small typed language in which native code reads as Python, and its compiler.

The CPU's kernels are written in it, and so are the routines that start a call on any device.

Running a kernel's Python body *emits* it as LLVM IR. So `for i in range(4)` unrolls and `if`
specialises, while `for i in loop(0, n)` and `with when(condition)` happen at run time.
"""
