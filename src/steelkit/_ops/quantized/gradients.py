"""The gradients of a product with quantized weights."""

from dataclasses import replace

from steelkit._ir.expr.arrays import read
from steelkit._ir.formats import Packed
from steelkit._ir.problems import ProductProblem, Segments
from steelkit._ir.view import View
from steelkit._ops.products.gradients import gradient_of
from steelkit._ops.quantized.codes import unpacked
from steelkit._ops.tape.tape import Tape


def pull_back_quantized(tape: Tape, problem: ProductProblem, b_format: Packed) -> None:
    """For a dense product with no epilogue."""
    gradient = gradient_of(tape, problem)
    if tape.wants(problem.a):
        words = tape.value(problem.b).transpose()
        product = problem.like(gradient, words, tape.target(problem.a))
        tape.emit(replace(product, b_format=transposed_format(tape, b_format)))
    pull_back_format(tape, problem, b_format, gradient)


def transposed_format(tape: Tape, b_format: Packed) -> Packed:
    """As the product for the gradient of `a` reads it."""
    return b_format.with_arrays(*map(tape.value, b_format.arrays)).transpose()


def pull_back_format(
    tape: Tape,
    problem: ProductProblem,
    b_format: Packed,
    gradient: View,
    segments: Segments | None = None,
) -> None:
    """The scales and biases sum the weights' gradient over each group, so all of that is stored.

    `segments` are those of the product that gives it.
    """
    if not any(map(tape.wants, b_format.arrays)):
        return
    left, right, words = tape.value(problem.a).transpose(), gradient, tape.value(problem.b)
    if b_format.along_k:
        left, right = right.transpose(), left.transpose()
        words, b_format = words.transpose(), b_format.transpose()
    _, bits, group_size, _ = b_format.encoding
    codes = unpacked(tape.builder, words, bits)
    of_weights = tape.builder.temporary(codes.shape, problem.accumulator)
    if segments and segments.is_sparse:
        tape.builder.clear(of_weights)
    product = problem.like(left, right, of_weights)
    tape.emit(replace(product, b_format=None, schedule=segments))
    term, code = (read(view.in_groups(group_size)) for view in (of_weights, codes))
    by_weight = [x.insert_axis(-1, group_size) for x in b_format.arrays]
    tape.add(by_weight, [term * code.to(term.dtype), term])
