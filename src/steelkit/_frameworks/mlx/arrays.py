"""The adapter for MLX."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from steelkit._frameworks.arguments import register
from steelkit._frameworks.mlx import memory
from steelkit._frameworks.mlx.tracers import may_be_transforming
from steelkit._ir.dtypes import DType, parse_dtype
from steelkit._ir.library import CPU, UNCACHED, Array, ArraySignature, Device, Library
from steelkit._ir.view import Shape, View
from steelkit._sizes import deferred


def _mlx_dtype(dtype: DType) -> mx.Dtype:
    if dtype is DType.complex128:
        raise ValueError("an MLX array cannot have dtype complex128; use complex64")
    if dtype.is_float8:
        raise ValueError(f"an MLX array cannot have dtype {dtype}; use bfloat16")
    return getattr(mx, "bool_" if dtype is DType.bool else dtype.name)  # type: ignore[no-any-return]


class MlxLibrary(Library):
    name = "MLX"
    is_mutable, hides_watching = False, True

    def signature(self, array: Array) -> ArraySignature:
        try:
            mx.eval(array)
        except ValueError:
            return UNCACHED
        return array.dtype, array.shape, memoryview(array).strides or ()

    def is_watched(self, *arrays: Array) -> bool:
        return may_be_transforming()  # which may have put tracers in place of captured arrays

    def dtype(self, dtype: DType) -> Any:
        return _mlx_dtype(dtype)

    def check(self, array: Array) -> None:
        parse_dtype(array.dtype)
        try:
            mx.eval(array)
        except ValueError as error:
            raise ValueError(
                "mx.compile, mx.vmap and mx.export_function are not supported, as steelkit needs "
                f"each array's values; call it outside them. MLX says: {error}"
            ) from None

    def device(self, array: Array) -> Device:
        return CPU

    def mention(self, device: Device) -> str:
        return "an MLX array"

    def view(self, array: Array, slot: int) -> View:
        strides = tuple(step // array.itemsize for step in memoryview(array).strides or ())
        return View(slot, parse_dtype(array.dtype), array.shape, strides)

    def from_numpy(self, array: np.ndarray, device: Device) -> Array:
        dtype = self.storable(parse_dtype(array.dtype))
        return mx.array(array.astype(dtype.numpy, copy=False), _mlx_dtype(dtype))

    def promote(self, first: DType, second: DType) -> DType:
        return parse_dtype(mx.result_type(_mlx_dtype(first), _mlx_dtype(second)))

    def sum_dtype(self, dtype: DType) -> DType:
        if dtype.is_float or dtype.bits >= 32:
            return dtype
        return DType.uint32 if dtype.is_integer and not dtype.is_signed else DType.int32

    def cumsum_dtype(self, dtype: DType) -> DType:
        return DType.int32 if dtype is DType.bool else dtype

    def cumprod_dtype(self, dtype: DType) -> DType:
        return dtype

    def index_dtype(self) -> DType:
        return DType.uint32

    def storable(self, dtype: DType) -> DType:
        return DType.complex64 if dtype is DType.complex128 else dtype

    address = staticmethod(memory.address_of)

    def allocator(self, shape: Shape, dtype: DType, device: Device) -> Callable[[], Array]:
        return deferred(memory.allocator, shape, dtype, _mlx_dtype(dtype))


MLX = MlxLibrary()
register(MLX)
