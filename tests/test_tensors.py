"""What a PyTorch tensor can be beyond its memory: negated, differentiated, recorded or freed."""

import operator

import pytest
import torch
from calls import CALLS
from numerics import assert_same_bits
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import steelkit as sk


def test_a_lazily_negated_tensor():
    negated = torch.tensor([1 + 2j, 3 + 4j]).conj().imag
    assert negated.is_neg()
    assert sk.cumsum(torch.tensor([1 + 2j, 3 + 4j]).imag).tolist() == [2, 6]
    assert sk.cumsum(negated).tolist() == [-2, -6]
    assert sk.cumsum(torch.ones(2), out=negated).tolist() == [1, 2]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_tensor_that_needs_a_gradient_is_never_detached(call):
    x = torch.ones(37, 24, requires_grad=True)
    with torch.no_grad():
        assert_same_bits(call(x).numpy(), call(x.detach()).numpy())
    with pytest.raises(ValueError, match=r"needs a gradient.*no_grad"):
        call(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from within forward_ad
def test_nor_is_an_operand_a_mask_out_or_a_dual_tensor():
    x, leaf = torch.ones(1, 1, 2, 2), torch.ones(1, 1, 2, 2, requires_grad=True)
    with forward_ad.dual_level():
        for call in [
            lambda: sk.matmul(x, x, epilogue=operator.add, operands=(leaf,)),
            lambda: sk.scaled_dot_product_attention(x, x, x, mask=leaf),
            lambda: sk.matmul(x, x, out=leaf),
            lambda: sk.sum(forward_ad.make_dual(x, x)),
        ]:
            with pytest.raises(ValueError, match="needs a gradient"):
                call()


def test_inference_mode():
    with torch.inference_mode():
        x = torch.ones(3)
        assert sk.cumsum(x, out=torch.empty(3)).tolist() == [1, 2, 3]


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad])
def test_functional_transforms_are_refused(transform):
    with pytest.raises(TypeError, match="wrapped tensors are not supported"):
        transform(sk.sum)(torch.ones(2, 2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("record", [torch.jit.trace, lambda f, x: make_fx(f)(x)], ids=["jit", "fx"])
def test_a_recording_which_would_miss_the_kernel_is_refused(record):
    assert sk.sum(torch.ones(2)) == 2
    with pytest.raises(ValueError, match="cannot record steelkit's kernels"):
        record(lambda x: sk.sum(x), torch.ones(2))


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
