"""Which of MLX's functions are replaced, by what, and from what size.

A call of ours waits for its inputs, which costs some 20 µs. So it wins from the size at which MLX's
kernel takes about twice that.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from steelkit._api import (
    attention,
    gathered,
    products,
    quantized,
    recurrences,
    reductions,
    rows,
    scans,
    statistics,
)
from steelkit._api.runtime import op
from steelkit.math import where

# The least work that is ours, by the kind of MLX's kernel.
_COMPOSITE = 1  # a dozen small kernels, which take longer to schedule than our call
_EXPONENTIALS = 1 << 12
_SCALAR = 1 << 15
_DENSE = 1 << 17
_STREAMED = 1 << 18  # which is as fast as memory, but on one thread

_FLOATS = (mx.float16, mx.bfloat16, mx.float32, mx.float64)
_NO_TARGET = -(1 << 62)


def _elements(result: mx.array, arrays: Sequence[mx.array]) -> float:
    return max(x.size for x in (result, *arrays))


class Rule(NamedTuple):
    compute: Callable[..., Any]  # with MLX's arguments, but for the stream
    least_work: int
    work: Callable[[mx.array, Sequence[mx.array]], float] = _elements  # of the result and inputs

    def wins(self, lazy: Any, arrays: Sequence[mx.array]) -> bool:
        """`lazy` is MLX's result, or a list of them."""
        result = lazy[0] if isinstance(lazy, list) else lazy
        is_real = result.dtype in _FLOATS and all(x.dtype != mx.complex64 for x in arrays)
        return is_real and bool(arrays) and self.work(result, arrays) >= self.least_work


def _multiplications(result: mx.array, arrays: Sequence[mx.array]) -> float:
    return result.size * math.prod(arrays[0].shape[-1:])


def _multiplications_after_c(result: mx.array, arrays: Sequence[mx.array]) -> float:
    return _multiplications(result, arrays[-2:])


def _multiplications_in_segments(result: mx.array, arrays: Sequence[mx.array]) -> float:
    return arrays[0].size * result.shape[-1]


def _multiplications_by_keys(result: mx.array, arrays: Sequence[mx.array]) -> float:
    return result.size * math.prod(arrays[1].shape[-2:-1])


def _attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    mask: Any = None,
    window_size: int = -1,
    **options: Any,
) -> Any:
    """MLX gives a query that keeps no key the mean of v, or NaN under an additive mask."""
    is_array, is_banded = isinstance(mask, mx.array), isinstance(mask, str) or window_size != -1
    if is_banded and (is_array or q.shape[-2] > k.shape[-2]):
        raise ValueError("scaled_dot_product_attention: a query may have no key in its range")
    options |= {"mask": mask, "window_size": window_size}
    if not is_array or options.get("sinks") is not None:
        return attention.scaled_dot_product_attention(q, k, v, **options)
    out, lse = attention.scaled_dot_product_attention(q, k, v, return_lse=True, **options)
    if reductions.min(lse).item() > -math.inf:
        return out
    filler: Any = math.nan
    if mask.dtype == mx.bool_:
        means = statistics.mean(v, -2, keepdims=True)
        filler = mx.repeat(means, q.shape[1] // v.shape[1], 1, stream=mx.cpu)
    return rows.map(_filled, out, lse[..., None], filler, dtype=out.dtype)


@op
def _filled(out: Any, lse: Any, filler: Any) -> Any:
    return where(lse == -math.inf, filler, out)


def _cross_entropy(logits: mx.array, targets: mx.array) -> mx.array:
    return rows.cross_entropy(logits, targets, ignore_index=_NO_TARGET)


def _gated_delta_update(*arguments: Any, **options: Any) -> list[mx.array]:
    return list(recurrences.gated_delta_update(*arguments, **options))


def _by_name(module: Any, names: str, least_work: int) -> dict[str, Rule]:
    return {name: Rule(getattr(module, name), least_work) for name in names.split()}


_PRODUCT = Rule(products.matmul, _DENSE, _multiplications)
_FUNCTIONS = {
    "matmul": _PRODUCT,
    "addmm": Rule(products.addmm, _DENSE, _multiplications_after_c),
    "block_masked_mm": Rule(products.block_masked_mm, _DENSE, _multiplications),
    "gather_mm": Rule(gathered.gather_mm, _DENSE, _multiplications),
    "segmented_mm": Rule(gathered.segmented_mm, _DENSE, _multiplications_in_segments),
    "quantized_matmul": Rule(quantized.quantized_matmul, _SCALAR, _multiplications),
    "gather_qmm": Rule(gathered.gather_qmm, _SCALAR, _multiplications),
    "qqmm": Rule(quantized.qqmm, _SCALAR, _multiplications),
    # `quantize` stays lazy: to load a model, MLX quantizes random weights and never evaluates them.
    "dequantize": Rule(quantized.dequantize, _COMPOSITE),
    "softmax": Rule(reductions.softmax, _EXPONENTIALS),
}
_METHODS = {  # which are functions too
    "logsumexp": Rule(reductions.logsumexp, _EXPONENTIALS),
    "logcumsumexp": Rule(scans.logcumsumexp, _EXPONENTIALS),
    **_by_name(statistics, "var std", _SCALAR),
    **_by_name(statistics, "mean", _STREAMED),
    **_by_name(reductions, "sum prod min max", _STREAMED),
    **_by_name(scans, "cumsum cumprod cummin cummax", _STREAMED),
}
_FAST = {
    "scaled_dot_product_attention": Rule(_attention, _SCALAR, _multiplications_by_keys),
    "cross_entropy": Rule(_cross_entropy, _EXPONENTIALS),
    "gated_delta_update": Rule(_gated_delta_update, _COMPOSITE),
    **_by_name(rows, "rms_norm layer_norm rope", _COMPOSITE),
}

RULES: dict[tuple[Any, str], Rule] = {  # by the owner and the name of MLX's function
    **{(mx, name): rule for name, rule in (_FUNCTIONS | _METHODS).items()},
    **{(mx.array, name): rule for name, rule in (_METHODS | {"__matmul__": _PRODUCT}).items()},
    **{(mx.fast, name): rule for name, rule in _FAST.items()},
}
