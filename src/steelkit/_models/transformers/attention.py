"""The function that a model's attention layers call under `attn_implementation="steelkit"`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steelkit._models.transformers import conventions, names, packing, stand_ins, variants
from steelkit._models.transformers.conventions import is_set
from steelkit._models.transformers.masks import LazyMask, Pattern
from steelkit._models.transformers.variants import Variant

NAME = "steelkit"
_HONOURED = ("dropout", "is_causal", "position_bias", "s_aux", "scaling", "softcap")
_KNOWN = frozenset(
    (*_HONOURED, *conventions.PACKING, *conventions.IN_THE_MASK, *conventions.FOR_OTHERS)
)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """From heads of (B, H, L, D) to a result of (B, L, H, D), and no weights."""
    layer = type(module).__name__
    if names.is_foreign_to(type(module)):
        raise ValueError(
            f'attn_implementation="steelkit" cannot serve {layer}, whose code takes any name but '
            '"sdpa" and "eager" for another kind of kernel. Load the model with one of those, and '
            "call steelkit.torch.accelerate(model)"
        )
    stock = getattr(module, STOCK, None)
    if stock is not None and stock.function is not None:
        return stock.run(module, query, key, value, attention_mask, options)  # type: ignore[no-any-return]
    for name, option in options.items():
        if name not in _KNOWN and is_set(option):
            raise ValueError(
                f"steelkit's attention cannot honour `{name}`, which {layer} passed to it. "
                'Leave that out of the call, or use attn_implementation="eager"'
            )

    if query.shape[0] == 1 and key.shape[0] != 1:  # learned queries, which the batch shares
        query = query.expand(key.shape[0], -1, -1, -1)
    pattern, added = _read_mask(module, query, key, attention_mask, options.get("is_causal"))
    bias = options.get("position_bias")
    if added is not None:
        # Only under -inf are tiles skipped.
        added = torch.threshold(added, torch.finfo(added.dtype).min, -math.inf)
        bias = added if bias is None else bias + added
    if options.get("cu_seq_lens_q") is not None:
        pattern, query = packing.separate(module, pattern, query, options)
    variant = Variant(
        pattern, bias, options.get("s_aux"), options.get("scaling"), options.get("softcap")
    )
    variant = variants.with_dropout(variant, options.get("dropout") or 0.0, query, key, value)
    return variants.attend(query, key, value, variant).transpose(1, 2).contiguous(), None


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
    if mask.dtype == torch.bool:
        return Pattern(queries, keys, keep=mask), None
    if not mask.is_floating_point():
        raise ValueError(
            f"steelkit's attention: a mask must have bools, or floats to add, got {mask.dtype}"
        )
    return Pattern(queries, keys), mask


STOCK = "_steelkit_stock"


class Stock(NamedTuple):
    """A stored format: steelkit 0.1.0 accelerated a model by renaming its implementation to ours.

    The modules of such a model's pickle have this under STOCK, so it must not move.
    """

    name: str  # "sdpa" or "eager"
    function: Any  # None in a module that does not itself attend

    def run(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Any:
        if isinstance(mask, LazyMask):
            if self.name == "sdpa" and mask.array is None:
                mask, options = mask.for_sdpa(), options | {"is_causal": mask.pattern.causal}
            else:
                mask = mask.made()
        if not torch.compiler.is_compiling():
            stand_ins.add(self.function, self.name == "sdpa")
        return stand_ins.of(self.function)(module, q, k, v, mask, **options)


def restore_names(model: nn.Module) -> None:
    """Undo the renaming in a model that has Stocks."""
    for module in model.modules():
        stock, config = vars(module).pop(STOCK, None), vars(module).get("config")
        if stock is not None and config is not None and config._attn_implementation == NAME:
            config._attn_implementation_internal = stock.name  # the property sets sub-configs too
