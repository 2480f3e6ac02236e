"""The masks that a model makes for `attn_implementation="steelkit"`.

Models slice their masks, add to them and attend with them by themselves, and all expect of an
implementation that they do not know the mask of "eager": floats of shape (B, 1, Lq, Lk). So that
is what they get. But it is a `LazyMask`, whose elements are made only if someone uses them, and our
attention reads its `Pattern` instead.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from steelkit._models.transformers.lazy import LazyTensor

NO_WINDOW = -1


class Pattern(NamedTuple):
    """Which keys each query sees: those within a diagonal range that `keep` keeps."""

    queries: int
    keys: int
    causal: bool = False
    window_size: int = NO_WINDOW
    query_offset: int = 0
    keep: Tensor | None = None  # bools; beside a range, only of the keys: (B, 1, 1, Lk)

    def hides_keys(self) -> bool:
        return self.causal or self.window_size != NO_WINDOW or self.keep is not None

    def as_bools(self, device: torch.device) -> Tensor:
        keep = torch.ones(1, 1, self.queries, self.keys, dtype=torch.bool, device=device)
        if self.causal:
            keep = keep.tril(self.query_offset)
        if self.window_size != NO_WINDOW:
            reach = self.window_size - 1
            keep = keep.tril(self.query_offset + reach).triu(self.query_offset - reach)
        return keep if self.keep is None else keep & self.keep


# What models ask about a mask, and then what torch.compile does, in a layer compiled by itself.
_PROPERTIES = ("device", "dtype", "ndim", "shape", "layout", "requires_grad")


class LazyMask(LazyTensor):
    """It has the shape, dtype and device of eager's mask. Any other use of it makes that mask."""

    READS_NO_ELEMENT = (
        *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
        *(Tensor.dim, Tensor.size, Tensor.stride),
    )

    pattern: Pattern
    bools: Tensor | None

    @staticmethod
    def of(pattern: Pattern, batch: int, dtype: torch.dtype, device: Any) -> "LazyMask":
        mask = LazyMask.blank((batch, 1, pattern.queries, pattern.keys), dtype, device)
        mask.pattern, mask.bools = pattern, None
        return mask

    def as_bools(self) -> Tensor:
        if self.bools is None:
            self.bools = self.pattern.as_bools(self.device).expand(self.shape)
        return self.bools

    def for_sdpa(self) -> Tensor | None:
        """None where `is_causal` can say it all, which lets PyTorch use its fastest kernels."""
        queries, _, causal, window_size, offset, keep = self.pattern
        is_aligned = not causal or (offset == 0 and queries > 1)
        return None if is_aligned and keep is None and window_size == NO_WINDOW else self.as_bools()

    def make(self) -> Tensor:
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        return torch.where(self.as_bools(), zero, torch.finfo(self.dtype).min)


def make_mask(**request: Any) -> Tensor | None:
    """It takes what `masking_utils.eager_mask` does, and gives its equal."""
    # A step of decoding into a static cache must not wait for the device, and may be compiled.
    is_static_step = request["q_length"] == 1 and not request.get("allow_is_causal_skip", True)
    if is_static_step or is_tracing():
        return masking_utils.eager_mask(**request)  # type: ignore[no-any-return]

    pattern = _simple_pattern(**request)
    if pattern is None:
        request["allow_is_causal_skip"] = False
        keep = masking_utils.sdpa_mask(**request)
        pattern = Pattern(request["q_length"], request["kv_length"], keep=keep)
    if request.get("allow_is_bidirectional_skip") and not pattern.hides_keys():
        return None
    dtype, device = request.get("dtype", torch.float32), request.get("device", "cpu")
    return LazyMask.of(pattern, request["batch_size"], dtype, device)


def _simple_pattern(
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    **_: Any,
) -> Pattern | None:
    """The Pattern of a mask that is only causal, windowed or padded."""
    diagonals = _diagonal_range_of(mask_function, local_size)
    if diagonals is None or (attention_mask is not None and attention_mask.ndim != 2):
        return None
    causal, window_size = diagonals
    offset = int(q_offset) - int(kv_offset)

    keep = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if keep is not None:
        keep = keep[:, None, None, kv_offset : kv_offset + kv_length].bool()
        if keep[..., : offset + q_length if causal else None].all():
            keep = None
    # Limits that hide no key are dropped, so that a step of decoding needs no mask at all.
    if max(offset + q_length, kv_length - offset) <= window_size:
        window_size = NO_WINDOW
    return Pattern(
        q_length, kv_length, causal and offset < kv_length - 1, window_size, offset, keep
    )


def _diagonal_range_of(function: Callable[..., Any], size: int | None) -> tuple[bool, int] | None:
    """Whether one of transformers' own mask functions is causal, and its `window_size`."""
    ranges = {
        masking_utils.causal_mask_function: (True, NO_WINDOW),
        masking_utils.bidirectional_mask_function: (False, NO_WINDOW),
    }
    if size is not None and size > 0:
        ranges[masking_utils.sliding_window_causal_mask_function(size)] = (True, size)
        ranges[masking_utils.sliding_window_bidirectional_mask_function(size)] = (False, size + 1)
    return next((found for known, found in ranges.items() if _is_same(known, function)), None)


def _is_same(known: Any, other: Any) -> bool:
    """Closures are the same if their code is, and all that they captured."""
    if type(known) is not type(other):
        return False
    if isinstance(known, FunctionType):
        return known.__code__ is other.__code__ and _is_same(_captured(known), _captured(other))
    if isinstance(known, tuple):
        return len(known) == len(other) and all(map(_is_same, known, other))
    return bool(known == other)


def _captured(function: FunctionType) -> tuple[Any, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())
