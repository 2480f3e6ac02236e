"""GPT-2's Conv1D, which is a linear layer with its weight stored as (in, out)."""

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D as Conv1D

from steelkit._models import linear


class AcceleratedConv1D(Conv1D):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            # TorchScript compiles only this branch.
            return torch.nn.functional.linear(x, self.weight.t(), self.bias)
        else:  # noqa: RET505
            out = linear.apply(self, x, False) if type(self) is AcceleratedConv1D else None
            return Conv1D.forward(self, x) if out is None else out

    def __repr__(self) -> str:
        return f"Accelerated{super().__repr__()}"
