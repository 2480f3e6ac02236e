"""A decoder's layers as a compiled function, in the ways that users write them."""

import steelkit as sk


def shapes_of(width, hidden, head, is_joined):
    """Of a layer's matrices. It has four query heads, and two of keys."""
    if is_joined:
        return [(8 * head, width), (width, 4 * head), (2 * hidden, width), (width, hidden)]
    inner = [(4 * head, width), (2 * head, width), (2 * head, width), (width, 4 * head)]
    return [*inner, (hidden, width), (hidden, width), (width, hidden)]


def linear(x, w):
    return sk.quantized_matmul(x, *w) if isinstance(w, tuple) else sk.matmul(x, w.T)


def _gated(gate, up):
    return sk.math.silu(gate) * up


def decode(x, gain, layers, caches, positions, slots, bounds, lengths, table):
    count, head = len(x), caches[0][0].shape[-1]
    for weights, (keys, values) in zip(layers, caches, strict=True):
        h, is_joined = sk.rms_norm(x, gain, 1e-5), len(weights) == 4
        if is_joined:
            heads = linear(h, weights[0]).reshape(count, -1, head)
            q, k, v = heads[:, :4], heads[:, 4:6], heads[:, 6:]
        else:
            q, k, v = (linear(h, w).reshape(count, -1, head) for w in weights[:3])
        q, k = (sk.rope(y[:, :, None], head, base=1e4, offset=positions)[:, :, 0] for y in (q, k))
        keys.reshape(-1, 2, head)[slots] = k
        values.reshape(-1, 2, head)[slots] = v
        h = sk.varlen_attn(
            q, keys, values, bounds, seqused_k=lengths, block_table=table, mask="causal"
        )
        x = x + linear(h.reshape(count, -1), weights[1 if is_joined else 3])
        h = sk.rms_norm(x, gain, 1e-5)
        if is_joined:
            both = linear(h, weights[2]).reshape(count, 2, -1)
            gate, up = both[:, 0], both[:, 1]
        else:
            gate, up = (linear(h, w) for w in weights[4:6])
        x = x + linear(sk.map(_gated, gate, up, dtype=x.dtype), weights[-1])
    return x
