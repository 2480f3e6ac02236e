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
from steelkit._ops.attention.score_functions import Traces
from steelkit._ops.folds.tracing import Monoid
from steelkit._ops.op import OMITTED, PUBLIC_OPS, Call
from steelkit._runtime.cache import MAX_SIGNATURES

# Graphs outlive a release in caches and exported programs. Raise FORMAT if a Call's result
# types or residuals change, so that caches miss. The texts of every release must stay readable.
FORMAT, _OLDEST_FORMAT = 6, 2


class Hole(Enum):
    ARRAY = "array"
    INTEGER = "integer"
    FLOAT = "float"

    __hash__ = object.__hash__  # Enum's own is written in Python


def outline(value: Any) -> Any:
    """A Call with Holes, or a part of one, as tuples of constants. A tag names any other type."""
    if isinstance(value, Call):
        op, arrays, operands, _ = value
        parts = (tuple(arrays), tuple(operands), tuple(op.options().values()))
        return ("Call", FORMAT, op.name, *outline(parts))
    if isinstance(value, Trace):
        return ("Trace", value.steps, value.outputs, value.structure)
    if isinstance(value, tuple):
        tag = ("Monoid",) if type(value) is Monoid else ("Traces",) if type(value) is Traces else ()
        return (*tag, *[outline(part) for part in value])
    return ("Omitted",) if value is OMITTED else value


def to_text(outlined: Any) -> str:
    return json.dumps(outlined, default=lambda x: (type(x).__name__, x.name), separators=(",", ":"))


@functools.lru_cache(maxsize=MAX_SIGNATURES)
def from_text(text: str) -> Call:
    return _built(json.loads(text))  # type: ignore[no-any-return]


def filled(
    text: str, arrays: Iterable[Any], integers: Iterable[Any], floats: Iterable[Any]
) -> Call:
    """With the next value of its kind in each Hole: the inputs' first, and then the options'."""
    op, *inputs, _ = from_text(text)
    values = {Hole.ARRAY: iter(arrays), Hole.INTEGER: iter(integers), Hole.FLOAT: iter(floats)}
    arrays, operands = (
        [next(values[x]) if type(x) is Hole else x for x in group] for group in inputs
    )
    if Hole in map(type, options := vars(op).values()):
        op = type(op)(*[next(values[x]) if type(x) is Hole else x for x in options])
    return Call(op, arrays, operands)


def _call(version: int, name: str, *parts: Any) -> Call:
    if not _OLDEST_FORMAT <= version <= FORMAT or name not in PUBLIC_OPS:
        raise ValueError("this graph was made with another version of steelkit; make it again")
    arrays, operands, options = parts
    return Call(PUBLIC_OPS[name](*options), arrays, operands)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "Call": _call,
    "DType": lambda name: DType[name],
    "Hole": lambda name: Hole[name],
    "Monoid": Monoid,
    "Omitted": lambda: OMITTED,
    "Trace": functools.partial(Trace, code=None),
    "Traces": Traces,
}


def _built(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    # Up to format 3, a text also named the functions that lowered it, which its Op now implies.
    parts = tuple(_built(x) for x in data if not (isinstance(x, list) and x[:1] == ["Function"]))
    is_tagged = parts and isinstance(parts[0], str) and parts[0] in _BUILDERS
    return _BUILDERS[parts[0]](*parts[1:]) if is_tagged else parts
