"""What an accelerated layer calls in place of transformers' "sdpa" and "eager" functions.

A stand-in gets the arguments that the stock function would have got, and gives its results. It
calls that function for whatever it does not fully understand, or would be slower at.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from steelkit._models import observers, speed
from steelkit._models.transformers import conventions, variants
from steelkit._models.transformers.conventions import Convention, is_set
from steelkit._models.transformers.lazy import LazyTensor
from steelkit._models.transformers.variants import Variant

RETURNS_WEIGHTS = "_steelkit_returns_weights"  # an attribute of an accelerated layer's class

_SDPA = torch._C._nn.scaled_dot_product_attention
_stand_ins: dict[Callable[..., Any], "StandIn"] = {}


def add(function: Any, is_sdpa: bool) -> None:
    """A user's own function gets none: it may record or count, which no trial would show."""
    code = getattr(function, "__code__", None)
    if function in _stand_ins or code is None:
        return
    is_stock = Path(code.co_filename).is_relative_to(Path(transformers.__file__).parent)
    if is_stock and (convention := conventions.find(function, is_sdpa)):
        _stand_ins[function] = StandIn(function, convention)


def of(function: Callable[..., Any]) -> Callable[..., Any]:
    return _stand_ins.get(function, function)


@dataclass(frozen=True)
class StandIn:
    stock: Callable[..., Any]
    convention: Convention

    def __call__(self, layer: nn.Module, /, *args: Any, **options: Any) -> Any:
        """From heads of (B, H, L, D) and a mask to a result of (B, L, H, D) and the weights."""
        if len(args) == 3 and "attention_mask" in options:
            args = *args, options.pop("attention_mask")
        if len(args) != 4 or not self.takes(layer, *args, options):
            return self.run_stock(layer, args, options)

        q, k, v, mask = args
        if mask is not None and mask.is_floating_point():
            mask = _as_added(mask, self.convention.is_sdpa)
        variant = self.convention.read(layer, q, k, mask, options)
        variant = variants.with_dropout(variant, options.get("dropout") or 0.0, q, k, v)
        out = variants.attend(q, k, v, variant)
        if out.requires_grad and not torch.compiler.is_compiling():
            out = _Backward.apply(out, variant, q, k, v, variant.bias, variant.sinks)  # type: ignore[no-untyped-call]
            # Always a copy, which the model may write to without spoiling the backward pass.
            out = out.transpose(1, 2).clone(memory_format=torch.contiguous_format)
        else:
            out = out.transpose(1, 2).contiguous()
        return out, None if self.convention.is_sdpa else self.weights(layer, args, options)

    def run_stock(self, layer: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return self.stock(layer, *args, **options)

    def takes(
        self, layer: nn.Module, q: Any, k: Any, v: Any, mask: Any, options: dict[str, Any]
    ) -> bool:
        is_sdpa = self.convention.is_sdpa
        if observers.is_observed(
            layer, _is_sdpa_patched() if is_sdpa else _are_weights_wanted(layer, options)
        ):
            return False
        if not all(observers.is_plain(x) and x.ndim == 4 for x in (q, k, v)):
            return False
        bias, has_dropout = options.get("position_bias"), bool(options.get("dropout"))
        stock, is_causal = "sdpa" if is_sdpa else "eager", conventions.is_causal(layer, options)
        if not speed.wins_attention(q, k, v, stock, is_causal, bias is not None, has_dropout):
            return False
        if any(is_set(x) and name not in self.convention.keywords for name, x in options.items()):
            return False
        if has_dropout and not (is_sdpa and 0 < options["dropout"] < 1):
            return False  # eager's weights show what it dropped
        scale, softcap = options.get("scaling"), options.get("softcap")
        if scale is None and not is_sdpa and getattr(layer, "head_dim", q.shape[3]) != q.shape[3]:
            return False  # eager's default scale is from either
        if not all(x is None or isinstance(x, (int, float)) for x in (scale, softcap)):
            return False
        sinks = getattr(layer, "sinks", None) if self.convention.reads_sinks else None
        if sinks is not None and not (observers.is_plain(sinks) and sinks.shape == q.shape[1:2]):
            return False
        return _are_heads(q, k, v) and _is_mask(mask, q, k, is_sdpa) and _is_mask(bias, q, k, False)

    def weights(self, layer: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
        """Eager returns its weights unasked. They are computed only if someone reads them."""
        if torch.compiler.is_compiling():  # which drops what is not read
            return self.stock(layer, *args, **options)[1]  # type: ignore[no-any-return]
        q, k = args[:2]
        device, has_grad = q.device.type, torch.is_grad_enabled()
        cast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        def make() -> Tensor:
            # A checkpoint counts what is saved in each of its runs, and only one may read these.
            unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
            with torch.set_grad_enabled(has_grad), torch.autocast(device, *cast), unhooked:
                return self.stock(layer, *args, **options)[1]  # type: ignore[no-any-return]

        weights = LazyTensor.blank((*q.shape[:3], k.shape[2]), q.dtype, q.device)
        weights.make = make
        return weights


def _as_added(mask: Tensor, is_sdpa: bool) -> Tensor:
    """A mask that gives a query with no key, in float32, what the stock function's gives it."""
    if is_sdpa:
        return mask.to(speed.working_dtype(mask))  # autocast makes float32's minimum -inf
    if mask.dtype == torch.float16:  # in which a score is lost beside the minimum
        lowest = torch.finfo(torch.float32).min
        return torch.threshold(mask.float(), torch.finfo(torch.float16).min, lowest)
    return mask


def _is_sdpa_patched() -> bool:
    """As PyTorch's context parallelism patches it, to attend across ranks."""
    return nn.functional.scaled_dot_product_attention is not _SDPA


def _are_weights_wanted(layer: nn.Module, options: dict[str, Any]) -> bool:
    """Whoever wants them may want their gradient too, so the result must be computed from them."""
    if options.get("output_attentions", getattr(layer, RETURNS_WEIGHTS, False)):
        return True
    if (
        layer._backward_hooks
        or layer._backward_pre_hooks
        or nn.modules.module._global_forward_hooks
    ):
        return True
    return not all(_is_idle_recorder(hook) for hook in layer._forward_hooks.values())


def _is_idle_recorder(hook: Callable[..., Any]) -> bool:
    """The hooks with which transformers collects `attentions` stay on after the call that asked."""
    if torch.compiler.is_compiling():
        return False
    collector = getattr(hook, "__globals__", {}).get("_active_collector")
    return collector is not None and not any("attentions" in key for key in collector.get() or ())


def _are_heads(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if not (q.device == k.device == v.device and k.shape[:3] == v.shape[:3]):
        return False
    if not speed.working_dtype(q) == speed.working_dtype(k) == speed.working_dtype(v):
        return False
    (batch, heads, _, head_dim), (key_batch, key_heads, _, key_head_dim) = q.shape, k.shape
    return (
        batch == key_batch and head_dim == key_head_dim and k.numel() > 0 and heads % key_heads == 0
    )


def _is_mask(mask: Any, q: Tensor, k: Tensor, may_be_bools: bool) -> bool:
    """Whether it is None, or broadcasts to the scores. Eager would add bools, as 0 and 1."""
    if mask is None:
        return True
    if not observers.is_plain(mask) or mask.ndim != 4 or mask.device != q.device:
        return False
    scores = (*q.shape[:3], k.shape[2])
    if not all(size == full or size == 1 for size, full in zip(mask.shape, scores, strict=True)):
        return False
    return may_be_bools if mask.dtype == torch.bool else mask.dtype in (q.dtype, torch.float32)


class _Backward(torch.autograd.Function):
    """Passes `out` through, and its gradient back to our kernels if they can take it.

    They have no derivative and no batching rule, and only the backward pass shows that it needs
    one. Then the gradients come from the same attention in PyTorch's operations.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, variant: Variant, *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.variant = variant._replace(bias=None, sinks=None)
        ctx.set_materialize_grads(False)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        if dout is None or observers.is_plain_backward(dout):
            return dout, None, *(None for _ in needs)
        with torch.enable_grad():
            # Views, so that inputs that are one tensor, or depend on each other, count once each.
            inputs: list[Any] = [x if x is None else x.view_as(x) for x in ctx.saved_tensors]
            q, k, v, bias, sinks = inputs
            out = variants.reference(q, k, v, ctx.variant._replace(bias=bias, sinks=sinks))
            out = out.to(dout.dtype)
        wanted = [x for x, is_needed in zip(inputs, needs, strict=True) if is_needed]
        found = iter(torch.autograd.grad(out, wanted, dout, create_graph=torch.is_grad_enabled()))
        return None, None, *(next(found) if is_needed else None for is_needed in needs)
