"""Plans the partial results of splits and of pieces, and the launches that merge them."""

import math
from dataclasses import replace

from steelkit._backends.cuda.plan import Launch, Plan
from steelkit._backends.cuda.planners.attention import arguments as shared
from steelkit._backends.cuda.planners.attention.arguments import ROW_AXES
from steelkit._backends.cuda.planners.operands import extent, strided, vector_width
from steelkit._backends.cuda.portable.attention.kv_layout import KVLayout
from steelkit._backends.cuda.portable.attention.merge_splits import merge_pieces, merge_splits
from steelkit._backends.cuda.portable.attention.schedule import Stream
from steelkit._backends.cuda.portable.attention.softmax import Softmax
from steelkit._integers import ceil_div, tile_side
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.view import Shape
from steelkit._sizes import at_most

MAX_SPLITS = 128

_MERGED_COLUMNS = 32

# A program that merges a stream loads so many numbers at once: of some pieces, for a few rows.
_MERGED_AT_ONCE, _FEW_PIECES, _MANY_PIECES, _MERGED_ROWS = 8192, 4, 16, 4


def partial_softmax(plan: Plan, problem: AttentionProblem, rows: Shape, splits: int) -> Softmax:
    row_max, row_sum = (plan.temporary((*rows, splits), problem.accumulator) for _ in range(2))
    weighted = plan.temporary((*rows, splits, problem.out.shape[3]), problem.accumulator)
    return Softmax(
        strided(row_max, ROW_AXES, 1, hints=False),
        strided(row_sum, ROW_AXES, 1, hints=False),
        strided(weighted, ROW_AXES, 1, 1),
    )


def slots_for(
    plan: Plan, problem: AttentionProblem, layout: KVLayout, stream: Stream, tile_rows: int
) -> Softmax:
    return partial_softmax(plan, problem, (1, layout.packs, tile_rows), 2 * stream.shares)


def plan_merge_of_splits(
    plan: Plan, problem: AttentionProblem, partial: Softmax, layout: KVLayout, splits: int
) -> None:
    *row_shape, value_dim = problem.out.shape
    row_count = math.prod(row_shape)
    most_splits = next(bound for bound in (8, 32, MAX_SPLITS) if splits <= bound)
    rows = MAX_SPLITS // most_splits
    arguments = _common_arguments(problem, partial, layout) | {
        "row_shape": tuple(row_shape),
        "row_count": row_count,
        "value_dim": extent(value_dim, vector_width(problem.out)),
        "splits": splits,
        "SPLITS": most_splits,
        "ROWS": rows,
        "COLUMNS": _MERGED_COLUMNS,
    }
    programs = ceil_div(row_count, rows) * ceil_div(value_dim, _MERGED_COLUMNS)
    traits = problem.out.dtype.short_name
    plan.launches.append(Launch(merge_splits, traits, programs, arguments, contracts=False))


def plan_merge_of_pieces(
    plan: Plan,
    problem: AttentionProblem,
    partial: Softmax,
    layout: KVLayout,
    stream: Stream,
    tile_rows: int,
    usual_rows: int,
    triggers_at_start: bool = False,
) -> None:
    tiles = problem.most_row_tiles(problem.q.shape[1] // layout.packs, tile_rows)
    pieces = _FEW_PIECES if stream.shares < _FEW_PIECES * problem.batch else _MANY_PIECES
    columns = tile_side(problem.out.shape[3], 16, _MERGED_AT_ONCE // (pieces * _MERGED_ROWS))
    row_sharers = ceil_div(at_most(usual_rows, tile_rows), _MERGED_ROWS)
    arguments = _common_arguments(problem, partial, layout) | {
        "layout": layout,
        "stream": stream,
        "row_sharers": row_sharers,
        "BY_SHARE": stream.shares < tiles,
        "TILE_ROWS": tile_rows,
        "PIECES": pieces,
        "ROWS": _MERGED_ROWS,
        "COLUMNS": columns,
    }
    sharers = layout.packs * row_sharers * ceil_div(problem.out.shape[3], columns)
    programs = at_most(tiles, stream.shares) * sharers
    traits = problem.out.dtype.short_name
    launch = Launch(merge_pieces, traits, programs, arguments, contracts=False)
    early = (layout.table.base.slot,)
    plan.launches.append(replace(launch, reads_early=early, triggers_at_start=triggers_at_start))


def _common_arguments(
    problem: AttentionProblem, partial: Softmax, layout: KVLayout
) -> dict[str, object]:
    return {
        "partial": partial,
        "out": strided(problem.out, ROW_AXES, 1),
        "extras": shared.extras(problem, layout),
        "unit": shared.unit(problem),
    }
