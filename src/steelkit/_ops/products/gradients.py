"""The gradients of products. With masks, they skip the blocks that the product skipped."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from steelkit._integers import round_up
from steelkit._ir.expr.arrays import read
from steelkit._ir.expr.expressions import call, parameters, times, to_graph
from steelkit._ir.problems import BlockMasks, ProductProblem
from steelkit._ir.view import View, first_along, merge_axes, only_views
from steelkit._ops.tape.tape import Tape
from steelkit._runtime.builder import Builder, conversion


class _Factor(NamedTuple):
    matrix: View
    mask: View | None

    def transpose(self) -> "_Factor":
        return _Factor(self.matrix.transpose(), self.mask and self.mask.transpose())


def has_epilogue(problem: ProductProblem) -> bool:
    return not problem.totals and problem.epilogue != conversion(
        problem.accumulator, problem.out.dtype
    )


def stored_product(builder: Builder, problem: ProductProblem) -> View:
    """A new array for its sums, which is laid out as `out` is."""
    whole = builder.allocations[problem.out.slot]
    assert whole is not None
    slot = builder.temporary(whole.shape, problem.accumulator).slot
    return replace(problem.out, slot=slot, dtype=problem.accumulator)


def also_storing(problem: ProductProblem, product: View) -> ProductProblem:
    inputs = parameters([problem.accumulator, *(x.dtype for x in problem.operands)])
    epilogue = to_graph([*call(problem.epilogue, inputs), inputs[0]])
    return replace(problem, epilogue=epilogue, others=(*problem.others, product))


def gradient_of(tape: Tape, problem: ProductProblem) -> View:
    """Of its `out`, in the `gradient_dtype`."""
    gradient, dtype = tape.gradient(problem.out), problem.gradient_dtype
    if gradient.dtype is not dtype:
        given, gradient = gradient, tape.builder.temporary_like(problem.out, dtype)
        tape.builder.copy(given, gradient)
    return gradient


def pull_back_product(tape: Tape, problem: ProductProblem) -> None:
    """For a product with no epilogue."""
    masks = problem.masks or BlockMasks(1, None, None, None)
    gradient = gradient_of(tape, problem)

    def values(matrix: View, mask: View | None) -> _Factor:
        return _Factor(tape.value(matrix), mask and tape.value(mask))

    a, b = values(problem.a, masks.lhs), values(problem.b, masks.rhs)
    g = values(gradient, masks.out)
    backward = _Backward(tape, problem, masks.block_size)
    backward.to_factor(_Factor(problem.a, masks.lhs), g, b.transpose())
    backward.to_factor(_Factor(problem.b, masks.rhs), a.transpose(), g)
    if tape.wants(masks.out):
        backward.to_mask(_Factor(gradient, masks.out), a, b)


class _Backward(NamedTuple):
    tape: Tape
    forward: ProductProblem
    block_size: int

    def to_factor(self, factor: _Factor, left: _Factor, right: _Factor) -> None:
        """The gradient of the masked factor is left @ right."""
        tape = self.tape
        if not (tape.wants(factor.matrix) or tape.wants(factor.mask)):
            return
        # A matrix that a batch shares gets one product with a long K, not a sum of products.
        batch = range(factor.matrix.rank - 2)
        shared = [x for x in batch if all(x in y.broadcast_axes for y in only_views(factor))]
        if shared:
            factor = _Factor(*(view and first_along(view, shared) for view in factor))  # type: ignore[arg-type]
            left = self._joined_along_k(left, shared)
            right = self._joined_along_k(right.transpose(), shared).transpose()
        if tape.wants(factor.matrix):
            mask = factor.mask and tape.value(factor.mask)
            self._multiply(_Factor(tape.target(factor.matrix), mask), left, right)
        if tape.wants(factor.mask):
            self.to_mask(factor, left, right)

    def to_mask(self, factor: _Factor, left: _Factor, right: _Factor) -> None:
        """The sum of each block of matrix * (left @ right). A block under 0 has a gradient too."""
        assert factor.mask is not None
        tape, matrix, wide = self.tape, self.tape.value(factor.matrix), self.forward.accumulator
        product = tape.builder.temporary(matrix.shape, wide)
        self._multiply(_Factor(product, None), left, right)
        for rows, columns in itertools.product(*map(self._runs_of_blocks, matrix.shape[-2:])):
            elements = (read(_in_blocks(x, rows, columns)).to(wide) for x in (product, matrix))
            tape.add([_over_blocks(factor.mask, rows, columns)], [times(*elements)])

    def _runs_of_blocks(self, size: int) -> Iterator["_Run"]:
        whole, rest = divmod(size, self.block_size)
        if whole:
            yield _Run(0, whole, 0, self.block_size)
        if rest:
            yield _Run(whole, 1, size - rest, rest)

    def _multiply(self, result: _Factor, left: _Factor, right: _Factor) -> None:
        views = merge_axes([*result, *left, *right], 0, result.matrix.rank - 2)
        (out, a, b), masks = only_views(views[::2]), views[1::2]
        blocks = BlockMasks(self.block_size, *masks) if any(masks) else None
        self.tape.emit(replace(self.forward.like(a, b, out), schedule=blocks))

    def _joined_along_k(self, factor: _Factor, axes: Sequence[int]) -> _Factor:
        """With the matrices along some batch axes side by side, each filled up to whole blocks."""
        k = round_up(factor.matrix.shape[-1], self.block_size)
        mask = factor.mask and self._side_by_side(factor.mask, axes, factor.mask.shape[-1])
        return _Factor(self._side_by_side(factor.matrix, axes, k), mask)

    def _side_by_side(self, view: View, axes: Sequence[int], k: int) -> View:
        builder, kept = self.tape.builder, [x for x in range(view.rank - 1) if x not in axes]
        view = view.permute([*kept, *axes, -1])
        [merged] = merge_axes([view], len(kept), view.rank)
        if merged.rank > len(kept) + 1 or k > view.shape[-1]:
            copy = builder.temporary((*view.shape[:-1], k), view.dtype)
            if k > view.shape[-1]:
                builder.clear(copy)
            builder.copy(view, copy.narrow(-1, 0, view.shape[-1]))
            [merged] = merge_axes([copy], len(kept), view.rank)
        for axis in axes:
            merged = merged.insert_axis(axis)
        return merged


class _Run(NamedTuple):
    """Blocks of one size along an axis."""

    first_block: int
    blocks: int
    start: int
    size: int


def _in_blocks(matrix: View, rows: _Run, columns: _Run) -> View:
    """With the axes (*batch, row block, row, column block, column)."""
    corner = matrix.narrow(-2, rows.start, 1).narrow(-1, columns.start, 1)
    axes = matrix.axes()[:-2]
    for run, stride in zip((rows, columns), matrix.strides[-2:], strict=True):
        axes += [(run.blocks, run.size * stride), (run.size, stride)]
    return corner.with_axes(axes)


def _over_blocks(mask: View, rows: _Run, columns: _Run) -> View:
    """Each value at every element of its block."""
    mask = mask.narrow(-2, rows.first_block, rows.blocks)
    mask = mask.narrow(-1, columns.first_block, columns.blocks)
    return mask.insert_axis(-2, rows.size).insert_axis(-1, columns.size)
