"""Seeds for dropout, from PyTorch's generator."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from steelkit._frameworks.pytorch.autograd import needs_gradient

_INT64 = torch.iinfo(torch.int64)


def draw_seed(first: Tensor, *others: Any) -> Tensor:
    """For a call with these inputs. It is on their device, so a CUDA graph draws anew each time."""

    def draw() -> Tensor:
        blank = first.new_empty(1, dtype=torch.int64)
        return torch.ops.aten.random.to(blank, _INT64.max)  # type: ignore[no-any-return]

    # To save memory, the compiler may draw again in the backward pass. It restores the generator
    # first only for a draw in a checkpoint, and not for `randint`, which Inductor replaces.
    if torch.compiler.is_compiling() and any(needs_gradient(x) for x in (first, *others)):
        return checkpoint(draw, use_reentrant=False)  # type: ignore[no-any-return]
    return draw()
