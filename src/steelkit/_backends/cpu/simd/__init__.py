"""A small typed language in which CPU kernels read as Python, and what compiles and runs it.

Running a kernel's Python body *emits* it as LLVM IR. So `for i in range(4)` unrolls and `if`
specialises, while `for i in loop(0, n)` and `with when(condition)` happen at run time.
"""

from steelkit._backends.cpu.simd.control import Lanes, loop, loop_while, unravel, vectors, when
from steelkit._backends.cpu.simd.graphs import Partial, apply
from steelkit._backends.cpu.simd.interrupts import checkpoint
from steelkit._backends.cpu.simd.launch import Launch, kernel
from steelkit._backends.cpu.simd.memory import Place, Source, Table, Tensor, scratch
from steelkit._backends.cpu.simd.values import (
    Index,
    Value,
    Variable,
    constant,
    fma,
    larger,
    smaller,
    where,
)

__all__ = [
    "Index",
    "Lanes",
    "Launch",
    "Partial",
    "Place",
    "Source",
    "Table",
    "Tensor",
    "Value",
    "Variable",
    "apply",
    "checkpoint",
    "constant",
    "fma",
    "kernel",
    "larger",
    "loop",
    "loop_while",
    "scratch",
    "smaller",
    "unravel",
    "vectors",
    "when",
    "where",
]
