"""What a PyTorch tensor can be beyond its memory: negated, recorded, freed, zero or a subclass."""

import pytest
import torch
from support.calls import CALLS
from torch.utils.flop_counter import FlopCounterMode

import steelkit as sk


def test_a_lazily_negated_tensor():
    negated = torch.tensor([1 + 2j, 3 + 4j]).conj().imag
    assert negated.is_neg()
    assert sk.cumsum(torch.tensor([1 + 2j, 3 + 4j]).imag).tolist() == [2, 6]
    assert sk.cumsum(negated).tolist() == [-2, -6]
    assert sk.cumsum(torch.ones(2), out=negated).tolist() == [1, 2]


def test_flushing_subnormals_on_one_thread_changes_no_result():
    x = torch.full((4, 1 << 16), 1e-42)
    want = 4 * x[0]
    assert torch.set_flush_denormal(True)
    try:
        got = sk.sum(x, 0)
        assert not (x[0, :4] + x[0, :4]).view(torch.int32).any()  # the caller's mode is back
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(got, want)


def test_inference_mode():
    with torch.inference_mode():
        x = torch.ones(3)
        assert sk.cumsum(x, out=torch.empty(3)).tolist() == [1, 2, 3]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_recording_which_would_miss_the_kernel_is_refused():
    assert sk.sum(torch.ones(2)) == 2
    with pytest.raises(ValueError, match="cannot record steelkit's kernels"):
        torch.jit.trace(lambda x: sk.sum(x), torch.ones(2))


def test_a_mode_that_only_watches_is_no_obstacle():
    with FlopCounterMode(display=False):
        assert sk.sum(torch.ones(2)) == 2


def test_a_tensor_with_no_memory_is_refused():
    x = torch.ones(8)
    tail = x[4:]
    assert sk.sum(tail) == 4
    with pytest.raises(ValueError, match="has no memory"):
        torch.func.functionalize(sk.sum)(tail)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no memory"):
        sk.sum(tail)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "disguise",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
        lambda x: torch.nested.nested_tensor(list(x)),
        lambda x: x.to("meta"),
    ],
    ids=["coo", "csr", "mkldnn", "nested", "meta"],
)
def test_a_tensor_that_is_no_strided_memory_is_not_taken_for_one_seen_before(disguise):
    x = torch.ones(4, 4)
    assert sk.sum(x) == 16
    with pytest.raises((TypeError, ValueError), match=r"dense tensor|is on meta"):
        sk.sum(disguise(x))


def test_an_inference_tensor_is_written_only_in_inference_mode():
    x = torch.ones(3)
    with torch.inference_mode():
        out = torch.zeros(4)
    sk.cumsum(x, out=torch.empty(3))  # the Program is then known
    for target in (out[:3], out[1:]):
        with pytest.raises(ValueError, match=r"^cumsum: out is an inference tensor"):
            sk.cumsum(x, out=target)
    assert not out.any()
    assert sk.sum(out) == 0


def test_out_in_inference_mode_still_tells_autograd():
    weight, saved = torch.ones(3, requires_grad=True), torch.ones(4)
    loss = (weight * saved[1:]).sum()
    with torch.inference_mode():
        sk.cumsum(torch.ones(2), out=saved[:2])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_that_needs_a_gradient_is_written_only_without_autograd():
    leaf = torch.zeros(3, requires_grad=True)
    with torch.no_grad():
        view = leaf[:]
        assert sk.cumsum(torch.ones(3), out=leaf).tolist() == [1, 2, 3]
    for out in (leaf, leaf[:], view, leaf * 1):
        with pytest.raises(ValueError, match="needs a gradient"):
            sk.cumsum(torch.ones(3), out=out)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_result_is_an_ordinary_tensor(dtype):
    x = torch.ones(2, 1 << 20, dtype=dtype)
    got = sk.cumsum(x, 0)
    assert got._base is None
    assert got.data_ptr() % 64 == 0
    assert got.resize_(3, 1 << 20)[:2, -1].tolist() == [1, 2]
    assert got.untyped_storage().resize_(0).nbytes() == 0  # as sharded training frees memory

    sk.cumsum(x.requires_grad_(), 0).mul_(3).sum().backward()
    assert x.grad.resize_(3, 1 << 20)[:2, -1].tolist() == [6, 3]


