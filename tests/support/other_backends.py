"""The back ends for JAX, MLX, CuPy and a bare DLPack producer. Each imports its library on use."""

import functools
import importlib
import importlib.util

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

from support.backends import BACKENDS, NumPyBackend, flatten, has_gpu
from support.guards import poison_allocations
from support.numerics import FLOAT8

_MAX_COPIED_ELEMENTS = 1 << 28


class Producer:
    """An array of an unknown library: DLPack is the only way to its values."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __getitem__(self, index):
        return Producer(self.array[(*index, ...) if isinstance(index, tuple) else (index, ...)])

    shape = property(lambda self: self.array.shape)
    T = property(lambda self: Producer(self.array.T))


class _OtherBackend(NumPyBackend):
    left_out = ("gradients", "out")
    takes_out = False

    @functools.cached_property
    def module(self):
        return importlib.import_module(self.library)

    def total_dtype(self, name, dtype):
        return self.numpy(getattr(self.module, name)(self.array(np.ones(1, dtype)))).dtype


class DLPackBackend(_OtherBackend):
    library = "numpy"

    def view(self, buffer, offset, like):
        if like.dtype in (bfloat16, *FLOAT8):
            return Producer(BACKENDS["torch"].view(torch.from_numpy(buffer), offset, like))
        if not like.dtype.isnative or any(step % like.itemsize for step in like.strides):
            pytest.skip("DLPack cannot describe this layout")
        return Producer(like)

    promote = staticmethod(NumPyBackend("numpy").promote)
    total_dtype = staticmethod(NumPyBackend("numpy").total_dtype)


class _FunctionalBackend(_OtherBackend):
    """A library whose gradients come from transforming a function."""

    left_out = ("out", "tensors")

    def gradients(self, function, inputs, cotangents):
        given = flatten([cotangents])

        def used_results(*arrays):
            pairs = zip(flatten([function(*arrays)]), given, strict=True)
            return [result for result, cotangent in pairs if cotangent is not None]

        seeds = [self.array(cotangent) for cotangent in given if cotangent is not None]
        return tuple(map(self.numpy, self.vjp(used_results, [*map(self.array, inputs)], seeds)))

    def check_two_orders(self, function, inputs):
        rng = np.random.default_rng(0)
        results = flatten([function(*map(self.array, inputs))])
        seeds = [self.array(rng.standard_normal(result.shape)) for result in results]

        def first_order(*arrays):
            return tuple(self.vjp(lambda *xs: flatten([function(*xs)]), [*arrays], seeds))

        for each in (function, first_order):
            self._check_along_a_direction(each, inputs, rng)

    def _check_along_a_direction(self, function, inputs, rng, step=1e-6):
        """A central difference is off by step squared, and by float64's rounding over the step."""
        directions = [rng.standard_normal(x.shape) for x in inputs]

        def moved(distance):
            pairs = zip(inputs, directions, strict=True)
            return flatten([self.run(function, *(np.asarray(x + distance * d) for x, d in pairs))])

        slopes = [
            (up - down) / (2 * step) for up, down in zip(moved(step), moved(-step), strict=True)
        ]
        weights = tuple(rng.standard_normal(np.shape(slope)) for slope in slopes)
        got = sum(map(np.vdot, self.gradients(function, inputs, weights), directions))
        assert got == pytest.approx(sum(map(np.vdot, slopes, weights)), rel=1e-6, abs=1e-6)


