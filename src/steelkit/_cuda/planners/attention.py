"""Plans for an AttentionProblem: sort the mask's tiles, attend, and merge the splits."""

import math

from steelkit._arrays.view import View
from steelkit._cuda.hardware import Hardware
from steelkit._cuda.kernels.attention import AttentionTile, attention
from steelkit._cuda.kernels.mask_tiles import mask_tiles
from steelkit._cuda.kernels.matrices import Arithmetic, Matrices
from steelkit._cuda.kernels.merge_splits import merge_splits
from steelkit._cuda.kernels.operands import Strided
from steelkit._cuda.kernels.softmax import Lengths, Results, Softmax
from steelkit._cuda.plan import Descriptor, Launch, Plan
from steelkit._cuda.planners import attention_tiles
from steelkit._cuda.planners.attention_tiles import MAX_SPLITS, AttentionTiling
from steelkit._cuda.planners.matrices import (
    can_describe,
    choose_arithmetic,
    in_fast_layout,
    is_transposed,
    matrices_argument,
    needs_column_major,
)
from steelkit._cuda.planners.operands import divisor, dtype_names, extent, strided, vector_width
from steelkit._dtypes import DType
from steelkit._integers import ceil_div
from steelkit._problems import AttentionProblem

_ROW_AXES = 3  # batch, head and query
_CACHED_BYTES = 16 << 20  # of keys and values, for the heads that are worked on together
_MERGED_COLUMNS = 32

# A scale in this range can be left to the exponent: it keeps the order of the scores, and times
# log2(e) it is still a normal float32.
_FOLDABLE_SCALES = (1e-30, 1e30)


def plan_attention(plan: Plan, problem: AttentionProblem) -> None:
    arithmetic = _arithmetic(problem, plan.hardware)
    tiling = attention_tiles.choose_tiling(problem, arithmetic, plan.hardware)
    q, mask, splits = problem.q, problem.mask, tiling.splits
    batch, heads, queries, depth = q.shape
    keys, value_depth = problem.v.shape[2:]
    k_t, v = _keys_and_values(plan, problem, arithmetic, tiling)

    least, greatest = _FOLDABLE_SCALES
    adds_mask = mask is not None and mask.dtype.is_float
    scales_scores = adds_mask or not least < problem.scale < greatest
    unit = 1.0 if scales_scores else float(problem.scale)
    partial = _partial_softmax(plan, problem, splits) if splits > 1 else None
    stacks, column_tiles = batch * heads // tiling.fold, ceil_div(value_depth, tiling.value_depth)
    key_head_bytes = keys * (depth * k_t.dtype.itemsize + value_depth * v.dtype.itemsize)
    stacks_together = ceil_div(_CACHED_BYTES, key_head_bytes) * problem.group // tiling.fold

    def blocks_of(view: View, *block: int) -> Descriptor | Matrices:
        return matrices_argument(view, (block[0], block[1]), plan.hardware, use_tma=tiling.use_tma)

    whole_depth = tiling.depth >= depth
    takes_block = tiling.use_tma and whole_depth and tiling.fold == 1
    takes_block &= can_describe(q, plan.hardware)
    arguments = {
        "q": blocks_of(q, tiling.rows, tiling.depth) if takes_block else strided(q, _ROW_AXES, 1),
        "k": blocks_of(k_t, tiling.depth, tiling.keys),
        "v": blocks_of(v, tiling.keys, tiling.value_depth),
        "mask": mask and strided(mask, _ROW_AXES, 1),
        "kinds": mask and _plan_mask_tiles(plan, problem, mask, tiling),
        "results": None if partial else _results(problem),
        "partial": partial,
        "lengths": _lengths(problem, tiling.fold),
        "band": problem.band,
        "scale": float(problem.scale),
        "unit": unit,
        "stacks": stacks,
        "stacks_together": min(stacks_together, stacks),
        "splits": divisor(splits),
        "column_tiles": divisor(column_tiles),
        "TILE": AttentionTile(
            tiling.rows,
            tiling.keys,
            tiling.depth,
            tiling.value_depth,
            whole_depth,
            is_transposed(k_t),
            is_transposed(v),
            scales_scores,
        ),
        "ARITHMETIC": arithmetic,
    }
    programs = stacks * ceil_div(queries * tiling.fold, tiling.rows) * splits * column_tiles
    traits = f"{dtype_names([q, k_t, v])}_{tiling.rows}x{tiling.keys}x{tiling.depth}"
    plan.launches.append(
        Launch(attention, traits, programs, arguments, tiling.warps, tiling.stages)
    )
    if partial:
        _plan_merge(plan, problem, partial, unit, splits)


