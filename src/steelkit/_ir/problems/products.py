"""Matrix products, and the schedules that choose which of their tiles are computed."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.graph import Graph
from steelkit._ir.formats import Format
from steelkit._ir.problems.indexing import Groups
from steelkit._ir.view import Operand, Shape, View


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
class ProductProblem:
    """out = epilogue(a @ b, *operands). All Views share one or more leading batch axes.

    `a` and `b` may have any two dtypes of which at least one is a float. Any format goes with any
    schedule. With segments, the epilogue only rounds.
    """

    a: View  # (*batch, m, k)
    b: View  # (*batch, k, n)
    out: View  # (*batch, m, n)
    accumulator: DType  # float32 or float64: the epilogue's first input
    epilogue: Graph
    operands: tuple[Operand, ...]  # shaped like out
    allow_tf32: bool = False
    b_format: Format | None = None  # then `a` is a float
    schedule: Schedule = None

    @property
    def masks(self) -> BlockMasks | None:
        return self.schedule if isinstance(self.schedule, BlockMasks) else None

    @property
    def segments(self) -> Segments | None:
        return self.schedule if isinstance(self.schedule, Segments) else None

    @property
    def outputs(self) -> tuple[View, ...]:
        return (self.out,)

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

    def transpose(self) -> "ProductProblem":
        """The same work, stated as out.T = b.T @ a.T."""
        assert self.b_format is None
        return replace(
            self,
            a=self.b.transpose(),
            b=self.a.transpose(),
            out=self.out.transpose(),
            operands=tuple(operand.transpose() for operand in self.operands),
            schedule=self.schedule and self.schedule.transpose(),
        )
