"""What plans for reductions and scans share."""

import math
from collections.abc import Sequence
from typing import Any

from steelkit._backends.cuda.plan import FoldFunctions, Function
from steelkit._backends.cuda.planners.operands import (
    all_strided,
    distance,
    dtype_names,
    extent,
    extents,
    vector_width,
)
from steelkit._backends.cuda.portable.folds.carries import FoldTile
from steelkit._integers import ceil_div, power_of_two_above
from steelkit._ir.expr.graph import Graph, Node, identity_graph
from steelkit._ir.problems import Fold, ReduceProblem, RowProblem, ScanProblem
from steelkit._ir.view import Operand, View
from steelkit._sizes import at_most


def axis_arguments(
    problem: ReduceProblem | RowProblem | ScanProblem,
    kept_rank: int,
    tile: FoldTile,
    views: Sequence[View],
) -> dict[str, Any]:
    """The arguments that all the kernels take. They load or store `views` in vectors."""
    shape = problem.outputs[0].shape
    # Only the sizes along the tile's last axis can break those vectors.
    kept_width, width = (1, vector_width(*views)) if tile.axis == 1 else (vector_width(*views), 1)
    arguments = {
        "inputs": all_strided(problem.inputs, kept_rank, len(shape) - kept_rank),
        "kept_shape": extents(shape[:kept_rank], kept_width),
        "kept_count": extent(math.prod(shape[:kept_rank]), kept_width),
        "length": extent(math.prod(shape[kept_rank:]), width),
        "TILE": tile,
    }
    if not isinstance(problem, ScanProblem):
        arguments["reduced_shape"] = extents(shape[kept_rank:], width)
    return arguments


def fold_arguments(
    problem: ReduceProblem | ScanProblem, kept_rank: int, tile: FoldTile, views: Sequence[View]
) -> dict[str, Any]:
    functions = fold_functions(problem.fold, len(problem.inputs), len(problem.operands))
    return axis_arguments(problem, kept_rank, tile, views) | {"FOLD": functions}


def fold_functions(fold: Fold, inputs: int, operands: int) -> FoldFunctions:
    parts = len(fold.carry)
    return FoldFunctions(
        Function(fold.prologue, inputs),
        Function(fold.combine, 2 * parts),
        Function(fold.identity, 0),
        Function(fold.epilogue, parts + operands),
        Function(_combine_pairs(fold), 4 * parts),
    )


def _combine_pairs(fold: Fold) -> Graph:
    """`combine` for (inclusive, exclusive) pairs: the earlier inclusive goes into both parts."""
    nodes = list(identity_graph(fold.carry * 4).nodes)

    def append(node: Node, arguments: list[int]) -> int:
        nodes.append(node._replace(arguments=tuple(arguments)))
        return len(nodes) - 1

    parts = len(fold.carry)
    earlier, _, inclusive, exclusive = (range(at, at + parts) for at in range(0, 4 * parts, parts))
    outputs = fold.combine.run([*earlier, *inclusive], append)
    outputs += fold.combine.run([*earlier, *exclusive], append)
    return Graph(tuple(nodes), outputs)


def carry_words(fold: Fold) -> int:
    """The 32-bit registers that one carry takes."""
    return sum(ceil_div(dtype.bits, 32) for dtype in fold.carry)


def folded_tile_axis(view: View, kept_rank: int) -> int:
    """1 if the folded axis has a smaller stride than the kept one, else 0."""
    return int(distance(view, -1) <= distance(view, kept_rank - 1))


def kept_within(view: View, kept_rank: int, run_bytes: int) -> int:
    """How many kept positions a tile needs if it is to read runs of `run_bytes`."""
    step = distance(view, kept_rank - 1)
    fitting = 1 if step >= run_bytes else run_bytes // int(step)
    return power_of_two_above(at_most(fitting, view.shape[kept_rank - 1]))


def fold_traits(operands: Sequence[Operand], tile: FoldTile) -> str:
    direction = "rows" if tile.axis else "columns"
    return f"{direction}_{dtype_names(operands)}_{tile.kept}x{tile.span}"
