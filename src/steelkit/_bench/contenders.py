"""The libraries that steelkit races. Each makes a Contender of a Formula."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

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


# On a CPU both peers are much faster on halves if they convert them first.


def cpu_numpy(formula: Formula) -> Contender:
    def function(*arrays: Any) -> Any:
        return formula(np, *[x.astype(np.float32) if x.itemsize == 2 else x for x in arrays])

    return Contender(function)


def cpu_torch(formula: Formula) -> Contender:
    import torch

    def as_tensor(array: Any) -> Any:
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))

    return Contender(
        lambda *tensors: formula(torch, *[x.float() if x.itemsize == 2 else x for x in tensors]),
        lambda *arrays: [*map(as_tensor, arrays)],
    )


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
