"""matmul_reduce: a product whose epilogue ends in a fold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from steelkit._ir.problems import ProductProblem, Totals
from steelkit._ir.view import Operand, View, in_parts
from steelkit._ops import checks
from steelkit._ops.folds.carries import type_monoid
from steelkit._ops.folds.reductions import lower_fold
from steelkit._ops.folds.tracing import Monoid, trace_monoid
from steelkit._ops.op import Autocast, Broadcast, Equation, Op, Parsed, Shapes, Sizes
from steelkit._ops.products.complexes import lower_complex_product
from steelkit._ops.products.epilogues import broadcast_operands
from steelkit._ops.products.matrices import ProductShapes, with_batches_merged
from steelkit._ops.products.ops import Product
from steelkit._runtime.builder import Builder


@dataclass(frozen=True)
class MatmulReduce(Op, name="matmul_reduce"):
    monoid: Monoid
    allow_tf32: bool

    array_count, promoted = 2, 2
    autocast = Autocast.LOWER_PRECISION

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        a, b, operands, precision, *operator = given
        operands = checks.operand_tuple(cls.name, operands)
        monoid = trace_monoid(cls.name, 1 + len(operands) if operands else None, *operator)
        return [a, b, *operands], (monoid, checks.allows(cls.name, precision, "tf32")), None

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        (a, b), shapes = arrays, ProductShapes(*arrays)
        natural, shape = checks.inexact_result(builder, arrays), shapes.result
        checks.axis_index(builder, -1, shape)
        product = builder.shape_alone(shape, natural.widened)
        operands = broadcast_operands(operands, product)
        inputs = [replace(product, dtype=natural), *operands]
        fold, _, dtypes = type_monoid(self.monoid, inputs, builder.library, widens_first=True)
        builder.structure = self.monoid.epilogue.structure
        if product.size == 0 or a.shape[-1] == 0:
            builder.clear(zero := builder.temporary((), product.dtype))
            inputs = [zero.broadcast_to(shape), *operands]
            lower_fold(builder, inputs, fold, dtypes, [len(shape) - 1], keepdims=False)
            return

        results = (builder.result(shape[:-1], x).insert_axis(-1, shape[-1]) for x in dtypes)
        a, b = shapes.factors(a, b)
        if "n" not in shapes.sizes:  # then the product's last axis is m
            a, b = b.transpose(), a.transpose()
        totals, wide = Totals(fold.from_carries(), in_parts(results)), natural.component.widened
        problem = ProductProblem(
            a, b, product, wide, fold.prologue, in_parts(operands), self.allow_tf32, totals=totals
        )
        if len(shapes.sizes) < 3:
            problem = problem.with_each_like_out(lambda x: x.insert_axis(-2))
        problem = with_batches_merged(problem)
        if natural.is_complex:
            _lower_complex(builder, problem)
        else:
            builder.problems.append(problem)

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        return [Product().shapes(arrays, operands, broadcast)[0][:-1]]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        inputs, (*kept, folded), *_ = Product().equation(arrays, operands, rank + 1)
        return Equation(inputs, kept, ("k", folded))

    def returns_tuple(self) -> bool:
        return self.monoid.epilogue.structure is not None


def _lower_complex(builder: Builder, problem: ProductProblem) -> None:
    for place in problem.chunks(2 * problem.sizes[1]):
        chunk = problem.narrow(*place)
        product = builder.temporary(chunk.out.shape, chunk.out.dtype)
        lower_complex_product(builder, chunk.into(product))
        builder.problems.append(chunk.reduction(product))
