"""What steelkit needs to know about an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from steelkit._ir.dtypes import DType
from steelkit._ir.view import Shape, View

Array: TypeAlias = Any
ArraySignature: TypeAlias = tuple[Hashable, Shape, Shape]  # a kind, the shape and the strides

# The signature of an array that a framework is watching, or that will be refused. Nothing is cached
# under it, so a call with such an array always misses.
UNCACHED: ArraySignature = object(), (), ()

MAX_AXES = 64  # as in NumPy


class Device(NamedTuple):
    kind: str  # "cpu" or "cuda"
    ordinal: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.ordinal}"


CPU = Device("cpu")


class OpenMP(NamedTuple):
    """The runtime on whose threads a library computes."""

    functions: tuple[int, int]  # the addresses of GOMP_parallel and omp_get_thread_num
    count_threads: Callable[[], int]


class Exchange(NamedTuple):
    """How native code takes the signature of an array, through DLPack's C exchange API.

    `questions` is called once for a call, and gives those to ask of each array. It gives None to
    leave them to `fallback`, which also gets an array that cannot be exported, or `is_odd`. That is
    asked only of one that is complex, has 8-bit integers, or lies at a low address.
    """

    fallback: Callable[[Array], ArraySignature]
    export: int  # the address of the API's `dltensor_from_py_object_no_sync`
    questions: Callable[[], tuple[Callable[[Array], bool], ...] | None]  # one of a few constants
    is_odd: Callable[[Array], bool]  # whether DLPack and the questions would miss something


class Library(ABC):
    """The adapter for one library's arrays.

    An array is *plain* when a View describes it fully: memory read through the View gives its
    values. Byte-swapped arrays, lazily negated or conjugated tensors, and ZeroTensors are not.
    """

    name: str
    counts_strides_in_bytes = True  # in a signature

    # Describing arguments.

    @abstractmethod
    def signature(self, array: Array) -> ArraySignature:
        """Equal for two arrays only if `check`, `device`, `is_plain` and `view` treat them alike.

        It must be quick, and it must not raise. It may be UNCACHED.
        If all the library's arrays are row-major, it has no strides.
        """

    def exchange(self, kind: type) -> Exchange | None:
        """A quicker way to the signatures of this type's arrays."""
        return None

    @abstractmethod
    def check(self, array: Array) -> None:
        """Raise if steelkit cannot compute with this array."""

    @abstractmethod
    def device(self, array: Array) -> Device: ...

    def mention(self, device: Device) -> str:
        """One of its arrays, in a message."""
        return f"a {self.name} array on {device}"

    has_scalars = False  # whether an element, or an operator's result with no axes, is immutable

    def is_plain(self, array: Array) -> bool:
        return True

    def plain_copy(self, array: Array) -> Array:
        raise NotImplementedError

    @abstractmethod
    def view(self, array: Array, slot: int) -> View:
        """The layout of a plain array."""

    @abstractmethod
    def from_numpy(self, array: np.ndarray, device: Device) -> Array: ...

    # Telling when a compiled function must run call by call.

    hides_watching = False  # whether a signature may be the same while a framework is watching
    has_generator = False  # a global one, from which dropout draws its seeds

    def is_watched(self, *arrays: Array) -> bool:
        """Whether any of them is. With none, whether every array would be."""
        return False

    def sources(self) -> AbstractContextManager[Mapping[int, Array]]:
        """It gathers the arrays from which the library makes others, if they can change kind."""
        return nullcontext({})

    def mode(self) -> Hashable:
        """This thread's settings that decide whether an array is watched."""
        return None

    # The dtypes of results.

    def dtype(self, dtype: DType) -> Any:
        """As its arrays give it."""
        return dtype.numpy

    @abstractmethod
    def promote(self, first: DType, second: DType) -> DType:
        """The dtype of `first + second` in this library, where one is a float or complex."""

    @abstractmethod
    def sum_dtype(self, dtype: DType) -> DType:
        """The dtype of this library's `sum` and `prod`."""

    def cumsum_dtype(self, dtype: DType) -> DType:
        return self.sum_dtype(dtype)

    def cumprod_dtype(self, dtype: DType) -> DType:
        return self.cumsum_dtype(dtype)

    def mean_dtype(self, dtype: DType) -> DType:
        return dtype if dtype.is_inexact else DType.float32

    def index_dtype(self) -> DType:
        """The dtype of this library's `argmax`."""
        return self.storable(DType.int64)

    def storable(self, dtype: DType) -> DType:
        """The nearest dtype that this library's arrays can have."""
        return dtype

    # Running kernels. JAX does not lend its memory, and has them run on another library's arrays.

    has_numpy_abi = False  # native code can then read an array's address from its object

    def address(self, array: Array) -> int:
        raise NotImplementedError

    def allocator(self, shape: Shape, dtype: DType, device: Device) -> Callable[[], Array]:
        """A function that returns a new, uninitialised, row-major array each time.

        The shape may have Sizes, so the function is `deferred`.
        """
        raise NotImplementedError

    def raise_if_out_of_memory(self, error: RuntimeError) -> None:  # noqa: B027
        """Raise a MemoryError, if that is what this library means by `error`."""

    def permute(self, array: Array, order: Shape) -> Array:
        """The same memory, with the axes in another order."""
        return array.transpose(order)

    def subscript(self, array: Array, key: tuple[Any, ...]) -> Array:
        """NumPy's basic indexing. The key has one Ellipsis."""
        np.broadcast_to(False, array.shape)[key]  # it raises where JAX would clamp
        return array[key]

    def openmp(self) -> OpenMP | None:
        return None

    def stream(self, ordinal: int) -> int:
        """The CUDA stream that this thread's work on a GPU goes to, and its new arrays are for."""
        raise NotImplementedError

    # Writing in place.

    is_mutable = True

    def byte_strides(self, array: Array) -> Shape:
        return tuple(array.strides)

    def begin_write(self, name: str, *arrays: Array) -> None:  # noqa: B027
        """Raise if one is read-only, calling it `name`; else tell the library that they change."""

    def assign(self, target: Array, source: Array) -> None:
        target[...] = source

    def can_view(self, array: Array, shape: Shape) -> bool:
        """Whether `reshape` needs no copy. This and `put` are only for watched arrays."""
        raise NotImplementedError

    def put(self, target: Array, rows: Array, source: Array) -> None:
        """`target[rows] = source`, but for rows of -1. The others are distinct and in range."""
        raise NotImplementedError
