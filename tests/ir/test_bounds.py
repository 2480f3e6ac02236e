"""A mask's bounds over a tile, against brute force. A wrong one gives no error of its own."""

import operator
from typing import NamedTuple

import attention_variants as variants
import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from support.drawing import few_examples

import steelkit as sk
from steelkit._ir.dtypes import parse_dtype
from steelkit._ir.expr.bounds import EMPTY, FULL, PARTIAL, bounds_of
from steelkit._ir.expr.evaluate import evaluate
from steelkit._ir.expr.trace import Indexed, trace
from steelkit._ir.expr.typing import Type, specialise

LENGTH = 96
_rng = np.random.default_rng(0)
OPERANDS = {
    "documents": np.sort(_rng.integers(0, 5, LENGTH)),
    "bytes": (np.arange(LENGTH) * 3).astype(np.uint8),
    "huge": np.sort(_rng.integers(-3, 3, LENGTH)) + (1 << 53),
    "floats": np.repeat(np.float32([-np.inf, -2.5, -0.0, 0.3, np.nan, 3e38, 1e-45, np.inf]), 12),
    "halves": np.linspace(-9, 9, LENGTH).astype(bfloat16),
    "blocks": _rng.random((6, 6)) < 0.5,
    "integer": 17,
    "real": -0.375,
}
NUMBERS = [0, 1, -1, 2, 3, -5, 16, 40, 127, 1 << 24, (1 << 31) - 1, 0.5, -2.5, 1e38, np.inf, np.nan]
DTYPES = [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64, np.float16, np.float32, bool]

# These give the same bits on every back end.
EXACT_UNARY = [operator.neg, abs, np.floor, np.rint, np.sign]
EXACT_BINARY = [operator.add, operator.sub, operator.floordiv, operator.mod, np.maximum, np.minimum]
UNARY = [*EXACT_UNARY, np.square, np.sqrt, np.tanh, operator.invert]
BINARY = [*EXACT_BINARY, operator.mul, operator.truediv, operator.rshift, operator.xor]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
LOGIC = [operator.and_, operator.or_, operator.xor, operator.eq, operator.lt]


class Call(NamedTuple):
    """An expression. Its leaves are numbers, and the names of positions and operands."""

    function: object
    arguments: tuple


def value_of(expression, named):
    if isinstance(expression, Call):
        return expression.function(*(value_of(x, named) for x in expression.arguments))
    return named[expression] if isinstance(expression, str) else expression


def calls(functions, *arguments):
    return st.builds(Call, st.sampled_from(functions), st.tuples(*arguments))


def look_up(table, index):
    return table[sk.math.cast(index, np.int64)]


