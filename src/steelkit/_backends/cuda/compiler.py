"""From a Variant to a Binary, through the stages of Triton's compiler.

steelkit runs the stages itself, because `triton.compile` always uses Triton's own cache. That has
no checksums and no size limit, and can be turned off only for the whole process.
"""

import functools
import hashlib
import json
import os
import threading
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import triton
from triton import knobs
from triton._C import libtriton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from steelkit._backends.cuda import ptx, versions
from steelkit._backends.cuda.codegen import triton_dtype, triton_function
from steelkit._backends.cuda.hardware import MAX_THREADS, REGISTER_FILE, WARP_THREADS, Hardware
from steelkit._backends.cuda.plan import FoldFunctions, Function, RowFunctions, StepFunctions
from steelkit._backends.cuda.variants import Variant
from steelkit._ir.dtypes import DType

# libdevice must keep subnormals. Fusion is stated because Triton 3.9 warns about its default.
_OPTIONS: dict[str, Any] = {"enable_reflect_ftz": False, "enable_fp_fusion": True}

# The front end holds the GIL anyway, and `ast.parse` is not safe in threads before Python 3.11.8.
_front_end_lock = threading.Lock()
os.register_at_fork(after_in_child=lambda: globals().update(_front_end_lock=threading.Lock()))


class OutOfResources(ValueError):
    """A kernel needs more of something than the GPU gives to one program."""


class DescriptorLayout(NamedTuple):
    """How a kernel expects TMA to lay a Descriptor's blocks in shared memory."""

    box: tuple[int, ...]  # the sizes of one copy
    swizzle: int  # as `cuda.h` numbers them


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, with all that is needed to launch it."""

    name: str
    cubin: bytes
    shared_bytes: int
    warps: int  # those of its Launch, and any that warp specialisation adds
    descriptor_layouts: tuple[DescriptorLayout, ...]  # in the order of the parameters
    starts_early: bool  # it waits for the kernel before it, so may start while that still runs

    def to_bytes(self) -> bytes:
        """A line of JSON, and then the cubin. It is compressed, as most of it is for profilers."""
        heading = {name: value for name, value in vars(self).items() if name != "cubin"}
        return json.dumps(heading).encode() + b"\n" + zlib.compress(self.cubin)

    @classmethod
    def from_bytes(cls, entry: bytes) -> Self:
        line, _, compressed = entry.partition(b"\n")
        heading = json.loads(line)
        heading["descriptor_layouts"] = tuple(
            DescriptorLayout(tuple(box), swizzle) for box, swizzle in heading["descriptor_layouts"]
        )
        return cls(cubin=zlib.decompress(compressed), **heading)


class Compiled(NamedTuple):
    binary: Binary
    listings: dict[str, str]  # by stage, from Triton's first IR to "ptx"


def toolchain(capability: int) -> list[str]:
    """Everything outside steelkit that affects the generated code."""
    backend, build = _backend(capability), os.stat(libtriton.__file__)
    return [
        # Nightly builds share a version number, and hashing the library would take a second.
        f"Triton {triton.__version__}, {build.st_size} bytes of {int(build.st_mtime)}",
        backend.hash(),  # the version of ptxas
        backend.parse_options(dict(_OPTIONS)).hash(),  # with its flags, and libdevice
        repr(sorted(libtriton.get_cache_invalidating_env_vars().items())),
        repr((knobs.compilation.instrumentation_mode, knobs.runtime.add_stages_inspection_hook)),
    ]


def compile_variant(variant: Variant, hardware: Hardware) -> Compiled:
    backend, source = _backend(hardware.capability), source_of(variant)
    settings = _OPTIONS | {"num_warps": variant.warps, "maxnreg": variant.registers}
    settings["enable_fp_fusion"] = variant.contracts
    settings |= versions.options_for(variant.name)
    # A planner cannot know how much memory Triton will take, so drop stages until the kernel fits.
    for stages in range(variant.stages, 0, -1):
        options = backend.parse_options(settings | {"num_stages": stages})
        listings, metadata = _lower_to_ptx(source, backend, options)
        if not (shortage := _shortage(metadata, variant.registers, hardware)):
            break
    else:
        raise OutOfResources(
            f"the kernel {variant.name} {shortage}; use fewer arrays or results in one call"
        )

    text = listings["ptx"] = ptx.amend(listings["ptx"])
    text = ptx.with_early_trigger(text) if variant.triggers_at_start else text
    uses_scratch = metadata["global_scratch_size"] or metadata["profile_scratch_size"]
    # Triton does not promise how a binary takes its arguments, so a change must not go unseen.
    if ptx.count_parameters(text) != variant.parameter_count or uses_scratch:
        raise ptx.unknown_output(f"gave {variant.name} parameters")
    layouts = metadata["tensordesc_meta"] or ()
    binary = Binary(
        metadata["name"],
        bytes(backend.make_cubin(text, metadata, options, hardware.capability)),
        metadata["shared"],
        metadata["num_warps"],
        tuple(DescriptorLayout(tuple(each["block_size"]), each["swizzle"]) for each in layouts),
        ptx.waits_for_earlier_kernels(text),
    )
    return Compiled(binary, listings)


def source_of(variant: Variant) -> Any:
    """The kernel as Triton's front end takes it, with a function generated for each Graph."""
    digest = hashlib.sha256(repr((variant.signature, variant.constants, variant.factors)).encode())
    jit, make_source = versions.front_end(variant.is_gluon)
    kernel = jit(variant.kernel, repr=lambda _: f"{variant.name}_{digest.hexdigest()[:4]}")
    return make_source(
        kernel,
        dict(zip(kernel.arg_names, variant.signature, strict=True)),
        {path: constant_value(value, variant.is_gluon) for path, value in variant.constants},
        {path: [["tt.divisibility", factor]] for path, factor in variant.factors},
    )


