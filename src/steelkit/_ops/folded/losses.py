"""linear_cross_entropy, and the rule for its Problem."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import read
from steelkit._ir.expr.expressions import constant
from steelkit._ir.expr.graph import identity_graph
from steelkit._ir.problems import LossGradientProblem, LossProblem, ProductProblem, with_operands
from steelkit._ir.problems.losses import LossGradients
from steelkit._ir.view import Iota, Operand, Scalar, View
from steelkit._ops import checks
from steelkit._ops.op import (
    OMITTED,
    Autocast,
    Broadcast,
    Equation,
    Op,
    Parsed,
    Shapes,
    Sizes,
    optional,
)
from steelkit._ops.rows import functions
from steelkit._ops.rows.built_ins import check_targets
from steelkit._ops.rows.lowering import typed
from steelkit._ops.tape.tape import Tape, write, write_sum
from steelkit._runtime.builder import Builder, refuse_complex

_REDUCTIONS = ("mean", "sum", "none")


@dataclass(frozen=True)
class LinearCrossEntropy(Op, name="linear_cross_entropy"):
    """Its arrays are the input, the weight, the target and the bias.

    Its operands are the ignored index, the label smoothing and the softcap.
    """

    reduction: str

    array_count, promoted = 4, 2
    autocast = Autocast.LOWER_PRECISION

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        x, weight, target, bias, reduction, ignore_index, smoothing, softcap = given
        name = cls.name
        if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
            raise ValueError(
                f'{name}: reduction must be "mean", "sum" or "none", got {reduction!r}'
            )
        smoothing = checks.real(name, "label_smoothing", smoothing)
        if not 0 <= smoothing <= 1:
            raise ValueError(f"{name}: label_smoothing must be from 0 to 1, got {smoothing}")
        softcap = None if softcap is None else checks.real(name, "softcap", softcap)
        if softcap is not None and not 0 < softcap < math.inf:
            raise ValueError(f"{name}: softcap must be positive and finite, or None, got {softcap}")
        ignored = checks.integer(name, "ignore_index", ignore_index)
        numbers = ignored, smoothing if smoothing > 0 else OMITTED, optional(softcap)
        return [x, weight, target, optional(bias), *numbers], (reduction,), None

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Any]) -> None:
        (x, weight, target, bias), ignored = arrays, operands[0]
        refuse_complex(arrays)
        wide = checks.float_result(builder, (x, weight)).widened
        if x.rank == 0 or weight.rank != 2 or weight.shape[1] != x.shape[-1] or 0 in weight.shape:
            raise ValueError(
                f"input has shape {x.shape} and linear_weight has {weight.shape}, but they need "
                "(..., features) and (classes, features), with at least one of each"
            )
        if bias and bias.shape != weight.shape[:1]:
            raise ValueError(f"linear_bias has shape {bias.shape}, but needs {weight.shape[:1]}")
        check_targets(builder, "target", target, (*x.shape[:-1], weight.shape[0]), ignored)

        is_summed = self.reduction != "none"
        out = builder.result(() if is_summed else target.shape, wide)
        if target.size == 0:
            write(builder, [(out, constant(math.nan if self.reduction == "mean" else 0, wide))])
            return
        losses = builder.temporary(target.shape, wide) if is_summed else out
        x, target, losses = (
            builder.flattened(each.insert_axis(0), target.rank + 1) for each in (x, target, losses)
        )
        builder.problems.append(
            _loss(builder, [x, weight, target, bias], operands, losses, is_summed)
        )
        if self.reduction == "sum":
            write_sum(builder, out.broadcast_to(losses.shape), read(losses))
        elif self.reduction == "mean":
            _write_mean(builder, out, losses, target, ignored)

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        x, weight, target, _ = arrays
        if self.reduction == "none":
            return [target]
        return [(), (1, math.prod(target), x[-1]), (1, *weight), (1, 1, weight[0])]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        tokens = range(len(arrays[2]))
        inputs = [[*tokens, "k"], ["n", "k"], tokens, ["n"], (), (), ()]
        return Equation(inputs, tokens[:rank], ("n", "k", *tokens[rank:]))


def _loss(
    builder: Builder, arrays: Sequence[Any], numbers: Sequence[Any], losses: View, is_summed: bool
) -> LossProblem:
    """The tokens have one axis."""
    (x, weight, target, bias), (ignored, smoothing, softcap) = arrays, numbers
    shape, wide = (1, x.shape[0], weight.shape[0]), losses.dtype
    logits, factors = builder.shape_alone(shape, wide), (x, weight.transpose())
    a, b = (factor.insert_axis(0) for factor in factors)
    product = ProductProblem(a, b, logits, wide, identity_graph([wide]), ())

    position, count = Iota.along(shape, [2]), Iota.constant(shape[-1], shape)
    given = bias, position, target.insert_axis(-1), ignored, count, smoothing, softcap
    operands: list[Operand] = [each.broadcast_to(shape) for each in given if each]
    options = position.dtype, wide, bool(bias), bool(smoothing), bool(softcap)
    function = functions.traced(functions.linear_cross_entropy, 1 + len(operands), *options)
    graph, _ = typed(builder, function, [logits, *operands], [wide], count)
    losses = losses.insert_axis(-1).broadcast_to(shape)
    return LossProblem(product, graph, (*operands, count), bool(bias), losses, is_summed)


def _write_mean(builder: Builder, out: View, losses: View, target: View, ignored: Scalar) -> None:
    total, count = builder.temporary((), out.dtype), builder.temporary((), DType.int64)
    counts = ~read(target).to(DType.int64).equals(read(ignored))
    write_sum(builder, total.broadcast_to(losses.shape), read(losses))
    write_sum(builder, count.broadcast_to(losses.shape), counts.to(count.dtype))
    write(builder, [(out, read(total) / read(count).to(out.dtype))])


def with_gradients(builder: Builder, problem: LossProblem) -> tuple[LossProblem, Sequence[View]]:
    """Also storing the gradients of its sum; and those arrays."""
    (m, n, k), wide = problem.product.sizes, problem.product.accumulator
    shapes = [(1, m, k), (1, n, k), (1, 1, n)][: 2 + problem.has_bias]
    gradients = [builder.temporary(shape, wide) for shape in shapes]
    return replace(problem, gradients=LossGradients(*gradients)), gradients


def pull_back_loss(tape: Tape, problem: LossProblem) -> None:
    """The gradients that it stored are no function's results, so nothing flows back from them."""
    if not tape.is_reached(problem.losses):
        return
    bias = problem.operands[0].narrow(1, 0, 1) if problem.has_bias else None
    inputs = problem.product.a, problem.product.b.transpose(), bias
    targets = LossGradients(*(tape.target(x) if tape.wants(x) else None for x in inputs))
    needed = (target and found for target, found in zip(targets, problem.gradients, strict=True))
    forward = with_operands(replace(problem, gradients=LossGradients(*needed)), tape.value)
    unread = tape.builder.placeholder(problem.losses)  # or they would be computed again
    seeds = tape.gradient(problem.losses)
    tape.emit(LossGradientProblem(replace(forward, losses=unread), seeds, targets))
