"""Calls under torch.func, whose tensors are wrapped once for each transform around them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from steelkit._frameworks.pytorch.arrays import TORCH
from steelkit._frameworks.pytorch.autograd import Recorded, keep_for_backward, needs_gradient
from steelkit._ops.pullback import Pullback, pullback_of
from steelkit._runtime.program import Call, errors_of, made_plain


def is_watched(argument: Any) -> bool:
    """A tensor that a transformed function captured is not wrapped, but may need a gradient."""
    if needs_gradient(argument) and torch._C._are_functorch_transforms_active():
        return True
    return _is_wrapped(argument)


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


def record(call: Call) -> Any:
    layers = [[*_layers(argument)] for argument in call.inputs]
    with errors_of(call.name):
        if any(_functorch.is_batchedtensor(x) for each in layers for x in each):
            raise ValueError("vmap is not supported; pass the batch as a leading axis")
        if call.out is not None:
            raise ValueError("out= cannot be used under torch.func; leave it out")
    # One forward pass serves every transform, so it prepares for the gradients that any may want.
    wanted = tuple(at for at, each in enumerate(layers) if any(x.requires_grad for x in each))
    inputs = [TORCH.plain_copy(x) if isinstance(x, Tensor) else x for x in call.inputs]

    def forward(*unwrapped: Any) -> tuple[Any, ...]:
        bare = call.with_inputs(unwrapped)
        with errors_of(call.name):
            plain = made_plain(bare.arrays, bare.operands, None)
        pullback = pullback_of(call.with_inputs(plain), wanted)
        converted = {at: x for at, x in enumerate(plain) if x is not unwrapped[at]}
        return _Passes(pullback, converted), *pullback.forward(plain).run()

    passes, *outputs = _Transformed.apply(forward, *inputs)  # type: ignore[no-untyped-call]
    return passes.pullback.results(outputs)


@dataclass  # and no tuple, which torch.func would take apart
class _Passes:
    pullback: Pullback
    converted: dict[int, Any]  # the inputs that were no tensors, such as lists


class _Transformed(Recorded):
    """torch.func needs the context set up apart, which would slow every other call."""

    @staticmethod
    def forward(function: Callable[..., Any], *inputs: Any) -> Any:
        return function(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        passes, *outputs = output
        values = [passes.converted.get(at, x) for at, x in enumerate(inputs[1:])]
        keep_for_backward(ctx, passes.pullback, [*values, *outputs])
