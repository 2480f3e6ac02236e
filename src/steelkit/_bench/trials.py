"""The kinds of benchmark: for each, steelkit's call, the peers' calls, and the float64 answer."""

import functools
import itertools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

import steelkit as sk
from steelkit._bench.arenas import Arena, Call, CudaArena
from steelkit._dtypes import DType
from steelkit._integers import ceil_div

_LIVE_SHARE = 0.25


class Trial(NamedTuple):
    label: str
    ours: Call
    peers: dict[str, Call]
    reference: Call
    work: float
    unit: str  # of the work: "FLOP" or "B"


def _peers(arena: Arena, formula: Callable[..., Any], *arrays: Any) -> dict[str, Call]:
    """`formula(module, *arrays)` in each peer library."""

    def bind(module: ModuleType) -> Call:
        getters = [arena.for_peer(module, array) for array in arrays]
        return lambda: formula(module, *[get() for get in getters])

    return {name: bind(module) for name, module in arena.peers.items()}


def _reference(arena: Arena, formula: Callable[..., Any], *arrays: Any) -> Call:
    return lambda: formula(arena.module, *map(arena.widen, arrays))


def _label(what: str, dtype: DType, *sizes: int) -> str:
    return f"{what} {'x'.join(map(str, sizes))} {dtype.short_name}"


def _multiply(module: ModuleType, a: Any, b: Any) -> Any:
    return a @ b


def _matrices(arena: Arena, dtype: DType, m: int, n: int, k: int, layout: str) -> tuple[Any, Any]:
    """`layout` has a letter for each operand: n for row-major, t for transposed."""
    shapes = zip(((m, k), (k, n)), layout, strict=True)
    a, b = (
        arena.normal(dtype, *shape) if letter == "n" else arena.normal(dtype, *shape[::-1]).T
        for shape, letter in shapes
    )
    return a, b


def _product_work(m: int, n: int, k: int, dtype: DType) -> tuple[float, str]:
    return (2 * m * n * k, "FLOP") if m > 16 else (n * k * dtype.itemsize, "B")


def product(arena: Arena, dtype: DType, m: int, n: int, k: int, layout: str) -> Trial:
    a, b = _matrices(arena, dtype, m, n, k, layout)
    return Trial(
        _label(f"matmul {layout}", dtype, m, n, k),
        lambda: sk.matmul(a, b),
        _peers(arena, _multiply, a, b),
        _reference(arena, _multiply, a, b),
        *_product_work(m, n, k, dtype),
    )


def product_with_gelu(arena: Arena, dtype: DType, m: int, n: int, k: int) -> Trial:
    arrays = a, b, bias = *_matrices(arena, dtype, m, n, k, "nt"), arena.normal(dtype, n)
    epilogue = sk.op(lambda total, bias: sk.math.gelu_tanh(total + bias))

    def formula(module: ModuleType, a: Any, b: Any, bias: Any) -> Any:
        if module is not np:
            return module.nn.functional.gelu(module.addmm(bias, a, b), approximate="tanh")
        x = a @ b + bias
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    return Trial(
        _label("matmul + bias + GELU", dtype, m, n, k),
        lambda: sk.matmul(a, b, epilogue=epilogue, operands=(bias,)),
        _peers(arena, formula, *arrays),
        _reference(arena, formula, *arrays),
        *_product_work(m, n, k, dtype),
    )


def masked_product(
    arena: Arena, dtype: DType, m: int, n: int, k: int, layout: str, block: int
) -> Trial:
    """A random quarter of the blocks of `b` is live. The peers and the rate are for all of it."""
    a, b = _matrices(arena, dtype, m, n, k, layout)
    scores = arena.normal(DType.float32, ceil_div(k, block), ceil_div(n, block))
    mask = scores < arena.module.quantile(scores, _LIVE_SHARE)

    def reference() -> Any:
        kept = mask[np.arange(k) // block][:, np.arange(n) // block]
        return arena.widen(a) @ (arena.widen(b) * kept)

    return Trial(
        _label(f"25% of {block}-blocks {layout}", dtype, m, n, k),
        lambda: sk.block_masked_mm(a, b, block, mask_rhs=mask),
        {f"dense {name}": call for name, call in _peers(arena, _multiply, a, b).items()},
        reference,
        *_product_work(m, n, k, dtype),
    )


def _plain_attention(module: ModuleType, q: Any, k: Any, v: Any, causal: bool) -> Any:
    result = module.empty_like(q)
    place = {"device": q.device}
    hidden = (
        ~module.tril(module.ones((q.shape[2], k.shape[2]), dtype=bool, **place)) if causal else None
    )
    for head in itertools.product(*map(range, q.shape[:2])):
        scores = (q[head] / math.sqrt(q.shape[3])) @ k[head].T
        if causal:
            scores[hidden] = -math.inf
        weights = module.exp(scores - module.amax(scores, 1)[:, None])
        result[head] = weights @ v[head] / weights.sum(1)[:, None]
    return result


def _attention_peers(arena: Arena, q: Any, k: Any, v: Any, causal: bool) -> dict[str, Call]:
    def formula(module: ModuleType, q: Any, k: Any, v: Any) -> Any:
        if module is np:
            return _plain_attention(module, q, k, v, causal)
        return module.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )

    peers = _peers(arena, formula, q, k, v)
    if not isinstance(arena, CudaArena):
        return peers
    from torch.nn.attention import SDPBackend, sdpa_kernel

    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
    return {name: sdpa_kernel(backend)(peers["PyTorch"]) for name, backend in backends.items()}


