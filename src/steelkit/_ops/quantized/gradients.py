"""The gradients of a product with packed weights."""

from dataclasses import replace

from steelkit._ir.formats import Affine
from steelkit._ir.problems import ProductProblem
from steelkit._ops.products.gradients import gradient_of, product_like
from steelkit._ops.quantized.codes import in_groups, unpacked
from steelkit._ops.tape.tape import Tape, read


def pull_back_packed(tape: Tape, problem: ProductProblem, packing: Affine) -> None:
    """For a product with no epilogue."""
    gradient, words = gradient_of(tape, problem), tape.value(problem.b)
    if tape.wants(problem.a):
        values = replace(
            packing, scales=tape.value(packing.scales), biases=tape.value(packing.biases)
        )
        product = product_like(problem, gradient, words.transpose(), tape.target(problem.a))
        tape.emit(replace(product, b_format=values.transpose()))
    if not (tape.wants(packing.scales) or tape.wants(packing.biases)):
        return

    # These sum the gradient of the weights over each group, so all of that is stored.
    left, right = tape.value(problem.a).transpose(), gradient
    if packing.along_k:
        left, right = right.transpose(), left.transpose()
        words, packing = words.transpose(), packing.transpose()
    codes = unpacked(tape.builder, words, packing.bits)
    of_weights = tape.builder.temporary(codes.shape, problem.accumulator)
    tape.emit(replace(product_like(problem, left, right, of_weights), b_format=None))
    term, code = (read(in_groups(view, packing.group_size)) for view in (of_weights, codes))
    by_weight = [x.insert_axis(-1, packing.group_size) for x in (packing.scales, packing.biases)]
    tape.add(by_weight, [term * code.to(term.dtype), term])
