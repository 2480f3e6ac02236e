"""Under torch.compile and torch.export, a call runs the kernels of an eager one.

So it is held to the eager call's bits, which the other tests hold to float64.
"""

import copy
import functools
import math
import operator
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.compiling import assert_same, compiled, without_recompiling
from torch._dynamo.exc import Unsupported
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import steelkit as sk

pytestmark = [pytest.mark.gradients, pytest.mark.tensors, pytest.mark.large]

STEP = sk.op(lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1]))
ALIBI = sk.op(lambda score, b, h, i, j, slopes: score + slopes[h] * (j - i))
BIASED_GELU = sk.op(lambda product, bias: sk.math.gelu(product + bias))
SCALE = 2.0
# Inductor would spend most of these tests' time on probing the C++ compiler.
QUICK = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}


def attend(x, **options):
    return sk.scaled_dot_product_attention(*[x[None, None]] * 3, **options)


def in_prefix(b, h, i, j, length):
    return (j <= i) | (j < length)


# Each takes a matrix of 16 columns, and has every result's shape follow its rows in another way.
CALLS = {
    "products": lambda x: (
        sk.matmul(x, x.T),
        sk.matmul(x, x[0]),
        sk.matmul(x.expand(2, 1, -1, -1), x.T.expand(3, -1, -1)),
    ),
    "epilogues": lambda x: (
        sk.matmul(x.T, x, epilogue=BIASED_GELU, operands=(x[0],)),
        sk.matmul(x.T, x, epilogue=operator.mul, operands=(x.shape[0],)),
        sk.addmm(x[0], x.T, x, alpha=1 / x.shape[0], beta=2),
    ),
    "masks": lambda x: sk.block_masked_mm(x, x.T, 32, mask_out=[[1.5]], mask_lhs=True),
    "attention": lambda x: attend(x, mask="causal", query_offset=x.shape[0] - 3, sinks=x[0, :1]),
    "score functions": lambda x: (
        *attend(x, score_mod=ALIBI, operands=(x[0],), return_lse=True),
        attend(x.detach(), mask=in_prefix, operands=(x.shape[0] // 2,)),
    ),
    "reductions": lambda x: (
        sk.sum(x),
        sk.sum(x.T, [0], keepdims=True, dtype=torch.float64),
        sk.prod(x, 1),
        sk.min(x, -1),
        sk.max(x, -1),
        sk.all(x > 0, 1),
        sk.any(x > 0, 1),
        sk.logsumexp(x, 1),
        sk.softmax(x, 1),
        *sk.reduce(np.add, (x, 2), 0, 1, prologue=operator.mul, epilogue=lambda total: (total,)),
    ),
    "rows": lambda x: (
        *sk.map(lambda x, y: (x * y, x), x, x[0]),
        *sk.rowwise(lambda x, n: (sk.math.sum(x), x * n - sk.math.max(x)), x, x.shape[0], axis=0),
        sk.rms_norm(x, x[0], 1e-5),
        sk.layer_norm(x, None, x[0], 1e-5),
        sk.log_softmax(x, 0),
        sk.rope(x, 8, base=100.0, offset=x.shape[0]),
        sk.cross_entropy(x, sk.argmax(x, 1)),
    ),
    "statistics": lambda x: (
        sk.mean(x, 0),
        sk.var(x),
        sk.std(x, 1),
        sk.argmin(x),
        *sk.minmax(x, 1),
    ),
    "products that reduce": lambda x: (
        *sk.matmul(x, x.T, epilogue=lambda y: (y, sk.math.tanh(y))),
        sk.matmul_reduce(x, x.T, np.maximum, -math.inf),
        sk.linear_cross_entropy(x, x, sk.argmax(x, 1), label_smoothing=0.1, softcap=5.0),
    ),
    "float8": lambda x: sk.matmul(x, sk.map(np.positive, x.detach(), dtype=torch.float8_e5m2).T),
    "recurrences": lambda x: (
        *sk.recurrence(lambda h, x: (h * x + 1, sk.math.sum(h)), x, x[0], 0, row_axis=1),
        *sk.gated_delta_update(*[x[None, :, None] / 9] * 3, x[None, :, :1].sigmoid(), None),
    ),
    "scans": lambda x: (
        sk.cumsum(x.T),
        sk.cumprod(x, 1, inclusive=False),
        sk.cummin(x, 1),
        sk.cummax(x, 1),
        sk.logcumsumexp(x, 1, reverse=True),
        *sk.scan(STEP, (0.5, x), (1, 0), 0, initial=(1, x[0])),
    ),
}


@pytest.fixture(autouse=True)
def forget_graphs():
    torch.compiler.reset()


@pytest.fixture
def matrix(backend, rng):
    def make(rows=20):
        values = rng.standard_normal((rows, 16)).astype(np.float32)
        return backend.array(values).requires_grad_()

    return make


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_all_lengths(matrix, name):
    function, first = compiled(CALLS[name]), matrix(20)
    torch._dynamo.mark_dynamic(first, 0)
    assert_same(function, CALLS[name], first)
    with without_recompiling():
        assert_same(function, CALLS[name], matrix(27))


@pytest.mark.parametrize("rows", [0, 1])
def test_sizes_that_get_graphs_of_their_own(matrix, rows):
    def layer(x):
        return sk.cumsum(sk.matmul(x, x.T, epilogue=sk.math.relu), 0)

    torch.testing.assert_close(compiled(layer, dynamic=True)(x := matrix(rows)), layer(x))


def test_the_graph_of_a_short_scan_saves_enough_for_a_long_one(matrix):
    def products(x):
        return sk.cumprod(x, 0, inclusive=False)

    function = compiled(products, dynamic=True)
    assert_same(function, products, matrix(2))
    with without_recompiling():
        assert_same(function, products, matrix(5))


def test_a_size_that_depends_on_data(matrix):
    def expert(x, least):
        return sk.sum(sk.matmul(x[x[:, 0] > least], x.T, epilogue=BIASED_GELU, operands=(1,)), 0)

    function = compiled(expert)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for least in (0.0, math.inf):
            assert_same(function, expert, x := matrix(), x.new_tensor(least))


@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["launches", "graphs"])
def test_inductor_with_numbers_that_change(matrix, cuda_graphs):
    def layer(x, scale, offset):
        mixed = attend(x, mask="causal", scale=scale, query_offset=offset)[0, 0]
        gated = sk.scan(STEP, (scale, mixed), (1, 0), 0)[1]
        return sk.matmul(x.T, gated, epilogue=BIASED_GELU, operands=(offset,))

    def assert_right(rows, *numbers):
        x, results = matrix(rows), []
        for each in (function, layer):
            result = each(x, *numbers)
            results.append((result.clone(), *torch.autograd.grad(result.sum(), x)))
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-4)

    if cuda_graphs and not matrix().is_cuda:
        pytest.skip("only a GPU has CUDA graphs")
    options = QUICK | {"triton.cudagraphs": cuda_graphs}  # which is mode="reduce-overhead"
    function = compiled(layer, backend="inductor", options=options, dynamic=True)
    assert_right(20, 0.3, 2)
    with without_recompiling():
        for numbers in [(27, 0.1, 5), (27, 0.2, 5), (27, 0.4, 5), (27, 0.7, 5), (27, 0.7, 3)]:
            assert_right(*numbers)


