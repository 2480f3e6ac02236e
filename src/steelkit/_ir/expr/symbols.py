"""The stand-ins on which a user's function is run. Each operation on them records a Step."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from steelkit._ir.dtypes import DType, parse_dtype

MAX_STEPS = 10_000

# An operation and its arguments, which are positions of earlier steps. The exceptions are
# ("input", number), ("cast", position, dtype), and the constants ("bool" | "int", value) and
# ("float", hex string). A "lookup" takes an Indexed input, and an index for each of its axes.
Step: TypeAlias = tuple[Any, ...]


class Recording:
    """The steps of one run of a function."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def record(self, step: Step) -> "Symbol":
        if len(self.steps) >= MAX_STEPS:
            raise ValueError(f"a traced function may hold at most {MAX_STEPS:,} operations")
        self.steps.append(step)
        return Symbol(self, len(self.steps) - 1)

    def position(self, value: Any) -> int:
        """Where `value` is on this recording; a number is recorded first."""
        if isinstance(value, Symbol):
            if value.recording is not self:
                raise TypeError(
                    "a traced value was kept from another function or an earlier call; "
                    "use only the function's own arguments"
                )
            if type(value) is Table:
                raise TypeError(
                    f"an array operand is used with {value.rank} of its axes not indexed; give "
                    "each axis an index, as in slopes[h] or bias[b, h, i, j]"
                )
            return value.position
        if isinstance(value, complex):
            parts = (self.position(float(value.real)), self.position(float(value.imag)))
            return self.record(("complex", *parts)).position
        # NumPy hands a scalar to a comparison as an array without axes.
        if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
            dtype = parse_dtype(value.dtype)
            return self.record(("cast", self.position(value.item()), dtype)).position
        if isinstance(value, (float, int)):
            return self.record(constant_step(value)).position
        if hasattr(value, "shape") or isinstance(value, list):
            raise TypeError(
                f"a traced function cannot capture an array (a {type(value).__name__}); pass it in "
                "operands=, or among xs, and take it as an argument"
            )
        raise TypeError(f"a traced function works on numbers, but met {type(value).__name__}")


def constant_step(number: float) -> Step:
    if isinstance(number, float):
        return "float", number.hex()
    if abs(number) > sys.float_info.max:
        raise ValueError(f"an integer of {number.bit_length():,} bits fits no dtype")
    return ("bool", number) if isinstance(number, bool) else ("int", int(number))


def _recording_of(values: Sequence[Any]) -> Recording:
    for value in values:
        if isinstance(value, Symbol):
            return value.recording
    raise TypeError(f"a traced function works on numbers, but met {values[0]!r}")


def apply(op: str, *arguments: Any) -> "Symbol":
    """Record an operation. At least one argument is a Symbol."""
    recording = _recording_of(arguments)
    if op == "cast":
        return recording.record((op, recording.position(arguments[0]), arguments[1]))
    return recording.record((op, *map(recording.position, arguments)))


def cast(value: Any, dtype: DType) -> "Symbol":
    return apply("cast", value, dtype)


def as_symbols(values: Sequence[Any]) -> list[Any]:
    """Numbers become Symbols too, so that any operation on them can be recorded. None stays."""
    recording = _recording_of(values)
    return [
        value
        if value is None or isinstance(value, Table)
        else Symbol(recording, recording.position(value))
        for value in values
    ]


def _operator(op: str, swapped: bool = False) -> Callable[["Symbol", Any], "Symbol"]:
    if swapped:
        return lambda self, other: apply(op, other, self)
    return lambda self, other: apply(op, self, other)


class Symbol:
    """The stand-in for a scalar while a function is traced."""

    __slots__ = ("position", "recording")

    def __init__(self, recording: Recording, position: int) -> None:
        self.recording = recording
        self.position = position

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __floordiv__ = _operator("floor_divide")
    __rfloordiv__ = _operator("floor_divide", swapped=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", swapped=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", swapped=True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", swapped=True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", swapped=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)

    def __eq__(self, other: Any) -> "Symbol":  # type: ignore[override]
        return apply("equal", self, other)

    def __ne__(self, other: Any) -> "Symbol":  # type: ignore[override]
        return apply("not_equal", self, other)

    def __neg__(self) -> "Symbol":
        return apply("negative", self)

    def __pos__(self) -> "Symbol":
        return self

    def __abs__(self) -> "Symbol":
        return apply("absolute", self)

    def __invert__(self) -> "Symbol":
        return apply("invert", self)

    @property
    def real(self) -> "Symbol":
        return apply("real", self)

    @property
    def imag(self) -> "Symbol":
        return apply("imag", self)

    def conjugate(self) -> "Symbol":
        return apply("conjugate", self)

    conj = conjugate

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        from steelkit._ir.expr.ufuncs import apply_ufunc  # which is written with Symbols

        return apply_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        from steelkit._ir.expr.ufuncs import apply_ufunc

        return apply_ufunc(function, "__call__", inputs, options)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a traced value is neither true nor false, so it cannot steer `if`, `and`, `or`, "
            "`not`, `min` or `max`; write sk.math.where(condition, x, y), the operators & | ~, "
            "or sk.math.minimum and sk.math.maximum"
        )

    def _refuse_conversion(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a traced value is no Python number or array, so it cannot go to the math module, "
            "float() or int(), or be an index; write sk.math.exp(x) for math.exp(x) and "
            "sk.math.cast(x, dtype) to convert, and pass arrays in operands="
        )

    __float__ = __int__ = __index__ = __round__ = __trunc__ = __array__ = _refuse_conversion

    def __getitem__(self, index: Any) -> "Symbol":
        raise TypeError(
            "a traced value is one element, and cannot be indexed or unpacked; index only "
            "attention's array operands, once for each axis; to work on tuples, pass a tuple as "
            "xs or return one from the prologue"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a traced value has no attribute {name!r}; write abs(x), sk.math.tanh(x) or "
            "sk.math.cast(x, dtype) for such methods, and pass a size as a number in operands="
        )

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a traced value is no tensor, so it cannot go to PyTorch's functions or index a "
            "captured tensor; write sk.math.tanh(x) for torch.tanh(x), and pass tensors in "
            "operands="
        )


class Table(Symbol):
    """The stand-in for an Indexed argument, of which `rank` axes still need an index."""

    __slots__ = ("indices", "rank")

    def __init__(self, array: Symbol, rank: int, indices: tuple[int, ...] = ()) -> None:
        super().__init__(array.recording, array.position)
        self.rank = rank
        self.indices = indices

    def __getitem__(self, index: Any) -> Symbol:
        given = index if isinstance(index, tuple) else (index,)
        if any(part is None or part is ... or isinstance(part, slice) for part in given):
            raise TypeError("an operand cannot be sliced; give each axis one integer index")
        if len(given) > self.rank:
            raise TypeError(
                f"an operand with {self.rank} axes got {len(given)} indices; give each axis one"
            )
        indices = (*self.indices, *map(self.recording.position, given))
        if len(given) < self.rank:
            return Table(self, self.rank - len(given), indices)
        return self.recording.record(("lookup", self.position, *indices))

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "an operand's length is not known while tracing; write x[0], x[1] to unpack one, and "
            "pass a size as a number in operands="
        )

    __len__ = __iter__
