"""The shape of a Call's result, from sizes that may be a compiler's symbols.

The Call is taken to be valid. It is checked on example sizes first, and again whenever it runs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from steelkit._frameworks.options import option
from steelkit._ir.formats import WORD_BITS
from steelkit._ops.attention import ops as attention
from steelkit._ops.folds import reductions, scans
from steelkit._ops.gathered import ops as gathered
from steelkit._ops.products import ops as products
from steelkit._ops.quantized import ops as quantized
from steelkit._runtime.program import OMITTED, Call

Sizes: TypeAlias = tuple[Any, ...]


def output_shapes(
    call: Call, ranks: Sequence[int], broadcast: Callable[..., Sequence[Any]]
) -> list[Sizes]:
    """Of the results and residuals. Most have the shape of the first, or its leading axes."""
    if call.state is not quantized.state_quantize:
        return [result_shape(call, broadcast)[:rank] for rank in ranks]
    *rows, length = call.arrays[0].shape
    words, groups = length * option(call, "bits") // WORD_BITS, length // option(call, "group_size")
    return [(*rows, words), (*rows, groups), (*rows, groups)]


def result_shape(call: Call, broadcast: Callable[..., Sequence[Any]]) -> Sizes:
    shapes = [tuple(getattr(argument, "shape", ())) for argument in call.inputs]
    first = shapes[0]
    match call.state:
        case products.state_product | products.state_addmm:
            return *broadcast(first[:-2], shapes[1][:-2]), *_rows_and_columns(*shapes[:2])
        case gathered.state_gathered:
            sides = zip(shapes, call.arrays[2:], strict=False)
            picked = (x[:-2] if indices is OMITTED else indices.shape for x, indices in sides)
            return *broadcast(*picked), *_rows_and_columns(*shapes[:2])
        case gathered.state_segmented:
            return *shapes[2][:-1], *_rows_and_columns(*shapes[:2])
        case quantized.state_packed_product:
            *batch, rows, groups = shapes[2]
            columns = rows if option(call, "transpose") else groups * option(call, "group_size")
            return *broadcast(first[:-2], batch), *first[-2:-1], columns
        case quantized.state_dequantize:
            return *first[:-1], shapes[1][-1] * option(call, "group_size")
        case attention.state_attention:
            return *first[:3], shapes[2][3]
        case reductions.state_reduction | reductions.state_built_in:
            shape = tuple(broadcast(*shapes))
            return _reduced(shape, option(call, "axes"), option(call, "keepdims"))
        case scans.state_scan | scans.state_built_in:
            count = option(call, "input_count") if call.state is scans.state_scan else 1
            shape = tuple(broadcast(*shapes[:count]))
            return (math.prod(shape),) if option(call, "axis") is None else shape
    assert call.state is reductions.state_softmax
    return first


def _rows_and_columns(a: Sizes, b: Sizes) -> Sizes:
    """Of a product, in which a vector has no axis."""
    return *a[-2:-1], *(b[-1:] if len(b) > 1 else ())


def _reduced(shape: Sizes, axes: Any, keepdims: Any) -> Sizes:
    reduced = range(len(shape)) if axes is None else [axis % len(shape) for axis in axes]
    return reductions.result_shape(shape, reduced, keepdims)
