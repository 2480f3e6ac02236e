"""TMA descriptors, as the driver encodes them."""

import ctypes
import functools
from ctypes import c_uint, c_uint64, c_void_p
from typing import Any

from cuda.bindings import driver as cu

from steelkit._backends.cuda import driver
from steelkit._backends.cuda.compiler import DescriptorLayout
from steelkit._backends.cuda.plan import Descriptor
from steelkit._integers import round_up

_MAP_BYTES = 128

# Drivers up to 13.1 may set a bit in the map of a small array that is right only for a large one.
# CUTLASS and Triton clear it too.
_LAST_FAULTY_DRIVER = 13010
_SMALL_ARRAY_BYTES = 128 << 10
_LARGE_ARRAY_BIT = 1 << 21


class TensorMap:
    """It is encoded again only when its array has moved, or `encoded_base` has been cleared.

    Its numbers are among a Plan's words. From `axes_word` on, those are the sizes and then the
    strides in bytes, both from the innermost axis, which has no stride. Last come a copy's rows.
    """

    def __init__(
        self, descriptor: Descriptor, layout: DescriptorLayout, base_word: int, axes_word: int
    ) -> None:
        view = descriptor.view
        self.base_word, self._axes_word, self._rank = base_word, axes_word, view.rank
        self._buffer = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.address = round_up(ctypes.addressof(self._buffer), _MAP_BYTES)
        self._encoded = (c_uint64 * (_MAP_BYTES // 8)).from_address(self.address)
        self._base = c_void_p()
        self.encoded_base: int | None = None

        dtype = f"CU_TENSOR_MAP_DATA_TYPE_{view.dtype.name.upper()}"
        promotion = f"CU_TENSOR_MAP_L2_PROMOTION_L2_{descriptor.fetched_bytes}B"
        self._dtype = int(getattr(cu.CUtensorMapDataType, dtype))
        self._box = (c_uint * view.rank)(*reversed(layout.box))
        self._settings = (
            self._box,
            (c_uint * view.rank)(*[1] * view.rank),  # every element
            int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            layout.swizzle,
            int(getattr(cu.CUtensorMapL2promotion, promotion)),
            int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),  # which gives zeros
        )
        is_faulty = driver.call(cu.cuDriverGetVersion) <= _LAST_FAULTY_DRIVER
        self._needs_repair = is_faulty and view.span_bytes <= _SMALL_ARRAY_BYTES

    def bind(self, words: Any) -> None:
        rank, first = self._rank, 8 * self._axes_word
        sizes = (c_uint64 * rank).from_buffer(words, first)
        strides = (c_uint64 * (rank - 1)).from_buffer(words, first + 8 * rank)
        self._rows = c_uint.from_buffer(words, first + 8 * (2 * rank - 1))
        shape = rank, self._base, sizes, strides
        self._arguments = self._encoded, self._dtype, *shape, *self._settings

    def point_at(self, address: int) -> None:
        if address == self.encoded_base:
            return
        self.encoded_base = None  # until the end, which an error or Ctrl-C may prevent
        self._base.value, self._box[1] = address, self._rows.value
        driver.check(_encoder()(*self._arguments), "cuTensorMapEncodeTiled")
        if self._needs_repair:
            self._encoded[1] &= ~_LARGE_ARRAY_BIT
        self.encoded_base = address


@functools.cache
def _encoder() -> Any:
    """That of cuda-bindings takes 3 us longer, and does not align the map as the driver asks."""
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled
