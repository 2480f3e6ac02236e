"""qqmm: `x`, and float weights, are rounded to what their format can hold, and then multiplied.

Nothing is packed. A rounded value is a code times a scale, which bfloat16 holds exactly, and global
scales multiply the product.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import read
from steelkit._ir.expr.expressions import Expression
from steelkit._ir.expr.trace import trace
from steelkit._ir.view import View
from steelkit._ops import checks
from steelkit._ops.op import Autocast, Broadcast, Equation, Parsed, Shapes, Sizes, optional
from steelkit._ops.products.ops import Matmul
from steelkit._ops.quantized import microscaled
from steelkit._ops.quantized.ops import Quantized, QuantizedMatmul
from steelkit._ops.quantized.weights import check_extras, find_codes, global_value, parse_format
from steelkit._ops.tape.tape import write
from steelkit._runtime.builder import Builder


@dataclass(frozen=True)
class QQMM(Quantized, name="qqmm"):
    """Its arrays are x, the weights and any scales. Its operands are the two global scales."""

    mode: str

    array_count, promoted = 3, 2
    autocast = Autocast.LOWER_PRECISION

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        x, w, scales, group_size, bits, mode, *global_scales = given
        options = parse_format(cls.name, group_size, bits, mode)
        if mode == "affine":
            raise ValueError(f'{cls.name}: mode must be "mxfp4", "mxfp8" or "nvfp4", got "affine"')
        for global_scale in global_scales:
            check_extras(cls.name, mode, None, global_scale)
        return [x, w, *map(optional, (scales, *global_scales))], options, None

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Any]) -> None:
        (x, w, scales), names = arrays, ("global_scale_x", "global_scale_w")
        of_x, of_w = global_scales = [*map(global_value, names, operands)]
        if w.rank != 2 or x.rank == 0:
            raise ValueError(
                f"x has shape {x.shape} and w has {w.shape}, but they need (..., K) and (N, K)"
            )
        if w.dtype.is_float == bool(scales):
            raise ValueError(
                f"w is {w.dtype} and scales are {'given' if scales else 'missing'}; pass float "
                "weights alone, or both results of quantize"
            )
        rounded, factor = self._rounded(builder, "x", x, of_x), None
        if of_x or of_w:
            factor = builder.temporary((), DType.float32)
            first, *second = (
                _constant(each) / microscaled.GLOBAL_RANGE for each in global_scales if each
            )
            write(builder, [(factor, first * second[0] if second else first)])
        if scales:
            op = QuantizedMatmul(self.group_size, self.bits, True, None, self.mode)
            weights = op.checked_weights(x, w, scales, None)
            op.lower_product(builder, rounded, weights, x.dtype.as_result, (), factor)
            return
        if x.shape[-1] != w.shape[-1]:
            raise ValueError(
                f"x has shape {x.shape} and w has {w.shape}, but their rows must be equally long"
            )
        factors = rounded, self._rounded(builder, "w", w, of_w).transpose()
        epilogue = trace(lambda sums, factor: sums * factor, (None, None)) if factor else None
        natural = checks.float_result(builder, (x, w))
        Matmul(epilogue, dtype=natural).lower(builder, factors, [factor] if factor else [])

    def _rounded(
        self, builder: Builder, what: str, x: View, global_scale: Expression | None
    ) -> View:
        """Its gradient passes straight through, by a term that is zero."""
        encoding, wide = self.checked_rows(what, x), x.dtype.widened
        out = builder.temporary(
            x.shape, x.dtype.as_result if x.dtype is not DType.float16 else wide
        )
        if x.size:
            scales = builder.temporary((*x.shape[:-1], x.shape[-1] // self.group_size), DType.uint8)
            code = find_codes(builder, x, encoding, [scales], global_scale)
            scale = microscaled.scale_value(read(scales.insert_axis(-1)), encoding).to(wide)
            value = read(x.in_groups(self.group_size)).widened()
            gain = microscaled.gain(global_scale and _constant(global_scale), wide)
            rounded = microscaled.code_value(code, encoding).to(wide) * scale
            write(
                builder,
                [(out.in_groups(self.group_size), rounded + (value - _constant(value)) * gain)],
            )
        return out

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        x, w, _ = arrays
        return [(*x[:-1], w[0])]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        rows, weights = range(rank - 1), ["n", None]
        return Equation([[*rows, None], weights, weights, (), ()], [*rows, "n"])


def _constant(value: Expression) -> Expression:
    """The same value, with no derivative."""
    return value.bits_as(value.dtype.storage).bits_as(value.dtype)
