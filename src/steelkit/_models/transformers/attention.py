"""The function that a model's attention layers call, with transformers' conventions."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steelkit._models import speed
from steelkit._models.transformers import variants
from steelkit._models.transformers.masks import LazyMask, Pattern

NAME = "steelkit"
STOCK = "_steelkit_stock"  # the attribute in which `accelerate` leaves a module's Stock

_HONOURED = ("dropout", "is_causal", "position_bias", "s_aux", "scaling", "softcap")
_IN_THE_MASK = ("cache_position", "indices", "position_ids", "sliding_window")
# Models pass on every keyword that they were called with.
_FOR_OTHERS = (
    *("deterministic", "labels", "logits_to_keep", "mm_token_type_ids", "num_items_in_batch"),
    *("output_hidden_states", "output_router_logits", "return_dict", "seq_idx", "shift_labels"),
    *("token_type_ids", "use_cache"),
)
_KNOWN = frozenset((*_HONOURED, *_IN_THE_MASK, *_FOR_OTHERS))


class Stock(NamedTuple):
    """The attention that `accelerate` replaced, for the calls that are not ours."""

    name: str  # "sdpa" or "eager"
    function: Any  # None in a module that does not itself attend

    def is_better(
        self, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, options: dict[str, Any]
    ) -> bool:
        if not speed.can_attend(q, v):
            return True
        if self.name == "sdpa" and options.get("softcap") is not None:
            return False  # it drops the cap in some releases, and so would with the call's size
        has_extras = bool(options.get("dropout")) or options.get("position_bias") is not None
        return not speed.wins_attention(q, k, v, self.name, pattern.causal, has_extras)

    def run(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        if isinstance(mask, LazyMask):
            if self.name == "sdpa" and mask.array is None:
                mask, options = mask.for_sdpa(), options | {"is_causal": mask.pattern.causal}
            else:
                mask = mask.made()
        return self.function(module, q, k, v, mask, **options)  # type: ignore[no-any-return]


_NO_STOCK = Stock(NAME, None)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """From heads of (B, H, L, D) to a result of (B, L, H, D), and no weights."""
    pattern, added = _read_mask(module, query, key, attention_mask, options.get("is_causal"))
    unknown = [name for name, value in options.items() if name not in _KNOWN and _is_set(value)]
    stock: Stock = getattr(module, STOCK, _NO_STOCK)
    if stock.function and (unknown or stock.is_better(query, key, value, pattern, options)):
        return stock.run(module, query, key, value, attention_mask, options)
    if unknown:
        raise ValueError(
            f"steelkit's attention cannot honour `{unknown[0]}`, which {type(module).__name__} "
            'passed to it. Leave that out of the call, or use attn_implementation="eager"'
        )

    dropout, bias = options.get("dropout") or 0.0, options.get("position_bias")
    if added is not None:
        # Only under -inf are tiles skipped, and the gradients of a row with no key right.
        added = torch.threshold(added, torch.finfo(added.dtype).min, -math.inf)
        bias = added if bias is None else bias + added
    if query.shape[0] == 1 and key.shape[0] != 1:  # learned queries, which the batch shares
        query = query.expand(key.shape[0], -1, -1, -1)
    scale, softcap, sinks = options.get("scaling"), options.get("softcap"), options.get("s_aux")
    out = variants.attend(query, key, value, pattern, bias, scale, softcap, sinks, dropout)
    return out.transpose(1, 2).contiguous(), None


def _read_mask(
    module: nn.Module, query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool | None
) -> tuple[Pattern, Tensor | None]:
    """Any kind of mask, as a Pattern and floats to add."""
    queries, keys = query.shape[2], key.shape[2]
    if mask is None:
        # As in "sdpa": aligned to the upper left, for a prompt in a longer static cache.
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        return Pattern(queries, keys, causal=bool(causal and queries > 1)), None
    if isinstance(mask, LazyMask):
        if mask.array is None and mask.pattern[:2] == (queries, keys):
            return mask.pattern, None
        mask = mask.made()
    if mask.is_floating_point():
        return Pattern(queries, keys), mask
    return Pattern(queries, keys, keep=mask), None


def _is_set(value: Any) -> bool:
    return value is not None and value is not False
