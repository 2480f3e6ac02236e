"""Each path through the plans for attention's backward pass, taken at a small size.

Those on "sm90" run only on a Hopper GPU. The others also run in the interpreter.
"""

import attention_variants as variants
import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.attention_gradients import check_gradients, run_gradients
from support.cuda_plans import on
from support.layouts import shifted, transposed
from support.numerics import assert_close, assert_equal, assert_same_bits, epsilon, sample
from support.references import EXP_EPSILONS, qkv

from steelkit._runtime import program
from steelkit._runtime.cache import Cache

pytestmark = pytest.mark.gradients
large, sweep = pytest.mark.large, pytest.mark.sweep

BOTH_ON_SM90 = ["sm90_attention_gradients"] * 2


def passes(launched):
    return [name for name in launched if name.endswith("attention_gradients")]


def heads(rng, queries, keys, head_dim=64, value_dim=None, dtype=bfloat16):
    return qkv(rng, queries, keys, dtype, 2, 4, 2, head_dim, value_dim)


@on("sm90")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask": "causal"},
        {"mask": "causal", "query_offset": -150},  # whole tiles of queries and of keys see nothing
        {"window_size": 70},
        {"mask": "causal", "window_size": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_every_band(backend, rng, launched, monkeypatch, head_dim, options):
    for queries, keys in [(301, 555), (391, 131), (64, 65)]:
        monkeypatch.setattr(program, "_programs", Cache())  # or two shapes may share a plan
        check_gradients(
            backend, rng, *heads(rng, queries, keys, head_dim), **options, through="both"
        )
    assert passes(launched) == BOTH_ON_SM90 * 3


@on("sm90-wide")
@pytest.mark.parametrize(("head_dim", "value_dim"), [(96, 24), (8, 128)])
@sweep(head_dim=[8])
def test_unequal_head_dims(backend, rng, launched, head_dim, value_dim):
    inputs = heads(rng, 300, 333, head_dim, value_dim, np.float16)
    check_gradients(backend, rng, *inputs, mask="causal", scale=-0.2)
    assert passes(launched) == BOTH_ON_SM90


@on("sm90")
@pytest.mark.parametrize("name", ["ALiBi", "Softcap", "Relative position bias", "Packed documents"])
@sweep(name=["Relative position bias"])
def test_functions_on_the_deepest_heads(backend, rng, launched, name):
    """They leave the fewest registers, and the least shared memory."""
    variant = variants.gallery(2, 4, 400)[name]
    if name == "Softcap":  # NumPy's tanh takes the complex numbers of the reference
        variant |= {"score_mod": lambda score, b, h, i, j, cap: cap * np.tanh(score / cap)}
    check_gradients(backend, rng, *heads(rng, 333, 400, 128), ["q", "k", "v"], **variant)
    assert passes(launched) == BOTH_ON_SM90


@on("sm90")
def test_values_that_many_scores_share(backend, rng, launched):
    """By key for dq, by query for dk and dv, and by distance for both."""

    def mask(b, h, i, j, small, halves, wide):
        return (wide[j] > wide[i]) | (small[j] > small[i])

    def score_mod(score, b, h, i, j, small, halves, wide):
        by_distance = halves[b, j - i] + small[abs(i - j)] * score * 0.125
        return by_distance + halves[b, j] * halves[b, i]

    small = rng.integers(-8, 8, 420).astype(np.int8)
    operands = (small, sample(rng, (2, 433), np.float16), rng.integers(0, 1 << 40, 420))
    options = {"mask": mask, "score_mod": score_mod, "operands": operands}
    check_gradients(backend, rng, *heads(rng, 300, 420, 128), ["q", "k", "v"], **options)
    assert passes(launched) == BOTH_ON_SM90


@on("sm90")
def test_arrays_that_tma_cannot_load_are_copied(backend, rng, launched):
    q, k, v = heads(rng, 200, 328)
    d_out = np.broadcast_to(sample(rng, 64, bfloat16), q.shape)
    check_gradients(backend, rng, shifted(q), transposed(k), v, d_out=d_out, mask="causal")
    assert passes(launched) == BOTH_ON_SM90


@on("sm90", "portable")
def test_a_group_is_split_if_its_keys_make_too_few_tiles(backend, rng, launched):
    inputs = qkv(rng, 64, 70, bfloat16, heads=8, head_dim=8)
    check_gradients(backend, rng, *inputs, mask="causal")
    assert launched[-2:] == ["reduce", "reduce"]


@large
@on("sm90", "tma-wide")
@pytest.mark.parametrize("long_side", ["keys", "queries"])
def test_dead_blocks_are_passed_over(backend, rng, launched, long_side):
    """A gap longer than a kernel looks ahead, and a tile that sees nothing in one head."""
    kept = np.zeros((2, 300, 9000), bool)
    kept[..., :256] = True
    kept[..., 8800:] = rng.random((2, 300, 200)) < 0.5
    kept[1, 128:256] = False
    kept = kept if long_side == "keys" else kept.swapaxes(1, 2).copy()
    q, k, v = qkv(rng, *kept.shape[1:], bfloat16, head_dim=128)
    d_out = sample(rng, q.shape, bfloat16)
    want = check_gradients(backend, rng, q, k, v, d_out=d_out, mask=kept)
    (v if long_side == "keys" else d_out)[:, :, 256:8704] = np.nan
    for name, gradient in run_gradients(backend, q, k, v, d_out, mask=kept).items():
        assert_equal(gradient, want[name])


@large
@on("sm90", "tma")
@pytest.mark.parametrize("size", [300.0, 2e4, 1e12])
def test_huge_scores_give_finite_gradients(backend, rng, launched, size):
    q, k, v = heads(rng, 130, 400)
    d_out = sample(rng, q.shape, bfloat16)
    inputs = (q * bfloat16(size), k * bfloat16(size), v)
    for gradient in run_gradients(backend, *inputs, d_out, scale=0.1).values():
        assert np.isfinite(gradient).all()


@on("sm90")
def test_the_same_bits_whichever_program_draws_a_tile(backend, rng, launched):
    inputs, d_out = heads(rng, 1500, 1500, 128), sample(rng, (2, 4, 1500, 128), bfloat16)
    first, *others = (run_gradients(backend, *inputs, d_out, mask="causal") for _ in range(5))
    for other in others:
        for name, gradient in other.items():
            assert_same_bits(gradient, first[name])
    assert passes(launched) == BOTH_ON_SM90


@large
@on("portable-wide")
@pytest.mark.parametrize(
    ("dtype", "head_dim"), [(bfloat16, 31), (np.float16, 256), (np.float32, 96)]
)
@sweep(head_dim=[256])
def test_the_tiles_of_other_gpus(backend, rng, launched, dtype, head_dim):
    options = variants.relative_bias(sample(rng, (4, 41))) | {"mask": "causal"}
    check_gradients(backend, rng, *heads(rng, 300, 333, head_dim, dtype=dtype), **options)
    assert passes(launched) == ["attention_gradients"] * 4


def test_each_element_of_a_scatter_has_a_scale_of_its_own(backend, launched):
    """With equal scores, each row's lse passes a gradient on to its own element unchanged."""
    q = np.zeros((1, 1, 7, 16), np.float32)
    d_lse = np.float32([1e30, -1.5, 1e-30, 1e-39, np.inf, -np.inf, np.nan])
    options = {"score_mod": lambda s, b, h, i, j, t: s + t[i], "operands": (np.zeros(7, "f4"),)}
    cotangents = (None, d_lse[None, None])
    got = run_gradients(backend, q, q, q, cotangents, [0], **options)[0]
    error = 4 * EXP_EPSILONS * epsilon(np.float32) * abs(d_lse[:4].astype(float)) + 7 * 2.0**-149
    assert_close(got[:4], d_lse[:4], error, np.float32)
    assert_equal(got[4:], d_lse[4:])
