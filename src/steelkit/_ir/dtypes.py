"""The element types, under names that belong to no array library."""

import importlib
from enum import Enum
from typing import Any

import numpy as np


class DType(Enum):
    """An element type. A member's name is the type's name in NumPy and in PyTorch."""

    bool = ("b", 8, "i1")
    int8 = ("i", 8, "i8")
    int16 = ("i", 16, "i16")
    int32 = ("i", 32, "i32")
    int64 = ("i", 64, "i64")
    uint8 = ("u", 8, "u8")
    uint16 = ("u", 16, "u16")
    uint32 = ("u", 32, "u32")
    uint64 = ("u", 64, "u64")
    float16 = ("f", 16, "f16")
    bfloat16 = ("f", 16, "bf16")
    float32 = ("f", 32, "f32")
    float64 = ("f", 64, "f64")
    complex64 = ("c", 64, "c64")

    def __init__(self, kind: str, bits: int, short_name: str) -> None:
        self.bits = bits
        self.itemsize = bits // 8
        self.short_name = short_name
        self.is_float = kind == "f"
        self.is_complex = kind == "c"
        self.is_integer = kind in "iu"
        self.is_signed = kind == "i"
        self.is_half = self.is_float and bits == 16

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__
    __hash__ = object.__hash__  # Enum's own is written in Python

    @property
    def widened(self) -> "DType":
        """The type that arithmetic on this one is done in: halves are for storage only."""
        return DType.float32 if self.is_half else self

    @property
    def parts(self) -> tuple["DType", ...]:
        """The real types that a value is made of. Graphs and Problems hold only those."""
        return (DType.float32, DType.float32) if self.is_complex else (self,)

    @property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.bfloat16:
            importlib.import_module("ml_dtypes")  # which teaches NumPy the name, but loads slowly
        return np.dtype(self.name)

    @property
    def limits(self) -> tuple[Any, Any]:
        """The least and the greatest value, infinities included."""
        if self.is_complex:
            return complex(-np.inf, -np.inf), complex(np.inf, np.inf)
        if self.is_float:
            return -np.inf, np.inf
        if self.is_signed:
            return -(1 << (self.bits - 1)), (1 << (self.bits - 1)) - 1
        return (0, (1 << self.bits) - 1) if self.is_integer else (False, True)


def parse_dtype(spelling: object) -> DType:
    """The DType for a dtype of PyTorch or MLX, or for anything else that `numpy.dtype` reads."""
    if isinstance(spelling, DType):
        return spelling
    if isinstance(spelling, np.dtype) and spelling.type.__name__ in DType.__members__:
        return DType[spelling.type.__name__]  # `dtype.name` would be a fifth of planning a call
    if isinstance(spelling, str) and spelling in DType.__members__:
        return DType[spelling]
    if type(spelling).__module__ in ("torch", "mlx.core"):
        name = str(spelling).rpartition(".")[2]
    else:
        try:
            name = "None" if spelling is None else np.dtype(spelling).name  # type: ignore[call-overload]
        except (SyntaxError, TypeError, ValueError):
            name = repr(spelling)
    if name not in DType.__members__:
        raise ValueError(
            f"dtype {name} is not supported; use one of {', '.join(DType.__members__)}"
        )
    return DType[name]
