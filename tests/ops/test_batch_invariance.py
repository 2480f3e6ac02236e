"""Under `batch_invariant`, some rows of a call have the bits of a call on those alone."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.invariance import CALLS, check_attention, check_rows

import steelkit as sk
from steelkit import _backends
from steelkit._frameworks.numpy import NUMPY
from steelkit._ir.dtypes import DType
from steelkit._ir.library import Device
from steelkit._ir.view import View
from steelkit._ops.lowering import lower_for_backend
from steelkit._ops.op import Call
from steelkit._ops.products.ops import Matmul

drawn = settings(max_examples=2, derandomize=True, deadline=None, database=None)
X, W = np.random.default_rng(0).standard_normal((2, 70, 2000), np.float32)


@pytest.mark.parametrize("name", CALLS)
@drawn
@given(seed=st.integers(0, 2**32))
def test_rows(name, seed):
    check_rows(name, np.random.default_rng(seed))


@drawn
@given(seed=st.integers(0, 2**32))
def test_attention(seed):
    check_attention(np.random.default_rng(seed))


def product(x, w):
    return sk.matmul(x, w.T)


def keeps_its_bits(function, array=np.asarray):
    return np.array_equal(function(array(X[:1]), array(W)), function(array(X), array(W))[:1])


def test_it_is_as_accurate():
    """Chunks of some hundred terms are added one after another."""
    with sk.batch_invariant():
        found = product(X[:1], W)
    bound = 2000**0.5 * 2**-24 * (abs(X[:1]) @ abs(W.T))
    assert (abs(found - X[:1].astype(float) @ W.T.astype(float)) <= bound).all()


@pytest.mark.parametrize("around", ["nothing", "sk.compile", "torch.compile", "jax.jit", "mlx"])
def test_no_cache_outlasts_the_setting(around):
    function, array = product, np.asarray
    if around == "sk.compile":
        function = sk.compile(product)
    elif around == "torch.compile":
        function, array = torch.compile(product, backend="aot_eager"), torch.tensor
    elif around == "jax.jit":
        function = pytest.importorskip("jax").jit(product)
    elif around == "mlx":
        array = pytest.importorskip("mlx.core").array
    assert not keeps_its_bits(function, array)
    with sk.batch_invariant():
        assert keeps_its_bits(function, array)
    assert not keeps_its_bits(function, array)


@pytest.mark.parametrize("around", ["sk.compile", "jax.jit"])
def test_the_setting_inside_a_traced_function(around):
    wrap = sk.compile if around == "sk.compile" else pytest.importorskip("jax").jit
    assert keeps_its_bits(wrap(sk.batch_invariant()(product)))


def test_a_backward_pass_after_it_finds_the_same_scores():
    """They are so large that another rounding would change a weight many times over."""
    q, k = (torch.tensor(x[:, :64] * 1e4)[None, None] for x in (X[:1], W))
    v = torch.ones(1, 1, 70, 8, requires_grad=True)
    with sk.batch_invariant():
        out = sk.scaled_dot_product_attention(q, k, v)
    assert torch.autograd.grad(out.sum(), v)[0].sum() == 8


def test_it_holds_for_its_thread_and_nests():
    with sk.batch_invariant(), ThreadPoolExecutor(1) as other:
        with pytest.raises(KeyError), sk.batch_invariant():
            raise KeyError
        assert keeps_its_bits(product)
        assert not other.submit(keeps_its_bits, product).result()


def test_the_variable_holds_for_every_thread():
    program = """if True:
        import concurrent.futures as c, numpy as np, steelkit as sk
        x = np.random.default_rng(0).standard_normal((70, 2000), np.float32)
        one, many = c.ThreadPoolExecutor().map(sk.matmul, (x[:1], x), (x.T, x.T))
        assert np.array_equal(one, many[:1])"""
    setting = os.environ | {"STEELKIT_BATCH_INVARIANT": "1"}
    subprocess.run([sys.executable, "-c", program], env=setting, check=True)


def test_a_gpu_refuses():
    builder = lower_for_backend(
        Call(Matmul(None), [View.contiguous(at, DType.float32, (4, 4)) for at in (0, 1)]), NUMPY
    )
    with sk.batch_invariant(), pytest.raises(ValueError, match="kept only on a CPU"):
        _backends.prepare(builder.problems, [], NUMPY, Device("cuda"))