def constant_value(value: Any, for_gluon: bool = False) -> Any:
    """What a kernel sees of a Constant's value."""
    if isinstance(value, Function):
        return triton_function(value, for_gluon)
    if isinstance(value, FoldFunctions | RowFunctions | StepFunctions):
        return type(value)(*(constant_value(x, for_gluon) for x in vars(value).values()))
    return triton_dtype(value) if isinstance(value, DType) else value


def _shortage(metadata: dict[str, Any], registers: int | None, hardware: Hardware) -> str | None:
    """The limits that Triton's launcher would check. A kernel that lacks tensor memory just traps.

    Unless it is given a number of registers, ptxas itself keeps them within the register file.
    """
    threads = metadata["num_warps"] * WARP_THREADS
    limits = {
        "bytes of shared memory": (metadata["shared"], hardware.shared_bytes),
        "columns of tensor memory": (metadata["tmem_size"] or 0, hardware.tensor_memory_columns),
        "threads": (threads, MAX_THREADS),
        "registers": (threads * (registers or 0), REGISTER_FILE),
    }
    for resource, (needed, available) in limits.items():
        if needed > available:
            return f"needs {needed} {resource}, but the GPU has {available}"
    return None


@functools.cache
def _backend(capability: int) -> Any:
    return make_backend(GPUTarget("cuda", capability, WARP_THREADS))


def _lower_to_ptx(source: Any, backend: Any, options: Any) -> tuple[dict[str, str], dict[str, Any]]:
    """The text that each stage gives, and what the stages have found out about the kernel."""
    context = libtriton.ir.context()
    libtriton.ir.load_dialects(context)
    backend.load_dialects(context)
    helpers, modules = backend.get_codegen_implementation(options), backend.get_module_map()
    with _front_end_lock:
        code = source.make_ir(backend.target, options, helpers, modules, context)

    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    del stages["cubin"]
    listings, metadata = {}, {"target": backend.target, **vars(options)}
    for name, stage in stages.items():
        code = stage(code, metadata)
        listings[name] = str(code)
    return listings, metadata
