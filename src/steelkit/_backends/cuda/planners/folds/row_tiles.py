"""The tile rules of `rowwise`. They were fitted to norms, softmax and cross-entropy on an H200."""

import math
from dataclasses import dataclass, replace

from steelkit._backends.cuda.hardware import SECTOR_BYTES, WARP_THREADS, Hardware
from steelkit._backends.cuda.planners.elementwise import elements_per_thread
from steelkit._backends.cuda.planners.folds.arguments import (
    carry_words,
    folded_tile_axis,
    kept_within,
)
from steelkit._backends.cuda.planners.operands import largest, load_width
from steelkit._backends.cuda.portable.folds.carries import FoldTile
from steelkit._integers import ceil_div, clamp, power_of_two_above, power_of_two_below, tile_side
from steelkit._ir.problems import RowProblem
from steelkit._ir.problems.rows import stages_of
from steelkit._ir.view import View, only_views

_MAX_CLUSTER = 8
_MAX_CARRY_WORDS = 8  # in a cluster: each takes two mailboxes for every program
_LONGEST = 1 << 20  # beyond all that a cluster holds
_USUAL_ELEMENTS = 32  # for each thread
_FEW_ELEMENTS = 4  # while the GPU is not full
_FILLING_WARPS = 32  # for each SM

# A program that takes rows in turn loads two ahead, as Triton asks for the next only at the end.
_STAGES = 3
_STAGED_BYTES = 128 << 10
_SUMMING_THREADS = 256  # on an SM. Each holds its row, shared inputs and sums in 200 registers.
_LEAST_VECTOR = 256  # elements. Shorter rows share a tile.
_SHORT_SPAN = 1024  # of pieces that exchange nothing


@dataclass(frozen=True)
class RowTiling:
    tile: FoldTile
    warps: int
    pieces: int = 1  # of a row
    programs: int = 0  # for each SM, if they take tiles in turn
    stages: int = 1


def streams_of(problem: RowProblem) -> list[View]:
    """The arrays that vary along a row."""
    views = [x for x in only_views(problem.inputs) if problem.varies_along_rows(x)]
    return views or [*problem.outputs]


