"""Scans of DTensors.

Along a sharded axis, the ranks gather the totals of one another's shards. Each then combines those
that come before its own, in order, and scans its shard from there.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from steelkit._frameworks.pytorch import autograd
from steelkit._frameworks.pytorch.distributed import local
from steelkit._frameworks.pytorch.distributed.arguments import common_shape
from steelkit._frameworks.pytorch.distributed.folds import (
    for_shards,
    from_parts,
    gather,
    in_parts,
    reduce_shard,
)
from steelkit._frameworks.pytorch.distributed.split import Split
from steelkit._ir.expr.graph import Graph, identity_graph
from steelkit._ir.problems import Fold, ScanProblem
from steelkit._ir.view import Operand, View
from steelkit._ops import checks
from steelkit._ops.folds.gradients.operators import is_extremum
from steelkit._ops.folds.scans import Scanning, along_scan
from steelkit._ops.op import Call, Equation
from steelkit._runtime.builder import Builder


def scan(call: Call, builder: Builder, equation: Equation) -> Sequence[DTensor]:
    assert isinstance(call.op, Scanning)
    [axis], count = equation.across, call.op.input_count
    xs, initial = call.inputs[:count], call.inputs[count:]
    shape = common_shape(xs)
    problem = next((x for x in builder.problems if isinstance(x, ScanProblem)), None)
    if call.op.axis is None:
        split, inputs = _flattened(xs, initial, shape, has_work=problem is not None)
    else:
        arguments = list(zip(call.inputs, equation.inputs, strict=True))
        split = Split.choose(dict(enumerate(shape)), arguments, {} if problem else {axis: math.inf})
        inputs = [split.local(x, equation.result) for x in xs]
    initial = [*map(split.local, initial, equation.inputs[count:])]

    if problem and split.divides(axis):
        parts = _scan_shards(call, problem, split, axis, in_parts(inputs), in_parts(initial))
        results = from_parts(parts, builder.results)
    else:
        results = [*local.run(call.with_inputs([*inputs, *initial]))]
    return [split.whole(result, equation.result) for result in results]


def _flattened(
    xs: Sequence[Any], initial: Sequence[Any], shape: Sequence[int], has_work: bool
) -> tuple[Split, list[Any]]:
    """Shards of the first axis stay where they are, if they are shards of the flat result too."""
    labels, row = [0, *[None] * (len(shape) - 1)], math.prod(shape[1:])
    arguments = [*((x, labels) for x in xs), *((part, ()) for part in initial)]
    rows = Split.choose({0: math.prod(shape[:1])}, arguments)
    flat = Split(rows.mesh, rows.cuts, {0: math.prod(shape)})
    if not (has_work and flat.divides(0) and flat.lines_up(0, row)):
        return flat.without(0), [rows.without(0).local(x, labels) for x in xs]
    own = (len(rows.span(0)), *shape[1:])
    parts = (rows.local(x, labels) for x in xs)
    return flat, [x.expand(own).flatten() if isinstance(x, Tensor) else x for x in parts]


def _scan_shards(
    call: Call,
    problem: ScanProblem,
    split: Split,
    axis: int,
    inputs: Sequence[Any],
    initial: Sequence[Any],
) -> Sequence[Tensor]:
    occupied, mine = split.occupied_pieces(axis), split.piece(axis)
    earlier, later = [x for x in occupied if x < mine], [x for x in occupied if x > mine]
    if problem.reverse:
        earlier, later = later[::-1], earlier
    # No rank needs the last total, and its gradient of 0 could meet an infinity.
    counted = inputs if later else [_emptied(x, axis - len(split.sizes)) for x in inputs]
    may_reorder, problem = _may_reorder(call, problem.fold), for_shards(call, problem)
    fold, pieces = problem.fold, split.in_pieces(axis)
    if may_reorder:
        own = reduce_shard(call, fold, counted, [axis])
    else:
        own = local.run_lowering(_lower_total, counted, fold.to_carries(), axis, problem.reverse)
    kept = [label for label in split.sizes if label != axis]
    totals = gather(pieces, pieces, [total.squeeze(axis) for total in own], kept, earlier)
    options = fold, problem.seed, axis, problem.reverse, problem.inclusive
    return local.run_lowering(_lower_continued, [*inputs, *totals, *initial], len(inputs), *options)


def _emptied(x: Any, from_end: int) -> Any:
    return x.narrow(from_end, 0, 0) if isinstance(x, Tensor) and x.ndim >= -from_end else x


def _may_reorder(call: Call, fold: Fold) -> bool:
    """Whether a reduction, which only reads, can find a shard's total and its gradient."""
    if is_extremum(fold):  # a scan gives the gradient to the latest of equal elements
        return not any(map(autograd.needs_gradient, call.inputs))
    return fold.commutes


def _lower_total(
    builder: Builder, operands: Sequence[Operand], fold: Fold, axis: int, reverse: bool
) -> None:
    """The last carry of a scan."""
    shape, inputs = checks.broadcast_together("the shapes", operands)
    totals = [builder.result((*shape[:axis], 1, *shape[axis + 1 :]), x) for x in fold.carry]
    if 0 in shape:
        builder.map(fold.identity, [], totals)
    else:
        last = _last_of_scan(builder, fold, inputs, fold.identity, (), axis, reverse)
        builder.map(identity_graph(fold.carry), last, totals)


def _last_of_scan(
    builder: Builder,
    fold: Fold,
    inputs: Sequence[Operand],
    seed: Graph,
    initial: Sequence[Operand],
    axis: int,
    reverse: bool,
) -> list[View]:
    shape, inputs = checks.broadcast_together("the shapes", inputs)
    steps = tuple(builder.temporary(shape, dtype) for dtype in fold.epilogue.output_dtypes)
    initial = tuple(part.broadcast_to(shape) for part in initial)
    problem = ScanProblem(fold, tuple(inputs), steps, seed, initial, reverse, inclusive=True)
    builder.problems.append(problem.arranged(axis))
    return [part.narrow(axis, 0 if reverse else shape[axis] - 1, 1) for part in steps]


def _lower_continued(
    builder: Builder,
    operands: Sequence[Any],
    input_count: int,
    fold: Fold,
    seed: Graph,
    axis: int,
    reverse: bool,
    inclusive: bool,
) -> None:
    """A scan whose operands are its inputs, earlier shards' totals along axis 0, and `initial`."""
    between, parts = fold.from_carries().to_carries(), len(fold.carry)
    shape, inputs = checks.broadcast_together("the shapes", operands[:input_count])
    totals, initial = operands[input_count:][:parts], operands[input_count:][parts:]
    outputs = tuple(builder.result(shape, dtype) for dtype in fold.epilogue.output_dtypes)
    if 0 in shape:
        return
    if totals[0].size:
        last = _last_of_scan(builder, between, totals, seed, initial, axis=0, reverse=False)
        seed, initial = between.prologue, [part.with_axes(part.axes()[1:]) for part in last]
    initial = tuple(along_scan(part, shape, axis) for part in initial)
    problem = ScanProblem(fold, tuple(inputs), outputs, seed, initial, reverse, inclusive)
    builder.problems.append(problem.arranged(axis))
