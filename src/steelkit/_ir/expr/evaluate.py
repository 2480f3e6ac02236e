"""A Graph interpreted with NumPy: slow, obvious, and the judge between back ends."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.graph import Graph, Node
from steelkit._ir.expr.primitives import PRIMITIVES


def evaluate(graph: Graph, inputs: Sequence[Any]) -> tuple[np.ndarray, ...]:
    with np.errstate(all="ignore"):
        return graph.run([np.asarray(value) for value in inputs], _compute)


def convert(number: float, dtype: DType) -> float:
    """What a Python number becomes when cast to `dtype`."""
    if dtype.is_integer and isinstance(number, int):
        lowest = int(dtype.limits[0])
        return (number - lowest) % (1 << dtype.bits) + lowest
    with np.errstate(all="ignore"):
        return _cast(np.asarray(float(number)), dtype).item()  # type: ignore[no-any-return]


def _compute(node: Node, arguments: list[np.ndarray]) -> np.ndarray:
    if node.op == "constant":
        return np.asarray(node.value, node.dtype.numpy)
    if node.op == "size":
        return np.asarray(arguments[0].shape[int(node.value)], np.int32)
    if node.op == "lookup":
        return np.asarray(arguments[0][tuple(arguments[1:])])
    if node.op == "cast":
        return _cast(arguments[0], node.dtype)
    if node.op == "reinterpret":
        return arguments[0].view(node.dtype.numpy)
    return np.asarray(PRIMITIVES[node.op](*arguments), node.dtype.numpy)


def _cast(values: np.ndarray, dtype: DType) -> np.ndarray:
    if dtype.is_float8:
        values, largest = values.astype(np.float64), float(dtype.finfo.max)
        values = np.where(np.isfinite(values), values.clip(-largest, largest), values)
    if values.dtype.kind != "f" or not dtype.is_integer:
        return values.astype(dtype.numpy)
    lowest, highest = dtype.limits
    # Unlike `highest`, the power of two above it is exact in every float.
    too_high = values >= float(highest + 1)
    in_range = np.where(too_high | np.isnan(values), 0, np.maximum(values, float(lowest)))
    return np.where(too_high, dtype.numpy.type(highest), in_range.astype(dtype.numpy))
