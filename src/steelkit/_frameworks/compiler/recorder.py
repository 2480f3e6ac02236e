"""The Tracer that runs nothing. It lowers each call, and keeps the Problems."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from steelkit import _invariance
from steelkit._frameworks import dispatch
from steelkit._frameworks.arguments import as_array, as_operand, describe, library_name
from steelkit._frameworks.compiler.stand_in import LOST_WRITE, StandIn, Tracer
from steelkit._frameworks.numpy import NUMPY
from steelkit._frameworks.outs import guard_out
from steelkit._ir.dtypes import parse_dtype
from steelkit._ir.expr.trace import restructure
from steelkit._ir.layouts import is_one_to_one, reshaped
from steelkit._ir.library import CPU, Array, Device, Library
from steelkit._ir.problems import MapProblem, Placement, Problem, with_operands
from steelkit._ir.view import Iota, Operand, Scalar, Shape, View, by_falling_stride, in_parts
from steelkit._ops.checks import errors_of
from steelkit._ops.lowering import lower_for_backend
from steelkit._ops.op import OMITTED, Call
from steelkit._ops.rows.ops import Map
from steelkit._runtime.builder import Builder, conversion
from steelkit._runtime.fusion import Node


class Watched(BaseException):
    """The function must run call by call. It is no Exception, which user code might catch."""

    def __init__(self, array: Array = None) -> None:
        self.array = array  # the captured one that a framework is watching, if that is the cause


class Result(NamedTuple):
    slot: int
    shape: Shape  # of the row-major array that is allocated
    order: Shape | None  # in which its axes are returned


class _Value(NamedTuple):
    view: View
    is_copy: bool = False  # it looks like a view of another array, but `reshape` had to copy


class Recorder(Tracer):
    def __init__(self) -> None:
        self.library: Library = NUMPY
        self.device: Device = CPU
        self.slots: list[Any] = []  # the captured arrays and the numbers, and otherwise None
        self.given: dict[int, View] = {}  # by slot: the arguments, and then the captured arrays
        self.not_plain: list[int] = []  # their Views are those of plain copies
        self.temporaries: dict[int, View] = {}
        self.results: list[Result] = []
        self.nodes: list[Node] = []
        self.is_invariant = False  # if any call was made under that setting
        self._known: dict[Hashable, Any] = {}  # the operands for captured arrays and numbers
        self._latest: dict[int, int] = {}  # the new slot of a temporary that was overwritten whole
        self._lowered: dict[Hashable, Builder] = {}  # a model's layers all make the same calls

    def argument(self, array: Array) -> StandIn:
        return self._wrap(self._given(array, None))

    def stand_in(self, array: Any) -> StandIn:
        return self._wrap(self._operand(array))

    def call(self, call: Call) -> Any:
        op, count = call.op, len(call.arrays)
        if self.library.is_watched():  # the function has begun a transform or autocast itself
            raise Watched
        self.is_invariant |= _invariance.is_on()
        with errors_of(op.name):
            # Arrays go first, since they say in which library a list or a number is to be put.
            for x in call.arguments:
                if _is_array(x):
                    self._operand(x)
            given = [self._input(call, at, x) for at, x in enumerate(call.inputs)]
            if not isinstance(op, Map):
                given = [self._forward(x) for x in given]
            local = [x and _in_own_slot(x, at) for at, x in enumerate(given)]
            if (builder := self._lowered.get(key := (op, *local))) is None:
                builder = lower_for_backend(Call(op, local[:count], local[count:]), self.library)
                self._lowered[key] = builder
            results = [*map(self._wrap, self._append(builder, given))]
            if call.out is None:
                return restructure(results, builder.structure)
            self._write_out(call.out, *results)
        return call.out

    def subscript(self, x: StandIn, key: tuple[Any, ...]) -> StandIn:
        """NumPy works out the layout, on an array of bytes that it never reads."""
        view = x.value.view
        whole = as_strided(np.empty((), np.uint8), view.shape, view.strides)
        part = whole[key]
        skipped = NUMPY.address(part) - NUMPY.address(whole) if part.size else 0
        start = view.with_axes([(2, skipped)]).narrow(0, 1, 1)
        return self._wrap(replace(start, shape=part.shape, strides=part.strides), x.value.is_copy)

    def reshape(self, x: StandIn, shape: Shape) -> StandIn:
        shape = np.broadcast_to(False, x.shape).reshape(shape).shape
        if view := reshaped(x.value.view, shape):
            return self._wrap(view, x.value.is_copy)
        copy = self._copied(self._view(x))
        return self._wrap(View.contiguous(copy.slot, copy.dtype, shape), is_copy=True)

    def permute(self, x: StandIn, order: Shape) -> StandIn:
        return self._wrap(x.value.view.permute(order), x.value.is_copy)

    def assign(self, x: StandIn, y: StandIn, rows: StandIn | None = None) -> None:
        if x.value.is_copy:
            raise ValueError(LOST_WRITE)
        source, target = self._view(y), self._view(x)
        with errors_of("compile"):
            guard_out(target)
        if rows is not None:
            self._put(target, source, self._view(rows))
            return
        whole = self.temporaries.get(target.slot)
        if whole and whole.size == target.size:  # so `x += y` fuses as `x = x + y` does
            self._latest[x.value.view.slot] = self._temporary(whole).slot
        self._copy(source, self._view(x), "x[...] = y")

    def draw_seed(self, first: Any, *others: Any) -> None:
        self.own(first)
        if self.library.has_generator:  # which must be asked at each call
            raise Watched

    def result(self, x: Any) -> int:
        """The slot of a new array that holds it when the program ends."""
        view = self._view(self.own(x))
        whole, taken = self.temporaries.get(view.slot), [each.slot for each in self.results]
        is_whole = whole and 0 < whole.size == view.size and is_one_to_one(view)
        if not is_whole or view.slot in taken:
            view = self._copied(view)
        order = by_falling_stride(range(view.rank), [view])
        if view.size == 0 or view.strides == View.contiguous(0, view.dtype, view.shape).strides:
            self.results.append(Result(view.slot, view.shape, None))
        else:
            shape, back = view.permute(order).shape, tuple(map(order.index, range(view.rank)))
            self.results.append(Result(view.slot, shape, back))
        return view.slot

    # Operands.

    def _wrap(self, view: View, is_copy: bool = False) -> StandIn:
        return StandIn(self, _Value(view, is_copy), view.shape, self.library.dtype(view.dtype))

    def _view(self, x: StandIn) -> View:
        view: View = x.value.view
        return view.in_slot(self._latest[view.slot]) if view.slot in self._latest else view

    def _input(self, call: Call, at: int, x: Any) -> Any:
        if x is OMITTED:
            return None
        if at < len(call.arrays) or isinstance(x, StandIn):
            return self._operand(x)
        if isinstance(x, complex):
            dtypes = [parse_dtype(y.dtype) if _is_array(y) else None for y in call.inputs]
            return self._operand(call.op.complex_number_dtype(dtypes).numpy.type(x))
        x = x if _is_array(x) else as_operand(x, self.library, self.device)
        if type(x) not in (bool, int, float):
            return self._operand(x)
        if (key := repr(x)) not in self._known:
            self._known[key] = describe(x, len(self.slots), self.library)
            self.slots.append(x)
        return self._known[key]

    def _operand(self, x: Any) -> View:
        if isinstance(x, StandIn):
            return self._view(self.own(x))
        array = x if _is_array(x) else as_array(x, self.library, self.device)
        if id(array) not in self._known:  # its slot keeps it alive
            self._known[id(array)] = self._given(array, array)
        return self._known[id(array)]  # type: ignore[no-any-return]

    def _given(self, array: Array, kept: Array) -> View:
        library = dispatch.adapter_of(array)
        if library.is_watched(array):
            raise Watched(array)
        library.check(array)
        place = library, library.device(array)
        if self.given and place != (self.library, self.device):
            found = f"{self.library.mention(self.device)} and {library.mention(place[1])}"
            raise ValueError(f"got {found}; all arrays must be of one library and on one device")
        (self.library, self.device), slot = place, len(self.slots)
        if not library.is_plain(array):
            self.not_plain.append(slot)
            array = library.plain_copy(array)
        self.slots.append(kept)
        self.given[slot] = describe(array, slot, library)  # type: ignore[assignment]
        return self.given[slot]

    def _temporary(self, like: View) -> View:
        view = View.contiguous(len(self.slots), like.dtype, like.shape)
        self.slots.append(None)
        self.temporaries[view.slot] = view
        return view

    def _forward(self, x: Any) -> Any:
        """On a GPU only a map can step backward."""
        return self._copied(x) if isinstance(x, View) and min(x.strides, default=0) < 0 else x

    # Problems.

    def _append(self, builder: Builder, given: Sequence[Any]) -> list[View]:
        """A call's Problems and results, moved from its own slots to the program's."""
        bases = [*given]
        for view in builder.allocations.values():
            bases.append(view and self._temporary(view))
            if view is None:  # a slot that holds nothing
                bases[-1] = Scalar(len(self.slots), parse_dtype(bool))
                self.slots.append(None)

        def moved(x: Any) -> Any:
            if isinstance(x, Iota):
                return x
            base = bases[x.slot]
            if isinstance(x, View) and isinstance(base, View):
                return x.in_slot(base.slot, base.offset_bytes // x.dtype.itemsize)
            return replace(x, slot=base.slot)

        for problem in builder.problems:
            self._emit(with_operands(problem, moved, Operand), builder.name)
        return [*map(moved, builder.results)]

    def _emit(self, problem: Problem, name: str) -> None:
        self.nodes.append(Node(problem, (name,)))

    def _copy(
        self, source: View, target: View, name: str, placement: Placement | None = None
    ) -> None:
        if target.size:
            function = conversion(source.dtype, target.dtype)
            parts = in_parts([source]), in_parts([target])
            self._emit(MapProblem.arranged(function, *parts, placement), name)

    def _copied(self, view: View) -> View:
        copy = self._temporary(view)
        self._copy(view, copy, "copy")
        return copy

    def _put(self, target: View, source: View, rows: View) -> None:
        row = target.axes()[1:]
        first = target.with_axes([*((size, 0) for size in rows.shape), *row])
        rows = rows.with_axes([*rows.axes(), *((size, 0) for size, _ in row)])
        self._copy(source, first, "x[indices] = y", Placement(rows, target.as_real()))

    def _write_out(self, out: Any, result: StandIn) -> None:
        if not (_is_array(out) and self.library.is_mutable):
            raise TypeError(f"out must be a NumPy, PyTorch or CuPy array, not {type(out).__name__}")
        target = self.own(out)
        if (target.shape, target.dtype) != (result.shape, result.dtype):
            raise ValueError(
                f"out has shape {target.shape} and dtype {target.dtype}, but the result needs "
                f"shape {result.shape} and dtype {result.dtype}"
            )
        self.assign(target, result)


def _is_array(x: Any) -> bool:
    return isinstance(x, StandIn) or library_name(type(x)) is not None


def _in_own_slot(x: View | Scalar, slot: int) -> View | Scalar:
    """As a call outside a program would see it."""
    return x.in_slot(slot, -x.offset) if isinstance(x, View) else replace(x, slot=slot)
