"""From whatever a user passed to plain arrays of one library on one device."""

import array
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from steelkit._frameworks.numpy import NUMPY, refuse_mask
from steelkit._ir.dtypes import DType
from steelkit._ir.library import CPU, MAX_AXES, Array, Device, Library
from steelkit._ir.view import Operand, Scalar
from steelkit._ops.op import OMITTED, Call
from steelkit._runtime import dlpack
from steelkit._sizes import INT64

_FLAT_SEQUENCES = (str, bytes, bytearray, memoryview, range, array.array)

# An array's library, by the package and name of its class or of a base class. An adapter imports
# its library, so this table tells arrays apart before any adapter is loaded.
_LIBRARY_NAMES = {
    ("numpy", "ndarray"): "NumPy",
    ("torch", "Tensor"): "PyTorch",
    ("cupy", "ndarray"): "CuPy",
    ("mlx", "array"): "MLX",
    ("jaxlib", "ArrayImpl"): "JAX",
    ("jax", "Tracer"): "JAX",
}
_adapters: dict[str | None, Library] = {NUMPY.name: NUMPY}


def register(adapter: Library) -> None:
    _adapters[adapter.name] = adapter


def modes() -> tuple[Hashable, ...]:
    """Of all the libraries that have been met."""
    return tuple([adapter.mode() for adapter in [*_adapters.values()]])


def _find_library_name(kind: type) -> str | None:
    keys = ((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)
    return next((_LIBRARY_NAMES[key] for key in keys if key in _LIBRARY_NAMES), None)


library_name: Callable[[type], str | None] = functools.cache(_find_library_name)


def library_of(kind: type) -> Library | None:
    """`dispatch` loads the adapters of a call's arrays before anything here is asked about them."""
    return _adapters.get(library_name(kind))


def without_arrays(call: Call) -> Call:
    """With None in their places, so that the Call can be kept."""
    return call.with_inputs([None if library_name(type(x)) else x for x in call.inputs])


def is_foreign_on_gpu(argument: Any) -> bool:
    """Whether it is an array on a GPU, of a library that has no adapter."""
    if not hasattr(argument, "__dlpack_device__") or library_name(type(argument)):
        return False
    return (device := dlpack.device_of(argument)) is not None and device.kind == "cuda"


def common_place(arguments: Sequence[Any]) -> tuple[Library, Device]:
    """The library and device that the arrays among `arguments` share."""
    places = {}
    for argument in arguments:
        if library := library_of(type(argument)):
            library.check(argument)
            places[library, library.device(argument)] = argument
    if len(places) > 1:
        found = " and ".join(library.mention(device) for library, device in places)
        raise ValueError(f"got {found}; all arrays must be of one library and on one device")
    return next(iter(places), (NUMPY, CPU))


def as_array(argument: Any, library: Library, device: Device) -> Array:
    """A plain array with the argument's values: the argument itself, where it is one."""
    if library_of(type(argument)) is None:
        return library.from_numpy(as_array(_read_with_numpy(argument), NUMPY, CPU), device)
    return argument if library.is_plain(argument) else library.plain_copy(argument)


def as_operand(argument: Any, library: Library, device: Device) -> Any:
    """Like `as_array`, but a Python number stays a number."""
    if isinstance(argument, float):
        return float(argument)
    if isinstance(argument, complex):
        return argument
    if type(argument) not in (bool, int):
        return as_array(argument, library, device)
    if argument not in INT64:
        raise ValueError(f"the scalar {argument} does not fit int64; pass a float or an array")
    return argument


def describe_all(arguments: Sequence[Any], library: Library) -> list[Any]:
    return [None if x is OMITTED else describe(x, at, library) for at, x in enumerate(arguments)]


def describe(argument: Any, slot: int, library: Library) -> Operand:
    """The View or Scalar for what `as_operand` returned."""
    scalar_dtypes = {bool: DType.bool, int: DType.int64, float: DType.float64}
    if type(argument) in scalar_dtypes:
        return Scalar(slot, scalar_dtypes[type(argument)])
    view = library.view(argument, slot)
    if view.rank > MAX_AXES:
        raise ValueError(f"got an array of {view.rank:,} axes, but at most {MAX_AXES} are allowed")
    return view


def _read_with_numpy(argument: Any) -> ndarray:
    if device := dlpack.device_of(argument):
        if device != CPU:
            raise ValueError(f"the {type(argument).__name__} is on {device}, not on the CPU")
        return dlpack.to_numpy(argument)
    if _may_hold_arrays(type(argument)):
        _check_members(argument, MAX_AXES)
    try:
        values = np.asanyarray(argument)  # which keeps a mask, to be refused
    except ValueError as error:
        raise TypeError(
            f"expected an array of numbers, but NumPy cannot read it: {error}"
        ) from None
    if values.dtype.kind in "OSU":
        raise TypeError(f"expected an array of numbers, got {type(argument).__name__}")
    NUMPY.check(values)
    return np.asarray(values)


def _may_hold_arrays(kind: type) -> bool:
    return issubclass(kind, Sequence) and not issubclass(kind, _FLAT_SEQUENCES)


def _check_members(sequence: Any, depth: int) -> None:
    """NumPy would copy arrays out of a list, and they would lose their gradients or their masks."""
    if depth == 0:
        raise TypeError(f"expected an array of numbers, got lists more than {MAX_AXES} deep")
    for kind in set(map(type, sequence)):
        if (name := library_name(kind)) and name != NUMPY.name:
            raise TypeError(
                f"got a {type(sequence).__name__} of {name} arrays; stack them into one"
            )
        members = (member for member in sequence if type(member) is kind)
        if _may_hold_arrays(kind):
            for member in members:
                _check_members(member, depth - 1)
        elif hasattr(kind, "__array__") and not issubclass(kind, np.generic):
            for member in members:
                refuse_mask(np.asanyarray(member))
