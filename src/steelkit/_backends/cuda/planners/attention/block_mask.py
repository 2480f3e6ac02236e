"""Plans the block mask: which tiles of attention's scores are empty, partial or full."""

import math

from steelkit._backends.cuda.plan import Function, Launch, Plan
from steelkit._backends.cuda.planners.attention import arguments as shared
from steelkit._backends.cuda.planners.operands import strided
from steelkit._backends.cuda.portable.attention.block_mask import (
    BlockMaskTile,
    BoundFunctions,
    classify_tiles,
    nonempty_spans,
)
from steelkit._backends.cuda.portable.attention.key_tiles import LOOKAHEAD, BlockMask
from steelkit._backends.cuda.portable.attention.kv_layout import KVLayout
from steelkit._integers import ceil_div, clamp
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.bounds import FIRST_OPERAND, bounds_of
from steelkit._ir.problems import AttentionProblem

_EXAMINED_ROWS = 32
_RESIDENT_PROGRAMS = 16  # on each SM

# A few tiles are spread over all SMs. If there are many, a program takes one for each lane.
_FEW_COLUMNS, _MANY_COLUMNS = 2, 32


def plan_block_mask(
    plan: Plan, problem: AttentionProblem, layout: KVLayout, packed_heads: int, rows: int, keys: int
) -> BlockMask | None:
    if not problem.has_mask:
        return None
    *outer, row_tiles, key_tiles = shape = problem.block_mask_shape(packed_heads, rows, keys)
    kinds = plan.temporary(shape, DType.int8)
    spans = plan.temporary((*outer, row_tiles, 2), DType.int32)
    has_spans = int(not layout.table and key_tiles > LOOKAHEAD.value)
    arrays = (strided(array, 3, hints=False) for array in (kinds, spans))
    block_mask = BlockMask(*arrays, has_spans, (key_tiles,) if layout.table else ())  # type: ignore[call-arg]

    resident = _RESIDENT_PROGRAMS * plan.hardware.sm_count
    if problem.mask_function is None:
        columns, row_blocks = 1, row_tiles
    else:
        columns = _FEW_COLUMNS if kinds.size <= _FEW_COLUMNS * resident else _MANY_COLUMNS
        blocks = math.prod(outer) * ceil_div(key_tiles, columns)
        row_blocks = clamp(ceil_div(resident, blocks), 1, row_tiles)
    column_blocks = ceil_div(key_tiles, columns)
    if layout.table:  # a program takes one row of tiles, and as many columns as it has to
        row_blocks = row_tiles
        column_blocks = clamp(resident // (math.prod(outer) * row_tiles), 1, column_blocks)
    grid = (*outer, row_blocks, column_blocks)
    diagonals = problem.block_mask_diagonals(row_tiles)
    arguments = {
        "block_mask": block_mask,
        "rules": shared.rules(problem)._replace(scale=None, dropout=None),
        "layout": layout._replace(diagonals=diagonals),
        "grid": grid,
        "row_tiles": row_tiles,
        "TILE": BlockMaskTile(rows, keys, columns, min(rows, _EXAMINED_ROWS)),
        "FUNCTIONS": shared.functions(problem)._replace(score_mod=None, draw=None),
        "BOUNDS": _bound_functions(problem),
    }
    traits, programs = f"{rows}x{keys}", math.prod(grid)
    plan.launches.append(Launch(classify_tiles, traits, programs, arguments, contracts=False))
    if has_spans:
        arguments = {"kinds": kinds, "spans": spans, "key_tiles": key_tiles}
        plan.launches.append(Launch(nonempty_spans, "i8", kinds.size // key_tiles, arguments))
    return block_mask


def _bound_functions(problem: AttentionProblem) -> BoundFunctions | None:
    if problem.mask_function is None:
        return None
    operands = len(problem.operands)
    by_row, by_key, kind = bounds_of(problem.mask_function, operands)
    ends = 2 * len(by_row.outputs + by_key.outputs)
    return BoundFunctions(
        Function(by_row, FIRST_OPERAND + operands),
        Function(by_key, FIRST_OPERAND + operands),
        Function(kind, operands + ends),
    )
