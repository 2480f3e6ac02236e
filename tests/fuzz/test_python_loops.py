"""Drawn user functions, held to a plain loop on Python's numbers."""

import math

import hypothesis
import numpy as np
import pytest
from ml_dtypes import finfo
from support.backends import flatten
from support.numerics import is_float

import steelkit as sk
from fuzz.estimates import Estimate, assert_within, open_where
from fuzz.loops import calls

FAMILIES = [
    *[calls.lawful_fold] * 5,
    *[calls.partly_lawful_fold] * 3,
    calls.unlawful_fold,
    calls.product,
]


def assert_equals_loop(got, values, errors, was_asked_for):
    """Returns how many elements were not open. Only `dtype=` may cut a fraction off."""
    assert got.shape == values.shape
    if is_float(got.dtype):
        return assert_within(got, Estimate(values.astype(float), errors, got.dtype))
    if was_asked_for:
        has_fraction = np.vectorize(lambda x: isinstance(x, float), otypes=[bool])(values)
        errors = errors + has_fraction
        errors = open_where(abs(values.astype(float)) + errors >= np.iinfo(got.dtype).max, errors)
    wrong = [
        f"  at {place}: got {got[place]}, want {values[place]} within {errors[place]:.3g}"
        for place in np.ndindex(got.shape)
        if math.isfinite(errors[place])
        if not abs(got[place].item() - values[place]) <= errors[place]
    ]
    assert not wrong, "\n".join([f"{len(wrong)} of {got.size} elements are wrong", *wrong[:5]])
    return int(np.isfinite(errors).sum())


def check(draws, tally):
    call = draws.in_layouts(draws.choose(FAMILIES)(draws))
    hypothesis.note(str(call))
    values = flatten([*call.arguments, *call.options.values()])
    dtypes = [x.dtype.newbyteorder("=") for x in values if isinstance(x, np.ndarray)]

    def run():
        return flatten([draws.backend.run(getattr(sk, call.name), *call.arguments, **call.options)])

    tally["calls"] += 1
    try:
        if call.expected is ValueError:
            with pytest.raises(ValueError, match=r"associative|identity"):
                run()
            tally["calls refused as unlawful"] += 1
            return
        results = run()
    except TypeError as error:
        if np.uint64 not in dtypes or "no integer holds both" not in str(error):
            raise
        tally["calls refused for mixing uint64 with a signed integer"] += 1
        return

    coarsest = max(float(finfo(x).eps) for x in [*filter(is_float, dtypes)] or [np.float32])
    for got, values, errors in zip(results, *call.expected, strict=True):
        if is_float(got.dtype) and "dtype" not in call.options:
            assert float(finfo(got.dtype).eps) <= coarsest, f"{got.dtype} loses digits"
        tally["elements"] += got.size
        held = assert_equals_loop(got, values, errors, "dtype" in call.options)
        tally["elements held to the reference"] += held


def test_python_loops(run_shard):
    run_shard(check)
