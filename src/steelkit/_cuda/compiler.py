"""From a Launch to a binary, which serves every Launch of the same Variant.

Triton's dispatcher is not used. It would cost more than the launch itself, and it specialises on
values by rules of its own; here a binary assumes just what its Variant says.
"""

import hashlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from steelkit import _cache, _debug
from steelkit._arrays.view import Scalar, View
from steelkit._cuda import ptx, versions
from steelkit._cuda.codegen import triton_dtype, triton_function
from steelkit._cuda.driver import described_axes
from steelkit._cuda.hardware import VECTOR_BYTES, WARP_THREADS, Hardware
from steelkit._cuda.plan import Constant, Descriptor, FoldFunctions, Function, Launch, Multiple
from steelkit._dtypes import DType

Path: TypeAlias = tuple[int, ...]  # the number of a parameter, then positions in nested tuples

# Kernels add and round up their ints, so 32-bit ones need headroom.
_MAX_NARROW_INT = 1 << 30
_MAX_NARROW_OFFSET = (1 << 31) - 1

_UNUSED_SCRATCH_POINTERS = (0, 0)  # Triton adds these to every kernel


@dataclass(frozen=True)
class Variant:
    """All that a binary depends on. No size is part of it."""

    kernel: Callable[..., None]
    is_gluon: bool
    name: str
    signature: tuple[Any, ...]  # Triton's names for the types, nested as the arguments are
    constants: tuple[tuple[Path, Any], ...]
    factors: tuple[tuple[Path, int], ...]  # of ints, and of addresses
    warps: int
    stages: int
    registers: int | None


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    items = [map_leaves(function, item) for item in tree]
    return tree._make(items) if hasattr(tree, "_make") else tuple(items)


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, tuple):
        for position, item in enumerate(tree):
            yield from leaves(item, (*path, position))
    else:
        yield path, tree


def positional_arguments(launch: Launch) -> tuple[Any, ...]:
    """The arguments in the kernel's order, with all that is compiled in marked as a Constant."""
    assert launch.arguments.keys() == set(launch.kernel.arg_names)

    def argument(name: str) -> Any:
        value = launch.arguments[name]
        return map_leaves(lambda x: Constant(x) if name.isupper() or x is None else x, value)

    return tuple(map(argument, launch.kernel.arg_names))


def variant_of(launch: Launch) -> Variant:
    arguments = positional_arguments(launch)
    found = list(leaves(arguments))
    index_type = "i64" if any(_needs_wide_indices(leaf) for _, leaf in found) else "i32"
    is_gluon = launch.kernel.is_gluon()
    return Variant(
        launch.kernel.fn,
        is_gluon,
        launch.name,
        map_leaves(lambda leaf: _type_of(leaf, index_type, is_gluon), arguments),
        tuple((path, leaf.value) for path, leaf in found if isinstance(leaf, Constant)),
        tuple((path, _factor(leaf)) for path, leaf in found if _factor(leaf) > 1),
        launch.warps,
        launch.stages,
        launch.registers,
    )


def parameters_of(launch: Launch) -> list[View | Scalar | Descriptor | float]:
    """What the binary takes at run time, in order."""
    parameters: list[Any] = []
    for _, leaf in leaves(positional_arguments(launch)):
        if isinstance(leaf, Descriptor):
            parameters += itertools.chain([leaf], *described_axes(leaf.view))
        elif not isinstance(leaf, Constant):
            parameters.append(leaf.value if isinstance(leaf, Multiple) else leaf)
    return [*parameters, *_UNUSED_SCRATCH_POINTERS]


def constant_value(value: Any, for_gluon: bool = False) -> Any:
    """What a kernel sees of a Constant's value."""
    if isinstance(value, Function):
        return triton_function(value, for_gluon)
    if isinstance(value, FoldFunctions):
        return FoldFunctions(*map(triton_function, vars(value).values()))
    return triton_dtype(value) if isinstance(value, DType) else value


_binaries: dict[tuple[Variant, Hardware], Any] = {}
_compiling = threading.Lock()


