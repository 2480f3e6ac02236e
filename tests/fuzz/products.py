"""Drawn products: dense, masked, picked by index, and with quantized weights."""

import math

import numpy as np
from ml_dtypes import bfloat16, finfo
from support import packed
from support.numerics import FLOATS, HALVES
from support.picked import picked

from fuzz.draws import COMMON_FLOATS, FINITE_VALUES, Call, few_values, normal
from fuzz.estimates import (
    Estimate,
    cast,
    dot,
    exact,
    magnitude,
    may_overflow,
    open_where,
    precise,
    through,
    tiny,
)
from fuzz.functions import Function, Grower, arguments_of

TF32_ERROR = 2 * 2**-10  # each factor keeps ten bits


def draw_sizes(draws, batch=()):
    return draws.sizes(
        3, (1 << 24) // max(math.prod(batch), 1), longest=draws.choose([263, 263, 1031])
    )


def _dtypes(draws):
    first = draws.choose(COMMON_FLOATS)
    second = draws.choose([first] * 4 + [draws.choose([*FLOATS, *FLOATS, np.int8, np.bool])])
    return (second, first) if draws.chance() else (first, second)


def draw_factors(draws, dtypes, flavours=None):
    batch = draws.batch()
    m, n, k = draw_sizes(draws, batch)
    a = draws.array((*draws.broadcastable(batch), m, k), dtypes[0], flavours)
    return a, draws.array((*draws.broadcastable(batch), k, n), dtypes[1], flavours)


def _dense(draws, a, b, options):
    """The product's Estimate, and the dtype that it is stored in."""
    dtype = draws.backend.promote(a.dtype, b.dtype)
    product = dot(draws.backend, a, b, dtype)
    if options.get("precision") == "tf32" and draws.backend.uses_triton:
        size = magnitude(precise(a, dtype)) @ magnitude(precise(b, dtype))
        product = product._replace(error=product.error + TF32_ERROR * size)
    return product, dtype


def _number(draws):
    return draws.vary(draws.choose([[0.5, -2.25, 0.1, 0.0, np.inf], [3, 0, 1, 100]]))


def with_epilogue(draws, product, dtype, options):
    """The Estimate of what is stored. An epilogue, if one is drawn, goes into `options`."""
    if draws.chance():
        shape = product.value.shape
        operands = tuple(
            _number(draws)
            if draws.chance(4)
            else draws.array(draws.broadcastable(shape), draws.dtype())
            for _ in range(draws.choose(range(4)))
        )
        arguments = arguments_of([product, *operands])
        epilogue = Function([Grower(draws, arguments).expression(arguments[0])])
        options |= {"epilogue": epilogue, "operands": operands}
        approximates = draws.backend.uses_triton and dtype in HALVES
        [product] = epilogue.estimate(product, *operands, approximates=approximates)
        product = product.map(lambda x: np.broadcast_to(x, shape))
    return cast(product, dtype)


def _options(draws):
    options = {"precision": "tf32"} if draws.chance(8) else {}
    return options | ({"dtype": draws.choose(FLOATS)} if draws.chance(6) else {})


def matmul(draws):
    a, b = draw_factors(draws, _dtypes(draws))
    if a.ndim == 2 and draws.chance(6):
        a = draws.array(a.shape[1:], a.dtype)
    if b.ndim == 2 and draws.chance(6):
        b = draws.array(b.shape[:1], b.dtype)
    options = _options(draws)
    product, dtype = _dense(draws, a, b, options)
    expected = with_epilogue(draws, product, options.get("dtype", dtype), options)
    return Call("matmul", (a, b), options, expected, takes_out=True)


def byte_matmul(draws):
    a, b = draw_factors(draws, [draws.choose([np.int8, np.uint8]) for _ in range(2)])
    product = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int32)
    return Call("matmul", (a, b), {}, exact(product), takes_out=True)


def complex_matmul(draws):
    dtypes = draws.choose([(np.complex64,) * 2, (np.complex64, np.float32)])
    a, b = draw_factors(draws, dtypes[:: draws.choose([1, -1])], FINITE_VALUES)
    return Call("matmul", (a, b), {}, dot(draws.backend, a, b, np.complex64), takes_out=True)


def addmm(draws):
    (a, b), options = draw_factors(draws, _dtypes(draws)), _options(draws)
    product, dtype = _dense(draws, a, b, options)
    c = draws.array(draws.broadcastable(product.value.shape), draws.choose([dtype, *FLOATS]))
    alpha, beta = draws.vary([1.0, -0.5, 3.0]), draws.choose([1.0, 0.0, -2.5])
    total = through(lambda x: alpha * x, [product], product.dtype, epsilons=1)
    if beta:
        added = through(
            lambda x: beta * x, [cast(exact(c), product.dtype)], product.dtype, epsilons=1
        )
        total = through(np.add, [total, added], product.dtype, epsilons=1)
    expected = cast(total, options.get("dtype", dtype))
    return Call("addmm", (c, a, b, alpha, beta), options, expected, takes_out=True)


