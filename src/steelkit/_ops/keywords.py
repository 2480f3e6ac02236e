"""The error for a keyword that a public function does not take, which is most often a peer's.

Each function ends in `**unknown: Unpack[NoKeywords]`, and passes that on to be refused. A wrapper
that caught Python's own TypeError would add a tenth to a small call.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypedDict, TypeVar

Public = TypeVar("Public", bound=Callable[..., Any])

# Their keywords; the one that a function of ours must have for the advice to hold; and the advice.
_ADVICE: tuple[tuple[str, str | None, str], ...] = (
    ("dim dims dimension dimensions axes", "axis", "use axis="),
    ("keepdim keep_dims", "keepdims", "use keepdims="),
    ("out_dtype preferred_element_type promote_integers", "dtype", "use dtype="),
    ("correction unbiased", "ddof", "use ddof="),
    ("exclusive include_initial", "inclusive", "inclusive=False starts from the identity"),
    ("initial", "inclusive", "use sk.scan with initial="),
    ("init", "initial", "use initial="),
    ("initial", "keepdims", "combine it with the result"),
    ("where", "prologue", "select with sk.math.where in prologue="),
    ("where", "axis", "select with sk.math.where in the prologue= of sk.reduce or sk.scan"),
    ("bias", "epilogue", "add it with epilogue=lambda y, bias: y + bias, operands=(bias,)"),
    ("allow_tf32", "precision", 'use precision="tf32"'),
    ("indices_are_sorted", "sorted_indices", "use sorted_indices="),
    ("offs group_sizes", "rhs_indices", "give each row's expert in rhs_indices="),
    (
        "is_causal",
        "query_offset",
        'use mask="causal", which aligns the last query with the last key. Add query_offset=0 to '
        "align the first with the first, as PyTorch and JAX do; the two differ unless there are as "
        "many queries as keys",
    ),
    (
        "causal is_causal",
        "mask",
        'use mask="causal", which aligns the last query with the last key',
    ),
    ("attn_mask attention_mask attn_bias bias", "mask", "use mask=: True keeps, floats are added"),
    (
        "block_mask mask_mod",
        "mask",
        "pass the mask function as mask=, and query_offset=0 to count queries from 0",
    ),
    (
        "query_seq_lengths",
        "mask",
        "pass the lengths in operands=, and compare positions with them in a function, mask=",
    ),
    ("key_value_seq_lengths cache_seqlens", "key_lengths", "use key_lengths="),
    ("cache_seqlens", "seqused_k", "use seqused_k="),
    ("cu_seqlens_q cu_seqlens_k", "cu_seq_q", "use cu_seq_q= and cu_seq_k="),
    ("max_seqlen_q max_seqlen_k", "max_q", "leave it out: the lengths are read on the device"),
    ("page_table block_tables", "block_table", "use block_table="),
    ("softmax_scale sm_scale", "scale", "use scale="),
    (
        "local_window_size sliding_window",
        "window_size",
        "use window_size=w, which keeps the keys with abs(i - j) < w",
    ),
    ("return_residual return_aux", "return_lse", "use return_lse="),
    ("softcap alibi_slopes", "score_mod", "change the scores with a function, score_mod="),
    ("enable_gqa", "mask", "leave it out: k and v may always have fewer heads than q"),
    ("dropout", "dropout_p", "use dropout_p="),
    ("stream device", None, "leave it out: a call runs on its arrays' device and current stream"),
)

_keywords_of: dict[str, tuple[str, ...]] = {}


class NoKeywords(TypedDict):
    """To a type checker, `**unknown: Unpack[NoKeywords]` accepts nothing."""


def public(function: Public) -> Public:
    """The same function, with `**unknown` left out of what `inspect` and `help` show."""
    signature = inspect.signature(function)
    *known, unknown = signature.parameters.values()
    del function.__annotations__[unknown.name]
    function.__signature__ = signature.replace(parameters=known)  # type: ignore[attr-defined]
    _keywords_of[function.__name__] = tuple(x.name for x in known if x.kind > x.POSITIONAL_ONLY)
    return function


def refusal(name: str, unknown: Iterable[str]) -> TypeError:
    """torch.compile traces this, so that its own error shows the message."""
    faults = [f"unexpected keyword {given}=; {_advice(name, given)}" for given in unknown]
    return TypeError(f"{name}: {'. Also: '.join(faults)}")


def _advice(name: str, given: str) -> str:
    keywords = _keywords_of[name]
    for theirs, ours, advice in _ADVICE:
        if given in theirs.split() and (ours is None or ours in keywords):
            return advice
    return f"its keywords are {', '.join(keywords)}"
