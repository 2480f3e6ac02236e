"""What every rank runs for `test_distributed.py`. `sharding.py` explains the notation.

Lengths such as 71 shard unevenly, and a length of 1 leaves all ranks but the first empty. Shards
are mostly longer than 16, below which each size is another kernel.
"""

import functools
import math
import operator
import re
from pathlib import Path

import complex_numbers
import pytest
import torch
import torch.distributed as dist
from sharding import assert_matches, check, collectives, normal, place, placements
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.placement_types import _StridedShard

import steelkit as sk

N = 71
attention = sk.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _same_numbers_on_all_ranks():
    torch.manual_seed(0)


def on_a_line(*values):
    """A case whose way through a 2-D mesh is that of another."""
    return pytest.param(*values, marks=pytest.mark.line)


@pytest.fixture(autouse=True)
def _skip_repeats_on_a_grid(request):
    if request.node.get_closest_marker("line"):
        request.getfixturevalue("line")


@pytest.fixture
def line(mesh):
    if mesh.ndim > 1:
        pytest.skip("the smaller meshes cover it")
    return mesh


@pytest.fixture
def grid(mesh):
    if mesh.ndim < 2:
        pytest.skip("needs a 2-D mesh")
    return mesh


# Products


def layer(a, b, bias):
    return sk.matmul(a, b, epilogue=lambda x, c, s: sk.math.tanh(s * x + c), operands=(bias, 0.1))


def layer_formula(a, b, bias):
    return torch.tanh(0.1 * (a @ b) + bias)


@pytest.mark.parametrize(
    ("given", "result", "sends", "gradients", "sends_back"),
    [
        ("0 R R", "0", "", "0 P P", ""),
        on_a_line("R 1 0", "1", "", "P 1 0", ""),
        ("1 0 R", "R", "all_reduce", "1 0 R", ""),
        on_a_line("1 R R", "R", "all_reduce", "1 0 R", ""),
        ("1 0 0", "1", "reduce_scatter", "1 0 0", "all_gather"),
        ("0 1 R", "0", "all_gather", "0 1 P", "reduce_scatter"),  # b is the smaller
        ("P R P", "R", "all_reduce all_reduce", "R R R", ""),
    ],
)
def test_a_product_has_one_epilogue(mesh, given, result, sends, gradients, sends_back):
    arrays = normal(N + 3, N + 2), normal(N + 2, N), normal(N)
    check(mesh, layer, layer_formula, arrays, given, result, sends, gradients, sends_back)


def test_a_product_on_both_dimensions_of_a_mesh(grid):
    arrays = normal(N + 3, N + 2), normal(N + 2, N), normal(N)
    check(grid, layer, layer_formula, arrays, "0R R1 R0", "01", "", "0P P1 P0", "")
    check(grid, layer, layer_formula, arrays, "01 R0 RR", "0R", None, "01 P0 PR", "")


def test_a_strided_shard_is_redistributed(grid):
    a, b = normal(N + 1, N).requires_grad_(), normal(N, N)
    strided = (_StridedShard(0, split_factor=2), Shard(0))  # as under FSDP and tensor parallelism
    placed = distribute_tensor(a.detach(), grid, strided, src_data_rank=None).requires_grad_()
    got, cotangent = sk.matmul(placed, place(grid, b, "R")), normal(N + 1, N)
    assert_matches(got, a @ b)
    got.backward(place(grid, cotangent, "R"))
    assert placed.grad.placements == strided
    assert_matches(placed.grad, cotangent @ b.T)


@pytest.mark.parametrize(
    ("a", "b", "given", "result"),
    [
        ((2, N, N), (1, N, N), "0 R", "0"),
        ((1, N, N), (2, N, N), "0 0", "0"),  # a is broadcast along the axis that shards it
        ((N,), (N,), "0 0", "R"),
        ((N, 1), (1, N), "1 0", "R"),
        ((N, 0), (0, N), "0 R", "0"),
    ],
)
def test_batches_vectors_and_empty_shards(line, a, b, given, result):
    check(line, sk.matmul, torch.matmul, (normal(*a), normal(*b)), given, result)


@pytest.mark.parametrize("beta", [0, 3])
def test_addmm_adds_c_once(line, beta):
    arrays = normal(N, N) if beta else normal(N, N) * math.nan, normal(N, N), normal(N, N)
    ours, formula = (functools.partial(f, alpha=2, beta=beta) for f in (sk.addmm, torch.addmm))
    check(line, ours, formula, arrays, "R 1 0", "R", "all_reduce")


