"""Fused attention."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

from steelkit._api.hints import ArrayLike, Function, Kind
from steelkit._frameworks.dispatch import call, draw_seed
from steelkit._ops.attention.ops import Attention
from steelkit._ops.attention.varlen import VarlenAttention
from steelkit._ops.keywords import NoKeywords, public

Mask: TypeAlias = Literal["causal"] | ArrayLike[Any] | Function
Integers: TypeAlias = ArrayLike[Any]


class _SharedOptions(TypedDict, total=False):
    scale: float | None
    sinks: ArrayLike[Any] | None
    score_mod: Function | None
    operands: Sequence[Any]
    dropout_p: float
    seed: int | Integers | None


class _Options(_SharedOptions, total=False):
    mask: Mask | None
    window_size: int
    query_offset: int | Integers | None
    key_lengths: Integers | None
    force_fused: bool


class _VarlenOptions(_SharedOptions, total=False):
    seqused_k: Integers | None
    block_table: Integers | None
    mask: Literal["causal"] | Function | None
    window_size: int | tuple[int, int]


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
    query_offset: int | Integers | None = None,
    score_mod: Function | None = None,
    operands: Sequence[Any] = (),
    return_lse: bool = False,
    force_fused: bool = False,
    key_lengths: Integers | None = None,
    dropout_p: float = 0.0,
    seed: int | Integers | None = None,
    **unknown: Unpack[NoKeywords],
) -> Any:
    """`softmax(scale * q @ k.T) @ v`, without ever storing the scores.

    q is (B, H, Lq, D), k is (B, Hkv, Lk, D) and v is (B, Hkv, Lk, Dv); H is a multiple of Hkv.
    B stands for any number of axes, which broadcast. The result has q's order of axes in memory.

    Member b has only `key_lengths[b]` keys, by default Lk. Key positions j count from 0, and query
    positions i from `query_offset`, a number or an array (B,). By default, the last query is on the
    last key.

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
    `dropout_p` drops that share of the weights, by a function of `seed`, b, h, i and j. The seed is
    an integer or an array of one; for PyTorch's tensors, its generator gives the default.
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
    if seed is None and dropout_p:
        seed = draw_seed(q, k, v, mask, sinks, *operands)
    options = scale, window_size, score_mod, operands, return_lse, dropout_p, seed
    return call(Attention, (q, k, v, mask, sinks, key_lengths, query_offset, *options), unknown)


@overload
def varlen_attn(
    query: ArrayLike[Kind], key: ArrayLike[Kind], value: ArrayLike[Kind], cu_seq_q: Integers,
    cu_seq_k: Integers | None = None, max_q: int | None = None, max_k: int | None = None,
    *, return_lse: Literal[False] = False, **options: Unpack[_VarlenOptions],
) -> Kind: ...  # fmt: skip
@overload
def varlen_attn(
    query: ArrayLike[Kind], key: ArrayLike[Kind], value: ArrayLike[Kind], cu_seq_q: Integers,
    cu_seq_k: Integers | None = None, max_q: int | None = None, max_k: int | None = None,
    *, return_lse: Literal[True], **options: Unpack[_VarlenOptions],
) -> tuple[Kind, Kind]: ...  # fmt: skip
@overload
def varlen_attn(
    query: ArrayLike[Kind], key: ArrayLike[Kind], value: ArrayLike[Kind], cu_seq_q: Integers,
    cu_seq_k: Integers | None = None, max_q: int | None = None, max_k: int | None = None,
    *, return_lse: bool, **options: Unpack[_VarlenOptions],
) -> Kind | tuple[Kind, Kind]: ...  # fmt: skip
@public
def varlen_attn(
    query: ArrayLike[Kind],
    key: ArrayLike[Kind],
    value: ArrayLike[Kind],
    cu_seq_q: Integers,
    cu_seq_k: Integers | None = None,
    max_q: int | None = None,
    max_k: int | None = None,
    *,
    seqused_k: Integers | None = None,
    block_table: Integers | None = None,
    scale: float | None = None,
    mask: Literal["causal"] | Function | None = None,
    window_size: int | tuple[int, int] = -1,
    sinks: ArrayLike[Any] | None = None,
    score_mod: Function | None = None,
    operands: Sequence[Any] = (),
    return_lse: bool = False,
    dropout_p: float = 0.0,
    seed: int | Integers | None = None,
    **unknown: Unpack[NoKeywords],
) -> Any:
    """Attention within each of several sequences, which are packed or in a paged cache.

    `query` is (T, H, D), and sequence n has its rows from `cu_seq_q[n]` to `cu_seq_q[n + 1]`.
    `key` and `value` are (Tk, Hkv, D), and are cut likewise by `cu_seq_k`, by default `cu_seq_q`.
    `seqused_k` keeps only so many of each sequence's keys. With `block_table` (N, pages), `key` and
    `value` are pages (P, page size, Hkv, D), which row n of the table lists for sequence n.

    The result is (T, H, Dv), and the lse (H, T). Rows of no sequence have zeros and -inf. A bound,
    length or page that is out of range is a ValueError, or on a GPU NaN for that sequence.

    The other arguments are those of `scaled_dot_product_attention`. b is the sequence, and i and j
    count within it, with its last query on its last key. `window_size` may also be `(left, right)`:
    the keys that are seen on each side, or -1 for all. `max_q` and `max_k` are accepted for
    PyTorch's sake, and have no effect.

    >>> q, v = np.zeros((3, 1, 4)), np.array([2.0, 4.0, 8.0]).reshape(3, 1, 1)
    >>> sk.varlen_attn(q, q, v, [0, 2, 3], mask="causal").ravel()
    array([2., 3., 8.])
    >>> k, v = q[:, None], v[:, None]  # pages of one key
    >>> sk.varlen_attn(q[:1], k, v, [0, 1], seqused_k=[2], block_table=[[2, 0]]).ravel()
    array([5.])
    """
    if seed is None and dropout_p:
        seed = draw_seed(query, key, value, sinks, *operands)
    arrays = query, key, value, cu_seq_q, cu_seq_k, seqused_k, block_table, sinks
    options = scale, window_size, score_mod, operands, return_lse, dropout_p, seed
    return call(VarlenAttention, (arrays, (max_q, max_k), mask, *options), unknown)
