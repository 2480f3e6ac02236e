"""The Tracer whose stand-ins hold the real arrays, so that a framework sees every call.

torch.compile traces this file.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from steelkit._frameworks import dispatch
from steelkit._frameworks.compiler.stand_in import LOST_WRITE, StandIn, Tracer, run_user_code
from steelkit._frameworks.compiler.trees import is_array, leaves_of, map_leaves
from steelkit._ir.library import Array, Library
from steelkit._ir.view import Shape
from steelkit._ops.op import Call


def run(library: Library, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    tracer = CallByCall(library)
    given = map_leaves(lambda x: tracer.stand_in(x) if is_array(x) else x, (arguments, keywords))
    dispatch.thread.tracer = tracer
    try:
        found = run_user_code(function, given)
        return map_leaves(lambda x: tracer.result(x) if is_array(x) else x, found)
    finally:
        dispatch.thread.tracer = None


class _Value(NamedTuple):
    array: Array
    reshapes: tuple[tuple[Array, Shape], ...] = ()  # on the way here. Any of them may have copied.
    # PyTorch reverses by a copy, which is made again at each use so that it shows later writes.
    reversal: tuple[Array, tuple[tuple[str, Any], ...]] | None = None  # an array, and the steps


class CallByCall(Tracer):
    def __init__(self, library: Library) -> None:
        self.library = library
        self._new: list[StandIn] = []  # the last call's results, unless they have been returned

    def stand_in(self, array: Any) -> StandIn:
        return self._wrap(_Value(array))

    def call(self, call: Call) -> Any:
        out = self._target(call.out) if isinstance(call.out, StandIn) else call.out
        given = call.with_inputs([self._array(x) for x in [*call.arrays, *call.operands]])
        dispatch.thread.tracer = None  # a framework may make calls of its own
        try:
            found = dispatch.run(Call(given.op, given.arrays, given.operands, out))
        finally:
            dispatch.thread.tracer = self
        if out is not None:
            return call.out
        results = map_leaves(self.stand_in, found)
        self._new = leaves_of(results)
        return results

    def subscript(self, x: StandIn, key: tuple[Any, ...]) -> StandIn:
        array, reshapes, reversal = x.value
        if reversal is None and any(isinstance(y, slice) and (y.step or 1) < 0 for y in key):
            reversal = array, ()
        return self._viewed(_Value(array, reshapes, reversal), "subscript", key)

    def reshape(self, x: StandIn, shape: Shape) -> StandIn:
        array, reshapes, reversal = x.value
        return self._viewed(_Value(array, (*reshapes, (array, shape)), reversal), "reshape", shape)

    def permute(self, x: StandIn, order: Shape) -> StandIn:
        return self._viewed(x.value, "permute", order)

    def assign(self, x: StandIn, y: StandIn, rows: StandIn | None = None) -> None:
        if rows is None:
            self.library.assign(self._target(x), y.value.array)
        else:
            self.library.put(self._target(x), rows.value.array, y.value.array)

    def before_write(self, x: StandIn) -> StandIn:
        """Autograd may save the old values."""
        return x.astype(x.dtype) if self.library.is_mutable else x

    def draw_seed(self, first: Any, *others: Any) -> Any:
        return dispatch.seed_for(*[self._array(x) for x in (first, *others)])

    def result(self, x: Any) -> Array:
        """An array of its own."""
        if not any(x is new for new in self._new):
            x = self.own(x).astype(x.dtype)
        self._new = [new for new in self._new if new is not x]
        return x.value.array

    def _wrap(self, value: _Value) -> StandIn:
        return StandIn(self, value, tuple(value.array.shape), value.array.dtype)

    def _viewed(self, value: _Value, how: str, argument: Any) -> StandIn:
        array, reshapes, reversal = value
        if reversal is not None:
            reversal = reversal[0], (*reversal[1], (how, argument))
        return self._wrap(_Value(self._step(array, how, argument), reshapes, reversal))

    def _step(self, array: Array, how: str, argument: Any) -> Array:
        if how == "reshape":
            return array.reshape(argument)
        return getattr(self.library, how)(array, argument)

    def _array(self, x: Any) -> Any:
        if not isinstance(x, StandIn):
            return x
        array, steps = self.own(x).value.reversal or (x.value.array, ())
        for how, argument in steps:
            array = self._step(array, how, argument)
        return array

    def _target(self, x: StandIn) -> Array:
        array, reshapes, reversal = self.own(x).value
        if not self.library.is_mutable:  # which the call refuses
            return array
        if reversal is not None:
            raise ValueError(
                "compile: under a framework's transform, a slice with a negative step cannot be "
                "written to; reverse what is written instead"
            )
        if not all(self.library.can_view(whole, shape) for whole, shape in reshapes):
            raise ValueError(LOST_WRITE)
        return array
