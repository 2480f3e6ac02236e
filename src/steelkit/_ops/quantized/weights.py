"""The arrays that stand for quantized weights: checking them, making them, and unpacking them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import read
from steelkit._ir.expr.expressions import Expression
from steelkit._ir.formats import MODES, RUN, WORD_BITS, Encoding, Packed
from steelkit._ir.problems import ReduceProblem
from steelkit._ir.view import Operand, Shape, View
from steelkit._ops import checks
from steelkit._ops.quantized import affine, microscaled
from steelkit._ops.quantized.codes import unpacked
from steelkit._ops.tape.tape import write
from steelkit._runtime.builder import Builder

BITS = (1, 2, 3, 4, 5, 6, 8)
GROUP_SIZES = (16, 32, 64, 128, 256)


def parse_format(name: str, group_size: Any, bits: Any, mode: Any) -> tuple[int, int, str]:
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(
            f'{name}: mode must be "affine", "mxfp4", "mxfp8" or "nvfp4", got {mode!r}'
        )
    usual = MODES[mode]
    return (
        usual.group_size if group_size is None else checks.integer(name, "group_size", group_size),
        usual.bits if bits is None else checks.integer(name, "bits", bits),
        mode,
    )


def check_extras(name: str, mode: str, has_biases: bool | None, global_scale: Any) -> None:
    """`has_biases` is None for a function that takes none."""
    if mode == "affine" and has_biases is False:
        raise ValueError(f'{name}: mode "affine" needs biases; pass all three results of quantize')
    if mode != "affine" and has_biases:
        raise ValueError(
            f'{name}: mode "{mode}" has no biases; leave them out, and pass what follows by keyword'
        )
    if mode != "nvfp4" and global_scale is not None:
        raise ValueError(
            f'{name}: mode "{mode}" has no global_scale, but got a {type(global_scale).__name__}; '
            "leave it out, or pass None"
        )


def checked_encoding(mode: str, group_size: int, bits: int) -> Encoding:
    usual = MODES[mode]
    if not usual.is_affine and (group_size, bits) != (usual.group_size, usual.bits):
        raise ValueError(
            f'mode "{mode}" has group_size={usual.group_size} and bits={usual.bits}, but got '
            f"{group_size} and {bits}; leave both out"
        )
    if bits not in BITS:
        raise ValueError(f"bits must be 1, 2, 3, 4, 5, 6 or 8, got {bits}")
    return usual._replace(group_size=group_size, bits=bits)


def check_axes(w: View) -> None:
    if w.rank < 2:
        raise ValueError(f"w has shape {w.shape}, but needs at least two axes")


def check_group_size(group_size: int, length: int) -> None:
    if group_size not in GROUP_SIZES and not 0 < group_size == length:
        raise ValueError(
            f"group_size must be 16, 32, 64, 128, 256 or a row's length, {length}, got {group_size}"
        )


def check_float(what: str, dtype: DType) -> None:
    if not dtype.is_float:
        raise ValueError(f"{what} is {dtype}, but must be float16, bfloat16, float32 or float64")


def global_value(what: str, scale: Operand | None = None) -> Expression | None:
    """One number for a whole array."""
    if isinstance(scale, View):
        if scale.size != 1:
            raise ValueError(f"{what} has shape {scale.shape}, but must be one number")
        scale = scale.with_axes([])
    if scale and scale.dtype.is_complex:
        raise ValueError(f"{what} is {scale.dtype}, but must be real")
    return read(scale).to(DType.float32) if scale else None


class Weights(NamedTuple):
    """Their codes run along the last axis."""

    encoding: Encoding
    words: View
    factors: Sequence[View]  # the scales, and any biases

    @staticmethod
    def checked(encoding: Encoding, w: View, scales: View, biases: View | None) -> "Weights":
        _, bits, group_size, _ = encoding
        check_axes(w)
        if w.dtype not in (DType.uint32, DType.int32):
            raise ValueError(
                f"w is {w.dtype}, but must be the uint32 words that quantize gives, or int32"
            )
        length = w.shape[-1] * WORD_BITS // bits
        check_group_size(group_size, length)
        advice = "pass the mode, group_size and bits that w was quantized with"
        if length * bits != w.shape[-1] * WORD_BITS or length % group_size:
            raise ValueError(
                f"w has shape {w.shape}, but with group_size={group_size} and bits={bits} its rows "
                f"must be a multiple of {math.lcm(group_size * bits, WORD_BITS) // WORD_BITS} "
                f"words; {advice}"
            )
        shape, factors = (*w.shape[:-1], length // group_size), [scales, biases][: 1 + bool(biases)]
        for what, view in zip(("scales", "biases"), factors, strict=False):
            assert view
            if encoding.is_affine:
                check_float(what, view.dtype)
            elif view.dtype is not DType.uint8:
                raise ValueError(
                    f"scales is {view.dtype}, but must be the uint8 that quantize gives in this "
                    "mode; view float8 scales as uint8"
                )
            if view.shape != shape:
                raise ValueError(
                    f"{what} has shape {view.shape}, but w of shape {w.shape} with "
                    f"group_size={group_size} and bits={bits} needs {shape}; {advice}"
                )
        return Weights(encoding, replace(w, dtype=DType.uint32), [x for x in factors if x])

    @property
    def shape(self) -> Shape:
        *rows, groups = self.factors[0].shape
        return *rows, groups * self.encoding.group_size

    @property
    def floats(self) -> Sequence[View]:
        """Those of its arrays that have a say in a result's dtype."""
        return self.factors if self.encoding.is_affine else ()

    def dequantize(
        self, builder: Builder, out: View, natural: DType, global_scale: Expression | None = None
    ) -> None:
        """Affine weights are rounded as MLX's are, to the `natural` dtype."""
        encoding, size = self.encoding, self.encoding.group_size
        code = read(unpacked(builder, self.words, encoding.bits).in_groups(size))
        scale, *bias = (read(x.insert_axis(-1)) for x in self.factors)
        if bias:
            weight = affine.weight(
                code, scale.to(scale.dtype.as_result), bias[0], natural
            ).widened()
        else:
            scale = microscaled.scale_value(scale, encoding).to(natural.widened)
            if global_scale:
                scale *= global_scale.to(scale.dtype) / microscaled.GLOBAL_RANGE
            weight = microscaled.code_value(code, encoding).to(scale.dtype) * scale
        write(builder, [(out.in_groups(size), weight)])

    def as_factor(self, builder: Builder, wide: DType) -> tuple[View, Packed | None]:
        """For a loader, as rows of codes. Rows that end inside a run are unpacked beforehand."""
        (*rows, length), size = self.shape, self.encoding.group_size
        if length % RUN:
            exact = self._replace(
                factors=[builder.converted(x, wide) for x in self.floats] or self.factors
            )
            exact.dequantize(builder, plain := builder.temporary(self.shape, wide), wide)
            return plain, None
        factors = [builder.converted(x, x.dtype.as_result) for x in self.factors]
        if size not in GROUP_SIZES or size == length:  # any groups can share a row's one scale
            size = math.gcd(size, 128)
            factors = [x.broadcast_to((*rows, length // size)) for x in factors]
        return self.words, Packed(self.encoding._replace(group_size=size), False, (*factors,))


def find_codes(
    builder: Builder,
    w: View,
    encoding: Encoding,
    factors: Sequence[View],
    global_scale: Expression | None = None,
) -> Expression:
    """Fills the scales and any biases. Returns the code of each weight, `in_groups`."""
    dtype, wide, groups = w.dtype.as_result, w.dtype.widened, w.in_groups(encoding.group_size)

    def folded(fold: Any, outputs: Sequence[View]) -> list[Expression]:
        by_group = [x.insert_axis(-1) for x in outputs]
        problem = ReduceProblem.arranged(fold, [groups], by_group, groups.shape, [w.rank])
        builder.problems.append(problem)
        return [*map(read, by_group)]

    if encoding.is_affine:
        # Codes are found with the scale and bias as they are before rounding to a half.
        exact = factors if wide is dtype else [builder.temporary(x.shape, wide) for x in factors]
        scale, bias = folded(affine.scale_and_bias(w.dtype, encoding.bits), exact)
        for source, target in zip(exact, factors, strict=True):
            if source is not target:
                builder.copy(source, target)
        return affine.nearest_code(read(groups), scale, bias, encoding.bits)
    scales, gain = factors[0].insert_axis(-1), microscaled.gain(global_scale, wide)
    [size] = folded(microscaled.greatest_size(w.dtype), [builder.temporary(factors[0].shape, wide)])
    write(builder, [(scales, microscaled.nearest_scale(size, dtype, encoding, gain))])
    return microscaled.nearest_code(read(groups), read(scales), encoding, gain)
