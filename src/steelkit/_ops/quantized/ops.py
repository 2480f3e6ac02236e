"""quantize and dequantize as maps, and quantized_matmul as a product whose `b` has a format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.trace import Trace
from steelkit._ir.formats import WORD_BITS, Encoding, Format
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import Operand, View
from steelkit._ops import checks
from steelkit._ops.op import Autocast, Broadcast, Equation, Op, Parsed, Shapes, Sizes, optional
from steelkit._ops.products.epilogues import (
    after_scaling,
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
from steelkit._ops.quantized.codes import pack
from steelkit._ops.quantized.weights import (
    Weights,
    check_axes,
    check_extras,
    check_float,
    check_group_size,
    checked_encoding,
    find_codes,
    global_value,
    parse_format,
)
from steelkit._ops.tape.tape import write
from steelkit._runtime.builder import Builder, refuse_complex


@dataclass(frozen=True)
class Quantized(Op):
    """An Op on quantized weights. By default it treats each row by itself.

    Each subclass has an option `mode`, after those that exported programs already hold.
    """

    group_size: int
    bits: int

    def encoding(self) -> Encoding:
        return checked_encoding(self.options()["mode"], self.group_size, self.bits)

    def checked_rows(self, what: str, w: View) -> Encoding:
        """For floats that are to be quantized."""
        encoding, group_size, bits = self.encoding(), self.group_size, self.bits
        check_float(what, w.dtype)
        check_group_size(group_size, w.shape[-1])
        if w.shape[-1] % group_size or w.shape[-1] * bits % WORD_BITS:
            raise ValueError(
                f"{what} has shape {w.shape}, but its last axis must be a multiple of "
                f"group_size={group_size}, and fill whole words of 32 bits; pad it, or choose "
                "another group_size"
            )
        return encoding

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        labels = [*range(rank - 1), None]
        return Equation([labels] * len(arrays) + [()] * len(operands), labels)


@dataclass(frozen=True)
class Quantize(Quantized, name="quantize"):
    """Its operand is the global scale, if it has one."""

    mode: str = "affine"

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        w, group_size, bits, mode, global_scale = given
        options = parse_format(cls.name, group_size, bits, mode)
        check_extras(cls.name, mode, None, global_scale)
        return [w] if global_scale is None else [w, global_scale], options, None

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        [w] = arrays
        check_axes(w)
        encoding, (*rows, length) = self.checked_rows("w", w), w.shape
        global_scale = global_value("global_scale", *operands)
        words = builder.result((*rows, length * self.bits // WORD_BITS), DType.uint32)
        dtypes = [w.dtype.as_result] * 2 if encoding.is_affine else [DType.uint8]
        factors = [builder.result((*rows, length // self.group_size), dtype) for dtype in dtypes]
        builder.structure = len(builder.results)
        if w.size:
            code = find_codes(builder, w, encoding, factors, global_scale)
            codes = builder.temporary(w.shape, DType.uint8)
            write(builder, [(codes.in_groups(self.group_size), code)])
            pack(builder, codes, words, self.bits)

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        *rows, length = arrays[0]
        by_group = [(*rows, length // self.group_size)] * (2 if self.mode == "affine" else 1)
        return [(*rows, length * self.bits // WORD_BITS), *by_group]


@dataclass(frozen=True)
class Dequantize(Quantized, name="dequantize"):
    """Its operand is the global scale, if it has one."""

    dtype: DType | None
    mode: str = "affine"

    array_count, promoted = 3, 3

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        w, scales, biases, dtype, group_size, bits, mode, global_scale = given
        group_size, bits, _ = parse_format(cls.name, group_size, bits, mode)
        check_extras(cls.name, mode, biases is not None, global_scale)
        options = group_size, bits, checks.optional_dtype(cls.name, dtype), mode
        operands = [] if global_scale is None else [global_scale]
        return [w, scales, optional(biases), *operands], options, None

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Operand]) -> None:
        weights = Weights.checked(self.encoding(), *arrays)
        global_scale = global_value("global_scale", *operands)
        natural = DType.float32 if global_scale else DType.bfloat16
        check_float("dtype", self.dtype or natural)
        if weights.floats:
            natural = checks.float_result(builder, weights.floats)
        elif self.dtype:
            natural = self.dtype
        out = builder.result(weights.shape, self.dtype or natural)
        weights.dequantize(builder, out, natural, global_scale)

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        *rows, groups = arrays[1]
        return [(*rows, groups * self.group_size)]


@dataclass(frozen=True)
class QuantizedProduct(Quantized):
    """Its arrays are x, the weights' words, scales and biases, and any indices of x and of w."""

    transpose: bool

    array_count, promoted = 4, 4
    autocast = Autocast.LOWER_PRECISION

    def checked_weights(self, x: View, *arrays: Any) -> Weights:
        weights = Weights.checked(self.encoding(), *arrays)
        k = weights.shape[-1 if self.transpose else -2]
        if x.shape[-1:] != (k,):
            raise ValueError(
                f"x has shape {x.shape}, but w stands for weights of shape {weights.shape}, so "
                f"with transpose={self.transpose} the last axis of x must be {k}"
            )
        return weights

    def columns(self, scales: Sizes) -> Any:
        """How many the product has."""
        return scales[-2] if self.transpose else scales[-1] * self.group_size

    def as_factor(
        self, builder: Builder, weights: Weights, wide: DType
    ) -> tuple[View, Format | None]:
        """The `b` of a ProductProblem, and its format."""
        b, b_format = weights.as_factor(builder, wide)
        return (
            (b.transpose(), b_format and b_format.transpose()) if self.transpose else (b, b_format)
        )

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        x, _, scales, _, *indices = arrays[:6]
        return [(*broadcast(*picked_batches(x, scales, indices)), *x[-2:-1], self.columns(scales))]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        """The axis that is packed cannot be split."""
        batch, m, _ = product_labels(arrays[0], arrays[1], rank)
        of_x, of_w, *of_indices = batch_labels(batch, arrays[4:6])
        n = "n" if self.transpose else None
        x, weights, result = [*of_x, *m, None], [*of_w, n, None], [*batch, *m, n]
        others = [*of_indices, *[of_w] * len(arrays[6:]), *[result] * len(operands)]
        return Equation([x, *[weights] * 3, *others], result)


