"""All that depends on Triton's version. Gluon is experimental, and changes between releases."""

import functools
import importlib
import warnings
from typing import Any

import triton
from triton.compiler import ASTSource

VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
NEWEST_KNOWN = (3, 9)


@functools.cache
def knows_gluon() -> bool:
    if VERSION > NEWEST_KNOWN:
        warnings.warn(
            f"steelkit's Hopper kernels are untested with Triton {triton.__version__}, so slower "
            "portable ones are used; upgrade steelkit, or install Triton 3.9 or older",
            stacklevel=2,
        )
    return VERSION <= NEWEST_KNOWN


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


def reinterpret() -> Any:
    """A method of shared memory, which gives the same bytes another dtype, shape and layout."""
    memory = gluon("language").shared_memory_descriptor
    return memory.reinterpret if hasattr(memory, "reinterpret") else memory._reinterpret


def warpgroup_barrier() -> Any:
    """At which all the warps that run one function meet."""
    language = gluon("language")
    return language.barrier if hasattr(language, "barrier") else language.thread_barrier


def gluon(module: str) -> Any:
    return importlib.import_module(f"triton.experimental.gluon.{module}")
