"""What only a real GPU can show: streams, graphs, races, and arrays too large to interpret."""

import operator
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.calls import CALLS
from support.references import APPROXIMATION_ERROR

import steelkit as sk

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Lists are copied from the host at each call, which waits for the stream.
RESIDENT_CALLS = CALLS | {
    "block_masked_mm": lambda x: sk.block_masked_mm(x.T, x, 32, mask_rhs=x[::32, :1] > 0)
}
each_resident_call = pytest.mark.parametrize("call", RESIDENT_CALLS.values(), ids=RESIDENT_CALLS)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device="cuda")


def assert_near(got, want, tolerance):
    """In each row, so that one wrong tile cannot hide among the others."""
    assert ((got - want).norm(dim=-1) <= tolerance * want.norm(dim=-1)).all()


def require_memory(gibibytes):
    if torch.cuda.mem_get_info()[0] < gibibytes << 30:
        pytest.skip(f"needs {gibibytes} GiB")


def under_contention(call):
    """Its results, while another stream takes SMs away and so upsets the warps' timing."""
    noise, side = randn(2048, 2048), torch.cuda.Stream()
    for _ in range(20):
        with torch.cuda.stream(side):
            noise @ noise
        yield call()


@each_resident_call
def test_a_call_follows_the_current_stream(call):
    x, late = randn(20000, 32), torch.zeros(20000, 32, device="cuda")
    want = call(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a launch on any other stream would find only zeros
        late.copy_(x)
        got = call(late)
    torch.cuda.synchronize()
    assert torch.equal(got, want)


@each_resident_call
def test_a_call_can_be_captured_and_replayed(call):
    x, graph = randn(20000, 32), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = call(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(got, call(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_one_graph_serves_every_step_of_serving(dtype):
    q, k, v = randn(700, 8, 128, dtype=dtype), *randn(2, 999, 16, 2, 128, dtype=dtype)
    bounds, lengths, table = (randn(*shape).int().zero_() for shape in [(10,), (9,), (9, 200)])

    def step():
        return sk.varlen_attn(q, k, v, bounds, seqused_k=lengths, block_table=table, mask="causal")

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step()
    for most_queries in (1, 77, 3):
        bounds[1:] = torch.randint_like(lengths, most_queries + 1).cumsum(0)
        lengths.random_(3201), table.random_(999)
        graph.replay()
        assert torch.equal(got, step())
        assert got[: bounds[-1]].abs().amax((1, 2)).count_nonzero() > 0


@each_resident_call
def test_a_new_thread_can_repeat_a_call(call):
    x = randn(20000, 32)
    want = call(x)
    call(x)  # which leaves memory for PyTorch to hand out without waking the driver
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(call, x).result(), want)


def test_a_kernel_that_starts_early_waits_for_its_input():
    x = torch.randint(-1, 2, (1024, 1024), device="cuda").bfloat16()
    shift = torch.eye(1024, device="cuda").roll(1, 1).bfloat16()
    graph, y = torch.cuda.CUDAGraph(), x
    with torch.cuda.graph(graph):
        for _ in range(100):
            y = sk.max(sk.matmul(y, shift)[None], 0)
    graph.replay()
    assert torch.equal(y, x.roll(100, 1))


def test_one_quantized_row_waits_for_its_input():
    x = torch.randint(-9, 9, (1, 2048), device="cuda").bfloat16()
    shift = sk.quantize(torch.eye(2048, device="cuda").roll(1, 0).bfloat16(), mode="mxfp4")
    graph, y = torch.cuda.CUDAGraph(), x
    with torch.cuda.graph(graph):
        for _ in range(100):
            y = sk.quantized_matmul(y, *shift, mode="mxfp4")
    graph.replay()
    assert torch.equal(y, x.roll(100, 1))


@pytest.mark.parametrize("function", [sk.sum, sk.cumsum])
def test_a_binary_is_not_reused_where_its_assumptions_fail(function):
    buffer = torch.randint(-9, 9, (1 << 16,), device="cuda").float()
    reference = getattr(torch, function.__name__)
    for offset, stride, step in [(0, 2048, 1), (1, 2048, 1), (0, 2049, 1), (0, 2048, 2)]:
        for shape in [(1, 1024), (16, 1024), (16, 1023), (16, 1)]:
            x = buffer.as_strided(shape, (stride, step), offset)
            assert torch.equal(function(x, 1), reference(x, 1))


@pytest.mark.parametrize(
    "shape", [(1 << 26,), (1 << 24, 2), (1 << 23, 3), (1 << 20, 64), (8189, 4099)], ids=str
)
def test_a_chained_scan_gives_the_same_bits_under_contention(shape):
    x = randn(*shape)
    first = sk.cumsum(x, 0)
    assert torch.equal(first[0], x[0])
    assert (first.diff(dim=0) - x[1:]).abs().max() < 0.02  # a few ulps of sums in the thousands
    for got in under_contention(lambda: sk.cumsum(x, 0)):
        assert torch.equal(got, first)


@pytest.mark.parametrize(
    "sizes", [(4096, 4096, 2048), (2550, 2552, 2040), (2300, 2312, 200), (900, 64, 64, 64)], ids=str
)
@pytest.mark.parametrize("has_residual", [False, True])
def test_a_product_is_exact_under_contention(sizes, has_residual):
    *batch, m, n, k = sizes
    a, b, old = (
        torch.randint(-2, 3, (*batch, *shape), device="cuda").half()
        for shape in ((m, k), (k, n), (m, n))
    )
    want = a.double() @ b.double() + has_residual * old
    options = {"epilogue": operator.add, "operands": (old,)} if has_residual else {}
    for got in under_contention(lambda: sk.matmul(a, b, **options)):
        assert torch.equal(got.double(), want)


@pytest.mark.parametrize("m", [70, 4000])
def test_block_scales_are_exact_under_contention(m):
    a, b = (torch.randint(-2, 3, (rows, 2048), device="cuda") for rows in (m, 4096))
    of_a, of_b = (torch.randint(1, 9, (rows, 16), device="cuda").float() for rows in (m, 32))
    left = a.double() * of_a.repeat_interleave(128, 1)
    want = left @ (b.double() * of_b.repeat_interleave(128, 0).repeat_interleave(128, 1)).T
    a, b = (x.to(torch.float8_e4m3fn) for x in (a, b))
    for got in under_contention(lambda: sk.scaled_mm(a, b.T, of_a, of_b.T, dtype=torch.float32)):
        assert torch.equal(got.double(), want)


@pytest.mark.parametrize(
    "mask", [None, "causal", lambda b, h, i, j: (i // 100 + b) % 3 != j // 128]
)
def test_attention_gives_the_same_bits_under_contention(mask):
    q, k, v = randn(3, 64, 16, 300, 64, dtype=torch.bfloat16)
    first = sk.scaled_dot_product_attention(q, k, v, mask=mask)
    for got in under_contention(lambda: sk.scaled_dot_product_attention(q, k, v, mask=mask)):
        assert torch.equal(got, first)


def attention_gradients(q, k, v, d_out, attend=sk.scaled_dot_product_attention, **options):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    return torch.autograd.grad(attend(*inputs, **options), inputs, d_out)


@pytest.mark.parametrize("mask", ["causal", lambda b, h, i, j: (i // 100 + b) % 3 != j // 128])
def test_attentions_gradients_have_the_same_bits_under_contention(mask):
    inputs = randn(4, 64, 16, 300, 128, dtype=torch.bfloat16)
    first = attention_gradients(*inputs, mask=mask)
    for got in under_contention(lambda: attention_gradients(*inputs, mask=mask)):
        assert all(map(torch.equal, got, first))


def test_ragged_gradients_have_the_same_bits_under_contention():
    inputs = randn(4, 20000, 12, 128, dtype=torch.bfloat16)
    bounds = torch.randint(20001, (41,), device="cuda").sort().values
    options = {"attend": sk.varlen_attn, "cu_seq_q": bounds, "mask": "causal"}
    first = attention_gradients(*inputs, **options)
    for got in under_contention(lambda: attention_gradients(*inputs, **options)):
        assert all(map(torch.equal, got, first))


@pytest.mark.parametrize(
    ("shape", "gibibytes"),
    [((65537, 1, 4, 16), 1), ((1, 65537, 4, 16), 1), ((4100, 32, 128, 128), 40)],
)
def test_attentions_gradients_for_very_many_heads(shape, gibibytes):
    """The last has more than 2^31 elements in each array."""
    require_memory(gibibytes)
    inputs = [randn(*shape, dtype=torch.bfloat16) for _ in range(4)]
    plain = torch.nn.functional.scaled_dot_product_attention
    want = attention_gradients(*(x[-2:, -2:].double() for x in inputs), plain)
    for got, exact in zip(attention_gradients(*inputs), want, strict=True):
        assert_near(got[-2:, -2:].flatten(2), exact.flatten(2), 2**-6)


@pytest.mark.parametrize("tokens", [1, 16, 300, 4096])
def test_the_mlp_of_a_transformer(tokens):
    x = randn(tokens, 4096, dtype=torch.bfloat16)
    weights = randn(14336, 4096, dtype=torch.bfloat16) / 64
    up = randn(tokens, 14336, dtype=torch.bfloat16)
    got = sk.matmul(x, weights.T, epilogue=lambda g, up: sk.math.silu(g) * up, operands=(up,))
    assert_near(got, torch.nn.functional.silu(x.float() @ weights.float().T) * up, 2**-8)


@pytest.mark.parametrize(("queries", "keys"), [(2001, 2001), (1, 50_001), (7, 9000)])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_the_attention_of_a_transformer(queries, keys, head_dim):
    q = randn(2, 8, queries, head_dim, dtype=torch.bfloat16)
    k, v = randn(2, 2, 2, keys, head_dim, dtype=torch.bfloat16)
    seen = torch.ones(queries, keys, dtype=torch.bool, device="cuda").tril(keys - queries)
    scores = q.float() @ k.float().repeat_interleave(4, 1).mT * head_dim**-0.5
    want = scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v.float().repeat_interleave(4, 1)
    for mask in ("causal", seen):
        assert_near(sk.scaled_dot_product_attention(q, k, v, mask=mask), want, 2**-7)


def test_the_approximate_tanh_is_far_within_a_halfs_ulp():
    """PTX promises only 2^-11. With one key, the lse is the score."""
    count = 1 << 22
    x = torch.cat([torch.linspace(-12, 12, count), torch.logspace(-30, 1, count)]).cuda()
    q = torch.zeros(1, 1, len(x), 16, dtype=torch.float16, device="cuda")
    options = {"score_mod": lambda s, b, h, i, j, x: sk.math.tanh(x[i]), "operands": (x,)}
    _, got = sk.scaled_dot_product_attention(
        q, q[:, :, :1], q[:, :, :1], **options, query_offset=0, return_lse=True
    )
    want = x.double().tanh()
    assert ((got - want).abs() <= APPROXIMATION_ERROR * want.abs() + 1e-7).all()


def test_float32_products_are_as_accurate_as_cublas():
    a, b = randn(1024, 4096), randn(4096, 1024)
    exact = a.double() @ b.double()
    assert (sk.matmul(a, b) - exact).norm() <= (a @ b - exact).norm()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_call_runs_on_its_arrays_device():
    x = torch.ones(100_000, device="cuda:1")
    assert sk.sum(x).item() == 100_000
    assert torch.cuda.current_device() == 0
