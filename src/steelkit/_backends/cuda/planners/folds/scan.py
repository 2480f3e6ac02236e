"""Plans for a ScanProblem: a sequential scan if the kept axes fill the GPU, else a chained one."""

import math
from dataclasses import dataclass, replace
from typing import Any

from steelkit._backends.cuda.hardware import LINE_BYTES, WARP_THREADS, Hardware
from steelkit._backends.cuda.plan import Function, Launch, Plan
from steelkit._backends.cuda.planners.elementwise import elements_per_thread, plan_zeros
from steelkit._backends.cuda.planners.folds.arguments import (
    carry_words,
    fold_arguments,
    fold_traits,
    folded_tile_axis,
    kept_within,
)
from steelkit._backends.cuda.planners.operands import (
    all_strided,
    is_ragged,
    largest,
    load_width,
    vector_width,
)
from steelkit._backends.cuda.portable.folds.carries import FoldTile
from steelkit._backends.cuda.portable.folds.chained_scan import chained_scan
from steelkit._backends.cuda.portable.folds.scan_tile import ScanMode
from steelkit._backends.cuda.portable.folds.sequential_scan import RUN, sequential_scan
from steelkit._integers import ceil_div, round_up, tile_side
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import ScanProblem
from steelkit._ir.view import View, only_views

_FEW_TILES = 4  # clearing the status words and looking back cost as much as this many tiles
_CARRY_REGISTERS = 64  # of one thread
_MOST_REGISTERS = 128  # of a thread that holds many: with more, an SM has room for a program fewer
_COSTLY_NODES = 12  # a larger combine is worth loading in slices, which halves its calls
_MAX_COLUMNS = 512
_GRADIENT_COLUMNS = 64
_SHUFFLE_BYTES = 32 << 10
_STREAMS_PER_SM = 480  # threads or columns that a sequential scan needs to hide unpipelined loads
_EVEN_PERCENT = 90  # a pipelined sequential scan wins only if it fills this much of its waves


@dataclass(frozen=True)
class ScanTiling:
    tile: FoldTile
    warps: int
    slices: int
    stages: int = 1
    registers: int | None = None
    radix: int | None = None  # of a chained scan's tree; None for a sequential scan


def plan_scan(plan: Plan, problem: ScanProblem) -> None:
    tiling = _choose_tiling(problem, plan.hardware)
    tile, kept_shape = tiling.tile, problem.kept_shape
    views = only_views(problem.streams)
    seed = Function(problem.seed, len(problem.initial))
    arguments = fold_arguments(problem, len(kept_shape), tile, views) | {
        "initial": all_strided(problem.initial, len(kept_shape)),
        "operands": all_strided(problem.operands, len(kept_shape), 1),
        "outputs": all_strided(problem.outputs, len(kept_shape), 1),
        "MODE": ScanMode(seed, problem.reverse, problem.inclusive, tiling.slices),
    }
    traits = fold_traits(views, tile)
    kept_tiles = ceil_div(math.prod(kept_shape), tile.kept)
    radix = tiling.radix
    threads: dict[str, Any] = {"warps": tiling.warps, "registers": tiling.registers}
    if radix is None:
        arguments["STAGES"] = tiling.stages
        plan.launches.append(Launch(sequential_scan, traits, kept_tiles, arguments, **threads))
        return

    nodes = [ceil_div(problem.length, tile.span)]  # at each level
    while nodes[-1] > radix:
        nodes.append(ceil_div(nodes[-1], radix))
    plane = kept_tiles * sum(nodes) * tile.kept
    status = plan_zeros(plan, (1 + plane * carry_words(problem.fold),), DType.int64)
    arguments |= {"status": status, "plane": plane, "levels": len(nodes), "RADIX": radix}
    arguments["RAGGED"] = tile.axis == 1 and not problem.reverse and is_ragged(views)
    programs = kept_tiles * nodes[0]
    plan.launches.append(Launch(chained_scan, traits, programs, arguments, **threads))


def _choose_tiling(problem: ScanProblem, hardware: Hardware) -> ScanTiling:
    source = largest(only_views(problem.streams))
    if folded_tile_axis(source, len(problem.kept_shape)) == 1:
        sequential, chain = _along_rows(problem, source)
    else:
        sequential, chain = _down_columns(problem, source)
    for tiling in sequential:
        if _fills_gpu(problem, tiling, hardware) and _tile_count(problem, tiling) <= RUN.value**2:
            return _within_shared_memory(problem, tiling, hardware)
    if _tile_count(problem, chain) <= _FEW_TILES:
        return replace(sequential[-1] if chain.tile.axis == 1 else chain, radix=None)
    return chain


def _is_costly(problem: ScanProblem) -> bool:
    return len(problem.fold.combine.nodes) > _COSTLY_NODES


def _along_rows(problem: ScanProblem, source: View) -> tuple[list[ScanTiling], ScanTiling]:
    """The sequential scans to try, best first, and the chained scan to fall back on."""
    kept = kept_within(source, len(problem.kept_shape), LINE_BYTES)
    is_wide = load_width(source, -1) == vector_width(source) and not problem.reverse
    if _is_costly(problem):
        slices, chain_slices, chain_elements = 16, 16, 32
    elif is_wide:
        slices, chain_slices, chain_elements = 1, 1, 64
    else:
        slices, chain_slices, chain_elements = 4, 8, 32
    # Each row costs a thread registers of its own, so a tile of short ones must be smaller.
    tiling = _tiling(problem, 1, kept, 8 if problem.length <= 128 else 16, slices)
    chain = _chained(_tiling(problem, 1, kept, chain_elements, chain_slices), 16)
    return [tiling], _with_few_registers(problem, chain) if chain_elements == 64 else chain


