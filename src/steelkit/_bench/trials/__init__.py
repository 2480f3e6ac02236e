"""The kinds of benchmark: for each, its inputs, steelkit's call, the peers', and the answer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from steelkit._bench.arenas import Arena, Timer
from steelkit._bench.contenders import Contender, Formula
from steelkit._ir.dtypes import DType


class Trial(NamedTuple):
    label: str
    make_inputs: Callable[[], Sequence[Any]]
    ours: Callable[..., Any]
    peers: dict[str, Contender]
    reference: Callable[..., Any] | None
    traffic: float  # the bytes that must be read and written
    flops: float = 0  # of matrix products
    convert: Callable[..., Sequence[Any]] = lambda *arrays: arrays  # the inputs, for steelkit
    timers: tuple[Timer, dict[str, Timer]] | None = None  # ours and the peers', if not the arena's
    # Each names axes along which elements have errors of one size, whatever their own sizes.
    kin_axes: tuple[tuple[int, ...], ...] = ()
    half_roundings: int = 2  # on the way to an element, if the result is a half
    tolerance: float | None = None  # if not that of the result's dtype
    peak: tuple[DType, int] | None = None  # its top rate, as a multiple of a dtype's
    is_cold: bool = False  # whether even a CPU must read the inputs from memory


def from_memory(trial: Callable[..., Trial]) -> Callable[..., Trial]:
    return lambda *arguments: trial(*arguments)._replace(is_cold=True)


def in_float64(arena: Arena, formula: Formula) -> Callable[..., Any]:
    return lambda *arrays: formula(arena.module, *(arena.cast(x, DType.float64) for x in arrays))


def label(what: str, dtype: DType, *sizes: int) -> str:
    return f"{what} {'x'.join(map(str, sizes))} {dtype.short_name}"
