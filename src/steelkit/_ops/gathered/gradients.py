"""The gradients of products over segments, and of taking matrices by index."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from steelkit._ir.expr.arrays import read
from steelkit._ir.problems import GroupProblem, ProductProblem, Segments, TakeProblem
from steelkit._ir.view import View
from steelkit._ops.gathered.ops import lower_groups
from steelkit._ops.products.gradients import gradient_of
from steelkit._ops.quantized.gradients import pull_back_format, transposed_format
from steelkit._ops.tape.tape import Tape

# What each axis of a product is in that for the gradient of `a`, and in that for `b`.
_AxisMap = dict[str, Literal["m", "n", "k"]]
_FOR_A: _AxisMap = {"m": "m", "n": "k", "k": "n"}
_FOR_B: _AxisMap = {"m": "k", "n": "n", "k": "m"}


def pull_back_segmented(tape: Tape, problem: ProductProblem, segments: Segments) -> None:
    groups = segments.groups and replace(segments.groups, keys=tape.value(segments.groups.keys))
    segments = replace(segments, bounds=tape.value(segments.bounds), groups=groups)
    out = problem.out if segments.axis == "k" else problem.out.narrow(0, 0, 1)
    gradient = gradient_of(tape, replace(problem, out=out)).broadcast_to(problem.out.shape)
    a, b = tape.value(problem.a), tape.value(problem.b)
    # Words have no gradient, so with a format the loop emits only the product for `a`.
    b_format = problem.b_format and transposed_format(tape, problem.b_format)

    for factor, left, right, axis in (
        (problem.a, gradient, b.transpose(), _FOR_A[segments.axis]),
        (problem.b, a.transpose(), gradient, _FOR_B[segments.axis]),
    ):
        if not tape.wants(factor):
            continue
        target = tape.target(factor if axis == "k" else factor.narrow(0, 0, 1))
        has_gaps = segments.is_sparse if axis == "k" else groups is None
        if has_gaps:
            tape.builder.clear(target)
        product = problem.like(left, right, target.broadcast_to(factor.shape))
        tape.emit(replace(product, b_format=b_format, schedule=replace(segments, axis=axis)))
    if problem.b_format:
        assert segments.axis == "m"
        pull_back_format(tape, problem, problem.b_format, gradient, replace(segments, axis="k"))


def pull_back_take(tape: Tape, problem: TakeProblem, groupings: Sequence[GroupProblem]) -> None:
    """`groupings` are those of the same call."""
    source, gradient = problem.source, tape.gradient(problem.out)
    if not tape.wants(source):
        return
    shape = (math.prod(source.shape[:-2]), *source.shape[-2:])
    if readers := _only_readers(problem, groupings):
        taken = tape.builder.temporary(shape, gradient.dtype)
        tape.emit(TakeProblem(problem.what, gradient, tape.value(readers), taken))
        tape.add([source], [read(View.contiguous(taken.slot, taken.dtype, source.shape))])
        return

    # The readers of each matrix are added in the order of their positions, so the bits never vary.
    sort = lower_groups(tape.builder, problem.what, tape.value(problem.indices), shape[0])
    assert sort.order is not None
    target = tape.target(source)
    in_place = target.flattened(target.rank - 2)
    sums = in_place or tape.builder.temporary(shape, target.dtype)
    if sort.groups.is_sparse:
        tape.builder.clear(sums)
    tape.emit(TakeProblem(problem.what, gradient, sort.order, sums, sort.groups))
    if not in_place:
        tape.builder.copy(View.contiguous(sums.slot, sums.dtype, source.shape), target)


def _only_readers(problem: TakeProblem, groupings: Sequence[GroupProblem]) -> View | None:
    """For each matrix of the source, where in `out` it went, if each is known to be read once."""
    if problem.indices.size != math.prod(problem.source.shape[:-2]):
        return None
    for sort in groupings:
        if problem.indices == sort.order:
            return sort.indices if problem.groups else sort.places
        if problem.indices == sort.places:
            return sort.order
    return None
