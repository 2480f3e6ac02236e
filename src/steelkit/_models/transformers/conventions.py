"""What one of transformers' attention functions makes of its arguments.

There are dozens of "eager" functions, and "sdpa" changes between releases: one ignores the mask,
one the scale, and some a softcap. So each is tried on a small input, against our formula.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from steelkit._models import observers
from steelkit._models.transformers import variants
from steelkit._models.transformers.masks import Pattern
from steelkit._models.transformers.variants import Variant

# Models pass on every keyword that they were called with.
FOR_OTHERS = (
    *("deterministic", "labels", "logits_to_keep", "mm_token_type_ids", "num_items_in_batch"),
    *("output_hidden_states", "output_router_logits", "return_dict", "seq_idx", "shift_labels"),
    *("token_type_ids", "use_cache"),
)
IN_THE_MASK = ("cache_position", "indices", "position_ids", "sliding_window")
PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def is_set(option: Any) -> bool:
    return option is not None and option is not False


@dataclass(frozen=True)
class Convention:
    is_sdpa: bool  # or else "eager"
    reads_sinks: bool  # from the layer, whatever the keywords say
    keywords: frozenset[str] = frozenset()  # those that `read` treats as the function does
    drops_softcap: bool = False  # as "sdpa" does in some releases

    def read(
        self, layer: Any, q: Tensor, k: Tensor, mask: Tensor | None, options: dict[str, Any]
    ) -> Variant:
        pattern, bias = Pattern(q.shape[2], k.shape[2]), options.get("position_bias")
        if mask is None:
            if self.is_sdpa and pattern.queries > 1 and is_causal(layer, options):
                pattern = Pattern(pattern.queries, pattern.keys, causal=True)
        elif mask.is_floating_point():
            if pattern.queries > 1 or not _is_known_zero(mask):  # as eager's is in most decoding
                bias = _skippable(mask) if bias is None else bias + _skippable(mask)
        elif bias is None:
            pattern = Pattern(pattern.queries, pattern.keys, keep=mask)
        else:  # as `_skippable`: "sdpa" hides a bias with finfo.min
            lowest = bias.new_full((), torch.finfo(bias.dtype).min)
            bias = torch.where(mask, bias, torch.where(mask.any(-1, True), -math.inf, lowest))
        sinks = getattr(layer, "sinks", None) if self.reads_sinks else None
        softcap = None if self.drops_softcap else options.get("softcap")
        return Variant(pattern, bias, sinks, options.get("scaling"), softcap)


def is_causal(layer: Any, options: dict[str, Any]) -> bool:
    given = options.get("is_causal")
    return bool(getattr(layer, "is_causal", True) if given is None else given)


def _is_known_zero(mask: Tensor) -> bool:
    can_read = mask.is_cpu and not mask.requires_grad and not torch.compiler.is_compiling()
    return can_read and not mask.any()


def _skippable(mask: Tensor) -> Tensor:
    """Tiles are skipped only under -inf. A row with no key keeps finfo.min, and averages all."""
    lowest = torch.finfo(mask.dtype).min
    has_key = mask.amax(-1, keepdim=True) > lowest / 2
    return torch.where(has_key, torch.threshold(mask, lowest, -math.inf), mask)


def find(function: Callable[..., Any], is_sdpa: bool) -> Convention | None:
    """None if it computes something that we do not."""
    convention = Convention(is_sdpa, "sinks" in function.__code__.co_names)
    with observers.unobserved():
        trial = _Trial(function, convention)
        usual: dict[str, Any] = {"dropout": 0.0, "scaling": 0.3}
        if not trial.agrees(usual) or not trial.agrees(usual | {"is_causal": False}):
            return None
        if not trial.agrees(usual | {"softcap": 1.5}):
            trial.convention = replace(convention, drops_softcap=True)
        ignored = dict.fromkeys((*FOR_OTHERS, *IN_THE_MASK, *PACKING), _Unreadable())
        extras = {"softcap": 1.5, "position_bias": trial.draw(1, 4, 3, 5), "s_aux": trial.sinks}
        groups: list[dict[str, Any]] = [ignored, *({name: value} for name, value in extras.items())]
        known = [name for group in groups if trial.agrees(usual | group) for name in group]
    return replace(trial.convention, keywords=frozenset((*usual, "is_causal", *known)))


class _Unreadable:
    """It has no methods, so a function that used it would raise."""

    __bool__ = __eq__ = None  # type: ignore[assignment]


class _Layer(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise LookupError(f"the function depends on the layer's {name}")


class _Trial:
    """A batch of 2, with 4 heads of 8, 3 queries and 5 keys."""

    def __init__(self, function: Callable[..., Any], convention: Convention) -> None:
        self.function, self.convention = function, convention
        self.generator = torch.Generator("cpu").manual_seed(0)
        groups = 2 if "num_key_value_groups" in function.__code__.co_names else 1
        self.heads = self.draw(2, 4, 3, 8), *self.draw(2, 2, 4 // groups, 5, 8)
        self.sinks = self.draw(4)
        self.layer = _Layer(
            num_key_value_groups=groups,
            head_dim=8,
            sinks=self.sinks,
            is_causal=True,
            training=False,
        )
        keep = self.draw(2, 1, 3, 5) > 0
        keep[0, 0, 0] = False  # a query with no key
        added = torch.where(keep, self.draw(2, 1, 3, 5), torch.finfo(torch.float32).min)
        self.masks = [added, keep, None] if convention.is_sdpa else [added, None]

    def draw(self, *shape: int) -> Tensor:
        return 2 * torch.randn(shape, generator=self.generator, dtype=torch.float64, device="cpu")

    def agrees(self, options: dict[str, Any]) -> bool:
        q, k, v = self.heads
        for mask in self.masks:
            want = variants.reference(
                q, k, v, self.convention.read(self.layer, q, k, mask, options)
            )
            try:
                got, _ = self.function(self.layer, q, k, v, mask, **options)
                torch.testing.assert_close(got.transpose(1, 2), want, rtol=0, atol=1e-4)
            except Exception:  # whatever it refuses, it will also be the one to refuse later
                return False
        return True
