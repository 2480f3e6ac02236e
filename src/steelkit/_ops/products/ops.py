"""matmul, addmm and block_masked_mm, as ProductProblems."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType, complex_of
from steelkit._ir.expr.symbols import cast
from steelkit._ir.expr.trace import Trace, trace
from steelkit._ir.problems import BlockMasks, ProductProblem
from steelkit._ir.view import AnyOperand, Operand, Shape, View
from steelkit._ops import checks
from steelkit._ops.op import Autocast, Broadcast, Equation, Op, Parsed, Shapes, Sizes, optional
from steelkit._ops.products.complexes import lower_complex_product
from steelkit._ops.products.epilogues import broadcast_operands, traced_epilogue, typed_epilogue
from steelkit._ops.products.matrices import (
    check_factors,
    product_labels,
    rows_and_columns,
    with_batches_merged,
)
from steelkit._runtime.builder import Builder, has_complex, refuse_complex

BLOCK_SIZES = (32, 64, 128)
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
    dtype: DType | None = None

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        a, b, epilogue, operands, precision, dtype, out = given
        if epilogue is None and operands is _NO_OPERANDS and precision is _FULL and dtype is None:
            return [a, b], (None, False, None), out  # checks would add a third to a call
        traced = traced_epilogue(cls.name, epilogue, operands)
        return [a, b, *operands], (traced, *_precision_options(cls.name, precision, dtype)), out

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Operand]) -> None:
        a, b, *masks = arrays
        shapes = _Shapes(a, b)
        natural = checks.inexact_result(builder, (a, b))
        schedule = self._schedule(shapes, masks)
        out = builder.result(shapes.result, self.dtype or natural)
        operands = broadcast_operands(operands, out)
        given = [*arrays, out, *operands]
        if schedule:
            refuse_complex(given)
        graph = typed_epilogue(self.epilogue, natural.widened, operands, out)
        if out.size == 0 or a.shape[-1] == 0:
            builder.map(graph.given([0.0] * len(natural.parts)), operands, [out])
            return

        problem = ProductProblem(
            a=shapes.as_matrices("mk", a.broadcast_to(shapes.as_given("mk"))),
            b=shapes.as_matrices("kn", b.broadcast_to(shapes.as_given("kn"))),
            out=shapes.as_matrices("mn", out),
            accumulator=natural.component.widened,
            epilogue=graph,
            operands=tuple(shapes.as_matrices("mn", operand) for operand in operands),
            schedule=schedule,
            allow_tf32=self.allow_tf32,
        )
        if has_complex(given):
            lower_complex_product(builder, with_batches_merged(problem))
        else:
            builder.problems.append(with_batches_merged(problem))

    def _schedule(self, shapes: "_Shapes", masks: Sequence[View | None]) -> BlockMasks | None:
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

    def _schedule(self, shapes: "_Shapes", masks: Sequence[View | None]) -> BlockMasks | None:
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
        options = (beta != 0, *_precision_options(cls.name, precision, dtype))
        return [a, b, c, alpha, beta], options, out

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        (c, alpha, beta), dtype = operands, self.dtype
        checks.broadcast("c", c, _Shapes(*arrays).result, "the shape of a @ b")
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


def _precision_options(name: str, precision: Any, dtype: Any) -> tuple[bool, DType | None]:
    """`allow_tf32` and `dtype`."""
    if not isinstance(precision, str) or precision not in ("full", "tf32"):
        raise ValueError(f'{name}: precision must be "full" or "tf32", got {precision!r}')
    return precision == "tf32", checks.optional_dtype(name, dtype)


class _Shapes:
    """The shapes of a @ b, under NumPy's rules for batches and for 1-D operands."""

    def __init__(self, a: View, b: View) -> None:
        check_factors(a, b)
        self.sizes = {"k": a.shape[-1]}  # a vector has no "m", or no "n"
        if a.rank > 1:
            self.sizes["m"] = a.shape[-2]
        if b.rank > 1:
            self.sizes["n"] = b.shape[-1]
        self.batch = checks.broadcast_shape(
            f"in shapes {a.shape} and {b.shape}, the batches", [a.shape[:-2], b.shape[:-2]]
        )
        self.result = self.as_given("mn")

    def as_given(self, axes: str, block_size: int = 1) -> Shape:
        """The shape of an array over `axes` as the user has it: without a vector's missing axis."""
        sizes = (ceil_div(self.sizes[axis], block_size) for axis in axes if axis in self.sizes)
        return (*self.batch, *sizes)

    def as_matrices(self, axes: str, operand: AnyOperand) -> AnyOperand:
        """An array of the shape `as_given`, with any missing axis put back."""
        for position, axis in zip((-1, -2), reversed(axes), strict=True):
            if axis not in self.sizes:
                operand = operand.insert_axis(position)  # type: ignore[assignment]
        return operand
