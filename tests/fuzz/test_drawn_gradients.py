"""The gradients of drawn calls, held to PyTorch's autograd in float64."""

import hypothesis
import numpy as np
import pytest
import torch
from support.backends import flatten
from support.numerics import HALVES, is_float, widened
from support.references import APPROXIMATION_ERROR

import steelkit as sk
from fuzz import attention, folds, products, rows
from fuzz.draws import few_values, normal, scaled, with_extremes
from fuzz.estimates import assert_within, exact
from fuzz.gradients import attention as attention_formulas
from fuzz.gradients import folds as fold_formulas
from fuzz.gradients import products as product_formulas
from fuzz.gradients import rows as row_formulas
from fuzz.gradients.steps import Tape, estimate_of

FAMILIES = [
    *[products.matmul, products.block_masked_mm, products.quantized_matmul] * 2,
    *[products.matmul, products.addmm, products.gather_mm, products.segmented_mm],
    *[products.quantize, products.dequantize, products.gather_qmm],
    *[attention.attention, fold_formulas.user_fold] * 6,
    *[folds.reduction, folds.scan, fold_formulas.summed_function] * 4,
    *[folds.softmax, rows.map_, rows.rowwise, rows.matmul_reduce] * 2,
]
FORMULAS = vars(product_formulas) | vars(attention_formulas) | fold_formulas.FORMULAS
FORMULAS |= row_formulas.FORMULAS


def ones(draws, shape, dtype):
    """As from `result.sum()`."""
    return np.ones(shape, dtype)


COTANGENTS = [*[normal] * 8, ones, ones, few_values, few_values, scaled, with_extremes]


def values_of(call):
    return flatten([*call.arguments, *call.options.values()])


def floats_of(call):
    return [x for x in values_of(call) if isinstance(x, np.ndarray) and is_float(x.dtype)]


def function_of(backend, call, inputs):
    """The call, as a function of some of its arrays."""

    def function(*arrays):
        given = dict(zip(map(id, inputs), arrays, strict=True))

        def placed(x):
            if isinstance(x, tuple):
                return tuple(map(placed, x))
            if not isinstance(x, np.ndarray):
                return x
            return given[id(x)] if id(x) in given else backend.array(x)

        options = {name: placed(value) for name, value in call.options.items()}
        return getattr(sk, call.name)(*placed(call.arguments), **options)

    return function


def tape_for(backend, call, results):
    """In the lowest precision that any part of the call is computed in."""
    dtypes = {x.dtype for x in [*floats_of(call), *results] if is_float(x.dtype)}
    dtypes = dtypes.union(*(getattr(x, "float_dtypes", ()) for x in values_of(call)))
    approximates = backend.uses_triton and any(x.dtype in HALVES for x in results)
    dtype = min(map(widened, dtypes), key=lambda dtype: dtype.itemsize)
    return Tape(backend, dtype, APPROXIMATION_ERROR * approximates)


def expected_gradients(tape, call, inputs, cotangents):
    zeros = [exact(np.zeros(x.shape, x.dtype)) for x in inputs]
    used = [x for x in cotangents if x is not None]
    is_empty_fold = call.name in {*fold_formulas.FORMULAS, "matmul_reduce"} and not all(
        x.size for x in floats_of(call)
    )
    if is_empty_fold or not any(x.size for x in used):
        return zeros
    results = flatten([FORMULAS[call.name](tape, *call.arguments, **call.options)])
    if call.options.get("return_lse") and cotangents[0] is None:  # the kernels are given zeros
        cotangents = np.zeros(results[0].shape), cotangents[1]
    pairs = [
        (result, tape.cotangent(cotangent))
        for result, cotangent in zip(results, cotangents, strict=True)
        if cotangent is not None and result.requires_grad
    ]
    if not pairs:
        return zeros
    results, seeds = zip(*pairs, strict=True)
    found = torch.autograd.grad(results, [tape[x] for x in inputs], seeds, allow_unused=True)
    return [
        zero if gradient is None else estimate_of(gradient, zero.dtype)
        for gradient, zero in zip(found, zeros, strict=True)
    ]


def assert_gradient(got, want, name, tally):
    """Whether infinities meet to make a NaN depends on the formula, so those two count as one."""
    is_finite = np.isfinite(want.value)
    value = np.where(is_finite | np.isfinite(got), want.value, exact(got).value)
    held = assert_within(got, want._replace(value=value))
    is_tight = want.error <= np.maximum(abs(want.value) / 16, 1e-20)
    is_tight = np.where(is_finite, is_tight, np.isfinite(want.error))
    for prefix in ("", f"{name}: "):
        tally[f"{prefix}elements"] += got.size
        tally[f"{prefix}elements held to the reference"] += held
        tally[f"{prefix}elements held to a 16th of their value"] += int(is_tight.sum())


def check(draws, tally):
    backend, call = draws.backend, draws.in_layouts(draws.choose(FAMILIES)(draws))
    hypothesis.note(str(call))
    floats = floats_of(call)
    inputs = [x for x in floats if not draws.chance(5)] or floats
    if isinstance(call.expected, type) or not inputs:
        return
    function = function_of(backend, call, inputs)
    results = flatten([backend.run(function, *inputs)])
    used = [x for x in results if is_float(x.dtype)]
    used = [x for x in used if not draws.chance(4)] or used
    if not used:
        return
    cotangents = tuple(
        draws.laid_out(draws.array(x.shape, x.dtype, COTANGENTS))
        if any(x is each for each in used)
        else None
        for x in results
    )

    gradients = backend.gradients(function, inputs, cotangents)
    expected = expected_gradients(tape_for(backend, call, results), call, inputs, cotangents)
    for x, got, want in zip(inputs, gradients, expected, strict=True):
        hypothesis.note(f"the gradient of float array {[*map(id, floats)].index(id(x))}")
        assert_gradient(got, want, call.name, tally)
    tally["calls"] += 1


@pytest.mark.gradients
def test_drawn_gradients(run_shard):
    run_shard(check)
