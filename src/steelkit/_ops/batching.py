"""vmap: a Call is lowered for one member, and then each of its Problems gets a batch axis.

So it works for every Op, backward passes included. The few Problems that cannot take another axis
are repeated for each member, within the one call.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from steelkit._ir import problems as ir
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.bounds import BATCH
from steelkit._ir.view import View, only_views
from steelkit._ops.op import Call, Op
from steelkit._ops.products.matrices import with_batches_merged
from steelkit._runtime.builder import Builder
from steelkit._runtime.liveness import slots_in


def batched(call: Call, mapped: Iterable[bool]) -> Call:
    """The inputs that are `mapped` have one more axis in front, and so have all the results."""
    op = call.op
    return call._replace(op=_Batched(op.name, type(op), (*op.options().values(),), (*mapped,)))


@dataclass(frozen=True)
class _Batched(Op):
    name: str
    kind: type[Op]
    its_options: tuple[Any, ...]
    mapped: tuple[bool, ...]

    @classmethod
    def split_options(cls, options: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        name, kind, its_options, mapped = options
        shared, sizes = kind.split_options(its_options)
        return (name, kind, shared, mapped), sizes

    def with_sizes(self, sizes: tuple[Any, ...]) -> Self:
        op = self.kind(*self.its_options).with_sizes(sizes)
        return replace(self, its_options=(*op.options().values(),))

    def complex_number_dtype(self, dtypes: Sequence[DType | None]) -> DType:
        return self.kind(*self.its_options).complex_number_dtype(dtypes)

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Any]) -> None:
        pairs = [*zip([*arrays, *operands], self.mapped, strict=True)]
        members = [x.with_axes(x.axes()[1:]) if is_mapped else x for x, is_mapped in pairs]
        earlier, builder.problems = builder.problems, []
        self.kind(*self.its_options).lower(builder, members[: len(arrays)], members[len(arrays) :])
        problems = [each for problem in builder.problems for each in _restated(builder, problem)]

        builder.problems = earlier
        batch = _Batch(builder, [x for x, is_mapped in pairs if is_mapped], problems)
        builder.results = [*map(batch.with_axis, builder.results)]
        for problem in problems if batch.count else ():
            batch.emit(problem)


def _restated(builder: Builder, problem: ir.Problem) -> Iterable[ir.Problem]:
    """A RowProblem's sums would run over the members too."""
    if isinstance(problem, ir.RowProblem) and problem.sums:
        passes = problem.in_passes(builder.temporary, fuses_totals=False)
        return [each for one in passes for each in _restated(builder, one)]
    return [problem]


class _Batch:
    """Work that no mapped input reaches is done once, unless it makes a result."""

    def __init__(
        self, builder: Builder, mapped: Sequence[View], problems: Sequence[ir.Problem]
    ) -> None:
        self._builder, self.count = builder, mapped[0].shape[0]
        self._steps = {x.slot: x.strides[0] * x.dtype.itemsize for x in mapped}  # in bytes
        self._allocate(builder.results)
        known = None
        while known != len(self._steps):  # an array may have several writers
            known = len(self._steps)
            for problem in filter(self._reaches, problems):
                self._allocate(problem.outputs)

    def _reaches(self, problem: ir.Problem) -> bool:
        return not self._steps.keys().isdisjoint(slots_in(problem))

    def _allocate(self, views: Iterable[View]) -> None:
        allocations = self._builder.allocations
        for slot in {view.slot for view in views} - self._steps.keys():
            [one] = only_views([allocations[slot]])
            allocations[slot] = View.contiguous(slot, one.dtype, (self.count, *one.shape))
            self._steps[slot] = one.size * one.dtype.itemsize

    def with_axis(self, x: Any) -> Any:
        return x.with_axes(
            [(self.count, self._steps.get(x.slot, 0) // x.dtype.itemsize), *x.axes()]
        )

    def emit(self, problem: ir.Problem) -> None:
        if not self._reaches(problem):
            self._builder.problems.append(problem)
        elif whole := self._as_one(problem):
            self._builder.problems.append(whole)
        else:
            self._builder.problems += (self._of_member(problem, at) for at in range(self.count))

    def _of_member(self, problem: ir.Problem, number: int) -> ir.Problem:
        def moved(x: Any) -> Any:
            return self.with_axis(x).narrow(0, number, 1).with_axes(x.axes())

        return ir.with_operands(problem, moved)  # type: ignore[no-any-return]

    def _as_one(self, member: ir.Problem) -> ir.Problem | None:
        problem = ir.with_operands(member, self.with_axis)
        match problem:
            case ir.MapProblem(function, inputs, outputs):
                return ir.MapProblem.arranged(function, inputs, outputs)
            case ir.ReduceProblem(fold, inputs, outputs, kept_rank):
                reduced = range(kept_rank + 1, outputs[0].rank)
                return ir.ReduceProblem.arranged(fold, inputs, outputs, outputs[0].shape, reduced)
            case ir.RowProblem(function, inputs, elements, totals, _, kept_rank, leading):
                shape, groups = problem.shape, (elements, totals, ())
                rows = ir.RowProblem.arranged(
                    function, inputs, groups, shape, range(kept_rank + 1, len(shape))
                )
                return (
                    rows if leading is None else replace(rows, leading_shape=(self.count, *leading))
                )
            case ir.ScanProblem():
                return problem.arranged(problem.outputs[0].rank - 1)
            case ir.RecurrenceProblem(sequences=()):
                # A backward pass must read its checkpoints along the axes that they were made for.
                return problem if problem.checkpoints else problem.arranged()
            case ir.ProductProblem(segments=None, scales=None, out=out):
                if problem.totals:
                    problem = replace(problem, out=View.contiguous(out.slot, out.dtype, out.shape))
                return with_batches_merged(problem)
            case ir.TargetProblem(are_bounds=False):
                return replace(problem, targets=self._builder.flattened(problem.targets, 2))
            case ir.AttentionProblem() | ir.AttentionGradientProblem():
                return self._attention(member)  # type: ignore[arg-type]
        return None

    def _attention(
        self, problem: ir.AttentionProblem | ir.AttentionGradientProblem
    ) -> ir.Problem | None:
        """The members join its batch, unless they have own tables or lengths, or b is read."""
        forward = problem if isinstance(problem, ir.AttentionProblem) else problem.forward
        tables = only_views([forward.sinks, *forward.operands])
        functions = [x for x in (forward.mask_function, forward.score_mod) if x]
        if (
            forward.sequences
            or forward.dropout
            or any(x.slot in self._steps for x in tables)
            or any(function.reads(BATCH) for function in functions)
            or (isinstance(problem, ir.AttentionGradientProblem) and problem.scatters)
            or not all(self.with_axis(x).flattened(2) for x in problem.outputs)
        ):
            return None

        def joined(x: View) -> View:
            if any(x is table for table in tables):
                return x
            whole = self.with_axis(x)
            if x.rank == 3 and x.slot not in self._steps:  # statistics must be row-major
                whole = self._builder.copied(whole, x.dtype)
            return self._builder.with_first_axes_as_one(whole, 2)

        return ir.with_operands(problem, joined)  # type: ignore[no-any-return]
