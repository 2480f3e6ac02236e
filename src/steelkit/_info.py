"""`steelkit info`: the devices, which kernels each gets, the versions, and the cache."""

import importlib.metadata
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from steelkit import __version__, _cache, _threads
from steelkit._backends.simd.target import Target, host
from steelkit._extras import require

_MODULES = ("numpy", "ml_dtypes", "llvmlite", "torch", "triton", "cuda", "jax", "cupy", "mlx")
_X86_VECTORS = {16: "SSE2", 32: "AVX2", 64: "AVX-512"}


class Gpu(NamedTuple):
    name: str
    kernels: str = ""
    obstacle: str | None = None  # why it has no kernels


def facts() -> Iterator[tuple[str, str]]:
    """Labels and values."""
    yield "steelkit", f"{__version__}, in {Path(__file__).parent}"
    yield "Python", f"{platform.python_version()}, on {platform.platform()}"
    yield "packages", ", ".join(_packages())
    yield "cpu", host().cpu
    yield "  kernels", _cpu_kernels(host())
    yield "  vector width", f"{8 * host().vector_bytes} bits, {host().vector_registers} registers"
    yield "  threads", f"{_threads.count()}; usable cores: {host().cores}"
    if reason := why_no_gpus():
        yield "cuda", f"unavailable: {reason}"
    else:
        for ordinal, gpu in enumerate(gpus()):
            yield f"cuda:{ordinal}", gpu.name
            yield "  kernels", gpu.kernels or f"none: {gpu.obstacle}"
    obstacle = _cache.obstacle()
    contents = f"not used: {obstacle}" if obstacle else amount(_cache.files())
    yield "cache", f"{_cache.directory()}: {contents}"


def why_no_gpus() -> str | None:
    try:
        require("cuda", "cuda.bindings", "triton")
        return None if gpus() else "the CUDA driver sees no GPU"
    except (ModuleNotFoundError, RuntimeError) as error:
        return str(error).partition("\n")[0]


def gpus() -> list[Gpu]:
    from steelkit._backends.cuda import driver

    return [_gpu(ordinal) for ordinal in range(driver.device_count())]


def amount(files: Mapping[Path, int]) -> str:
    kernels = "1 kernel" if len(files) == 1 else f"{len(files)} kernels"
    return f"{kernels}, {sum(files.values()) / 1e6:.2f} MB"


def _packages() -> Iterator[str]:
    """Those that are installed. Importing them all would take seconds."""
    providers = importlib.metadata.packages_distributions()  # `cupy` may be `cupy-cuda12x`
    for module in _MODULES:
        for name in sorted(set(providers.get(module, ()))):
            yield f"{name} {importlib.metadata.version(name)}"


def _cpu_kernels(target: Target) -> str:
    vectors = _X86_VECTORS[target.vector_bytes] if target.is_x86 else "NEON"
    version = ".".join(map(str, llvm.llvm_version_info))
    return f"{vectors} {'with' if target.has_fma else 'without'} FMA, compiled by LLVM {version}"


def _gpu(ordinal: int) -> Gpu:
    from steelkit._backends.cuda import driver
    from steelkit._backends.cuda.hardware import describe

    gpu = driver.properties(ordinal)
    name = (
        f"{gpu.name}, sm_{gpu.capability}, {gpu.sm_count} multiprocessors, "
        f"{gpu.memory_bytes / 2**30:.0f} GiB"
    )
    try:
        hardware = describe(ordinal)
    except ValueError as error:
        return Gpu(name, obstacle=str(error))
    kernels = "portable Triton kernels" + (", with TMA" if hardware.has_tma else "")
    if hardware.has_gluon:
        kernels = f"Hopper kernels (Gluon) for products and attention in halves, else {kernels}"
    return Gpu(name, kernels)
