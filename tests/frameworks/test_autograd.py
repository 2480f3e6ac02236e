"""steelkit inside PyTorch's autograd: what is saved, what is refused, and what always holds."""

import operator

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.calls import CALLS
from support.numerics import assert_same_bits, sample
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import steelkit as sk
from steelkit._ir.dtypes import DType
from steelkit._ir.layouts import is_one_to_one, relocate
from steelkit._ir.view import View


def leaf(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).requires_grad_()


def gelu_layer(x, w, bias):
    return sk.matmul(x, w.T, epilogue=lambda y, c: sk.math.gelu(y + c), operands=(bias,))


def recurrence(a, b):
    def step(x, y):
        return x[0] * y[0], x[1] * y[0] + y[1]

    return sk.scan(step, (a, b), (1, 0), 0, epilogue=lambda gain, h: h)


@pytest.mark.gradients
@pytest.mark.tensors
@pytest.mark.large
@pytest.mark.parametrize("name", ["matmul", "block_masked_mm", "softmax", "scan", "prefill"])
def test_recording_changes_no_bit_and_gradients_have_the_same_every_time(backend, rng, name):
    x, threads = sample(rng, (700, 24)), sk.get_num_threads()
    recorded = CALLS[name](backend.array(x).requires_grad_())
    assert_same_bits(backend.numpy(recorded.detach()), backend.run(CALLS[name], x))
    g = sample(rng, tuple(recorded.shape))
    [first] = backend.gradients(CALLS[name], (x,), g)
    try:
        for count in (1, 3):
            sk.set_num_threads(count)
            assert_same_bits(*backend.gradients(CALLS[name], (x,), g), first)
    finally:
        sk.set_num_threads(threads)


@pytest.mark.parametrize(
    ("function", "shapes", "saved"),
    [
        (sk.sum, [(3, 4)], []),
        (sk.cumsum, [(3, 4)], []),
        (sk.softmax, [(3, 4)], [(3, 4)]),
        (sk.addmm, [(5,), (3, 4), (4, 5)], [(3, 4), (4, 5)]),
        (lambda a, b: sk.matmul(a, b.detach()), [(3, 4), (4, 5)], [(4, 5)]),
        (gelu_layer, [(3, 4), (5, 4), (5,)], [(3, 4), (4, 5), (5,), (3, 5)]),
        (recurrence, [(9, 4), (9, 4)], [(9, 4), (9, 4)]),
    ],
)
def test_only_what_the_backward_pass_reads_is_saved(function, shapes, saved):
    found = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: found.append(x.shape), lambda x: x):
        function(*(leaf(*shape) for shape in shapes))
    assert found == saved


def test_a_result_may_be_changed_in_place_unless_it_was_saved():
    x = leaf(1024, 1024)  # large enough to lie in NumPy's memory
    sk.cumsum(x, 1).mul_(2)[:, -1].sum().backward()
    assert (x.grad == 2).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        sk.softmax(x, 1).mul_(2).sum().backward()


def test_a_gradient_lies_in_memory_like_its_input():
    x, w = leaf(3, 4), leaf(5, 4).T
    assert [g.stride() for g in torch.autograd.grad(sk.matmul(x, w).sum(), (x, w))] == [
        (4, 1),
        (1, 4),
    ]


def test_saved_tensors_may_be_computed_again_or_come_back_in_another_layout():
    inputs = leaf(3, 4), leaf(5, 4), leaf(5)

    def model(*inputs):
        return sk.softmax(gelu_layer(*inputs), 1)[:, 0].sum()

    want = torch.autograd.grad(model(*inputs), inputs)
    losses = [checkpoint(model, *inputs, use_reentrant=False)]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.t().contiguous(), torch.t):
        losses.append(model(*inputs))
    for loss in losses:
        torch.testing.assert_close(torch.autograd.grad(loss, inputs), want)


def test_lists_numbers_integers_and_negated_tensors_go_with_one_that_needs_a_gradient():
    x = torch.tensor([1 + 2j, 3 + 4j], requires_grad=True)
    operands = 2, torch.tensor([5], dtype=torch.int8)
    product = sk.matmul(
        x.conj().imag, [[1.0], [10.0]], epilogue=lambda y, m, n: y * m * n, operands=operands
    )
    assert torch.autograd.grad(product.sum(), x)[0].tolist() == [-10j, -100j]


def test_a_result_that_is_no_float_has_no_gradient():
    x = leaf(4)
    assert not sk.any(x).requires_grad
    total, count = sk.reduce(
        lambda x, y: (x[0] + y[0], x[1] + y[1]), x, (0, 0), prologue=lambda v: (v, 1)
    )
    assert not count.requires_grad
    assert torch.autograd.grad(total / count, x)[0].tolist() == [0.25] * 4


