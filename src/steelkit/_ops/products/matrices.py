"""The factors of a product: their shapes, and layouts with as few batch axes as can be."""

from dataclasses import replace
from itertools import zip_longest
from typing import Any

from steelkit._integers import ceil_div
from steelkit._ir.problems import BlockMasks, ProductProblem
from steelkit._ir.view import AnyOperand, Shape, View, merge_axes
from steelkit._ops import checks
from steelkit._ops.op import Labels, Shapes, Sizes


def check_factors(a: View, b: View) -> None:
    if a.rank == 0 or b.rank == 0:
        raise ValueError(f"got shapes {a.shape} and {b.shape}, but each needs at least one axis")
    columns, rows = a.shape[-1], b.shape[-2] if b.rank > 1 else b.shape[0]
    if rows != columns:
        raise ValueError(
            f"cannot multiply shapes {a.shape} and {b.shape}: a has {columns} columns, "
            f"so b needs {columns} rows, not {rows}"
        )


class ProductShapes:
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

    def factors(self, a: View, b: View) -> tuple[View, View]:
        """As matrices, with the whole batch."""
        a, b = a.broadcast_to(self.as_given("mk")), b.broadcast_to(self.as_given("kn"))
        return self.as_matrices("mk", a), self.as_matrices("kn", b)


def rows_and_columns(a: Sizes, b: Sizes) -> Sizes:
    """The last axes of a product, to which a vector adds none."""
    return *a[-2:-1], *(b[-1:] if len(b) > 1 else ())


def product_labels(a: Sizes, b: Sizes, rank: int) -> tuple[Labels, Labels, Labels]:
    """Of the batch, the rows and the columns of a product that has this rank."""
    m, n = ["m"] if len(a) > 1 else [], ["n"] if len(b) > 1 else []
    return range(rank - len(m) - len(n)), m, n


def picked_batches(a: Sizes, b: Sizes, indices: Shapes) -> list[Sizes]:
    """The factors' batch shapes. `indices` is empty, or has for each factor a shape or None."""
    pairs = zip_longest((a, b), indices)
    return [matrices[:-2] if picks is None else picks for matrices, picks in pairs]


def batch_labels(batch: Labels, indices: Shapes) -> list[Labels]:
    """Of the factors, and then of those `indices`. Matrices that are picked cannot be split."""
    of_factors = [batch if picks is None else () for picks in indices or (None, None)]
    return of_factors + [batch] * len(indices)


def with_batches_merged(problem: ProductProblem) -> ProductProblem:
    """From any number of batch axes, even none."""
    masks, b_format = problem.masks, problem.b_format
    by_row: list[Any] = [problem.a]
    problem.with_each_like_out(by_row.append)
    others: list[Any] = [problem.b, *(b_format.arrays if b_format else ())]
    if masks:
        others += masks.out, masks.lhs, masks.rhs

    by_row, others = _merged_together(by_row, others, len(problem.batch_shape))
    if masks:
        masks, others = BlockMasks(masks.block_size, *others[-3:]), others[:-3]
    else:
        by_row, others = _batch_folded_into_rows(by_row, others)

    (a, *like_out), (b, *of_format) = by_row, others
    problem = problem.with_each_like_out(lambda _: like_out.pop(0))
    return replace(
        problem, a=a, b=b, schedule=masks, b_format=b_format and b_format.with_arrays(*of_format)
    )


def _merged_together(first: list[Any], second: list[Any], rank: int) -> tuple[list[Any], list[Any]]:
    merged = merge_axes([*first, *second], 0, rank)
    return merged[: len(first)], merged[len(first) :]


def _batch_folded_into_rows(by_row: list[Any], weights: list[View]) -> tuple[list[Any], list[View]]:
    """Make one tall product of a batch that shares its `b`, where the strides allow."""
    inner = weights[0].rank - 3
    folded = merge_axes(by_row, inner, inner + 2)
    if any(view.strides[inner] for view in weights) or folded[0].rank == weights[0].rank:
        return by_row, weights
    weights = [view.with_axes([*view.axes()[:inner], *view.axes()[-2:]]) for view in weights]
    return _merged_together(folded, weights, inner)
