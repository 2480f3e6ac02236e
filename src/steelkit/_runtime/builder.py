"""The record that an Op's lowering fills in."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.expressions import parameters, to_graph
from steelkit._ir.expr.graph import Graph
from steelkit._ir.expr.trace import Structure
from steelkit._ir.library import Library
from steelkit._ir.problems import MapProblem, Problem
from steelkit._ir.view import Operand, Scalar, Shape, View, by_falling_stride, in_parts, only_views

_Stored = TypeVar("_Stored", View, Scalar)


class Builder:
    """The arrays that a call allocates, in the slots after its arguments, and its Problems."""

    def __init__(self, name: str, library: Library, first_slot: int, out: View | None) -> None:
        self.name = name
        self.library = library
        self.allocations: dict[int, View | None] = {}  # by slot; None if it proved needless
        self.problems: list[Problem] = []
        self.results: list[View] = []  # whole arrays, with their axes in any order
        self.structure: Structure = None  # of the results: a tuple, or one array
        self.frozen: set[int] = set()  # the slots of inputs whose gradients are 0 by definition
        self._first_slot = first_slot
        self._out = out

    def temporary(self, shape: Shape, dtype: DType) -> View:
        view = View.contiguous(self._first_slot + len(self.allocations), dtype, shape)
        self.allocations[view.slot] = view
        return view

    def temporary_like(self, model: View, dtype: DType) -> View:
        """With the model's shape, and its axes in the same order in memory."""
        if model.size == 0:  # its strides tell no order
            return self.temporary(model.shape, dtype)
        return self.temporary_in_order(
            model.shape, dtype, by_falling_stride(range(model.rank), [model])
        )

    def temporary_in_order(self, shape: Shape, dtype: DType, order: Sequence[int]) -> View:
        """`order` has the axes, from the outermost in memory to the innermost."""
        view = self.temporary(tuple(shape[axis] for axis in order), dtype)
        return view.permute(map(order.index, range(len(shape))))

    def placeholder(self, operand: _Stored) -> _Stored:
        """The same layout in a slot that holds nothing, for an operand that will not be read."""
        slot = self._first_slot + len(self.allocations)
        self.allocations[slot] = None
        return replace(operand, slot=slot)

    def shape_alone(self, shape: Shape, dtype: DType) -> View:
        """A row-major array that is never stored."""
        view = self.temporary(shape, dtype)
        self.allocations[view.slot] = None
        return view

    def result(self, shape: Shape, dtype: DType) -> View:
        """The next array to return: the caller's `out`, if there is one."""
        if self._out is None:
            self.results.append(self.temporary(shape, dtype))
        elif (self._out.shape, self._out.dtype) == (shape, dtype):
            self.results.append(self._out)
        else:
            raise ValueError(
                f"out has shape {self._out.shape} and dtype {self._out.dtype}, but the result "
                f"needs shape {shape} and dtype {dtype}"
            )
        return self.results[-1]

    @property
    def allocated_results(self) -> list[View]:
        """The row-major arrays that hold the results, unless `out` does."""
        slots = {result.slot for result in self.results}
        return [x for x in only_views([*self.allocations.values()]) if x.slot in slots]

    @property
    def temporaries(self) -> list[View]:
        slots = {result.slot for result in self.results}
        return [x for x in only_views([*self.allocations.values()]) if x.slot not in slots]

    def axis_order(self, slot: int) -> Shape | None:
        """How to permute a slot's array into the result that it holds; None if there is no need."""
        result = next(result for result in self.results if result.slot == slot)
        [whole] = only_views([self.allocations[slot]])
        if result == whole:
            return None
        ours, its = (by_falling_stride(range(x.rank), [x]) for x in (result, whole))
        return tuple(its[ours.index(axis)] for axis in range(result.rank))

    def map(self, function: Graph, inputs: Sequence[Operand], outputs: Sequence[View]) -> None:
        """Emit outputs = function(inputs), with the inputs broadcast."""
        if outputs[0].size:
            self.problems.append(MapProblem.arranged(function, in_parts(inputs), in_parts(outputs)))

    def copy(self, source: View, target: View) -> None:
        """Converted to the target's dtype."""
        self.map(conversion(source.dtype, target.dtype), [source], [target])

    def clear(self, target: View) -> None:
        if target.size:
            self.problems.append(MapProblem.zeros(target))

    def copied(self, source: View, dtype: DType) -> View:
        """As a new row-major array."""
        copy = self.temporary(source.shape, dtype)
        self.copy(source, copy)
        return copy

    def converted(self, view: View, dtype: DType) -> View:
        """A copy, unless it has that dtype already."""
        return view if view.dtype is dtype else self.copied(view, dtype)

    def flattened(self, view: View, count: int) -> View:
        """With its first `count` axes as one: a copy, where no stride can say that."""
        flat = view.flattened(count) or self.copied(view, view.dtype).flattened(count)
        assert flat is not None
        return replace(flat, is_weak=view.is_weak)

    def with_first_axes_as_one(self, view: View, count: int) -> View:
        """Like `flattened`, but a copy leaves out the repeats along the other axes."""
        stored = view.with_axes([*view.axes()[:count], *view.without_repeats().axes()[count:]])
        flat = self.flattened(stored, count)
        return flat.broadcast_to((flat.shape[0], *view.shape[count:]))


def conversion(source: DType, target: DType) -> Graph:
    pairs = zip(parameters(source.parts), target.parts, strict=True)
    return to_graph([value.to(part) for value, part in pairs])


def has_complex(operands: Iterable[Operand | None]) -> bool:
    return any(operand and operand.dtype.is_complex for operand in operands)


def refuse_complex(operands: Iterable[Operand | None]) -> None:
    for operand in operands:
        if operand and operand.dtype.is_complex:
            raise ValueError(
                f"got {operand.dtype}, but needs real numbers; only dense products, maps, softmax, "
                "most reductions and the scans take complex ones"
            )
