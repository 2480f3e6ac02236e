"""What an accelerated layer calls in place of transformers' "sdpa" and "eager" functions.

A stand-in gets the arguments that the stock function would have got, and gives its results. It
calls that function for whatever it does not fully understand, or would be slower at.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import steelkit as sk
from steelkit._frameworks.signatures import signer
from steelkit._models import observers, speed
from steelkit._models.fallback import with_fallback
from steelkit._models.tape import Proxy, Untraceable
from steelkit._models.transformers import conventions, variants
from steelkit._models.transformers.conventions import Convention, is_set
from steelkit._models.transformers.lazy import LazyTensor
from steelkit._models.transformers.twins import is_stock
from steelkit._models.transformers.variants import Variant

RETURNS_WEIGHTS = "_steelkit_returns_weights"  # an attribute of an accelerated layer's class

_SDPA = torch._C._nn.scaled_dot_product_attention
_stand_ins: dict[Callable[..., Any], "StandIn"] = {}


def add(function: Any, is_sdpa: bool) -> None:
    if function in _stand_ins or not is_stock(function):
        return
    if convention := conventions.find(function, is_sdpa):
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
        if len(args) == 4 and type(args[0]) is Proxy:
            return self.record(layer, args, options)
        if len(args) != 4 or not self.takes(layer, *args, options):
            return self.run_stock(layer, args, options)

        q, k, v, mask = args
        if mask is not None and mask.is_floating_point():
            mask = _as_added(mask, self.convention.is_sdpa)
        variant = self.convention.read(layer, q, k, mask, options)
        variant = variants.with_dropout(variant, options.get("dropout") or 0.0, q, k, v)
        out = variants.attend(q, k, v, variant)
        if out.requires_grad and not torch.compiler.is_compiling():
            out = _with_fallback(out, variant, q, k, v)
            # Always a copy, which the model may write to without spoiling the backward pass.
            out = out.transpose(1, 2).clone(memory_format=torch.contiguous_format)
        else:
            out = out.transpose(1, 2).contiguous()
        return out, None if self.convention.is_sdpa else self.weights(layer, args, options)

    def record(self, layer: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """On a tape, after the cache's update."""
        q, tape = args[0], args[0]._tape
        if not isinstance(head_dim := tape.hint(args[2]), int):
            raise Untraceable("its values come from no cache")
        out = tape.read(q).new_zeros(q.shape[0], q.shape[2], q.shape[1], head_dim)
        return tape.keep(_Decoding(self), (layer, *args), options, (out, None))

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


class _Decoding:
    """A StandIn on a tape, where only the keys change. It judges a call with no mask just once."""

    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in = stand_in
        self._family: Any = None  # the kinds of the tensors of a call that was taken

    def __call__(self, layer: nn.Module, /, *args: Any, **options: Any) -> Any:
        (q, k, v, mask), convention = args, self._stand_in.convention
        if mask is not None or not convention.is_sdpa or _is_sdpa_patched():
            return self._stand_in(layer, *args, **options)
        if (family := signer()(None, None, None, (), [k, v])[0]) == self._family:
            out = sk.scaled_dot_product_attention(q, k, v, scale=options.get("scaling"))
            return out.transpose(1, 2), None
        if q.shape[2] == 1 and self._stand_in.takes(layer, q, k, v, mask, options):
            variant = convention.read(layer, q, k, None, options)
            extras = variant.bias, variant.sinks, variant.softcap, options.get("dropout") or None
            self._family = family if all(x is None for x in extras) else None
        return self._stand_in(layer, *args, **options)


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


def _with_fallback(out: Tensor, variant: Variant, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    bare = variant._replace(bias=None, sinks=None)

    def reference(q: Tensor, k: Tensor, v: Tensor, bias: Any, sinks: Any) -> list[Tensor]:
        with torch.autocast(q.device.type, enabled=False):
            return [variants.reference(q, k, v, bare._replace(bias=bias, sinks=sinks))]

    return with_fallback([out], reference, (q, k, v, variant.bias, variant.sinks))[0]
