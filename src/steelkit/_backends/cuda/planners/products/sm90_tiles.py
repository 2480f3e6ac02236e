"""The tile rules of `sm90_gemm`, for operands that have no format."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from steelkit._backends.cuda.hardware import (
    BARRIER_BYTES,
    MAX_TMA_RANK,
    WARPGROUP_ROWS,
    WORD_BYTES,
    Hardware,
)
from steelkit._backends.cuda.planners.matrices import (
    can_describe,
    can_store_by_tma,
    is_transposed,
    reaches_tma,
)
from steelkit._backends.cuda.planners.products import gemm_tiles
from steelkit._backends.cuda.planners.products.gemm_tiles import LONGEST_SIDE, STEP_BYTES, Tile
from steelkit._backends.cuda.planners.products.loaders import (
    columns_of_scale,
    suits_float8_tensor_cores,
)
from steelkit._backends.cuda.sm90.traits import WARPGROUP_THREADS, tile_widths
from steelkit._integers import ceil_div, round_up
from steelkit._ir.problems import ProductProblem
from steelkit._ir.problems.products import SCALED_BLOCK
from steelkit._ir.view import View, only_views
from steelkit._sizes import recorded

LINE = 64  # halves in a cache line

_WIDTH_STEP = 16
_SHORT_K = 2048  # up to which more stages, or a cluster for one tile, cost more than they gain
_MAX_SHORT_STAGES = 8
_MAX_STAGES = 12
_STAGING_BYTES = 32 << 10  # for each tile that is being worked on
_DATA_REGISTERS = 180  # of a thread, for the accumulator and the epilogue's operands
_LATE_REGISTERS = 16  # that the mainloop frees for operands that are loaded after it
_LARGE_WEIGHT = 1 << 23  # elements, from which clusters pay even in a single wave
_LATE_WAVES, _LATE_NODES = 3, 8  # at least, and at most, for a residual that is loaded late
_FEW_ROWS = 16  # up to which the portable kernel streams the weights faster
_LEAST_STREAMED = 1 << 19  # elements of `b`: for fewer, descriptors cost more than they save

# The model of time, fitted to a sweep on an H200. Its unit is one element of a tile for one step.
_EXTRA_ROWS, _EXTRA_COLUMNS = 16, 32  # stand for the loads, of which small tiles do more per FLOP
_CLUSTER_START = 20_000
_CLUSTER_SPEED = 1.02
_STORE_STEPS = 0.5  # an epilogue takes as long as so many steps of its tile
_STEPS_PER_NODE = 0.2
_DRAIN_STEPS = 1  # until the last tile's results have left the SM


@dataclass(frozen=True)
class Sm90Tiling:
    """All but `width` is compiled in."""

    m: int
    n: int  # the columns that a tile has room for
    consumers: int = 1  # that cooperate on each tile
    turns: int = 1  # 2 if two consumers ping-pong
    cluster_m: int = 1  # at most one of these is 2
    cluster_n: int = 1
    is_swapped: bool = False  # whether the kernel computes the result's transpose
    width_step: int = 0  # or 0 if a tile has all `n` columns
    width: int = 0
    requests_late: bool = False  # whether operands are loaded only after the mainloop

    def view_of(self, problem: ProductProblem) -> ProductProblem:
        return problem.transpose() if self.is_swapped else problem

    @property
    def span(self) -> Tile:
        return self.m * self.cluster_m, self.width * self.cluster_n

    def count_tiles(self, problem: ProductProblem) -> int:
        """Including the tiles past the edge that complete a cluster."""
        return gemm_tiles.count_tiles(problem, self.span) * self.cluster_m * self.cluster_n


# Choosing a width at each step costs a tile of one consumer up to 6%, so few of those narrow.
_SMALL = Sm90Tiling(64, 128)
_MEDIUM, _LARGE = (Sm90Tiling(128, n, consumers=2, width_step=_WIDTH_STEP) for n in (128, 256))
_PING_PONG = Sm90Tiling(128, 128, turns=2)
_FOR_A_LATE_RESIDUAL = Sm90Tiling(128, 256, consumers=2, cluster_m=2, requests_late=True)

# A weight meets only one of these lists, whatever the rows of `a`, so that it needs few kernels.
# Swapped tiles fit their width to those rows, and the others to the weight's columns.
_FOR_A_SMALL_WEIGHT = (
    Sm90Tiling(64, 64),
    _SMALL,
    _MEDIUM,
    replace(_PING_PONG, cluster_n=2),
    replace(_LARGE, is_swapped=True),
    replace(_LARGE, is_swapped=True, cluster_m=2),
)
_FOR_A_LARGE_WEIGHT = (
    Sm90Tiling(64, 64, cluster_m=2),
    _SMALL,
    replace(_SMALL, is_swapped=True, cluster_n=2, width_step=_WIDTH_STEP),
    replace(_MEDIUM, cluster_n=2),
    replace(_MEDIUM, is_swapped=True, cluster_n=2),
    replace(_LARGE, is_swapped=True, cluster_m=2),
)
_FOR_FLOAT8 = (
    Sm90Tiling(64, 64),
    _SMALL,
    Sm90Tiling(128, 128, consumers=2, cluster_m=2),
    Sm90Tiling(128, 256, consumers=2, cluster_m=2),
)
# For batches, masks and segments, each in any cluster that they allow.
_FOR_MANY_MATRICES = (
    _LARGE,
    Sm90Tiling(256, 128, consumers=2),
    _PING_PONG,
    *(Sm90Tiling(*tile, turns=2) for tile in [(64, 256), (256, 64), (64, 128), (64, 64)]),
)


class Buffers(NamedTuple):
    """How the shared memory is spent."""

    stages: int
    slice_width: int  # of the result
    staged: int  # slices, for each consumer


def choose_tiling(problem: ProductProblem, hardware: Hardware) -> Sm90Tiling | None:
    """The one whose last wave ends first; None if the portable kernel is needed, or faster."""
    problem = as_stored(problem)
    (m, n, k), a, b = problem.sizes, problem.a, problem.b
    limits = gemm_tiles.tile_limits(problem)
    is_possible = (
        hardware.has_gluon
        and ((a.dtype is b.dtype and a.dtype.is_half) or _suits_float8_loader(problem, hardware))
        and all(side >= WARPGROUP_ROWS for side in (n, *limits))
        and (m >= WARPGROUP_ROWS or _streams_a_weight(problem))
        and reaches_tma(a.transpose() if a.dtype.is_float8 else a, n, hardware, a.dtype.is_float8)
        and reaches_tma(b, gemm_tiles.reuse_of_b(problem), hardware, b.dtype.is_float8)
        and (problem.totals or all(can_store_by_tma(x, hardware) for x in problem.outputs))
        and _can_follow_schedule(problem)
    )
    if not is_possible or gemm_tiles.needs_splits(problem, hardware):
        return None
    tilings = tuple(dict.fromkeys(_candidates(problem, hardware)))
    if not tilings:
        return None
    if problem.totals:
        stores, nodes = 0.0, len(problem.totals.fold.combine.nodes)
    else:
        stores, nodes = sum(x.dtype.itemsize / 2 for x in problem.others) + 1, 0
    epilogue = _STORE_STEPS * stores + _STEPS_PER_NODE * (len(problem.epilogue.nodes) + nodes)
    search = _search(tilings, epilogue, problem.segmented_axis == "m", hardware.sm_count)
    sizes = math.prod(problem.batch_shape), round_up(m, _WIDTH_STEP), round_up(n, _WIDTH_STEP)
    best, width = search(*sizes, ceil_div(k, step_k(problem)))
    return replace(tilings[best], width=width)


def step_k(problem: ProductProblem) -> int:
    return STEP_BYTES // problem.a.dtype.itemsize


def _suits_float8_loader(problem: ProductProblem, hardware: Hardware) -> bool:
    shares_scales = not problem.scales or columns_of_scale(problem) > 1
    return suits_float8_tensor_cores(problem, hardware) and shares_scales and not problem.totals


def as_stored(problem: ProductProblem) -> ProductProblem:
    """With the narrowest result first, as it sizes the staging blocks. TMA itself accumulates."""
    if problem.accumulates:
        return problem.into(problem.out)
    if not problem.others:
        return problem
    sizes = [view.dtype.itemsize for view in problem.outputs]
    return problem.giving(sorted(range(len(sizes)), key=sizes.__getitem__))


def _is_one_matrix(problem: ProductProblem) -> bool:
    return problem.schedule is None and math.prod(problem.batch_shape) == 1


def _streams_a_weight(problem: ProductProblem) -> bool:
    m, n, k = problem.sizes
    return _is_one_matrix(problem) and m > _FEW_ROWS and n * k >= _LEAST_STREAMED


def _candidates(problem: ProductProblem, hardware: Hardware) -> Iterator[Sm90Tiling]:
    limits, clusters = gemm_tiles.tile_limits(problem), _clusters(problem, hardware)
    # An operand of the result's shape leaves no registers for a large tile, so needs ping-pong.
    loads_tiles = any(all(view.strides[-2:]) for view in only_views(problem.operands))
    if problem.a.dtype.is_float8:
        listed = [*_FOR_FLOAT8]
    elif _is_one_matrix(problem):
        _, n, k = problem.sizes
        is_large = k > _SHORT_K and n * k >= _LARGE_WEIGHT and not loads_tiles
        listed = [*(_FOR_A_LARGE_WEIGHT if is_large else _FOR_A_SMALL_WEIGHT)]
    else:
        listed = [
            replace(tiling, cluster_m=down, cluster_n=across)
            for tiling in _FOR_MANY_MATRICES
            for down, across in clusters
        ]
    if loads_tiles and (2, 1) in clusters and _may_load_late(problem, hardware):
        yield _FOR_A_LATE_RESIDUAL
    can_swap = not (loads_tiles or problem.totals) and is_transposed(problem.a.transpose())
    for tiling in listed:
        if (tiling.cluster_m, tiling.cluster_n) not in clusters:
            tiling = replace(tiling, cluster_m=1, cluster_n=1)
        tiling = replace(tiling, is_swapped=tiling.is_swapped and can_swap)
        seen = tiling.view_of(problem)
        stays_in_blocks = _divides(tiling.m, limits[0]) and _divides(tiling.n, limits[1])
        if stays_in_blocks and _registers(seen, tiling, hardware) <= _DATA_REGISTERS:
            yield replace(tiling, width_step=_width_step(seen, tiling, hardware))


def _may_load_late(problem: ProductProblem, hardware: Hardware) -> bool:
    """After a long mainloop, waiting for a residual costs less than smaller tiles would."""
    (_, _, k), (residual, *others) = problem.sizes, problem.operands
    return (
        _is_one_matrix(problem)
        and is_transposed(problem.b)
        and not is_transposed(problem.a)
        and not (others or problem.others or problem.totals)
        and all(x.dtype.is_half for x in (problem.a, problem.out, residual))
        and isinstance(residual, View)
        and can_describe(residual, hardware)
        and len(problem.epilogue.nodes) <= _LATE_NODES
        and k > _SHORT_K
        and gemm_tiles.count_tiles(problem, (128, 256)) >= _LATE_WAVES * hardware.sm_count
    )


def _width_step(problem: ProductProblem, tiling: Sm90Tiling, hardware: Hardware) -> int:
    """A width that splits a cache line is fast only if it counts rows of `b` in memory."""
    lands = landing_operand(problem, tiling, hardware) is not None
    has_no_axis_for_windows = problem.out.rank == MAX_TMA_RANK
    if not tiling.width_step or problem.masks or problem.totals or lands or has_no_axis_for_windows:
        return 0
    return tiling.width_step if is_transposed(problem.b) else LINE


@functools.lru_cache(maxsize=256)
def _search(
    tilings: tuple[Sm90Tiling, ...], epilogue: float, has_pieces: bool, sm_count: int
) -> Callable[..., tuple[int, int]]:
    """From the sizes to the number of the fastest tiling, and its width."""

    def times(at: int, batch: int, m: int, n: int, steps: int) -> Iterator[tuple[float, int, int]]:
        tiling = tilings[at]
        m, n = (n, m) if tiling.is_swapped else (m, n)
        down = batch * ceil_div(m, tiling.m * tiling.cluster_m) * tiling.cluster_m
        is_cluster = tiling.cluster_m != tiling.cluster_n
        for width in tile_widths(tiling.n, tiling.width_step or tiling.n):
            tiles = down * ceil_div(n, width * tiling.cluster_n) * tiling.cluster_n
            load = tiles / sm_count
            # Only the GPU knows the number of pieces. On average, their last wave is half empty.
            waves = max(load + 0.5, 1) if has_pieces else math.ceil(load)
            columns = max(width, min(n, LINE))  # narrower tiles are no faster
            area = (tiling.m + _EXTRA_ROWS) * (columns + _EXTRA_COLUMNS)
            # SMs share L2 and the power limit, so half the time goes by the work and not the waves.
            mainloops = (waves + load) / 2 * steps * area
            if is_cluster:
                mainloops = mainloops / _CLUSTER_SPEED + _CLUSTER_START
            exposed = epilogue * (waves if tiling.turns == 1 else 1) + _DRAIN_STEPS
            yield mainloops + exposed * tiling.m * columns, at, width

    @recorded
    def fastest(*sizes: int) -> tuple[int, int]:
        found = (each for at in range(len(tilings)) for each in times(at, *sizes))
        return min(found, key=lambda each: each[0])[1:]

    return fastest


def _can_follow_schedule(problem: ProductProblem) -> bool:
    if problem.segmented_axis != "k":
        return not (problem.masks and gemm_tiles.scales_blocks(problem))
    # TMA can cut a block short only between rows of memory, and the kernel writes every member.
    k_counts_rows = is_transposed(problem.a) and not is_transposed(problem.b)
    return k_counts_rows and not gemm_tiles.is_sparse(problem)


def _divides(side: int, limit: int) -> bool:
    """Whether tiles stay inside the blocks that a mask tells apart."""
    return limit >= LONGEST_SIDE or limit % side == 0


def _clusters(problem: ProductProblem, hardware: Hardware) -> list[Tile]:
    """The possible shapes. Both programs of a cluster must take the same steps."""
    masks, shapes = problem.masks, [(1, 1)]
    if problem.segmented_axis != "m" and not (masks and (masks.out or masks.lhs)):
        shapes.append((2, 1))
    if not (masks and (masks.out or masks.rhs)):
        shapes.append((1, 2))
    return shapes if hardware.sm_count % 2 == 0 else shapes[:1]


def _registers(problem: ProductProblem, tiling: Sm90Tiling, hardware: Hardware) -> float:
    sums = tiling.m * tiling.n / (tiling.consumers * WARPGROUP_THREADS)

    def held(view: View) -> float:
        by_row, by_column = view.strides[-2:]
        elements = (sums if by_row else tiling.n / 4) if by_column else 4
        return elements * max(view.dtype.itemsize, 2) / 4

    landing = landing_operand(problem, tiling, hardware)
    loaded = [operand for number, operand in enumerate(problem.operands) if number != landing]
    return sums + sum(map(held, only_views(loaded))) - _LATE_REGISTERS * problem.a.dtype.is_float8


def _is_staged_whole(problem: ProductProblem, tiling: Sm90Tiling) -> bool:
    tile_bytes = tiling.m * tiling.n * problem.out.dtype.itemsize
    return tile_bytes <= _STAGING_BYTES and not problem.totals


def landing_operand(problem: ProductProblem, tiling: Sm90Tiling, hardware: Hardware) -> int | None:
    """The number of an operand, such as a residual, that TMA can bring to the staging block."""
    for number, operand in enumerate(problem.operands if _is_staged_whole(problem, tiling) else ()):
        is_like_out = operand.dtype is problem.out.dtype
        if isinstance(operand, View) and is_like_out and can_describe(operand, hardware):
            return number
    return None


def scale_words(problem: ProductProblem, tiling: Sm90Tiling) -> tuple[int, ...]:
    """The block scales in a stage: those of a tile's rows, and those of its columns."""
    return (tiling.m, ceil_div(tiling.n, SCALED_BLOCK)) if problem.scales else ()


