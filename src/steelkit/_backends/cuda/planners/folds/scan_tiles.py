"""The tile rules of scans: walked if the kept axes can fill the GPU, and otherwise chained."""

import math
from dataclasses import dataclass, replace

from steelkit._backends.cuda.hardware import LINE_BYTES, WARP_THREADS, Hardware
from steelkit._backends.cuda.planners.elementwise import elements_per_thread
from steelkit._backends.cuda.planners.folds.arguments import (
    carry_words,
    folded_tile_axis,
    kept_within,
)
from steelkit._backends.cuda.planners.operands import largest, load_width, vector_width
from steelkit._backends.cuda.portable.folds.carries import FoldTile
from steelkit._backends.cuda.portable.folds.walking_scan import RUN
from steelkit._integers import ceil_div, clamp, power_of_two_above
from steelkit._ir.problems import ScanProblem
from steelkit._ir.view import View, only_views

_SHORT_WALK = 4  # tiles; clearing the board and looking back cost as much
_CARRY_REGISTERS = 64  # of one thread
_COSTLY_NODES = 12  # a larger combine is worth the strands that halve how often it runs
_WIDEST_WALK = 512
_GRADIENT_COLUMNS = 64
_SHUFFLE_BYTES = 32 << 10
_WALKING_STREAMS = 480  # threads or columns for each processor, to hide unpipelined loads
_EVEN_SHARE = 0.9  # pipelined walks are few and long, and beat a chain only if shared out evenly


@dataclass(frozen=True)
class ScanTiling:
    tile: FoldTile
    warps: int
    strands: int
    stages: int = 1
    radix: int | None = None  # of a chained scan's tree; None for a walk


def choose_tiling(problem: ScanProblem, hardware: Hardware) -> ScanTiling:
    source = largest(only_views(problem.streams))
    if folded_tile_axis(source, len(problem.kept_shape)) == 1:
        walks, chain = _along_rows(problem, source)
    else:
        walks, chain = _down_columns(problem, source)
    for walk in walks:
        if _fills_gpu(problem, walk, hardware) and _steps(problem, walk) <= RUN.value**2:
            return replace(walk, stages=min(walk.stages, _most_stages(problem, walk, hardware)))
    if _steps(problem, chain) <= _SHORT_WALK:
        return replace(walks[-1] if chain.tile.axis == 1 else chain, radix=None)
    return chain


def _is_costly(problem: ScanProblem) -> bool:
    return len(problem.fold.combine.nodes) > _COSTLY_NODES


def _along_rows(problem: ScanProblem, source: View) -> tuple[list[ScanTiling], ScanTiling]:
    """The walks to try, best first, and the chain to fall back on."""
    kept = kept_within(source, len(problem.kept_shape), LINE_BYTES)
    is_wide = load_width(source, -1) == vector_width(source) and not problem.reverse
    if _is_costly(problem):
        walk_strands, chain_strands, chain_elements = 16, 16, 32
    elif is_wide:
        walk_strands, chain_strands, chain_elements = 1, 1, 64
    else:
        walk_strands, chain_strands, chain_elements = 4, 8, 32
    # Each row costs a thread registers of its own, so a tile of short ones must be smaller.
    walk = _tiling(problem, 1, kept, 8 if problem.length <= 128 else 16, walk_strands)
    return [walk], _chained(_tiling(problem, 1, kept, chain_elements, chain_strands), 16)


