"""Plans for an AttentionProblem with many queries: sort the mask's tiles, then attend."""

import math

from steelkit._backends.cpu.attention import tile_kinds
from steelkit._backends.cpu.attention.forward import attention
from steelkit._backends.cpu.attention.score_functions import context_of, functions_of
from steelkit._backends.cpu.attention.strips import KEY_TILE, MAX_STRIPS, Setting
from steelkit._backends.cpu.plan import FMAS_FOR_EACH_READ, MIN_TASK_WORK, Plan
from steelkit._integers import ceil_div
from steelkit._ir.problems import AttentionProblem


def add_to(plan: Plan, problem: AttentionProblem) -> None:
    (batch, _, queries, depth), (_, key_heads, keys, value_depth) = problem.q.shape, problem.v.shape
    tile = (8, 2) if plan.target.vector_registers >= 32 else (4, 3)
    width = plan.target.lanes(problem.accumulator)
    setting = Setting(problem.accumulator, width, depth, value_depth, *tile)
    rows = queries * problem.group
    # A strip's bits do not depend on its neighbours, so items may follow the machine.
    all_strips = batch * key_heads * ceil_div(rows, setting.strip_rows)
    item_rows = setting.strip_rows * min(ceil_div(all_strips, 4 * plan.target.cores), MAX_STRIPS)
    grid = (batch, key_heads, ceil_div(rows, item_rows))
    work = min(rows, item_rows) * keys * (depth + value_depth) // FMAS_FOR_EACH_READ + 1
    kinds = None
    if problem.has_mask:
        kinds = tile_kinds.add_to(plan, problem, setting.strip_rows, KEY_TILE)
    launch = attention(
        math.prod(grid),
        ceil_div(MIN_TASK_WORK, work),  # no coarser, since items differ so in their work
        grid,
        (rows, item_rows, keys, problem.group),
        problem.band,
        problem.scale,
        (problem.q, problem.k, problem.v, problem.mask, kinds, problem.sinks),
        context_of(problem),
        (problem.out, problem.lse, *problem.statistics),
        functions=functions_of(problem),
        setting=setting,
    )
    plan.launches.append(launch)
