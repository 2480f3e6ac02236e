"""Calls that autograd or torch.func records. A backward pass is a Call, and can be recorded too."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch

from steelkit._frameworks import plain
from steelkit._frameworks.pytorch.arrays import NO_FORWARD_MODE, TORCH, is_transforming
from steelkit._ir.library import Device, Library
from steelkit._ops.batching import batched
from steelkit._ops.checks import errors_of
from steelkit._ops.op import OMITTED, Call
from steelkit._ops.pullback import Pullback
from steelkit._runtime.program import Program
from steelkit._sizes import deferred


def run(call: Call) -> Any:
    """The lowest layer. Subclasses and autocast have been dealt with."""
    arguments = call.arguments
    if any(map(_is_wrapped, arguments)):
        return _record_transformed(call)
    wanted = tuple([at for at, x in enumerate(arguments) if needs_gradient(x)])
    if not wanted:
        return plain.run(call)
    if is_transforming():  # a tensor that a transformed function has captured is not wrapped
        return _record_transformed(call)
    with errors_of(call.op.name):
        check_out(call)
    inputs, recording = plain.kept_for(call, functools.partial(_Recording.make, wanted))
    return recording.run(inputs)


def run_internal(call: Call) -> Any:
    """For a Call of our own, such as a backward pass, to which the upper layers do not apply."""
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableAutocast():
        return run(call)


def needs_gradient(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.requires_grad and torch.is_grad_enabled()


def check_out(call: Call) -> None:
    if call.out is not None and any(map(needs_gradient, call.arguments)):
        raise ValueError(
            "out= cannot be used where a tensor needs a gradient; leave it out, or call "
            "steelkit under torch.no_grad()"
        )


class _Recording(NamedTuple):
    """Cached in place of a Program, for a signature that says which tensors need gradients."""

    pullback: Pullback
    forward: Program

    @classmethod
    def make(cls, wanted: tuple[int, ...], call: Call, library: Library, device: Device) -> Any:
        pullback, forward = Pullback.with_forward(call, library, wanted)
        return deferred(cls, pullback, plain.build(forward, library, device))

    def run(self, inputs: list[Any]) -> Any:
        return self.pullback.results(_apply(self, *inputs))


def _keep_for_backward(ctx: Any, pullback: Pullback, values: Sequence[Any]) -> None:
    saved = [*map(values.__getitem__, pullback.saved)]
    if pullback.saved_numbers:
        ctx.numbers = [saved.pop(place) for place in reversed(pullback.saved_numbers)]
    if saved:
        ctx.save_for_backward(*saved)
    ctx.pullback = pullback
    ctx.set_materialize_grads(False)


def _first_backward(pullback: Pullback, operands: list[Any]) -> Any:
    """A lookup with `sparse=True` passes back a sparse gradient, which is in no class."""

    def dense(x: Any) -> Any:
        return x.to_dense() if isinstance(x, Tensor) and x.layout is not torch.strided else x

    return run_internal(pullback.backward([*map(dense, operands)], ()))


class Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: _Recording, *inputs: Any) -> Any:
        outputs = recording.forward.run([*inputs])
        _keep_for_backward(ctx, recording.pullback, inputs + outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        pullback, operands = ctx.pullback, [*ctx.saved_tensors]
        if pullback.saved_numbers:
            for place, number in zip(pullback.saved_numbers, reversed(ctx.numbers), strict=True):
                operands.insert(place, number)
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        is_reached = False
        for gradient in gradients:
            is_reached |= gradient is not None
            operands.append(OMITTED if gradient is None else gradient)
        if is_reached:
            kept = plain.known_for(pullback.backward_op, operands)
            results = kept.run(operands) if kept else _first_backward(pullback, operands)
            for at, result in zip(pullback.wanted, results, strict=True):
                found[1 + at] = result
        return tuple(found)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ValueError(f"{ctx.pullback.name}: {NO_FORWARD_MODE}")


# All that `Function.apply` adds is for torch.func, and it takes as long as a small call.
_apply: Callable[..., Any] = super(torch.autograd.Function, Recorded).apply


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
    if call.out is not None:
        raise ValueError(f"{call.op.name}: out= cannot be used under torch.func; leave it out")
    # One forward pass serves every transform, so it prepares for the gradients that any may want.
    # If vmap comes first, the others meet only the batched call.
    wanted = tuple(at for at, each in enumerate(layers) if any(x.requires_grad for x in each))
    outermost = max((each[0] for each in layers if each), key=_functorch.maybe_get_level)
    job = _Job(call, () if _functorch.is_batchedtensor(outermost) else wanted)
    inputs = [TORCH.plain_copy(x) if isinstance(x, Tensor) else x for x in call.inputs]
    *outputs, passes = _Transformed.apply(job, *inputs)  # type: ignore[no-untyped-call]
    return passes.pullback.results(outputs)


@dataclass
class _Job:
    call: Call
    wanted: tuple[int, ...]

    def passes_for(self, inputs: Sequence[Any]) -> "_Passes":
        """The tensors have no wrappers."""
        with errors_of(self.call.op.name):
            bare = plain.made_plain(self.call.with_inputs(inputs))
        converted = {at: x for at, x in enumerate(bare.inputs) if x is not inputs[at]}
        return _Passes(plain.pullback_of(bare, self.wanted), converted)


@dataclass  # torch.func would take a tuple apart
class _Passes:
    pullback: Pullback
    converted: dict[int, Any]  # the inputs that were not tensors, such as lists

    def filled(self, inputs: Sequence[Any]) -> list[Any]:
        return [self.converted.get(at, x) for at, x in enumerate(inputs)]


def _like_a_member(x: Any, is_mapped: bool) -> Any:
    if not isinstance(x, Tensor):
        return x
    shape, strides = x.shape[is_mapped:], x.stride()[is_mapped:]
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


class _Transformed(Recorded):
    """torch.func needs a separate `setup_context`, which would slow down every other call."""

    @staticmethod
    def forward(job: _Job, *inputs: Any) -> Any:
        passes = job.passes_for(inputs)
        return *plain.run(passes.pullback.forward(passes.filled(inputs))), passes

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], job: _Job, *inputs: Any) -> Any:
        """A gradient inside vmap is one member's, so its passes are planned for a member."""
        mapped = [isinstance(dim, int) for dim in in_dims[1:]]
        moved = [
            x.movedim(dim, 0) if isinstance(dim, int) else x
            for x, dim in zip(inputs, in_dims[1:], strict=True)
        ]
        with torch._C._DisableFuncTorch():
            passes = job.passes_for([*map(_like_a_member, moved, mapped)])
        outputs = run_internal(batched(passes.pullback.forward(passes.filled(moved)), mapped))
        return (*outputs, passes), (*[0] * len(outputs), None)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *outputs, passes = output
        _keep_for_backward(ctx, passes.pullback, [*passes.filled(inputs[1:]), *outputs])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return Recorded.backward(ctx, *gradients[:-1])
