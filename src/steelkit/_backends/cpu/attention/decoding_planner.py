"""Plans an AttentionProblem with few queries: `decode`, then `merge_splits` if the keys are split.

The splits depend on the Problem alone, so the bits do not depend on the number of threads.
"""

import math

from steelkit._backends.cpu.attention.decoding import decode
from steelkit._backends.cpu.attention.epilogue import Epilogue, merge_splits
from steelkit._backends.cpu.attention.kv_layout import KVLayout
from steelkit._backends.cpu.attention.traits import KEY_TILE, Traits
from steelkit._backends.cpu.attention.variant import AttentionVariant, Functions
from steelkit._backends.cpu.plan import ENOUGH_ITEMS, Plan
from steelkit._backends.cpu.simd.target import Target
from steelkit._integers import ceil_div, round_up
from steelkit._ir.problems import AttentionProblem

_MIN_SPLIT_KEYS = 256


def suits(problem: AttentionProblem, target: Target) -> bool:
    return problem.q.shape[2] * problem.group <= target.lanes(problem.accumulator)


def add_to(plan: Plan, problem: AttentionProblem) -> None:
    batch, heads, queries, head_dim = problem.q.shape
    _, key_heads, keys, head_dim_v = problem.v.shape
    rows, registers = queries * problem.group, plan.hardware.vector_registers
    tile_rows = ceil_div(rows, ceil_div(rows, registers // 4))
    traits = Traits.of(
        problem, plan.hardware, tile_rows, 4 if (tile_rows + 1) * 4 < registers else 2
    )

    lowest, highest = problem.band
    seen = max(min(highest + queries, keys) - max(lowest, 0), 1)
    wanted_splits = ceil_div(ENOUGH_ITEMS, batch * key_heads)
    split_keys = round_up(max(ceil_div(seen, wanted_splits), _MIN_SPLIT_KEYS), KEY_TILE)
    splits = ceil_div(seen, split_keys)
    partials = None
    if splits > 1:
        partials = plan.temporary((batch, heads, queries, splits, head_dim_v + 2), traits.dtype)

    grid = (batch, key_heads, splits, ceil_div(rows, tile_rows))
    layout, outputs = KVLayout.arguments(problem), Epilogue.arguments(problem)
    launch = decode(
        math.prod(grid),
        plan.grain(math.prod(grid), min(seen, split_keys) * (head_dim + head_dim_v)),
        grid,
        split_keys,
        layout,
        AttentionVariant.arguments(problem),
        problem.scale,
        (problem.q, problem.k, problem.v),
        partials,
        None if partials else outputs,
        functions=Functions(problem.mask_function, problem.score_mod),
        traits=traits,
    )
    plan.launches.append(launch)
    if partials:
        items = batch * heads * queries
        work = items, plan.grain(items, splits * head_dim_v)
        arguments = (batch, heads, queries), (splits, head_dim_v), layout, partials, outputs
        plan.launches.append(merge_splits(*work, *arguments, width=traits.width))
