"""PyTorch's failed allocations, which are RuntimeErrors, as MemoryErrors too."""

import torch


class OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """With PyTorch's own message, which programs that search for a batch size read."""


def raise_if_out_of_memory(error: RuntimeError) -> None:
    if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
        raise OutOfMemoryError(*error.args) from None
