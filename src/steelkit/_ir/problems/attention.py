"""Attention, forward and backward."""

import math
from dataclasses import dataclass

from steelkit._integers import ceil_div, clamp
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.bounds import BATCH, HEAD, QUERY
from steelkit._ir.expr.graph import Graph
from steelkit._ir.view import Iota, Operand, Shape, View, only_views
from steelkit._sizes import at_least, at_most

MAX_POSITION = (1 << 31) - 1
OPEN = 1 << 40  # as the end of a diagonal range, it hides no key

_BLOCK_MASK_BYTES = 64 << 20  # at most, for Sequences


@dataclass(frozen=True)
class Sequences:
    """Where each sequence's queries and keys are, in integer arrays that the host never reads.

    With `query_bounds` the batch is *ragged*: sequence n has the rows from bound n to bound n + 1,
    of arrays whose batch axis has size 1. Keys are ragged likewise, or *paged*: key j is then row
    `j % page size` of the member `pages[n, j // page size]` of k and v. Rows of no sequence give
    zeros, with an lse of -inf, and have gradients of 0.

    A sequence is *bad* if a bound, length, offset or page that it uses is out of range, or if its
    bounds fall. That is a ValueError on the CPU. On a GPU its results are NaN.
    """

    name: str  # of the function, for an error
    count: int
    diagonals: tuple[int, int]  # the least and the greatest `j - i` that is seen
    most_keys: int  # that a sequence may have; if ragged, that all may have together
    key_lengths: View | None = None  # (count,): by default, all the keys that the layout gives
    query_offsets: View | Iota | None = None  # (count,): by default, `keys - queries`
    query_bounds: View | None = None  # (count + 1,)
    key_bounds: View | None = None  # likewise
    pages: View | None = None  # (count, pages): entries past a sequence's length are not read
    # The lengths of the shortest axes of operands that a bare i and a bare j index.
    position_limits: tuple[int, int] = (MAX_POSITION, MAX_POSITION)


@dataclass(frozen=True)
class Dropout:
    """A weight whose draw is below the threshold becomes 0, and the others are multiplied by the
    gain. The softmax's denominator stays as it is.
    """

    draw: Graph  # takes a mask function's inputs, and gives a uniform int32
    probability: float

    @property
    def threshold(self) -> float:
        return float(min(round(self.probability * 2**32) - 2**31, MAX_POSITION))

    @property
    def gain(self) -> float:
        return 1 / (1 - self.probability) if self.probability < 1 else 0.0


