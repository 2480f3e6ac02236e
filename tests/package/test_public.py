"""The public names, their signatures, and the examples in their docstrings."""

import doctest
import inspect
import operator
import pkgutil
import re
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest

import steelkit as sk

_PRODUCT = "epilogue=None, operands=(), precision='full', dtype=None, out=None"
_QUANTIZED_PRODUCT = "epilogue=None, operands=(), precision='full'"
_STAGES = "prologue=None, epilogue=None, dtype=None"
_DIRECTION = "reverse=False, inclusive=True"
_FORMAT = "group_size=None, bits=None, mode='affine'"

SIGNATURES = {
    "matmul": f"a, b, /, *, {_PRODUCT}",
    "addmm": "c, a, b, /, alpha=1.0, beta=1.0, *, precision='full', dtype=None, out=None",
    "block_masked_mm": (
        f"a, b, /, block_size=64, mask_out=None, mask_lhs=None, mask_rhs=None, *, {_PRODUCT}"
    ),
    "gather_mm": "a, b, /, lhs_indices=None, rhs_indices=None, *, sorted_indices=False, "
    "epilogue=None, operands=()",
    "gather_qmm": (
        "x, w, /, scales, biases=None, lhs_indices=None, rhs_indices=None, transpose=True, "
        f"{_FORMAT}, global_scale=None, *, sorted_indices=False, {_QUANTIZED_PRODUCT}"
    ),
    "segmented_mm": "a, b, /, segments",
    "quantize": f"w, /, {_FORMAT}, *, global_scale=None",
    "dequantize": f"w, /, scales, biases=None, {_FORMAT}, global_scale=None, dtype=None",
    "quantized_matmul": (
        f"x, w, /, scales, biases=None, transpose=True, {_FORMAT}, *, {_QUANTIZED_PRODUCT}"
    ),
    "qqmm": "x, w, scales=None, group_size=None, bits=None, mode='nvfp4', global_scale_x=None, "
    "global_scale_w=None",
    "scaled_mm": "a, b, /, scale_a, scale_b, *, epilogue=None, operands=(), dtype=None, out=None",
    "scaled_dot_product_attention": (
        "q, k, v, *, scale=None, mask=None, window_size=-1, sinks=None, query_offset=None, "
        "score_mod=None, operands=(), return_lse=False, force_fused=False, key_lengths=None, "
        "dropout_p=0.0, seed=None"
    ),
    "varlen_attn": (
        "query, key, value, cu_seq_q, cu_seq_k=None, max_q=None, max_k=None, *, seqused_k=None, "
        "block_table=None, scale=None, mask=None, window_size=-1, sinks=None, score_mod=None, "
        "operands=(), return_lse=False, dropout_p=0.0, seed=None"
    ),
    "sum prod": "a, /, axis=None, keepdims=False, *, dtype=None, out=None",
    "min max all any logsumexp": "a, /, axis=None, keepdims=False, *, out=None",
    "softmax": "a, /, axis=None, *, precise=False, out=None",
    "reduce": f"combine, xs, identity, axis=None, keepdims=False, *, {_STAGES}",
    "cumsum cumprod": f"a, /, axis=None, *, {_DIRECTION}, dtype=None, out=None",
    "cummin cummax logcumsumexp": f"a, /, axis=None, *, {_DIRECTION}, out=None",
    "scan": f"combine, xs, identity, axis, *, {_DIRECTION}, initial=None, {_STAGES}",
    "recurrence": "step, xs, initial, axis, *, row_axis=None, reverse=False, dtype=None",
    "gated_delta_update": "q, k, v, gamma, beta, initial_state=None, mask=None, *, "
    "log_gamma=False, cu_seqlens=None",
    "map": "function, *xs, dtype=None, out=None",
    "rowwise": "function, *xs, axis=-1, keepdims=False, dtype=None, out=None",
    "mean argmax argmin minmax": "a, /, axis=None, keepdims=False",
    "var std": "a, /, axis=None, keepdims=False, ddof=0",
    "log_softmax": "a, /, axis=-1",
    "rms_norm": "x, weight, eps",
    "layer_norm": "x, weight, bias, eps",
    "rope": "a, dims, *, traditional=False, base=None, scale=1.0, offset=0, freqs=None",
    "cross_entropy": "logits, targets, *, ignore_index=-100",
    "matmul_reduce": "a, b, /, combine, identity, *, prologue=None, operands=(), epilogue=None, "
    "precision='full', dtype=None",
    "linear_cross_entropy": "input, linear_weight, target, *, linear_bias=None, reduction='mean', "
    "ignore_index=-100, label_smoothing=0.0, softcap=None",
    "compile op": "function",
    "set_num_threads": "n",
    "get_num_threads batch_invariant": "",
}
FUNCTIONS = {name: text for names, text in SIGNATURES.items() for name in names.split()}
MATH = {
    *("where", "maximum", "minimum", "clip", "cast", "floor", "isnan", "sqrt", "rsqrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "logaddexp", "tanh", "erf", "sin", "cos"),
    *("sigmoid", "relu", "silu", "gelu", "gelu_tanh", "softplus"),
    *("sum", "mean", "max", "min", "logsumexp"),
}


def public(names):
    return {name for name in names if not name.startswith("_")}


def parameters_of(function):
    return inspect.signature(function).parameters


def test_nothing_else_is_public():
    assert public(dir(sk)) - {"mlx", "torch"} == set(sk.__all__) == {*FUNCTIONS, "math"}
    assert public(dir(sk.math)) == set(sk.math.__all__) == MATH
    modules = public(module.name for module in pkgutil.iter_modules(sk.__path__))
    assert modules == {"math", "mlx", "torch"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signatures(name):
    parameters = parameters_of(getattr(sk, name)).values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare) == f"({FUNCTIONS[name]})"


@pytest.mark.parametrize("path", [*FUNCTIONS, *(f"math.{name}" for name in sorted(MATH))])
def test_every_function_has_types_and_an_example_that_runs(path):
    function = operator.attrgetter(path)(sk)
    assert function.__name__ == path.removeprefix("math.")
    assert typing.get_type_hints(function).keys() == {*parameters_of(function), "return"}
    [example] = doctest.DocTestFinder().find(function, globs={"sk": sk, "np": np})
    assert any(f"sk.{path}(" in line.source for line in example.examples)
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.parametrize(
    "function",
    [sk.reduce, sk.scan, sk.scaled_dot_product_attention, sk.varlen_attn, sk.map, sk.rowwise],
)
def test_overloads_take_every_keyword(function):
    overloads = typing.get_overloads(function)
    assert overloads
    for overload in overloads:
        [options] = typing.get_args(overload.__annotations__["options"])
        names = {*parameters_of(overload), *options.__annotations__} - {"options"}
        assert names == parameters_of(function).keys()


def test_windows_is_told_of_wsl():
    program = "import os, sys; sys.platform = 'win32'; del os.register_at_fork; import steelkit"
    source = Path(sk.__file__).parents[1]
    run = subprocess.run(
        [sys.executable, "-c", program], cwd=source, capture_output=True, text=True
    )
    assert re.match(r"ImportError: .*Windows.*WSL", run.stderr.splitlines()[-1])
