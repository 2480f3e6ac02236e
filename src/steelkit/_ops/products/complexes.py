"""A product with complex numbers in it, as one real product between elementwise passes.

A complex matrix is a real one that is twice as long on its contiguous axis. If that is m or n, the
real product holds the products of all the parts, and a last pass combines them. If it is k, each
row of the other factor is followed by i times itself, and so the sums over k combine them. Either
way the larger factor is read in place, and a complex term takes four multiplications.
"""

from collections.abc import Sequence

from steelkit import _invariance
from steelkit._ir.dtypes import DType, complex_of
from steelkit._ir.expr.expressions import Expression, call, constant, parameters, to_graph
from steelkit._ir.expr.graph import identity_graph
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View, in_parts, merge_axes
from steelkit._runtime.builder import Builder

_FEW_COLUMNS = 8  # up to which a product is bound by reading the other factor


def lower_complex_product(builder: Builder, problem: ProductProblem) -> None:
    """For a Problem that no back end takes, since some of its arrays are complex."""
    a, b, out = problem.a, problem.b, problem.out
    accumulator, epilogue = problem.accumulator, problem.epilogue
    dtype = complex_of(accumulator)
    if _invariance.is_on():
        pass  # the sums over k must not combine the parts for some shapes alone
    elif _elements(a) >= _elements(b):
        a, b = _with_parts_along_k(builder, a, b, dtype)
    else:
        b, a = _with_parts_along_k(builder, b.transpose(), a.transpose(), dtype)
        a, b = a.transpose(), b.transpose()
    left, right = _real_matrix(builder, a.transpose()).transpose(), _real_matrix(builder, b)

    is_plain = epilogue == identity_graph([dtype]) and out.dtype.is_complex and not problem.others
    in_place = _as_real_columns(out) if is_plain and not a.dtype.is_complex else None
    *batch, m, n = out.shape
    sums = in_place or builder.temporary((*batch, left.shape[-2], right.shape[-1]), accumulator)
    builder.problems.append(problem.like(left, right, sums))
    if in_place:
        return
    blocks = [
        _interleaved(_interleaved(sums, -2, row, m), -1, column, n)
        for row in range(len(a.dtype.parts))
        for column in range(len(b.dtype.parts))
    ]
    inputs = [*blocks, *in_parts(problem.operands)]
    values = parameters([operand.dtype for operand in inputs])
    product, others = _combined(values[: len(blocks)]), values[len(blocks) :]
    builder.map(to_graph(call(epilogue, [*product, *others])), inputs, problem.outputs)


def _elements(matrix: View) -> int:
    return matrix.without_repeats().size


def _as_real_columns(matrix: View) -> View | None:
    """As a real matrix with twice the columns; None if no strides can say that."""
    [merged] = merge_axes([matrix.as_real()], matrix.rank - 1, matrix.rank + 1)
    return merged if merged.rank == matrix.rank else None


def _with_parts_along_k(
    builder: Builder, large: View, small: View, dtype: DType
) -> tuple[View, View]:
    """The same product with a real first factor, if that one's parts lie along k."""
    columns = _as_real_columns(large) if large.dtype.is_complex else None
    # Half of what a real factor would become is zeros, which cost more than a copy of the other.
    is_wasteful = not small.dtype.is_complex and small.shape[-1] > _FEW_COLUMNS
    if columns is None or is_wasteful:
        return large, small
    source = _once_for_batch(small)
    *batch, k, n = source.shape
    doubled = builder.temporary((*batch, 2 * k, n), dtype)
    real, *rest = (x.to(dtype.component) for x in parameters(small.dtype.parts))
    imag = rest[0] if rest else constant(0, dtype.component)
    rows = [_interleaved(doubled, -2, row, k) for row in range(2)]
    builder.map(to_graph([real, imag, -imag, real]), [source], rows)
    return columns, doubled.broadcast_to((*small.shape[:-2], 2 * k, n))


def _real_matrix(builder: Builder, matrix: View) -> View:
    """With a column for each part: a copy, unless the rows are contiguous."""
    if not matrix.dtype.is_complex:
        return matrix
    if columns := _as_real_columns(matrix):
        return columns
    copy = builder.copied(_once_for_batch(matrix), matrix.dtype)
    return _real_matrix(builder, copy.broadcast_to(matrix.shape))


def _once_for_batch(matrix: View) -> View:
    return matrix.with_axes([*matrix.without_repeats().axes()[:-2], *matrix.axes()[-2:]])


def _interleaved(matrix: View, axis: int, first: int, count: int) -> View:
    """`count` positions of an axis, evenly spaced over all of it."""
    axes = matrix.axes()
    size, stride = axes[axis]
    axes[axis] = count, size // count * stride
    return matrix.narrow(axis, first, 1).with_axes(axes)


def _combined(blocks: Sequence[Expression]) -> Sequence[Expression]:
    """The parts of a product, from the products of its factors' parts."""
    if len(blocks) < 4:
        return blocks
    real_real, real_imag, imag_real, imag_imag = blocks
    return real_real - imag_imag, real_imag + imag_real
