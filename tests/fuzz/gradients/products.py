"""The formulas of products. Each takes a Tape, and the arguments of the call of its name."""

import numpy as np
import torch
from support import packed
from support.numerics import is_float, widened

from fuzz.gradients import functions, steps


def _finished(tape, product, factors, epilogue=None, operands=(), **_):
    """Beside matrices of one half, the product's gradient is rounded to that."""
    dtypes = {x.dtype for x in factors if is_float(x.dtype)}
    if len(dtypes) == 1:
        product = steps.loosened(product, backward=steps.rounding_to(*dtypes))
    if epilogue is None:
        return product
    values = [product, *functions.arguments(tape, operands)]
    [result] = functions.apply(tape, epilogue, values, np.float64)
    return result.expand(product.shape)


def _product(tape, a, b, precision="full", **_):
    """Vectors are made matrices, for which alone a Bounded has a rule."""

    def in_tf32(x):
        return x.magnitude * 2**-10 * (precision == "tf32" and tape.backend.uses_triton)

    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    product = steps.loosened(left, in_tf32) @ steps.loosened(right, in_tf32)
    product = steps.loosened(product, backward=in_tf32)
    product = product[..., 0, :] if a.ndim == 1 else product
    return product[..., 0] if b.ndim == 1 else product


def matmul(tape, a, b, **options):
    return _finished(tape, _product(tape, tape[a], tape[b], **options), (a, b), **options)


def addmm(tape, c, a, b, alpha, beta, **options):
    product = alpha * matmul(tape, a, b, **options)
    return product + beta * tape[c] if beta else product


def block_masked_mm(tape, a, b, block_size, mask_out=None, mask_lhs=None, mask_rhs=None, **options):
    def masked(x, mask):
        if mask is None:
            return x
        rows, columns = (torch.arange(size) // block_size for size in x.shape[-2:])
        blocks = [-(-size // block_size) for size in x.shape[-2:]]
        factor = tape[mask].expand(*mask.shape[:-2], *blocks)[..., rows[:, None], columns]
        if is_float(mask.dtype):  # whose own gradient reads the blocks under 0 too
            return steps.only_where(factor != 0, x) * factor
        return torch.where(factor != 0, x, 0) * factor

    product = _product(tape, masked(tape[a], mask_lhs), masked(tape[b], mask_rhs), **options)
    return _finished(tape, masked(product, mask_out), (a, b), **options)


def _picked(x, indices):
    if indices is None:
        return x
    return x[None].flatten(0, -3)[torch.tensor(indices.astype(np.int64))]


def _as_tokens(picked, dtype, other):
    """Each product's share of a token's gradient is rounded to the token's dtype."""
    batch = np.broadcast_shapes(picked.shape[:-2], other.shape[:-2])
    copies = picked.expand(*batch, *picked.shape[-2:])
    return steps.loosened(copies, backward=steps.rounding_to(dtype))


def gather_mm(tape, a, b, lhs_indices, rhs_indices, sorted_indices):
    left, right = _picked(tape[a], lhs_indices), _picked(tape[b], rhs_indices)
    if a.shape[-2] > b.shape[-1]:
        return left @ _as_tokens(right, b.dtype, left)
    return _as_tokens(left, a.dtype, right) @ right


def segmented_mm(tape, a, b, segments):
    ranges = [slice(*pair) for pair in segments.reshape(-1, 2).tolist()]
    products = [tape[a][:, inside] @ tape[b][inside] for inside in ranges]
    return torch.cat(products).reshape(*segments.shape[:-1], a.shape[0], b.shape[1])


def _terms(tape, words, scales, biases, group_size, bits):
    """`scale * code` and `bias`, which a kernel may multiply by `x` apart."""
    codes = tape.constant(packed.codes_of(words, bits))
    groups = torch.arange(codes.shape[-1]) // group_size
    return codes * tape[scales][..., groups], tape[biases][..., groups]


def dequantize(tape, words, scales, biases, **packing):
    return torch.add(*_terms(tape, words, scales, biases, **packing))


def quantized_matmul(tape, *arguments, **options):
    return gather_qmm(tape, *arguments, None, None, **options)


def gather_qmm(tape, x, words, scales, biases, lhs, rhs, transpose, group_size, bits, **options):
    scaled, offsets = _terms(tape, words, scales, biases, group_size, bits)
    # A kernel may also add the terms first, and then even whole ones give products that round.
    weights = (scaled + offsets).detach()
    rounding = weights.magnitude * float(np.finfo(widened(x.dtype)).eps) / 2
    if packed.rounds_weights(tape.backend, x, (words, scales, biases)):
        rounding = steps.rounding_to(x.dtype)(weights)
    scaled = steps.loosened(scaled, lambda _: rounding)
    tokens, parts = _picked(tape[x], lhs), [_picked(terms, rhs) for terms in (scaled, offsets)]
    if lhs is not None or rhs is not None:
        tokens = _as_tokens(tokens, x.dtype, parts[0])
    products = (tokens @ (terms.mT if transpose else terms) for terms in parts)
    product = torch.add(*products)
    # An infinity may meet terms of both signs.
    product = steps.loosened(product, steps.open_unless_finite, steps.open_unless_finite)
    return _finished(tape, product, (x, scales, biases), **options)


def quantize(tape, w, group_size, bits):
    """The number of steps from the edge to zero is rounded, and so gets no gradient."""
    shape = (*w.shape[:-1], w.shape[-1] // group_size, group_size)
    groups, values = tape[w].reshape(shape), w.astype(widened(w.dtype)).reshape(shape)
    low, high = -steps.greatest(-groups), steps.greatest(groups)
    starts_low = abs(values.min(-1)) > abs(values.max(-1))
    step = np.maximum(np.ptp(values, -1) / (2**bits - 1), 1e-7)
    count = np.rint(np.where(starts_low, values.min(-1), -values.max(-1)) / step)

    starts_low, has_steps = tape.condition(starts_low), tape.condition(count)
    edge = torch.where(starts_low, low, high)
    step = torch.maximum((high - low) / (2**bits - 1), tape.constant(1e-7))
    stretched = edge / tape.constant(np.where(count == 0, 1, count))
    scales = torch.where(has_steps, stretched, torch.where(starts_low, step, -step))
    return None, scales, torch.where(has_steps, edge, 0)
