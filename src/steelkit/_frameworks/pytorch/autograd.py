"""Calls that autograd or torch.func records. A backward pass is a Call, and can be recorded too."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from steelkit._frameworks import plain
from steelkit._frameworks.pytorch.arrays import NO_FORWARD_MODE, TORCH
from steelkit._ops.checks import errors_of
from steelkit._ops.op import OMITTED, Call
from steelkit._ops.pullback import Pullback


def run(call: Call) -> Any:
    """The lowest layer. Subclasses and autocast have been dealt with."""
    arguments = call.arguments
    if any(map(_is_wrapped, arguments)):
        return _record_transformed(call)
    if not any(map(needs_gradient, arguments)):
        return plain.run(call)
    # A tensor that a transformed function has captured is not wrapped.
    return (
        _record_transformed(call) if torch._C._are_functorch_transforms_active() else _record(call)
    )


def run_internal(call: Call) -> Any:
    """For a Call of our own, such as a backward pass, to which the upper layers do not apply."""
    with torch._C.DisableTorchFunctionSubclass():
        if not torch._C._is_any_autocast_enabled():
            return run(call)
        with torch._C._DisableAutocast():
            return run(call)


def needs_gradient(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.requires_grad and torch.is_grad_enabled()


def check_out(call: Call) -> None:
    if call.out is not None and any(map(needs_gradient, call.arguments)):
        raise ValueError(
            "out= cannot be used where a tensor needs a gradient; leave it out, or call "
            "steelkit under torch.no_grad()"
        )


def _is_usual(argument: Any) -> bool:
    """Whether it needs no conversion. It is checked when its signature is first met."""
    if isinstance(argument, Tensor):
        return TORCH.is_plain(argument)
    return argument is OMITTED or type(argument) is float


def _record(call: Call) -> Any:
    inputs = call.inputs
    if call.out is not None or not all(map(_is_usual, inputs)):
        with errors_of(call.op.name):
            check_out(call)
            inputs = plain.made_plain(call).inputs
    pullback, *outputs = Recorded.apply(call, *inputs)  # type: ignore[no-untyped-call]
    return pullback.results(outputs)


def _keep_for_backward(ctx: Any, pullback: Pullback, values: Sequence[Any]) -> None:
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
        wanted = tuple([at for at, needs in enumerate(ctx.needs_input_grad[1:]) if needs])
        pullback = plain.pullback_of(call.with_inputs(inputs), wanted)
        outputs = plain.run(pullback.forward(inputs))
        _keep_for_backward(ctx, pullback, (*inputs, *outputs))
        return pullback, *outputs

    @staticmethod
    def backward(ctx: Any, _: None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if any(gradient is not None for gradient in gradients):
            pairs = zip(ctx.saved_tensors, ctx.numbers, strict=True)
            saved = [number if tensor is None else tensor for tensor, number in pairs]
            results = run_internal(ctx.pullback.backward(saved, [*map(_incoming, gradients)]))
            for at, gradient in zip(ctx.pullback.wanted, results, strict=True):
                found[1 + at] = gradient
        return tuple(found)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ValueError(f"{ctx.pullback.name}: {NO_FORWARD_MODE}")


# Under torch.func, a tensor is wrapped once for each transform around it.


def _is_wrapped(argument: Any) -> bool:
    return isinstance(argument, Tensor) and (
        _functorch.is_gradtrackingtensor(argument) or _functorch.is_batchedtensor(argument)
    )


def _layers(argument: Any) -> Iterator[Tensor]:
    """From the outermost wrapper to the tensor that has the memory."""
    if isinstance(argument, Tensor):
        yield argument
    while _is_wrapped(argument):
        yield (argument := _functorch.get_unwrapped(argument))


def _record_transformed(call: Call) -> Any:
    layers = [[*_layers(argument)] for argument in call.inputs]
    with errors_of(call.op.name):
        if any(_functorch.is_batchedtensor(x) for each in layers for x in each):
            raise ValueError("vmap is not supported; pass the batch as a leading axis")
        if call.out is not None:
            raise ValueError("out= cannot be used under torch.func; leave it out")
    # One forward pass serves every transform, so it prepares for the gradients that any may want.
    wanted = tuple(at for at, each in enumerate(layers) if any(x.requires_grad for x in each))
    inputs = [TORCH.plain_copy(x) if isinstance(x, Tensor) else x for x in call.inputs]

    def forward(*unwrapped: Any) -> tuple[Any, ...]:
        with errors_of(call.op.name):
            bare = plain.made_plain(call.with_inputs(unwrapped))
        pullback = plain.pullback_of(bare, wanted)
        converted = {at: x for at, x in enumerate(bare.inputs) if x is not unwrapped[at]}
        return _Passes(pullback, converted), *plain.run(pullback.forward(bare.inputs))

    passes, *outputs = _Transformed.apply(forward, *inputs)  # type: ignore[no-untyped-call]
    return passes.pullback.results(outputs)


@dataclass  # torch.func would take a tuple apart
class _Passes:
    pullback: Pullback
    converted: dict[int, Any]  # the inputs that were not tensors, such as lists


class _Transformed(Recorded):
    """torch.func needs a separate `setup_context`, which would slow down every other call."""

    @staticmethod
    def forward(function: Callable[..., Any], *inputs: Any) -> Any:
        return function(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        passes, *outputs = output
        values = [passes.converted.get(at, x) for at, x in enumerate(inputs[1:])]
        _keep_for_backward(ctx, passes.pullback, [*values, *outputs])
