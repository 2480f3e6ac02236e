"""Products of DTensors. Shards of K give partial sums, which are added before the epilogue."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import pad

from steelkit._frameworks.options import option
from steelkit._frameworks.pytorch.distributed import local
from steelkit._frameworks.pytorch.distributed.split import Label, Labels, Split
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View
from steelkit._ops.products.ops import state_product
from steelkit._runtime.builder import Builder
from steelkit._runtime.program import Call

_ROLES = ("mk", "kn", "mn", "mk", "kn")  # of a, b, mask_out, mask_lhs and mask_rhs


def multiply(call: Call, builder: Builder) -> Sequence[DTensor]:
    a, b, *_ = call.arrays
    [out] = builder.results
    sizes = _sizes(a, b, out)
    batch = [label for label in sizes if isinstance(label, int)]
    *labels, result = ([*batch, *filter(sizes.__contains__, x)] for x in (*_ROLES, "mn"))
    arrays = list(zip(call.arrays, labels, strict=False))
    operands = [(operand, result) for operand in call.operands]

    problem = next((x for x in builder.problems if isinstance(x, ProductProblem)), None)
    toll = out.size * problem.accumulator.itemsize if problem else math.inf
    split = Split.choose(sizes, [*arrays, *operands], {"k": toll})
    block = option(call, "block_size") if len(arrays) > 2 else 1
    grains = {label: block for label in "mnk" if label in sizes}
    is_masked = any(isinstance(mask, DTensor) for mask in call.arrays[2:])
    is_ragged = is_masked and not all(split.starts_at_multiples(x, block) for x in grains)
    if is_ragged and not problem:  # K or the result is empty
        split, is_ragged = split.without(*grains), False

    factors = [split.local(*factor) for factor in arrays[:2]]
    masks = [split.local(*mask, grains) for mask in arrays[2:]]
    if not (is_ragged or split.divides("k")):
        parts = [*factors, *masks, *(split.local(*operand) for operand in operands)]
        return [split.whole(call.with_inputs(parts).run(), result)]

    assert problem
    # A shard that begins inside a block is filled up with zeros to the block's edge.
    gaps: dict[Label, int] = {
        x: split.span(x).start % block for x in grains if is_masked and split.span(x)
    }
    factors = [_padded(x, y, gaps) for x, y in zip(factors, labels, strict=False)]
    options = (None, problem.allow_tf32, problem.accumulator, *([block] if masks else []))
    product = Call(call.name, state_product, (*factors, *masks), (), options).run()
    product = product[tuple(slice(gaps.get(label, 0), None) for label in result)]
    return [_finish(call, problem, split.whole(product, result), result, split)]


def _sizes(a: Tensor, b: Tensor, out: View) -> dict[Label, int]:
    """A batch axis is labelled by its number. A vector has no m or n."""
    free = [label for label, x in (("m", a), ("n", b)) if x.ndim > 1]
    labels = [*range(out.rank - len(free)), *free]
    return {**dict(zip(labels, out.shape, strict=True)), "k": a.shape[-1]}


def _padded(matrix: Tensor, labels: Labels, gaps: dict[Label, int]) -> Tensor:
    before = [gaps.get(label, 0) for label in reversed(labels[-matrix.ndim :])]
    return pad(matrix, [side for gap in before for side in (gap, 0)]) if any(before) else matrix


def _finish(
    call: Call, problem: ProductProblem, product: DTensor, labels: Labels, split: Split
) -> DTensor:
    """The epilogue. If an operand is sharded where K was, the sum is scattered to match it."""
    slots = [operand.slot for operand in problem.operands]  # addmm has them in its own order
    unread = [slot for slot in range(len(call.arrays), len(call.inputs)) if slot not in slots]
    inputs: list[Any] = [product, *(call.inputs[slot] for slot in (*slots, *unread))]
    split = Split.choose(split.sizes, [(x, labels) for x in inputs])
    [out] = local.apply(problem.epilogue, [split.local(x, labels) for x in inputs])
    return split.whole(out, labels)
