"""The element types, under names that belong to no array library."""

import functools
import importlib
from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np


class DType(Enum):
    """An element type. A member's name is the type's name in NumPy and in PyTorch.

    After its kind, width and short name, a row names three types:

    - `storage`: the type as which its bits pass between libraries, one that all of them know;
    - `widened`, the compute type: what arithmetic on it is done in;
    - `component`: the real type that it is made of. Graphs and Problems hold only real types.
    """

    bool = ("b", 8, "i1", "int8", "bool", "bool")
    int8 = ("i", 8, "i8", "int8", "int8", "int8")
    int16 = ("i", 16, "i16", "int16", "int16", "int16")
    int32 = ("i", 32, "i32", "int32", "int32", "int32")
    int64 = ("i", 64, "i64", "int64", "int64", "int64")
    uint8 = ("u", 8, "u8", "int8", "uint8", "uint8")
    uint16 = ("u", 16, "u16", "int16", "uint16", "uint16")
    uint32 = ("u", 32, "u32", "int32", "uint32", "uint32")
    uint64 = ("u", 64, "u64", "int64", "uint64", "uint64")
    float8_e4m3fn = ("f", 8, "e4m3", "int8", "float32", "float8_e4m3fn")
    float8_e5m2 = ("f", 8, "e5m2", "int8", "float32", "float8_e5m2")
    float16 = ("f", 16, "f16", "int16", "float32", "float16")
    bfloat16 = ("f", 16, "bf16", "int16", "float32", "bfloat16")
    float32 = ("f", 32, "f32", "int32", "float32", "float32")
    float64 = ("f", 64, "f64", "int64", "float64", "float64")
    complex64 = ("c", 64, "c64", "int64", "complex64", "float32")
    complex128 = ("c", 128, "c128", "complex128", "complex128", "float64")

    storage: "DType"
    widened: "DType"
    component: "DType"

    def __init__(self, kind: str, bits: int, short_name: str, *types: str) -> None:
        self.bits = bits
        self.itemsize = bits // 8
        self.short_name = short_name
        self.is_float = kind == "f"
        self.is_complex = kind == "c"
        self.is_inexact = kind in "fc"
        self.is_integer = kind in "iu"
        self.is_signed = kind == "i"
        self.is_storage_only = types[1] != self.name  # it is widened before any arithmetic
        self.is_half = self.is_float and bits == 16  # what a tensor core's 16-bit instructions take
        self.is_float8 = self.is_float and bits == 8

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__
    __hash__ = object.__hash__  # Enum's own is written in Python

    @property
    def parts(self) -> tuple["DType", ...]:
        """The type of each of a value's components."""
        return (self.component,) * (2 if self.is_complex else 1)

    @property
    def as_result(self) -> "DType":
        """What a result is if only this type decides. A float8 is stored only on request."""
        return DType.bfloat16 if self.is_float8 else self

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.bfloat16 or self.is_float8:
            importlib.import_module("ml_dtypes")  # which teaches NumPy the name, but loads slowly
        return np.dtype(self.name)

    @functools.cached_property
    def finfo(self) -> Any:
        return importlib.import_module("ml_dtypes").finfo(self.numpy)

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


for _dtype in DType:
    _dtype.storage, _dtype.widened, _dtype.component = (DType[name] for name in _dtype.value[3:])

_COMPLEX = {dtype.component: dtype for dtype in DType if dtype.is_complex}


def complex_of(dtype: DType) -> DType:
    """The complex type that is as precise as arithmetic on this one. Integers count as float32."""
    return _COMPLEX[dtype.component.widened if dtype.is_inexact else DType.float32]


def deciding(dtypes: Sequence[DType]) -> list[DType]:
    """Those that have a say in a result's type. A float8 gives way to any other float."""
    others = [dtype for dtype in dtypes if not dtype.is_float8]
    return others if any(x.is_inexact for x in others) else [x.as_result for x in dtypes]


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
