"""The adapter for PyTorch. It is imported only once a tensor has been seen."""

import ctypes
import functools
import math
import mmap
import operator
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from steelkit import _threads
from steelkit._frameworks.arguments import register
from steelkit._frameworks.pytorch import indexing, sources
from steelkit._ir.dtypes import DType, parse_dtype
from steelkit._ir.library import (
    CPU,
    UNCACHED,
    Array,
    ArraySignature,
    Device,
    Exchange,
    Library,
    OpenMP,
)
from steelkit._ir.view import Shape, View
from steelkit._runtime import dlpack
from steelkit._sizes import at_least, deferred

# From this size a result asks for huge pages, as NumPy's arrays do. PyTorch's allocator does not,
# and faulting in small pages costs as much as a whole scan.
_HUGE_PAGE_BYTES = 4 << 20

NO_FORWARD_MODE = "forward-mode differentiation is not supported; use backward() or torch.func.grad"

_USUAL_TYPES = (torch.Tensor, torch.nn.Parameter)
_is_grad_enabled = torch.is_grad_enabled
_is_tracing = torch._C._is_tracing
_is_autocasting = torch._C._is_any_autocast_enabled
is_transforming = torch._C._are_functorch_transforms_active
_count_modes = torch._C._len_torch_dispatch_stack
_MODE = torch._C._TorchDispatchModeKey
_RECORDING_MODES = (_MODE.PROXY, _MODE.FAKE, _MODE.FUNCTIONAL)

_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in DType}
_KNOWN_DTYPES = frozenset(_DTYPES.values())
# As `torch.compile`'s code allocates, in a third of the time that `torch.empty` takes.
_EMPTY = {x: getattr(torch._C._dynamo.guards, f"_empty_strided_{x}") for x in ("cpu", "cuda")}
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def torch_dtype(dtype: DType) -> torch.dtype:
    return _DTYPES[dtype]


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor is strided memory: not sparse, nested, or a stand-in for other tensors."""
    return (
        tensor.layout is torch.strided
        and not tensor.is_nested
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and torch._C._has_storage(tensor)
    )


def _has_tangent(tensor: torch.Tensor) -> bool:
    in_forward_mode = forward_ad._current_level >= 0  # which is far quicker to ask
    return in_forward_mode and forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def _lacks_memory(tensor: torch.Tensor) -> bool:
    """Whether the storage is at address 0: freed by sharded training, or only simulated."""
    return tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0


def _is_odd(tensor: torch.Tensor) -> bool:
    """DLPack calls `torch.uint4` and its kin bytes."""
    return tensor.dtype not in _KNOWN_DTYPES or tensor.is_conj() or _lacks_memory(tensor)


# The answers are bits, and the first is the highest. So a tensor that needs no gradient has the
# same kind under both lists.
_WITHOUT_GRADIENTS = (torch.Tensor.is_neg,)
_WITH_GRADIENTS = operator.attrgetter("requires_grad"), *_WITHOUT_GRADIENTS


def _questions() -> tuple[Any, ...] | None:
    """For the usual tensors of a call. None if a framework may be watching them."""
    if _is_tracing() or _count_modes() or _is_autocasting() or forward_ad._current_level >= 0:
        return None
    if not _is_grad_enabled():
        return _WITHOUT_GRADIENTS
    return None if is_transforming() else _WITH_GRADIENTS


def overrides_functions(argument: object) -> bool:
    """Whether it is of a subclass that PyTorch's own functions would hand this call to."""
    return (
        type(argument) not in _USUAL_TYPES
        and isinstance(argument, torch.Tensor)
        and type(argument).__torch_function__ is not torch._C._disabled_torch_function_impl
        and type(argument).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and torch._C._is_torch_function_enabled()
    )


def is_recording() -> bool:
    """Whether PyTorch is making a graph, which would hold a result's allocation but no kernel."""
    return _is_tracing() or any(map(torch._C._get_dispatch_mode, _RECORDING_MODES))


