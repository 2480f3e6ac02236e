"""GPT-2's Conv1D, which is a linear layer with its weight stored as (in, out)."""

from torch import Tensor
from transformers.pytorch_utils import Conv1D as Conv1D

from steelkit._models import linear


class AcceleratedConv1D(Conv1D):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        out = linear.apply(self, x, False) if type(self) is AcceleratedConv1D else None
        return super().forward(x) if out is None else out

    def __repr__(self) -> str:
        return f"Accelerated{super().__repr__()}"
