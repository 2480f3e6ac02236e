"""One call for each kind of kernel, for tests of what must hold in all of them."""

import operator

import numpy as np

import steelkit as sk


def _heads(x):
    return x[None, None]


def _masked(a, b, **options):
    return sk.block_masked_mm(a, b, 32, mask_out=[True], mask_rhs=[[1.5]], **options)


def _attention(q, k, mask="causal", **options):
    return sk.scaled_dot_product_attention(_heads(q), _heads(k), _heads(k), mask=mask, **options)


def _attention_with_functions(x):
    return _attention(
        x[:150],
        x,
        mask=lambda b, h, i, j, x: (x[i, 0] > 0) | (abs(i - j) < 40),
        score_mod=lambda s, b, h, i, j, x: s + x[j, 1],
        operands=(x,),
    )


def _recurrent(h, x, y):
    h = sk.math.tanh(h * y + x)
    return h, sk.math.sum(h)


# Each takes a matrix of at most 576 columns. Those with **options also take `out`.
WITH_OUT = {
    "matmul": lambda x, **options: sk.matmul(x.T, x, **options),
    "vector-matrix": lambda x, **options: sk.matmul(x[:, 0], x, **options),
    "matrix-vector": lambda x, **options: sk.matmul(x, x[0], **options),
    "addmm": lambda x, **options: sk.addmm(x[0], x.T, x, **options),
    "block_masked_mm": lambda x, **options: _masked(x.T, x, **options),
    "sum": lambda x, **options: sk.sum(x, **options),
    "sum-columns": lambda x, **options: sk.sum(x, 0, **options),
    "logsumexp-rows": lambda x, **options: sk.logsumexp(x, 1, **options),
    "softmax": lambda x, **options: sk.softmax(x, 1, **options),
    "cumsum": lambda x, **options: sk.cumsum(x, **options),
    "cumsum-columns": lambda x, **options: sk.cumsum(x, 0, **options),
    "cummax-rows": lambda x, **options: sk.cummax(x, 1, **options),
}
CALLS = WITH_OUT | {
    "prefill": lambda x: _attention(x[:150], x),
    "decode": lambda x: _attention(x[:1], x),
    "key lengths": lambda x: _attention(x[:1], x, key_lengths=sk.argmax(x[None, :20, 0], 1) + 1),
    "ragged": lambda x: sk.varlen_attn(*[x[:150, None]] * 3, sk.cummax(sk.argmax(x[:3, :9], 1))),
    "score functions": _attention_with_functions,
    "reduce": lambda x: sk.reduce(operator.add, x, 0, 1, prologue=np.square),
    "map": lambda x: sk.map(lambda x, y: x * sk.math.tanh(y), x, x[0]),
    "layer_norm": lambda x: sk.layer_norm(x, x[0], x[1], 1e-5),
    "rowwise-columns": lambda x: sk.rowwise(lambda x: x - sk.math.mean(x), x, axis=0),
    "cross_entropy": lambda x: sk.cross_entropy(x, sk.argmin(x, 1)),
    "var": lambda x: sk.var(x, 1),
    "rope": lambda x: sk.rope(x, 4, base=100.0, offset=3),
    "two results": lambda x: sk.matmul(x.T, x, epilogue=lambda y: (y + 1, abs(y)))[1],
    "matmul_reduce": lambda x: sk.matmul_reduce(x, x[:300].T, np.add, 0, prologue=abs),
    "linear_cross_entropy": lambda x: sk.linear_cross_entropy(x, x[:300], sk.argmin(x[:, :3], 1)),
    "recurrence": lambda x: sk.recurrence(
        _recurrent, (x[:, :, None], x[:, None, :3]), 0, 0, row_axis=2
    )[0],
    "gated delta": lambda x: sk.gated_delta_update(
        *[x[None, :, None, :16]] * 3, sk.softmax(x, 1)[None, :, :1], None
    )[0],
    "scan": lambda x: sk.scan(operator.add, x, 0, 0, initial=x[0]),
}