class JaxBackend(_FunctionalBackend):
    """With 64-bit types. `test_jax.py` has the rules without them."""

    library = "jax.numpy"

    def __init__(self, name, platform):
        super().__init__(name)
        self.platform, self.uses_triton = platform, platform == "gpu"
        self.left_out += ("sweep",) if self.uses_triton else ()

    @functools.cached_property
    def jax(self):
        return importlib.import_module("jax")

    def prepare(self, monkeypatch):
        monkeypatch.setattr(self, "has_x64", True)

    @property
    def has_x64(self):
        return self.jax.enable_x64.value

    @has_x64.setter
    def has_x64(self, enabled):
        self.jax.config.update("jax_enable_x64", enabled)

    def numpy(self, array):
        assert isinstance(array, self.jax.Array)
        assert array.device.platform == self.platform
        return np.asarray(array)

    def read_buffer(self, buffer):
        return buffer

    def view(self, buffer, offset, like):
        if like.size > _MAX_COPIED_ELEMENTS or not like.dtype.isnative:
            pytest.skip("JAX's arrays are dense and native")
        return self.jax.device_put(np.array(like, order="C"), self.jax.devices(self.platform)[0])

    def vjp(self, function, arrays, seeds):
        return self.jax.vjp(function, *arrays)[1](seeds)


class MlxBackend(_FunctionalBackend):
    library = "mlx.core"

    def prepare(self, monkeypatch):
        from steelkit._frameworks.mlx.arrays import MlxLibrary

        poison_allocations(monkeypatch, MlxLibrary, lambda array: self._bits(array).reshape(-1))

    def _bits(self, array):
        return np.asarray(array.view(getattr(self.module, f"uint{8 * array.itemsize}")))

    def numpy(self, array):
        assert isinstance(array, self.module.array)
        return self._bits(array).view(str(array.dtype).removeprefix("mlx.core."))

    def upload(self, buffer):
        if buffer.size >= 1 << 31:
            pytest.skip("MLX's sizes are 32-bit")
        return self.module.array(buffer)

    def view(self, buffer, offset, like):
        mx, size = self.module, like.itemsize
        dtype = getattr(mx, "bool_" if like.dtype == bool else like.dtype.name)
        if like.size == 0:
            return mx.zeros(like.shape, dtype)
        if not like.dtype.isnative or any(step % size for step in (offset, *like.strides)):
            pytest.skip("only NumPy has this layout")
        start = offset + sum(
            min(step, 0) * (n - 1) for step, n in zip(like.strides, like.shape, strict=True)
        )
        elements = buffer[: buffer.size // size * size].view(dtype)
        forward = mx.as_strided(
            elements, like.shape, [abs(step) // size for step in like.strides], start // size
        )
        if min(like.strides, default=0) >= 0:
            return forward
        return forward[tuple(slice(None, None, -1 if step < 0 else 1) for step in like.strides)]

    def vjp(self, function, arrays, seeds):
        return self.module.vjp(function, arrays, seeds)[1]


class CuPyBackend(_OtherBackend):
    library = "cupy"
    left_out = ("gradients", "sweep")
    takes_out = uses_triton = True

    def prepare(self, monkeypatch):
        from steelkit._frameworks.cupy import CuPyLibrary

        poison_allocations(monkeypatch, CuPyLibrary, lambda array: array.reshape(-1))

    def numpy(self, array):
        assert isinstance(array, self.module.ndarray)
        return array.get()

    def total_dtype(self, name, dtype):
        """CuPy cannot compile its own scans of bfloat16."""
        return np.dtype(dtype) if dtype == bfloat16 else super().total_dtype(name, dtype)

    def upload(self, buffer):
        return self.module.array(buffer)

    def view(self, buffer, offset, like):
        if not like.dtype.isnative:
            pytest.skip("only NumPy has this layout")
        if like.size == 0:
            return self.module.empty(like.shape, like.dtype)
        return self.module.ndarray(like.shape, like.dtype, buffer.data + offset, like.strides)


OTHER_BACKENDS = {
    "dlpack": DLPackBackend("dlpack"),
    "jax": JaxBackend("jax", "cpu"),
    "jax-cuda": JaxBackend("jax-cuda", "gpu"),
    "mlx": MlxBackend("mlx"),
    "cupy": CuPyBackend("cupy"),
}


@functools.cache
def is_at_hand(name):
    """Found without importing anything."""
    backend = OTHER_BACKENDS[name]
    package = "jax_plugins" if name == "jax-cuda" else backend.library.partition(".")[0]
    return bool(importlib.util.find_spec(package)) and (has_gpu() or not backend.uses_triton)
