"""What torch.compile must keep of attention: its statistics, and its check of positions."""

import pytest
import torch

import steelkit as sk

IN_DOCUMENT = sk.op(lambda b, h, i, j, documents: documents[i] == documents[j])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def in_documents(q, k, documents, query_offset):
    options = {"mask": IN_DOCUMENT, "operands": (documents,), "query_offset": query_offset}
    return sk.scaled_dot_product_attention(q, k, k, **options)


@pytest.mark.parametrize("return_lse", [False, True])
def test_keys_under_one_large_bias_share_the_gradient(return_lse):
    def attend(q, v, mask):
        results = sk.scaled_dot_product_attention(q, v * 0, v, mask=mask, return_lse=return_lse)
        return results[0] if return_lse else results

    v = torch.ones(1, 1, 64, 8, requires_grad=True)
    compiled(attend)(torch.zeros(1, 1, 1, 8), v, torch.full((64,), -1e9)).sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 1 / 64))


def test_positions_are_checked_whenever_a_graph_runs():
    q, k, documents = torch.randn(1, 2, 4, 8), torch.randn(1, 2, 20, 8), torch.arange(20) // 5
    attend = compiled(in_documents, dynamic=True)
    assert torch.equal(attend(q, k, documents, 16), in_documents(q, k, documents, 16))
    with pytest.raises(ValueError, match="indexed by i, which runs from 17 to 20"):
        attend(q, k, documents, 17)


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_positions_that_depend_on_data_are_checked_only_then():
    def attend(q, k, documents, position):
        return in_documents(q, k, documents, position.item())

    q = torch.randn(1, 2, 4, 8, requires_grad=True)
    arguments = q, torch.randn(1, 2, 20, 8), torch.arange(20) // 5
    got, want = (f(*arguments, torch.tensor(3)) for f in (compiled(attend), attend))
    assert torch.equal(got, want)
    assert torch.equal(*(torch.autograd.grad(out.sum(), q)[0] for out in (got, want)))
    with pytest.raises(ValueError, match="indexed by i, which runs from 17 to 20"):
        compiled(attend)(*arguments, torch.tensor(17))
