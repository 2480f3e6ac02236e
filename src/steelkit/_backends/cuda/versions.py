"""All that depends on Triton's version. Gluon is experimental, and changes between releases.

Some bugs of Triton 3.6 can be avoided only by how a kernel is written. Comments there name them:

- *Nesting*: two calls of a function share its code if their arguments have the same leaves, however
  those are nested. So a Strided carries the lengths of its tuples as constants.
- *Lost constants*: a nested tuple loses its constants when it is assigned to a name. So tuples that
  hold constants, such as loaders, are only ever passed as arguments, and whole. In a loop or a
  branch it also loses those after its last None, so a tuple with optional fields ends in one.
- *Nones*: `is None` fails on a tuple that holds a None. So an optional field of an optional tuple
  is a tuple itself, of one value or none.
- *Field names*: a tuple loses them on the way to a generated function, which must use positions.
- *Broadcasts*: `tl.fma` does not take all shapes that broadcast, so `fused_multiply_add` does it.
- *Loop bounds*: a consumer warpgroup drops a value whose only use is to bound an inner loop.
- *Shared blocks*: in a pipelined loop, a loaded block that both a wgmma and other arithmetic read
  gets one buffer too few, and is overwritten while the wgmma still runs.
- *Merged bytes*: ptxas may read a pair of float8s before the conversion that makes it, if integer
  arithmetic follows. So `to_float8` rounds with integers.
"""

import functools
import importlib
import warnings
from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource

VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
NEWEST_KNOWN = (3, 9)

FLOAT_NEGATIVE = "{0} * -1.0"  # for -x, Triton 3.6 subtracts from zero, which never gives -0.0

# The primitives that contraction spoils. In the float32 pow of Triton 3.9's libdevice, it fuses a
# product whose rounding the next step corrects, and the result is off by over 20 ulps.
NEEDS_UNFUSED = {"pow"} if VERSION > (3, 6) else set[str]()


@functools.cache
def knows_gluon() -> bool:
    if VERSION > NEWEST_KNOWN:
        warnings.warn(
            f"steelkit's Hopper kernels are untested with Triton {triton.__version__}, so slower "
            "portable ones are used; upgrade steelkit, or install Triton 3.9 or older",
            stacklevel=2,
        )
    return VERSION <= NEWEST_KNOWN


@triton.jit
def hide_origin(block):  # type: ignore[no-untyped-def]
    """Triton 3.6 fails on a float64 product whose operand it can trace to a narrower load."""
    if block.dtype == tl.float64:
        block = tl.inline_asm_elementwise("mov.f64 $0, $1;", "=d,d", [block], tl.float64, False, 1)
    return block


def options_for(kernel_name: str) -> dict[str, Any]:
    """Triton 3.9 computes wgmma descriptors long before their use, so that attention spills.

    Scheduling for few registers stops that, but slows other kernels. Triton 3.6 ignores the option.
    """
    return {"sched4reg": kernel_name.startswith("sm90_attention")}


def front_end(is_gluon: bool) -> tuple[Any, Any]:
    """The decorator of a kernel, and the class of its source."""
    if not is_gluon:
        return triton.jit, ASTSource
    runtime = gluon("_runtime")
    return runtime.jit, runtime.GluonASTSource


def shared_layout(block_shape: list[int], dtype: Any) -> Any:
    """The widest swizzle for a block. Gluon wants it in a descriptor's type."""
    return gluon("language").NVMMASharedLayout.get_default_for(block_shape, dtype)


def tma_copies() -> tuple[Any, Any]:
    """Gluon's asynchronous load and store."""
    tma = gluon("language.nvidia.hopper.tma")
    if hasattr(tma, "async_load"):
        return tma.async_load, tma.async_store
    return tma.async_copy_global_to_shared, tma.async_copy_shared_to_global


def async_copy() -> Any:
    """Gluon's `cp.async`, from pointers to shared memory."""
    copies = gluon("language.nvidia.ampere.async_copy")
    return getattr(copies, "async_load", copies.async_copy_global_to_shared)


def reinterpret() -> Any:
    """The method that gives a block of shared memory another dtype, shape and layout."""
    memory = gluon("language").shared_memory_descriptor
    return memory.reinterpret if hasattr(memory, "reinterpret") else memory._reinterpret


def warpgroup_barrier() -> Any:
    """A barrier for all the warps that run one partition of a warp-specialised kernel."""
    language = gluon("language")
    return language.barrier if hasattr(language, "barrier") else language.thread_barrier


def gluon(module: str) -> Any:
    return importlib.import_module(f"triton.experimental.gluon.{module}")
