"""From a user's bounds of packed sequences to ranges that a kernel can trust."""

import math

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import as_function, read
from steelkit._ir.expr.expressions import apply, constant, parameters, to_graph, where
from steelkit._ir.expr.graph import identity_graph
from steelkit._ir.problems import Fold, ReduceProblem, ScanProblem, TargetProblem
from steelkit._ir.problems.recurrences import CHUNK
from steelkit._ir.view import Iota, View
from steelkit._ops.tape.tape import write
from steelkit._runtime.builder import Builder

_STEP = DType.int64


def lower_sequences(builder: Builder, bounds: View, out: View) -> list[View]:
    """Whether each sequence is good, and then a RecurrenceProblem's `sequences`.

    A bad one raises on the CPU. A GPU takes the running maximum of the bounds that are in range, so
    that no two sequences share a step. `out` is filled for the steps that are left: with 0, or
    with NaN if a bound is bad.
    """
    what, count, steps = f"{builder.name}: cu_seqlens", bounds.size - 1, out.shape[1]
    builder.problems.append(TargetProblem(what, bounds, steps + 1, None, are_bounds=True))
    given, rising = bounds.insert_axis(0), builder.temporary((1, bounds.size), _STEP)
    bound, limit = read(given).to(_STEP), read(Iota.constant(steps, given.shape)).to(_STEP)
    greatest, zero = to_graph([apply("maximum", *parameters([_STEP] * 2))]), constant(0, _STEP)
    prologue, inputs = as_function([where((bound >= 0) & (bound <= limit), bound, zero)])
    fold = Fold(prologue, greatest, to_graph([zero]), identity_graph([_STEP]))
    builder.problems.append(ScanProblem(fold, inputs, (rising,), fold.identity, (), False, True))

    start, stop = (
        View.contiguous(rising.slot, _STEP, bounds.shape).narrow(0, at, count) for at in (0, 1)
    )
    own_start, own_stop = (read(bounds.narrow(0, at, count)).to(_STEP) for at in (0, 1))
    is_good, first = builder.temporary((count,), DType.bool), builder.temporary((count,), _STEP)
    chunk = apply("quotient", read(start), CHUNK) + read(Iota.along((count,), [0])).to(_STEP)
    write(
        builder,
        [(is_good, own_start.equals(read(start)) & own_stop.equals(read(stop))), (first, chunk)],
    )
    faults, is_bad = builder.temporary((), _STEP), ~bound.equals(read(rising))
    terms, inputs = as_function([is_bad.to(_STEP)])
    counting = Fold.sum_of(terms, _STEP)
    builder.problems.append(ReduceProblem.arranged(counting, inputs, [faults], given.shape, [0, 1]))
    write(builder, [(out, where(read(faults) > 0, constant(math.nan, DType.float32), 0))])
    return [is_good, start, stop, first]