def test_only_what_the_gradient_reads_is_saved(matrix):
    def saved_by(function):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape), id):
            function(matrix(), matrix(24).detach())
        return sorted(shapes)

    def layer(x, w):
        return sk.cumsum(sk.matmul(x, w.T, epilogue=BIASED_GELU, operands=(1,)), 0)

    # The weights, and the product before its epilogue.
    assert saved_by(compiled(layer)) == saved_by(layer) == [(16, 24), (20, 24)]


def test_autocast(matrix):
    def layer(x):
        return sk.prod(sk.matmul(x, x.T), 1)

    def in_region(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return layer(x)

    function, x = compiled(layer), matrix()
    assert_same(function, layer, x)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_same(function, layer, x)
    assert_same(compiled(in_region), in_region, x)


def test_out(matrix):
    x = matrix().detach()
    out, function = torch.empty_like(x), compiled(lambda x, out: sk.cumsum(x, 0, out=out))
    assert function(x, out) is out
    assert torch.equal(out, sk.cumsum(x, 0))
    with pytest.raises(Unsupported, match="cumsum: out must have the result's shape"):
        function(x, out[None])
    with pytest.raises(Unsupported, match="out= cannot be used where a tensor needs a gradient"):
        function(matrix(), out)


def test_each_op_has_a_graph_of_its_own(matrix):
    def scaling(factor):
        return sk.op(lambda value: np.square(value) * factor)

    def total(x, op):
        return sk.reduce(operator.add, x, 0, 1, prologue=op)

    function, x = compiled(total), matrix()
    for factor in (2, 3):  # the first function is freed, and so may leave its id to the second
        assert_same(function, total, x, scaling(factor))
    assert_same(function, total, x, copy.deepcopy(scaling(4)))


def test_an_op_stays_frozen(matrix):
    factors = [2]
    op, x = sk.op(lambda value: value * factors[0]), matrix()

    def total(x):
        return sk.reduce(operator.add, x, 0, 1, prologue=lambda value: op(value) + 1)

    before, factors[0] = total(x), 3
    assert torch.equal(compiled(total)(x), before)


def test_sk_math_on_tensors(matrix):
    def function(x):
        return sk.math.where(x > 0, x, 0.5) - sk.math.mean(x)

    assert_same(compiled(function), function, matrix())


class Scaled(torch.nn.Module):
    factor = 1.5

    def forward(self, x, shift):
        def prologue(value):
            return sk.math.relu(value) * self.factor / SCALE + shift + sk.math.sqrt(2.0)

        return sk.reduce(sk.op(lambda a, b: a + b), x, 0, 1, prologue=prologue)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_change_in_what_a_plain_function_captured_is_seen(matrix, monkeypatch, dynamic):
    module, x = Scaled(), matrix().detach()
    function = compiled(module, backend="eager", dynamic=dynamic)
    assert_same(function, module, x, 1)
    assert_same(function, module, x, 2)
    module.factor = 2.5
    assert_same(function, module, x, 2)
    monkeypatch.setitem(globals(), "SCALE", 4.0)
    assert_same(function, module, x, 2)


def with_length(formula, x):
    length = x.shape[0] - 5
    return attend(x, mask=lambda b, h, i, j: formula(j, length))


@pytest.mark.parametrize(
    "formula",
    [lambda j, n: (j == n) | (j == 0), lambda j, n: j < n, lambda j, n: np.less(j, 5)],
    ids=["equal", "less", "numpy"],
)
def test_a_function_that_the_compiler_cannot_follow_is_never_misread(matrix, formula):
    layer, x = functools.partial(with_length, formula), matrix().detach()
    with pytest.raises(Unsupported, match=r"attention: mask .* Wrap the function in sk\.op"):
        compiled(layer, dynamic=True)(x)
    assert_same(compiled(layer, backend="eager", fullgraph=False, dynamic=True), layer, x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sk.matmul(x, x), r"matmul: cannot multiply shapes \(20, 16\) and \(20, 16\)"),
        (lambda x: sk.sum(x, 2), r"sum of shape \(20, 16\): axis 2 is out of bounds"),
        (lambda x: sk.sum(x, dtype=torch.complex32), "sum: dtype complex32 is not supported"),
        (lambda x: attend(x, mask="casual"), 'the only mask with a name is "causal"'),
        (lambda x: attend(x, score_mod=lambda s, *_: max(s, 0)), "neither true nor false"),
        (lambda x: sk.matmul(x.T, x, epilogue=BIASED_GELU), "in epilogue: .* missing 1 required"),
    ],
)
def test_bad_arguments_get_our_messages(matrix, call, message):
    for fullgraph in (True, False):
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            compiled(call, fullgraph=fullgraph)(matrix())


