"""A call's forward and backward passes, as two more Calls."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from steelkit import _invariance
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.trace import restructure
from steelkit._ir.layouts import is_one_to_one
from steelkit._ir.library import Library
from steelkit._ir.problems import Problem
from steelkit._ir.view import View, only_views
from steelkit._ops import rules
from steelkit._ops.op import Call, Op
from steelkit._ops.tape.tape import NotDifferentiable, Tape
from steelkit._runtime.builder import Builder
from steelkit._runtime.liveness import drop_needless
from steelkit._sizes import deferred


@dataclass(frozen=True)
class _Pass(Op):
    """All its inputs are operands."""

    name: str
    lowering: Callable[[Builder, Sequence[Any], Any], None]
    sizes: tuple[Any, ...]  # what the lowering needs of the call's

    @classmethod
    def split_options(cls, options: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return options[:2], options[2]

    def with_sizes(self, sizes: tuple[Any, ...]) -> Self:
        return replace(self, sizes=sizes)

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Any]) -> None:
        self.lowering(builder, operands, self.sizes)


class Pullback(NamedTuple):
    """`forward` gives the *outputs*: the call's results, and then any residuals, which it keeps
    for `backward`. That takes the *values*, which are the inputs and then the outputs.
    """

    passes: "_Passes"
    numbers: tuple[int, ...]  # the sizes among the call's options
    name: str
    wanted: tuple[int, ...]
    outputs: Sequence[tuple[DType, int]]  # with their ranks
    saved: tuple[int, ...]  # the places of the values that `backward` reads
    saved_numbers: tuple[int, ...]  # the places among those of the ones that are no arrays
    backward_op: Op

    @staticmethod
    def of(call: Call, library: Library, wanted: tuple[int, ...]) -> "Pullback":
        """`call` has Views in place of arrays. `wanted` are the inputs that need gradients."""
        return Pullback.with_forward(call, library, wanted)[0]

    @staticmethod
    def with_forward(
        call: Call, library: Library, wanted: tuple[int, ...]
    ) -> tuple["Pullback", Call]:
        """Also its forward pass on those Views, which a deferred Pullback cannot be asked for."""
        _, numbers = call.op.split_options((*call.op.options().values(),))
        layouts = [size for x in only_views(call.inputs) for size in (*x.shape, *x.strides)]
        passes = _Passes(call, library, wanted, len(numbers))
        others = [at for at, x in enumerate(call.inputs) if not isinstance(x, View)]
        saved = passes.saved, tuple(place for place, at in enumerate(passes.saved) if at in others)
        backward = deferred(_Pass, passes.name, passes.lower_backward, (*numbers, *layouts))
        fields = passes, numbers, passes.name, wanted, passes.outputs, *saved, backward
        return deferred(Pullback, *fields), passes.forward(numbers, call.inputs)

    def forward(self, inputs: Sequence[Any]) -> Call:
        return self.passes.forward(self.numbers, inputs)

    def results(self, outputs: Sequence[Any]) -> Any:
        """What the call itself would have returned."""
        return restructure(outputs[: self.passes.result_count], self.passes.structure)

    def backward(self, saved: Sequence[Any], gradients: Iterable[Any]) -> Call:
        """Gives a tuple with a gradient for each wanted input, whose axes lie as the input's do.

        `saved` has the values at the places `self.saved`. A gradient of zeros may be OMITTED.
        """
        return Call(self.backward_op, (), [*saved, *gradients])


class _Passes:
    """What the Pullbacks of one class of shapes share. Each lowering is given the sizes anew."""

    def __init__(
        self, call: Call, library: Library, wanted: tuple[int, ...], number_count: int
    ) -> None:
        self._call, self.name, self.wanted = call, call.op.name, wanted
        self._number_count = number_count  # of the sizes that come from options
        self._is_invariant = _invariance.is_on()  # the backward pass may come after the `with`
        count = len(call.inputs)
        builder = Builder(self.name, library, count, None)
        _, candidates = _simplified(builder, call)
        self.result_count, self.structure = len(builder.results), builder.structure

        # A trial with every residual at hand shows which values the backward pass reads.
        self.kept: Sequence[int] = range(len(candidates))
        given = [*candidates, *candidates]
        given = [View(count + at, x.dtype, x.shape, x.strides) for at, x in enumerate(given)]
        trial, used = Builder(self.name, library, count + len(given), None), set[int]()
        with contextlib.suppress(NotDifferentiable):  # until backward is really called
            used = self._lower_on_all(trial, call, given)
        self.kept = [x for x in self.kept if x < self.result_count or count + x in used]
        self.outputs = tuple((candidates[x].dtype, candidates[x].rank) for x in self.kept)
        places = [*range(count), *(count + number for number in self.kept)]
        self.saved = tuple(at for at, place in enumerate(places) if place in used)

    def forward(self, numbers: Any, inputs: Sequence[Any]) -> Call:
        return Call(_Pass(self.name, self.lower_forward, numbers), (), inputs)

    def _with(self, numbers: Any, inputs: Sequence[Any]) -> Call:
        return self._call.with_inputs(inputs)._replace(op=self._call.op.with_sizes(numbers))

    def lower_forward(self, builder: Builder, inputs: Sequence[Any], numbers: Any) -> None:
        op, arrays, operands, _ = self._with(numbers, inputs)
        op.lower(builder, arrays, operands)
        problems, builder.problems, number = builder.problems, [], len(builder.results)
        for problem in problems:
            stage = rules.simplify(builder, problem)
            kept = [x for at, x in enumerate(stage.residuals, number) if at in self.kept]
            builder.problems += (
                ([stage.fused] if stage.fused else stage.problems) if kept else [problem]
            )
            builder.results += kept
            number += len(stage.residuals)
        builder.structure = len(builder.results)
        drop_needless(builder)

    def lower_backward(self, builder: Builder, given: Sequence[Any], sizes: Any) -> None:
        """An input that was not saved is never read, and takes a slot that holds nothing."""
        saved = dict(zip(self.saved, given, strict=False))
        numbers, layouts = sizes[: self._number_count], iter(sizes[self._number_count :])
        inputs = []
        for at, operand in enumerate(self._call.inputs):
            if isinstance(operand, View):
                shape, strides = (tuple(itertools.islice(layouts, operand.rank)) for _ in range(2))
                operand = replace(operand, shape=shape, strides=strides)
            inputs.append(saved.get(at) or (operand and builder.placeholder(operand)))
        outputs = [saved.get(len(inputs) + at) for at in range(len(self.outputs))]
        others = [*outputs, *given[len(saved) :]]
        with _invariance.as_it_was(self._is_invariant):
            used = self._lower_on_all(builder, self._with(numbers, inputs), others)
        assert not any(x.slot in used for at, x in enumerate(inputs) if x and at not in saved)

    def _lower_on_all(self, builder: Builder, call: Call, others: Sequence[Any]) -> set[int]:
        """`others` are the outputs, or None, and then their gradients. Returns the slots in use."""
        inputs, kept = call.inputs, len(self.kept)
        values, gradients = others[:kept], others[kept:]
        # Elements that share memory still have a gradient each, so they are copied apart.
        overlapping = [at for at in self.wanted if not is_one_to_one(inputs[at])]
        for at in overlapping:
            inputs[at] = builder.temporary(inputs[at].shape, inputs[at].dtype)
        wanted = [inputs[at] for at in self.wanted]
        problems, candidates = _simplified(builder, call.with_inputs(inputs))
        outputs = [candidates[number] for number in self.kept]

        # The forward pass is lowered again, and all but what was not saved is dropped at the end.
        builder.problems = []
        for at in overlapping:
            builder.copy(call.inputs[at], inputs[at])
        pairs = [(x, value) for x, value in zip(outputs, values, strict=True) if value]
        saved = {x.slot: _laid_out_like(builder, value, x) for x, value in pairs}
        builder.problems += [x for x in problems if x.outputs]  # which leaves out the checks

        arrays = {x.slot: x for x in only_views([*builder.allocations.values(), *outputs, *wanted])}
        trained = [view for view in wanted if view.slot not in builder.frozen]
        tape = Tape(builder, arrays, saved, rules.active_slots(problems, trained))
        for output, gradient in zip(outputs, gradients, strict=True):
            if gradient and tape.wants(output):
                tape.seed(output, gradient)
        rules.pull_back(tape, problems)
        builder.results, builder.structure = [*map(tape.total, wanted)], len(wanted)
        return drop_needless(builder)


def _simplified(builder: Builder, call: Call) -> tuple[list[Problem], list[View]]:
    """The call as Problems that have rules; and its results, then every possible residual."""
    call.op.lower(builder, call.arrays, call.operands)
    stages = [rules.simplify(builder, problem) for problem in builder.problems]
    problems = [problem for stage in stages for problem in stage.problems]
    return problems, [*builder.results, *(x for stage in stages for x in stage.residuals)]


def _laid_out_like(builder: Builder, value: View, model: View) -> View:
    """A framework may hand back what it saved with other strides."""
    if value.strides == model.strides:
        return value
    copy = builder.temporary_like(model, model.dtype)
    builder.copy(value, copy)
    return copy