def look_up_block(table, row, column):
    return table[sk.math.cast(row, np.int32) // 16, sk.math.cast(column, np.int32) // 16]


def masks(unary, binary):
    numbers = st.sampled_from(NUMBERS)
    tables = st.sampled_from(["documents", "bytes", "huge", "floats", "halves"])

    def grow(values):
        either = values | numbers | st.sampled_from(["b", "h", "integer", "real"])
        return st.one_of(
            calls(binary, values, either),
            calls(binary, either, values),
            calls(unary, values),
            calls([sk.math.cast], values, st.sampled_from(DTYPES)),
            calls([look_up], tables, values),
            calls([sk.math.where], calls(COMPARISONS, values, either), either, either),
        )

    rows, keys = (st.recursive(st.just(name), grow, max_leaves=2) for name in "ij")
    met = calls(binary, rows, keys) | calls(binary, keys, rows)
    joint = st.recursive(met, grow, max_leaves=3)
    tests = st.one_of(
        calls(COMPARISONS, joint, numbers | joint | rows | keys),
        calls(COMPARISONS, rows, keys),
        calls([look_up_block], st.just("blocks"), rows, keys),
        calls([sk.math.cast], joint, st.just(bool)),
    )
    return st.recursive(
        tests, lambda x: calls(LOGIC, x, x) | calls([operator.invert], x), max_leaves=3
    )


def function_of(expression):
    def mask(*arguments):
        return value_of(expression, dict(zip([*"bhij", *OPERANDS], arguments, strict=True)))

    return mask


def graph_of(mask, operands):
    inputs = [*[np.int32(0)] * 4, *operands]
    traced = trace(mask, tuple(Indexed(np.ndim(x)) if np.ndim(x) else None for x in inputs))
    types = [Type(parse_dtype(np.asarray(x).dtype), type(x) in (int, float)) for x in inputs]
    return specialise(traced, types, [parse_dtype(bool)])


def drawn_graph(expression):
    try:
        return graph_of(function_of(expression), OPERANDS.values())
    except (TypeError, ValueError):  # such as the bits of a float, or a constant that does not fit
        assume(False)


def kinds_of_tiles(graph, operands, size, length, offset=0):
    """By the bounds and by brute force, for square tiles. A tile has the rows of two heads."""
    starts, within = np.arange(0, length, size, dtype=np.int32), np.arange(size, dtype=np.int32)
    h = np.arange(2, dtype=np.int32)[:, None, None]
    i = starts[:, None, None, None, None] + within[:, None] + offset
    j = starts[:, None, None, None] + within
    shape, inside = np.broadcast_shapes(h.shape, i.shape, j.shape), (2, 3, 4)

    def ends(function):
        for values in evaluate(function, [np.int32(0), h, i, j, *operands]):
            yield from (f(np.broadcast_to(values, shape), inside) for f in (np.min, np.max))

    bounds = bounds_of(graph, len(operands))
    [bounded] = evaluate(bounds.kind, [*operands, *ends(bounds.by_row), *ends(bounds.by_key)])
    all_kept, any_kept = ends(graph)
    return np.broadcast_to(bounded, shape[:2]), np.select(
        [all_kept, any_kept], [FULL, PARTIAL], EMPTY
    )


def test_bounds_are_never_wrong(pytestconfig):
    count = 400 if pytestconfig.getoption("sweep") else 160
    sizes, offsets = st.sampled_from([1, 3, 8]), st.sampled_from([0, -40, (1 << 31) - 99])

    @settings(max_examples=count, suppress_health_check=list(HealthCheck))
    @given(masks(UNARY, BINARY), sizes, offsets)
    def check(expression, size, offset):
        graph = drawn_graph(expression)
        bounded, exact = kinds_of_tiles(graph, list(OPERANDS.values()), size, LENGTH, offset)
        assert ((bounded == exact) | (bounded == PARTIAL)).all()

    check()


def test_bounds_round_as_the_mask_does():
    def mask(b, h, i, j):
        return sk.math.cast(i, np.float32) + (sk.math.cast(j, np.float32) + 2**27) == 2**27 + 32

    bounded, exact = kinds_of_tiles(graph_of(mask, []), [], 2, LENGTH)
    assert (bounded == exact).all()


def test_a_mask_too_large_to_bound_whole_is_still_right():
    def mask(b, h, i, j):
        distance = i - j
        for _ in range(100):
            distance = abs(distance - 1)
        return (distance < 1) & (j <= i)

    bounded, exact = kinds_of_tiles(graph_of(mask, []), [], 8, LENGTH)
    assert ((bounded == exact) | (bounded == PARTIAL)).all()
    assert (bounded == EMPTY).any()


@pytest.mark.parametrize(
    "variant",
    [
        *(x for x in variants.gallery(1, 2, 256).values() if callable(x.get("mask"))),
        {"mask": lambda b, h, i, j: (i - j) ** 2 < 900},
        {"mask": lambda b, h, i, j: (j - i) / 16 < 0.5},
        {"mask": lambda b, h, i, j, x: x[i // 64, j // 64], "operands": (OPERANDS["blocks"],)},
    ],
)
def test_bounds_settle_the_usual_masks(variant):
    operands = list(variant.get("operands", ()))
    bounded, exact = kinds_of_tiles(graph_of(variant["mask"], operands), operands, 16, 256)
    assert (bounded == exact).all()
    assert (exact != PARTIAL).mean() > 0.5


def test_kernels_keep_just_what_a_drawn_mask_keeps(backend, pytestconfig):
    """With equal scores and the identity as values, a row's result shows its keys."""
    queries, keys = 150, 256
    q, k = np.zeros((1, 2, queries, 16), np.float32), np.zeros((1, 1, keys, 16), np.float32)
    v, operands = np.eye(keys, dtype=np.float32)[None, None], tuple(OPERANDS.values())

    @few_examples(backend, pytestconfig, 15, usually=6)
    @given(masks(EXACT_UNARY, EXACT_BINARY))
    def check(expression):
        b, h, i, j = np.indices((1, 2, queries, keys), np.int32, sparse=True)
        [want] = evaluate(drawn_graph(expression), [b, h, i - 30, j, *operands])
        options = {"mask": function_of(expression), "operands": operands, "query_offset": -30}
        got = backend.run(sk.scaled_dot_product_attention, q, k, v, **options)
        assert ((got > 0) == want).all()

    check()