def test_halves_are_rounded_once(mesh):
    """Each shard's sum needs more bits than bfloat16 has, but their total is small."""
    x = torch.tensor([[256.0, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, -256]], dtype=torch.bfloat16)
    placed, ones = place(mesh, x, "1"), place(mesh, torch.ones_like(x[0]), "0")
    three = torch.tensor([3.0], dtype=torch.bfloat16)
    assert_matches(sk.matmul(placed, ones), three)
    assert_matches(sk.sum(placed, 1), three)
    assert_matches(sk.cumsum(placed, 1), x.float().cumsum(1).bfloat16())
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches(sk.matmul(placed.float(), ones.float()), three)


def masked(a, b, *masks):
    return sk.block_masked_mm(a, b, 32, *masks, epilogue=lambda x: x * x / 64)


def masked_formula(a, b, *masks):
    out, lhs, rhs = (x.repeat_interleave(32, 0).repeat_interleave(32, 1) for x in masks)
    (m, k), n = a.shape, b.shape[1]
    return (((a * lhs[:m, :k]) @ (b * rhs[:k, :n])) * out[:m, :n]) ** 2 / 64


@pytest.mark.parametrize(
    ("blocks", "given", "result", "sends"),
    [
        (3.2, "0 R R R R", "0", ""),
        on_a_line(3.2, "R 1 R R R", "1", ""),
        on_a_line(3.2, "1 0 R 1 0", "R", None),
        (12, "0 R 0 0 R", "0", ""),  # shards end at the edges of blocks
    ],
)
def test_block_masks(mesh, blocks, given, result, sends):
    size, count = int(32 * blocks), math.ceil(blocks)
    masks = [normal(count, count) * (normal(count, count) > -0.5) for _ in range(3)]
    arrays = normal(size, size) / 4, normal(size, size) / 4, *masks
    check(mesh, masked, masked_formula, arrays, given, result, sends)


# Quantized and gathered products. Their formula is the same call on whole tensors.


@pytest.mark.parametrize(
    ("given", "result", "sends", "gradients"),
    [
        ("0 R R R R", "0", "", "0 P P P"),
        ("R 0 0 0 0", "1", "", "P 0 0 0"),
        ("1 R 1 1 1", "R", None, None),  # shards of words need not hold whole groups
    ],
)
def test_quantized_products(line, given, result, sends, gradients):
    def layer(x, gain, *weights):
        return sk.quantized_matmul(x, *weights, epilogue=operator.mul, operands=(gain,))

    arrays = normal(N + 1, 128), normal(N), *sk.quantize(normal(N, 128))
    check(line, layer, layer, arrays, given, result, sends, gradients)


@pytest.mark.parametrize(("given", "result", "sends"), [("0", "0", ""), ("1", "R", None)])
def test_weights_are_quantized_row_by_row(line, given, result, sends):
    w = normal(N, 128)
    with collectives(line, sends):
        got = sk.dequantize(*sk.quantize(place(line, w, given)))
    assert got.placements == placements(line, result)
    assert_matches(got, sk.dequantize(*sk.quantize(w)))


@pytest.mark.parametrize(
    ("given", "result", "sends", "gradients"),
    [("0 R 0", "0", "", "0 P"), ("R 2 R", "2", "", "P 2"), ("R 0 R", "R", "all_gather", "R 0")],
)
def test_experts(line, given, result, sends, gradients):
    def layer(tokens, experts, indices):
        return sk.gather_mm(tokens, experts, rhs_indices=indices, sorted_indices=True)

    arrays = normal(N, 1, 21), normal(4, 21, N), torch.randint(4, (N,)).sort().values
    check(line, layer, layer, arrays, given, result, sends, gradients)


@pytest.mark.parametrize(("given", "result"), [("R R 0", "0"), ("0 R R", "1"), ("1 0 1", "R")])
def test_segments(line, given, result):
    arrays = normal(N, N), normal(N, N), torch.tensor([[0, 30], [40, N]])
    check(line, sk.segmented_mm, sk.segmented_mm, arrays, given, result)


# Reductions

REDUCTIONS = {
    sk.sum: torch.sum,
    sk.prod: torch.prod,
    sk.min: torch.amin,
    sk.max: torch.amax,
    sk.logsumexp: torch.logsumexp,
}


