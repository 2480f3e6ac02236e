"""Running a call: through a cached Program, which is drafted and planned only once."""

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from steelkit import _backends
from steelkit._backends.plan import Step
from steelkit._frameworks.arguments import (
    as_array,
    as_operand,
    common_place,
    describe,
    library_of,
    signature,
)
from steelkit._frameworks.outs import check_out
from steelkit._ir.library import Array, Device, Library
from steelkit._ir.problems import ReduceProblem, ScanProblem, operands_in
from steelkit._ir.view import Operand, only_views
from steelkit._ops.folds.running_products import with_exponents
from steelkit._runtime.builder import Builder, has_complex, refuse_complex
from steelkit._stand_ins import has_stand_in

MAX_PROGRAMS = 2048

T = TypeVar("T")

# Called as state(builder, views of the arrays, descriptions of the operands, *options).
State: TypeAlias = Callable[..., None]


class Omitted:
    """The type of OMITTED, which stands in `arrays` for an optional array that was not given."""


OMITTED = Omitted()


def optional(array: Any) -> Any:
    return OMITTED if array is None else array


class Call(NamedTuple):
    """The arguments of `call`, for a framework to record, transform and pass back."""

    name: str
    state: State
    arrays: Sequence[Any]
    operands: Sequence[Any] = ()
    options: tuple[Hashable, ...] = ()
    out: Any = None

    @property
    def inputs(self) -> list[Any]:
        return [*self.arrays, *self.operands]

    def with_inputs(self, inputs: Sequence[Any]) -> "Call":
        count = len(self.arrays)
        return Call(self.name, self.state, inputs[:count], inputs[count:], self.options, self.out)

    def without_arrays(self) -> "Call":
        """With None in their places, so that it can be kept."""
        return self.with_inputs([None if library_of(type(x)) else x for x in self.inputs])

    def run(self) -> Any:
        return call(*self)


@dataclass(frozen=True, slots=True)
class Program:
    """All that is left to do when a call's signature has been seen before."""

    library: Library
    allocators: tuple[Callable[[], Array], ...]
    launch: Step
    pick_results: Callable[[list[Any]], Any]  # from the slots
    spans: tuple[tuple[int, range], ...]  # the slot and memory span of each array argument

    def run(self, slots: list[Any]) -> Any:
        """`slots` holds the arguments, and is given the arrays that the call allocates."""
        try:
            for allocate in self.allocators:
                slots.append(allocate())
            self.launch(slots)
        except RuntimeError as error:
            self.library.raise_if_out_of_memory(error)
            raise
        return self.pick_results(slots)

    def out_may_overlap(self, arguments: Sequence[Any]) -> bool:
        """Whether the last argument's memory meets that of another."""
        address = self.library.address
        *inputs, (out_slot, out_span) = self.spans
        out_address = address(arguments[out_slot])
        for slot, span in inputs:
            distance = address(arguments[slot]) - out_address
            if distance + span.start < out_span.stop and out_span.start < distance + span.stop:
                return True
        return False


_programs: dict[Hashable, Any] = {}  # Programs, and what frameworks keep in their place


@has_stand_in
def call(
    name: str,
    state: State,
    arrays: Sequence[Any],
    operands: Sequence[Any] = (),
    options: tuple[Hashable, ...] = (),
    out: Any = None,
) -> Any:
    """Compute what `state` states. `operands` are arrays too, or else run-time Python numbers."""
    arguments = [*arrays, *operands] if out is None else [*arrays, *operands, out]
    head = (state, options, len(arrays), out is None)
    # Only plain, accepted arguments are ever stored under, so any others miss.
    program = _programs.get(signature(head, arguments))
    if program is None:
        missed = Call(name, state, arrays, operands, options, out)
        if hand_over := _watcher(name, arguments):
            return hand_over(missed)
        arguments, program = kept_for(missed, build)
    if out is None:
        return program.run(arguments)

    with errors_of(name):
        program.library.begin_write(out)
    if arguments[-1] is out and not program.out_may_overlap(arguments):
        return program.run(arguments)
    inputs = arguments[: len(arrays)], arguments[len(arrays) : -1]
    program.library.assign(out, call(name, state, *inputs, options))
    return out


