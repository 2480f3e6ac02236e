"""The LLVM function being emitted, as text."""

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from steelkit._backends.simd.target import CACHE_LINE_BYTES, Target
from steelkit._integers import round_up

_current: ContextVar["Function"] = ContextVar("function")


class Function:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.scratch_bytes = 0
        self.declarations: set[str] = set()
        self.subroutines: dict[str, str] = {}  # the definition of each, by name
        self._stack_slots: list[str] = []
        self._body: list[str] = []
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def emitting(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def statement(self, text: str) -> None:
        self._body.append(text)

    def instruction(self, text: str) -> str:
        """Emit an instruction, and return the name of its result."""
        name = f"%v{next(self._numbers)}"
        self._body.append(f"{name} = {text}")
        return name

    def stack_slot(self, llvm_type: str) -> str:
        name = f"%slot{next(self._numbers)}"
        self._stack_slots.append(f"{name} = alloca {llvm_type}")
        return name

    def reserve_scratch(self, size: int) -> str:
        """The name of a pointer to so many bytes, in cache lines of their own."""
        name = self.instruction(f"getelementptr i8, ptr %scratch, i64 {self.scratch_bytes}")
        self.scratch_bytes += round_up(size, CACHE_LINE_BYTES)
        return name

    def label(self, purpose: str) -> str:
        return f"{purpose}{next(self._numbers)}"

    def module(self, name: str, parameters: str, result: Any = None) -> str:
        """The finished IR. A `result` is the Value to return."""
        own = self.definition(name, parameters, result)
        return "\n".join([own, *self.subroutines.values(), *sorted(self.declarations)])

    def definition(self, name: str, parameters: str, result: Any) -> str:
        returns, end = ("void", "void") if result is None else (result.type, result)
        head = f"define {returns} @{name}({parameters}) nounwind {{"
        return "\n".join([head, *self._stack_slots, *self._body, f"ret {end}", "}"])


def current() -> Function:
    return _current.get()
