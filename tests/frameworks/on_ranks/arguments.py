"""What may stand beside a DTensor, what is refused, and the example in the docs."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.sharding import N, assert_matches, check, collectives, normal, place, placements
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication

import steelkit as sk


def test_lists_numbers_and_plain_tensors(line):
    a, b, scale = normal(N, N), normal(N).requires_grad_(), normal()
    placed = place(line, a, "0")
    assert_matches(sk.matmul(placed, b.tolist()), a @ b)
    scaled = sk.matmul(placed, b.tolist(), epilogue=lambda x, s: x * s, operands=(scale,))
    assert_matches(scaled, a @ b * scale)
    with implicit_replication():
        sk.sum(sk.matmul(placed, b)).backward()
    torch.testing.assert_close(b.grad, a.sum(0))


def test_a_shard_that_is_still_on_its_way(line):
    x = normal(N, N)
    pending = place(line, x, "P").redistribute(placements=[Replicate()], async_op=True)
    with torch.inference_mode():
        assert_matches(sk.cumsum(pending, 0), x.cumsum(0))


def test_out(line):
    x = normal(N, N)
    placed, out = place(line, x, "0"), place(line, torch.zeros_like(x), "1")
    assert sk.cumsum(placed, 0, out=out) is out
    assert out.placements == placements(line, "1")
    assert_matches(out, x.cumsum(0))
    assert_matches(sk.cumsum(placed, 0, out=placed), x.cumsum(0))


def test_a_transposed_shard(line):
    a, weight = normal(N, N), normal(N, N)
    ours, formula = (lambda a, w: sk.matmul(a, w.T)), (lambda a, w: a @ w.T)
    check(line, ours, formula, (a, weight), "R 0", "1", "", "P 0", "")


def test_a_saved_shard_must_not_change(line):
    a, b = (place(line, normal(N, N), words).requires_grad_() for words in "0R")
    sk.sum(sk.matmul(a, b).mul_(2)).backward()  # the product itself is not saved
    loss = sk.sum(sk.matmul(a, b))
    with torch.no_grad():
        b.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_errors_come_on_all_ranks_before_any_collective(line):
    x, partial = place(line, normal(1, N), "0"), place(line, normal(N, N), "P")
    other = DeviceMesh("cpu", line.mesh[None])
    uneven = DTensor.from_local(normal(N), line, [Shard(0)], shape=torch.Size([N]), stride=(1,))
    needy = place(line, normal(1, N), "0").requires_grad_()
    refused = {
        r"matmul: cannot multiply shapes \(71, 71\) and \(1, 71\)": lambda: sk.matmul(partial, x),
        r"sum of shape \(1, 71\): axis 2": lambda: sk.sum(x, 2),
        r"max: a reduced axis of shape \(0,\)": lambda: sk.max(place(line, normal(0), "0")),
        "plain tensor of shape .*implicit_replication": lambda: sk.matmul(partial, normal(N)),
        "NumPy array": lambda: sk.matmul(partial, normal(N).numpy()),
        "one mesh": lambda: sk.matmul(partial, place(other, normal(N), "R")),
        r"cumsum: out has shape \(1, 71\)": lambda: sk.cumsum(partial, 0, out=x),
        "out must be one too": lambda: sk.sum(partial, out=normal()),
        "cannot be Partial": lambda: sk.cumsum(partial, 0, out=partial),
        "needs a gradient": lambda: sk.cumsum(needy, 0, out=x),
        "cut it as torch.chunk does": lambda: sk.sum(uneven),
    }
    with collectives(line, ""):
        for message, attempt in refused.items():
            with pytest.raises(ValueError, match=message):
                attempt()


def test_a_rank_outside_the_mesh(line):
    alone = DeviceMesh("cpu", [0])
    x = DTensor.from_local(torch.ones(N, dtype=torch.float64), alone, [Replicate()])
    if dist.get_rank() == 0:
        assert sk.sum(x).to_local() == N
    else:
        with pytest.raises(ValueError, match="this rank is not in"):
            sk.sum(x)


def test_the_compiler_leaves_the_call_out_of_its_graph(mesh):
    if mesh.size() > 2:
        pytest.skip("once is enough")
    x = normal(N, N)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="not DTensors"):
        torch.compile(lambda x: sk.sum(x), backend="eager", fullgraph=True)(place(mesh, x, "0"))
    compiled = torch.compile(lambda x: sk.cumsum(x * 2, 0) + 1, backend="eager")
    check(mesh, compiled, lambda x: (x * 2).cumsum(0) + 1, [x], "0", "0")


def test_the_example_in_the_docs(line, monkeypatch):
    page = Path(__file__).parents[3] / "docs" / "distributed.md"
    [code] = re.findall(r"^```py\n(.*?)^```", page.read_text(), re.S | re.M)
    for name in ("init_process_group", "destroy_process_group"):  # the ranks have theirs
        monkeypatch.setattr(dist, name, lambda *_: None)
    exec(compile(code, page, "exec"), names := {})
    assert names["a"].grad.placements == names["h"].placements == (Shard(1),)
