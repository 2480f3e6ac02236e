"""Matrix products, and the schedules that choose which of their tiles are computed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from steelkit._integers import ceil_div, clamp, round_up
from steelkit._ir.dtypes import DType, deciding
from steelkit._ir.expr.expressions import parameters, to_graph
from steelkit._ir.expr.graph import Graph, identity_graph
from steelkit._ir.formats import Format
from steelkit._ir.problems.folds import Fold, ReduceProblem
from steelkit._ir.problems.indexing import Groups
from steelkit._ir.problems.maps import MapProblem
from steelkit._ir.view import Operand, Shape, View, in_parts
from steelkit._sizes import at_least

# A chunk has as many rows as K is long, or else passes over `b` would cost more than its product.
_CHUNK_ROWS = 256, 2048
_CHUNK_ELEMENTS = 1 << 24, 1 << 28
_CHUNK_ROW_UNIT = 128

SCALED_BLOCK = 128


@dataclass(frozen=True)
class BlockMasks:
    """One value for each square block of a product's matrices; at least one mask is present.

    A pair of blocks is multiplied only if its `lhs`, `rhs` and `out` values are all nonzero (NaN
    is), and is scaled by all three. Where nothing is multiplied, the product is 0.
    """

    block_size: int  # 32, 64 or 128
    out: View | None  # (*batch, m blocks, n blocks)
    lhs: View | None  # (*batch, m blocks, k blocks)
    rhs: View | None  # (*batch, k blocks, n blocks)

    def transpose(self) -> "BlockMasks":
        swapped = (mask and mask.transpose() for mask in (self.out, self.rhs, self.lhs))
        return BlockMasks(self.block_size, *swapped)


@dataclass(frozen=True)
class Segments:
    """For each member of a product's one batch axis, the range of m, n or k that it takes.

    The two matrices that have this axis are broadcast along the batch. So along m, the ranges of
    rows of one `a` meet different matrices of `b`, and rows of `out` in no range are not written.
    Along k, an empty range gives zeros.

    A user's ranges are not trusted. One that leaves the axis, or along m or n overlaps another, is
    a ValueError on the CPU. A GPU gives NaN for what it covers, or for the overlap. One that ends
    before it starts is empty.

    With `groups`, a void step is NaN along m or n, and is left out along k. If a key falls, all the
    members' results are NaN. Sparse groups leave the members that have no range unwritten.
    """

    axis: Literal["m", "n", "k"]
    bounds: View  # (ranges, 2), of any integer dtype: a start and a stop
    unit: int = 1  # the elements of m, n or k that a step of the bounds stands for
    groups: Groups | None = None  # if the bounds are theirs

    @property
    def is_sparse(self) -> bool:
        return self.groups is not None and self.groups.is_sparse

    def transpose(self) -> "Segments":
        return replace(self, axis="k" if self.axis == "k" else "n" if self.axis == "m" else "m")


Schedule: TypeAlias = BlockMasks | Segments | None  # None is dense: every tile, over all of K


@dataclass(frozen=True)
class BlockScales:
    """The float32 scales of a dense product's factors, for each SCALED_BLOCK along K."""

    a: View  # (*batch, m, k blocks)
    b: View  # (*batch, k blocks, n / columns)
    columns: int  # that share a scale: 1 or SCALED_BLOCK


@dataclass(frozen=True)
class Totals:
    """The end of a product whose rows are folded."""

    fold: Fold  # from carries, which the product's epilogue gives
    outputs: tuple[View, ...]  # shaped like the product, with stride 0 along n


