"""`steelkit info`: the devices, which kernels each gets, the versions, and the cache."""

import importlib.metadata
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from steelkit import __version__, _cache, _threads
from steelkit._backends.cpu.simd.target import Target, host
from steelkit._extras import require

_MODULES = ("numpy", "ml_dtypes", "llvmlite", "torch", "triton", "jax", "cupy", "mlx")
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
        require("cuda", "torch")
    except ModuleNotFoundError as error:
        return str(error)
    import torch

    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call, unused-ignore]
        return f"PyTorch {torch.__version__} was built without CUDA"
    return None if torch.cuda.is_available() else "PyTorch sees no GPU"


def gpus() -> list[Gpu]:
    import torch

    return [_gpu(ordinal) for ordinal in range(torch.cuda.device_count())]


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
    import torch

    gpu = torch.cuda.get_device_properties(ordinal)
    name = (
        f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors, "
        f"{gpu.total_memory / 2**30:.0f} GiB"
    )
    try:
        require("cuda", "triton")
        from steelkit._backends.cuda.hardware import describe

        hardware = describe(ordinal)
    except (ModuleNotFoundError, ValueError) as error:
        return Gpu(name, obstacle=str(error))
    kernels = "portable Triton kernels" + (", with TMA" if hardware.has_tma else "")
    if hardware.has_gluon:
        kernels = f"Hopper kernels (Gluon) for products and attention in halves, else {kernels}"
    return Gpu(name, kernels)
