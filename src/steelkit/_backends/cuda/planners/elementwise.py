"""Plans for a MapProblem."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from steelkit._backends.cuda.hardware import VECTOR_BYTES, WARP_THREADS
from steelkit._backends.cuda.plan import Constant, Function, Launch, Plan
from steelkit._backends.cuda.planners.operands import (
    all_strided,
    distance,
    dtype_names,
    extent,
    extents,
    is_ragged,
    largest,
    strided,
    vector_width,
)
from steelkit._backends.cuda.portable.elementwise import elementwise
from steelkit._integers import ceil_div, power_of_two_below, tile_side
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.expressions import parameters, to_graph
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import MapProblem, with_operands
from steelkit._ir.view import Operand, Shape, View, only_views

_WARPS = 4
_VECTORS_PER_THREAD = 4
_MAX_UNROLLED_NODES = 4096  # a thread's elements are unrolled, and compile time follows the total


def elements_per_thread(wanted: int, *graphs: Graph) -> int:
    affordable = _MAX_UNROLLED_NODES // sum(len(graph.nodes) for graph in graphs)
    return power_of_two_below(min(wanted, affordable))


def plan_zeros(plan: Plan, shape: Shape, dtype: DType) -> View:
    zeros = plan.temporary(shape, dtype)
    plan_map(plan, MapProblem.zeros(zeros))
    return zeros


def plan_copies(plan: Plan, views: Sequence[View], shape: Shape, dtype: DType) -> list[View]:
    """Row-major copies of the first `shape` elements of each View, in one launch."""
    copies = [plan.temporary(shape, dtype) for _ in views]
    graph = to_graph([value.to(dtype) for value in parameters([view.dtype for view in views])])
    plan_map(plan, MapProblem.arranged(graph, [replace(x, shape=shape) for x in views], copies))
    return copies


def without_float8(plan: Plan, problem: Any, kept: Sequence[Operand] = ()) -> Any:
    """With bfloat16 copies of its float8 inputs, which only Graphs and loaders can read.

    Those that are `kept` are read by Graphs.
    """

    def readable(view: View) -> View:
        if not view.dtype.is_float8 or any(view is x for x in kept):
            return view
        [copy] = plan_copies(plan, [view], view.without_repeats().shape, DType.bfloat16)
        return copy.broadcast_to(view.shape)

    return with_operands(problem, readable)


def map_arguments(problem: MapProblem) -> dict[str, Any]:
    """Its arrays, in two groups: the last axis, and the others. A placement's rows are a third."""
    ranks, placement = (len(problem.shape) - 1, 1), problem.placement
    inputs = all_strided(problem.inputs, *ranks)
    if placement is None:
        return {"inputs": inputs, "outputs": all_strided(problem.outputs, *ranks), "places": None}
    targets = [x.with_axes([*x.axes(), placement.target.axes()[0]]) for x in problem.outputs]
    places = strided(placement.rows, ranks[0])
    return {"inputs": inputs, "outputs": all_strided(targets, *ranks, 1), "places": places}


def plan_map(plan: Plan, problem: MapProblem) -> None:
    views = only_views([*problem.outputs, *problem.inputs])
    source = largest(only_views(problem.inputs) or views)
    *outer, last = range(source.rank)
    # If the input is transposed, its contiguous axis runs down a tile that is about square.
    nearest = min([last, *outer], key=lambda axis: distance(source, axis))
    transposes = nearest != last and source.strides[last] != 0
    if transposes:
        outer.sort(key=lambda axis: axis == nearest)
    tiled = problem.with_each_like_out(lambda x: x.permute([*outer, last]))
    if not outer:
        tiled = tiled.with_each_like_out(lambda x: x.insert_axis(0))
    row_shape, columns = tiled.shape[:-1], tiled.shape[-1]
    rows = math.prod(row_shape)

    streams = [view for view in views if view.strides[last]] or views
    vector = VECTOR_BYTES // max(view.dtype.itemsize for view in streams)
    per_thread = elements_per_thread(_VECTORS_PER_THREAD * vector, problem.function)
    elements = _WARPS * WARP_THREADS * per_thread
    # A thread computes what is the same along a row once for each of its rows.
    most_rows = 32 if transposes else 4 if len(streams) == len(views) else 1
    least_rows = tile_side(row_shape[-1], 1, most_rows)
    tile_columns = tile_side(columns, 1, elements // least_rows)
    tile_rows = elements // tile_columns

    width = vector_width(*views)
    arguments = map_arguments(tiled) | {
        "first_program": Constant(0),
        "row_shape": extents(row_shape, width),
        "rows": extent(rows, width if transposes else 1),
        "columns": extent(columns, width),
        "FUNCTION": Function(problem.function, len(problem.inputs)),
        "ROWS": tile_rows,
        "COLUMNS": tile_columns,
        "RAGGED": columns > tile_columns and is_ragged(views),
    }
    name = f"{dtype_names(reversed(views))}_{tile_rows}x{tile_columns}"
    programs = ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns)
    plan.launches.append(Launch(elementwise, name, programs, arguments, _WARPS, can_join=True))
