"""The shape of a Call's result, from sizes that may be a compiler's symbols.

The Call is taken to be valid. It is checked on example sizes first, and again whenever it runs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from steelkit._ops import attention, products, reductions, scans
from steelkit._ops.program import Call

Sizes: TypeAlias = tuple[Any, ...]


def result_shape(call: Call, broadcast: Callable[..., Sequence[Any]]) -> Sizes:
    """Of the first result. Other results, and residuals, have this shape or its leading axes."""
    shapes = [tuple(getattr(argument, "shape", ())) for argument in call.inputs]
    first = shapes[0]
    match call.state:
        case products.state_product | products.state_addmm:
            second = shapes[1]
            columns = second[-1:] if len(second) > 1 else ()
            return *broadcast(first[:-2], second[:-2]), *first[-2:-1], *columns
        case attention.state_attention:
            return *first[:3], shapes[2][3]
        case reductions.state_reduction | reductions.state_built_in:
            return _reduced(tuple(broadcast(*shapes)), *call.options[1:3])
        case scans.state_scan | scans.state_built_in:
            count: Any = call.options[1] if call.state is scans.state_scan else 1
            shape = tuple(broadcast(*shapes[:count]))
            return (math.prod(shape),) if call.options[2] is None else shape
    assert call.state is reductions.state_softmax
    return first


def _reduced(shape: Sizes, axes: Any, keepdims: Any) -> Sizes:
    reduced = range(len(shape)) if axes is None else [axis % len(shape) for axis in axes]
    return reductions.result_shape(shape, reduced, keepdims)