def as_tensor(array: np.ndarray, dtype: DType, device: Device) -> torch.Tensor:
    """PyTorch does not know NumPy's bfloat16, so the bits are passed. torch.func is kept out."""
    with torch._C._DisableFuncTorch():
        bits = torch.from_numpy(array.view(dtype.storage.numpy))
        return bits.view(torch_dtype(dtype)).to(str(device))


def _row_major_strides(shape: Shape) -> Shape:
    strides = [1]
    for size in reversed(shape):
        strides.append(strides[-1] * at_least(size, 1))
    return tuple(reversed(strides[:-1]))


def _empty_on_huge_pages(*layout: Any) -> Array:
    tensor = _EMPTY["cpu"](*layout)
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    # It is only advice, which a kernel without huge pages refuses.
    _madvise(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor


def _empty_on_gpu(ordinal: int, *layout: Any) -> Array:
    if torch._C._cuda_getDevice() == ordinal:
        return _EMPTY["cuda"](*layout)
    with torch.cuda.device(ordinal):
        return _EMPTY["cuda"](*layout)


@functools.cache
def _find_openmp() -> OpenMP | None:
    """A lookup in PyTorch's module reaches the libraries it links. LLVM's has GNU's names too."""
    module, names = ctypes.CDLL(torch._C.__file__), ("GOMP_parallel", "omp_get_thread_num")
    if not all(hasattr(module, name) for name in names):
        return None
    parallel, thread_number = (ctypes.cast(module[name], ctypes.c_void_p).value for name in names)
    assert parallel and thread_number
    return OpenMP((parallel, thread_number), torch.get_num_threads)


class OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """With PyTorch's own message, which programs that search for a batch size read."""


class TorchLibrary(Library):
    name = "PyTorch"
    counts_strides_in_bytes, has_generator = False, True

    def raise_if_out_of_memory(self, error: RuntimeError) -> None:
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise OutOfMemoryError(*error.args) from None

    def openmp(self) -> OpenMP | None:
        # After a fork, GNU's runtime waits for ever on the threads that its parent had.
        return None if _threads.is_forked else _find_openmp()

    def stream(self, ordinal: int) -> int:
        return torch._C._cuda_getCurrentRawStream(ordinal)

    def signature(self, array: Array) -> ArraySignature:
        if overrides_functions(array) or is_recording():
            return UNCACHED
        if not _is_dense(array) or _has_tangent(array):
            return UNCACHED
        is_recorded = array.requires_grad and torch.is_grad_enabled()
        if _is_autocasting() or (is_recorded and is_transforming()):
            return UNCACHED
        try:
            address, shape = array.data_ptr(), array.shape
        except RuntimeError:  # sparse, nested or wrapped
            return UNCACHED
        if _lacks_memory(array):
            return UNCACHED
        is_lazy = array.is_neg() or array.is_conj()
        kind = array.dtype, array.device, address % 16, is_lazy, is_recorded
        return kind, shape, array.stride()

    def is_watched(self, *arrays: Array) -> bool:
        if is_transforming() or _is_autocasting():
            return True
        if _is_grad_enabled() and any(x.requires_grad for x in arrays):
            return True
        return any(self.signature(array) is UNCACHED for array in arrays)

    sources = staticmethod(sources.gathered)

    def mode(self) -> Hashable:
        return _is_grad_enabled(), is_transforming()

    def dtype(self, dtype: DType) -> Any:
        return _DTYPES[dtype]

    def exchange(self, kind: type) -> Exchange | None:
        if kind not in _USUAL_TYPES:
            return None
        return Exchange(self.signature, dlpack.export_function(kind), _questions, _is_odd)

    def check(self, array: Array) -> None:
        if is_recording():
            raise ValueError(
                "torch.jit.trace cannot record steelkit's kernels, nor can torch.export on "
                "DTensors; use torch.compile"
            )
        if not _is_dense(array):
            raise TypeError(
                f"expected a dense tensor with memory of its own, got a {type(array).__name__} "
                f"of layout {array.layout}; sparse, nested and wrapped tensors are not supported"
            )
        if _has_tangent(array):
            raise ValueError(NO_FORWARD_MODE)
        if array.device.type not in ("cpu", "cuda"):
            raise ValueError(f"a tensor is on {array.device}; move it to the CPU or a CUDA device")
        if array.is_cuda and torch.version.hip:  # ROCm calls its devices "cuda" too
            raise ValueError(
                f"the GPU is a {torch.cuda.get_device_name(array.device)}, but steelkit needs an "
                "NVIDIA GPU of compute capability 8.0 or more; move the arrays to the CPU"
            )
        if not array._is_zerotensor() and _lacks_memory(array):
            raise ValueError(
                f"a tensor of shape {tuple(array.shape)} has no memory; it was freed, or is "
                "inside torch.func.functionalize"
            )
        parse_dtype(array.dtype)

    def device(self, array: Array) -> Device:
        return Device("cuda", array.device.index) if array.is_cuda else CPU

    def is_plain(self, array: Array) -> bool:
        return not (array.is_neg() or array.is_conj() or array._is_zerotensor())

    def plain_copy(self, array: Array) -> Array:
        if array._is_zerotensor():  # autograd's zeros, which have no memory
            return array.clone()
        return array.resolve_conj().resolve_neg()

    def view(self, array: Array, slot: int) -> View:
        aligned = array.data_ptr() % 16 == 0
        return View(slot, parse_dtype(array.dtype), tuple(array.shape), array.stride(), aligned)

    def byte_strides(self, array: Array) -> Shape:
        return tuple(stride * array.itemsize for stride in array.stride())

    address = staticmethod(torch.Tensor.data_ptr)  # type: ignore[assignment]

    def from_numpy(self, array: np.ndarray, device: Device) -> Array:
        return as_tensor(array.copy(), parse_dtype(array.dtype), device)

    def allocator(self, shape: Shape, dtype: DType, device: Device) -> Callable[[], Array]:
        layout = shape, _row_major_strides(shape), _DTYPES[dtype]
        if device != CPU:
            return deferred(functools.partial, _empty_on_gpu, device.ordinal, *layout)
        is_large = sys.platform == "linux" and math.prod(shape) * dtype.itemsize >= _HUGE_PAGE_BYTES
        empty = _empty_on_huge_pages if is_large else _EMPTY["cpu"]
        return deferred(functools.partial, empty, *layout)

    def permute(self, array: Array, order: Shape) -> Array:
        return array.permute(order)

    def subscript(self, array: Array, key: tuple[Any, ...]) -> Array:
        return indexing.subscript(array, key)

    def can_view(self, array: Array, shape: Shape) -> bool:
        return indexing.can_view(array, shape)

    def put(self, target: Array, rows: Array, source: Array) -> None:
        indexing.put(target, rows, source)

    def begin_write(self, name: str, *arrays: Array) -> None:
        if not torch.is_inference_mode_enabled() and any(map(torch.Tensor.is_inference, arrays)):
            raise ValueError(
                f"{name} is an inference tensor, which cannot be written outside "
                "torch.inference_mode; make the call inside it, or pass a clone"
            )
        if any(map(torch.Tensor._is_zerotensor, arrays)):
            raise ValueError(f"{name} is a ZeroTensor, which is read-only; pass a clone")
        # So that autograd notices if it had saved the old values.
        torch.autograd.graph.increment_version(arrays)

    def assign(self, target: Array, source: Array) -> None:
        target.copy_(source)

    def promote(self, first: DType, second: DType) -> DType:
        return parse_dtype(torch.promote_types(torch_dtype(first), torch_dtype(second)))

    def sum_dtype(self, dtype: DType) -> DType:
        return dtype if dtype.is_inexact else DType.int64


TORCH = TorchLibrary()
register(TORCH)
