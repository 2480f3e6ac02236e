"""The arithmetic of MLX's affine format, bit for bit."""

import math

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
from steelkit._ir.problems import Fold

_MAX_CODES = 1 << 8
_LEAST_SCALE = 1e-7  # MLX's, which keeps a constant group from dividing by zero
_NEARLY_ALL = 0.98  # of a dtype's range: it leaves room for twice the rounding of a bfloat16


def scale_and_bias(dtype: DType, bits: int) -> Fold:
    wide, largest = dtype.widened, float(dtype.as_result.finfo.max)
    value = parameters([dtype])[0].widened()
    low, high, other_low, other_high = parameters([wide] * 4)
    extremes = apply("minimum", low, other_low), apply("maximum", high, other_high)
    factors = _two_levels(low, high, largest) if bits == 1 else _levels(low, high, largest, bits)
    return Fold(
        prologue=to_graph([value, value]),
        combine=to_graph(extremes),
        identity=to_graph([constant(math.inf, wide), constant(-math.inf, wide)]),
        epilogue=to_graph(factors),
    )


def _two_levels(low: Expression, high: Expression, largest: float) -> list[Expression]:
    """They are the extremes. A range past the largest float is cut at both ends."""
    span = apply("minimum", apply("maximum", high - low, _LEAST_SCALE), largest)
    bias = where(span.equals(largest), (high * 0.5 + low * 0.5) - largest / 2, low)
    return [where((high < math.inf) & (low > -math.inf), span, math.nan), bias]


def _levels(low: Expression, high: Expression, largest: float, bits: int) -> list[Expression]:
    """Code 0 is the weight furthest from zero, and the scale is stretched until zero is a level."""
    starts_low = abs(low) > abs(high)
    edge = where(starts_low, low, high)
    step = apply("maximum", _ratio_of_difference(high, low, (1 << bits) - 1), _LEAST_SCALE)
    scale = where(starts_low, step, -step)
    steps_to_edge = apply("rint", edge / scale)
    # In a symmetric group the division may round below a tie. A level then falls on -edge, and
    # rounding the scale can push that past the largest float.
    is_huge = abs(edge) > _NEARLY_ALL * largest
    middle = 1 << bits - 1
    steps_to_edge = where(is_huge & (abs(steps_to_edge) < middle), -middle, steps_to_edge)
    is_tiny = steps_to_edge.equals(0)
    return [where(is_tiny, scale, edge / steps_to_edge), where(is_tiny, 0, edge)]


def _ratio_of_difference(x: Expression, y: Expression, divisor: Value) -> Expression:
    """(x - y) / divisor. Halving all three changes no bit, and the difference cannot overflow."""
    return (x * 0.5 - y * 0.5) / (divisor * 0.5)


def nearest_code(value: Expression, scale: Expression, bias: Expression, bits: int) -> Expression:
    code = apply("rint", _ratio_of_difference(value.widened(), bias, scale))
    return apply("minimum", code, (1 << bits) - 1).to(DType.uint8)  # which stops at 0


def weight(code: Expression, scale: Expression, bias: Expression, dtype: DType) -> Expression:
    """MLX rounds the product to the dtype of the scale, and then the sum to `dtype`.

    The product spans the group's whole range, so it may overflow where no weight does. Both terms
    are then scaled down by a power of two, which rounds them alike.
    """
    wide, wide_scale = dtype.widened, scale.widened()
    is_huge = abs(wide_scale) > float(scale.dtype.finfo.max) / _MAX_CODES
    shrink, grow = (
        where(is_huge, constant(x, wide_scale.dtype), 1) for x in (1 / _MAX_CODES, _MAX_CODES)
    )
    code = code.to(wide_scale.dtype)
    product = (code * (wide_scale * shrink)).to(scale.dtype).widened()
    # Without a choice here, a GPU would use an FMA. The other branch has the product's derivative.
    unfused = where(product.equals(product), product, code * wide_scale + math.nan)
    return ((unfused.to(wide) + bias.to(wide) * shrink.to(wide)) * grow.to(wide)).to(dtype)
