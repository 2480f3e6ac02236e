"""A loss on the rows of a product, such as a language model's, which never stores all the logits.

Back ends have no kernel for these Problems. They plan the ones that `in_passes` gives.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import as_function, read
from steelkit._ir.expr.expressions import (
    Expression,
    apply,
    call,
    constant,
    nodes_of,
    parameters,
    to_graph,
)
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems.folds import ReduceProblem
from steelkit._ir.problems.maps import MapProblem
from steelkit._ir.problems.products import ProductProblem, Totals
from steelkit._ir.problems.rows import Allocate, RowProblem, stages_of, summed
from steelkit._ir.view import Operand, View, only_views

Pass: TypeAlias = MapProblem | ProductProblem | ReduceProblem | RowProblem


@dataclass(frozen=True)
class LossGradients:
    """Dense arrays, or None where one is not wanted."""

    a: View | None = None  # (1, m, k)
    b: View | None = None  # (1, n, k), so transposed
    bias: View | None = None  # (1, 1, n)

    def __iter__(self) -> Iterator[View | None]:
        return iter((self.a, self.b, self.bias))


@dataclass(frozen=True)
class LossProblem:
    """losses = function(a @ b, *operands): a row function with one stage and one total.

    If the losses are only summed, their gradients are known up to a factor. So the forward pass
    can find those of the inputs while it has the logits, which saves computing them again.
    """

    product: ProductProblem  # one matrix, with no epilogue; its `out` holds nothing
    function: Graph
    operands: tuple[Operand, ...]  # shaped like the product
    has_bias: bool  # as the first operand, which is the only one that may have a gradient
    losses: View  # shaped like the product, with stride 0 along n
    is_summed: bool
    gradients: LossGradients = LossGradients()  # of `unit` times the sum, and never halves

    @property
    def outputs(self) -> tuple[View, ...]:
        return self.losses, *only_views([*self.gradients])

    @property
    def unit(self) -> float:
        """It keeps small probabilities within the range of float16."""
        return 2.0**14 if self.product.gradient_dtype is DType.float16 else 1.0

    def in_passes(self, allocate: Allocate) -> Iterator[Pass]:
        if any(self.gradients):
            yield from self.pull_back(allocate, None, self.gradients, self.product.chunks(self.n))
            return
        [fold], function = stages_of(self.function, 1 + len(self.operands), True)
        ones, shape = self.losses.without_repeats().shape, self.losses.shape
        carries = tuple(allocate(ones, dtype).broadcast_to(shape) for dtype in fold.carry)
        totals = Totals(fold.from_carries(), carries)
        yield replace(self.product, epilogue=fold.prologue, operands=self.operands, totals=totals)
        of_rows = [x.narrow(-1, 0, 1) for x in (self.product.out, *self.operands, *carries)]
        yield _map(self.losses.narrow(-1, 0, 1), *call(function, [*map(read, of_rows)]))

    @property
    def n(self) -> int:
        return self.losses.shape[-1]

    def pull_back(
        self,
        allocate: Allocate,
        seeds: View | None,
        targets: LossGradients,
        chunks: Sequence[tuple[int, int, int]],
    ) -> Iterator[Pass]:
        """Given the losses' gradients. Without them it takes `unit`, and stores the losses too."""
        wide = self.product.accumulator  # for sums over the chunks
        of_b = targets.b
        if of_b and len(chunks) > 1 and of_b.dtype is not wide:
            of_b = allocate(of_b.shape, wide)
        of_bias = targets.bias and allocate((1, len(chunks), self.n), wide)
        for number, chunk in enumerate(chunks):
            product = self.product.narrow(*chunk)
            logits, slopes = (
                allocate(product.out.shape, x) for x in (wide, product.gradient_dtype)
            )
            terms = of_bias and of_bias.narrow(1, number, 1)
            yield product.into(logits)
            yield self._rows(chunk, seeds, logits, slopes, terms)
            if targets.a:
                yield product.like(slopes, product.b.transpose(), targets.a.narrow(*chunk))
            if of_b:
                found = product.like(slopes.transpose(), product.a, of_b)
                yield replace(found, epilogue=_add(wide), operands=(of_b,)) if number else found
        if targets.b and of_b and of_b is not targets.b:
            yield _map(targets.b, read(of_b))
        if targets.bias and of_bias:
            yield summed([read(of_bias)], [targets.bias], of_bias.shape, [1])

    def _rows(
        self,
        chunk: tuple[int, int, int],
        seeds: View | None,
        logits: View,
        slopes: View,
        of_bias: View | None,
    ) -> RowProblem:
        """From a chunk's logits to their gradient, in one pass."""
        inputs = logits, *(x.narrow(*chunk) for x in self.operands)
        losses = self.losses.narrow(*chunk)
        forward = RowProblem(self.function, inputs, (), (losses,), (), 2)
        values = nodes_of(self.function, [*map(read, inputs)])
        seed = read(seeds.narrow(*chunk)) if seeds else constant(self.unit, losses.dtype)
        slope = forward.pull_back(values, [seed], False)[0]
        totals, sums = [] if seeds else [losses], only_views([of_bias])
        loss = values[self.function.outputs[0]]
        function = as_function(
            [slope.to(slopes.dtype), *[loss] * len(totals), *[slope] * len(sums)]
        )
        return RowProblem.arranged(*function, ([slopes], totals, sums), logits.shape, [2])


@dataclass(frozen=True)
class LossGradientProblem:
    """The backward pass of a LossProblem. It only scales the gradients, if that has them."""

    forward: LossProblem
    seeds: View  # the gradient of the losses, shaped like them
    targets: LossGradients

    @property
    def outputs(self) -> tuple[View, ...]:
        return only_views([*self.targets])

    def in_passes(self, allocate: Allocate) -> Iterator[Pass]:
        forward = self.forward
        if not forward.is_summed:
            chunks = forward.product.chunks(forward.n)
            yield from forward.pull_back(allocate, self.seeds, self.targets, chunks)
            return
        seed = read(self.seeds.with_axes(())) * (1 / forward.unit)
        for target, found in zip(self.targets, forward.gradients, strict=True):
            if target and found:  # a mean of no targets has an infinite seed, and gradients of 0
                yield _map(target, apply("times", read(found), seed))

    def in_one_chunk(self, allocate: Allocate) -> Iterator[Pass]:
        """As Problems that can be differentiated again."""
        whole = 1, 0, self.seeds.shape[1]
        return self.forward.pull_back(allocate, self.seeds, self.targets, [whole])


def _map(target: View, value: Expression) -> MapProblem:
    return MapProblem.arranged(*as_function([value.to(target.dtype)]), [target])


def _add(dtype: DType) -> Graph:
    product, earlier = parameters([dtype, dtype])
    return to_graph([product + earlier])