def test_a_zero_tensor_is_zeros():
    zeros, x = torch._efficientzerotensor((4, 3)), torch.ones(4, 3)
    for given, plain in ((zeros, x), (zeros[1:], x[1:]), (zeros.T, x.T)):
        sk.cumsum(plain, 0)  # the Program for that layout is then known
        assert torch.equal(sk.cumsum(given, 0), 0 * plain)
    assert not sk.matmul(x.T, x, epilogue=lambda y, c: y * c, operands=(zeros[0],)).any()
    with pytest.raises(ValueError, match=r"^cumsum: out is a ZeroTensor"):
        sk.cumsum(x, 0, out=zeros)

    weight = torch.ones(3, 2, requires_grad=True)
    sk.matmul(zeros, weight).sum().backward()
    assert torch.equal(weight.grad, torch.zeros(3, 2))


@pytest.mark.parametrize("how", ["backward", "create_graph", "func", "compiled"])
def test_a_zero_tensor_as_the_gradient(how):
    def loss(x):
        return torch.sgn(sk.cumsum(x, 1)).sum()

    x = torch.ones(2, 3, requires_grad=True)
    if how == "func":
        got = torch.func.grad(loss)(x)
    else:
        run = (
            torch.compile(loss, backend="aot_eager", fullgraph=True) if how == "compiled" else loss
        )
        [got] = torch.autograd.grad(run(x), x, create_graph=how == "create_graph")
    assert torch.equal(got, torch.zeros(2, 3))


def test_a_sparse_gradient():
    x = torch.ones(3, 2, requires_grad=True)
    torch.embedding(sk.cumsum(x, 0), torch.tensor([1, 1]), sparse=True).sum().backward()
    assert x.grad.tolist() == [[2, 2], [2, 2], [0, 0]]


class Tagged(torch.Tensor):
    pass


class MoreTagged(Tagged):
    pass


@pytest.mark.parametrize("call", [CALLS[x] for x in ("addmm", "sum", "decode", "scan")])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_subclass_comes_back(call, needs_gradient):
    x = torch.ones(5, 4, requires_grad=needs_gradient)
    want, got = call(x), call(x.as_subclass(Tagged))
    assert (type(want), type(got), type(call(x))) == (torch.Tensor, Tagged, torch.Tensor)
    assert torch.equal(got, want)
    if needs_gradient:
        ours, plain = (
            torch.autograd.grad(y.as_subclass(torch.Tensor).sum(), x) for y in (got, want)
        )
        assert type(ours[0]) is torch.Tensor
        assert torch.equal(*ours, *plain)


def test_subclasses_follow_pytorchs_rules():
    x = torch.ones(2, 64)
    tagged, more = x.as_subclass(Tagged), x.as_subclass(MoreTagged)
    assert type(sk.matmul(tagged, more.T)) is type(sk.matmul(more, x.T)) is MoreTagged
    assert type(sk.matmul(torch.nn.Parameter(x), x.T)) is torch.Tensor
    assert {*map(type, sk.quantize(tagged))} == {Tagged}
    for out in (torch.empty(2), torch.empty(2).as_subclass(Tagged)):
        assert sk.sum(tagged, 1, out=out) is out
        assert out.tolist() == [64, 64]
    with torch.autocast("cpu"):
        lowered = sk.matmul(tagged, x.T)
    assert (type(lowered), lowered.dtype) == (Tagged, torch.bfloat16)
    compiled = torch.compile(lambda x: sk.sum(x, 1), backend="eager", fullgraph=True)
    assert type(compiled(tagged)) is Tagged


def test_a_subclass_with_a_method_of_its_own_gets_the_call():
    class Metres(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return func.__name__, func(*args, **kwargs or {}).item()

    assert sk.sum(torch.ones(3).as_subclass(Metres)) == ("steelkit_sum", 3)
