"""The libraries that steelkit races. Each makes a Contender of a Formula."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from steelkit._ir.dtypes import parse_dtype
from steelkit._ir.library import CPU

# Called as formula(module, *arrays), where the module is `torch` or has NumPy's functions.
Formula: TypeAlias = Callable[..., Any]


class Contender(NamedTuple):
    function: Callable[..., Any]
    convert: Callable[..., Sequence[Any]] = lambda *arrays: arrays  # which is not timed
    wait: Callable[[Any], Any] | None = None  # for a result that PyTorch's stream knows nothing of


Library: TypeAlias = Callable[[Formula], Contender]


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def is_torch(module: Any) -> bool:
    return bool(module.__name__ == "torch")


def as_tensors(*arrays: Any) -> list[Any]:
    """PyTorch's views of NumPy's arrays, bfloat16 too."""
    from steelkit._frameworks.pytorch.arrays import as_tensor

    return [as_tensor(array, parse_dtype(array.dtype), CPU) for array in arrays]


def cpu_numpy(formula: Formula) -> Contender:
    return Contender(functools.partial(formula, np))


def cpu_torch(formula: Formula) -> Contender:
    return eager_torch(formula)._replace(convert=as_tensors)


def cpu_jax(formula: Formula) -> Contender:
    module = importlib.import_module("jax")
    function = module.jit(functools.partial(formula, module.numpy))
    cpu = module.devices("cpu")[0]
    return Contender(
        lambda *arrays: module.block_until_ready(function(*arrays)),
        lambda *arrays: module.device_put(arrays, cpu),
    )


def in_float32(formula: Formula) -> Formula:
    """With its arrays converted first, which on a CPU is mostly faster for halves."""

    def converting(module: Any, *arrays: Any) -> Any:
        return formula(module, *[x.float() if is_torch(module) else x.astype("f") for x in arrays])

    return converting


def eager_torch(formula: Formula) -> Contender:
    import torch

    return Contender(functools.partial(formula, torch))


def compiled_torch(formula: Formula) -> Contender:
    import torch

    torch.compiler.reset()  # or it stops compiling after a few shapes
    function = torch.compile(lambda *tensors: formula(torch, *tensors), dynamic=False)
    return Contender(function)


def cupy(formula: Formula) -> Contender:
    module = importlib.import_module("cupy")
    return Contender(
        functools.partial(formula, module),
        lambda *tensors: [*map(module.from_dlpack, tensors)],
        lambda result: result.device.synchronize(),
    )


def jax(formula: Formula) -> Contender:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # it would take most memory
    module = importlib.import_module("jax")
    module.config.update("jax_enable_x64", True)
    return Contender(
        module.jit(functools.partial(formula, module.numpy)),
        lambda *tensors: [*map(module.dlpack.from_dlpack, tensors)],
        module.block_until_ready,
    )