@pytest.mark.parametrize("ours", [sk.sum, sk.max, *map(on_a_line, (sk.prod, sk.min, sk.logsumexp))])
@pytest.mark.parametrize("rows", [N, 1])
def test_reductions_over_a_sharded_axis(mesh, ours, rows):
    """The values have ties, in unequal numbers on the ranks."""
    x, formula = normal(rows, N).round().clamp(-1, 1) / 4 + 1, REDUCTIONS[ours]
    sends = "all_reduce" if ours is sk.sum else "all_gather"
    check(mesh, lambda x: ours(x, 0), lambda x: formula(x, 0), [x], "0", "R", sends, "0", "")


def test_reductions_over_other_axes(mesh):
    x = normal(N, N)
    check(mesh, lambda x: sk.max(x, 0), lambda x: x.amax(0), [x], "1", "0", "", "1", "")
    check(mesh, lambda x: sk.sum(x, 0, True), lambda x: x.sum(0, True), [x], "1", "1", "", "1", "")
    check(mesh, lambda x: sk.max(x, 0), lambda x: x.amax(0), [x], "P", "R", "all_reduce")


def test_reductions_on_both_dimensions_of_a_mesh(grid):
    x = normal(N, N).round().clamp(-1, 1)
    check(grid, sk.max, torch.amax, [x], "10", "R", gradients="10")
    check(grid, lambda x: sk.sum(x, 0), lambda x: x.sum(0), [x], "01", "R0", gradients="01")


def test_reductions_of_integers_and_special_values(line):
    counts = torch.randint(-100, 100, (N,), dtype=torch.int8)
    for ours, formula in ((sk.sum, torch.sum), (sk.min, torch.min), (sk.all, torch.all)):
        check(line, ours, formula, [counts], "0", "R")
    wrapped = sk.sum(place(line, counts, "0"), dtype=torch.uint16)  # which gloo cannot send
    assert wrapped.to_local().item() == counts.sum().item() % 65536

    x = normal(N, N)
    x[-1, 0], x[:, 1], x[:-1, 2], x[0, 3] = math.nan, -math.inf, -math.inf, math.inf
    assert_matches(sk.max(place(line, x, "0"), 0), x.amax(0))
    assert_matches(sk.logsumexp(place(line, x, "0"), 0), x.logsumexp(0))
    assert_matches(sk.softmax(place(line, x, "0"), 0), x.softmax(0))


def test_a_user_reduction_exchanges_carries(mesh):
    def ours(x, weight):
        return sk.reduce(
            lambda p, q: (p[0] + q[0], sk.math.maximum(p[1], q[1]), p[2] + q[2]),
            (x, weight),
            (0, -math.inf, 0),
            axis=0,
            prologue=lambda x, weight: (x * weight, x, 1),
            epilogue=lambda total, peak, count: (total / count, peak * peak),
        )

    def formula(x, weight):
        return (x * weight).mean(0), x.amax(0) ** 2

    check(mesh, ours, formula, (normal(N, N), normal(N)), "0 R", "R", gradients="0 P")


@pytest.mark.parametrize(
    ("given", "sends", "sends_back"), [("0", "all_gather", "all_reduce"), ("1", "", "")]
)
def test_softmax(mesh, given, sends, sends_back):
    x = normal(N, N)
    x[:, 0] = -1e300  # where the lse has lost the number of elements
    ours, formula = (lambda x: sk.softmax(x, 0)), (lambda x: x.softmax(0))
    check(mesh, ours, formula, [x], given, given, sends, given, sends_back)


# Scans

SCANS = {
    sk.cumsum: torch.cumsum,
    sk.cumprod: torch.cumprod,
    sk.cummin: lambda x, axis: x.cummin(axis).values,
    sk.cummax: lambda x, axis: x.cummax(axis).values,
    sk.logcumsumexp: torch.logcumsumexp,
}


