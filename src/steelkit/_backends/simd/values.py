"""Scalars and vectors in registers.

Operands have one dtype; a Python number takes it, and a scalar is spread over a vector's lanes.
Float arithmetic is IEEE's, never fused or reordered, so the source fixes every bit of a result.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

from steelkit._backends.simd.function import current
from steelkit._ir.dtypes import DType

_FLOAT_TYPES = {DType.float32: "float", DType.float64: "double"}


def llvm_type(dtype: DType, width: int = 1) -> str:
    """Halves and float8 are carried as their bits."""
    element = "i1" if dtype is DType.bool else _FLOAT_TYPES.get(dtype, f"i{dtype.bits}")
    return element if width == 1 else f"<{width} x {element}>"


def _operator(
    floating: str, signed: str, unsigned: str = "", swapped: bool = False
) -> Callable[[Value, Number], Value]:
    def emit(self: Value, other: Number) -> Value:
        x, y = unify(other, self) if swapped else unify(self, other)
        opcode = (
            floating if x.dtype.is_float else signed if x.dtype.is_signed else unsigned or signed
        )
        dtype = DType.bool if "cmp" in opcode else x.dtype
        return Value.emit(dtype, x.width, f"{opcode} {x}, {y.name}")

    return emit


class Value:
    """`//` and `%` round toward zero, as the hardware does."""

    def __init__(self, dtype: DType, width: int, name: str) -> None:
        self.dtype = dtype
        self.width = width
        self.name = name

    @staticmethod
    def emit(dtype: DType, width: int, instruction: str) -> Value:
        return Value(dtype, width, current().instruction(instruction))

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.width)

    @property
    def suffix(self) -> str:
        """How an overloaded intrinsic's name spells this type."""
        element = f"f{self.dtype.bits}" if self.dtype in _FLOAT_TYPES else llvm_type(self.dtype)
        return element if self.width == 1 else f"v{self.width}{element}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> NoReturn:
        raise TypeError("a run-time value has no truth while emitting; use when() or where()")

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swapped=True)
    __floordiv__ = _operator("", "sdiv", "udiv")
    __mod__ = _operator("", "srem", "urem")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr", "lshr")
    __and__ = __rand__ = _operator("", "and")
    __or__ = __ror__ = _operator("", "or")
    __xor__ = _operator("", "xor")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    __eq__ = _operator("fcmp oeq", "icmp eq")  # type: ignore[assignment]
    __ne__ = _operator("fcmp une", "icmp ne")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return (
            Value.emit(self.dtype, self.width, f"fneg {self}") if self.dtype.is_float else 0 - self
        )

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype is DType.bool else -1)

    def __abs__(self) -> Value:
        return intrinsic("fabs", self) if self.dtype.is_float else where(self < 0, -self, self)

    def to(self, dtype: DType) -> Value:
        """The value converted, with the meaning of a Graph's cast."""
        from steelkit._backends.simd.casts import cast  # which is written with Values

        return cast(self, dtype)

    def convert(self, opcode: str, dtype: DType) -> Value:
        return Value.emit(dtype, self.width, f"{opcode} {self} to {llvm_type(dtype, self.width)}")

    def nearest_integer(self) -> Value:
        """As an int32, which is arbitrary if it does not fit."""
        rounded = intrinsic("rint", self).convert("fptosi", DType.int32)
        return Value.emit(DType.int32, self.width, f"freeze {rounded}")

    def bits_as(self, dtype: DType) -> Value:
        """The same bits, in as many lanes as they fill."""
        width = self.width * self.dtype.itemsize // dtype.itemsize
        return Value.emit(dtype, width, f"bitcast {self} to {llvm_type(dtype, width)}")

    def spread(self, width: int) -> Value:
        """A scalar in every lane; a vector as it is."""
        if self.width == width:
            return self
        assert self.width == 1
        return from_lanes([self], width).shuffle([0] * width)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """The picked lanes of this vector followed by `other`."""
        order = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        second = self if other is None else other
        return Value.emit(self.dtype, len(picks), f"shufflevector {self}, {second}, {order}")

    def lane(self, index: Index) -> Value:
        return Value.emit(self.dtype, 1, f"extractelement {self}, {as_index(index)}")

    def repeated(self, times: int) -> Value:
        """Each lane `times` times in a row."""
        if self.width == 1:
            return self.spread(times)
        return self.shuffle([lane // times for lane in range(self.width * times)])

    def tiled(self, times: int) -> Value:
        """All the lanes, `times` times over."""
        return self.spread(times) if self.width == 1 else self.shuffle([*range(self.width)] * times)

    def first_lanes(self, count: int) -> Value:
        return self.lane(0) if count == 1 else self.shuffle(range(count))

    def across(self, combine: Callable[[Value, Value], Value]) -> Value:
        """The lanes, combined pairwise into a scalar."""
        value = self
        for distance in reversed(powers_of_two_below(self.width)):
            value = combine(value, value.shuffle([lane ^ distance for lane in range(self.width)]))
        return value.lane(0)

    def sum(self) -> Value:
        return self.across(operator.add)

    def any(self) -> Value:
        if self.width == 1:
            return self
        return Value(DType.bool, 1, call(f"llvm.vector.reduce.or.{self.suffix}", "i1", self))


Index: TypeAlias = Value | int
Number: TypeAlias = Value | float


class Variable:
    """A value that loops and branches can change. LLVM keeps it in a register."""

    def __init__(self, initial: Index) -> None:
        self._like = as_index(initial)
        self._slot = current().stack_slot(self._like.type)
        self.width = self._like.width
        self.value = self._like

    @property
    def value(self) -> Value:
        like = self._like
        return Value.emit(like.dtype, like.width, f"load {like.type}, ptr {self._slot}")

    @value.setter
    def value(self, new: Value) -> None:
        assert new.dtype is self._like.dtype
        current().statement(f"store {new.spread(self._like.width)}, ptr {self._slot}")


def powers_of_two_below(limit: int) -> list[int]:
    return [1 << bit for bit in range((limit - 1).bit_length())]


def constant(number: float, dtype: DType, width: int = 1) -> Value:
    if dtype.is_storage_only:
        text = str(dtype.numpy.type(number).view(dtype.storage.numpy))
    elif dtype.is_float:
        text = "0x" + struct.pack(">d", dtype.numpy.type(number)).hex()
    else:
        text = str(int(number))
    return Value(dtype, width, text if width == 1 else f"splat ({llvm_type(dtype)} {text})")


def as_index(index: Index) -> Value:
    return index if isinstance(index, Value) else constant(index, DType.int64)


def divided(index: Index, power_of_two: int) -> Index:
    """Rounded down. `//` would take extra instructions to round negative values up."""
    return index >> power_of_two.bit_length() - 1


def lane_numbers(width: int) -> Value:
    return from_numbers(range(width), DType.int32)


def from_lanes(scalars: Sequence[Value], width: int) -> Value:
    vector = Value(scalars[0].dtype, width, "poison")
    for lane, scalar in enumerate(scalars):
        vector = Value.emit(vector.dtype, width, f"insertelement {vector}, {scalar}, i32 {lane}")
    return vector


def from_numbers(numbers: Sequence[float], dtype: DType) -> Value:
    return Value(dtype, len(numbers), f"<{', '.join(str(constant(x, dtype)) for x in numbers)}>")


def unify(*numbers: Number) -> list[Value]:
    """Values of one dtype and width. Python numbers alone are taken as indices."""
    values = [number for number in numbers if isinstance(number, Value)]
    dtype = values[0].dtype if values else DType.int64
    assert all(value.dtype is dtype for value in values), [value.dtype for value in values]
    width = max((value.width for value in values), default=1)
    return [x.spread(width) if isinstance(x, Value) else constant(x, dtype, width) for x in numbers]


def call(symbol: str, returns: str, *arguments: Any) -> str:
    """Call a function of LLVM or of the C library. Each argument has a `type`."""
    function = current()
    types = ", ".join(argument.type for argument in arguments)
    function.declarations.add(f"declare {returns} @{symbol}({types})")
    text = f"call {returns} @{symbol}({', '.join(map(str, arguments))})"
    if returns != "void":
        return function.instruction(text)
    function.statement(text)
    return ""


def intrinsic(name: str, *numbers: Number) -> Value:
    """An LLVM intrinsic whose arguments and result have one type."""
    first, *_ = values = unify(*numbers)
    return Value(first.dtype, first.width, call(f"llvm.{name}.{first.suffix}", first.type, *values))


def fma(x: Number, y: Number, addend: Number) -> Value:
    """x * y + addend, in one rounding where the target can."""
    x, y, addend = unify(x, y, addend)
    return intrinsic("fmuladd", x, y, addend) if x.dtype.is_float else x * y + addend


def where(condition: Value, x: Number, y: Number) -> Value:
    x, y = unify(x, y)
    width = max(condition.width, x.width)
    return Value.emit(x.dtype, width, f"select {condition}, {x.spread(width)}, {y.spread(width)}")


def larger(x: Number, y: Number) -> Value:
    """The larger number, or `y` if either is NaN: one instruction."""
    x, y = unify(x, y)
    return where(x > y, x, y)


def smaller(x: Number, y: Number) -> Value:
    """The smaller number, or `y` if either is NaN."""
    x, y = unify(x, y)
    return where(x < y, x, y)
