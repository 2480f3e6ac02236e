"""What a back end is asked to compute: checked, broadcast, and with axes merged.

No axis of a Problem is empty, and no output overlaps itself or an input. A Graph takes and gives
values in the dtypes of the Views it is paired with, so a kernel only loads, applies it, and stores.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, TypeAlias

from steelkit._arrays.view import Operand, Shape, View, by_falling_stride, merge_axes, only_views
from steelkit._dtypes import DType
from steelkit._expr.bounds import BATCH, HEAD, QUERY
from steelkit._expr.graph import Graph, identity_graph
from steelkit._expr.symbolic import constant, parameters, to_graph
from steelkit._integers import ceil_div

WORD_BITS = 32  # of the uint32 words that hold quantized weights


@dataclass(frozen=True)
class MapProblem:
    """outputs = function(inputs), element by element.

    All Views have one shape, of rank 1 or more, sorted so that the first output's strides fall.
    """

    function: Graph
    inputs: tuple[Operand, ...]
    outputs: tuple[View, ...]

    @classmethod
    def arranged(
        cls, function: Graph, inputs: Sequence[Operand], outputs: Sequence[View]
    ) -> "MapProblem":
        """From inputs that broadcast to the outputs, with the axes in any order."""
        first = outputs[0]
        order = by_falling_stride(range(first.rank), [first])
        operands = [item.broadcast_to(first.shape).permute(order) for item in (*inputs, *outputs)]
        merged = merge_axes(operands, 0, first.rank)
        return cls(function, tuple(merged[: len(inputs)]), only_views(merged[len(inputs) :]))

    @property
    def shape(self) -> Shape:
        return self.outputs[0].shape


@dataclass(frozen=True)
class Fold:
    """The operator of a reduction or scan. Its *carry* is a tuple of values that are not halves."""

    prologue: Graph  # one element of each input -> carry
    combine: Graph  # the earlier carry, then the later -> carry
    identity: Graph  # nothing -> carry
    epilogue: Graph  # carry -> one element of each output

    @property
    def carry(self) -> tuple[DType, ...]:
        return self.identity.output_dtypes

    @classmethod
    def sum_of(cls, terms: Graph, dtype: DType) -> "Fold":
        """The sum of what a Graph gives, stored as `dtype`."""
        [carry] = terms.output_dtypes
        x, y = parameters([carry, carry])
        stages = x + y, constant(0, carry), x.to(dtype)
        return cls(terms, *(to_graph([stage]) for stage in stages))

    def to_carries(self) -> "Fold":
        """For a first pass, which stores carries as they are."""
        return replace(self, epilogue=identity_graph(self.carry))

    def from_carries(self) -> "Fold":
        """For a later pass, which reads them."""
        return replace(self, prologue=identity_graph(self.carry))


@dataclass(frozen=True)
class ReduceProblem:
    """outputs = epilogue(the combination, in any order, of prologue(inputs) over the reduced axes).

    All Views have one shape: `kept_rank` kept axes, then the reduced ones, along which the outputs
    have stride 0. Each group has at least one axis, and is sorted so that the inputs' strides fall.
    """

    fold: Fold
    inputs: tuple[Operand, ...]
    outputs: tuple[View, ...]
    kept_rank: int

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
        kept = [axis for axis in range(len(shape)) if axis not in reduced]
        order = by_falling_stride(kept, inputs) + by_falling_stride(reduced, inputs)
        operands = [operand.broadcast_to(shape).permute(order) for operand in (*inputs, *outputs)]
        operands = merge_axes(operands, len(kept), len(shape))
        reduced_rank = only_views(operands)[0].rank - len(kept)
        operands = merge_axes(operands, 0, len(kept))
        outputs = only_views(operands[len(inputs) :])
        return cls(fold, tuple(operands[: len(inputs)]), outputs, outputs[0].rank - reduced_rank)

    @property
    def kept_shape(self) -> Shape:
        return self.outputs[0].shape[: self.kept_rank]

    @property
    def reduced_shape(self) -> Shape:
        return self.outputs[0].shape[self.kept_rank :]


@dataclass(frozen=True)
class NormaliseProblem:
    """outputs = function(inputs, the results of their reduction), as in softmax.

    The axes are those of a ReduceProblem, but the outputs span them all.
    """

    fold: Fold
    function: Graph
    inputs: tuple[Operand, ...]
    outputs: tuple[View, ...]
    kept_rank: int

    def in_two_passes(
        self, allocate: Callable[[Shape, DType], View]
    ) -> tuple[ReduceProblem, MapProblem]:
        shape, dtypes = self.outputs[0].shape, self.fold.epilogue.output_dtypes
        reduced = (*shape[: self.kept_rank], *(1 for _ in shape[self.kept_rank :]))
        results = tuple(allocate(reduced, dtype).broadcast_to(shape) for dtype in dtypes)
        return (
            ReduceProblem(self.fold, self.inputs, results, self.kept_rank),
            MapProblem.arranged(self.function, [*self.inputs, *results], self.outputs),
        )


@dataclass(frozen=True)
class ScanProblem:
    """outputs[t] = epilogue(seed(initial) combined in order with prologue(inputs[0..t])).

    The epilogue also takes operands[t], after the carry.
    All Views have one shape: one or more kept axes, sorted so that the first output's strides
    fall, and last the scanned axis, along which `initial` has stride 0.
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
        """All that is read or written at every step."""
        return *self.inputs, *self.operands, *self.outputs

    @property
    def kept_shape(self) -> Shape:
        return self.outputs[0].shape[:-1]

    @property
    def length(self) -> int:
        return self.outputs[0].shape[-1]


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
    a ValueError on the CPU, and gives NaN on a GPU. One that ends before it starts is empty.
    """

    axis: Literal["m", "n", "k"]
    bounds: View  # (batch, 2), of any integer dtype: a start and a stop
    unit: int = 1  # the rows, columns or depth that a step of the bounds stands for
    fault: View | None = None  # given if a GroupProblem made the bounds; if set, all of out is NaN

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


@dataclass(frozen=True)
class GroupProblem:
    """A stable sort of positions by their indices, which should lie in `range(len(bounds))`.

    An index outside it, or out of order where there is no `order`, is a ValueError on the CPU. On
    a GPU it sets `fault`, and the other outputs are still those of some indices that are in range.
    """

    what: str  # the function and its argument, for an error
    indices: View  # (positions,), of any integer dtype
    bounds: View  # (groups, 2), int64, row-major: where each index starts and stops, once sorted
    order: View | None  # (positions,), int64, dense: the positions by index; None if said to be so
    places: View | None  # likewise: the inverse of `order`
    fault: View  # (1,), bool

    @property
    def outputs(self) -> tuple[View, ...]:
        return only_views([self.bounds, self.order, self.places, self.fault])


@dataclass(frozen=True)
class TakeProblem:
    """out[p] = source[indices[p]], where an index counts through all the source's batch axes.

    With `bounds`, out[p] is instead the sum, in order, of source[indices[q]] for q in bounds[p].
    An index out of range is a ValueError on the CPU. On a GPU it reads as NaN, or -1 for integers.
    """

    what: str  # the function and its argument, for an error
    source: View  # (*batch, rows, columns)
    indices: View  # (positions,), of any integer dtype
    out: View  # (positions or groups, rows, columns); a sum is rounded to its dtype once
    bounds: View | None = None  # a GroupProblem's

    @property
    def outputs(self) -> tuple[View, ...]:
        return (self.out,)


@dataclass(frozen=True)
class AttentionProblem:
    """out = softmax(mask(score_mod(scale * q @ k.T))) @ v. Head h reads key head `h // group`.

    Query row r sees key j if `band[0] <= j - r <= band[1]` and the mask keeps it. A row that sees
    none gives zeros, and an lse of -inf or its sink. The score of an unseen key may be NaN.

    Both functions take b, h, i and j, where i is `r + query_offset`, and then the operands. They
    are safe to call with any positions, so a tile may reach past the ends.
    """

    q: View  # (batch, heads, queries, depth)
    k: View  # (batch, key heads, keys, depth)
    v: View  # (batch, key heads, keys, value depth)
    out: View  # (batch, heads, queries, value depth), row-major
    lse: View | None  # (batch, heads, queries), row-major, in natural log
    accumulator: DType  # float32 or float64
    scale: float  # of either sign, or zero
    band: tuple[int, int]  # causality, window and query offset; each within [-queries, keys]
    mask: View | None  # (batch, heads, queries, keys): true keeps; a float is added, -inf masks
    sinks: View | None  # (heads,): one more logit in each denominator
    mask_function: Graph | None  # true keeps; never together with `mask`
    score_mod: Graph | None  # also takes the score, last, and gives the new one
    operands: tuple[Operand, ...]  # whole arrays, of any shape
    query_offset: int

    @property
    def outputs(self) -> tuple[View, ...]:
        return only_views([self.out, self.lse])

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    @property
    def has_mask(self) -> bool:
        return self.mask is not None or self.mask_function is not None

    def shape_of_tile_kinds(self, fold: int, rows: int, keys: int) -> Shape:
        """Batches, stacks, row tiles and key tiles; 1 where the mask is the same for all.

        A *stack* is `fold` heads as one matrix, whose rows go by position first, then by head.
        """
        batch, heads, queries, _ = self.q.shape
        if self.mask_function is not None:
            by_batch, by_head, by_query = map(self.mask_function.reads, (BATCH, HEAD, QUERY))
        else:
            assert self.mask is not None
            by_batch, by_head, by_query = map(bool, self.mask.strides[:3])
        return (
            batch if by_batch else 1,
            heads // fold if by_head else 1,
            ceil_div(queries * fold, rows) if by_query or (by_head and fold > 1) else 1,
            ceil_div(self.k.shape[2], keys),
        )

    def band_of_tile_kinds(self, row_tiles: int) -> tuple[int, int]:
        """Outside it a tile counts as dead. One row tile may stand for all, and so has no band."""
        return self.band if row_tiles > 1 else (-self.q.shape[2], self.k.shape[2])


@dataclass(frozen=True)
class Scatter:
    """The gradient of an array whose elements go into scores: an operand, or an additive mask.

    It is 0, plus `weight * d_score` at `target[indices]` for each seen key and each of `reads`.
    """

    target: View  # row-major, of any rank, in the accumulator's dtype
    # Each takes what a score_mod takes, and then the query's row as an int32. It gives the weight,
    # and an int32 index for each axis, which is in range for all positions that exist.
    reads: tuple[Graph, ...]


@dataclass(frozen=True)
class AttentionGradientProblem:
    """The backward pass of attention. With `score` as it went into the softmax, for each seen key:

        p = exp(score - lse)                    dv += p * d_out
        d_score = p * (d_out . v - baseline)    dq += scale * slope * d_score * k, and dk likewise

    An unseen key, or one whose score is -inf, adds nothing, whatever its slope or weight is. No
    float is added in an order that changes from run to run, or with the number of threads.
    """

    forward: AttentionProblem  # its lse is read; its out and sinks are not
    d_out: View  # shaped like out, in its dtype, with any strides
    baseline: View  # like lse: d_out . out, less the gradient of lse
    score_and_slope: Graph | None  # the score_mod, also giving its derivative by the score
    # Shaped like q, k and v, in float dtypes. They are dense, and their last axis is contiguous.
    dq: View | None
    dk: View | None
    dv: View | None  # given together with dk
    scatters: tuple[Scatter, ...]

    @property
    def outputs(self) -> tuple[View, ...]:
        return only_views([self.dq, self.dk, self.dv, *(each.target for each in self.scatters)])


Problem: TypeAlias = (
    MapProblem
    | ReduceProblem
    | NormaliseProblem
    | ScanProblem
    | ProductProblem
    | GroupProblem
    | TakeProblem
    | AttentionProblem
    | AttentionGradientProblem
)
