"""Plans for a product with many rows and columns: the work tiles that threads take."""

import itertools
import math

from steelkit._backends.cpu.plan import FMAS_FOR_EACH_READ, Plan
from steelkit._backends.cpu.products.gemm import gemm
from steelkit._backends.cpu.products.gemm_tiles import Tiling
from steelkit._backends.cpu.products.schedules import Schedule
from steelkit._backends.cpu.products.splits import Splits, splitting
from steelkit._backends.cpu.simd.target import Target
from steelkit._integers import ceil_div, round_up

_MIN_SIDE = 32  # of a work tile that is cut to feed more cores
_MIN_SPLIT_K = 1024
_STAGING_COST, _STREAMING_COST = 24, 12  # of an element, in FMAs
_CACHED_ELEMENTS, _CACHED_STAGING_COST = 1 << 17, 8  # for a `b` that is in L2 already
_EDGE_COST = 0.1  # what a narrow register tile adds to the time of its columns
_STRAGGLING = 0.05  # how late the last thread is expected to end, as a fraction of a work tile


def add_to(plan: Plan, schedule: Schedule) -> None:
    if schedule.problem.b_format is None and _is_better_transposed(schedule, plan.hardware):
        schedule = schedule.transpose()
    m, n, _ = schedule.sizes
    squares = ceil_div(m, _MIN_SIDE) * ceil_div(n, _MIN_SIDE)
    with splitting(plan, schedule, squares, _MIN_SPLIT_K) as splits:
        tiling, traits = Tiling.choose(schedule, plan.hardware), splits.traits
        rows, columns = _work_tile(schedule, splits, tiling, plan.hardware.cores)
        # A small product takes about as long again to stage and store.
        work = ceil_div(2 * min(rows, m) * min(columns, n) * splits.k, FMAS_FOR_EACH_READ)
        tiles, arguments = splits.deal(plan, (rows, columns), work)
        chunk_k = None if schedule.varies_k else tiling.chunk_k(splits.k, traits.k_alignment)
        plan.launches.append(gemm(*tiles, chunk_k, arguments, traits=traits, tiling=tiling))


def _is_better_transposed(schedule: Schedule, target: Target) -> bool:
    """Vectors should run along the result's contiguous axis, unless that leaves lanes idle."""
    m, n, _ = schedule.sizes
    if min(m, n) < target.lanes(schedule.problem.accumulator):
        return n < m
    return schedule.problem.out.strides[-2] == 1


def _work_tile(schedule: Schedule, splits: Splits, tiling: Tiling, cores: int) -> tuple[int, int]:
    """The shape that should finish soonest. Large tiles stage less, and small ones share evenly."""
    (m, n, k), traits, batch = schedule.sizes, splits.traits, math.prod(splits.batch_shape)
    b_cost = _STAGING_COST if n * k > _CACHED_ELEMENTS else _CACHED_STAGING_COST
    a_cost = _STREAMING_COST if schedule.problem.a.strides[-1] == 1 else 2 * _STAGING_COST

    def sides(size: int, unit: int, limit: int) -> list[int]:
        fewest = ceil_div(size, limit // unit * unit)
        counts = range(fewest, max(fewest, min(size // _MIN_SIDE, fewest + 2 * cores)) + 1)
        return sorted({round_up(ceil_div(size, count), unit) for count in counts})

    def time(size: tuple[int, int]) -> float:
        (rows, columns), width = size, traits.width
        rounds: float = ceil_div(batch * ceil_div(m, rows) * ceil_div(n, columns), cores)
        rounds += _STRAGGLING if cores > 1 else 0
        edges = -ceil_div(columns, width) % tiling.nr_vectors * tiling.edge_vectors * width
        return rounds * (rows * (columns + _EDGE_COST * edges) + a_cost * rows + b_cost * columns)

    column_unit = traits.block_size if schedule.masks_columns else traits.width
    heights = sides(m, traits.block_size or tiling.mr, tiling.max_rows)
    widths = sides(n, max(column_unit, traits.loader.alignment("n")), tiling.max_columns)
    return min(itertools.product(heights, widths), key=time)
