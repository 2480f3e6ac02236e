"""Drawn calls whose rows are embedded in larger ones, and must keep their bits."""

import ml_dtypes
import numpy as np

import steelkit as sk

FLOATS = (np.float32, ml_dtypes.bfloat16, np.float16, np.float64)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def normal(rng, dtype, *shape):
    return rng.standard_normal(shape).astype(dtype)


def width(rng):
    return pick(rng, 3, 17, 64, 96, 576, 1001, 2080)


def _matmul(rng, dtype):
    k, n = width(rng), pick(rng, 1, 5, 40, 300)
    w = normal(rng, dtype, n, k).T if rng.random() < 0.7 else normal(rng, dtype, k, n)
    bias = normal(rng, dtype, n)
    options = {"epilogue": lambda y, b: sk.math.gelu(y) * b + y, "operands": (bias,)}
    options = pick(rng, {}, options)
    return k, lambda x, _: sk.matmul(x, w, **options)


def _quantized(rng, dtype):
    k, n, transpose = pick(rng, 128, 640, 2176), pick(rng, 128, 384), rng.random() < 0.8
    affine = {"bits": pick(rng, 2, 3, 4, 8), "group_size": pick(rng, 16, 32, 64, 128)}
    format = pick(rng, affine, affine, {"mode": pick(rng, "mxfp4", "nvfp4", "mxfp8")})
    w = sk.quantize(normal(rng, np.float32, *((n - 3, k) if transpose else (k, n))), **format)
    options = format | {"transpose": transpose, "precision": pick(rng, "full", "int8")}
    return k, lambda x, _: sk.quantized_matmul(x, *w, **options)


def _experts(rng, dtype):
    k = pick(rng, 64, 704)
    w = normal(rng, dtype, 3, 40, k)
    if rng.random() < 0.5:
        return k, lambda x, rows: sk.gather_mm(x[:, None], w.mT, rhs_indices=rows % 3)
    w, options = sk.quantize(w), {"precision": pick(rng, "full", "int8")}
    return k, lambda x, rows: sk.gather_qmm(x[:, None], *w, rhs_indices=rows % 3, **options)


