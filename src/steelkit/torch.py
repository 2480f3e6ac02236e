"""Speed up a loaded PyTorch model in one reversible call, or quantize it in another.

Importing this also gives transformers, if it is installed, `attn_implementation="steelkit"` and a
loader of quantized checkpoints.
"""

import os
from collections.abc import Iterable
from typing import Any, Literal, TypeVar

from steelkit._extras import require

require("torch", "torch")

from torch import nn  # noqa: E402

from steelkit import _models  # noqa: E402
from steelkit._api.hints import Mode  # noqa: E402
from steelkit._models.quantized import api as _quantized  # noqa: E402

__all__ = ["accelerate", "from_pretrained", "quantize", "restore"]

_Model = TypeVar("_Model", bound=nn.Module)


def accelerate(model: _Model) -> _Model:
    """Have `model` run on steelkit's kernels wherever they are faster, and return it.

    This changes, in place, its `nn.Linear` layers, and transformers' attention, norms, MLPs,
    experts, recurrences and loss. No weight or config is altered, so the model trains, generates
    and is saved as before. Each call of a layer keeps the layer's own code if that is faster, or if
    a mode or transform is active.

    >>> import torch, steelkit.torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU()).bfloat16()
    >>> steelkit.torch.accelerate(model)
    Sequential(
      (0): AcceleratedLinear(in_features=512, out_features=512, bias=True)
      (1): ReLU()
    )
    >>> model(torch.ones(2, 512, dtype=torch.bfloat16)).shape
    torch.Size([2, 512])
    """
    _models.accelerate(_checked("accelerate", model))
    return model


def restore(model: _Model) -> _Model:
    """Undo `accelerate`, in place, and return `model`.

    >>> import torch, steelkit.torch
    >>> model = steelkit.torch.accelerate(torch.nn.Linear(512, 512))
    >>> steelkit.torch.restore(model)
    Linear(in_features=512, out_features=512, bias=True)
    """
    _models.restore(_checked("restore", model))
    return model


def quantize(
    model: _Model,
    bits: int = 4,
    group_size: int | None = None,
    mode: Mode = "affine",
    *,
    precision: Literal["full", "int8"] = "full",
    skip: str | Iterable[str] = (),
) -> _Model:
    """Quantize the linear layers, `Conv1D`, embeddings and experts of `model`, and return it.

    `bits`, `group_size` and `mode` are `sk.quantize`'s, and `precision` is `sk.quantized_matmul`'s.
    Embeddings and the output layer get affine 8 bits. A module stays as it is, with all inside it,
    if its name matches an `fnmatch` pattern in `skip`. So do adapters, which can still be trained.

    >>> import torch, steelkit.torch
    >>> steelkit.torch.quantize(torch.nn.Linear(512, 8))
    QuantizedLinear(in_features=512, out_features=8, bias=True, bits=4, group_size=64, mode=affine)
    """
    _quantized.quantize(_checked("quantize", model), bits, group_size, mode, precision, skip)
    return model


def from_pretrained(name_or_folder: str | os.PathLike[str], **options: Any) -> Any:
    """A causal language model of transformers, still quantized, as mlx-lm or steelkit saved it.

    The options are `precision`, as in `quantize`, and those of transformers' `from_pretrained`.

    >>> import tempfile, transformers, steelkit.torch
    >>> config = transformers.GPT2Config(n_embd=64, n_head=2, n_layer=1)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     steelkit.torch.quantize(transformers.GPT2LMHeadModel(config)).save_pretrained(folder)
    ...     steelkit.torch.from_pretrained(folder).transformer.wte
    QuantizedEmbedding(50257, 64, bits=8, group_size=64, mode=affine)
    """
    return _quantized.from_pretrained(name_or_folder, options)


def _checked(name: str, model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{name}: expected a torch.nn.Module, got {type(model).__name__}; "
            "for a pipeline or a trainer, pass its .model"
        )
    return model
