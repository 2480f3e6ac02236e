"""Documents that a collator has packed into one row, with FlashAttention's `cu_seq_lens`."""

from typing import Any

import torch
from torch import Tensor, nn

from steelkit._models.transformers.conventions import is_causal
from steelkit._models.transformers.masks import Pattern


def separate(
    layer: nn.Module, pattern: Pattern, q: Tensor, options: dict[str, Any]
) -> tuple[Pattern, Tensor]:
    """The pattern in which each query sees only its own document, and the queries to use.

    Bad bounds raise where reading them is free. Elsewhere they make the queries NaN.
    """
    query_bounds, key_bounds = options["cu_seq_lens_q"], options.get("cu_seq_lens_k")
    key_bounds = query_bounds if key_bounds is None else key_bounds
    for bounds in (query_bounds, key_bounds):
        is_list = isinstance(bounds, Tensor) and bounds.ndim == 1 and len(bounds) > 1
        if not is_list or bounds.is_floating_point() or bounds.shape != query_bounds.shape:
            raise ValueError(
                "steelkit's attention: cu_seq_lens_q and cu_seq_lens_k must be integer tensors "
                f"of shape (documents + 1,), got {query_bounds!r} and {key_bounds!r}"
            )
    starts_at_0 = pattern.queries == pattern.keys or (pattern.causal and pattern.query_offset == 0)
    if not starts_at_0 and is_causal(layer, options):
        raise ValueError(
            "steelkit's attention: cu_seq_lens_q cannot describe tokens that follow a cache; "
            "pass whole documents, or leave it out"
        )

    batch = q.shape[0]
    of_queries, are_queries_right = _documents(query_bounds.to(q.device), batch, pattern.queries)
    of_keys, are_keys_right = _documents(key_bounds.to(q.device), batch, pattern.keys)
    is_right = are_queries_right & are_keys_right
    if not q.is_cpu or torch.compiler.is_compiling():
        q = q * torch.where(is_right, 1, torch.nan).to(q.dtype)
    elif not is_right:
        raise ValueError(
            f"steelkit's attention: cu_seq_lens_q and cu_seq_lens_k must rise from 0 to at most "
            f"the {batch * pattern.queries} queries and {batch * pattern.keys} keys, got "
            f"{query_bounds.tolist()} and {key_bounds.tolist()}"
        )
    keep = pattern.as_bools(q.device) & (of_queries[:, None, :, None] == of_keys[:, None, None])
    return Pattern(pattern.queries, pattern.keys, keep=keep), q


def _documents(bounds: Tensor, batch: int, length: int) -> tuple[Tensor, Tensor]:
    """Each token's document, counting through the batch, and whether the bounds are valid."""
    tokens = torch.arange(batch * length, device=bounds.device).view(batch, length)
    is_right = (bounds[0] == 0) & (bounds.diff() >= 0).all() & (bounds[-1] <= batch * length)
    return torch.searchsorted(bounds.contiguous(), tokens, right=True), is_right