def choose_buffers(problem: ProductProblem, tiling: Sm90Tiling, hardware: Hardware) -> Buffers:
    """As many pipeline stages as help. The memory that is left over stages more of the result."""
    k, column_bytes = problem.sizes[2], tiling.m * problem.out.dtype.itemsize
    least_staged = 1 if _is_staged_whole(problem, tiling) else 2
    fitting = _STAGING_BYTES // (least_staged * column_bytes)
    slice_width = min(tiling.n, fitting)
    slice_bytes = 0 if problem.totals else slice_width * column_bytes * tiling.turns
    stage_bytes = (tiling.m + tiling.n) * STEP_BYTES
    if problem.scales:  # those of the columns are few enough to count as barriers
        stage_bytes += tiling.m * WORD_BYTES
    room = hardware.shared_bytes - BARRIER_BYTES
    stages = min((room - least_staged * slice_bytes) // stage_bytes, _MAX_STAGES)
    if stages * step_k(problem) < k <= _SHORT_K:
        stages = min(stages, _MAX_SHORT_STAGES)
    if problem.totals:
        return Buffers(stages, 0, 0)
    staged = min((room - stages * stage_bytes) // slice_bytes, ceil_div(tiling.n, slice_width))
    return Buffers(stages, slice_width, staged)