@dataclass(frozen=True)
class ProductProblem:
    """out, *others = epilogue(a @ b, *operands). All Views share one or more leading batch axes.

    `a` and `b` may have any two dtypes of which at least one is a float. In a dense product,
    both may also be 8-bit integers. Any format goes with any schedule. With segments, the
    epilogue only rounds.

    With `totals`, `out` has only a shape, and is in a slot that holds nothing. The product is then
    dense, and `b` has no format.
    """

    a: View  # (*batch, m, k)
    b: View  # (*batch, k, n)
    out: View  # (*batch, m, n)
    accumulator: DType  # float32, float64 or for integers int32: the epilogue's first input
    epilogue: Graph
    operands: tuple[Operand, ...]  # shaped like out
    allow_tf32: bool = False
    b_format: Format | None = None  # then `a` is a float
    schedule: Schedule = None
    others: tuple[View, ...] = ()  # shaped like out
    totals: Totals | None = None
    allow_int8: bool = False  # with a format: whether `a` may be rounded to 8 bits, in groups
    scales: BlockScales | None = None

    @property
    def has_plain_factors(self) -> bool:
        """Whether `a` and `b` hold their values as they are. Only then can they be exchanged:
        a format is `b`'s alone, and the two sides' scales differ in shape.
        """
        return self.b_format is None and self.scales is None

    @property
    def masks(self) -> BlockMasks | None:
        return self.schedule if isinstance(self.schedule, BlockMasks) else None

    @property
    def segments(self) -> Segments | None:
        return self.schedule if isinstance(self.schedule, Segments) else None

    @property
    def outputs(self) -> tuple[View, ...]:
        return self.totals.outputs if self.totals else (self.out, *self.others)

    @property
    def batch_shape(self) -> Shape:
        return self.out.shape[:-2]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """m, n and k."""
        return self.out.shape[-2], self.out.shape[-1], self.a.shape[-1]

    @property
    def segmented_axis(self) -> Literal["m", "n", "k", ""]:
        return self.segments.axis if self.segments else ""

    @property
    def gradient_dtype(self) -> DType:
        """Beside matrices of one half, a gradient is rounded to it, for the tensor cores."""
        factors = self.a, self.b, *(self.b_format.arrays if self.b_format else ())
        floats = deciding([x.dtype for x in factors if x.dtype.is_float])
        first, *others = {*floats} or {self.accumulator}
        return first if not others and first.widened is self.accumulator else self.accumulator

    def transpose(self) -> "ProductProblem":
        """The same work, stated as out.T = b.T @ a.T."""
        assert self.has_plain_factors and self.totals is None
        return replace(
            self.with_each_like_out(lambda x: x.transpose()),
            a=self.b.transpose(),
            b=self.a.transpose(),
            schedule=self.schedule and self.schedule.transpose(),
        )

    def with_each_like_out(self, change: Callable[[Any], Any]) -> "ProductProblem":
        """With `change` applied to `out`, the operands and the other outputs, in that order."""
        out, operands = change(self.out), tuple(map(change, self.operands))
        others, totals = tuple(map(change, self.others)), self.totals
        totals = totals and replace(totals, outputs=tuple(map(change, totals.outputs)))
        return replace(self, out=out, operands=operands, others=others, totals=totals)

    def giving(self, numbers: Sequence[int]) -> "ProductProblem":
        """With only these of its outputs, in this order. It has no totals."""
        out, *others = (self.outputs[number] for number in numbers)
        epilogue = self.epilogue.giving([self.epilogue.outputs[number] for number in numbers])
        return replace(self, out=out, others=tuple(others), epilogue=epilogue)

    def into(self, product: View) -> "ProductProblem":
        """Storing the plain sums."""
        unchanged = identity_graph([product.dtype])
        return replace(self, out=product, epilogue=unchanged, operands=(), others=(), totals=None)

    def like(self, a: View, b: View, out: View) -> "ProductProblem":
        """Of other matrices, and with no epilogue."""
        [sums] = parameters([self.accumulator])
        rounding = to_graph([sums.to(out.dtype)])
        return replace(self.into(out), a=a, b=b, epilogue=rounding, allow_int8=False)

    def from_stored(self, product: View) -> MapProblem | ReduceProblem:
        """What is left to do after `into`."""
        if self.totals:
            return self.reduction(product)
        return MapProblem.arranged(self.epilogue, [product, *self.operands], self.outputs)

    def reduction(self, product: View) -> ReduceProblem:
        """The totals, from the stored product."""
        assert self.totals
        fold = replace(self.totals.fold, prologue=self.epilogue)
        inputs = in_parts([product, *self.operands])
        return ReduceProblem.arranged(fold, inputs, self.outputs, product.shape, [product.rank - 1])

    def from_carries(self, carries: Sequence[View]) -> ReduceProblem:
        """The totals, from the carries of each tile of columns: (*batch, m, tiles)."""
        assert self.totals
        shape, outputs = carries[0].shape, [x.narrow(-1, 0, 1) for x in self.outputs]
        return ReduceProblem.arranged(self.totals.fold, carries, outputs, shape, [len(shape) - 1])

    def chunks(self, stored: int) -> list[tuple[int, int, int]]:
        """Ranges of rows or of the batch, for work that stores so many elements for each row.

        Each is an axis, a start and a size. Memory then does not grow with m * n.
        """
        *kept, _ = self.out.shape
        axis = max(range(len(kept)), key=kept.__getitem__)
        size, across = kept.pop(axis), math.prod(kept)
        most = clamp(clamp(self.sizes[2], *_CHUNK_ROWS) * stored, *_CHUNK_ELEMENTS)
        step = at_least(most // (across * stored), 1)
        if size <= step:
            return [(axis, 0, size)]
        step = ceil_div(size, ceil_div(size, step))
        step = round_up(step, _CHUNK_ROW_UNIT) if step > 4 * _CHUNK_ROW_UNIT else step
        *whole, last = (step * number for number in range(ceil_div(size, step)))
        return [*((axis, start, step) for start in whole), (axis, last, size - last)]

    def narrow(self, axis: int, start: int, size: int) -> "ProductProblem":
        """One of its `chunks`."""
        return replace(
            self.with_each_like_out(lambda x: x.narrow(axis, start, size)),
            a=self.a.narrow(axis, start, size),
            b=self.b.narrow(axis, start, size) if axis < len(self.batch_shape) else self.b,
        )

    @property
    def accumulates(self) -> bool:
        """Whether it adds to what `out` holds. That is the one case in which an input overlaps."""
        return self.operands == (self.out,)
