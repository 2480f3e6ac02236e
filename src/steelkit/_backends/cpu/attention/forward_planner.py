"""Plans an AttentionProblem with many queries: the block mask, if it has a mask, then attention."""

import math

from steelkit._backends.cpu.attention import block_mask, decoding_planner
from steelkit._backends.cpu.attention.epilogue import Epilogue
from steelkit._backends.cpu.attention.forward import attention
from steelkit._backends.cpu.attention.kv_layout import KVLayout
from steelkit._backends.cpu.attention.strips import MAX_STRIPS
from steelkit._backends.cpu.attention.traits import Traits
from steelkit._backends.cpu.attention.variant import AttentionVariant, Functions
from steelkit._backends.cpu.plan import FMAS_FOR_EACH_READ, MIN_TASK_WORK, Plan
from steelkit._integers import ceil_div
from steelkit._ir.problems import AttentionProblem


def add_to(plan: Plan, problem: AttentionProblem) -> None:
    if decoding_planner.suits(problem, plan.hardware):
        decoding_planner.add_to(plan, problem)
        return
    (batch, key_heads, keys, _), rows = problem.k.shape, problem.q.shape[2] * problem.group
    tile = (8, 2) if plan.hardware.vector_registers >= 32 else (4, 3)
    traits = Traits.of(problem, plan.hardware, *tile)
    # A strip's results do not depend on its block, so the blocks may follow the number of cores.
    all_strips = batch * key_heads * ceil_div(rows, traits.strip_rows)
    block_rows = traits.strip_rows * min(ceil_div(all_strips, 4 * plan.hardware.cores), MAX_STRIPS)
    grid = (batch, key_heads, ceil_div(rows, block_rows))
    fmas = min(rows, block_rows) * keys * (traits.head_dim + traits.head_dim_v)
    launch = attention(
        math.prod(grid),
        # Tasks are as small as is worthwhile, since masks make the items very uneven.
        ceil_div(MIN_TASK_WORK, fmas // FMAS_FOR_EACH_READ + 1),
        grid,
        block_rows,
        KVLayout.arguments(problem),
        AttentionVariant.arguments(problem),
        problem.scale,
        (problem.q, problem.k, problem.v, block_mask.add_to(plan, problem, traits.strip_rows)),
        Epilogue.arguments(problem),
        functions=Functions(problem.mask_function, problem.score_mod),
        traits=traits,
    )
    plan.launches.append(launch)
