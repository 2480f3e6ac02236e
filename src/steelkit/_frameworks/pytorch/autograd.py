"""Calls that autograd records. A backward pass is a Call too, so it is recorded when it must be."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steelkit._frameworks.pytorch.arrays import NO_FORWARD_MODE, TORCH
from steelkit._ops.pullback import Pullback, pullback_of
from steelkit._runtime.program import OMITTED, Call, errors_of, made_plain


def needs_gradient(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.requires_grad and torch.is_grad_enabled()


def check_out(call: Call) -> None:
    if call.out is not None and any(map(needs_gradient, [*call.inputs, call.out])):
        raise ValueError(
            "out= cannot be used where a tensor needs a gradient; leave it out, or call "
            "steelkit under torch.no_grad()"
        )


def _is_usual(argument: Any) -> bool:
    """Whether it needs no conversion. It is checked when its signature is first met."""
    if isinstance(argument, Tensor):
        return TORCH.is_plain(argument)
    return argument is OMITTED or type(argument) is float


def record(call: Call) -> Any:
    inputs = call.inputs
    if call.out is not None or not all(map(_is_usual, inputs)):
        with errors_of(call.name):
            check_out(call)
            inputs = made_plain(call.arrays, call.operands, None)
    pullback, *outputs = Recorded.apply(call, *inputs)  # type: ignore[no-untyped-call]
    return pullback.results(outputs)


def keep_for_backward(ctx: Any, pullback: Pullback, values: Sequence[Any]) -> None:
    saved = [values[at] for at in pullback.saved]
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in saved))
    ctx.pullback, ctx.numbers = pullback, [None if isinstance(x, Tensor) else x for x in saved]
    ctx.set_materialize_grads(False)


def _incoming(gradient: Tensor | None) -> Any:
    """A lookup with `sparse=True` passes back a sparse gradient."""
    if gradient is None:
        return OMITTED
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


class Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Any) -> Any:
        wanted = tuple(at for at, needs in enumerate(ctx.needs_input_grad[1:]) if needs)
        pullback = pullback_of(call.with_inputs(inputs), wanted)
        outputs = pullback.forward(inputs).run()
        keep_for_backward(ctx, pullback, (*inputs, *outputs))
        return pullback, *outputs

    @staticmethod
    def backward(ctx: Any, _: None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if any(gradient is not None for gradient in gradients):
            pairs = zip(ctx.saved_tensors, ctx.numbers, strict=True)
            saved = [number if tensor is None else tensor for tensor, number in pairs]
            with torch._C.DisableTorchFunctionSubclass():  # PyTorch's gradients are plain tensors
                results = ctx.pullback.backward(saved, [*map(_incoming, gradients)]).run()
            for at, gradient in zip(ctx.pullback.wanted, results, strict=True):
                found[1 + at] = gradient
        return tuple(found)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ValueError(f"{ctx.pullback.name}: {NO_FORWARD_MODE}")
