"""Gradients that our kernels cannot give: batched, observed, or to be differentiated again.

Only the backward pass shows that it is one of those. Then the result is computed anew in
PyTorch's own operations, and the gradients come from them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from steelkit._models import observers

Reference = Callable[..., Sequence[Tensor]]


def with_fallback(
    outputs: Sequence[Tensor], reference: Reference, inputs: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """`outputs`, which `reference(*inputs)` gives too."""
    return _Fallback.apply(reference, len(outputs), *outputs, *inputs)  # type: ignore[no-untyped-call, no-any-return]


class _Fallback(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reference: Reference, count: int, *tensors: Any) -> tuple[Tensor, ...]:
        device = tensors[0].device.type
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.reference = reference
        ctx.save_for_backward(*tensors[count:])
        ctx.set_materialize_grads(False)
        return tuple(out.detach() for out in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *douts: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2 + len(douts) :]
        if all(dout is None or observers.is_plain_backward(dout) for dout in douts):
            return None, None, *douts, *(None for _ in needs)
        with torch.enable_grad(), torch.autocast(*ctx.autocast):
            # Views, so that inputs that are one tensor, or depend on each other, count once each.
            inputs: list[Any] = [x if x is None else x.view_as(x) for x in ctx.saved_tensors]
            pairs = zip(ctx.reference(*inputs), douts, strict=True)
            used = [(y.to(dy.dtype), dy) for y, dy in pairs if dy is not None and y.requires_grad]
        wanted = [x for x, is_needed in zip(inputs, needs, strict=True) if is_needed]
        outs, given = zip(*used, strict=True) if used else ((), ())
        options = {"create_graph": torch.is_grad_enabled(), "allow_unused": True}
        found = iter(torch.autograd.grad(outs, wanted, given, **options) if used else ())
        return (
            None,
            None,
            *(None for _ in douts),
            *(next(found, None) if x else None for x in needs),
        )
