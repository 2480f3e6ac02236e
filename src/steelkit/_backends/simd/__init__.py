"""A small typed language in which CPU kernels read as Python, and what compiles and runs it.

Running a kernel's Python body *emits* it as LLVM IR. So `for i in range(4)` unrolls and `if`
specialises, while `for i in loop(0, n)` and `with when(condition)` happen at run time.
"""
