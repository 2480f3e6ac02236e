"""Each family on a GPU, with more than 2^32 elements in its inputs and its results.

Results are held to float64 on both sides of each offset at which 32 bits would wrap. Products, sums
and scans are of small integers, so nothing is rounded but the result.
"""

import bisect
import dataclasses
import gc
import operator

import numpy as np
import pytest
import torch
from support import packed

import steelkit as sk
from steelkit._backends.cuda import hardware
from steelkit._runtime import program
from steelkit._runtime.cache import Cache

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICE = "cuda"
HUGE = 1 << 32
MARKS = HUGE // 4, HUGE // 2, HUGE
MAX_BYTES = 24 * 10**9
BLOCK = 64

attend = sk.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def memory():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < MAX_BYTES:
        pytest.skip(f"needs {MAX_BYTES:,} bytes")
    yield
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(params=["sm90", "portable"])
def each_kind_of_kernel(request, monkeypatch):
    real = hardware.describe(0)
    if request.param == "portable":
        portable = dataclasses.replace(real, has_gluon=False)
        monkeypatch.setattr(hardware, "describe", lambda ordinal: portable)
        monkeypatch.setattr(program, "_programs", Cache())
    elif not real.has_gluon:
        pytest.skip("needs a Hopper GPU")


on_both = pytest.mark.usefixtures("each_kind_of_kernel")


def beyond(row, more=192):
    """How many rows of this size reach past 2^32 elements."""
    return HUGE // row + more


def whole(*shape, dtype=torch.bfloat16, low=-3, high=4):
    return torch.empty(shape, dtype=dtype, device=DEVICE).random_(low, high)


