"""quantize and dequantize as maps, and quantized_matmul as a product whose `b` has a format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.expressions import parameters, to_graph
from steelkit._ir.expr.trace import Trace
from steelkit._ir.formats import WORD_BITS, Affine
from steelkit._ir.problems import ProductProblem, ReduceProblem
from steelkit._ir.view import Operand, Shape, View
from steelkit._ops import checks
from steelkit._ops.op import Autocast, Broadcast, Equation, Op, Parsed, Shapes, Sizes
from steelkit._ops.products.epilogues import (
    broadcast_operands,
    gives_tuple,
    result_dtypes,
    traced_epilogue,
    typed_epilogue,
)
from steelkit._ops.products.matrices import (
    batch_labels,
    picked_batches,
    product_labels,
    with_batches_merged,
)
from steelkit._ops.quantized import affine
from steelkit._ops.quantized.codes import in_groups, pack, unpacked
from steelkit._runtime.builder import Builder, refuse_complex

BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class Quantized(Op):
    """An Op on weights in the affine format. By default it treats each row by itself."""

    group_size: int
    bits: int

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        labels = [*range(rank - 1), None]
        return Equation([labels] * len(arrays), labels)


class Quantize(Quantized, name="quantize"):
    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        w, *of_format = given
        return [w], parse_format(cls.name, *of_format), None

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        [w], group_size, bits = arrays, self.group_size, self.bits
        _check_format(w, group_size, bits)
        _check_float("w", w.dtype)
        *rows, length = w.shape
        if length % group_size:
            raise ValueError(
                f"w has shape {w.shape}, but its last axis must be a multiple of "
                f"group_size={group_size}; pad it, or choose another group_size"
            )
        words = builder.result((*rows, length * bits // WORD_BITS), DType.uint32)
        stored = [builder.result((*rows, length // group_size), w.dtype) for _ in range(2)]
        builder.structure = len(builder.results)
        if w.size == 0:
            return

        # Codes are found with the scale and bias as they are before rounding to a half.
        wide = w.dtype.widened
        exact = stored if wide is w.dtype else [builder.temporary(x.shape, wide) for x in stored]
        groups, by_group = in_groups(w, group_size), [x.insert_axis(-1) for x in exact]
        fold = affine.scale_and_bias(w.dtype, bits)
        builder.problems.append(
            ReduceProblem.arranged(fold, [groups], by_group, groups.shape, [w.rank])
        )
        if exact is not stored:
            for source, target in zip(exact, stored, strict=True):
                builder.copy(source, target)
        codes = builder.temporary(w.shape, DType.uint8)
        nearest = affine.nearest_code(w.dtype, bits)
        builder.map(nearest, [groups, *by_group], [in_groups(codes, group_size)])
        pack(builder, codes, words, bits)

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        *rows, length = arrays[0]
        by_group = (*rows, length // self.group_size)
        return [(*rows, length * self.bits // WORD_BITS), by_group, by_group]


@dataclass(frozen=True)
class Dequantize(Quantized, name="dequantize"):
    dtype: DType | None

    array_count, promoted = 3, 3

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        w, scales, biases, dtype, *of_format = given
        options = (*parse_format(cls.name, *of_format), checks.optional_dtype(cls.name, dtype))
        return [w, scales, required_biases(cls.name, biases)], options, None

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        (w, scales, biases), group_size = arrays, self.group_size
        shape = _weights_shape(arrays, group_size, self.bits)
        natural = checks.float_result(builder, (scales, biases))
        _check_float("dtype", self.dtype or natural)
        out = builder.result(shape, self.dtype or natural)
        codes = in_groups(unpacked(builder, w, self.bits), group_size)

        inputs = [codes, scales.insert_axis(-1), biases.insert_axis(-1)]
        code, scale, bias = parameters([view.dtype for view in inputs])
        weight = affine.weight(code, scale, bias, natural).widened().to(out.dtype)
        builder.map(to_graph([weight]), inputs, [in_groups(out, group_size)])

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        *rows, groups = arrays[1]
        return [(*rows, groups * self.group_size)]


@dataclass(frozen=True)
class QuantizedProduct(Quantized):
    """Its arrays are x, the weights' words, scales and biases, and any indices of x and of w."""

    transpose: bool

    array_count, promoted = 4, 4
    autocast = Autocast.LOWER_PRECISION

    def checked_shape(self, x: View, weights: Sequence[View]) -> Shape:
        """Of the weights, before any transpose."""
        shape = _weights_shape(weights, self.group_size, self.bits)
        k = shape[-1 if self.transpose else -2]
        if x.shape[-1:] != (k,):
            raise ValueError(
                f"x has shape {x.shape}, but w stands for weights of shape {shape}, so with "
                f"transpose={self.transpose} the last axis of x must be {k}"
            )
        return shape

    def columns(self, scales: Sizes) -> Any:
        """How many the product has."""
        return scales[-2] if self.transpose else scales[-1] * self.group_size

    def as_factor(self, weights: Sequence[View], batch: Shape) -> tuple[View, Affine]:
        """The `b` of a ProductProblem, and its format."""
        matrices = (view.transpose() if self.transpose else view for view in weights)
        b, scales, biases = (view.broadcast_to((*batch, *view.shape[-2:])) for view in matrices)
        return b, Affine(self.bits, self.group_size, self.transpose, scales, biases)

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        x, _, scales, _, *indices = arrays
        return [(*broadcast(*picked_batches(x, scales, indices)), *x[-2:-1], self.columns(scales))]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        """The axis that is packed cannot be split."""
        batch, m, _ = product_labels(arrays[0], arrays[1], rank)
        of_x, of_w, *of_indices = batch_labels(batch, arrays[4:])
        n = "n" if self.transpose else None
        x, weights, result = [*of_x, *m, None], [*of_w, n, None], [*batch, *m, n]
        return Equation([x, *[weights] * 3, *of_indices, *[result] * len(operands)], result)


