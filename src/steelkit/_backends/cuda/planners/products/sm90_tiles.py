"""The tile rules of `sm90_gemm`, for operands that have no format."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from steelkit._backends.cuda.hardware import BARRIER_BYTES, WARPGROUP_ROWS, Hardware
from steelkit._backends.cuda.planners.matrices import (
    can_describe,
    can_store_by_tma,
    is_transposed,
    reaches_tma,
)
from steelkit._backends.cuda.planners.products import gemm_tiles
from steelkit._backends.cuda.planners.products.gemm_tiles import LONGEST_SIDE, Tile
from steelkit._backends.cuda.sm90.traits import WARPGROUP_THREADS
from steelkit._integers import ceil_div, power_of_two_above
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View, only_views
from steelkit._sizes import recorded

TILE_K = 64  # of a step: the widest swizzle, in halves

_LINE = 64  # halves in a cache line
_SHORT_K = 2048  # up to which more stages, or a cluster for one tile, cost more than they gain
_MAX_SHORT_STAGES = 6
_MAX_STAGES = 12
_STAGING_BYTES = 32 << 10  # for each tile that is being worked on
_DATA_REGISTERS = 180  # of a thread, for the accumulator and the epilogue's operands

# The speed of each tile on an H100, relative to the best. Small tiles load more for each FLOP.
_TILE_SPEEDS = {
    (128, 256): 1.0,
    (128, 240): 0.98,
    (128, 224): 0.98,
    (128, 208): 0.97,
    (128, 192): 0.97,
    (128, 176): 0.95,
    (128, 160): 0.94,
    (128, 144): 0.92,
    (128, 128): 0.9,
    (128, 96): 0.8,
    (256, 128): 0.96,
    (256, 64): 0.8,
    (64, 256): 0.82,
    (64, 128): 0.71,
    (64, 64): 0.51,
}
_LARGEST_PING_PONG_TILE = 128 * 160

# The speed of a cluster that shares its larger block, and of one that shares the smaller.
_CLUSTER_SPEEDS = (1.02, 1.01)

# The time of an epilogue, in steps of the same tile.
_STORE_STEPS = 0.5
_STEPS_PER_NODE = 0.2


@dataclass(frozen=True)
class Sm90Tiling:
    m: int
    n: int
    consumers: int  # that cooperate on each tile
    cluster_m: int = 1  # at most one of these is 2
    cluster_n: int = 1
    is_swapped: bool = False  # whether the kernel computes the result's transpose

    def view_of(self, problem: ProductProblem) -> ProductProblem:
        return problem.transpose() if self.is_swapped else problem

    @property
    def span(self) -> Tile:
        return self.m * self.cluster_m, self.n * self.cluster_n

    def count_tiles(self, problem: ProductProblem) -> int:
        """Including the tiles past the edge that complete a cluster."""
        return gemm_tiles.count_tiles(problem, self.span) * self.cluster_m * self.cluster_n


class Buffers(NamedTuple):
    """How the shared memory is spent."""

    stages: int
    slice_width: int  # of the result
    staged: int  # slices, for each consumer


def choose_tiling(problem: ProductProblem, hardware: Hardware) -> Sm90Tiling | None:
    """The one whose last wave ends first; None if the portable kernel is needed, or faster."""
    (m, n, k), a, b = problem.sizes, problem.a, problem.b
    limits = gemm_tiles.tile_limits(problem)
    is_possible = (
        hardware.has_gluon
        and a.dtype is b.dtype
        and a.dtype.is_half
        and all(side >= WARPGROUP_ROWS for side in (m, n, *limits))
        and reaches_tma(a, n, hardware)
        and reaches_tma(b, gemm_tiles.reuse_of_b(problem), hardware)
        and can_store_by_tma(problem.out, hardware)
        and _can_follow_schedule(problem)
    )
    if not is_possible or gemm_tiles.needs_splits(problem, hardware):
        return None

    speeds, counts = list[tuple[Sm90Tiling, float]](), []
    for tile, speed in _TILE_SPEEDS.items():
        stays_in_blocks = _divides(tile[0], limits[0]) and _divides(tile[1], limits[1])
        for alone in _arrangements(problem, tile) if stays_in_blocks else ():
            seen = alone.view_of(problem)
            if _registers(seen, alone, hardware) > _DATA_REGISTERS:
                continue
            clusters = _clusters(seen, alone) if hardware.sm_count % 2 == 0 else {}
            for tiling, gain in {alone: 1, **clusters}.items():
                speeds.append((tiling, speed * gain))
                counts.append(tiling.count_tiles(seen))
    if not speeds:
        return None
    epilogue = _STORE_STEPS + _STEPS_PER_NODE * len(problem.epilogue.nodes)
    search = _search(tuple(speeds), epilogue, problem.segmented_axis == "m", hardware.sm_count)
    [best] = search(ceil_div(k, TILE_K), *counts)
    return speeds[best][0]


@functools.lru_cache(maxsize=256)
def _search(
    speeds: tuple[tuple[Sm90Tiling, float], ...], epilogue: float, has_pieces: bool, sm_count: int
) -> Callable[..., tuple[int]]:
    """From the steps and each tiling's tiles to the fastest. Clusters follow their lone tiling."""

    def time(tiling: Sm90Tiling, speed: float, tiles: int, steps: int) -> float:
        # The number of pieces is known only on the GPU. On average, their last wave is half empty.
        waves = max(tiles / sm_count + 0.5, 1) if has_pieces else ceil_div(tiles, sm_count)
        exposed = epilogue * (waves if tiling.consumers == 2 else 1)
        return tiling.m * tiling.n * (waves * steps / speed + exposed)

    @recorded
    @functools.lru_cache(maxsize=1024)
    def fastest(steps: int, *counts: int) -> tuple[int]:
        times, is_long = {}, False
        for at, ((tiling, speed), tiles) in enumerate(zip(speeds, counts, strict=True)):
            is_alone = tiling.cluster_m == tiling.cluster_n
            if is_alone:
                is_long = tiles > sm_count or steps * TILE_K > _SHORT_K
            if is_alone or is_long:
                times[at] = time(tiling, speed, tiles, steps)
        return (min(times, key=times.__getitem__),)

    return fastest


