"""Speed up a loaded PyTorch model in one reversible call.

Importing this also gives transformers, if it is installed, `attn_implementation="steelkit"`.
"""

from typing import TypeVar

from steelkit._extras import require

require("torch", "torch")

from torch import nn  # noqa: E402

from steelkit import _models  # noqa: E402

__all__ = ["accelerate", "restore"]

_Model = TypeVar("_Model", bound=nn.Module)


def accelerate(model: _Model) -> _Model:
    """Have `model` run on steelkit's kernels wherever they are faster, and return it.

    This changes, in place, its `nn.Linear` layers, and transformers' `Conv1D` and attention layers.
    No weight or config is altered, so the model trains, generates and is saved as before. Each call
    of a layer keeps the layer's own code if that is faster, or if a mode or transform is active.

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


def _checked(name: str, model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{name}: expected a torch.nn.Module, got {type(model).__name__}; "
            "for a pipeline or a trainer, pass its .model"
        )
    return model
