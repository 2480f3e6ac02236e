"""scaled_mm. Its scales go to the kernel if one varies along K, and otherwise into its epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import read
from steelkit._ir.expr.expressions import constant
from steelkit._ir.expr.trace import Trace
from steelkit._ir.problems import BlockScales, ProductProblem
from steelkit._ir.problems.products import SCALED_BLOCK
from steelkit._ir.view import Operand, View
from steelkit._ops.op import Broadcast, Equation, Op, Parsed, Shapes, Sizes
from steelkit._ops.products.epilogues import (
    after_scaling,
    broadcast_operands,
    gives_tuple,
    parse_epilogue,
    result_dtypes,
    typed_epilogue,
)
from steelkit._ops.products.matrices import check_factors, with_batches_merged
from steelkit._ops.products.ops import longest_exact_sum
from steelkit._ops.tape.tape import write
from steelkit._runtime.builder import Builder, refuse_complex


class _Factor(NamedTuple):
    """Both have K as their last axis."""

    matrix: View
    scales: View

    @property
    def varies_along_k(self) -> bool:
        return self.scales.shape[1] > 1

    @property
    def has_blocks_of_rows(self) -> bool:
        return self.scales.shape[0] not in (1, self.matrix.shape[0])

    def scales_by_row(self, builder: Builder) -> View:
        (rows, _), (blocks, columns), scales = self.matrix.shape, self.scales.shape, self.scales
        if self.has_blocks_of_rows:
            repeated = builder.temporary((blocks * SCALED_BLOCK, columns), scales.dtype)
            target = View.contiguous(repeated.slot, scales.dtype, (blocks, SCALED_BLOCK, columns))
            builder.copy(scales.insert_axis(1), target)
            scales = repeated.narrow(0, 0, rows)
        return scales.broadcast_to((rows, columns))

    def for_kernels(self, builder: Builder) -> "_Factor":
        """They take float32 scales, and none for each position along K."""
        (matrix, scales), wide = self, DType.float32
        if self.varies_along_k and scales.shape[1] == matrix.shape[1]:
            scaled = read(matrix).to(wide) * read(self.scales_by_row(builder)).to(wide)
            matrix, scales = builder.temporary_like(matrix, wide), builder.temporary((1, 1), wide)
            write(builder, [(matrix, scaled)])
            write(builder, [(scales, constant(1, wide))])
        return _Factor(matrix, builder.converted(scales, wide))


@dataclass(frozen=True)
class ScaledMM(Op, name="scaled_mm"):
    """Its arrays are a, b and their scales."""

    epilogue: Trace | None
    dtype: DType | tuple[DType | None, ...] | None

    array_count = 4

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        *arrays, epilogue, operands, dtype, out = given
        traced, dtype = parse_epilogue(cls.name, epilogue, operands, dtype, out)
        return [*arrays, *operands], (traced, dtype), out

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        a, b, scale_a, scale_b = arrays
        if a.rank != 2 or b.rank != 2:
            raise ValueError(f"got shapes {a.shape} and {b.shape}, but each must have two axes")
        check_factors(a, b)
        left = _Factor(a, _checked_scales("a", a, scale_a))
        right = _Factor(b.transpose(), _checked_scales("b", b, scale_b).transpose())
        builder.frozen.update(view.slot for view in arrays)
        (m, k), n = a.shape, b.shape[1]
        dtypes = result_dtypes(self.epilogue, self.dtype, DType.bfloat16)
        out, *others = results = [builder.result((m, n), dtype) for dtype in dtypes]
        builder.structure = self.epilogue.structure if self.epilogue else None
        refuse_complex([*operands, *results])
        operands = broadcast_operands(operands, out)
        graph = typed_epilogue(self.epilogue, DType.float32, operands, results)
        if out.size == 0 or k == 0:
            builder.map(graph.given([0.0]), operands, results)
            return

        left, right = left.for_kernels(builder), right.for_kernels(builder)
        if left.varies_along_k or right.varies_along_k:
            blocks, in_epilogue = _block_scales(builder, left, right), []
        else:
            scales = left.scales_by_row(builder), right.scales_by_row(builder).transpose()
            blocks, in_epilogue = None, [view.broadcast_to((m, n)) for view in scales]
        a, b = left.matrix, right.matrix.transpose()
        is_exact = not blocks and a.dtype is b.dtype is DType.int8 and k <= longest_exact_sum(a, b)
        sums = DType.int32 if is_exact else DType.float32
        graph, operands = after_scaling(graph, sums, operands, in_epilogue)
        problem = ProductProblem(a, b, out, sums, graph, (*operands,), others=(*others,))
        builder.problems.append(replace(with_batches_merged(problem), scales=blocks))

    def returns_tuple(self) -> bool:
        return gives_tuple(self.epilogue)

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        return [(arrays[0][0], arrays[1][1])]

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        """An axis whose scales come in blocks cannot be split."""
        a, b, scale_a, scale_b = arrays
        m = "m" if scale_a[:1] in ((), (1,), a[:1]) else None
        n = "n" if scale_b[-1:] in ((), (1,), b[-1:]) else None
        return Equation([[m, None], [None, n]] * 2 + [[m, n]] * len(operands), [m, n])


def _checked_scales(what: str, matrix: View, scales: View) -> View:
    if not (matrix.dtype.is_float8 or matrix.dtype is DType.int8):
        raise ValueError(
            f"{what} is {matrix.dtype}, but must be float8_e4m3fn, float8_e5m2 or int8"
        )
    if not scales.dtype.is_float:
        raise ValueError(f"scale_{what} is {scales.dtype}, but must be float32")
    if scales.rank < 2 and scales.size == 1:
        scales = scales.broadcast_to((1, 1))
    lengths = [(1, ceil_div(size, SCALED_BLOCK), size) for size in matrix.shape]
    if scales.rank != 2 or any(x not in y for x, y in zip(scales.shape, lengths, strict=True)):
        rows, columns = (" or ".join(map(str, dict.fromkeys(map(int, x)))) for x in lengths)
        raise ValueError(
            f"scale_{what} has shape {scales.shape}, but for {what} of shape {matrix.shape} it "
            f"needs two axes, with {rows} rows and {columns} columns"
        )
    return scales


def _block_scales(builder: Builder, left: _Factor, right: _Factor) -> BlockScales:
    blocks = ceil_div(left.matrix.shape[1], SCALED_BLOCK)
    scales = (
        left.scales_by_row(builder),
        right.scales if right.has_blocks_of_rows else right.scales_by_row(builder),
    )
    a, b = (view.broadcast_to((1, view.shape[0], blocks)) for view in scales)
    return BlockScales(a, b.transpose(), SCALED_BLOCK if right.has_blocks_of_rows else 1)
