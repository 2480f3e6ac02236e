"""Each family on shapes, layouts and options that Hypothesis draws, the same ones in every run."""

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from layouts import PORTABLE, column_major, flipped, poisoned
from ml_dtypes import bfloat16
from numerics import sample
from references import (
    check_attention,
    check_masked,
    check_matmul,
    check_reduction,
    check_scan,
    check_softmax,
    sample_for,
)

# Sizes at and beside the widths of vectors and tiles, or else any.
SIZES = st.sampled_from([1, 2, 15, 16, 17, 31, 32, 33, 64, 65, 129]) | st.integers(0, 100)
BATCHES = st.lists(st.integers(1, 3), max_size=2).map(tuple)


class Draws:
    """Draws the parts of a call. A failure prints each of them."""

    def __init__(self, backend, data):
        self.backend, self.draw = backend, data.draw
        self.rng = np.random.default_rng(0)

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def laid_out(self, x):
        extra = [flipped] if self.backend.library == "numpy" else []
        return self.one_of(*PORTABLE, column_major, *extra)(x)

    def array(self, shape, dtype):
        return self.laid_out(sample(self.rng, shape, dtype))

    def broadcastable(self, shape):
        return tuple(self.one_of(size, size, 1) for size in shape)

    def shape(self):
        """One or two long axes among short ones."""
        sizes = [*self.draw(BATCHES), *self.draw(st.lists(SIZES, min_size=1, max_size=2))]
        return tuple(self.draw(st.permutations(sizes)))


def products(draws):
    batch, (m, n, k) = draws.draw(BATCHES), draws.draw(st.tuples(SIZES, SIZES, SIZES))
    a = draws.array((*draws.broadcastable(batch), m, k), np.float32)
    b = draws.array((*draws.broadcastable(batch), k, n), draws.one_of(np.float32, bfloat16))
    out = draws.laid_out(poisoned((a @ b).shape, np.float32))
    check_matmul(draws.backend, a, b, out=draws.one_of(None, out))


def masked_products(draws):
    batch, (m, n, k) = draws.draw(BATCHES), draws.draw(st.tuples(SIZES, SIZES, SIZES))
    block_size, masks = draws.one_of(32, 64), {}
    for name, sizes in [("mask_out", (m, n)), ("mask_lhs", (m, k)), ("mask_rhs", (k, n))]:
        shape = draws.broadcastable((*batch, *(-(-size // block_size) for size in sizes)))
        mask = draws.rng.choice([0, 1, 1.5, -2], shape).astype(draws.one_of(np.bool, np.float32))
        masks[name] = mask if draws.draw(st.booleans()) else None
    a = draws.array((*batch, m, k), np.float32)
    b = draws.array((*draws.broadcastable(batch), k, n), np.float32)
    check_masked(draws.backend, a, b, block_size, **masks)


def attention(draws):
    batch, key_heads, group = draws.draw(st.tuples(*[st.integers(1, 3)] * 3))
    queries, keys = draws.draw(st.tuples(SIZES, SIZES))
    depth, width = draws.one_of((32, 32), (20, 7))
    dtype, heads = draws.one_of(np.float32, np.float16), key_heads * group
    kept = draws.rng.random(draws.broadcastable((batch, heads, queries, keys))) < 0.8
    masks = {"none": None, "causal": "causal", "bools": kept, "floats": np.where(kept, 1, -np.inf)}
    check_attention(
        draws.backend,
        draws.array((batch, heads, queries, depth), dtype),
        draws.array((batch, key_heads, keys, depth), dtype),
        draws.array((batch, key_heads, keys, width), dtype),
        mask=masks[draws.one_of(*masks)],
        window_size=draws.draw(st.just(-1) | st.integers(1, 100)),
        query_offset=draws.draw(st.none() | st.integers(-40, 140)),
        sinks=sample(draws.rng, heads) if draws.draw(st.booleans()) else None,
        return_lse=True,
    )


def scans(draws):
    shape, name = draws.shape(), draws.one_of("cumsum", "cummax", "logcumsumexp")
    x = draws.laid_out(sample_for(name, draws.rng, shape, draws.one_of(np.float32, np.int8)))
    axis = draws.one_of(*range(len(shape)), None)
    flags = {flag: draws.draw(st.booleans()) for flag in ("reverse", "inclusive")}
    check_scan(draws.backend, name, x, axis, **flags)


def reductions(draws):
    shape, name = draws.shape(), draws.one_of("sum", "prod", "any", "logsumexp", "softmax")
    x = draws.laid_out(sample_for(name, draws.rng, shape, draws.one_of(np.float32, np.int8)))
    axes = tuple(draws.draw(st.lists(st.integers(0, len(shape) - 1), unique=True, min_size=1)))
    if name == "softmax":
        check_softmax(draws.backend, x, axes)
    else:
        check_reduction(draws.backend, name, x, axes, draws.draw(st.booleans()))


@pytest.mark.parametrize("family", [products, masked_products, attention, scans, reductions])
def test_drawn_calls(backend, examples, family):
    # Nearly every example is a new variant for a GPU, and so is each step of shrinking.
    @settings(
        max_examples={"cuda": 3, "interpreter": 10}.get(backend.name, examples(25)),
        phases=[Phase.generate] if backend.name == "cuda" else list(Phase),
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def check(data):
        family(Draws(backend, data))

    check()
