"""The products of one row in a compiled program, with the work that they take in."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

from steelkit._backends.cuda.hardware import REGISTER_FILE, WARP_THREADS, Hardware
from steelkit._backends.cuda.plan import Constant, Function, Launch, Plan
from steelkit._backends.cuda.planners.elementwise import map_arguments
from steelkit._backends.cuda.planners.folds.rows import linked_folds
from steelkit._backends.cuda.planners.operands import all_strided, is_vectorised, vector_width
from steelkit._backends.cuda.portable.operands import Strided
from steelkit._backends.cuda.portable.products.gemv import GemvTile, gemv
from steelkit._backends.cuda.portable.products.one_row import span_of
from steelkit._integers import ceil_div, clamp, power_of_two_above, power_of_two_below, tile_side
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.expressions import parameters, to_graph
from steelkit._ir.expr.graph import Graph
from steelkit._ir.formats import Encoding
from steelkit._ir.problems import MapProblem, ProductProblem
from steelkit._ir.problems.rows import stages_of
from steelkit._ir.view import Layout, Operand, View, only_views

Weight: TypeAlias = tuple[View, ...]  # the values; or the words, the scales and any biases

_K_RANGE = 64, 1 << 15  # the steps are unrolled
_LEAST_COLUMNS = 32
_HALF_BITS = 16

_WARPS = 4  # at most, if K takes several steps
_VECTORS = 16  # of plain weights, that a thread has in flight
_LEAST_COLUMNS_IN_TILE = 4  # over all the weights, so that they share the work on the row

# Packed weights take four times the arithmetic. So if K is one step, a program takes several tiles
# in turn, and loads one while it sums another.
_PACKED_COLUMNS = 8  # that a thread has in flight
_REGISTERS = 128
_MOST_WARPS_IN_TURNS = 8  # a program of more could start only on an empty SM
_MOST_TURNS = 16
_LEAST_TURNS_AFTER_FOLDS = 4  # which also leaves room for the products beside it


@dataclass(frozen=True)
class GemvProblem:
    """A map whose function first takes, for each weight, its dot product with one row.

    A weight has the map's axes, and then a contiguous one along K. So each element of the map has
    columns of its own, wherever they lie.
    """

    row: tuple[Operand, ...]  # the inputs of the prologue, each of shape (k,)
    prologue: Graph  # a row function, which gives float32
    weights: tuple[Weight, ...]
    encoding: Encoding | None
    epilogue: MapProblem
    k: int
    dtype: DType  # that the row would be stored in

    @classmethod
    def of(cls, problem: ProductProblem) -> "GemvProblem | None":
        """None unless it is one row times a matrix that is stored along K, in whole vectors."""
        (_, n, k), packed, a = problem.sizes, problem.b_format, problem.a
        arrays = [x.transpose() for x in (problem.b, *(packed.arrays if packed else ()))]
        stream = arrays[0]
        is_suitable = (
            problem.out.size == n >= _LEAST_COLUMNS
            and _K_RANGE[0] <= k <= _K_RANGE[1]
            and problem.accumulator is DType.float32
            and not (problem.schedule or problem.totals or problem.scales or problem.accumulates)
            and (packed.along_k if packed else stream.dtype.widened is DType.float32)
            and not any(x.dtype.is_float8 for x in arrays)
            and is_vectorised(stream)
            and stream.shape[-1] % (1 if packed else vector_width(stream)) == 0
            and all(x.strides[-1] == 1 or x.shape[-1] == 1 for x in arrays)
        )
        if not is_suitable:
            return None
        flat = problem.with_each_like_out(lambda x: last_axes(x, 1))
        return cls(
            (last_axes(a, 1),),
            to_graph([parameters([a.dtype])[0].to(DType.float32)]),
            (tuple(last_axes(x, 2) for x in arrays),),
            packed.encoding if packed else None,
            MapProblem(problem.epilogue, flat.operands, flat.outputs),
            k,
            a.dtype,
        )

    @property
    def outputs(self) -> tuple[View, ...]:
        return self.epilogue.outputs


def last_axes(operand: Any, count: int) -> Any:
    """Without the axes before them, which have size 1."""
    return operand.with_axes(operand.axes()[-count:]) if isinstance(operand, Layout) else operand


def plan_gemv(plan: Plan, problem: GemvProblem) -> None:
    epilogue, weights, encoding = problem.epilogue, problem.weights, problem.encoding
    if len(epilogue.shape) == 1:
        epilogue = epilogue.with_each_like_out(lambda x: x.insert_axis(0))
        weights = tuple(tuple(x.insert_axis(0) for x in weight) for weight in weights)
    *outer, columns = epilogue.shape
    folds, prologue = stages_of(problem.prologue, len(problem.row))
    arity = len(problem.row) + sum(len(fold.carry) for fold in folds)
    tile = _choose_tile(problem, bool(folds), plan.hardware)
    arguments = map_arguments(epilogue) | {
        "first_program": Constant(0),
        "row": all_strided(problem.row, 1),
        "weights": tuple(tuple(map(_with_known_strides, weight)) for weight in weights),
        "outer_shape": tuple(outer),
        "columns": columns,
        "FOLDS": linked_folds(folds, len(problem.row)),
        "PROLOGUE": Function(prologue, arity, coarse=(0,) * problem.dtype.is_half),
        "EPILOGUE": Function(epilogue.function, len(weights) + len(epilogue.inputs)),
        "ENCODING": encoding,
        "TILE": tile,
    }
    kind = f"q{encoding.bits}" if encoding else weights[0][0].dtype.short_name
    plan.launches.append(
        Launch(
            gemv,
            f"{kind}_{len(weights)}x{tile.n}x{tile.k}",
            math.prod(outer) * ceil_div(columns, tile.n * tile.turns),
            arguments,
            tile.threads // WARP_THREADS,
            registers=_REGISTERS if encoding else None,
            triggers_at_start=plan.hardware.starts_kernels_early,
            can_join=True,
            reads_early=tuple(x.slot for weight in weights for x in weight),
        )
    )


def _choose_tile(problem: GemvProblem, has_folds: bool, hardware: Hardware) -> GemvTile:
    encoding, k, count = problem.encoding, problem.k, len(problem.weights)
    columns, stream = problem.epilogue.shape[-1], problem.weights[0][0]
    span = int(span_of(encoding.bits, _HALF_BITS)) if encoding else vector_width(stream)
    needed = ceil_div(k, span * WARP_THREADS)  # warps, for all of K in one step
    if encoding and needed <= _MOST_WARPS_IN_TURNS:
        warps = power_of_two_above(needed)
        n, turns = _in_turns(problem, warps, has_folds, hardware)
    else:
        warps, turns = power_of_two_below(min(needed, _WARPS)), 1
        held = max(_VECTORS // ceil_div(needed, warps), _LEAST_COLUMNS_IN_TILE)
        n = tile_side(
            columns, 1, power_of_two_below((_PACKED_COLUMNS if encoding else held) // count)
        )
    steps, in_flight = ceil_div(needed, warps), _PACKED_COLUMNS if encoding else _VECTORS
    return GemvTile(
        n,
        turns,
        warps * WARP_THREADS,
        span,
        min(span, *map(vector_width, only_views(problem.row))),
        k,
        steps,
        ahead=clamp(in_flight // (n * count), 1, steps),
        is_ragged=columns % (n * turns) != 0,
        is_packed=encoding is not None,
        is_factored=encoding is not None and encoding.is_affine and problem.dtype.is_half,
    )


def _in_turns(
    problem: GemvProblem, warps: int, has_folds: bool, hardware: Hardware
) -> tuple[int, int]:
    """A tile's columns, and the turns with which all the programs run at once."""
    columns = problem.epilogue.shape[-1]
    n = tile_side(columns, 1, power_of_two_below(_PACKED_COLUMNS // 2 // len(problem.weights)))
    resident = hardware.sm_count * (REGISTER_FILE // (_REGISTERS * WARP_THREADS * warps))
    turns = ceil_div(problem.outputs[0].size, n * resident)
    turns = clamp(turns, _LEAST_TURNS_AFTER_FOLDS if has_folds else 1, _MOST_TURNS)
    return n, min(turns, ceil_div(columns, n))


def _with_known_strides(view: View) -> Strided:
    """As constants, they become the offsets in the load instructions."""
    *outer, of_columns, _ = map(Constant, view.strides)
    return Strided(view, (tuple(outer), (of_columns,)), (Constant(len(outer)), Constant(1)))