def normal(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_()


def flags(*shape):
    return whole(*shape, dtype=torch.uint8, low=0, high=4) > 0


def near_marks(length, *strides):
    """Positions on an axis: its ends, and where steps of one of these strides pass a mark."""
    centres = [0, length - 1, *(mark // stride for mark in MARKS for stride in strides)]
    return sorted({at + step for at in centres for step in (-1, 0, 1) if 0 <= at + step < length})


def pick(x, axis, positions):
    return torch.stack([x.select(axis, at) for at in positions], axis)


def assert_rounded(got, want):
    """To bfloat16."""
    torch.testing.assert_close(got.double(), want, rtol=2**-8, atol=0)
    assert want.any()


def check_product(got, a, b, mask_out=None, mask_lhs=None, mask_rhs=None, addend=None):
    rows = near_marks(got.shape[0], a.stride(0), got.stride(0))
    columns = near_marks(got.shape[1], b.stride(1), got.stride(1))
    row_blocks, column_blocks = ([at // BLOCK for at in each] for each in (rows, columns))
    left, right = pick(a, 0, rows).double(), pick(b, 1, columns).double()
    if mask_lhs is not None:
        left *= mask_lhs[row_blocks].repeat_interleave(BLOCK, 1)
    if mask_rhs is not None:
        right *= mask_rhs[:, column_blocks].repeat_interleave(BLOCK, 0)
    want = left @ right
    if mask_out is not None:
        want *= mask_out[row_blocks][:, column_blocks]
    if addend is not None:
        want += pick(addend, 0, rows)[:, columns]
    assert_rounded(pick(got, 0, rows)[:, columns], want)


@on_both
def test_a_tall_product_with_a_residual():
    a, b = whole(beyond(256), 256), whole(256, 256)
    check_product(sk.matmul(a, b, epilogue=operator.add, operands=(a,)), a, b, addend=a)


def test_a_tall_product_of_unaligned_rows():
    a, b = whole(beyond(255), 255), whole(255, 255)
    check_product(sk.matmul(a, b), a, b)


@on_both
def test_a_wide_product():
    a, b = whole(256, 256), whole(beyond(255, 0) // BLOCK * BLOCK + BLOCK, 256).T
    check_product(sk.matmul(a, b), a, b)


@on_both
def test_a_deep_product():
    k = beyond(1000, 0) // BLOCK * BLOCK
    a, b = whole(1024, k), whole(k, 1024)
    check_product(sk.matmul(a, b), a, b)


@on_both
def test_a_batch_of_products():
    x = whole(beyond(128 * 128), 128, 128)
    a, b = x[:-1], x[1:]
    batches = near_marks(len(a), a.stride(0))
    want = pick(a, 0, batches).double() @ pick(b, 0, batches).double()
    assert_rounded(pick(sk.matmul(a, b), 0, batches), want)


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_matrix_and_a_vector(is_transposed, is_masked):
    dtype = torch.float32 if is_masked else torch.bfloat16  # halves would go to the masked GEMM
    a = whole(beyond(8192), 8192, dtype=dtype)
    a = a.T if is_transposed else a
    x = whole(a.shape[1], 1, dtype=dtype)
    if is_masked:
        mask = flags(a.shape[0] // BLOCK, a.shape[1] // BLOCK)
        check_product(sk.block_masked_mm(a, x, BLOCK, mask_lhs=mask), a, x, mask_lhs=mask)
    else:
        check_product(sk.matmul(a, x), a, x)


@on_both
def test_a_masked_product():
    a, b = whole(beyond(512), 512), whole(512, 512)
    blocks = len(a) // BLOCK
    masks = {"mask_out": flags(blocks, 8), "mask_lhs": flags(blocks, 8), "mask_rhs": flags(8, 8)}
    check_product(sk.block_masked_mm(a, b, BLOCK, **masks), a, b, **masks)


def packed_weights(rows, length):
    """Of 4 bits, in groups of 128, and all exact in bfloat16. The words are still signed."""
    words = whole(rows, length // 8, dtype=torch.int32, low=-(1 << 31), high=(1 << 31) - 1)
    return words, whole(rows, length // 128, low=1, high=3), whole(rows, length // 128, low=-15)


def unpacked(words, scales, biases):
    codes = (words[..., None] >> torch.arange(0, 32, 4, device=DEVICE)) & 15
    groups = codes.reshape(*scales.shape, 128).double()
    return (groups * scales[..., None] + biases[..., None]).flatten(-2)


def times_packed(x, words, scales, biases, transpose=True):
    return sk.quantized_matmul(x, words.view(torch.uint32), scales, biases, transpose, 128, 4)


@on_both
@pytest.mark.parametrize("tokens", [1, 64])
def test_more_than_2_to_the_32_words_of_weights(tokens):
    x, weights = whole(tokens, 8192), packed_weights(beyond(1024), 8192)
    rows = near_marks(len(weights[0]), 1024, 8192)
    want = x.double() @ unpacked(*(pick(part, 0, rows) for part in weights)).T
    assert_rounded(pick(times_packed(x, *weights), 1, rows), want)


def test_as_many_words_that_are_not_transposed():
    groups = beyond(2000 * 16)
    x, (words, scales, biases) = whole(1, 2048), packed_weights(2048, groups * 128)
    picked = near_marks(groups)
    parts = (pick(part.view(2048, groups, -1), 1, picked) for part in (words, scales, biases))
    want = x.double() @ unpacked(*parts).flatten(1)
    got = times_packed(x, words, scales, biases, transpose=False)
    assert_rounded(pick(got.view(1, groups, 128), 1, picked).flatten(1), want)


@on_both
@pytest.mark.parametrize(("k", "n"), [(512, 128), (128, 512)])
def test_very_many_tokens_with_packed_weights(k, n):
    x, weights = whole(beyond(512), k), packed_weights(n, k)
    check_product(times_packed(x, *weights), x, unpacked(*weights).T)


def test_quantize():
    w = normal(beyond(4096), 4096)
    rows = near_marks(len(w), 4096)
    words, scales, biases = sk.quantize(w)
    want_words, *want_floats = packed.quantized(pick(w, 0, rows).float().cpu().numpy())
    got_words = pick(words.view(torch.int32), 0, rows).cpu().numpy().view(np.uint32)
    np.testing.assert_array_equal(got_words, want_words)
    for got, want in zip((scales, biases), want_floats, strict=True):
        assert_rounded(pick(got, 0, rows).cpu(), torch.from_numpy(want).double())


def test_dequantize():
    words, scales, biases = weights = packed_weights(beyond(4096), 4096)
    rows = near_marks(len(words), 4096)
    got = sk.dequantize(words.view(torch.uint32), scales, biases, 128, 4)
    assert_rounded(pick(got, 0, rows), unpacked(*(pick(part, 0, rows) for part in weights)))


def check_experts(tokens, experts, indices, positions, **options):
    got = sk.gather_mm(tokens, experts, rhs_indices=indices, **options)
    chosen = pick(experts, 0, indices[positions].tolist())
    assert_rounded(pick(got, 0, positions), pick(tokens, 0, positions).double() @ chosen.double())


@on_both
def test_very_large_experts():
    experts = whole(beyond(2048 * 2048, 4), 2048, 2048)
    chosen = near_marks(len(experts), experts.stride(0))
    indices = torch.tensor(chosen * 12000, device=DEVICE)
    check_experts(whole(len(indices), 1, 2048), experts, indices, [*range(len(chosen))])


@on_both
def test_very_many_sorted_tokens():
    tokens, experts = whole(beyond(1024), 1, 1024), whole(8, 1024, 1024)
    indices = whole(len(tokens), dtype=torch.int32, low=0, high=8).sort().values
    check_experts(tokens, experts, indices, near_marks(len(tokens), 1024), sorted_indices=True)


@pytest.mark.parametrize(("k", "n"), [(1024, 64), (64, 1024)])
def test_very_many_tokens_in_any_order(k, n):
    tokens, experts = whole(beyond(1024), 1, k), whole(8, k, n)
    indices = whole(len(tokens), dtype=torch.int32, low=0, high=8)
    indices[-2:] = 7  # so that these come last when sorted, too
    check_experts(tokens, experts, indices, near_marks(len(tokens), 1024))


def check_segments(a, b, segments, positions):
    got = sk.segmented_mm(a, b, segments)
    want = [a[:, i:j].double() @ b[i:j].double() for i, j in segments[positions].tolist()]
    assert_rounded(pick(got, 0, positions), torch.stack(want))


def test_segments_of_a_deep_product():
    k = beyond(250, 0) // BLOCK * BLOCK
    a, b = whole(256, k), whole(k, 256)
    bounds = [
        [0, 70],
        *([mark // 256 - 70, mark // 256 + 90] for mark in MARKS),
        [k - 99, k],
    ]
    check_segments(a, b, torch.tensor(bounds, device=DEVICE), [*range(len(bounds))])


@on_both
def test_very_many_segments():
    count = beyond(512 * 512, 4)
    edges = torch.arange(count + 1, device=DEVICE) * 8
    a, b = whole(8 * count, 512).T, whole(8 * count, 512)
    check_segments(a, b, torch.stack([edges[:-1], edges[1:]], 1), near_marks(count, 512 * 512))


def plain_attention(q, k, v, mask=None):
    scores = q.double() @ k.double().mT * q.shape[-1] ** -0.5
    scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ v.double()


def assert_near(got, want):
    """Weights, and the gradients of scores, are rounded to bfloat16 before they are summed."""
    torch.testing.assert_close(got.double(), want, rtol=0, atol=2**-6 * want.abs().max().item())


@on_both
@pytest.mark.parametrize("queries", [1, 256])
def test_attention_over_a_large_batch(queries):
    x = normal(beyond(4 * 256 * 128, 6), 4, 256, 128)
    q, k, v = x[:-2, :, :queries], x[1:-1], x[2:]
    batches = near_marks(len(q), x.stride(0))
    want = plain_attention(*(pick(part, 0, batches) for part in (q, k, v)))
    assert_near(pick(attend(q, k, v), 0, batches), want)


@on_both
def test_attention_with_very_many_queries():
    q, (k, v) = normal(1, 1, beyond(128), 128), normal(2, 1, 1, 128, 128)
    rows = near_marks(q.shape[2], 128)
    assert_near(pick(attend(q, k, v), 2, rows), plain_attention(pick(q, 2, rows), k, v))


@pytest.mark.parametrize("queries", [1, 256])
def test_attention_over_very_many_keys(queries):
    q, x = normal(1, 1, queries, 128), normal(1, 1, beyond(128), 128)
    k, v = x[:, :, :-1], x[:, :, 1:]
    keys, mask = near_marks(k.shape[2], 128), torch.zeros(k.shape[2], dtype=bool, device=DEVICE)
    mask[keys] = True
    assert_near(attend(q, k, v, mask=mask), plain_attention(q, pick(k, 2, keys), pick(v, 2, keys)))


@on_both
def test_attention_with_a_huge_mask():
    mask = flags(beyond(8192), 8192)
    q, (k, v) = normal(1, 1, len(mask), 64), normal(2, 1, 1, 8192, 64)
    rows = near_marks(len(mask), 8192)
    want = plain_attention(pick(q, 2, rows), k, v, pick(mask, 0, rows))
    assert_near(pick(attend(q, k, v, mask=mask), 2, rows), want)


def check_attention_gradients(*inputs):
    """The result is its own cotangent, to save memory."""
    batches = near_marks(len(inputs[0]), 4 * 1024 * 128)
    small = [pick(x, 0, batches).double().requires_grad_() for x in inputs]
    out = attend(*(x.requires_grad_() for x in inputs))
    got = [pick(x, 0, batches) for x in torch.autograd.grad(out, inputs, out.detach())]
    d_out = pick(out.detach(), 0, batches).double()
    want = torch.autograd.grad(plain_attention(*small), small, d_out)
    for gradient, exact in zip(got, want, strict=True):
        assert_near(gradient, exact)


@on_both
def test_the_gradients_for_very_many_queries():
    batch = beyond(4 * 1024 * 128, 4)
    q, k, v = normal(batch, 4, 1024, 128), normal(batch, 1, 64, 128), normal(batch, 1, 64, 64)
    check_attention_gradients(q, k, v)


@on_both
def test_the_gradients_for_very_many_keys():
    x = normal(beyond(4 * 1024 * 128, 5), 4, 1024, 128)
    check_attention_gradients(normal(len(x) - 1, 4, 64, 128), x[:-1], x[1:, ..., :64])


def ragged_bounds(tokens, row, usual):
    """A sequence of `usual` tokens lies across each mark, and others of one token beside it."""
    edges = {0, tokens, *range(0, tokens, usual)}
    for mark in MARKS:
        first = mark // row - usual // 2
        edges -= set(range(first, first + usual))
        edges |= {first - 1, first, first + usual, first + usual + 1}
    return sorted(edge for edge in edges if edge <= tokens)


def sequences_near_marks(bounds, row):
    numbers = {bisect.bisect(bounds, token) - 1 for token in near_marks(bounds[-1], row)}
    numbers |= {number - 1 for number in numbers if number}
    return [slice(*bounds[number : number + 2]) for number in sorted(numbers)]


def causal_sequence(*arrays):
    """Each is (tokens, heads, head size), with one key head."""
    q, k, v = (x.swapaxes(0, 1) for x in arrays)
    seen = torch.ones(q.shape[1], k.shape[1], dtype=bool, device=DEVICE)
    return plain_attention(q, k, v, seen.tril(k.shape[1] - q.shape[1])).swapaxes(0, 1)


@on_both
def test_very_many_packed_sequences():
    q = normal(beyond(8 * 128, 500), 8, 128)
    k, v, bounds = q[:, :1], q[:, 1:2], ragged_bounds(len(q), 8 * 128, 150)
    got = sk.varlen_attn(q, k, v, torch.tensor(bounds, device=DEVICE), mask="causal")
    for rows in sequences_near_marks(bounds, 8 * 128):
        assert_near(got[rows], causal_sequence(q[rows], k[rows], v[rows]))


@on_both
def test_the_gradients_of_very_many_packed_sequences():
    """The result is its own cotangent, to save memory."""
    tokens = beyond(32 * 128, 500)
    inputs = normal(tokens, 32, 128), normal(tokens, 1, 128), normal(tokens, 1, 64)
    bounds = ragged_bounds(tokens, 32 * 128, 150)
    leaves = [x.requires_grad_() for x in inputs]
    out = sk.varlen_attn(*leaves, torch.tensor(bounds, device=DEVICE), mask="causal")
    got = torch.autograd.grad(out, leaves, out.detach())
    for rows in sequences_near_marks(bounds, 32 * 128):
        if rows.stop - rows.start > 1:  # else dq and dk are 0, which gives the error no scale
            small = [x[rows].detach().double().requires_grad_() for x in inputs]
            want = torch.autograd.grad(causal_sequence(*small), small, out[rows].detach().double())
            for gradient, exact in zip(got, want, strict=True):
                assert_near(gradient[rows], exact)


@on_both
@pytest.mark.parametrize("queries", [1, 100])
def test_very_many_pages(queries):
    pool = normal(beyond(16 * 128), 16, 1, 128)
    q, k, v = normal(queries, 4, 128), pool[:-1], pool[1:]
    pages = near_marks(len(k), 16 * 128)
    table = torch.tensor([pages], device=DEVICE)
    bounds, lengths = table.new_tensor([0, queries]), table.new_tensor([16 * len(pages)])
    got = sk.varlen_attn(q, k, v, bounds, seqused_k=lengths, block_table=table, mask="causal")
    assert_near(got, causal_sequence(q, *(pick(x, 0, pages).flatten(0, 1) for x in (k, v))))


def pieces(line):
    """In float64, and small enough to leave room."""
    return (piece.double() for piece in line.split(1 << 26))


def total(line):
    return int(sum(piece.sum() for piece in pieces(line)))


def wrapped(number):
    return (number + 128) % 256 - 128


def each_line(x, axis):
    """Some lines along an axis, each with its position on the other."""
    other = 1 - axis
    return [(at, x.select(other, at)) for at in near_marks(x.shape[other], x.stride(other))]


FOLDS = {
    "one line": ((1, beyond(1)), 1),
    "rows": ((beyond(4096), 4096), 1),
    "columns": ((beyond(65536), 65536), 0),
    "few columns": ((beyond(4), 4), 0),
}
each_fold = pytest.mark.parametrize(("shape", "axis"), FOLDS.values(), ids=FOLDS)


@pytest.mark.parametrize(
    ("shape", "axis"), [*FOLDS.values(), ((2, beyond(1)), 0)], ids=[*FOLDS, "short columns"]
)
def test_a_sum(shape, axis):
    x = whole(*shape, dtype=torch.int8, low=-128, high=128)
    got = sk.sum(x, axis, dtype=torch.int8)
    for at, line in each_line(x, axis):
        assert got[at].item() == wrapped(total(line)), at


@each_fold
def test_a_scan(shape, axis):
    x = whole(*shape, dtype=torch.int8, low=-128, high=128)
    got = sk.cumsum(x, axis, dtype=torch.int8)
    for at, line in each_line(x, axis):
        sums, so_far, start = got.select(1 - axis, at), 0, 0
        for last in near_marks(len(line), line.stride(0)):
            so_far, start = so_far + total(line[start : last + 1]), last + 1
            assert sums[last].item() == wrapped(so_far), (at, last)


def test_a_reversed_scan():
    x = whole(beyond(1), dtype=torch.int8, low=-128, high=128)
    got, so_far, stop = sk.cumsum(x, reverse=True, dtype=torch.int8), 0, len(x)
    for first in reversed(near_marks(len(x), 1)):
        so_far, stop = so_far + total(x[first:stop]), first
        assert got[first].item() == wrapped(so_far), first


@each_fold
def test_a_softmax(shape, axis):
    x = normal(*shape)
    got = sk.softmax(x, axis)
    for at, line in each_line(x, axis):
        places = near_marks(len(line), line.stride(0))
        want = pick(line, 0, places).double().exp() / sum(p.exp().sum() for p in pieces(line))
        weights = pick(got.select(1 - axis, at), 0, places).double()
        torch.testing.assert_close(weights, want, rtol=2**-7, atol=0)