@dataclass(frozen=True)
class QuantizedMatmul(QuantizedProduct, name="quantized_matmul"):
    epilogue: Trace | None
    mode: str = "affine"
    allow_int8: bool = False

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        x, w, scales, biases, transpose, epilogue, operands, precision, *of_format = given
        name = cls.name
        group_size, bits, mode = parse_format(name, *of_format)
        check_extras(name, mode, biases is not None, None)
        traced = traced_epilogue(name, epilogue, operands)
        allow_int8 = checks.allows(name, precision, "int8")
        options = group_size, bits, bool(transpose), traced, mode, allow_int8
        return [x, w, scales, optional(biases), *operands], options, None

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Operand]) -> None:
        x, weights = arrays[0], self.checked_weights(*arrays)
        natural = checks.float_result(builder, (x, *weights.floats))
        self.lower_product(builder, x, weights, natural, operands)

    def lower_product(
        self,
        builder: Builder,
        x: View,
        weights: Weights,
        natural: DType,
        operands: Sequence[Operand],
        factor: Operand | None = None,
    ) -> None:
        """A `factor` multiplies the sums before the epilogue."""
        batch = checks.broadcast_shape(
            f"in x of shape {x.shape} and weights of shape {weights.shape}, the batches",
            [x.shape[:-2], weights.shape[:-2]],
        )
        refuse_complex(operands)
        shape = (*batch, *x.shape[-2:-1], self.columns(weights.factors[0].shape))
        results = [builder.result(shape, x) for x in result_dtypes(self.epilogue, None, natural)]
        builder.structure = self.epilogue.structure if self.epilogue else None
        (out, *others), wide = results, natural.widened
        operands = broadcast_operands(operands, out)
        graph = typed_epilogue(self.epilogue, wide, operands, results)
        if out.size == 0 or x.shape[-1] == 0:
            builder.map(graph.given([0.0]), operands, results)
            return
        if factor:
            graph, operands = after_scaling(graph, wide, operands, [factor.broadcast_to(shape)])

        def over_batch(view: View) -> View:
            return view.broadcast_to((*batch, *view.shape[-2:]))

        x = x if x.dtype.is_float else builder.copied(x, wide)
        b, b_format = self.as_factor(builder, weights, wide)
        problem = ProductProblem(
            *(x, over_batch(b), out, wide, graph, (*operands,)),
            b_format=b_format and b_format.with_arrays(*map(over_batch, b_format.arrays)),
            others=(*others,),
            allow_int8=self.allow_int8,
        )
        if x.rank == 1:
            x, problem = x.insert_axis(-2), problem.with_each_like_out(lambda y: y.insert_axis(-2))
        builder.problems.append(with_batches_merged(replace(problem, a=over_batch(x))))

    def returns_tuple(self) -> bool:
        return gives_tuple(self.epilogue)