def _arithmetic(problem: AttentionProblem, hardware: Hardware) -> Arithmetic:
    """The weights are an operand too, and have the result's precision."""
    views = [problem.q, problem.k, problem.v, problem.out]
    return choose_arithmetic(views, problem.accumulator, problem.q.shape[3], hardware)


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


def _lengths(problem: AttentionProblem, fold: int) -> Lengths:
    _, heads, queries, depth = problem.q.shape
    keys, value_depth = problem.v.shape[2:]
    return Lengths(
        heads // fold,
        divisor(problem.group // fold),
        divisor(fold),
        queries * fold,
        extent(keys, vector_width(problem.mask) if problem.mask else 1),
        extent(depth, vector_width(problem.q)),
        extent(value_depth, vector_width(problem.out)),
    )


def _results(problem: AttentionProblem) -> Results:
    lse, sinks = problem.lse, problem.sinks
    return Results(
        strided(problem.out, _ROW_AXES, 1),
        (strided(lse, _ROW_AXES, hints=False),) if lse else (),
        (strided(sinks.insert_axis(0).insert_axis(-1), _ROW_AXES, hints=False),) if sinks else (),
    )


def _partial_softmax(plan: Plan, problem: AttentionProblem, splits: int) -> Softmax:
    *row_shape, value_depth = problem.out.shape
    peak, total = (plan.allocate((*row_shape, splits), problem.accumulator) for _ in range(2))
    weighted = plan.allocate((*row_shape, splits, value_depth), problem.accumulator)
    return Softmax(
        strided(peak, _ROW_AXES, 1, hints=False),
        strided(total, _ROW_AXES, 1, hints=False),
        strided(weighted, _ROW_AXES, 1, 1),
    )


def _plan_mask_tiles(
    plan: Plan, problem: AttentionProblem, mask: View, tiling: AttentionTiling
) -> Strided:
    """The kind of each tile, over just the axes on which the mask varies."""
    batch, heads, queries, keys = mask.shape
    by_batch, by_head, by_query, _ = mask.strides
    by_row = by_query or (by_head and tiling.fold > 1)
    shape = (
        batch if by_batch else 1,
        heads // tiling.fold if by_head else 1,
        ceil_div(queries * tiling.fold, tiling.rows) if by_row else 1,
        ceil_div(keys, tiling.keys),
    )
    kinds = plan.allocate(shape, DType.int8)
    arguments = {
        "mask": strided(mask, _ROW_AXES, 1),
        "kinds": kinds,
        "kinds_shape": shape,
        "lengths": _lengths(problem, tiling.fold),
        "ROWS": tiling.rows,
        "KEYS": tiling.keys,
    }
    traits = f"{mask.dtype.short_name}_{tiling.rows}x{tiling.keys}"
    plan.launches.append(Launch(mask_tiles, traits, math.prod(shape), arguments))
    return strided(kinds, 3, hints=False)


def _plan_merge(
    plan: Plan, problem: AttentionProblem, partial: Softmax, unit: float, splits: int
) -> None:
    *row_shape, value_depth = problem.out.shape
    arguments = {
        "partial": partial,
        "results": _results(problem),
        "row_shape": tuple(row_shape),
        "value_depth": extent(value_depth, vector_width(problem.out)),
        "unit": unit,
        "splits": splits,
        "SPLITS": 16 if splits <= 16 else MAX_SPLITS,
        "COLUMNS": _MERGED_COLUMNS,
    }
    programs = math.prod(row_shape) * ceil_div(value_depth, _MERGED_COLUMNS)
    plan.launches.append(Launch(merge_splits, problem.out.dtype.short_name, programs, arguments))
