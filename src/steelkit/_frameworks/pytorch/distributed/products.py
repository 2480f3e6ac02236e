"""Products of DTensors. Shards of K give partial sums, which are added before the epilogue."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import pad

from steelkit._frameworks.pytorch.distributed import local
from steelkit._frameworks.pytorch.distributed.split import Split
from steelkit._ir.problems import ProductProblem, operands_in
from steelkit._ops.op import Call, Equation, Label, Labels
from steelkit._ops.products.ops import BlockMaskedMM, Matmul
from steelkit._runtime.builder import Builder, has_complex


def multiply(call: Call, builder: Builder, equation: Equation) -> Sequence[DTensor]:
    (out, *_), labels, result = builder.results, equation.inputs, equation.result
    sizes = {**dict(zip(result, out.shape, strict=True)), "k": call.arrays[0].shape[-1]}
    arrays = list(zip(call.arrays, labels, strict=False))
    operands = [(operand, result) for operand in call.operands]

    problem = next((x for x in builder.problems if isinstance(x, ProductProblem)), None)
    if has_complex(builder.results) or any(
        isinstance(x, Tensor) and x.is_complex() for x in call.inputs
    ):
        problem = None  # it is only the real core of the product, so K is gathered
    toll = out.size * problem.accumulator.itemsize if problem else math.inf
    split = Split.choose(sizes, [*arrays, *operands], {"k": toll})
    block = call.op.block_size if isinstance(call.op, BlockMaskedMM) else 1
    grains = {label: block for label in "mnk" if label in sizes}
    is_masked = any(isinstance(mask, DTensor) for mask in call.arrays[2:])
    is_ragged = is_masked and not all(split.starts_at_multiples(x, block) for x in grains)
    if is_ragged and not problem:  # K or the result is empty
        split, is_ragged = split.without(*grains), False

    factors = [split.local(*factor) for factor in arrays[:2]]
    masks = [split.local(*mask, grains) for mask in arrays[2:]]
    if not (is_ragged or split.divides("k")):
        parts = [*factors, *masks, *(split.local(*operand) for operand in operands)]
        return [split.whole(part, result) for part in local.run(call.with_inputs(parts))]

    assert problem
    # A shard that begins inside a block is filled up with zeros to the block's edge.
    gaps: dict[Label, int] = {
        x: split.span(x).start % block for x in grains if is_masked and split.span(x)
    }
    factors = [_padded(x, y, gaps) for x, y in zip(factors, labels, strict=False)]
    options = (None, problem.allow_tf32, problem.accumulator)
    op = BlockMaskedMM(*options, block) if masks else Matmul(*options)
    [product] = local.run(Call(op, (*factors, *masks)))
    product = product[tuple(slice(gaps.get(label, 0), None) for label in result)]
    return _finish(call, problem, split.whole(product, result), result, split)


def _padded(matrix: Tensor, labels: Labels, gaps: dict[Label, int]) -> Tensor:
    before = [gaps.get(label, 0) for label in reversed(labels[-matrix.ndim :])]
    return pad(matrix, [side for gap in before for side in (gap, 0)]) if any(before) else matrix


def _finish(
    call: Call, problem: ProductProblem, product: DTensor, labels: Labels, split: Split
) -> Sequence[DTensor]:
    """The epilogue. If an operand is sharded where K was, the sum is scattered to match it."""
    slots = [x.slot for x in operands_in(problem.operands)]  # addmm has them in its own order
    unread = [slot for slot in range(len(call.arrays), len(call.inputs)) if slot not in slots]
    inputs: list[Any] = [product, *(call.inputs[slot] for slot in (*slots, *unread))]
    split = Split.choose(split.sizes, [(x, labels) for x in inputs])
    parts = local.apply(problem.epilogue, [split.local(x, labels) for x in inputs])
    return [split.whole(part, labels) for part in parts]