def test_what_no_graph_can_hold_runs_eagerly(matrix):
    table = np.arange(3.0)

    def mixed(x):
        return sk.sum(x) + torch.as_tensor(sk.sum(table)).to(x)

    x = matrix().detach()
    for function in (mixed, lambda x: torch.func.grad(sk.logsumexp)(x)):
        with pytest.raises(Unsupported, match="steelkit compiles only calls on tensors"):
            compiled(function)(x)
    assert_same(compiled(mixed, backend="eager", fullgraph=False), mixed, x)


class _Spy(TorchDispatchMode):
    """Keeps the calls of our ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "steelkit":
            self.calls.append((op, arguments))
        return op(*arguments, **keywords or {})


def test_opcheck(matrix):
    x = matrix()
    graph = make_fx(lambda x: torch.autograd.grad(CALLS["epilogues"](x)[0].sum(), x))(x)
    with _Spy() as spy:
        graph(x.detach())
    ops = torch.ops.steelkit
    assert [op for op, _ in spy.calls if op is ops.backward.default]
    (forward, arguments), *_, backward = spy.calls
    torch.library.opcheck(forward, arguments)
    torch.library.opcheck(*backward)
    text, tensors, *numbers, _ = arguments
    torch.library.opcheck(ops.call, (text, [x.clone().requires_grad_() for x in tensors], *numbers))


class Layer(torch.nn.Module):
    def forward(self, x):
        scores = attend(x, score_mod=lambda s, b, h, i, j, n: s / n, operands=(x.shape[0],))
        return sk.cumsum(scores, 2), sk.addmm([1.0] * 16, x.T, x)


@pytest.mark.parametrize("strict", [False, True])
def test_export(matrix, tmp_path, strict):
    rows = {"x": {0: torch.export.Dim("rows", max=1000)}}
    program = torch.export.export(Layer(), (matrix().detach(),), dynamic_shapes=rows, strict=strict)
    torch.export.save(program, tmp_path / "layer.pt2")
    assert_same(torch.export.load(tmp_path / "layer.pt2").module(), Layer(), matrix(27))


TOTAL = f"""
import torch
op = sk.op(lambda value: value * factor)
@torch.compile(fullgraph=True, options={QUICK})
def total(x):
    return sk.reduce(lambda a, b: a + b, x, 0, prologue=op)
print(total(torch.tensor([1.0, 2.0])).item())
"""


@pytest.mark.sweep
def test_a_first_use_in_a_process_that_shares_inductors_cache(capsys):
    exec(TOTAL, {"sk": sk, "factor": 2.0})
    assert capsys.readouterr().out == "6.0\n"

    start = "import sys, steelkit as sk; factor = 3.0; assert 'torch' not in sys.modules"
    settings = os.environ | {"PYTHONPATH": str(Path(sk.__file__).parents[1])}
    command = [sys.executable, "-c", start + TOTAL]
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "9.0\n"), done.stderr
