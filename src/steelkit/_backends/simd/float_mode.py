"""The processor's floating-point mode, which each thread has for itself and passes to new ones.

XLA's threads flush subnormals to zero, as do those of `torch.set_flush_denormal`. Kernels must give
the same bits on any thread, so they run in the default mode.
"""

import contextlib
from collections.abc import Iterator

from steelkit._backends.simd.control import when
from steelkit._backends.simd.function import current
from steelkit._backends.simd.memory import Pointer
from steelkit._backends.simd.values import Value, call
from steelkit._ir.dtypes import DType

# The bits that flush subnormals and that choose the rounding, in MXCSR and in FPCR.
_UNUSUAL_ON_X86 = 0xE040
_UNUSUAL_ON_ARM = 0x3C80003
_FLUSH_ON_X86, _FLUSH_ON_ARM = 0x8040, 0x1000000


@contextlib.contextmanager
def default_float_mode() -> Iterator[None]:
    found = _read()
    unusual = found & (_UNUSUAL_ON_X86 if current().target.is_x86 else _UNUSUAL_ON_ARM)
    with when(unusual != 0):
        _write(found - unusual)
    yield
    with when(unusual != 0):
        _write(found)


@contextlib.contextmanager
def flushing_subnormals() -> Iterator[None]:
    """For a kernel that would make many. Intel's cores take a hundred cycles over each."""
    found = _read()
    _write(found | (_FLUSH_ON_X86 if current().target.is_x86 else _FLUSH_ON_ARM))
    yield
    _write(found)


def _read() -> Value:
    if not current().target.is_x86:
        return Value(DType.int64, 1, call("llvm.aarch64.get.fpcr", "i64"))
    cell = Pointer(current().stack_slot("i32"))
    call("llvm.x86.sse.stmxcsr", "void", cell)
    return Value.emit(DType.int32, 1, f"load i32, {cell}")


def _write(mode: Value) -> None:
    if not current().target.is_x86:
        call("llvm.aarch64.set.fpcr", "void", mode)
        return
    cell = Pointer(current().stack_slot("i32"))
    current().statement(f"store {mode}, {cell}")
    call("llvm.x86.sse.ldmxcsr", "void", cell)
