"""Plans for an AttentionProblem: sort the mask's tiles, attend, and merge the splits."""

import math
from typing import Any

from steelkit._arrays.view import View
from steelkit._cuda.kernels.attention import AttentionTile, attention
from steelkit._cuda.kernels.mask_tiles import mask_tiles
from steelkit._cuda.kernels.merge_splits import merge_splits
from steelkit._cuda.kernels.operands import Strided
from steelkit._cuda.kernels.softmax import Lengths, Results, Softmax
from steelkit._cuda.plan import Constant, Launch, Plan
from steelkit._cuda.planners import attention_tiles
from steelkit._cuda.planners.attention_tiles import MAX_SPLITS, AttentionTiling
from steelkit._cuda.planners.matrices import choose_arithmetic, is_transposed, matrices_argument
from steelkit._cuda.planners.operands import dtype_names, extent, strided, vector_width
from steelkit._dtypes import DType
from steelkit._integers import ceil_div
from steelkit._problems import AttentionProblem

_ROW_AXES = 3  # batch, head and query
_LEAST_REUSE_TO_COPY = 512  # keys and values are worth aligning if this many rows read them
_CACHED_BYTES = 16 << 20  # of keys and values, for the heads that are worked on together
_MERGED_COLUMNS = 32

# A scale in this range can be left to the exponent: it keeps the order of the scores, and times
# log2(e) it is still a normal float32.
_FOLDABLE_SCALES = (1e-30, 1e30)


def plan_attention(plan: Plan, problem: AttentionProblem) -> None:
    q, k, v, mask = problem.q, problem.k, problem.v, problem.mask
    batch, key_heads, keys, depth = k.shape
    rows, value_depth = q.shape[2] * problem.group, v.shape[3]
    arithmetic = choose_arithmetic([q, k, v], problem.accumulator, depth, plan.hardware)
    if arithmetic.precision == "tf32":  # the weights are not halves, though all the inputs are
        arithmetic = choose_arithmetic([problem.out], problem.accumulator, depth, plan.hardware)
    tiling = attention_tiles.choose_tiling(problem, arithmetic, plan.hardware)

    def blocks_of(view: View, block: tuple[int, int]) -> Any:
        may_copy = rows >= _LEAST_REUSE_TO_COPY
        return matrices_argument(plan, view, block, use_tma=tiling.use_tma, may_copy=may_copy)

    least, greatest = _FOLDABLE_SCALES
    adds_mask = mask is not None and mask.dtype.is_float
    scales_scores = adds_mask or not least < problem.scale < greatest
    unit = 1.0 if scales_scores else float(problem.scale)
    lengths, results = _lengths(problem), _results(problem)
    partial = _partial_softmax(plan, problem, tiling.splits) if tiling.splits > 1 else None
    head_bytes = keys * (depth * k.dtype.itemsize + value_depth * v.dtype.itemsize)
    arguments = {
        "q": strided(q, _ROW_AXES, 1),
        "k": blocks_of(k.transpose(), (tiling.depth, tiling.keys)),
        "v": blocks_of(v, (tiling.keys, tiling.value_depth)),
        "mask": mask and strided(mask, _ROW_AXES, 1),
        "kinds": mask and _plan_mask_tiles(plan, problem, mask, tiling),
        "results": None if partial else results,
        "partial": partial,
        "lengths": lengths,
        "band": problem.band,
        "scale": float(problem.scale),
        "unit": unit,
        "heads": batch * key_heads,
        "heads_together": min(ceil_div(_CACHED_BYTES, head_bytes), batch * key_heads),
        "splits": tiling.splits,
        "TILE": AttentionTile(
            tiling.rows,
            tiling.keys,
            tiling.depth,
            tiling.value_depth,
            whole_depth=tiling.depth >= depth,
            k_transposed=is_transposed(k.transpose()),
            v_transposed=is_transposed(v),
            scales_scores=scales_scores,
        ),
        "ARITHMETIC": arithmetic,
    }
    tiles = batch * key_heads * ceil_div(rows, tiling.rows)
    programs = tiles * tiling.splits * ceil_div(value_depth, tiling.value_depth)
    traits = f"{dtype_names([q, k, v])}_{tiling.rows}x{tiling.keys}x{tiling.depth}"
    plan.launches.append(
        Launch(attention, traits, programs, arguments, tiling.warps, tiling.stages)
    )
    if partial:
        _plan_merge(plan, problem, partial, unit, tiling.splits)


def _lengths(problem: AttentionProblem) -> Lengths:
    _, key_heads, keys, depth = problem.k.shape
    group, mask = problem.group, problem.mask
    return Lengths(
        key_heads,
        Constant(1) if group == 1 else group,
        problem.q.shape[2] * group,
        extent(keys, vector_width(mask) if mask else 1),
        extent(depth, vector_width(problem.q)),
        extent(problem.v.shape[3], vector_width(problem.out)),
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
    batch, key_heads, keys, _ = problem.k.shape
    by_batch, by_head, by_query, _ = mask.strides
    by_row = by_query or (by_head and problem.group > 1)
    shape = (
        batch if by_batch else 1,
        key_heads if by_head else 1,
        ceil_div(problem.q.shape[2] * problem.group, tiling.rows) if by_row else 1,
        ceil_div(keys, tiling.keys),
    )
    kinds = plan.allocate(shape, DType.int8)
    arguments = {
        "mask": strided(mask, _ROW_AXES, 1),
        "kinds": kinds,
        "kinds_shape": shape,
        "lengths": _lengths(problem),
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
