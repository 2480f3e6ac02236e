"""Loading a Graph's inputs and storing its outputs, one vector of each at a time.

A complex array counts as two values, its parts.
"""

from collections.abc import Sequence
from typing import Any

from steelkit._backends.cpu.complex_parts import join, split
from steelkit._backends.simd.control import Lanes
from steelkit._backends.simd.memory import Source, Tensor, is_known
from steelkit._backends.simd.target import PREFETCH_BYTES, Target
from steelkit._backends.simd.values import Index, Value
from steelkit._ir.dtypes import DType

_MAX_LANES = 32  # wider vectors of bytes only make the code for ragged edges longer
_SINGLE_STREAM_BYTES = 4 * PREFETCH_BYTES


def vector_width(target: Target, dtypes: Sequence[DType]) -> int:
    """As many lanes as keep the widest of `dtypes` in one register."""
    return min(_MAX_LANES, *(target.lanes(dtype.widened) for dtype in dtypes))


def load_each(sources: Sequence[Source], position: Any, lanes: Lanes) -> list[Value]:
    return [part for source in sources for part in split(source[position].load(lanes))]


def prefetch_each(sources: Sequence[Source], position: Any, width: int) -> None:
    for source in sources:
        source[position].prefetch(level=2, width=width)


def prefetch_along(lines: Sequence[Source], position: Index, count: int) -> None:
    """Ask for the `count` elements that a single stream will soon reach."""
    for line in lines:
        if isinstance(line, Tensor) and any(is_known(line.strides[0], step) for step in (1, -1)):
            line[position + _SINGLE_STREAM_BYTES // line.dtype.itemsize].prefetch(width=count)


def store_each(
    targets: Sequence[Tensor], position: Any, values: Sequence[Value], lanes: Lanes
) -> None:
    remaining = iter(values)
    for target in targets:
        target[position].store(join([next(remaining) for _ in target.dtype.parts]), lanes)
    assert next(remaining, None) is None