def block_masked_mm(draws):
    (a, b), block_size = draw_factors(draws, _dtypes(draws)), draws.choose([32, 64, 128])
    batch, (m, k), n = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:], b.shape[-1]
    options, factors = _options(draws), {}
    for name, sizes in [("mask_out", (m, n)), ("mask_lhs", (m, k)), ("mask_rhs", (k, n))]:
        blocks, mask = (*batch, *(-(-size // block_size) for size in sizes)), np.ones(())
        if draws.chance():
            dtype = draws.choose([np.bool, np.bool, np.float32, bfloat16, np.int8])
            mask = options[name] = draws.array(draws.broadcastable(blocks), dtype, [few_values])
        whole = np.broadcast_to(mask.astype(float), blocks).repeat(block_size, -2)
        factors[name] = whole.repeat(block_size, -1)[..., : sizes[0], : sizes[1]]

    product, dtype = _dense(draws, a[..., :0], b[..., :0, :], options)
    for start in range(0, k, block_size):
        block = slice(start, start + block_size)
        part, _ = _dense(draws, a[..., block], b[..., block, :], options)
        factor = factors["mask_lhs"][..., start, None] * factors["mask_rhs"][..., start, None, :]
        part = _masked(part, factor)
        product = through(np.add, [product, part], product.dtype, epsilons=1)
    if any(options[name].dtype != np.bool for name in options.keys() & {"mask_lhs", "mask_rhs"}):
        # A mask may multiply its operand before the product does.
        large_a, large_b = (may_overflow(4 * magnitude(exact(x).value), dtype) for x in (a, b))
        is_open = large_a.any(-1, keepdims=True) | large_b.any(-2, keepdims=True)
        product = product._replace(error=open_where(is_open, product.error))
    product = _masked(product, factors["mask_out"])
    expected = with_epilogue(draws, product, options.get("dtype", dtype), options)
    return Call("block_masked_mm", (a, b, block_size), options, expected, takes_out=True)


def _masked(x, factor):
    """Under a 0, nothing of `x` is seen."""
    scaled = through(lambda value: factor * value, [x], x.dtype, epsilons=1)
    return scaled.map(lambda part: np.where(factor != 0, part, 0))


def _indices(draws, shape, count):
    dtype = draws.choose([np.int32, np.int64, np.uint32, np.uint8, np.int16, np.uint64])
    some = draws.rng.integers(min(count, np.iinfo(dtype).max), size=draws.vary([64, 64, 2, 1]))
    return np.asarray(draws.rng.choice(some, shape), dtype)


def _picks(draws, tokens):
    """For each factor, its batch shape and its indices or None; and whether they are sorted."""
    shape = draws.choose([(tokens,), (tokens,), (tokens // 2, 2), ()])
    by_index = draws.choose([(False, True), (False, True), (True, True), (True, False)])
    batches, indices = [], []
    for has_indices in by_index:
        stack = draws.choose([(5,), (2, 3), (1,), (19,), ()])
        batch = draws.choose([shape, shape, draws.broadcastable(shape)])
        batches.append(stack if has_indices else batch)
        indices.append(_indices(draws, batch, math.prod(stack)) if has_indices else None)
    is_sorted = by_index == (False, True) and draws.chance()
    if is_sorted:
        indices[1] = np.sort(indices[1], axis=None).reshape(indices[1].shape)
    return batches, indices, is_sorted


def gather_mm(draws):
    tokens, *sizes = draws.sizes(4, 1 << 22, longest=263)
    (m, n, k), dtypes = sizes, _dtypes(draws)
    batches, indices, is_sorted = _picks(draws, tokens)
    shapes = (*batches[0], draws.choose([m, 1]), k), (*batches[1], k, n)
    factors = [*map(draws.array, shapes, dtypes)]
    product, dtype = _dense(draws, *map(picked, factors, indices), {})
    options = {"sorted_indices": is_sorted}
    return Call("gather_mm", (*factors, *indices), options, cast(product, dtype))


def segmented_mm(draws):
    shape, dtypes = draws.choose([(3,), (8,), (2, 2), (), (0,)]), _dtypes(draws)
    m, n, k = draw_sizes(draws, shape)
    a, b = draws.array((m, k), dtypes[0]), draws.array((k, n), dtypes[1])
    segments = _indices(draws, (*shape, 2), k + 1)
    segments = np.sort(segments) if draws.vary([True, True, False]) else segments
    if draws.for_gradients:  # which refuse segments that overlap
        pairs = np.sort(segments, axis=None).reshape(-1, 2)
        segments = draws.rng.permutation(pairs).reshape(segments.shape)
    value, error = np.zeros((2, *shape, m, n), np.longdouble)
    for place in np.ndindex(shape):
        inside = slice(*segments[place].tolist())
        (value[place], error[place], _), _ = _dense(draws, a[:, inside], b[inside], {})
    expected = Estimate(value, error, draws.backend.promote(a.dtype, b.dtype))
    return Call("segmented_mm", (a, b, segments), {}, expected)


def draw_format(draws):
    bits = draws.choose([4, 4, 8, 1, *packed.BITS])
    return {
        "group_size": draws.choose([64, 32, 128, 256, 16 if bits % 2 == 0 else 32]),
        "bits": bits,
    }


def draw_weights(draws, shape, dtype, group_size, bits, flavours):
    *rows, length = shape
    words = draws.array((*rows, length * bits // 32), np.uint32)
    groups = (*rows, length // group_size)
    return words, draws.array(groups, dtype, flavours), draws.array(groups, dtype, flavours)


def quantized_matmul(draws):
    batch, packing, transpose = draws.batch(1), draw_format(draws), not draws.chance(4)
    m, rows, length = draw_sizes(draws, batch)
    length = -(-length // packing["group_size"]) * packing["group_size"]
    dtype = draws.choose(COMMON_FLOATS)
    shape = (*(batch if draws.chance(4) else ()), rows, length)
    weights = draw_weights(draws, shape, dtype, **packing, flavours=[normal, normal, few_values])
    x_dtype = draws.choose([dtype, dtype, *FLOATS[:3]])
    x = draws.array((*batch, draws.choose([m, 1]), length if transpose else rows), x_dtype)
    product, dtype = quantized_product(draws, x, weights, transpose, packing)
    options = {"transpose": transpose, **packing}
    expected = with_epilogue(draws, product, dtype, options)
    return Call("quantized_matmul", (x, *weights), options, expected)


def gather_qmm(draws):
    packing, transpose = draw_format(draws), not draws.chance(4)
    tokens, m, rows, length = draws.sizes(4, 1 << 20, longest=263)
    length = -(-length // packing["group_size"]) * packing["group_size"]
    batches, indices, is_sorted = _picks(draws, tokens)
    dtype, flavours = draws.choose(COMMON_FLOATS), [normal, normal, few_values]
    weights = draw_weights(draws, (*batches[1], rows, length), dtype, **packing, flavours=flavours)
    shape = (*batches[0], draws.choose([m, 1]), length if transpose else rows)
    x = draws.array(shape, draws.choose([dtype, dtype, *FLOATS[:3]]))
    factors = picked(x, indices[0]), [picked(part, indices[1]) for part in weights]
    product, dtype = quantized_product(draws, *factors, transpose, packing)
    options = {"transpose": transpose, **packing, "sorted_indices": is_sorted}
    return Call("gather_qmm", (x, *weights, *indices), options, cast(product, dtype))


def quantized_product(draws, x, weights, transpose, packing):
    """As `_dense`."""
    dtype = draws.backend.promote(x.dtype, weights[1].dtype)

    # A kernel may add the terms `scale * code` and `bias` apart.
    words, scales, biases = weights[0], *(precise(part, dtype) for part in weights[1:])
    values = packed.dequantized(words, scales, biases, **packing)
    sizes = packed.dequantized(words, abs(scales), abs(biases), **packing)
    values, sizes = (values.mT, sizes.mT) if transpose else (values, sizes)
    product = dot(draws.backend, x, values, dtype, sizes)
    if packed.rounds_weights(draws.backend, x, weights):
        spacing = np.maximum(abs(values), float(finfo(dtype).tiny)) * float(finfo(dtype).eps)
        product = product._replace(error=product.error + magnitude(exact(x).value) @ spacing / 2)
    # So an infinite x may meet terms of both signs.
    has_infinity = np.isinf(x).any(-1, keepdims=True)
    return product._replace(error=open_where(has_infinity, product.error)), dtype


def _shape_of_weights(draws, group_size):
    rows, groups = draws.sizes(2, (1 << 16) // group_size)
    return (*draws.batch(1), rows, max(groups, 1) * group_size)


def quantize(draws):
    packing = draw_format(draws)
    packing["bits"] = max(packing["bits"], 2)  # one bit has a rule of its own
    shape = _shape_of_weights(draws, packing["group_size"])
    w = draws.array(shape, draws.choose(FLOATS), FINITE_VALUES)
    return Call("quantize", (w,), packing, tuple(map(exact, packed.quantized(w, **packing))))


def dequantize(draws):
    packing = draw_format(draws)
    shape = _shape_of_weights(draws, packing["group_size"])
    weights = draw_weights(draws, shape, draws.choose(FLOATS), **packing, flavours=None)
    return Call("dequantize", weights, packing, _dequantized(*weights, **packing))


def _dequantized(words, scales, biases, **packing):
    """The bits of MLX's, unless a scale is so large that `scale * code` may overflow by itself."""
    bits, info = exact(packed.dequantized(words, scales, biases, **packing)), finfo(scales.dtype)
    scales, biases = (precise(x, np.float64) for x in (scales, biases))
    is_huge = (magnitude(scales) * 256 > float(info.max)).repeat(packing["group_size"], -1)
    value, product = (packed.dequantized(words, scales, x, **packing) for x in (biases, 0 * scales))
    error = float(info.eps) * magnitude(product) + tiny(bits.dtype)
    return Estimate(np.where(is_huge, value, bits.value), np.where(is_huge, error, 0), bits.dtype)