def _can_follow_schedule(problem: ProductProblem) -> bool:
    if problem.segmented_axis != "k":
        return not gemm_tiles.scales_blocks(problem)
    # TMA can cut a block short only between rows of memory, and the kernel writes every member.
    k_counts_rows = is_transposed(problem.a) and not is_transposed(problem.b)
    return k_counts_rows and not gemm_tiles.is_sparse(problem)


def _arrangements(problem: ProductProblem, tile: Tile) -> list[Sm90Tiling]:
    """A side that splits a cache line is fast only if it counts rows of an operand in memory."""
    plain = Sm90Tiling(*tile, 1 if math.prod(tile) <= _LARGEST_PING_PONG_TILE else 2)
    if tile[1] % _LINE == 0:
        return [plain]
    arrangements = [plain] if is_transposed(problem.b) and tile[1] % (_LINE // 2) == 0 else []
    loads_tiles = any(all(view.strides[-2:]) for view in only_views(problem.operands))
    is_plain = not (problem.masks or problem.segments or loads_tiles)
    if is_transposed(problem.a.transpose()) and is_plain:
        arrangements.append(Sm90Tiling(*tile, consumers=2, is_swapped=True))
    return arrangements


def _divides(side: int, limit: int) -> bool:
    """Whether tiles stay inside the blocks that a mask tells apart."""
    return limit >= LONGEST_SIDE or limit % side == 0


def _clusters(problem: ProductProblem, alone: Sm90Tiling) -> dict[Sm90Tiling, float]:
    """The possible clusters, with their speeds. Both programs must take the same steps."""
    (m, n, _), masks = problem.sizes, problem.masks
    shares_b, shares_a = replace(alone, cluster_m=2), replace(alone, cluster_n=2)
    best_first = [shares_b, shares_a] if (alone.n, n) > (alone.m, m) else [shares_a, shares_b]
    clusters = dict(zip(best_first, _CLUSTER_SPEEDS, strict=True))
    if problem.segmented_axis == "m" or (masks and (masks.out or masks.lhs)):
        del clusters[shares_b]
    if masks and (masks.out or masks.rhs):
        del clusters[shares_a]
    return clusters


def _registers(problem: ProductProblem, tiling: Sm90Tiling, hardware: Hardware) -> float:
    sums = tiling.m * tiling.n / (tiling.consumers * WARPGROUP_THREADS)

    def held(view: View) -> float:
        by_row, by_column = view.strides[-2:]
        elements = (sums if by_row else tiling.n / 4) if by_column else 4
        return elements * max(view.dtype.itemsize, 2) / 4

    landing = landing_operand(problem, tiling, hardware)
    loaded = [operand for number, operand in enumerate(problem.operands) if number != landing]
    return sums + sum(map(held, only_views(loaded)))


def _is_staged_whole(problem: ProductProblem, tiling: Sm90Tiling) -> bool:
    tile_bytes = tiling.m * tiling.n * problem.out.dtype.itemsize
    return tiling.n.bit_count() == 1 and tile_bytes <= _STAGING_BYTES


def landing_operand(problem: ProductProblem, tiling: Sm90Tiling, hardware: Hardware) -> int | None:
    """The number of an operand, such as a residual, that TMA can bring to the staging block."""
    for number, operand in enumerate(problem.operands if _is_staged_whole(problem, tiling) else ()):
        is_like_out = operand.dtype is problem.out.dtype
        if isinstance(operand, View) and is_like_out and can_describe(operand, hardware):
            return number
    return None


def choose_buffers(
    problem: ProductProblem, tiling: Sm90Tiling, consumers: int, hardware: Hardware
) -> Buffers:
    """As many pipeline stages as help. The memory that is left over stages more of the result."""
    k, column_bytes = problem.sizes[2], tiling.m * problem.out.dtype.itemsize
    least_staged = 1 if _is_staged_whole(problem, tiling) else 2
    fitting = _STAGING_BYTES // (least_staged * column_bytes)
    # A slice can be copied in pieces only if its rows in memory are one swizzle wide.
    is_divisible = tiling.is_swapped and problem.out.dtype.is_half
    slice_width = fitting if is_divisible else math.gcd(tiling.n, fitting)
    slice_bytes = slice_width * column_bytes * consumers // tiling.consumers
    stage_bytes = (tiling.m + power_of_two_above(tiling.n)) * TILE_K * problem.a.dtype.itemsize
    room = hardware.shared_bytes - BARRIER_BYTES
    stages = min((room - least_staged * slice_bytes) // stage_bytes, _MAX_STAGES)
    if stages * TILE_K < k <= _SHORT_K:
        stages = min(stages, _MAX_SHORT_STAGES)
    staged = min((room - stages * stage_bytes) // slice_bytes, ceil_div(tiling.n, slice_width))
    return Buffers(stages, slice_width, staged)
