"""Each rule of fusion: what it joins, and that the results stay those of the separate calls."""

import numpy as np
import pytest
from support.programs import assert_same, run_both

import steelkit as sk
from steelkit._frameworks.compiler import replay
from steelkit._runtime import fusion

relu = sk.math.relu


@pytest.fixture
def kernels(monkeypatch):
    """The kinds of the Problems that the last program was fused into, before any GPU's rules."""
    found = []

    def fuse(*given):
        nodes = fusion.fuse(*given)
        found[:] = [str(node).partition(":")[0] for node in nodes]
        return nodes

    monkeypatch.setattr(replay, "fuse", fuse)
    return found


def _gated(x, w):
    return x + (relu(x @ w) * (x @ w.T)) @ w


def _residual(x, w):
    x = x * 2
    x += x @ w
    return x


def _by_rows(x, w):
    total = x + w[0]
    return total, total - sk.math.max(total) * 2


def _write_between(x, w):
    y = x * 2
    x[0] = 1
    return y + x


def _repeated_after_a_write(x, w):
    before = sk.cumsum(x, 1)
    x[0] = 1
    return before + sk.cumsum(x, 1)


CASES = {
    "maps": (lambda x, w: relu(x + 1) * (x - w[0]), ["map"]),
    "maps across a reshape": (lambda x, w: (x * 2).reshape(6, 2, 4).mT + w[0, :2], ["map"]),
    "a small map stays apart": (lambda x, w: x + relu(w[0]), ["map", "map"]),
    "a map that is read in part": (lambda x, w: (x * 2)[1:] + 1, ["map", "map"]),
    "a map that is read two ways": (lambda x, w: (y := w * 2) + y.T, ["map", "map"]),
    "an epilogue": (lambda x, w: relu(x @ w + w[0]).astype(np.float16), ["product"]),
    "two results": (lambda x, w: (y := x @ w, y > 0), ["product"]),
    "a gated layer": (_gated, ["product"] * 3),
    "in place": (_residual, ["map", "product"]),
    "a transposed operand": (lambda x, w: w @ w + w.T, ["product", "map"]),
    "around rows": (_by_rows, ["row"]),
    "before a reduction": (lambda x, w: sk.sum(x * w[:6], axis=0), ["reduce"]),
    "repeats": (lambda x, w: sk.cumsum(x, 1) * sk.cumsum(x, 1), ["scan", "map"]),
    "unused work": (lambda x, w: (x @ w, -x)[1], ["map"]),
    "a write between": (_write_between, None),
    "a repeat after a write": (_repeated_after_a_write, None),
}


@pytest.mark.parametrize("name", CASES)
def test_rule(backend, rng, kernels, name):
    """Small integers are exact in any order."""
    (function, wanted), x = CASES[name], rng.integers(-3, 4, (14, 8)).astype(np.float32)
    assert_same(*run_both(backend, function, x[:6], x[6:]))
    assert wanted is None or backend.uses_triton or kernels == wanted


@pytest.mark.parametrize("tokens", [1, 5])
def test_rope_writes_to_a_cache_with_one_table(backend, rng, kernels, tokens):
    def function(cache, x, at):
        for layer in range(2):
            turned = sk.rope(x[layer, :, :, None], 8, base=100.0, offset=at)
            cache[layer][at] = turned[:, :, 0]

    x, cache = rng.standard_normal((2, tokens, 3, 8)), np.zeros((2, 9, 3, 8))
    found, wanted = run_both(backend, function, cache, x, rng.permutation(9)[:tokens])
    np.testing.assert_allclose(found[0], wanted[0], atol=1e-14)
    rows = "map" if tokens == 1 else "reduce"
    assert backend.uses_triton or kernels == ["map", "target", rows, *["write by index"] * 2]


def test_a_rounding_to_a_half_is_kept(backend):
    x = np.array([1 + 2**-12, 3e5], np.float32)
    found = backend.run(sk.compile(lambda x: x.astype(np.float16).astype(np.float32) - 1), x)
    assert found.tolist() == [0, np.inf]


def test_a_write_does_not_pass_a_call_that_raises():
    @sk.compile
    def function(x, at):
        y = x + 1
        picked = y[at]
        x[...] = y * 0
        return picked

    with pytest.raises(ValueError, match="has 9 at position 0"):
        function(x := np.ones(3), np.array([9]))
    assert x.tolist() == [1, 1, 1]


def test_debugging_shows_what_was_fused(monkeypatch, capsys):
    monkeypatch.setenv("STEELKIT_DEBUG", "1")
    sk.compile(lambda x: sk.rms_norm(relu(x @ x), None, 0.1))(np.ones((2, 2)))
    wanted = "fused 3 problems into 2:\n  product: matmul, map\n  row: rms_norm\n"
    assert wanted in capsys.readouterr().err
