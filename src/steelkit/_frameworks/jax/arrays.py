"""The adapter for JAX: for arrays, and for the tracers that stand for them under a transform.

It only describes them, as XLA will present them to a kernel: row-major and aligned.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from steelkit._frameworks.arguments import register
from steelkit._frameworks.numpy import NUMPY
from steelkit._ir.dtypes import DType, parse_dtype
from steelkit._ir.library import UNCACHED, Array, ArraySignature, Device, Library
from steelkit._ir.view import View

# JAX itself moves an array that is not committed to a device, and refuses those that it may not.
_WHERE_JAX_CHOOSES = Device("jax")


def _count_devices(array: Array) -> int:
    """Under `shard_map`, each device sees only its own part."""
    if not isinstance(array, Tracer):
        return array.sharding.num_devices  # type: ignore[no-any-return]
    mesh = jax.typeof(array).sharding.mesh
    return math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)


def _is_symbolic(array: Array) -> bool:
    return not all(isinstance(size, int) for size in array.shape)


class JaxLibrary(Library):
    name = "JAX"
    is_mutable = False

    def signature(self, array: Array) -> ArraySignature:
        if isinstance(array, Tracer) and _is_symbolic(array):
            return UNCACHED
        kind = self, array.dtype, array.weak_type, _count_devices(array), jax.enable_x64.value
        return kind, array.shape, ()

    def is_watched(self, *arrays: Array) -> bool:
        """Only XLA can run kernels on its arrays."""
        return True

    def check(self, array: Array) -> None:
        parse_dtype(array.dtype)
        if (count := _count_devices(array)) > 1:
            raise ValueError(
                f"a JAX array of shape {array.shape} is on {count} devices, but must be on one; "
                "move it with jax.device_put, or call steelkit on each part in jax.shard_map"
            )
        if _is_symbolic(array):
            raise ValueError(f"jax.export is not supported: the shape {array.shape} is symbolic")

    def device(self, array: Array) -> Device:
        return _WHERE_JAX_CHOOSES

    def mention(self, device: Device) -> str:
        return "a JAX array"

    def view(self, array: Array, slot: int) -> View:
        return View.contiguous(slot, parse_dtype(array.dtype), array.shape)

    def from_numpy(self, array: np.ndarray, device: Device) -> Array:
        dtype = self.storable(parse_dtype(array.dtype))
        with np.errstate(over="ignore"):
            stored = array.astype(dtype.numpy)
        if dtype.is_integer and (stored != array).any():
            raise ValueError(f"an integer does not fit {dtype}, and jax_enable_x64 is not set")
        if dtype.is_inexact and (np.isinf(stored) != np.isinf(array)).any():
            raise ValueError(f"a number does not fit {dtype}, and jax_enable_x64 is not set")
        return jnp.asarray(stored)

    def promote(self, first: DType, second: DType) -> DType:
        return parse_dtype(jnp.result_type(first.numpy, second.numpy))

    def sum_dtype(self, dtype: DType) -> DType:
        return self.storable(NUMPY.sum_dtype(dtype))

    def cumsum_dtype(self, dtype: DType) -> DType:
        return self.sum_dtype(dtype) if dtype is DType.bool else dtype

    def storable(self, dtype: DType) -> DType:
        return parse_dtype(jax.dtypes.canonicalize_dtype(dtype.numpy))


JAX = JaxLibrary()
register(JAX)
