"""Calls that autograd records. A backward pass is a Call too, so it is recorded when it must be."""

from typing import Any

import torch
from torch import Tensor

from steelkit._grad.pullback import pullback_of
from steelkit._ops.program import Call, errors_of, made_plain, optional


def needs_gradient(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.requires_grad and torch.is_grad_enabled()


def record(call: Call) -> Any:
    with errors_of(call.name):
        if call.out is not None:
            raise ValueError(
                "out= cannot be used where a tensor needs a gradient; leave it out, or call "
                "steelkit under torch.no_grad()"
            )
        inputs = made_plain(call.arrays, call.operands, None)
    pullback, *outputs = _Recorded.apply(call, *inputs)  # type: ignore[no-untyped-call]
    return pullback.results(outputs)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Any) -> Any:
        wanted = tuple(at for at, needs in enumerate(ctx.needs_input_grad[1:]) if needs)
        ctx.pullback = pullback = pullback_of(call.with_inputs(inputs), wanted)
        outputs = pullback.forward(inputs).run()
        values = (*inputs, *outputs)
        saved = [values[at] for at in pullback.saved]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in saved))
        ctx.numbers = [None if isinstance(x, Tensor) else x for x in saved]
        ctx.set_materialize_grads(False)
        return pullback, *outputs

    @staticmethod
    def backward(ctx: Any, _: None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(gradient is None for gradient in gradients):
            return (None,) * len(ctx.needs_input_grad)
        pairs = zip(ctx.saved_tensors, ctx.numbers, strict=True)
        saved = [number if tensor is None else tensor for tensor, number in pairs]
        found = iter(ctx.pullback.backward(saved, [*map(optional, gradients)]).run())
        return tuple(next(found) if needs else None for needs in ctx.needs_input_grad)