def _down_columns(problem: ScanProblem, source: View) -> tuple[list[ScanTiling], ScanTiling]:
    columns = power_of_two_above(problem.kept_shape[-1])
    width, line = load_width(source, -2), LINE_BYTES // source.dtype.itemsize
    if _is_costly(problem) and columns >= WARP_THREADS:
        chain = _chained(_tiling(problem, 0, WARP_THREADS, 32, 32), 4)
        return [_by_threads(problem, WARP_THREADS)], chain
    if width == vector_width(source) and columns >= line:
        # Triton lays out a strand and a node's children alike only if they have one shape.
        chain = _tiling(problem, 0, line, 64, 16 // min(carry_words(problem.fold), 2))
        walks = _aligned_walks(problem, source, columns)
        return walks, _chained(chain, chain.tile.span // chain.strands)
    if width == columns > 1:  # a row is one load, and a single warp needs no barriers
        tiling = _tiling(problem, 0, columns, 64, 1, warps=1)
        return [tiling], _chained(tiling, 16)
    if columns < 64:
        tiling = _tiling(problem, 0, columns, 32, 32)
        return [tiling], _chained(tiling, 16)
    # Neighbouring tiles share the sectors at their edges. Walks drift apart, and then write each
    # such sector to memory twice, so theirs must be very wide.
    walk = _tiling(problem, 0, _WIDEST_WALK, 32, 8)
    return [walk], _chained(_tiling(problem, 0, 64, 32, 32, warps=8), 8)


def _aligned_walks(problem: ScanProblem, source: View, columns: int) -> list[ScanTiling]:
    width, line = vector_width(source), LINE_BYTES // source.dtype.itemsize
    if problem.operands and columns >= _GRADIENT_COLUMNS:  # a backward pass, with many streams
        return [replace(_tiling(problem, 0, _GRADIENT_COLUMNS, 16, 4), stages=4)]
    if source.dtype.itemsize < 4:  # too many elements in a vector for the few warps of a pipeline
        return [_by_threads(problem, line), _by_threads(problem, WARP_THREADS)]
    if carry_words(problem.fold) > 1:
        wide = replace(_tiling(problem, 0, 4 * line, 8 * width, 8), stages=3)
        return [*([wide] if columns >= 4 * line else []), _by_threads(problem, line)]
    if columns > 4 * line:  # on long rows, a chain with so light a carry beats every walk
        return []
    return [replace(_tiling(problem, 0, min(2 * line, columns), 4 * width, 4), stages=6)]


def _by_threads(problem: ScanProblem, columns: int) -> ScanTiling:
    """A walk in which each thread scans a run of one column, with few exchanges."""
    return _tiling(problem, 0, columns, 32, 32, warps=8)


def _tiling(
    problem: ScanProblem, axis: int, least_kept: int, per_thread: int, strands: int, warps: int = 4
) -> ScanTiling:
    """Cut down to the length, the registers that the carry takes, and the size of the functions."""
    fold = problem.fold
    per_thread = min(per_thread, _CARRY_REGISTERS // carry_words(fold))
    per_thread = elements_per_thread(per_thread, fold.prologue, fold.combine, fold.epilogue)
    elements = warps * WARP_THREADS * per_thread
    span = clamp(elements // least_kept, 1, power_of_two_above(problem.length))
    return ScanTiling(FoldTile(elements // span, span, axis), warps, min(strands, per_thread, span))


def _chained(tiling: ScanTiling, radix: int) -> ScanTiling:
    # Every thread must wait on a word of its own: warps that read copies of one word at different
    # times could disagree on whether to wait again, and never meet at the next barrier.
    return replace(tiling, radix=max(radix, tiling.warps * WARP_THREADS // tiling.tile.kept, 2))


def _most_stages(problem: ScanProblem, walk: ScanTiling, hardware: Hardware) -> int:
    """All but one hold a tile of every array that is read. Triton needs some room of its own."""
    element_bytes = sum(x.dtype.itemsize for x in only_views([*problem.inputs, *problem.operands]))
    tile_bytes = walk.tile.kept * walk.tile.span * max(element_bytes, 1)
    return 1 + (hardware.shared_bytes - _SHUFFLE_BYTES) // tile_bytes


def _steps(problem: ScanProblem, tiling: ScanTiling) -> int:
    return ceil_div(problem.length, tiling.tile.span)


def _fills_gpu(problem: ScanProblem, walk: ScanTiling, hardware: Hardware) -> bool:
    programs = ceil_div(math.prod(problem.kept_shape), walk.tile.kept)
    if walk.stages > 1:
        waves = programs / hardware.sm_count
        # The smaller tiles of a backward pass share a processor, so its waves need not be whole.
        return waves >= _EVEN_SHARE * (1 if problem.operands else math.ceil(waves))
    streams = programs * max(walk.warps * WARP_THREADS, walk.tile.kept)
    return streams >= _WALKING_STREAMS * hardware.sm_count