@pytest.mark.parametrize("ours", SCANS)
def test_scans_along_a_sharded_axis(line, ours):
    x, formula = normal(N, N).round().clamp(-1, 1) / 8 + 1, SCANS[ours]
    x[N // 2, 0] = 0
    functions = (lambda x: ours(x, 0)), (lambda x: formula(x, 0))
    check(line, *functions, [x], "0", "0", "all_gather", "0", "reduce_scatter")


def test_the_element_that_an_exclusive_scan_leaves_out(line):
    def formula(x):
        return torch.cat([torch.ones_like(x[:1]), x[:-1].cumprod(0)])

    x = 1 + normal(N, N) / 8
    x[-1] = math.inf
    check(line, lambda x: sk.cumprod(x, 0, inclusive=False), formula, [x], "0", "0")


def recurrence(a, b, start, **options):
    def step(x, y):
        return x[0] * y[0], x[1] * y[0] + y[1]

    options |= {"initial": (1.0, start), "epilogue": lambda _, h: h * h}
    return sk.scan(step, (a, b), (1, 0), 0, **options)


def recurrence_formula(a, b, start, reverse=False, inclusive=True):
    states = [start]
    for t in reversed(range(len(b))) if reverse else range(len(b)):
        states.append(a.expand_as(b)[t] * states[-1] + b[t])
    h = torch.stack(states[1:] if inclusive else states[:-1]) ** 2
    return h.flip(0) if reverse else h


@pytest.mark.parametrize("length", [N, on_a_line(1)])
@pytest.mark.parametrize("options", [{}, {"reverse": True, "inclusive": False}])
def test_a_scan_that_does_not_commute(mesh, length, options):
    arrays = 1 - normal(length, N).abs() / 16, normal(length, N), normal(N)
    functions = (functools.partial(f, **options) for f in (recurrence, recurrence_formula))
    check(mesh, *functions, arrays, "0 0 R", "0", "all_gather", "0 0 P", "reduce_scatter")


def test_scans_along_other_axes(mesh):
    arrays = 1 - normal(N, N).abs() / 16, normal(N, N), normal(N)
    check(mesh, recurrence, recurrence_formula, arrays, "1 1 0", "1", "", "1 1 0", "")
    if mesh.ndim == 2:
        check(mesh, recurrence, recurrence_formula, arrays, "10 10 0R", "10", gradients="10 10 0P")


@pytest.mark.parametrize(
    ("rows", "given", "result"), [(12, "0", "0"), (7, "0", "R"), (12, "1", "R")]
)
def test_a_flattened_scan(line, rows, given, result):
    x = normal(rows, N)
    check(line, sk.cumsum, lambda x: x.flatten().cumsum(0), [x], given, result, "all_gather")


@pytest.mark.parametrize("length", [N, 1])
def test_second_derivatives(line, length):
    """On the first rank and on an empty one, gradients depend on less than on the others."""

    def twice(scan, softmax, x, cotangent):
        [gradient] = torch.autograd.grad(softmax(scan(x, 0), 0), x, cotangent, create_graph=True)
        return torch.autograd.grad(gradient, x, cotangent)[0]

    x, cotangent = 1 + normal(length, N) / 8, normal(length, N)
    placed = place(line, x, "0").requires_grad_(), place(line, cotangent, "0")
    want = twice(torch.cumprod, torch.softmax, x.requires_grad_(), cotangent)
    assert_matches(twice(sk.cumprod, sk.softmax, *placed), want)


# Complex numbers


def turns(*shape):
    return torch.exp(0.1j * normal(*shape)).to(torch.complex64)


def test_complex_reductions(line):
    if line.size() > 2:
        pytest.skip("its gradients take long to compile, so it is left to the sweep's mesh")

    def formula(x):
        return x.sum(0), x.exp().sum(0).log()

    check(line, lambda x: (sk.sum(x, 0), sk.logsumexp(x, 0)), formula, [turns(N, 20)], "0", "R")
    check(line, sk.softmax, lambda x: x.exp() / x.exp().sum(), [turns(N)], "0", "0")


def test_a_complex_recurrence(line):
    ours, formula = complex_numbers.recurrence, complex_numbers.recurrence_in_a_loop
    check(line, ours, formula, (turns(20), turns(N, 20), turns(20)), "R 0 R", "0")


def test_a_complex_product(line):
    check(line, sk.matmul, torch.matmul, (turns(N, 20), turns(20, 19)), "0 R", "0")


# Attention


def attention_formula(q, k, v, sinks, modify):
    """`modify(scores, b, h, i, j)` gives new scores, which are -inf where masked."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[3])
    b, h, i, j = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = modify(scores, b, h, i + k.shape[2] - q.shape[2], j)
    logits = torch.cat([scores, sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
    return logits.softmax(-1)[..., :-1] @ v, logits.logsumexp(-1)


def variant(q, k, v, sinks, slopes, document):
    return attention(
        q,
        k,
        v,
        score_mod=lambda s, b, h, i, j, slopes, _: s + slopes[h] * (j - i) + (b + h + i) * j % 5,
        mask=lambda b, h, i, j, _, document: document[b, i] == document[b, j],
        window_size=40,
        sinks=sinks,
        operands=(slopes, document),
        return_lse=True,
    )


def variant_formula(q, k, v, sinks, slopes, document):
    def modify(s, b, h, i, j):
        keeps = (document[b, i] == document[b, j]) & (abs(i - j) < 40)
        return (s + slopes[h] * (j - i) + (b + h + i) * j % 5).where(keeps, -math.inf)

    return attention_formula(q, k, v, sinks, modify)


def variant_arrays(key_heads):
    q, k, v = normal(2, 12, N, 16), *normal(2, 2, key_heads, N + 30, 16)
    return q, k, v, normal(12), normal(12) / 16, (normal(2, N + 30) > 1.5).cumsum(1)


@pytest.mark.parametrize(
    ("given", "result", "sends", "gradients", "sends_back"),
    [
        on_a_line("0 0 0 R R 0", "0", "", "0 0 0 P P", ""),
        ("1 1 1 0 0 R", "1", "", "1 1 1 0 0", ""),
        on_a_line("2 R R R R R", "2", "", "2 P P P P", ""),
        ("R 2 2 R R R", "R", "all_gather all_reduce", "P 2 2 P P", "all_gather"),
    ],
)
def test_attention_sees_global_positions(mesh, given, result, sends, gradients, sends_back):
    arrays = variant_arrays(key_heads=12)
    check(mesh, variant, variant_formula, arrays, given, result, sends, gradients, sends_back)


def test_attention_on_both_dimensions_of_a_mesh(grid):
    arrays = variant_arrays(key_heads=12)
    check(grid, variant, variant_formula, arrays, "2R R2 R2 R R R", "2R")


def causal(q, k, v, sinks):
    return attention(q, k, v, mask="causal", sinks=sinks, return_lse=True)


def causal_formula(*arrays):
    return attention_formula(*arrays, lambda s, b, h, i, j: s.where(j <= i, -math.inf))


@pytest.mark.parametrize(
    ("key_heads", "queries", "keys", "given", "result", "sends"),
    [
        (3, N, N, "1 R R R", "1", ""),  # on 2 and on 4 ranks, groups of heads are cut
        (4, N, N, "1 1 1 R", "1", None),  # and on 3
        (1, N, N, "1 1 1 R", "1", "all_gather all_gather"),
        (3, N, N, "2 2 2 R", "2", "all_gather all_gather"),  # the keys are the smaller
        (3, N, 2000, "2 2 2 R", "2", "all_gather all_gather reduce_scatter"),
        (3, N, 1, "R 2 2 R", "R", "all_gather all_reduce"),
        (3, N, 0, "R 2 2 R", "R", None),
        (3, N, N, "3 3 3 R", "R", None),
    ],
)
def test_causal_attention(line, key_heads, queries, keys, given, result, sends):
    arrays = normal(1, 12, queries, 16), *normal(2, 1, key_heads, keys, 16), normal(12)
    check(line, causal, causal_formula, arrays, given, result, sends)


def test_keys_that_are_all_masked(line):
    """Row 0 sees no key, and row 1 only the last."""
    q, k, v = normal(3, 1, 2, N, 16)
    mask = normal(N, N)
    mask[0], mask[1, :-1] = -math.inf, -math.inf

    def ours(q, k, v, mask):
        return attention(q, k, v, mask=mask)

    def formula(q, k, v, mask):
        sees = (torch.arange(N) > 0)[:, None]
        return ((q @ k.mT / 4 + mask.where(sees, 0)).softmax(-1) @ v) * sees

    check(line, ours, formula, (q, k, v, mask), "R 2 2 1", "R", "all_gather all_reduce", "P 2 2 1")
    placed = (place(line, x, words) for x, words in zip((q, k, v), "R22", strict=True))
    _, lse = attention(*placed, mask=place(line, mask, "1"), return_lse=True)
    assert_matches(lse, (q @ k.mT / 4 + mask).logsumexp(-1))


# Arguments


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
    page = Path(__file__).parents[1] / "docs" / "distributed.md"
    [code] = re.findall(r"^```py\n(.*?)^```", page.read_text(), re.S | re.M)
    for name in ("init_process_group", "destroy_process_group"):  # the ranks have theirs
        monkeypatch.setattr(dist, name, lambda *_: None)
    exec(compile(code, page, "exec"), names := {})
    assert names["a"].grad.placements == names["h"].placements == (Shard(1),)
