"""Plans the sequence table and the schedule: what a kernel is told of its sequences and work."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from steelkit._backends.cuda.plan import Constant, Launch, Plan
from steelkit._backends.cuda.planners.attention import arguments as shared
from steelkit._backends.cuda.planners.attention.arguments import Mirrored
from steelkit._backends.cuda.planners.operands import divisor, extent, strided, vector_width
from steelkit._backends.cuda.portable.attention.kv_layout import (
    FIELDS,
    KVLayout,
    Pages,
    SequenceTable,
)
from steelkit._backends.cuda.portable.attention.schedule import Stream, TileOrder
from steelkit._backends.cuda.portable.attention.sequences import (
    Ends,
    Given,
    Tiling,
    fill_ends,
    list_sequences,
)
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import AttentionProblem, Sequences
from steelkit._ir.view import Iota, View
from steelkit._sizes import at_least, at_most


class Selection(NamedTuple):
    """The sequences that one kernel takes."""

    least_queries: int
    most_queries: int
    usual_queries: int
    is_streamed: bool = False
    unused: Sequence[tuple[View, float]] = ()  # outputs, with the value for rows of no sequence
    start_keys: int = 128  # in a stream, beginning a tile counts for so many keys
    least_share_keys: int = 256

    @staticmethod
    def of_all(problem: AttentionProblem) -> "Selection":
        return Selection(0, problem.q.shape[2], problem.mean_lengths[0])


def as_listed(problem: AttentionProblem) -> AttentionProblem:
    """The same Problem with Sequences, which a stream needs."""
    if problem.sequences:
        return problem
    (batch, _, queries, _), keys, offset = problem.q.shape, problem.most_keys, problem.query_offset
    lowest, highest = problem.diagonals
    offsets = Iota(DType.int64, (batch,), (0,), offset)
    sequences = Sequences("", batch, (lowest - offset, highest - offset), keys, None, offsets)
    return replace(problem, sequences=sequences, diagonals=(-queries, keys), query_offset=0)


def plan_layout(
    plan: Plan, problem: AttentionProblem, selection: Selection, packed_heads: int, *tile: int
) -> KVLayout:
    """For a kernel whose tile has so many rows and keys. It may add the launch of the table."""
    _, heads, queries, head_dim = problem.q.shape
    layout = KVLayout(
        heads // packed_heads,
        divisor(problem.group // packed_heads),
        Constant(packed_heads) if problem.sequences else divisor(packed_heads),
        queries * packed_heads,
        extent(problem.most_keys, vector_width(problem.mask) if problem.mask else 1),
        extent(head_dim, vector_width(problem.q)),
        extent(problem.v.shape[3], vector_width(problem.out)),
        problem.diagonals,
        (0, problem.query_offset) if isinstance(problem, Mirrored) else (problem.query_offset, 0),
        None,
        None,
        None,
    )
    if (sequences := problem.sequences) is None:
        return layout

    count, (rows, keys) = sequences.count, tile
    table = SequenceTable(plan.temporary((FIELDS.value, count + 1), DType.int64), count)
    pages = sequences.pages and Pages(sequences.pages, sequences.pages.strides, problem.k.shape[0])
    page_size = pages and Constant(problem.k.shape[2])
    arrays = {name: getattr(sequences, name) for name in Given._fields[:4]}
    is_mirrored, bounds = isinstance(problem, Mirrored), problem.query_bounds
    ends = [_ends(bounds, *each) for each in selection.unused] if bounds else []
    arguments = {
        "given": Given(
            **{name: x and strided(x, 1, hints=False) for name, x in arrays.items()},
            all_queries=problem.k.shape[2] if is_mirrored else queries,
            most_keys=sequences.most_keys,
            diagonals=sequences.diagonals,
            position_limits=sequences.position_limits,
        ),
        "pages": pages,
        "page_size": page_size,
        "table": table,
        "tiling": Tiling(selection[:2], packed_heads, ceil_div(selection.start_keys, keys)),
        "ends": tuple(ends),
        "ROWS": rows,
        "KEYS": keys,
        "MIRRORED": is_mirrored,
    }
    fillers = at_most(queries, plan.hardware.sm_count) if ends else 0
    programs = 1 + (count if pages else 0) + fillers
    whole = Launch(list_sequences, f"{rows}x{keys}", programs, arguments, warps=8)
    # In a compiled program the layers share one table, but each has results of its own to fill.
    alone = replace(whole, programs=programs - fillers, arguments=arguments | {"ends": ()})
    parts = replace(alone, makes=table.base.slot), *([_fill(ends, count, fillers)] if ends else [])
    plan.launches.append(replace(whole, in_parts=parts))
    return layout._replace(table=table, pages=pages, page_size=page_size)


def _fill(ends: Sequence[Ends], count: int, shares: int) -> Launch:
    arguments = {"first_program": Constant(0), "ends": (*ends,), "count": count, "shares": shares}
    return Launch(fill_ends, ends[0].array.base.dtype.short_name, shares, arguments, can_join=True)


def _ends(bounds: View, array: View, value: float) -> Ends:
    rows = array if array.rank == 4 else array.insert_axis(-1)
    rows = rows.with_axes(rows.axes()[1:])
    return Ends(strided(bounds, 1, hints=False), strided(rows, 3, hints=False), rows.shape, value)


def tile_order(
    problem: AttentionProblem,
    selection: Selection,
    packs: int,
    packed_heads: int,
    rows: int,
    packs_in_l2: int,
) -> TileOrder:
    """There are so many `packs` for each sequence. `packs_in_l2` is for a dense batch."""
    row_tiles, all_packs = problem.most_row_tiles(packed_heads, rows), packs * problem.batch
    if problem.sequences is None:
        return TileOrder(packs, all_packs, packs_in_l2, packs * row_tiles)
    if problem.query_bounds:  # each sequence that is taken may have one ragged tile
        queries = problem.q.shape[2]
        taken = queries // at_least(selection.least_queries, 1)
        row_tiles = at_most(row_tiles, queries * packed_heads // rows + taken)
    keys_in_l2 = shared.keys_in_l2(problem) * packs // problem.k.shape[1]
    return TileOrder(packs, 0, keys_in_l2, packs * row_tiles)


def stream_of(selection: Selection, shares: int, keys: int) -> Stream:
    """For tiles of so many keys."""
    return Stream(
        at_least(shares, 1),
        ceil_div(selection.least_share_keys, keys),
        ceil_div(selection.start_keys, keys),
    )
