"""Calls on JAX and MLX arrays, whose signatures do not show whether they are being traced."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from steelkit._frameworks.arguments import without_arrays
from steelkit._ops.checks import errors_of
from steelkit._ops.op import Call


class Runner(ABC):
    """Cached in place of a Program, to ask the framework at every call."""

    def __init__(self, call: Call) -> None:
        self._call = without_arrays(call)
        self._compute: Callable[[list[Any]], Any] | None = None

    def run(self, inputs: list[Any]) -> Any:
        if traced := self.traced_among(inputs):
            return self.record(self._call.with_inputs(inputs), traced)
        return self.compute(inputs)

    def compute(self, inputs: list[Any]) -> Any:
        """A call that is only ever differentiated does not come here, and so compiles nothing."""
        if self._compute is None:
            with errors_of(self._call.op.name):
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
