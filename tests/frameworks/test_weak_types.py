"""JAX's weakly typed arrays promote as Python numbers do, eagerly and under its transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.backends import swept
from support.numerics import assert_same_bits

import steelkit as sk

WORDS = np.full((2, 8), 0x11111111, np.uint32)

# Each takes two arrays of shape (2, 2).
PRODUCTS = {
    "matmul": sk.matmul,
    "addmm": lambda a, b: sk.addmm(b, a, b),
    "block_masked_mm": lambda a, b: sk.block_masked_mm(a, b, 32, mask_out=[[True]]),
    "gather_mm": lambda a, b: sk.gather_mm(a[None], b[None], None, [0]),
    "segmented_mm": lambda a, b: sk.segmented_mm(a, b, [0, 2]),
    "attention": lambda a, b: sk.scaled_dot_product_attention(*(x[None, None] for x in (a, b, b))),
    "dequantize": lambda a, b: sk.dequantize(jnp.asarray(WORDS), a, b, 32),
    "quantized_matmul": lambda a, b: sk.quantized_matmul(
        a, jnp.asarray(WORDS), b, b, transpose=False, group_size=32
    ),
}


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def same(got, want):
    assert_same_bits(np.asarray(got), np.asarray(want))


@pytest.mark.parametrize("x64", [False, swept(True)])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_weak_matrix_takes_the_others_dtype(name, x64):
    function = PRODUCTS[name]
    with jax.enable_x64(x64):
        half, weak = jnp.arange(4, dtype=jnp.bfloat16).reshape(2, 2), jnp.full((2, 2), 2.0)
        strong = weak.astype(jnp.float32)
        assert jax.eval_shape(function, half, strong).dtype == jnp.float32  # and is then cached
        want = function(half, weak.astype(jnp.bfloat16))
        same(function(half, weak), want)
        same(jax.jit(function)(half, weak), want)
        assert jax.eval_shape(function, weak, half).dtype == jnp.bfloat16
        assert jax.eval_shape(function, weak, weak).dtype == weak.dtype


def test_gradients_have_their_inputs_dtypes():
    half, weak = jnp.arange(4, dtype=jnp.bfloat16).reshape(2, 2), jnp.full((2, 2), 2.0)
    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda a, b, f=f: f(a, b).sum(), (0, 1)))(half, weak)
        for f in (sk.matmul, jnp.matmul)
    )
    jax.tree.map(same, ours, theirs)


def test_a_weak_mask_is_not_rounded():
    q, v = jnp.zeros((1, 1, 2, 2), jnp.float16), jnp.ones((1, 1, 2, 2), jnp.float16)
    same(sk.scaled_dot_product_attention(q, q, v, mask=jnp.full((2, 2), -1e9)), v)


def test_a_number_that_jax_would_make_infinite_is_refused():
    with pytest.raises(ValueError, match=r"^matmul: a number does not fit float32"):
        sk.matmul(jnp.ones(2), [1e300, 0.0])
    assert sk.matmul(jnp.ones(2), [np.inf, 0.0]) == np.inf


def decayed(gain, x, start=0.0):
    def compose(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    return sk.scan(compose, (gain, x), (1, 0), 0, initial=(1, start))[1]


@pytest.mark.parametrize("x64", [False, swept(True)])
def test_a_number_means_the_same_to_a_fold_once_jit_has_made_it_an_array(x64):
    def clipped(bound, x):
        return sk.reduce(np.maximum, (bound, x), -128, prologue=np.minimum)

    with jax.enable_x64(x64):
        x, octets = jnp.ones(300, jnp.bfloat16), jnp.arange(5, dtype=jnp.int8)
        want = decayed(0.99, x, 0.5)
        assert want.dtype == jnp.bfloat16
        same(jax.jit(decayed)(0.99, x, 0.5), want)
        same(decayed(jnp.full(300, 0.99), x, 0.5), want)
        for bound in (3, 1000):
            same(jax.jit(clipped)(bound, octets), clipped(bound, octets))


def test_the_gradient_of_a_weak_input_of_a_fold():
    def last(gain, x):
        return decayed(gain, x)[-1].astype(jnp.float32)

    of_gain, of_x = jax.jit(jax.grad(last, (0, 1)))(0.5, jnp.ones(3, jnp.bfloat16))
    same(of_gain, np.float32(2))  # of 1 + gain + gain ** 2
    same(of_x, jnp.array([0.25, 0.5, 1], jnp.bfloat16))
