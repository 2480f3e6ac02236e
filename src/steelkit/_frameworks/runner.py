"""Calls on JAX and MLX arrays, whose signatures do not show whether they are being traced."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

from steelkit._ir.dtypes import DType
from steelkit._ir.library import Device, Library
from steelkit._ir.view import View, only_views
from steelkit._ops.op import Call, Op
from steelkit._runtime.cache import MAX_SIGNATURES
from steelkit._sizes import deferred


@functools.lru_cache(maxsize=MAX_SIGNATURES)
def _once(make: Callable[..., Any], *arguments: Any) -> Any:
    return make(*arguments)


class Runner(ABC):
    """Cached in place of a Program, to ask the framework at every call."""

    @classmethod
    def make(cls, call: Call, library: Library, device: Device) -> Self:
        """For `kept_for`. Each signature needs its own, since that keeps what it has prepared."""
        dtypes = tuple(x.dtype if isinstance(x, View) else None for x in call.inputs)

        def make(options: tuple[Any, ...], layouts: Any) -> Runner:
            return cls(kind(*options), count, dtypes)

        kind, options, count = type(call.op), (*call.op.options().values(),), len(call.arrays)
        layouts = tuple((x.shape, x.strides) for x in only_views(call.inputs))
        return deferred(_once, make, options, layouts)  # type: ignore[no-any-return]

    def __init__(self, op: Op, array_count: int, dtypes: Sequence[DType | None]) -> None:
        self._call, self.dtypes = Call(op, [None] * array_count), dtypes  # of the arrays
        self._compute: Callable[[list[Any]], Any] | None = None

    def run(self, inputs: list[Any]) -> Any:
        if traced := self.traced_among(inputs):
            return self.record(self._call.with_inputs(inputs), traced)
        return self.compute(inputs)

    def compute(self, inputs: list[Any]) -> Any:
        """A call that is only ever differentiated does not come here, and so compiles nothing."""
        if self._compute is None:
            self._compute = self.prepare(self._call.with_inputs(inputs))
        return self._compute(inputs)

    @abstractmethod
    def traced_among(self, inputs: list[Any]) -> tuple[int, ...]:
        """The places of the inputs that a transform is following."""

    @abstractmethod
    def record(self, call: Call, traced: tuple[int, ...]) -> Any:
        """Run the Call as a function whose gradient the framework has been given."""

    @abstractmethod
    def prepare(self, call: Call) -> Callable[[list[Any]], Any]:
        """A function from the inputs of any Call with this one's signature to its results."""
