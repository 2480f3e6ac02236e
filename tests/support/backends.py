"""The back ends, behind one interface: a test states its inputs and reads its results in NumPy."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

from steelkit._backends.simd import target
from steelkit._runtime import program
from steelkit._runtime.cache import Cache

_MAX_WATCHED_BYTES = 32 << 20


@functools.cache
def has_gpu():
    return torch.cuda.is_available()


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


class NumPyBackend:
    library = "numpy"
    left_out = ("gradients",)  # the markers of tests that this back end does not run
    sampled = 1  # without --sweep, it runs one in so many tests
    sweep_sampled = 8  # and one in so many of the cases marked `sweep`
    uses_triton = False
    takes_out = True

    def __init__(self, name):
        self.name = name

    def __repr__(self):
        return self.name

    def prepare(self, monkeypatch):
        """Set the process up for one test."""

    def run(self, function, *arguments, **keywords):
        """Call `function` with this back end's arrays in place of NumPy's, and read the result.

        Layouts, the memory around each array, and overlaps are all carried over. The call must
        give arrays of this back end, and must write nothing but `out`: if it raises, not even that.
        """
        if keywords.get("out") is not None and not self.takes_out:
            pytest.skip("these arrays cannot be out")
        memory = _Memory(self)
        placed = {name: _map_arrays(memory.place, value) for name, value in keywords.items()}
        try:
            result = function(*_map_arrays(memory.place, arguments), **placed)
            values = tuple(map(self.numpy, flatten([result])))
            if keywords.get("out") is not None:
                assert result is placed["out"]
                memory.expect(keywords["out"], *values)
        finally:
            memory.assert_as_expected()
        return values if isinstance(result, tuple) else values[0]

    def array(self, values):
        """This back end's array with the same values and layout."""
        return _Memory(self).place(values)

    def numpy(self, array):
        assert isinstance(array, np.ndarray)
        return array

    def promote(self, first, second):
        """The dtype of a product: that of `first + second` in this library."""
        if {np.dtype(first), np.dtype(second)} == {np.dtype(np.float16), np.dtype(bfloat16)}:
            return np.dtype(np.float32)
        total = self.array(np.ones(1, first)) + self.array(np.ones(1, second))
        return self.numpy(total).dtype

    def total_dtype(self, name, dtype):
        """That of this library's own sum, prod, cumsum or cumprod."""
        return getattr(np, name)(np.ones(1, dtype)).dtype

    def upload(self, buffer):
        return buffer

    def read_buffer(self, buffer):
        return self.numpy(buffer)

    def view(self, buffer, offset, like):
        return like


class OlderX86Backend(NumPyBackend):
    """NumPy's arrays, with the kernels that an older processor would get."""

    def __init__(self, name, cpu, features):
        super().__init__(name)
        self._processor = {"cpu": cpu, "features": features}
        self._programs = Cache()

    def prepare(self, monkeypatch):
        here = target.host()
        older = dataclasses.replace(here, **self._processor)
        if not here.is_x86 or older.vector_bytes > here.vector_bytes:
            pytest.skip(f"this processor cannot run {self.name} code")
        monkeypatch.setattr(target, "host", lambda: older)
        monkeypatch.setattr(program, "_programs", self._programs)


class TorchBackend(NumPyBackend):
    library = "torch"
    left_out = ()
    device = "cpu"

    def numpy(self, array):
        assert isinstance(array, torch.Tensor)
        assert array.device.type == self.device
        array = array.detach().resolve_conj().resolve_neg()
        is_narrow = array.is_floating_point() and array.itemsize <= 2  # which NumPy may lack
        bits = array.view(getattr(torch, f"int{8 * array.itemsize}")) if is_narrow else array
        return bits.cpu().numpy().view(str(array.dtype).removeprefix("torch."))

    def gradients(self, function, inputs, cotangents):
        """Of each input, given that of each result, or None for one that is not used."""
        memory = _Memory(self)
        tensors = [memory.place(array).requires_grad_() for array in inputs]
        pairs = zip(flatten([function(*tensors)]), flatten([cotangents]), strict=True)
        used = [(result, memory.place(given)) for result, given in pairs if given is not None]
        results, seeds = zip(*used, strict=True)
        gradients = torch.autograd.grad(results, tensors, seeds)
        memory.assert_as_expected()
        return tuple(map(self.numpy, gradients))

    def check_two_orders(self, function, inputs):
        tensors = [self.array(x).requires_grad_() for x in inputs]
        assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)

    def total_dtype(self, name, dtype):
        return np.dtype(np.int64 if np.dtype(dtype).kind in "biu" else dtype)

    def upload(self, buffer):
        return torch.from_numpy(buffer).to(self.device)

    def view(self, buffer, offset, like):
        dtype, size = getattr(torch, like.dtype.name), like.itemsize
        if like.size == 0:
            return torch.empty(like.shape, dtype=dtype, device=self.device)
        in_bytes = (offset, *like.strides)
        if not like.dtype.isnative or any(step < 0 or step % size for step in in_bytes):
            pytest.skip("only NumPy has this layout")
        elements = buffer[: len(buffer) // size * size].view(dtype)
        strides = [step // size for step in like.strides]
        return elements.as_strided(like.shape, strides, offset // size)


class CudaBackend(TorchBackend):
    device = "cuda"
    left_out = ("sweep",)
    uses_triton = True


class InterpreterBackend(TorchBackend):
    """The GPU's kernels, on CPU tensors in Triton's interpreter."""

    left_out = ("large",)
    sampled, sweep_sampled = 2, 4
    uses_triton = True


BACKENDS = {
    "numpy": NumPyBackend("numpy"),
    "sse2": OlderX86Backend("sse2", "x86-64", ""),
    "avx2": OlderX86Backend("avx2", "haswell", "+avx2,+fma,+f16c"),
    "torch": TorchBackend("torch"),
    "cuda": CudaBackend("cuda"),
    "interpreter": InterpreterBackend("interpreter"),
}


class _Memory:
    """The buffers under one call's arrays, on a back end, and the bytes that each should hold."""

    def __init__(self, backend):
        self.backend = backend
        self.buffers = {}
        self.expected = {}

    def place(self, array):
        key, buffer, offset = _locate(array)
        if key not in self.buffers:
            self.buffers[key] = self.backend.upload(buffer)
            if 0 < buffer.size <= _MAX_WATCHED_BYTES:
                self.expected[key] = buffer.copy()
        return self.backend.view(self.buffers[key], offset, array)

    def expect(self, array, values):
        key, _, offset = _locate(array)
        if key in self.expected and array.size:
            bits = f"V{array.itemsize}"
            target = np.ndarray(array.shape, bits, self.expected[key], offset, array.strides)
            target[...] = values.view(bits)

    def assert_as_expected(self):
        for key, expected in self.expected.items():
            changed = np.flatnonzero(self.backend.read_buffer(self.buffers[key]) != expected)
            assert changed.size == 0, f"a stray write, at bytes {changed} of an argument's buffer"


def _locate(array):
    """The identity and the bytes of the allocation under `array`, and where in it that starts."""
    root = link = array
    while (link := getattr(link, "base", None)) is not None:
        if isinstance(link, np.ndarray):
            root = link
    buffer = np.asarray(root).ravel("K").view(np.uint8)
    return id(root), buffer, array.ctypes.data - buffer.ctypes.data


def _map_arrays(function, value):
    if isinstance(value, tuple):
        return tuple(_map_arrays(function, part) for part in value)
    return function(value) if isinstance(value, np.ndarray) else value


def flatten(values):
    return [part for value in values for part in (value if isinstance(value, tuple) else [value])]
