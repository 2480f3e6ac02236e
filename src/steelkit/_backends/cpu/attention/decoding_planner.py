"""Plans for an AttentionProblem with few queries: decode, and merge the splits of the keys.

The problem alone decides the splits, so the bits do not depend on the number of threads.
"""

import math

from steelkit._backends.cpu.attention.decoding import KEY_TILE, Setting, decode
from steelkit._backends.cpu.attention.merge_splits import merge_splits
from steelkit._backends.cpu.attention.score_functions import context_of, functions_of
from steelkit._backends.cpu.plan import ENOUGH_ITEMS, Plan
from steelkit._backends.cpu.simd.target import Target
from steelkit._integers import ceil_div, round_up
from steelkit._ir.problems import AttentionProblem

_MIN_SPLIT_KEYS = 256


def suits(problem: AttentionProblem, target: Target) -> bool:
    return problem.q.shape[2] * problem.group <= target.lanes(problem.accumulator)


def add_to(plan: Plan, problem: AttentionProblem) -> None:
    batch, heads, queries, depth = problem.q.shape
    _, key_heads, keys, value_depth = problem.v.shape
    dtype, rows = problem.accumulator, queries * problem.group
    registers = plan.target.vector_registers
    item_rows = ceil_div(rows, ceil_div(rows, registers // 4))
    tile_columns = 4 if (item_rows + 1) * 4 < registers else 2
    setting = Setting(dtype, plan.target.lanes(dtype), depth, value_depth, item_rows, tile_columns)

    first_key = max(problem.band[0], 0)
    seen = max(min(problem.band[1] + queries, keys) - first_key, 1)
    wanted_splits = ceil_div(ENOUGH_ITEMS, batch * key_heads)
    split_keys = round_up(max(ceil_div(seen, wanted_splits), _MIN_SPLIT_KEYS), KEY_TILE)
    splits = ceil_div(seen, split_keys)
    partials = None
    if splits > 1:
        partials = plan.temporary((batch, heads, queries, splits, value_depth + 2), dtype)

    grid = (batch, key_heads, splits, ceil_div(rows, item_rows))
    ending = (problem.sinks, problem.out, problem.lse, *problem.statistics)
    plan.launches.append(
        decode(
            math.prod(grid),
            plan.grain(math.prod(grid), min(seen, split_keys) * (depth + value_depth)),
            grid,
            (rows, keys, problem.group, first_key, split_keys),
            problem.band,
            problem.scale,
            (problem.q, problem.k, problem.v, problem.mask),
            context_of(problem),
            partials,
            None if partials else ending,
            functions=functions_of(problem),
            setting=setting,
        )
    )
    if partials:
        items = batch * heads * queries
        work = items, plan.grain(items, splits * value_depth)
        arguments = (batch, heads, queries), (splits, value_depth), partials
        plan.launches.append(merge_splits(*work, *arguments, ending, width=setting.width))