def binary_for(launch: Launch, hardware: Hardware) -> Any:
    """Triton's CompiledKernel."""
    key = (variant_of(launch), hardware)
    with _compiling:
        if key not in _binaries:
            binary = _compile(*key)
            _check_parameters(binary, len(parameters_of(launch)))
            _binaries[key] = binary
        return _binaries[key]


def _check_parameters(binary: Any, count: int) -> None:
    """Triton does not promise how a binary takes its arguments, so a change must not go unseen."""
    heading = binary.asm["ptx"].partition(".entry")[2].partition(")")[0]
    uses_scratch = binary.metadata.global_scratch_size or binary.metadata.profile_scratch_size
    if heading.count(".param") != count or uses_scratch:
        raise RuntimeError(
            f"Triton {triton.__version__} gave {binary.name} parameters that steelkit does not "
            "know; turn off Triton's instrumentation, or install a version from 3.6 to 3.9"
        )


def _compile(variant: Variant, hardware: Hardware) -> Any:
    started = time.perf_counter()
    digest = hashlib.sha256(repr((variant.signature, variant.constants, variant.factors)).encode())
    name = f"{variant.name}_{digest.hexdigest()[:4]}"
    jit, make_source = versions.front_end(variant.is_gluon)
    kernel = jit(variant.kernel, repr=lambda _: name)
    source = make_source(
        kernel,
        dict(zip(kernel.arg_names, variant.signature, strict=True)),
        {path: constant_value(value, variant.is_gluon) for path, value in variant.constants},
        {path: [["tt.divisibility", factor]] for path, factor in variant.factors},
    )
    target = GPUTarget("cuda", hardware.capability, WARP_THREADS)
    options = {
        "num_warps": variant.warps,
        "maxnreg": variant.registers,
        "enable_fp_fusion": True,
        "enable_reflect_ftz": False,  # libdevice keeps subnormals
    }
    # A planner cannot foresee the shared memory that a user's function makes Triton take.
    for stages in range(variant.stages, 0, -1):
        binary = triton.compile(source, target, options | {"num_stages": stages})
        if binary.metadata.shared <= hardware.shared_bytes:
            break
    if (amended := ptx.amend(binary.asm["ptx"])) != binary.asm["ptx"]:
        binary.asm["ptx"], binary.kernel = amended, _assemble(amended, target, options)
    _debug.log(_debug.PLANS, f"compiled {name} in {time.perf_counter() - started:.2f} s")
    return binary


def _assemble(text: str, target: GPUTarget, options: dict[str, Any]) -> bytes:
    backend = make_backend(target)
    key = _cache.key_for("cubin", backend.hash(), text)
    if (cubin := _cache.read(key)) is None:
        cubin = bytes(backend.make_cubin(text, {}, backend.parse_options(options), target.arch))
        _cache.write(key, cubin)
    return cubin


def _needs_wide_indices(leaf: Any) -> bool:
    if isinstance(leaf, View):
        return len(leaf.span) // leaf.dtype.itemsize > _MAX_NARROW_OFFSET
    value = leaf.value if isinstance(leaf, Multiple) else leaf
    return isinstance(value, int) and abs(value) > _MAX_NARROW_INT


def _type_of(leaf: Any, index_type: str, is_gluon: bool) -> str:
    match leaf:
        case Constant():
            return "constexpr"
        case View():
            return f"*{_element_type(leaf.dtype)}"
        case Scalar():
            return _element_type(leaf.dtype)
        case Descriptor(view, block):
            shape = [1] * (view.rank - 2) + list(block)
            layout = f",{versions.shared_layout(shape, triton_dtype(view.dtype))}" * is_gluon
            return f"tensordesc<{_element_type(view.dtype)}{shape}{layout}>"
        case float():
            return "fp64"
        case _:
            return index_type


def _element_type(dtype: DType) -> str:
    name = dtype.short_name
    return f"fp{dtype.bits}" if name.startswith("f") else name


def _factor(leaf: Any) -> int:
    if isinstance(leaf, View) and leaf.aligned:
        return VECTOR_BYTES
    return leaf.factor if isinstance(leaf, Multiple) else 1
