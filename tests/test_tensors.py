"""What a PyTorch tensor can be beyond its memory: negated, recorded or freed."""

import pytest
import torch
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
