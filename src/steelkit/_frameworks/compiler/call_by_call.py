"""The Tracer whose stand-ins hold the real arrays, so that a framework sees every call.

torch.compile traces this file.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from steelkit._frameworks import dispatch
from steelkit._frameworks.compiler.stand_in import LOST_WRITE, StandIn, Tracer, check_untouched
from steelkit._frameworks.compiler.trees import is_array, leaves_of, map_leaves
from steelkit._ir.library import Array, Library
from steelkit._ir.view import Shape
from steelkit._ops.op import Call


def run(library: Library, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    tracer = CallByCall(library)
    given = map_leaves(lambda x: tracer.stand_in(x) if is_array(x) else x, (arguments, keywords))
    leaves, dispatch.thread.tracer = leaves_of(given), tracer
    try:
        found = function(*given[0], **given[1])
        check_untouched(given, leaves)
        return map_leaves(lambda x: tracer.result(x) if is_array(x) else x, found)
    finally:
        dispatch.thread.tracer = None


class _Value(NamedTuple):
    array: Array
    reshapes: tuple[tuple[Array, Shape], ...] = ()  # on the way here. Any of them may have copied.
    is_reversed: bool = False  # which PyTorch does by a copy


class CallByCall(Tracer):
    def __init__(self, library: Library) -> None:
        self.library = library
        self._new: list[StandIn] = []  # the last call's results, unless they have been returned

    def stand_in(self, array: Any) -> StandIn:
        return self._wrap(_Value(array))

    def call(self, call: Call) -> Any:
        out = self._array(call.out)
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
        array, reshapes, is_reversed = x.value
        is_reversed = is_reversed or any(isinstance(y, slice) and (y.step or 1) < 0 for y in key)
        return self._wrap(_Value(self.library.subscript(array, key), reshapes, is_reversed))

    def reshape(self, x: StandIn, shape: Shape) -> StandIn:
        array, reshapes, is_reversed = x.value
        return self._wrap(_Value(array.reshape(shape), (*reshapes, (array, shape)), is_reversed))

    def permute(self, x: StandIn, order: Shape) -> StandIn:
        array, reshapes, is_reversed = x.value
        return self._wrap(_Value(self.library.permute(array, order), reshapes, is_reversed))

    def assign(self, x: StandIn, y: StandIn, rows: StandIn | None = None) -> None:
        target, reshapes, is_reversed = x.value
        if is_reversed:
            raise ValueError(
                "compile: under a framework's transform, a slice with a negative step cannot be "
                "written to; reverse what is written instead"
            )
        if not all(self.library.can_view(array, shape) for array, shape in reshapes):
            raise ValueError(LOST_WRITE)
        if rows is None:
            self.library.assign(target, y.value.array)
        else:
            self.library.put(target, rows.value.array, y.value.array)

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

    def _array(self, x: Any) -> Any:
        return self.own(x).value.array if isinstance(x, StandIn) else x
