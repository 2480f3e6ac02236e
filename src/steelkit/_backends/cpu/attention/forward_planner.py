"""Plans an AttentionProblem: `attention` for many queries, and `decode` for few."""

import math

from steelkit._backends.cpu.attention import block_mask
from steelkit._backends.cpu.attention.decoding import decode
from steelkit._backends.cpu.attention.epilogue import Epilogue, merge_splits
from steelkit._backends.cpu.attention.forward import attention
from steelkit._backends.cpu.attention.kv_layout import KVLayout
from steelkit._backends.cpu.attention.score_matrix import ScoreMatrix
from steelkit._backends.cpu.attention.strips import MAX_STRIPS
from steelkit._backends.cpu.attention.traits import KEY_TILE, Functions, Traits
from steelkit._backends.cpu.plan import ENOUGH_ITEMS, FMAS_FOR_EACH_READ, MIN_TASK_WORK, Plan
from steelkit._backends.simd.target import Target
from steelkit._integers import ceil_div, round_up
from steelkit._ir.problems import AttentionProblem
from steelkit._sizes import at_least, at_most

_MIN_SPLIT_KEYS = 256


def is_decoding(problem: AttentionProblem, target: Target) -> bool:
    return problem.q.shape[2] * problem.group <= target.lanes(problem.accumulator)


def add_to(plan: Plan, problem: AttentionProblem) -> None:
    (_add_decode if is_decoding(problem, plan.hardware) else _add_prefill)(plan, problem)


def _add_prefill(plan: Plan, problem: AttentionProblem) -> None:
    (batch, key_heads, keys, _), rows = problem.k.shape, problem.q.shape[2] * problem.group
    tile = (8, 2) if plan.hardware.vector_registers >= 32 else (4, 3)
    traits = Traits.of(problem, plan.hardware, *tile)
    # A strip's results do not depend on its block, so the blocks may follow the number of cores.
    all_strips = batch * key_heads * ceil_div(rows, traits.strip_rows)
    block_rows = traits.strip_rows * at_most(
        ceil_div(all_strips, 4 * plan.hardware.cores), MAX_STRIPS
    )
    grid = (batch, key_heads, ceil_div(rows, block_rows))
    fmas = at_most(rows, block_rows) * keys * (traits.head_dim + traits.value_dim)
    launch = attention(
        math.prod(grid),
        # Tasks are as small as is worthwhile, since masks make the items very uneven.
        ceil_div(MIN_TASK_WORK, fmas // FMAS_FOR_EACH_READ + 1),
        grid,
        block_rows,
        ScoreMatrix.arguments(problem),
        problem.scale,
        (problem.q, problem.k, problem.v, block_mask.add_to(plan, problem, traits.strip_rows)),
        Epilogue.arguments(problem),
        functions=Functions(problem.mask_function, problem.score_mod),
        traits=traits,
    )
    plan.launches.append(launch)


def _add_decode(plan: Plan, problem: AttentionProblem) -> None:
    """The splits depend on the Problem alone, so the bits do not depend on the thread count."""
    batch, heads, queries, head_dim = problem.q.shape
    _, key_heads, keys, value_dim = problem.v.shape
    rows, registers = queries * problem.group, plan.hardware.vector_registers
    tile_rows = int(ceil_div(rows, ceil_div(rows, registers // 4)))
    tile_columns = 4 if (tile_rows + 1) * 4 < registers else 2
    traits = Traits.of(problem, plan.hardware, tile_rows, tile_columns)

    lowest, highest = problem.diagonals
    seen = at_least(at_most(highest + queries, keys) - at_least(lowest, 0), 1)
    wanted_splits = ceil_div(ENOUGH_ITEMS, batch * key_heads)
    split_keys = round_up(at_least(ceil_div(seen, wanted_splits), _MIN_SPLIT_KEYS), KEY_TILE)
    splits = ceil_div(seen, split_keys)
    partials = None
    if splits > 1:
        partials = plan.temporary((batch, heads, queries, splits, value_dim + 2), traits.dtype)

    grid = (batch, key_heads, splits, ceil_div(rows, tile_rows))
    layout, outputs = KVLayout.arguments(problem), Epilogue.arguments(problem)
    launch = decode(
        math.prod(grid),
        plan.grain(math.prod(grid), at_most(seen, split_keys) * (head_dim + value_dim)),
        grid,
        split_keys,
        ScoreMatrix.arguments(problem),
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
        work = items, plan.grain(items, splits * value_dim)
        arguments = (batch, heads, queries), (splits, value_dim), layout, partials, outputs
        plan.launches.append(merge_splits(*work, *arguments, width=traits.width))
