"""One Program's plan serves a class of shapes, and no result depends on the shapes before it."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from support.calls import CALLS
from support.numerics import assert_same_bits, sample

import steelkit as sk
from steelkit._frameworks import plain, signatures
from steelkit._runtime import cache, program
from steelkit._runtime.cache import Cache

attention = sk.scaled_dot_product_attention


def forget_every_call(monkeypatch):
    monkeypatch.setattr(program, "_programs", Cache())
    monkeypatch.setattr(plain, "_pullbacks", Cache())


@pytest.fixture
def classes(monkeypatch):
    """The sizes that have begun a class."""
    begun, generalise = [], signatures.generalise
    forget_every_call(monkeypatch)
    monkeypatch.setattr(signatures, "generalise", lambda f, x: begun.append(x) or generalise(f, x))
    return begun


def _experts(x):
    return torch.arange(len(x)) % 3


def _packed(x, *experts):
    return sk.quantize(x.detach()[:12].reshape(*experts, -1, 32), 32)


def _scaled_by_rows(x):
    a, scales = x.detach().to(torch.float8_e4m3fn), x.detach()[:, :1]
    options = {"epilogue": np.add, "operands": (x[:, :12],), "dtype": torch.float32}
    return sk.scaled_mm(a, a[:12].T, scales, scales[:12].T, **options)


def _with_a_table(x):
    def score_mod(score, b, h, i, j, table):
        return score + table[j, 0]

    return attention(*[x[None, None]] * 3, score_mod=score_mod, operands=(x,))


ON_TENSORS = CALLS | {
    "prod": lambda x: sk.prod(x, 0),
    "cumprod": lambda x: sk.cumprod(x, 0, inclusive=False),
    "max": lambda x: sk.max(x, 0),
    "recurrence": lambda x: sk.scan(
        lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (x, x), (1, 0), 0
    )[1],
    "gather_mm": lambda x: sk.gather_mm(x[:, None], x[:3, :, None], None, _experts(x)),
    "gather_qmm": lambda x: sk.gather_qmm(
        x[:, None], *_packed(x, 3), None, _experts(x), group_size=32
    ),
    "segmented_mm": lambda x: sk.segmented_mm(x.T, x, torch.tensor([[0, 5], [5, len(x)]])),
    "quantized_matmul": lambda x: sk.quantized_matmul(x, *_packed(x), group_size=32),
    "dequantize": lambda x: sk.dequantize(*sk.quantize(x, 32), group_size=32),
    "int8 precision": lambda x: sk.quantized_matmul(x, *_packed(x), True, 32, precision="int8"),
    "qqmm": lambda x: sk.qqmm(x, x[:12], mode="mxfp4"),
    "scaled_mm": _scaled_by_rows,
    "trained bias": lambda x: attention(*[x[None, None]] * 3, mask=x @ x.T),
    "trained table": _with_a_table,
    "offset and window": lambda x: attention(
        x[None, None, :1], *[x[None, None]] * 2, query_offset=len(x) - 9, window_size=len(x) // 2
    ),
}
each_call = pytest.mark.parametrize("call", ON_TENSORS.values(), ids=ON_TENSORS)


def both_passes(call, values, length):
    x = torch.from_numpy(values[:length]).requires_grad_()
    out = call(x)
    return out.detach().numpy(), torch.autograd.grad(out, x, out.detach())[0].numpy()


@each_call
def test_new_lengths_are_not_planned_in_either_pass(rng, classes, call):
    values = sample(rng, (200, 32))
    both_passes(call, values, 161)
    begun = len(classes)
    for length in range(162, 191):
        both_passes(call, values, length)
    assert 0 < begun == len(classes)


@each_call
def test_earlier_shapes_change_no_bit(rng, monkeypatch, call):
    values, lengths = sample(rng, (700, 32)), [700, 33, 130, 17, 511, 64, 97, 256]
    forget_every_call(monkeypatch)
    in_turn = [both_passes(call, values, length) for length in lengths]
    for length, found in zip(lengths[1:], in_turn[1:], strict=True):
        forget_every_call(monkeypatch)
        for pair in zip(found, both_passes(call, values, length), strict=True):
            assert_same_bits(*pair)


@pytest.mark.every_library
def test_each_library_has_classes(backend, classes):
    for length in range(20, 26):
        assert backend.run(sk.sum, np.ones((length, 40), np.float32), 0)[0] == length
    assert 0 < len(classes) <= 2


def test_a_known_class_still_refuses_bad_sizes(classes):
    x = np.ones((40, 40), np.float32)
    sk.matmul(x[:30, :20], x[:20])
    with pytest.raises(ValueError, match=r"matmul: cannot multiply shapes \(30, 20\) and \(21, 40"):
        sk.matmul(x[:30, :20], x[:21])
    sk.cumsum(x[:20], 1, out=np.empty((20, 40), np.float32))
    with pytest.raises(ValueError, match="share memory"):
        sk.cumsum(x[:20], 1, out=as_strided(x.copy(), (20, 40), (80, 4)))


def test_a_known_class_still_copies_an_input_that_out_overlaps(rng):
    for length in (50, 60, 70):
        x = sample(rng, (length + 1,))
        expected = sk.cumsum(x[:-1].copy())
        assert_same_bits(sk.cumsum(x[:-1], out=x[1:]), expected)


def test_strides_that_split_elements_are_in_no_class(rng):
    memory = rng.integers(0, 2, 4000).astype(np.uint8)
    for stride in (80, 84, 82, 83):
        x = np.ndarray((20, 20), np.int32, memory, 0, (stride, 4))
        assert_same_bits(sk.sum(x, 1), x.sum(1))


def test_an_error_from_a_kernel_has_the_sizes_of_its_own_call():
    a = np.ones((2, 1, 4), np.float32)
    for experts in (5, 6):
        with pytest.raises(ValueError, match=f"with {experts} matrices .* 0 to {experts - 1}$"):
            sk.gather_mm(a, np.ones((experts, 4, 4), np.float32), None, [0, 9])


def test_classes_go_one_at_a_time(monkeypatch, classes):
    monkeypatch.setattr(cache, "MAX_CLASSES", 3)
    x, axes = np.ones((30, 30, 30), np.float32), [0, 1, 2, None]
    for rows, chosen in ((20, axes), (21, axes[1:])):
        for axis in chosen:
            sk.sum(x[:rows], axis)
        assert len(classes) == 4
    sk.sum(x[:21], axes[0])
    assert len(classes) == 5


def test_sizes_whose_product_is_beyond_int64_are_planned_alone():
    for rows in (1 << 40, 1 << 41):
        a, b = (torch.ones(1, 1).expand(shape) for shape in ((0, 1 << 30), (1 << 30, rows >> 10)))
        assert sk.matmul(a, b).shape == (0, rows >> 10)
    q = np.ones((1, 1, 2, 8), np.float32)
    for offset in (1 << 62, (1 << 63) - 1, 1 << 80):
        assert_same_bits(attention(q, q, q, mask="causal", query_offset=offset), q)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.uint8, torch.int8])
def test_a_tensor_that_only_looks_like_an_earlier_one_is_told_apart(dtype):
    x = (torch.arange(6) * (1j if dtype.is_complex else 1)).to(dtype)
    assert sk.sum(x) == x.sum()
    assert sk.sum(lazy := x.conj() if dtype.is_complex else torch._neg_view(x)) == lazy.sum()
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        sk.sum(freed)
    with pytest.raises(TypeError, match="sparse"):
        sk.sum(x.to_sparse())
    if dtype.itemsize == 1:
        with pytest.raises((TypeError, ValueError), match="int4"):
            sk.sum(x.view(torch.int4 if dtype.is_signed else torch.uint4))


def test_too_many_axes_are_refused_after_a_call_with_the_most():
    assert sk.sum(torch.ones([1] * 64)) == 1
    with pytest.raises(ValueError, match="65 axes"):
        sk.sum(torch.ones([1] * 65))
