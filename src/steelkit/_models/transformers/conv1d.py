"""GPT-2's Conv1D, which is a linear layer with its weight stored as (in, out)."""

import inspect

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D as Conv1D

from steelkit._models import linear

_FORWARD = inspect.unwrap(Conv1D.forward)


class AcceleratedConv1D(Conv1D):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            # TorchScript compiles only this branch.
            return torch.nn.functional.linear(x, self.weight.t(), self.bias)
        else:  # noqa: RET505
            is_intact = type(self) is AcceleratedConv1D and Conv1D.forward is _FORWARD
            out = linear.apply(self, x, False) if is_intact else None
            return Conv1D.forward(self, x) if out is None else out

    def __repr__(self) -> str:
        return f"Accelerated{super().__repr__()}"
