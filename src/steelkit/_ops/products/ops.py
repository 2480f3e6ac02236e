"""matmul, addmm and block_masked_mm, as ProductProblems."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from steelkit._ir.dtypes import DType, complex_of
from steelkit._ir.expr.symbols import cast
from steelkit._ir.expr.trace import Trace, trace
from steelkit._ir.problems import BlockMasks, ProductProblem
from steelkit._ir.view import Operand, View
from steelkit._ops import checks
from steelkit._ops.op import Autocast, Broadcast, Equation, Op, Parsed, Shapes, Sizes, optional
from steelkit._ops.products.complexes import lower_complex_product
from steelkit._ops.products.epilogues import (
    broadcast_operands,
    gives_tuple,
    of_integers,
    parse_epilogue,
    result_dtypes,
    typed_epilogue,
)
from steelkit._ops.products.matrices import (
    ProductShapes,
    product_labels,
    rows_and_columns,
    with_batches_merged,
)
from steelkit._runtime.builder import Builder, has_complex, refuse_complex

BLOCK_SIZES = (32, 64, 128)
_LARGEST_BYTES = {DType.int8: 128, DType.uint8: 255}  # in magnitude
_NO_OPERANDS, _FULL = (), "full"


class Product(Op):
    """Its arrays are a, b and any block masks. Its operands broadcast to the result."""

    array_count, promoted = 2, 2
    autocast = Autocast.LOWER_PRECISION

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        a, b, *_ = arrays
        return [(*broadcast(a[:-2], b[:-2]), *rows_and_columns(a, b))]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        """In a mask, one element along m, n or k serves a block."""
        batch, m, n = product_labels(arrays[0], arrays[1], rank)
        a, b, result = [*batch, *m, "k"], [*batch, "k", *n], [*batch, *m, *n]
        inputs = [a, b, result, a, b][: len(arrays)] + [result] * len(operands)
        return Equation(inputs, result, ("k",))


@dataclass(frozen=True)
class Matmul(Product, name="matmul"):
    epilogue: Trace | None = None
    allow_tf32: bool = False
    dtype: DType | tuple[DType | None, ...] | None = None

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        a, b, epilogue, operands, precision, dtype, out = given
        if epilogue is None and operands is _NO_OPERANDS and precision is _FULL and dtype is None:
            return [a, b], (None, False, None), out  # checks would add a third to a call
        traced, dtype = parse_epilogue(cls.name, epilogue, operands, dtype, out)
        return [a, b, *operands], (traced, checks.allows(cls.name, precision, "tf32"), dtype), out

    def returns_tuple(self) -> bool:
        return gives_tuple(self.epilogue)

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Operand]) -> None:
        a, b, *masks = arrays
        shapes = ProductShapes(a, b)
        natural = self._natural_dtype(builder, a, b)
        schedule = self._schedule(shapes, masks)
        dtypes, least_float = result_dtypes(self.epilogue, self.dtype, natural), DType.float32
        if natural.is_integer and self.epilogue:
            dtypes, least_float = of_integers(builder.library, self.epilogue, self.dtype, operands)
        out, *others = results = [builder.result(shapes.result, dtype) for dtype in dtypes]
        builder.structure = self.epilogue.structure if self.epilogue else None
        operands = broadcast_operands(operands, out)
        given = [*arrays, *results, *operands]
        if schedule:
            refuse_complex(given)
        graph = typed_epilogue(self.epilogue, natural.widened, operands, results, least_float)
        if out.size == 0 or a.shape[-1] == 0:
            zero = 0 if natural.is_integer else 0.0
            builder.map(graph.given([zero] * len(natural.parts)), operands, results)
            return

        problem = ProductProblem(
            *shapes.factors(a, b),
            out=out,
            accumulator=natural.component.widened,
            epilogue=graph,
            operands=tuple(operands),
            schedule=schedule,
            allow_tf32=self.allow_tf32,
            others=tuple(others),
        ).with_each_like_out(lambda x: shapes.as_matrices("mn", x))
        if has_complex(given):
            lower_complex_product(builder, with_batches_merged(problem))
        else:
            builder.problems.append(with_batches_merged(problem))

    def _natural_dtype(self, builder: Builder, a: View, b: View) -> DType:
        if not {a.dtype, b.dtype} <= _LARGEST_BYTES.keys():
            return checks.inexact_result(builder, (a, b))
        if a.shape[-1] > (most := longest_exact_sum(a, b)):
            raise ValueError(
                f"a sum of {a.shape[-1]} products of {a.dtype} and {b.dtype} could overflow int32; "
                f"multiply at most {most} columns at a time"
            )
        return DType.int32

    def _schedule(self, shapes: ProductShapes, masks: Sequence[View | None]) -> BlockMasks | None:
        return None


@dataclass(frozen=True)
class BlockMaskedMM(Matmul, name="block_masked_mm"):
    block_size: int = 64

    array_count = 5

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        block_size, masks, *of_matmul = given
        (a, b, *operands), options, out = super().parse(of_matmul)
        options += (checks.integer(cls.name, "block_size", block_size),)
        return [a, b, *map(optional, masks), *operands], options, out

    def _natural_dtype(self, builder: Builder, a: View, b: View) -> DType:
        return checks.inexact_result(builder, (a, b))

    def _schedule(self, shapes: ProductShapes, masks: Sequence[View | None]) -> BlockMasks | None:
        size = self.block_size
        if size not in BLOCK_SIZES:
            raise ValueError(f"block_size must be 32, 64 or 128, got {size}")

        def blocks(what: str, axes: str, mask: View) -> View:
            sizes = " x ".join(str(shapes.sizes.get(axis, 1)) for axis in axes)
            meaning = f"the blocks of size {size} in {sizes} matrices, partial ones included"
            full = checks.broadcast(what, mask, shapes.as_given(axes, size), meaning)
            return shapes.as_matrices(axes, full)

        roles = (("mask_out", "mn"), ("mask_lhs", "mk"), ("mask_rhs", "kn"))
        checked = [mask and blocks(*role, mask) for role, mask in zip(roles, masks, strict=True)]
        return BlockMasks(size, *checked) if any(checked) else None


@dataclass(frozen=True)
class AddMM(Product, name="addmm"):
    """Its operands are c, alpha and beta."""

    reads_c: bool
    allow_tf32: bool
    dtype: DType | None

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        c, a, b, alpha, beta, precision, dtype, out = given
        alpha, beta = checks.number(cls.name, "alpha", alpha), checks.number(cls.name, "beta", beta)
        options = (
            beta != 0,
            checks.allows(cls.name, precision, "tf32"),
            checks.optional_dtype(cls.name, dtype),
        )
        return [a, b, c, alpha, beta], options, out

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        (c, alpha, beta), dtype = operands, self.dtype
        checks.broadcast("c", c, ProductShapes(*arrays).result, "the shape of a @ b")
        natural = checks.inexact_result(builder, arrays)
        addend = complex_of(natural) if c.dtype.is_complex else natural.component.widened
        if has_complex(operands):
            dtype = dtype or builder.library.storable(complex_of(natural))

        def scale_and_add(product: Any, alpha: Any, beta: Any, c: Any) -> Any:
            return alpha * product + beta * cast(c, addend)

        if self.reads_c:
            epilogue, operands = trace(scale_and_add, (None,) * 4), [alpha, beta, c]
        else:
            epilogue, operands = trace(lambda product, alpha: alpha * product, (None,) * 2), [alpha]
        Matmul(epilogue, self.allow_tf32, dtype).lower(builder, arrays, operands)


def longest_exact_sum(a: View, b: View) -> int:
    """Of products of their bytes, in int32."""
    return (2**31 - 1) // (_LARGEST_BYTES[a.dtype] * _LARGEST_BYTES[b.dtype])
