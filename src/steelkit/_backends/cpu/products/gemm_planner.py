"""Plans for a product with many rows and columns: the work tiles that threads take."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from steelkit._backends.cpu.plan import ENOUGH_ITEMS, FMAS_FOR_EACH_READ, Plan
from steelkit._backends.cpu.products.gemm import gemm
from steelkit._backends.cpu.products.gemm_tiles import Tiling
from steelkit._backends.cpu.products.schedules import Schedule
from steelkit._backends.cpu.products.splits import Splits, splitting, whole_k
from steelkit._backends.simd.target import Target
from steelkit._integers import bucket, ceil_div, round_up
from steelkit._ir.view import View
from steelkit._sizes import at_least, at_most, recorded

_MIN_SIDE = 32  # of a work tile that is cut to feed more cores
_MIN_SPLIT_K = 1024
_FOLDED_ROWS = 256  # a work tile with fewer rows or columns spends long on staging
_STAGING_COST, _STREAMING_COST = 24, 12  # of an element, in FMAs
_CACHED_ELEMENTS, _CACHED_STAGING_COST = 1 << 17, 8  # for a `b` that is in L2 already
_EDGE_COST = 0.1  # what a narrow register tile adds to the time of its columns
_EVEN_BATCH = 32  # this many matrices for each core are shared evenly, however they are cut
_STRAGGLING = 0.05  # how late the last thread is expected to end, as a fraction of a work tile


class _Costs(NamedTuple):
    """All but the sizes that decides the shape of a work tile."""

    units: tuple[int, int]  # of its rows and its columns
    of_a: int
    of_b: int
    tiling: Tiling
    width: int
    cores: int


def add_to(plan: Plan, schedule: Schedule) -> None:
    if schedule.problem.has_plain_factors and _is_better_transposed(schedule, plan.hardware):
        schedule = schedule.transpose()
    m, n, _ = schedule.sizes
    squares = ceil_div(m, _MIN_SIDE) * ceil_div(n, _MIN_SIDE)
    with splitting(plan, schedule, squares, _MIN_SPLIT_K) as splits:
        tiling = Tiling.choose(schedule, plan.hardware)
        _add_launch(plan, splits, tiling, _work_tile(schedule, splits, tiling, plan.hardware.cores))


def add_folded(plan: Plan, schedule: Schedule) -> list[View]:
    """Returns the carries of the work tiles. Their columns fix the order, so ignore the cores."""
    problem, (m, n, _), tiling = (
        schedule.problem,
        schedule.sizes,
        Tiling.choose(schedule, plan.hardware),
    )
    assert problem.totals
    width, batch = plan.hardware.lanes(problem.accumulator), problem.batch_shape
    wanted = ceil_div(ENOUGH_ITEMS // 4, math.prod(batch) * ceil_div(m, _FOLDED_ROWS))
    across = at_least(ceil_div(n, tiling.max_columns), at_most(wanted, n // _FOLDED_ROWS))
    columns = at_most(round_up(ceil_div(n, across), width), tiling.max_columns)
    across = ceil_div(n, columns)
    sharers = ceil_div(plan.hardware.cores, math.prod(batch) * across)
    down = round_up(ceil_div(m, tiling.max_rows), at_most(sharers, ceil_div(m, _MIN_SIDE)))
    carries = [plan.temporary((*batch, across, m), x) for x in problem.totals.fold.carry]
    splits = whole_k(plan, schedule, tuple(x.insert_axis(-3) for x in carries))
    _add_launch(plan, splits, tiling, (round_up(ceil_div(m, down), tiling.mr), columns))
    return [x.transpose() for x in carries]


def _add_launch(plan: Plan, splits: Splits, tiling: Tiling, tile: tuple[int, int]) -> None:
    (m, n, _), (rows, columns), traits = splits.schedule.sizes, tile, splits.traits
    # A small product takes about as long again to stage and store.
    work = ceil_div(2 * at_most(rows, m) * at_most(columns, n) * splits.k, FMAS_FOR_EACH_READ)
    tiles, arguments = splits.deal(plan, tile, work)
    chunk_k = None if splits.schedule.varies_k else tiling.chunk_k(splits.k, traits.k_alignment)
    plan.launches.append(gemm(*tiles, chunk_k, arguments, traits=traits, tiling=tiling))


def _is_better_transposed(schedule: Schedule, target: Target) -> bool:
    """Vectors should run along the result's contiguous axis, unless that leaves lanes idle."""
    m, n, _ = schedule.sizes
    if at_most(m, n) < target.lanes(schedule.problem.accumulator):
        return n < m
    return schedule.problem.out.strides[-2] == 1


def _work_tile(schedule: Schedule, splits: Splits, tiling: Tiling, cores: int) -> tuple[int, int]:
    (m, n, k), traits = schedule.sizes, splits.traits
    column_unit = traits.block_size if schedule.masks_columns else traits.width
    units = traits.block_size or tiling.mr, max(column_unit, traits.loader.alignment("n"))
    b_cost = _STAGING_COST if n * k > _CACHED_ELEMENTS else _CACHED_STAGING_COST
    a_cost = _STREAMING_COST if schedule.problem.a.strides[-1] == 1 else 2 * _STAGING_COST
    batch = at_most(math.prod(splits.batch_shape), _EVEN_BATCH * cores)
    costs = _Costs(units, a_cost, b_cost, tiling, traits.width, cores)
    down, across = _best_grid(ceil_div(m, units[0]), ceil_div(n, units[1]), batch, costs)
    return round_up(ceil_div(m, down), units[0]), round_up(ceil_div(n, across), units[1])


@recorded
def _best_grid(m: int, n: int, batch: int, costs: _Costs) -> tuple[int, int]:
    """How many work tiles, down and across, should finish soonest. `m` and `n` count units."""
    return _search(bucket(m), bucket(n), batch, costs)


@functools.lru_cache(maxsize=4096)
def _search(m: int, n: int, batch: int, costs: _Costs) -> tuple[int, int]:
    """Large tiles stage less, and small ones share evenly."""
    units, a_cost, b_cost, tiling, width, cores = costs

    def cuts(size: int, unit: int, limit: int) -> Iterable[tuple[int, int]]:
        """A tile's side, and the fewest tiles that give it."""
        fewest = ceil_div(size, limit // unit)
        most = max(fewest, min(size * unit // _MIN_SIDE, fewest + 2 * cores))
        return {ceil_div(size, x) * unit: x for x in range(most, fewest - 1, -1)}.items()

    def time(cut: tuple[tuple[int, int], ...]) -> float:
        (rows, down), (columns, across) = cut
        rounds = ceil_div(batch * down * across, cores) + (_STRAGGLING if cores > 1 else 0)
        edges = -ceil_div(columns, width) % tiling.nr_vectors * tiling.edge_vectors * width
        staging = a_cost * rows + b_cost * columns
        return rounds * (rows * (columns + _EDGE_COST * edges) + staging)

    choices = cuts(m, units[0], tiling.max_rows), cuts(n, units[1], tiling.max_columns)
    (_, down), (_, across) = min(itertools.product(*choices), key=time)
    return down, across
