"""Plans for a product with few rows or columns: which GEMV, and the columns of a work tile.

The large operand is called `b`. If it is on the left, the product is transposed.
"""

import math

from steelkit._backends.cpu.plan import MIN_TASK_WORK, Plan
from steelkit._backends.cpu.products import gemv
from steelkit._backends.cpu.products.gemv_axpy import MAX_AXPY_COLUMNS, gemv_axpy
from steelkit._backends.cpu.products.gemv_dot import gemv_dot
from steelkit._backends.cpu.products.schedules import Schedule
from steelkit._backends.cpu.products.splits import Splits, splitting
from steelkit._integers import ceil_div, round_up
from steelkit._sizes import at_least, at_most

_MIN_DOT_SPLIT, _MIN_AXPY_SPLIT = 1 << 14, 128  # of K
_DOT_COLUMN_UNIT = 16
_MAX_STREAMS = 4
_MAX_CUTS = 4  # a work tile can be cut to a quarter of its columns before it gets much slower


def suits(schedule: Schedule) -> bool:
    m, n, _ = schedule.sizes
    return m <= gemv.MAX_ROWS or (schedule.problem.has_plain_factors and n <= gemv.MAX_ROWS)


def add_to(plan: Plan, schedule: Schedule) -> None:
    if schedule.problem.has_plain_factors and schedule.sizes[0] > schedule.sizes[1]:
        schedule = schedule.transpose()
    m, n, k = schedule.sizes
    mr = int(ceil_div(m, ceil_div(m, plan.hardware.vector_registers // 4)))
    by_dots = schedule.loader.streams_along_k(schedule.problem.b, n, k)
    (_add_dots if by_dots else add_axpy)(plan, schedule, mr)


def _add_dots(plan: Plan, schedule: Schedule, mr: int) -> None:
    (m, n, _), loader, dtype = schedule.sizes, schedule.loader, schedule.problem.accumulator
    columns = schedule.scheduler.block_size or loader.dot_columns
    fast, most_k = (
        loader.fast_dots(schedule.problem, plan.hardware, mr),
        loader.dot_chunk_bytes // dtype.itemsize,
    )
    fitting = fast.streams if fast else loader.max_streams(plan.hardware, dtype, mr)
    streams = int(min(_MAX_STREAMS, fitting, n))
    chunk_k = (
        (fast.chunk_k(most_k, int(m)) if fast else most_k // m) // schedule.unit * schedule.unit
    )
    with splitting(plan, schedule, ceil_div(_MAX_CUTS * n, columns), _MIN_DOT_SPLIT) as splits:
        if not splits.traits.block_size:
            columns = round_up(columns_for_cores(plan, splits, n, columns), _DOT_COLUMN_UNIT)
        tiles, arguments = splits.deal(plan, (m, columns), at_most(columns, n) * splits.k)
        constants = {"traits": splits.traits, "mr": mr, "streams": streams, "fast": fast}
        plan.launches.append(gemv_dot(*tiles, arguments, chunk_k, **constants))


def add_axpy(plan: Plan, schedule: Schedule, mr: int, chunk_k: int | None = None) -> None:
    """Long rows stream best, so K is split before N is. A `chunk_k` asks for `gemm`'s order."""
    m, n, _ = schedule.sizes
    columns = round_up(ceil_div(n, ceil_div(n, MAX_AXPY_COLUMNS)), schedule.unit)
    min_k = at_least(_MIN_AXPY_SPLIT, 2 * MIN_TASK_WORK // n)
    with splitting(plan, schedule, ceil_div(_MAX_CUTS * n, columns), min_k) as splits:
        columns = round_up(columns_for_cores(plan, splits, n, columns), schedule.unit)
        tiles, arguments = splits.deal(plan, (m, columns), at_most(columns, n) * splits.k)
        plan.launches.append(gemv_axpy(*tiles, arguments, chunk_k, traits=splits.traits, mr=mr))


def columns_for_cores(plan: Plan, splits: Splits, n: int, most: int) -> int:
    """The widest work tiles that give each core the same number. Long streams are fastest."""
    sharers = ceil_div(plan.hardware.cores, math.prod(splits.batch_shape))
    return ceil_div(n, round_up(ceil_div(n, most), sharers))
