"""Placing arrays on a mesh, and holding a function of them to a formula on the whole arrays.

A placement is written as a word for each dimension of the mesh: the number of the axis that is
sharded, R for replicated or P for a partial sum. A single word stands for all dimensions, so on a
2-D mesh it nests.
"""

import contextlib
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

# This length shards unevenly, and a length of 1 leaves all ranks but the first empty. Shards are
# mostly longer than 16, below which each size is another kernel.
N = 71

# Values are of order 1 to 100, and sums have up to a few hundred terms, in float64.
TOLERANCE = 1e-11
COMPLEX_TOLERANCE = 1e-3  # the same in complex64, on both sides


def on_a_line(*values):
    """A case whose way through a 2-D mesh is that of another."""
    return pytest.param(*values, marks=pytest.mark.line)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def placements(mesh, words):
    named = {"R": Replicate(), "P": Partial()}
    return tuple(named.get(word) or Shard(int(word)) for word in words * (mesh.ndim // len(words)))


def place(mesh, x, words):
    wanted = placements(mesh, words)
    sharded = [Replicate() if each.is_partial() else each for each in wanted]
    shard = distribute_tensor(x.detach(), mesh, sharded, src_data_rank=None).to_local().clone()
    for dim, index in enumerate(mesh.get_coordinate()):
        if wanted[dim].is_partial() and index == 0:  # to cancel all the others but one
            shard *= 2 - mesh.size(dim)
    return DTensor.from_local(shard, mesh, wanted, shape=x.shape, stride=x.contiguous().stride())


@contextlib.contextmanager
def collectives(mesh, expected):
    """Along each dimension of the mesh, just those named in `expected` run, unless that is None."""
    if expected is None:
        yield
        return
    with CommDebugMode() as mode:
        yield
    found = Counter()
    for collective, count in mode.get_comm_counts().items():
        found["_".join(collective.__name__.split("_")[:2])] += count
    assert found == Counter(expected.split() * mesh.ndim)


def assert_matches(got, want):
    """Also, ranks that hold the same part hold the same bits."""
    whole = got.detach().full_tensor()
    bound = COMPLEX_TOLERANCE if want.is_complex() else TOLERANCE
    torch.testing.assert_close(whole, want.detach(), rtol=bound, atol=bound, equal_nan=True)
    own = whole.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    dist.broadcast(first := own.clone(), 0)
    assert torch.equal(own, first)


def check(mesh, ours, formula, arrays, given, result, sends=None, gradients=None, sends_back=None):
    """`given`, `result` and `gradients` have placements: of the arrays, of all results, and of the
    gradients of the floats. `sends` and `sends_back` name the collectives of the two passes.
    """
    leaves = [x.clone().requires_grad_(x.is_floating_point() or x.is_complex()) for x in arrays]
    placed = [
        place(mesh, x, words).requires_grad_(x.requires_grad)
        for x, words in zip(leaves, given.split(), strict=True)
    ]
    with collectives(mesh, sends):
        got = _as_tuple(ours(*placed))
    want = _as_tuple(formula(*leaves))
    for y, again, reference in zip(got, _as_tuple(ours(*placed)), want, strict=True):
        assert y.placements == placements(mesh, result)
        assert_matches(y, reference)
        torch.testing.assert_close(again.to_local(), y.to_local(), rtol=0, atol=0, equal_nan=True)
    if not want[0].requires_grad:
        return

    cotangents = [torch.randn_like(y) for y in want]
    placed_cotangents = [place(mesh, g, result) for g in cotangents]
    with collectives(mesh, sends_back):
        found = torch.autograd.grad(got, _floats(placed), placed_cotangents)
    references = torch.autograd.grad(want, _floats(leaves), cotangents, materialize_grads=True)
    for gradient, reference in zip(found, references, strict=True):
        assert_matches(gradient, reference)
    if gradients:
        assert [g.placements for g in found] == [placements(mesh, x) for x in gradients.split()]


def _floats(arrays):
    return [x for x in arrays if x.requires_grad]


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)
