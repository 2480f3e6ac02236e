"""Plans for an AttentionProblem: make the block mask, attend, and merge the splits."""

import math

from steelkit._backends.cuda.plan import Descriptor, Launch, Plan
from steelkit._backends.cuda.planners.arithmetic import needs_column_major
from steelkit._backends.cuda.planners.attention import arguments as shared
from steelkit._backends.cuda.planners.attention import forward_tiles, sm90_forward
from steelkit._backends.cuda.planners.attention.arguments import ROW_AXES
from steelkit._backends.cuda.planners.attention.block_mask import plan_block_mask
from steelkit._backends.cuda.planners.attention.forward_tiles import MAX_SPLITS, AttentionTiling
from steelkit._backends.cuda.planners.matrices import (
    can_describe,
    in_fast_layout,
    is_transposed,
    matrices_argument,
)
from steelkit._backends.cuda.planners.operands import (
    divisor,
    dtype_names,
    extent,
    strided,
    vector_width,
)
from steelkit._backends.cuda.portable.attention.forward import AttentionTile, attention
from steelkit._backends.cuda.portable.attention.merge_splits import merge_splits
from steelkit._backends.cuda.portable.attention.softmax import Softmax
from steelkit._backends.cuda.portable.matrices import Arithmetic, Matrices
from steelkit._integers import ceil_div
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.view import View
from steelkit._sizes import at_most

_MERGED_COLUMNS = 32


def plan_attention(plan: Plan, problem: AttentionProblem) -> None:
    if sm90_tiling := sm90_forward.choose_tiling(problem, plan.hardware):
        sm90_forward.plan_attention(plan, problem, sm90_tiling)
        return
    arithmetic = shared.arithmetic(problem, plan.hardware)
    tiling = forward_tiles.choose_tiling(problem, arithmetic, plan.hardware)
    q, splits = problem.q, tiling.splits
    batch, heads, queries, head_dim = q.shape
    value_dim = problem.v.shape[3]
    k_t, v = _keys_and_values(plan, problem, arithmetic, tiling)

    unit = shared.exponent_scale(problem) or 1.0
    partial = _partial_softmax(plan, problem, splits) if splits > 1 else None
    packs, column_tiles = (
        batch * heads // tiling.packed_heads,
        ceil_div(value_dim, tiling.value_dim),
    )
    packs_in_l2 = shared.heads_in_l2(problem) // tiling.packed_heads

    def blocks_of(view: View, *block: int) -> Descriptor | Matrices:
        return matrices_argument(view, (block[0], block[1]), plan.hardware, use_tma=tiling.use_tma)

    whole_head = tiling.head_dim >= head_dim
    takes_block = tiling.use_tma and whole_head and tiling.packed_heads == 1
    takes_block &= can_describe(q, plan.hardware)
    arguments = {
        "q": blocks_of(q, tiling.rows, tiling.head_dim) if takes_block else strided(q, ROW_AXES, 1),
        "k": blocks_of(k_t, tiling.head_dim, tiling.keys),
        "v": blocks_of(v, tiling.keys, tiling.value_dim),
        "block_mask": plan_block_mask(plan, problem, tiling.packed_heads, tiling.rows, tiling.keys),
        "out": None if partial else strided(problem.out, ROW_AXES, 1),
        "extras": None if partial else shared.extras(problem),
        "partial": partial,
        "layout": shared.kv_layout(problem, tiling.packed_heads),
        "rules": shared.rules(problem),
        "unit": unit,
        "packs": packs,
        "packs_in_l2": at_most(packs_in_l2, packs),
        "splits": divisor(splits),
        "column_tiles": divisor(column_tiles),
        "TILE": AttentionTile(
            tiling.rows,
            tiling.keys,
            tiling.head_dim,
            tiling.value_dim,
            whole_head,
            is_transposed(k_t),
            is_transposed(v),
            shared.hides_keys(problem) or problem.score_mod is not None,
        ),
        "ARITHMETIC": arithmetic,
        "FUNCTIONS": shared.functions(problem),
    }
    programs = packs * ceil_div(queries * tiling.packed_heads, tiling.rows) * splits * column_tiles
    traits = f"{dtype_names([q, k_t, v])}_{tiling.rows}x{tiling.keys}x{tiling.head_dim}"
    plan.launches.append(
        Launch(attention, traits, programs, arguments, tiling.warps, tiling.stages, contracts=False)
    )
    if partial:
        _plan_merge(plan, problem, partial, unit, splits)


def _keys_and_values(
    plan: Plan, problem: AttentionProblem, arithmetic: Arithmetic, tiling: AttentionTiling
) -> list[View]:
    """The right operands of the two products: k transposed, and v."""
    reuse = problem.q.shape[2] * problem.group
    column_major = needs_column_major(arithmetic, plan.hardware)
    return [
        in_fast_layout(plan, view, reuse, use_tma=tiling.use_tma, column_major=column_major)
        for view in (problem.k.transpose(), problem.v)
    ]


def _partial_softmax(plan: Plan, problem: AttentionProblem, splits: int) -> Softmax:
    *row_shape, value_dim = problem.out.shape
    row_max, row_sum = (plan.temporary((*row_shape, splits), problem.accumulator) for _ in range(2))
    weighted = plan.temporary((*row_shape, splits, value_dim), problem.accumulator)
    return Softmax(
        strided(row_max, ROW_AXES, 1, hints=False),
        strided(row_sum, ROW_AXES, 1, hints=False),
        strided(weighted, ROW_AXES, 1, 1),
    )


def _plan_merge(
    plan: Plan, problem: AttentionProblem, partial: Softmax, unit: float, splits: int
) -> None:
    *row_shape, value_dim = problem.out.shape
    row_count = math.prod(row_shape)
    most_splits = next(bound for bound in (8, 32, MAX_SPLITS) if splits <= bound)
    rows = MAX_SPLITS // most_splits
    arguments = {
        "partial": partial,
        "out": strided(problem.out, ROW_AXES, 1),
        "extras": shared.extras(problem),
        "row_shape": tuple(row_shape),
        "row_count": row_count,
        "value_dim": extent(value_dim, vector_width(problem.out)),
        "unit": unit,
        "splits": splits,
        "SPLITS": most_splits,
        "ROWS": rows,
        "COLUMNS": _MERGED_COLUMNS,
    }
    programs = ceil_div(row_count, rows) * ceil_div(value_dim, _MERGED_COLUMNS)
    traits = problem.out.dtype.short_name
    plan.launches.append(Launch(merge_splits, traits, programs, arguments, contracts=False))
