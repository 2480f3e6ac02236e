"""Drawn products of small floats, and those that round their activations."""

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from support import packed
from support.numerics import FLOATS

from fuzz.draws import COMMON_FLOATS, Call, few_values, normal
from fuzz.estimates import cast, dot, exact, magnitude, open_where
from fuzz.products import draw_format, draw_sizes, draw_weights, quantized_product, with_epilogue

FLOAT8_ERROR = 1e-3  # of a GPU's tensor cores
MAX_ROUNDED = 2.0**110  # from which an activation may make its row NaN or infinite
SCALED_BLOCK = 128


def _sizes_in_groups(draws, batch, group_size):
    m, rows, length = draw_sizes(draws, batch)
    return draws.choose([m, 1]), rows, -(-length // group_size) * group_size


def small_float_matmul(draws):
    batch, mode, transpose = (
        draws.batch(1),
        draws.choose([*packed.FLOAT_MODES]),
        not draws.chance(4),
    )
    m, rows, length = _sizes_in_groups(draws, batch, packed.FLOAT_MODES[mode][1])
    shape = (*(batch if draws.chance(4) else ()), rows, length)
    weights = packed.sample_weights(draws.rng, shape, mode=mode)
    x = draws.array((*batch, m, length if transpose else rows), draws.choose(COMMON_FLOATS))
    values, _ = packed.exact_weights(weights, mode=mode)
    product = dot(draws.backend, x, values.mT if transpose else values, x.dtype)
    options = {"transpose": transpose, "mode": mode}
    expected = with_epilogue(draws, product, x.dtype, options)
    return Call("quantized_matmul", (x, *weights), options, expected)


def rounded_matmul(draws):
    packing, dtype = draw_format(draws), draws.choose(COMMON_FLOATS)
    m, rows, length = _sizes_in_groups(draws, (), packing["group_size"])
    weights = draw_weights(draws, (rows, length), dtype, **packing, flavours=[normal, few_values])
    x = draws.array((m, length), draws.choose([dtype, np.float32]))
    product, dtype = quantized_product(draws, x, weights, True, packing)
    rounding = packed.rounding_error(x, weights, **packing) if x.size else 0
    is_open = ~(abs(exact(x).value) < MAX_ROUNDED).all(-1, keepdims=True)
    product = product._replace(error=open_where(is_open, product.error + rounding))
    options = {**packing, "precision": "int8"}
    return Call("quantized_matmul", (x, *weights), options, cast(product, dtype))


def _scaled_factor(draws, shape, dtype):
    """A matrix, its scales, and their product."""
    spans = [draws.choose([max(size, 1), SCALED_BLOCK, SCALED_BLOCK, 1]) for size in shape]
    lengths = [max(-(-size // span), span > 1) for size, span in zip(shape, spans, strict=True)]
    matrix = draws.array(shape, dtype, [normal, few_values])
    scales = draws.rng.uniform(-2, 2, np.int64(lengths)).astype(np.float32)
    whole = scales.repeat(spans[0], 0).repeat(spans[1], 1)[: shape[0], : shape[1]]
    return matrix, scales, matrix.astype(np.float64) * whole


def scaled_mm(draws):
    has_float8 = draws.backend.name != "mlx"
    kinds = [np.int8] + [float8_e4m3fn, float8_e4m3fn, float8_e5m2] * has_float8
    (m, n, k), first = draw_sizes(draws), draws.choose(kinds)
    a, of_a, left = _scaled_factor(draws, (m, k), first)
    b, of_b, right = _scaled_factor(draws, (k, n), draws.choose([first] * 4 + kinds))
    product = dot(draws.backend, left, right, np.float32)
    if draws.backend.uses_triton and np.int8 not in (a.dtype, b.dtype):
        size = magnitude(exact(left).value) @ magnitude(exact(right).value)
        product = product._replace(error=product.error + FLOAT8_ERROR * size)
    options = {"dtype": draws.choose(FLOATS[:3])} if draws.chance() else {}
    expected = with_epilogue(draws, product, options.get("dtype", bfloat16), options)
    return Call("scaled_mm", (a, b, of_a, of_b), options, expected, takes_out=True)