@dataclass(frozen=True)
class QuantizedMatmul(QuantizedProduct, name="quantized_matmul"):
    epilogue: Trace | None

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        x, w, scales, biases, transpose, epilogue, operands, *of_format = given
        name = cls.name
        group_size, bits = parse_format(name, *of_format)
        options = (group_size, bits, bool(transpose), traced_epilogue(name, epilogue, operands))
        return [x, w, scales, required_biases(name, biases), *operands], options, None

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        x, *weights = arrays
        shape = self.checked_shape(x, weights)
        batch = checks.broadcast_shape(
            f"in x of shape {x.shape} and weights of shape {shape}, the batches",
            [x.shape[:-2], shape[:-2]],
        )
        natural = checks.float_result(builder, (x, *weights[1:]))
        refuse_complex(operands)
        shape = (*batch, *x.shape[-2:-1], self.columns(weights[1].shape))
        results = [builder.result(shape, x) for x in result_dtypes(self.epilogue, None, natural)]
        builder.structure = self.epilogue.structure if self.epilogue else None
        (out, *others), wide = results, natural.widened
        operands = broadcast_operands(operands, out)
        graph = typed_epilogue(self.epilogue, wide, operands, results)
        if out.size == 0 or x.shape[-1] == 0:
            builder.map(graph.given([0.0]), operands, results)
            return

        x = x if x.dtype.is_float else builder.copied(x, wide)
        b, b_format = self.as_factor(weights, batch)
        problem = ProductProblem(
            x, b, out, wide, graph, (*operands,), b_format=b_format, others=(*others,)
        )
        if x.rank == 1:
            x, problem = x.insert_axis(-2), problem.with_each_like_out(lambda y: y.insert_axis(-2))
        problem = replace(problem, a=x.broadcast_to((*batch, *x.shape[-2:])))
        builder.problems.append(with_batches_merged(problem))

    def returns_tuple(self) -> bool:
        return gives_tuple(self.epilogue)


def parse_format(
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


def required_biases(name: str, biases: Any) -> Any:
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


def _weights_shape(arrays: Sequence[View], group_size: int, bits: int) -> Shape:
    """Of the weights that words, scales and biases stand for, if the three fit together."""
    w, scales, biases = arrays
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
