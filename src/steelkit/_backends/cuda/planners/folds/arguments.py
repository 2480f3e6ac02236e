"""What plans for reductions and scans share."""

import math
from collections.abc import Sequence
from typing import Any

from steelkit._backends.cuda.plan import FoldFunctions, Function
from steelkit._backends.cuda.planners.operands import (
    distance,
    dtype_names,
    extent,
    extents,
    vector_width,
)
from steelkit._backends.cuda.portable.folds.carries import FoldTile
from steelkit._integers import ceil_div, power_of_two_above
from steelkit._ir.expr.graph import Graph, Node, identity_graph
from steelkit._ir.problems import Fold
from steelkit._ir.view import Operand, Shape, View


def fold_functions(fold: Fold, inputs: int, operands: int = 0) -> FoldFunctions:
    parts = len(fold.carry)
    return FoldFunctions(
        Function(fold.prologue, inputs),
        Function(fold.combine, 2 * parts),
        Function(fold.identity, 0),
        Function(fold.epilogue, parts + operands),
        Function(_combine_pairs(fold), 4 * parts),
    )


def _combine_pairs(fold: Fold) -> Graph:
    """The earlier inclusive carry, combined with each carry of the later pair."""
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
    """1 if folded neighbours are nearer in memory than kept ones, else 0."""
    return int(distance(view, -1) <= distance(view, kept_rank - 1))


def kept_within(view: View, kept_rank: int, run_bytes: int) -> int:
    """How many kept positions a tile needs if it is to read runs of `run_bytes`."""
    fitting = max(1, int(run_bytes / distance(view, kept_rank - 1)))
    return power_of_two_above(min(fitting, view.shape[kept_rank - 1]))


def axes_arguments(
    kept_shape: Shape, reduced_shape: Shape, tile: FoldTile, views: Sequence[View]
) -> dict[str, Any]:
    """Only sizes along the tile's last axis can break the vectors in which `views` are moved."""
    width = vector_width(*views)
    kept_width, reduced_width = (1, width) if tile.axis == 1 else (width, 1)
    return {
        "kept_shape": extents(kept_shape, kept_width),
        "kept_count": extent(math.prod(kept_shape), kept_width),
        "reduced_shape": extents(reduced_shape, reduced_width),
        "length": extent(math.prod(reduced_shape), reduced_width),
    }


def fold_traits(operands: Sequence[Operand], tile: FoldTile) -> str:
    direction = "rows" if tile.axis else "columns"
    return f"{direction}_{dtype_names(operands)}_{tile.kept}x{tile.span}"