def kept_for(call: Call, make: Callable[[Call, list[Any]], T]) -> tuple[list[Any], T]:
    """The arguments made plain, and what `make` gave for the first such Call and arguments.

    Later calls go straight to its method `run`. A framework whose transforms do not show in a
    signature keeps something of its own here, in place of a Program.
    """
    with errors_of(call.name):
        arguments = made_plain(call.arrays, call.operands, call.out)
        key = signature((call.state, call.options, len(call.arrays), call.out is None), arguments)
        return arguments, _programs.get(key) or remember(_programs, key, make(call, arguments))


def _watcher(name: str, arguments: Sequence[Any]) -> Callable[[Call], Any] | None:
    """What must have this call first, if a framework is recording or transforming it."""
    from steelkit._frameworks.dispatch import watcher  # the one import that points up

    with errors_of(name):
        return watcher(arguments)


def made_plain(arrays: Sequence[Any], operands: Sequence[Any], out: Any) -> list[Any]:
    """The arguments as numbers and plain arrays of one library."""
    library, device = common_place([*arrays, *operands, out])
    arguments = [x if x is OMITTED else as_array(x, library, device) for x in arrays]
    arguments += [x if x is OMITTED else as_operand(x, library, device) for x in operands]
    if out is not None:
        check_out(out)
        arguments.append(out if library.is_plain(out) else library.plain_copy(out))
    return arguments


@contextlib.contextmanager
def errors_of(name: str) -> Iterator[None]:
    """Put a function's name in front of the errors that refuse its arguments."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(error) in (TypeError, ValueError):
            error.args = (f"{name}: {error}",)
        raise


def describe_all(arguments: Sequence[Any], library: Library) -> list[Operand | None]:
    return [
        None if argument is OMITTED else describe(argument, slot, library)
        for slot, argument in enumerate(arguments)
    ]


def remember(cache: dict[Hashable, T], key: Hashable, value: T) -> T:
    if len(cache) >= MAX_PROGRAMS:
        # One atomic step, so no lock is needed; a Program is quickly made again from its kernels.
        cache.clear()
    cache[key] = value
    return value


def builder_of(call: Call, arguments: Sequence[Any], library: Library) -> Builder:
    """`arguments` are those of the Call, made plain."""
    described = describe_all(arguments, library)
    out = None if call.out is None else only_views(described)[-1]
    builder = Builder(call.name, library, len(arguments), out)
    stated = call.with_inputs(described[: len(call.inputs)])
    call.state(builder, stated.arrays, stated.operands, *call.options)
    if has_complex([*described, *builder.allocations.values()]):
        # A function that takes complex numbers has stated its Problems on their parts.
        refuse_complex(operands_in(tuple(builder.problems)))
    # Only here, since the rules for gradients and for shards know products in their plain form.
    builder.problems = [
        with_exponents(x) if isinstance(x, ReduceProblem | ScanProblem) else x
        for x in builder.problems
    ]
    return builder


def build(call: Call, arguments: Sequence[Any]) -> Program:
    library, device = common_place(arguments)
    builder = builder_of(call, arguments, library)
    results = {result.slot for result in builder.results}
    temporaries = [x for x in only_views([*builder.allocations.values()]) if x.slot not in results]
    return Program(
        library,
        tuple(
            _allocator(builder, x, device) if x in results else _nothing
            for x in builder.allocations
        ),
        _backends.prepare(builder.problems, temporaries, library, device),
        picker(builder),
        tuple((view.slot, view.span) for view in only_views(describe_all(arguments, library))),
    )


def _allocator(builder: Builder, slot: int, device: Device) -> Callable[[], Array]:
    view, library = builder.allocations[slot], builder.library
    assert view is not None
    allocate, order = library.allocator(view.shape, view.dtype, device), builder.axis_order(slot)
    return allocate if order is None else lambda: library.permute(allocate(), order)


def _nothing() -> None:
    """For the slot of a temporary, which lies in the back end's arena."""


def picker(builder: Builder) -> Callable[[list[Any]], Any]:
    """What finds a call's results among its slots."""
    wanted = [result.slot for result in builder.results]
    if builder.structure is None:
        return operator.itemgetter(*wanted)
    return lambda slots: tuple(slots[slot] for slot in wanted)