def _others(rng, dtype):
    k = pick(rng, 64, 1400)
    w, keep = normal(rng, dtype, 70, k), rng.random((-(-k // 32), 3)) < 0.7
    complex_w = (normal(rng, np.float32, k, 9) * (1 + 2j)).astype(np.complex64)
    return k, pick(
        rng,
        lambda x, _: sk.block_masked_mm(x, w.T, 32, mask_rhs=keep),
        lambda x, _: sk.matmul(w, x.T).T,
        lambda x, _: sk.matmul(x[:, None], w.T),
        lambda x, _: sk.matmul(x.astype(np.complex64), complex_w).view(np.float32),
    )


def _folded(rng, dtype):
    k = width(rng)
    w = normal(rng, dtype, pick(rng, 7, 1500), k)
    if rng.random() < 0.5:
        return k, lambda x, _: sk.matmul_reduce(x, w.T, np.add, 0, prologue=sk.math.tanh)
    return k, lambda x, rows: sk.linear_cross_entropy(x, w, rows % 7, reduction="none")


def _rows(rng, dtype):
    k = pick(rng, 2, 5, width(rng), 70_001, 150_000)
    w = normal(rng, dtype, k)
    return k, pick(
        rng,
        lambda x, _: sk.sum(x, -1),
        lambda x, _: sk.var(x, -1),
        lambda x, _: sk.logsumexp(x, -1),
        lambda x, _: sk.softmax(x, -1),
        lambda x, _: sk.rms_norm(x, w, 1e-5),
        lambda x, _: sk.layer_norm(x, w, w, 1e-5),
        lambda x, rows: sk.cross_entropy(x, rows % k),
    )


def _in_order(rng, dtype):
    def step(h, x):
        h = sk.math.tanh(h * 0.9 + x) - sk.math.mean(h * x)
        return h, sk.math.sum(h)

    size = pick(rng, 4, 34)
    return 6 * size, pick(
        rng,
        lambda x, rows: sk.rope(x.reshape(len(x), 6, size), size, base=1e4, offset=rows),
        lambda x, _: sk.recurrence(step, x.reshape(len(x), 6, size), 0, axis=1, row_axis=2)[0],
    )


def _delta(rng, dtype):
    size, steps = pick(rng, 16, 64), pick(rng, 1, 70)

    def layer(x, _):
        q, k, v = (x.reshape(len(x), 3, steps, 1, size)[:, at] for at in range(3))
        gates = sk.math.sigmoid(v[..., 0])
        return sk.gated_delta_update(q, sk.map(lambda y: y / size, k), v, gates, gates)[0]

    return 3 * steps * size, layer


def _program(rng, dtype):
    k = pick(rng, 32, 96)
    w, gain = normal(rng, dtype, k, k), normal(rng, dtype, k)

    @sk.compile
    def layer(x, _):
        h = x * gain + sk.sum(x * x, -1, keepdims=True) * 0.01
        h = sk.rms_norm(h + gain * gain, gain, 1e-5) * 0.3
        return x * 0.7 + sk.math.silu(h @ w.T) * (h @ w) + h

    return k, layer


CALLS = {x.__name__[1:]: x for x in (_matmul, _quantized, _experts, _others, _folded)}
CALLS |= {x.__name__[1:]: x for x in (_rows, _in_order, _delta, _program)}


def assert_same_bits(got, want):
    assert np.isfinite(want.astype(np.float64)).any()
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_array_equal(*(x.copy().view(f"u{x.itemsize}") for x in (got, want)))


def check_rows(name, rng):
    dtype = pick(rng, *FLOATS)
    length, function = CALLS[name](rng, dtype)
    count = pick(rng, 9, 33) if length > 5000 else pick(rng, 9, 70, 300)
    x, rows = normal(rng, dtype, count, length), np.arange(count)
    with sk.batch_invariant():
        whole = function(np.asfortranarray(x) if rng.random() < 0.2 else x, rows)
        for size in (1, pick(rng, 2, 8)):
            own = rng.choice(count, size)
            assert_same_bits(function(x[own], rows[own]), whole[own])


def _softcap(score, b, h, i, j):
    return 2 * sk.math.tanh(score / 2) + (h + 1) * 0.01 * (j - i)


def check_attention(rng):
    """A prompt, against its chunks, its steps, padded batches, and packed and paged ones."""
    dtype, size, length = pick(rng, *FLOATS), pick(rng, 24, 64), pick(rng, 40, 200, 700, 2900)
    key_heads, group = pick(rng, 1, 2), pick(rng, 1, 3)
    q = normal(rng, dtype, 2, key_heads * group, length, size)
    k, v = normal(rng, dtype, 2, 2, key_heads, length, size)
    sinks = {"sinks": normal(rng, np.float32, key_heads * group)}
    options = pick(rng, {}, {"window_size": 90}, sinks, {"score_mod": _softcap})
    options |= {"mask": "causal", "return_lse": True}

    with sk.batch_invariant():
        whole = sk.scaled_dot_product_attention(q[:1], k[:1], v[:1], **options)
        for count in (1, pick(rng, 2, 5), 33):
            stop = int(rng.integers(count, length + 1))
            own, given = slice(stop - count, stop), {"query_offset": stop - count}
            alone = q[:1, :, own], k[:1, :, :stop], v[:1, :, :stop]
            lengths = np.array([stop, length])
            padded = {"key_lengths": lengths, "query_offset": lengths - count}
            for found in (
                sk.scaled_dot_product_attention(*alone, **options | given),
                sk.scaled_dot_product_attention(q[:, :, own], k, v, **options | padded),
                _paged(rng, q, k, v, own, options),
            ):
                for got, want in zip(found, whole, strict=True):
                    assert_same_bits(got[0], want[0, :, own])


def _paged(rng, q, k, v, own, options):
    """After the second sequence's whole prompt."""
    length, page = k.shape[2], 4
    table = rng.permutation(2 * length // page).reshape(2, -1)
    pools = np.empty((2, table.size, page, *k.shape[1::2]), k.dtype)
    for pool, x in zip(pools, (k, v), strict=True):
        pool[table] = x[::-1].swapaxes(1, 2).reshape(*table.shape, *pool.shape[1:])
    packed = np.concatenate([q[1], q[0, :, own]], 1).swapaxes(0, 1)
    paging = {"seqused_k": np.array([length, own.stop]), "block_table": table}
    bounds = np.array([0, length, len(packed)])
    out, lse = sk.varlen_attn(packed, *pools, bounds, **paging, **options)
    return out[None, length:].swapaxes(1, 2), lse[None, :, length:]