def test_out_is_refused():
    x, plain = leaf(2, 2), torch.ones(2, 2)
    for call in (
        lambda: sk.matmul(plain, plain, out=x),
        lambda: sk.matmul(plain, plain, epilogue=operator.add, operands=(x,), out=plain),
    ):
        with pytest.raises(ValueError, match=r"matmul: out=.*needs a gradient"):
            call()
    assert (plain == 1).all()
    with torch.no_grad():
        assert sk.matmul(plain, plain, out=x).tolist() == [[2, 2], [2, 2]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from within forward_ad
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_forward_mode_is_refused(needs_gradient):
    x = torch.ones(2, requires_grad=needs_gradient)
    assert sk.sum(x) == 2
    with forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode"):
        sk.sum(forward_ad.make_dual(x, x))


def test_functional_gradients_nest_and_mix_with_backward():
    x, w = torch.tensor([1.0, 2.0, 3.0]), torch.tensor(2.0, requires_grad=True)

    def cubes(x):
        product = sk.matmul(x * x, [[1.0]] * 3, epilogue=operator.mul, operands=(w,))
        return sk.reduce(operator.add, (x, w), 0, prologue=lambda x, w: w * x**3) + product[0]

    slope = torch.func.grad(cubes)
    assert slope(x).tolist() == [10, 32, 66]
    assert torch.func.vjp(cubes, x)[1](torch.tensor(1.0))[0].tolist() == [10, 32, 66]
    assert torch.func.grad(lambda x: slope(x).sum())(x).tolist() == [16, 28, 40]
    assert torch.autograd.grad(slope(x).sum(), w)[0] == 54
    assert torch.func.grad(lambda x: (x * sk.sum(x.detach())).sum())(x).tolist() == [6, 6, 6]
    for captured in (w, torch.full((1 << 20,), 2.0)):
        scaled = torch.func.grad(lambda x, c=captured: x.sum() * sk.cumsum(c)[0])
        assert scaled(x).tolist() == [2, 2, 2]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_under_torch_func_is_refused():
    with pytest.raises(ValueError, match=r"prod: .*forward-mode"):
        torch.func.jvp(sk.prod, (torch.ones(2),), (torch.ones(2),))


def test_a_second_derivative_through_attention_is_refused_when_it_is_taken():
    q = leaf(1, 1, 3, 4)
    loss = sk.scaled_dot_product_attention(q, q, q).sum()
    [gradient] = torch.autograd.grad(loss, q, create_graph=True)
    with pytest.raises(ValueError, match="second derivative through attention"):
        gradient.sum().backward()


def test_bad_arguments_get_the_same_error_as_without_a_gradient():
    with pytest.raises(ValueError, match="matmul: cannot multiply shapes"):
        sk.matmul(leaf(2, 3), leaf(2, 3))
    with pytest.raises(ValueError, match="all arrays must be of one library"):
        sk.matmul(leaf(2, 2), np.ones((2, 2)))


def offsets(view):
    grids = np.indices(view.shape, sparse=True)
    return np.broadcast_to(view.offset + sum(map(operator.mul, grids, view.strides)), view.shape)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3).map(tuple), st.data())
def test_a_relocated_view_has_the_same_elements(shape, data):
    whole = View.contiguous(0, DType.float32, shape)
    strides = tuple(data.draw(st.integers(0, 12)) for _ in shape)
    other = View(1, DType.float32, shape, strides)
    assert not is_one_to_one(other) or np.unique(offsets(other)).size == other.size

    flat = View.contiguous(0, DType.float32, (whole.size,))
    view = data.draw(st.sampled_from([whole, flat])).insert_axis(0, 2)
    start = data.draw(st.integers(0, view.shape[-1] - 1))
    view = view.narrow(-1, start, data.draw(st.integers(1, view.shape[-1] - start)))
    found = relocate(view, whole, other)
    assert found or view.rank <= len(shape)
    assert found is None or (offsets(found) == offsets(other).ravel()[offsets(view)]).all()


def test_one_shape_is_recorded_as_each_call_asks():
    """What is cached for one set of wanted gradients, or for none, must not serve another."""
    values = torch.arange(18.0).reshape(2, 3, 3)
    for wanted in [(True, False), (False, False), (False, True), (True, True)] * 2:
        a, b = (x.clone().requires_grad_(needs) for x, needs in zip(values, wanted, strict=True))
        with torch.no_grad():
            assert not sk.matmul(a, b).requires_grad
        out, leaves = sk.matmul(a, b), [x for x in (a, b) if x.requires_grad]
        assert out.requires_grad == any(wanted)
        if leaves:
            found, expected = (torch.autograd.grad(x.sum(), leaves) for x in (out, a @ b))
            assert all(map(torch.equal, found, expected))

    # Inside a transform, the same captured tensors must go the transform's way.
    slope = torch.func.grad(lambda x: x * sk.matmul(a, b).sum())(torch.tensor(1.0))
    assert slope == (a @ b).sum()
