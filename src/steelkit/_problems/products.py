"""Matrix products: dense, masked, with packed weights, or over segments."""

from dataclasses import dataclass, replace
from typing import Literal

from steelkit._arrays.view import Operand, Shape, View
from steelkit._dtypes import DType
from steelkit._expr.graph import Graph
from steelkit._problems.indexing import Groups

WORD_BITS = 32  # of the uint32 words that hold quantized weights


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


@dataclass(frozen=True)
class Packing:
    """How a product's `b`, of uint32 words, stands for weights: `scale * code + bias`.

    Along one axis of its matrices the words are a little-endian stream of codes, and each group of
    codes has one scale and one bias. The number of codes along that axis is a multiple of a group.
    """

    bits: int  # of a code: 2, 3, 4, 5, 6 or 8
    group_size: int  # 32, 64 or 128
    along_depth: bool  # the streams run down the columns of `b`, and not along its rows
    scales: View  # shaped like the weights, but with groups in place of codes; any float dtype
    biases: View

    def transpose(self) -> "Packing":
        """That of `b.transpose()`."""
        scales, biases = self.scales.transpose(), self.biases.transpose()
        return Packing(self.bits, self.group_size, not self.along_depth, scales, biases)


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
    unit: int = 1  # the rows, columns or depth that a step of the bounds stands for
    groups: Groups | None = None  # if the bounds are theirs

    @property
    def is_sparse(self) -> bool:
        return self.groups is not None and self.groups.is_sparse

    def transpose(self) -> "Segments":
        return replace(self, axis="k" if self.axis == "k" else "n" if self.axis == "m" else "m")


@dataclass(frozen=True)
class ProductProblem:
    """out = epilogue(a @ b, *operands). All Views share one or more leading batch axes.

    `a` and `b` may have any two dtypes of which at least one is a float. There is at most one of
    `masks`, `packing` and `segments`. With segments, the epilogue only rounds.
    """

    a: View  # (*batch, m, k)
    b: View  # (*batch, k, n)
    out: View  # (*batch, m, n)
    accumulator: DType  # float32 or float64: the epilogue's first input
    epilogue: Graph
    operands: tuple[Operand, ...]  # shaped like out
    masks: BlockMasks | None
    allow_tf32: bool
    packing: Packing | None = None  # then `b` has words in place of codes, and `a` is a float
    segments: Segments | None = None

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
        assert self.packing is None
        masks = self.masks
        if masks is not None:
            swapped = (mask and mask.transpose() for mask in (masks.out, masks.rhs, masks.lhs))
            masks = BlockMasks(masks.block_size, *swapped)
        return replace(
            self,
            a=self.b.transpose(),
            b=self.a.transpose(),
            out=self.out.transpose(),
            operands=tuple(operand.transpose() for operand in self.operands),
            masks=masks,
            segments=self.segments and self.segments.transpose(),
        )