def causal_attention(arena: Arena, dtype: DType, *shape: int) -> Trial:
    q, k, v = (arena.normal(dtype, *shape) for _ in range(3))
    return Trial(
        _label("causal attention", dtype, *shape),
        lambda: sk.scaled_dot_product_attention(q, k, v, mask="causal"),
        _attention_peers(arena, q, k, v, causal=True),
        _reference(arena, functools.partial(_plain_attention, causal=True), q, k, v),
        2 * math.prod(shape) * shape[2],
        "FLOP",
    )


def decoding(
    arena: Arena, dtype: DType, heads: int, key_heads: int, keys: int, depth: int
) -> Trial:
    q = arena.normal(dtype, 1, heads, 1, depth)
    k, v = (arena.normal(dtype, 1, key_heads, keys, depth) for _ in range(2))
    # With a group's heads as queries of one head, a peer too reads each key once.
    folded = q.reshape(1, key_heads, -1, depth)
    peers = _attention_peers(arena, folded, k, v, causal=False)
    if isinstance(arena, CudaArena):
        peers = {f"folded {name}": call for name, call in peers.items()}
        peers |= _attention_peers(arena, q, k, v, causal=False)
    reference = _reference(arena, functools.partial(_plain_attention, causal=False), folded, k, v)
    return Trial(
        _label(f"decoding, {heads}/{key_heads} heads,", dtype, keys, depth),
        lambda: sk.scaled_dot_product_attention(q, k, v),
        peers,
        lambda: reference().reshape(q.shape),
        2 * k.nbytes,
        "B",
    )


def _softmax(module: ModuleType, x: Any, axis: int) -> Any:
    if module is not np:
        return x.softmax(axis)
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


_ALONG_AXIS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "sum": lambda module, x, axis: x.sum(axis),
    "max": lambda module, x, axis: module.amax(x, axis),
    "softmax": _softmax,
    "cumsum": lambda module, x, axis: x.cumsum(axis),
    "cummax": lambda module, x, axis: (
        np.maximum.accumulate(x, axis) if module is np else x.cummax(axis).values
    ),
    "logcumsumexp": lambda module, x, axis: (
        np.logaddexp.accumulate(x, axis) if module is np else x.logcumsumexp(axis)
    ),
}


def along_axis(arena: Arena, name: str, dtype: DType, shape: tuple[int, ...], axis: int) -> Trial:
    """A built-in scan or reduction. One that stores as much as it reads also races a copy."""
    x = arena.normal(dtype, *shape)

    def formula(module: ModuleType, x: Any) -> Any:
        return _ALONG_AXIS[name](module, x, axis)

    peers, passes = _peers(arena, formula, x), 1 if name in ("sum", "max") else 2
    if passes == 2 and isinstance(arena, CudaArena):
        peers["a copy"] = lambda: -x  # an elementwise kernel, which is faster than copy_
    return Trial(
        _label(f"{name} axis {axis}", dtype, *shape),
        lambda: getattr(sk, name)(x, axis),
        peers,
        _reference(arena, formula, x),
        passes * x.nbytes,
        "B",
    )


def recurrence(arena: Arena, dtype: DType, *shape: int) -> Trial:
    """h[t] = a[t] * h[t-1] + b[t], along the middle axis. The peers loop over t."""
    a, b = arena.module.tanh(arena.normal(dtype, *shape)), arena.normal(dtype, *shape)
    step = sk.op(lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1]))
    state = sk.op(lambda gain, h: h)

    def formula(module: ModuleType, a: Any, b: Any) -> Any:
        h = module.empty_like(b)
        h[:, 0] = b[:, 0]
        for t in range(1, shape[1]):
            h[:, t] = a[:, t] * h[:, t - 1] + b[:, t]
        return h

    peers = {f"{name} loop": call for name, call in _peers(arena, formula, a, b).items()}
    if isinstance(arena, CudaArena):
        peers = {"a + b": lambda: a + b}  # the same traffic; a loop would only time launches
    return Trial(
        _label("linear recurrence", dtype, *shape),
        lambda: sk.scan(step, (a, b), (1, 0), axis=1, epilogue=state),
        peers,
        _reference(arena, formula, a, b),
        3 * a.nbytes,
        "B",
    )