def _down_columns(problem: ScanProblem, source: View) -> tuple[list[ScanTiling], ScanTiling]:
    columns = tile_side(problem.kept_shape[-1], 1, _MAX_COLUMNS)
    width, line = load_width(source, -2), LINE_BYTES // source.dtype.itemsize
    if _is_costly(problem) and columns >= WARP_THREADS:
        chain = _chained(_tiling(problem, 0, WARP_THREADS, 32, 32), 4)
        return [_with_few_registers(problem, _by_threads(problem, WARP_THREADS))], chain
    if width == vector_width(source) and columns >= line:
        # Triton gives a slice and a node's children one layout only if they have the same shape.
        chain = _tiling(problem, 0, line, 64, 16 // min(carry_words(problem.fold), 2))
        sequential = _aligned_sequential(problem, source, columns)
        return sequential, _chained(chain, chain.tile.span // chain.slices)
    if width == columns > 1:  # a row is one load, and a single warp needs no barriers
        tiling = _tiling(problem, 0, columns, 64, 1, warps=1)
        return [tiling], _chained(tiling, 16)
    if columns < 64:
        tiling = _tiling(problem, 0, columns, 32, 32)
        return [tiling], _chained(tiling, 16)
    # Neighbouring tiles share the sectors at their edges. The programs of a sequential scan drift
    # apart, and then write each such sector to memory twice, so their tiles must be very wide.
    tiling = _tiling(problem, 0, _MAX_COLUMNS, 32, 8)
    return [tiling], _chained(_tiling(problem, 0, 64, 32, 32, warps=8), 8)


def _aligned_sequential(problem: ScanProblem, source: View, columns: int) -> list[ScanTiling]:
    width, line = vector_width(source), LINE_BYTES // source.dtype.itemsize
    if problem.operands and columns >= _GRADIENT_COLUMNS:  # a backward pass, with many streams
        return [replace(_tiling(problem, 0, _GRADIENT_COLUMNS, 16, 4), stages=4)]
    if source.dtype.itemsize < 4:  # too many elements in a vector for the few warps of a pipeline
        return [_by_threads(problem, line), _by_threads(problem, WARP_THREADS)]
    if carry_words(problem.fold) > 1:
        wide = replace(_tiling(problem, 0, 4 * line, 8 * width, 8), stages=3)
        return [*([wide] if columns >= 4 * line else []), _by_threads(problem, line)]
    if columns > 4 * line:  # on long rows with a carry of one word, a chained scan always wins
        return []
    return [replace(_tiling(problem, 0, min(2 * line, columns), 4 * width, 4), stages=6)]


def _by_threads(problem: ScanProblem, columns: int) -> ScanTiling:
    """Each thread scans a run of one column, so threads exchange few values."""
    return _tiling(problem, 0, columns, 32, 32, warps=8)


def _tiling(
    problem: ScanProblem, axis: int, least_kept: int, per_thread: int, slices: int, warps: int = 4
) -> ScanTiling:
    """The tile shrinks if the axis is short, the carry wide, or the functions large."""
    fold = problem.fold
    per_thread = min(per_thread, _CARRY_REGISTERS // carry_words(fold))
    per_thread = elements_per_thread(per_thread, fold.prologue, fold.combine, fold.epilogue)
    elements = warps * WARP_THREADS * per_thread
    span = tile_side(problem.length, 1, elements // least_kept)
    return ScanTiling(FoldTile(elements // span, span, axis), warps, min(slices, per_thread, span))


def _with_few_registers(problem: ScanProblem, tiling: ScanTiling) -> ScanTiling:
    """Left to itself, ptxas may take a few too many. 64-bit arithmetic does need more."""
    is_narrow = all(dtype.bits <= 32 for dtype in problem.fold.carry)
    return replace(tiling, registers=_MOST_REGISTERS) if is_narrow else tiling


def _chained(tiling: ScanTiling, radix: int) -> ScanTiling:
    # Every thread must wait on a word of its own: warps that read copies of one word at different
    # times could disagree on whether to wait again, and never meet at the next barrier.
    return replace(tiling, radix=max(radix, tiling.warps * WARP_THREADS // tiling.tile.kept, 2))


def _within_shared_memory(problem: ScanProblem, tiling: ScanTiling, gpu: Hardware) -> ScanTiling:
    """All stages but one hold a tile of each input in shared memory. Triton needs some too."""
    element_bytes = sum(x.dtype.itemsize for x in only_views([*problem.inputs, *problem.operands]))
    tile_bytes = tiling.tile.kept * tiling.tile.span * max(element_bytes, 1)
    most = 1 + (gpu.shared_bytes - _SHUFFLE_BYTES) // tile_bytes
    return replace(tiling, stages=min(tiling.stages, most))


def _tile_count(problem: ScanProblem, tiling: ScanTiling) -> int:
    return ceil_div(problem.length, tiling.tile.span)


def _fills_gpu(problem: ScanProblem, tiling: ScanTiling, hardware: Hardware) -> bool:
    programs = ceil_div(math.prod(problem.kept_shape), tiling.tile.kept)
    if tiling.stages > 1:
        # A backward pass's tiles are small enough to share an SM, so its waves need not be whole.
        places = hardware.sm_count if problem.operands else round_up(programs, hardware.sm_count)
        return 100 * programs >= _EVEN_PERCENT * places
    streams = programs * max(tiling.warps * WARP_THREADS, tiling.tile.kept)
    return streams >= _STREAMS_PER_SM * hardware.sm_count
