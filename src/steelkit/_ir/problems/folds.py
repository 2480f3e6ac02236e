"""Reductions and scans, and the operator that they share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.expressions import constant, parameters, to_graph
from steelkit._ir.expr.graph import Graph, identity_graph
from steelkit._ir.view import (
    Layout,
    Operand,
    Shape,
    View,
    by_falling_stride,
    merge_axes,
    only_views,
)


@dataclass(frozen=True)
class Fold:
    """The operator of a reduction or scan. Its *carry* is a tuple of values, never halves."""

    prologue: Graph  # one element of each input -> carry
    combine: Graph  # the earlier carry, then the later -> carry
    identity: Graph  # nothing -> carry
    epilogue: Graph  # carry -> one element of each output
    commutes: bool = True  # if not, a reduction must keep its elements in order

    @property
    def carry(self) -> tuple[DType, ...]:
        return self.identity.output_dtypes

    @classmethod
    def sum_of(cls, terms: Graph, dtype: DType) -> "Fold":
        """The sum of what a Graph gives, stored as `dtype`."""
        [carry] = terms.output_dtypes
        x, y = parameters([carry, carry])
        return cls(
            terms, to_graph([x + y]), to_graph([constant(0, carry)]), to_graph([x.to(dtype)])
        )

    def to_carries(self) -> "Fold":
        """Without its epilogue, for a first pass that stores carries."""
        return replace(self, epilogue=identity_graph(self.carry))

    def from_carries(self) -> "Fold":
        """Without its prologue, for a later pass that reads carries."""
        return replace(self, prologue=identity_graph(self.carry))


@dataclass(frozen=True)
class ReduceProblem:
    """outputs = epilogue(the combination of prologue(inputs) over the reduced axes).

    All Views have one shape: `kept_rank` kept axes, then the reduced ones, along which the outputs
    have stride 0. Each group has at least one axis, and is sorted by the inputs' strides, largest
    first. If the fold does not commute, the reduced axes are not sorted, and count row-major.
    """

    fold: Fold
    inputs: tuple[Operand, ...]
    outputs: tuple[View, ...]
    kept_rank: int
    operands: tuple[Operand, ...] = ()  # of the epilogue, after the carry; only in a back end

    @classmethod
    def arranged(
        cls,
        fold: Fold,
        inputs: Sequence[Operand],
        outputs: Sequence[View],
        shape: Shape,
        reduced: Sequence[int],
    ) -> "ReduceProblem":
        """From arrays that broadcast to `shape`, with the axes in any order."""
        return cls(fold, *kept_then_reduced(inputs, outputs, shape, reduced, fold.commutes))

    def second_pass(self, partials: tuple[View, ...]) -> "ReduceProblem":
        """Reduces the carries of a first pass, which have the kept axes and then the splits."""

        def resized(x: Any) -> Any:
            if not isinstance(x, Layout):
                return x
            return x.with_axes([*x.axes()[: self.kept_rank], (partials[0].shape[-1], 0)])

        outputs, operands = tuple(map(resized, self.outputs)), tuple(map(resized, self.operands))
        return ReduceProblem(self.fold.from_carries(), partials, outputs, self.kept_rank, operands)

    def first_pass(self) -> "ReduceProblem":
        """For a kernel that is given arrays for the carries."""
        return replace(self, fold=self.fold.to_carries(), operands=())

    @property
    def kept_shape(self) -> Shape:
        return self.outputs[0].shape[: self.kept_rank]

    @property
    def reduced_shape(self) -> Shape:
        return self.outputs[0].shape[self.kept_rank :]

    @property
    def length(self) -> int:
        return math.prod(self.reduced_shape)


def kept_then_reduced(
    inputs: Sequence[Operand],
    outputs: Sequence[View],
    shape: Shape,
    reduced: Sequence[int],
    commutes: bool = True,
) -> tuple[tuple[Operand, ...], tuple[View, ...], int]:
    """With the axes of a ReduceProblem; and how many of those are kept."""
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    order = by_falling_stride(kept, inputs)
    order += by_falling_stride(reduced, inputs) if commutes else reduced
    operands = [operand.broadcast_to(shape).permute(order) for operand in (*inputs, *outputs)]
    operands = merge_axes(operands, len(kept), len(shape))
    reduced_rank = only_views(operands)[0].rank - len(kept)
    operands = merge_axes(operands, 0, len(kept))
    outputs = only_views(operands[len(inputs) :])
    return tuple(operands[: len(inputs)]), outputs, outputs[0].rank - reduced_rank


@dataclass(frozen=True)
class ScanProblem:
    """outputs[t] = epilogue(seed(initial) combined in order with prologue(inputs[0..t])).

    The epilogue also takes operands[t], after the carry.
    All Views have one shape. First come one or more kept axes, sorted by the first output's
    strides, largest first. The last axis is scanned, and `initial` has stride 0 along it.
    """

    fold: Fold
    inputs: tuple[Operand, ...]
    outputs: tuple[View, ...]
    seed: Graph  # one element of each of `initial` -> carry; the identity if there are none
    initial: tuple[Operand, ...]
    reverse: bool  # t counts down from the last index
    inclusive: bool  # if not, outputs[t] leaves out inputs[t]
    operands: tuple[Operand, ...] = ()

    def arranged(self, axis: int) -> "ScanProblem":
        """From a Problem that scans `axis`, with the others in any order."""
        others = [other for other in range(self.outputs[0].rank) if other != axis]
        order = [*by_falling_stride(others, self.outputs), axis]
        groups = self.inputs, self.initial, self.operands, self.outputs
        ordered = [operand.permute(order) for group in groups for operand in group]
        merged = iter(merge_axes(ordered, 0, len(others)))
        inputs, initial, operands, outputs = (tuple(islice(merged, len(x))) for x in groups)
        return replace(
            self, inputs=inputs, initial=initial, operands=operands, outputs=only_views(outputs)
        )

    @property
    def streams(self) -> tuple[Operand, ...]:
        """The operands that are read or written at every step."""
        return *self.inputs, *self.operands, *self.outputs

    @property
    def kept_shape(self) -> Shape:
        return self.outputs[0].shape[:-1]

    @property
    def length(self) -> int:
        return self.outputs[0].shape[-1]