@dataclass(frozen=True)
class AttentionProblem:
    """out = softmax(mask(score_mod(scale * q @ k.T))) @ v. Head h reads key head `h // group`.

    Query row r *sees* key j if j - r is in the diagonal range, the mask keeps it, and its score is
    not -inf. A key has no effect on a row that does not see it, whatever its k and v hold. A row
    that sees none gives zeros, and an lse of -inf or its sink. A sink of +inf takes all the weight.

    A key's weight is `exp((score - row_max) - log_sum)`. The two terms of the lse are kept apart,
    because a large `row_max` would round `log_sum` away. Both are -inf in a row with no key and no
    sink. With a sink of +inf, `row_max` is +inf and `log_sum` is 0.

    `mask_function` and `score_mod` take b, h, i and j, where i is `r + query_offset`, and then the
    operands. They are safe to call with any positions, so a tile may reach past the ends.

    With `sequences`, each has its own lengths, diagonal range and offset. The shapes are then upper
    bounds, `diagonals` hides nothing, and `query_offset` is 0.
    """

    q: View  # (batch, heads, queries, head_dim)
    k: View  # (batch, key heads, keys, head_dim)
    v: View  # (batch, key heads, keys, value_dim)
    out: View  # (batch, heads, queries, value_dim)
    lse: View | None  # (batch, heads, queries), row-major, in natural log
    accumulator: DType  # float32 or float64
    scale: float  # of either sign, or zero
    diagonals: tuple[int, int]  # the diagonal range, inclusive; each end in [-queries, keys]
    mask: View | None  # (batch, heads, queries, keys): true keeps; a float is added, -inf masks
    sinks: View | None  # (heads,): one more logit in each denominator
    mask_function: Graph | None  # true keeps; never together with `mask`
    score_mod: Graph | None  # also takes the score, last, and gives the new one
    operands: tuple[Operand, ...]  # whole arrays, of any shape
    query_offset: int
    sequences: Sequences | None = None
    dropout: Dropout | None = None
    # The softmax statistics, for the backward pass. All three or none, laid out like the lse.
    row_max: View | None = None  # the row's greatest score or sink, or any value near that
    log_sum: View | None = None
    origin: View | None = None  # what the kernel subtracted from the scores, in its own units
    is_invariant: bool = False  # whether every row must get the bits that it would in a prompt

    @property
    def statistics(self) -> list[View]:
        return [*only_views([self.row_max, self.log_sum, self.origin])]

    @property
    def outputs(self) -> tuple[View, ...]:
        return only_views([self.out, self.lse, *self.statistics])

    @property
    def batch(self) -> int:
        return self.sequences.count if self.sequences else self.q.shape[0]

    @property
    def most_keys(self) -> int:
        """Of one sequence."""
        return self.sequences.most_keys if self.sequences else self.k.shape[2]

    @property
    def mean_lengths(self) -> tuple[int, int]:
        """Of queries and of keys, were the arrays full. Each is at least 1."""
        key_sharers = self.batch if self.sequences and self.sequences.key_bounds else 1
        queries = ceil_div(self.q.shape[2], self.batch if self.query_bounds else 1)
        return queries, at_least(self.most_keys // key_sharers, 1)

    @property
    def query_bounds(self) -> View | None:
        return self.sequences.query_bounds if self.sequences else None

    @property
    def fill_values(self) -> list[tuple[View, float]]:
        """Each output, with what it holds in rows of no sequence."""
        return [(x, 0.0 if x is self.out else -math.inf) for x in self.outputs]

    @property
    def pages(self) -> View | None:
        return self.sequences.pages if self.sequences else None

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    @property
    def has_mask(self) -> bool:
        return self.mask is not None or self.mask_function is not None

    def block_mask_shape(self, packed_heads: int, rows: int, keys: int) -> Shape:
        """The block mask's shape: batch, packs of heads, row tiles and key tiles; 1 if broadcast.

        Under packed GQA, `packed_heads` heads form one matrix, with rows by position, then by head.
        With `sequences`, the row tiles of all are on one axis. There is no telling which sequence
        needs many columns, so those are limited, and tiles past the last count as partial.
        """
        batch, heads, queries, _ = self.q.shape
        if self.mask_function is not None:
            by_batch, by_head, by_query = map(self.mask_function.reads, (BATCH, HEAD, QUERY))
        else:
            assert self.mask is not None
            by_batch, by_head, by_query = map(bool, self.mask.strides[:3])
        packs = heads // packed_heads if by_head else 1
        if self.sequences:
            row_tiles = self.most_row_tiles(packed_heads, rows)
            room = _BLOCK_MASK_BYTES // (packs * row_tiles)
            return 1, packs, row_tiles, clamp(ceil_div(self.most_keys, keys), 1, room)
        by_row = by_query or (by_head and packed_heads > 1)
        return (
            batch if by_batch else 1,
            packs,
            ceil_div(queries * packed_heads, rows) if by_row else 1,
            ceil_div(self.k.shape[2], keys),
        )

    def most_row_tiles(self, packed_heads: int, rows: int) -> int:
        """Of one pack of heads, in all the sequences together."""
        all_rows = self.q.shape[2] * packed_heads
        if self.query_bounds:
            return all_rows // rows + at_most(self.batch, self.q.shape[2])
        return self.batch * ceil_div(all_rows, rows)

    def block_mask_diagonals(self, row_tiles: int) -> tuple[int, int]:
        """Tiles outside it count as empty. One row tile may stand for all, so it has every key."""
        return self.diagonals if row_tiles > 1 else (-self.q.shape[2], self.k.shape[2])


@dataclass(frozen=True)
class Scatter:
    """The gradient of an array whose elements go into scores: an operand, or an additive mask.

    It starts as 0. For each seen key and each of `reads`, `target[indices] += weight * d_score`.
    """

    target: View  # row-major, of any rank, in the accumulator's dtype
    # Each takes what a score_mod takes, and then the query's row as an int32. It gives the weight,
    # and an int32 index for each axis, which is in range for all positions that exist.
    reads: tuple[Graph, ...]


@dataclass(frozen=True)
class AttentionGradientProblem:
    """The backward pass of attention. With `score` as it went into the softmax, for each seen key:

        p = exp((score - row_max) - log_sum)    dv += p * d_out
        d_score = p * (d_out . v - delta)    dq += scale * slope * d_score * k, and dk likewise

    Dropout multiplies both `p * d_out` and `d_out . v` by 0 or by its gain.

    Each score must be rounded as in the forward pass, or a large one would get a different weight.
    A key adds nothing for a row that does not see it, whatever the arrays, the slope or a Scatter's
    weight hold there. The order of every float sum is the same in each run, on any number of
    threads.
    """

    forward: AttentionProblem  # its statistics are read; its out, lse and sinks are not
    d_out: View  # shaped like out, in its dtype, with any strides
    delta: View  # FlashAttention's D: d_out . out, less the gradient of lse; like log_sum
    score_and_slope: Graph | None  # the score_mod, also giving its derivative by the score
    # Shaped like q, k and v, in float dtypes. They are dense, and their last axis is contiguous.
    dq: View | None
    dk: View | None  # never of pages
    dv: View | None  # given together with dk
    scatters: tuple[Scatter, ...]

    @property
    def outputs(self) -> tuple[View, ...]:
        return only_views([self.dq, self.dk, self.dv, *(each.target for each in self.scatters)])
