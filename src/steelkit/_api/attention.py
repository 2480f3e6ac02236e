"""Fused attention."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

from steelkit._api.hints import ArrayLike, Function, Kind
from steelkit._frameworks.dispatch import call
from steelkit._ops.attention.ops import Attention
from steelkit._ops.keywords import NoKeywords, public

Mask: TypeAlias = Literal["causal"] | ArrayLike[Any] | Function


class _Options(TypedDict, total=False):
    scale: float | None
    mask: Mask | None
    window_size: int
    sinks: ArrayLike[Any] | None
    query_offset: int | None
    score_mod: Function | None
    operands: Sequence[Any]
    force_fused: bool


@overload
def scaled_dot_product_attention(
    q: ArrayLike[Kind], k: ArrayLike[Kind], v: ArrayLike[Kind],
    *, return_lse: Literal[False] = False, **options: Unpack[_Options],
) -> Kind: ...  # fmt: skip
@overload
def scaled_dot_product_attention(
    q: ArrayLike[Kind], k: ArrayLike[Kind], v: ArrayLike[Kind],
    *, return_lse: Literal[True], **options: Unpack[_Options],
) -> tuple[Kind, Kind]: ...  # fmt: skip
@overload
def scaled_dot_product_attention(
    q: ArrayLike[Kind], k: ArrayLike[Kind], v: ArrayLike[Kind],
    *, return_lse: bool, **options: Unpack[_Options],
) -> Kind | tuple[Kind, Kind]: ...  # fmt: skip
@public
def scaled_dot_product_attention(
    q: ArrayLike[Kind],
    k: ArrayLike[Kind],
    v: ArrayLike[Kind],
    *,
    scale: float | None = None,
    mask: Mask | None = None,
    window_size: int = -1,
    sinks: ArrayLike[Any] | None = None,
    query_offset: int | None = None,
    score_mod: Function | None = None,
    operands: Sequence[Any] = (),
    return_lse: bool = False,
    force_fused: bool = False,
    **unknown: Unpack[NoKeywords],
) -> Any:
    """`softmax(scale * q @ k.T) @ v`, without ever storing the scores.

    q is (B, H, Lq, D), k is (B, Hkv, Lk, D) and v is (B, Hkv, Lk, Dv); H is a multiple of Hkv.
    Key positions j count from 0, and query positions i from `query_offset`, by default Lk - Lq.

    `mask` is "causal", which keeps `j <= i`; an array that broadcasts to (B, H, Lq, Lk), where True
    keeps and numbers, even integers, are added; or a function `mask(b, h, i, j, *operands)` that is
    true to keep. `window_size=w` also requires `abs(i - j) < w`. Tiles that are wholly masked are
    skipped. A key has no effect on a query from which it is masked, whatever its k and v hold.

    `score_mod(score, b, h, i, j, *operands)` gives a new value for each scaled score, before the
    mask. `operands` are numbers, and arrays that the functions index. A negative index counts from
    the end. A computed one that is still out of range is clamped, but for a bare b, h, i or j that
    is a ValueError, unless the axis has length 1.

    `sinks` gives each head one more logit in the denominator. A row that keeps no key gives zeros.
    With `return_lse` the result is `(out, lse)`, where lse is the log of each row's denominator.
    `force_fused` is accepted for MLX's sake: attention is always fused.

    >>> q = k = np.zeros((1, 1, 2, 4))
    >>> sk.scaled_dot_product_attention(q, k, [[[[2.0], [4.0]]]], mask="causal").ravel()
    array([2., 3.])
    >>> def in_document(b, h, i, j, document):
    ...     return document[i] == document[j]
    >>> v = [[[[2.0], [4.0]]]]
    >>> sk.scaled_dot_product_attention(q, k, v, mask=in_document, operands=([0, 1],)).ravel()
    array([2., 4.])
    """
    given = q, k, v, scale, mask, window_size, sinks, query_offset, score_mod, operands, return_lse
    return call(Attention, given, unknown)
