"""MLX's affine format: quantize and dequantize as maps, and quantized_matmul as a product."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.expressions import (
    Expression,
    Value,
    apply,
    constant,
    parameters,
    to_graph,
    where,
)
from steelkit._ir.expr.graph import Graph
from steelkit._ir.expr.trace import Trace
from steelkit._ir.formats import WORD_BITS, Affine
from steelkit._ir.problems import Fold, ProductProblem, ReduceProblem
from steelkit._ir.view import Operand, Shape, View
from steelkit._ops import checks
from steelkit._ops.products.epilogues import broadcast_operands, traced_epilogue, typed_epilogue
from steelkit._ops.products.matrices import with_batches_merged
from steelkit._ops.quantized.codes import in_groups, pack, unpacked
from steelkit._runtime.builder import Builder, refuse_complex
from steelkit._runtime.program import call

BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
_MAX_CODES = 1 << max(BITS)
_LEAST_SCALE = 1e-7  # MLX's, which keeps a constant group from dividing by zero
_NEARLY_ALL = 0.98  # of a dtype's range: it leaves room for twice the rounding of a bfloat16


def quantize(w: Any, group_size: Any, bits: Any, mode: Any, global_scale: Any) -> Any:
    options = _format("quantize", group_size, bits, mode, global_scale)
    return call("quantize", state_quantize, (w,), (), options)


def dequantize(
    w: Any,
    scales: Any,
    biases: Any,
    group_size: Any,
    bits: Any,
    mode: Any,
    global_scale: Any,
    dtype: Any,
) -> Any:
    name = "dequantize"
    options: tuple[Hashable, ...] = _format(name, group_size, bits, mode, global_scale)
    options += (checks.optional_dtype(name, dtype),)
    return call(name, state_dequantize, (w, scales, _given(name, biases)), (), options)


def quantized_matmul(
    x: Any,
    weights: tuple[Any, Any, Any],
    transpose: Any,
    group_size: Any,
    bits: Any,
    mode: Any,
    epilogue: Callable[..., Any] | None,
    operands: Any,
) -> Any:
    name, (w, scales, biases) = "quantized_matmul", weights
    group_size, bits = _format(name, group_size, bits, mode)
    options = (group_size, bits, bool(transpose), traced_epilogue(name, epilogue, operands))
    return call(name, state_packed_product, (x, w, scales, _given(name, biases)), operands, options)


def _format(
    name: str, group_size: Any, bits: Any, mode: Any, global_scale: Any = None
) -> tuple[int, int]:
    if not isinstance(mode, str) or mode != "affine":
        raise ValueError(f'{name}: mode must be "affine", the only one supported, got {mode!r}')
    if global_scale is not None:
        raise ValueError(
            f'{name}: mode "affine" has no global_scale, but got a {type(global_scale).__name__}; '
            "leave it out, or pass None"
        )
    return (
        64 if group_size is None else checks.integer(name, "group_size", group_size),
        4 if bits is None else checks.integer(name, "bits", bits),
    )


def _given(name: str, biases: Any) -> Any:
    if biases is None:
        raise ValueError(f'{name}: mode "affine" needs biases; pass all three results of quantize')
    return biases


def _check_format(w: View, group_size: int, bits: int) -> None:
    if group_size not in GROUP_SIZES:
        raise ValueError(f"group_size must be 32, 64 or 128, got {group_size}")
    if bits not in BITS:
        raise ValueError(f"bits must be 2, 3, 4, 5, 6 or 8, got {bits}")
    if w.rank < 2:
        raise ValueError(f"w has shape {w.shape}, but needs at least two axes")


def _check_float(what: str, dtype: DType) -> None:
    if not dtype.is_float:
        raise ValueError(f"{what} is {dtype}, but must be float16, bfloat16, float32 or float64")


def _weights_shape(w: View, scales: View, biases: View, group_size: int, bits: int) -> Shape:
    """Of the weights that the three arrays stand for, if they fit together."""
    _check_format(w, group_size, bits)
    if w.dtype is not DType.uint32:
        raise ValueError(f"w is {w.dtype}, but must be the uint32 words that quantize gives")
    words_in_group = group_size * bits // WORD_BITS
    groups, rest = divmod(w.shape[-1], words_in_group)
    advice = "pass the group_size and bits that w was quantized with"
    if rest:
        raise ValueError(
            f"w has shape {w.shape}, but with group_size={group_size} and bits={bits} its rows "
            f"must be a multiple of {words_in_group} words; {advice}"
        )
    for what, view in (("scales", scales), ("biases", biases)):
        _check_float(what, view.dtype)
        if view.shape != (*w.shape[:-1], groups):
            raise ValueError(
                f"{what} has shape {view.shape}, but w of shape {w.shape} with "
                f"group_size={group_size} and bits={bits} needs {(*w.shape[:-1], groups)}; {advice}"
            )
    return *w.shape[:-1], groups * group_size


def state_quantize(
    builder: Builder, arrays: Sequence[View], _: Sequence[Operand], group_size: int, bits: int
) -> None:
    [w] = arrays
    _check_format(w, group_size, bits)
    _check_float("w", w.dtype)
    *rows, length = w.shape
    if length % group_size:
        raise ValueError(
            f"w has shape {w.shape}, but its last axis must be a multiple of "
            f"group_size={group_size}; pad it, or choose another group_size"
        )
    words = builder.result((*rows, length * bits // WORD_BITS), DType.uint32)
    stored = [builder.result((*rows, length // group_size), w.dtype) for _ in ("scales", "biases")]
    builder.structure = len(builder.results)
    if w.size == 0:
        return

    # Codes are found with the scale and bias as they are before rounding to a half.
    exact = [builder.temporary(x.shape, w.dtype.widened) if w.dtype.is_half else x for x in stored]
    groups, by_group = in_groups(w, group_size), [x.insert_axis(-1) for x in exact]
    fold = _scale_and_bias(w.dtype, bits)
    builder.problems.append(
        ReduceProblem.arranged(fold, [groups], by_group, groups.shape, [w.rank])
    )
    if w.dtype.is_half:
        for source, target in zip(exact, stored, strict=True):
            builder.copy(source, target)
    codes = builder.temporary(w.shape, DType.uint8)
    builder.map(_nearest_code(w.dtype, bits), [groups, *by_group], [in_groups(codes, group_size)])
    pack(builder, codes, words, bits)


def _scale_and_bias(dtype: DType, bits: int) -> Fold:
    """Code 0 is the weight furthest from zero, and the scale is stretched until zero is a level."""
    wide = dtype.widened
    weight = parameters([dtype])[0].widened()
    low, high, other_low, other_high = parameters([wide] * 4)
    extremes = apply("minimum", low, other_low), apply("maximum", high, other_high)

    starts_low = abs(low) > abs(high)
    edge = where(starts_low, low, high)
    step = apply("maximum", _ratio_of_difference(high, low, (1 << bits) - 1), _LEAST_SCALE)
    scale = where(starts_low, step, -step)
    steps_to_edge = apply("rint", edge / scale)
    # In a symmetric group the division may round below a tie. A level then falls on -edge, and
    # rounding the scale can push that past the largest float.
    is_huge = abs(edge) > _NEARLY_ALL * _largest(dtype)
    middle = 1 << bits - 1
    steps_to_edge = where(is_huge & (abs(steps_to_edge) < middle), -middle, steps_to_edge)
    is_tiny = steps_to_edge.equals(0)
    return Fold(
        prologue=to_graph([weight, weight]),
        combine=to_graph(extremes),
        identity=to_graph([constant(math.inf, wide), constant(-math.inf, wide)]),
        epilogue=to_graph([where(is_tiny, scale, edge / steps_to_edge), where(is_tiny, 0, edge)]),
    )


def _largest(dtype: DType) -> float:
    import ml_dtypes  # which loads slowly

    return float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]


def _ratio_of_difference(x: Expression, y: Expression, divisor: Value) -> Expression:
    """(x - y) / divisor. Halving all three changes no bit, and the difference cannot overflow."""
    return (x * 0.5 - y * 0.5) / (divisor * 0.5)


def _nearest_code(dtype: DType, bits: int) -> Graph:
    weight, scale, bias = parameters([dtype, dtype.widened, dtype.widened])
    code = apply("rint", _ratio_of_difference(weight.widened(), bias, scale))
    return to_graph([apply("minimum", code, (1 << bits) - 1).to(DType.uint8)])  # which stops at 0


def state_dequantize(
    builder: Builder,
    arrays: Sequence[View],
    _: Sequence[Operand],
    group_size: int,
    bits: int,
    dtype: DType | None,
) -> None:
    w, scales, biases = arrays
    shape = _weights_shape(w, scales, biases, group_size, bits)
    natural = checks.float_result(builder, (scales, biases))
    _check_float("dtype", dtype or natural)
    out = builder.result(shape, dtype or natural)
    codes = in_groups(unpacked(builder, w, bits), group_size)

    inputs = [codes, scales.insert_axis(-1), biases.insert_axis(-1)]
    code, scale, bias = parameters([view.dtype for view in inputs])
    weight = _weight(code, scale, bias, natural)
    builder.map(to_graph([weight.widened().to(out.dtype)]), inputs, [in_groups(out, group_size)])


def _weight(code: Expression, scale: Expression, bias: Expression, dtype: DType) -> Expression:
    """MLX rounds the product to the dtype of the scale, and then the sum to `dtype`.

    The product spans the group's whole range, so it may overflow where no weight does. Both terms
    are then scaled down by a power of two, which rounds them alike.
    """
    wide, wide_scale = dtype.widened, scale.widened()
    is_huge = abs(wide_scale) > _largest(scale.dtype) / _MAX_CODES
    shrink, grow = (
        where(is_huge, constant(x, wide_scale.dtype), 1) for x in (1 / _MAX_CODES, _MAX_CODES)
    )
    code = code.to(wide_scale.dtype)
    product = (code * (wide_scale * shrink)).to(scale.dtype).widened()
    # Without a choice here, a GPU would use an FMA. The other branch has the product's derivative.
    unfused = where(product.equals(product), product, code * wide_scale + math.nan)
    return ((unfused.to(wide) + bias.to(wide) * shrink.to(wide)) * grow.to(wide)).to(dtype)


def state_packed_product(
    builder: Builder,
    arrays: Sequence[View],
    operands: Sequence[Operand],
    group_size: int,
    bits: int,
    transpose: bool,
    epilogue: Trace | None,
) -> None:
    x, *weights = arrays
    weights_shape = _weights_shape(weights[0], weights[1], weights[2], group_size, bits)
    depth, columns = weights_shape[:-3:-1] if transpose else weights_shape[-2:]
    if x.shape[-1:] != (depth,):
        raise ValueError(
            f"x has shape {x.shape}, but w stands for weights of shape {weights_shape}, so with "
            f"transpose={transpose} the last axis of x must be {depth}"
        )
    batch = checks.broadcast_shape(
        f"in x of shape {x.shape} and weights of shape {weights_shape}, the batches",
        [x.shape[:-2], weights_shape[:-2]],
    )
    natural = checks.float_result(builder, (x, *weights[1:]))
    refuse_complex(operands)
    out = builder.result((*batch, *x.shape[-2:-1], columns), natural)
    operands = broadcast_operands(operands, out)
    graph = typed_epilogue(epilogue, natural.widened, operands, out)
    if out.size == 0 or depth == 0:
        builder.map(graph.given([0.0]), operands, [out])
        return

    if not x.dtype.is_float:
        x = builder.copied(x, natural.widened)
    if x.rank == 1:
        x, out = x.insert_axis(-2), out.insert_axis(-2)
        operands = [operand.insert_axis(-2) for operand in operands]
    if transpose:
        weights = [view.transpose() for view in weights]
    a, b, scales, biases = (view.broadcast_to((*batch, *view.shape[-2:])) for view in (x, *weights))
    packing = Affine(bits, group_size, transpose, scales, biases)
    problem = ProductProblem(a, b, out, natural.widened, graph, tuple(operands), b_format=packing)
    builder.problems.append(with_batches_merged(problem))
