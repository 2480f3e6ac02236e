"""Drawn calls of every function, held to a reference and to their peers."""

import contextlib

import hypothesis
import numpy as np
import pytest
from support.backends import flatten
from support.layouts import poisoned
from support.numerics import SUM_EPSILONS, is_float

import steelkit as sk
from fuzz import attention, folds, low_precision, peers, products, rows, sequences
from fuzz.estimates import Estimate, assert_within, exact, open_where

FAMILIES = [
    *[products.matmul, products.block_masked_mm, products.quantized_matmul] * 2,
    *[products.matmul, products.addmm, products.complex_matmul, products.byte_matmul],
    *[products.gather_mm, products.gather_mm, products.gather_qmm, products.segmented_mm],
    *[products.quantize, products.dequantize],
    *[low_precision.small_float_matmul, low_precision.rounded_matmul, low_precision.scaled_mm],
    *[attention.attention, folds.user_fold] * 4,
    *[sequences.uneven_attention] * 2,
    *[folds.reduction, folds.scan] * 3,
    *[folds.softmax, rows.extremum, rows.moment, rows.norm, rows.cross_entropy, rows.rope],
    *[rows.map_, rows.rowwise, rows.rowwise, rows.matmul_reduce, rows.linear_cross_entropy],
]

MAX_PEER_ELEMENTS = 1 << 15


def in_layouts(draws, call):
    call = draws.in_layouts(call)
    arguments, options = call.arguments, call.options
    if call.takes_out and draws.backend.takes_out and isinstance(call.expected, Estimate):
        shape = np.broadcast_shapes(np.shape(call.expected.value), call.expected.error.shape)
        fresh, first = draws.laid_out(poisoned(shape, call.expected.dtype)), arguments[0]
        fits = (first.shape, first.dtype, first.flags.writeable) == (shape, fresh.dtype, True)
        options["out"] = draws.choose([None, None, None, fresh, first if fits else fresh])
    return call


def as_tuple(results):
    return (results,) if isinstance(results, Estimate | np.ndarray) else results


def check(draws, call, tally):
    size = sum(map(np.size, flatten(call.arguments)))
    # Peers' approximations are coarser, and their running sums lose up to half an epsilon a term.
    peer_slack = 100 + size / 2 / SUM_EPSILONS
    is_refused = isinstance(call.expected, type)
    answers = peers.answers(call) if size <= MAX_PEER_ELEMENTS and not is_refused else {}
    call = in_layouts(draws, call)
    hypothesis.note(str(call))
    with pytest.raises(call.expected) if is_refused else contextlib.nullcontext():
        results = draws.backend.run(getattr(sk, call.name), *call.arguments, **call.options)
    tally.update(["calls", f"calls of {call.name}"])
    if is_refused:
        return

    results = [x.astype(x.dtype.newbyteorder("=")) for x in as_tuple(results)]  # `out` may not be
    pairs = list(zip(results, as_tuple(call.expected), strict=True))
    for got, want in pairs:
        tally["elements"] += got.size
        tally["elements held to the reference"] += assert_within(got, want)
    for peer, theirs in answers.items():
        hypothesis.note(f"against {peer}")
        for (got, want), their in zip(pairs, theirs, strict=False):
            error = open_where(np.isinf(want.error), peer_slack * want.error)
            # The libraries wrap their sums of integers at different widths.
            value = exact(their if is_float(got.dtype) else their.astype(got.dtype)).value
            assert_within(got, Estimate(value, error, want.dtype))
        tally[f"calls held to {peer}"] += 1


def test_drawn_calls(run_shard):
    run_shard(lambda draws, tally: check(draws, draws.choose(FAMILIES)(draws), tally))