class _Rows:
    """What the rules know of a Problem."""

    def __init__(self, problem: RowProblem, hardware: Hardware) -> None:
        streams, rank, self.length = streams_of(problem), problem.kept_rank, problem.length
        source, self.has_clusters = largest(streams), hardware.has_clusters
        self.folds, function = stages_of(problem.function, len(problem.inputs))
        self.axis = folded_tile_axis(source, rank)
        self.least_kept = kept_within(source, rank, 2 * SECTOR_BYTES)
        self.span = tile_side(problem.length, 1, _LONGEST)
        own = [x for x in streams if any(x.strides[:rank])] or streams
        self.shared = len(streams) - len(own)  # such as a norm's weight
        room = min(_STAGED_BYTES, hardware.shared_bytes * 2 // 3) // (_STAGES - 1)
        self.staged_span = power_of_two_below(room // sum(x.dtype.itemsize for x in own))

        self.width = load_width(source, -1 if self.axis else rank - 1)
        words = sum(ceil_div(x.dtype.itemsize, 4) for x in own)
        graphs = function, *(fold.prologue for fold in self.folds)
        self.most = elements_per_thread(max((128 if problem.sums else 64) // words, 1), *graphs)
        self.usual = min(self.most, 64 // source.dtype.itemsize, 8 * self.width)
        threads = _FILLING_WARPS * hardware.sm_count * WARP_THREADS
        self.fills_gpu = math.prod(problem.shape) >= threads * self.usual
        if not self.fills_gpu:
            self.usual = min(self.usual, max(_FEW_ELEMENTS, self.width))
        self.are_vectors = self.least_kept == 1 and self.span >= _LEAST_VECTOR

    def whole(self, span: int, most_warps: int) -> RowTiling | None:
        """A tile of whole rows, or of pieces that exchange nothing."""
        area = span * self.least_kept
        if area > most_warps * WARP_THREADS * min(self.most, _USUAL_ELEMENTS):
            return None
        warps = clamp(area // (WARP_THREADS * self.usual), 4, most_warps)
        kept = max(area, warps * WARP_THREADS * self.usual) // span
        return RowTiling(FoldTile(kept, span, self.axis), warps, ceil_div(self.length, span))

    def in_turn(self, span: int, per_thread: int, programs: int) -> RowTiling:
        """One row or piece at a time."""
        span = min(span, self.span)
        warps = max(span // (WARP_THREADS * min(per_thread, self.most)), 1)
        stages = _STAGES if self.width > 1 and span <= self.staged_span else 1
        tile = FoldTile(1, span, self.axis)
        return RowTiling(tile, warps, ceil_div(self.length, span), programs, stages)

    def in_cluster(self, tiling: RowTiling) -> RowTiling | None:
        """Clusters of other sizes than powers of two pack badly."""
        if tiling.pieces == 1:
            return tiling
        has_mailboxes = tiling.warps >= 4 and sum(map(carry_words, self.folds)) <= _MAX_CARRY_WORDS
        if not (self.has_clusters and has_mailboxes and tiling.pieces <= _MAX_CLUSTER):
            return None
        return replace(tiling, pieces=power_of_two_above(tiling.pieces))


def choose_tiling(problem: RowProblem, hardware: Hardware) -> RowTiling | None:
    """None if the rows are too long for the chip."""
    rows = _Rows(problem, hardware)
    return _for_sums(rows) if problem.sums else _without_sums(rows)


def _without_sums(rows: _Rows) -> RowTiling | None:
    """A program that fills its SM leaves memory idle while it folds, unless it loads ahead.

    Taking rows in turn also keeps what they share in registers.
    """
    if not rows.are_vectors:
        return rows.whole(rows.span, 16)
    shares_much = rows.shared > 1 and rows.fills_gpu and rows.span >= 4 * _SHORT_SPAN
    tiling = None if shares_much else rows.whole(rows.span, 16 if len(rows.folds) > 1 else 32)
    if tiling:
        return tiling
    span = min(8 * WARP_THREADS * rows.most, rows.staged_span, rows.span)
    if not shares_much and rows.span in (2 * span, 2 * _MAX_CLUSTER * span):
        span = min(2 * span, rows.staged_span)  # which saves a cluster, or makes one possible
    programs = clamp(32_768 // span, 2, 32) if rows.span == span or not rows.shared else 1
    return rows.in_cluster(rows.in_turn(span, 64 if span >= 4096 else _USUAL_ELEMENTS, programs))


def _for_sums(rows: _Rows) -> RowTiling | None:
    if not rows.are_vectors:
        short = max(4 * WARP_THREADS * rows.usual // rows.least_kept, 1)
        tiling = rows.whole(rows.span if rows.folds else min(rows.span, short), 16)
        return tiling and replace(tiling, programs=16 // tiling.warps)
    if not rows.folds:
        return rows.in_turn(_SHORT_SPAN, 8, 16)
    held = _SUMMING_THREADS * min(rows.most, _USUAL_ELEMENTS)
    span = min(held, rows.staged_span, rows.span)
    programs = max(held // span, 1) * (2 if span < _SHORT_SPAN else 1)
    return rows.in_cluster(rows.in_turn(span, _USUAL_ELEMENTS, programs))


def choose_local_tiling(problem: RowProblem, hardware: Hardware) -> RowTiling | None:
    """For pieces that exchange nothing. A warp alone needs no barrier to fold one."""
    rows = _Rows(problem, hardware)
    if not (rows.are_vectors and rows.fills_gpu and rows.span >= _SHORT_SPAN):
        return None
    return rows.in_turn(_SHORT_SPAN, _USUAL_ELEMENTS, 32)
