"""A Call as text, for a compiler's graph, which holds no functions.

The text is JSON. It says all that the Call computes, user functions included, and nothing of the
process that wrote it, so it can be a key in a cache on disk. Holes stand for what comes later.
"""

import functools
import json
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.trace import Trace
from steelkit._ops.attention import ops as attention
from steelkit._ops.attention.score_functions import Traces
from steelkit._ops.folds import monoids, reductions, scans
from steelkit._ops.folds.tracing import Monoid
from steelkit._ops.gathered import ops as gathered
from steelkit._ops.products import ops as products
from steelkit._ops.quantized import ops as quantized
from steelkit._runtime.program import MAX_PROGRAMS, OMITTED, Call

# Graphs outlive a release in caches and exported programs. Raise FORMAT if a Call's result
# types or residuals change, so that caches miss. The texts of every release must stay readable.
FORMAT, _OLDEST_FORMAT = 3, 2

# All the functions that a text can name.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "product": products.state_product,
    "addmm": products.state_addmm,
    "gathered product": gathered.state_gathered,
    "segmented product": gathered.state_segmented,
    "packed product": quantized.state_packed_product,
    "quantize": quantized.state_quantize,
    "dequantize": quantized.state_dequantize,
    "attention": attention.state_attention,
    "reduction": reductions.state_reduction,
    "built-in reduction": reductions.state_built_in,
    "softmax": reductions.state_softmax,
    "scan": scans.state_scan,
    "built-in scan": scans.state_built_in,
    "add": monoids.add,
    "multiply": monoids.multiply,
    "least": monoids.least,
    "greatest": monoids.greatest,
    "every": monoids.every,
    "some": monoids.some,
    "log_add_exp": monoids.log_add_exp,
}


class Hole(Enum):
    ARRAY = "array"
    INTEGER = "integer"
    FLOAT = "float"

    __hash__ = object.__hash__  # Enum's own is written in Python


def name_of(function: Callable[..., Any]) -> str | None:
    for name, known in FUNCTIONS.items():
        if known is function:
            return name
    return None


def outline(value: Any) -> Any:
    """A Call with Holes, or a part of one, as tuples of constants. A tag names any other type."""
    if isinstance(value, Call):
        parts = (value.name, value.state, tuple(value.arrays), tuple(value.operands), value.options)
        return ("Call", FORMAT, *outline(parts))
    if isinstance(value, Trace):
        return ("Trace", value.steps, value.outputs, value.structure)
    if isinstance(value, tuple):
        tag = ("Monoid",) if type(value) is Monoid else ("Traces",) if type(value) is Traces else ()
        return (*tag, *[outline(part) for part in value])
    if value is OMITTED:
        return ("Omitted",)
    return ("Function", name_of(value)) if callable(value) else value


def to_text(outlined: Any) -> str:
    return json.dumps(outlined, default=lambda x: (type(x).__name__, x.name), separators=(",", ":"))


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def from_text(text: str) -> Call:
    return _built(json.loads(text))  # type: ignore[no-any-return]


def filled(
    text: str, arrays: Iterable[Any], integers: Iterable[Any], floats: Iterable[Any]
) -> Call:
    """With the next value of its kind in each Hole: the inputs' first, and then the options'."""
    call = from_text(text)
    values = {Hole.ARRAY: iter(arrays), Hole.INTEGER: iter(integers), Hole.FLOAT: iter(floats)}
    arrays, operands, options = (
        [next(values[x]) if type(x) is Hole else x for x in group]
        for group in (call.arrays, call.operands, call.options)
    )
    return Call(call.name, call.state, arrays, operands, tuple(options))


def _call(version: int, *parts: Any) -> Call:
    if not _OLDEST_FORMAT <= version <= FORMAT:
        raise ValueError("this graph was made with another version of steelkit; make it again")
    return Call(*parts)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "Call": _call,
    "DType": lambda name: DType[name],
    "Function": FUNCTIONS.__getitem__,
    "Hole": lambda name: Hole[name],
    "Monoid": Monoid,
    "Omitted": lambda: OMITTED,
    "Trace": functools.partial(Trace, code=None),
    "Traces": Traces,
}


def _built(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    parts = tuple(map(_built, data))
    is_tagged = parts and isinstance(parts[0], str) and parts[0] in _BUILDERS
    return _BUILDERS[parts[0]](*parts[1:]) if is_tagged else parts
