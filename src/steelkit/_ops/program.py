"""Running a call: through a cached Program, which is drafted and planned only once."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from steelkit._arrays.arguments import (
    as_array,
    as_operand,
    common_place,
    describe,
    library_of,
    signature,
)
from steelkit._arrays.library import Array, Device, Library
from steelkit._arrays.numpy_arrays import NUMPY
from steelkit._arrays.view import Operand, by_falling_stride, only_views
from steelkit._expr.trace import Structure
from steelkit._ops.draft import Draft
from steelkit._problems import Problem
from steelkit._stand_ins import has_stand_in

MAX_PROGRAMS = 2048

T = TypeVar("T")
Step: TypeAlias = Callable[[list[Any]], None]

# Called as state(draft, views of the arrays, descriptions of the operands, *options).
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

    def run(self) -> Any:
        return call(*self)


@dataclass(frozen=True, slots=True)
class Program:
    """All that is left to do when a call's signature has been seen before."""

    library: Library
    allocators: tuple[Callable[[], Array], ...]
    steps: tuple[Step, ...]
    pick_results: Callable[[list[Any]], Any]  # from the slots
    spans: tuple[tuple[int, range], ...]  # the slot and memory span of each array argument

    def run(self, slots: list[Any]) -> Any:
        """`slots` holds the arguments, and is given the arrays that the call allocates."""
        for allocate in self.allocators:
            slots.append(allocate())
        for step in self.steps:
            step(slots)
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


_programs: dict[Hashable, Program] = {}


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
        if hand_over := _watcher(arguments):
            return hand_over(Call(name, state, arrays, operands, options, out))
        with errors_of(name):
            arguments = made_plain(arrays, operands, out)
            key = signature(head, arguments)
            program = _programs.get(key) or remember(
                _programs,
                key,
                _build(name, state, arguments, len(arrays), options, out is not None),
            )
    if out is None:
        return program.run(arguments)

    with errors_of(name):
        program.library.begin_write(out)
    if arguments[-1] is out and not program.out_may_overlap(arguments):
        return program.run(arguments)
    inputs = arguments[: len(arrays)], arguments[len(arrays) : -1]
    program.library.assign(out, call(name, state, *inputs, options))
    return out


def _watcher(arguments: Sequence[Any]) -> Callable[[Call], Any] | None:
    """What must have this call first, if a framework is recording or transforming it."""
    if {library_of(type(argument)) for argument in arguments} <= {None, NUMPY}:
        return None
    from steelkit._interop import pytorch  # the one import that points up

    return pytorch.watcher(arguments)


def made_plain(arrays: Sequence[Any], operands: Sequence[Any], out: Any) -> list[Any]:
    """The arguments as numbers and plain arrays of one library."""
    library, device = common_place([*arrays, *operands, out])
    arguments = [x if x is OMITTED else as_array(x, library, device) for x in arrays]
    arguments += [x if x is OMITTED else as_operand(x, library, device) for x in operands]
    if out is not None:
        _check_writable_layout(out)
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


def _build(
    name: str,
    state: State,
    arguments: Sequence[Any],
    array_count: int,
    options: tuple[Hashable, ...],
    has_out: bool,
) -> Program:
    library, device = common_place(arguments)
    described = describe_all(arguments, library)
    views = only_views(described)
    draft = Draft(name, library, len(arguments), views[-1] if has_out else None)
    state(
        draft, described[:array_count], described[array_count : len(described) - has_out], *options
    )
    return Program(
        library,
        tuple(_allocator(draft, slot, device) for slot in draft.allocations),
        tuple(_prepare(problem, library, device) for problem in draft.problems),
        _picker([result.slot for result in draft.results], draft.structure),
        tuple((view.slot, view.span) for view in views),
    )


def _allocator(draft: Draft, slot: int, device: Device) -> Callable[[], Array]:
    view, library = draft.allocations[slot], draft.library
    if view is None:
        return lambda: None
    allocate = library.allocator(view.shape, view.dtype, device)
    result = next((result for result in draft.results if result.slot == slot), view)
    if result == view:
        return allocate
    in_memory = by_falling_stride(range(result.rank), [result])
    order = tuple(map(in_memory.index, range(result.rank)))
    return lambda: library.permute(allocate(), order)


def _picker(wanted: Sequence[int], structure: Structure) -> Callable[[list[Any]], Any]:
    if structure is None:
        return operator.itemgetter(*wanted)
    return lambda slots: tuple(slots[slot] for slot in wanted)


def _prepare(problem: Problem, library: Library, device: Device) -> Step:
    # Back ends load LLVM and Triton, so they are imported on first use.
    if device.kind == "cuda":
        from steelkit import _cuda

        return _cuda.prepare(problem, device)
    from steelkit import _cpu

    return _cpu.prepare(problem, library)


def _check_writable_layout(out: Any) -> None:
    library = library_of(type(out))
    if library is None:
        raise TypeError(f"out must be a NumPy or PyTorch array, not {type(out).__name__}")
    if _overlaps_itself(out.shape, library.byte_strides(out), out.itemsize):
        raise ValueError(
            f"out, of shape {tuple(out.shape)}, has elements that share memory, as a broadcast "
            "array has; pass an array in which each element has its own"
        )


def _overlaps_itself(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    if 0 in shape:
        return False
    axes = sorted((abs(step), size) for step, size in zip(strides, shape, strict=True) if size > 1)
    reaches = list(
        itertools.accumulate(((size - 1) * step for step, size in axes), initial=itemsize)
    )
    tangled = [axis for axis, (step, _) in enumerate(axes) if step < reaches[axis]]
    if not tangled:
        return False
    if axes[0][0] < itemsize:
        return True
    # Axes interleave, which only as_strided can arrange: list their offsets.
    grids = np.ix_(*(np.arange(size) * step for step, size in axes[: tangled[-1] + 1]))
    return bool((np.diff(np.sort(sum(grids), axis=None)) < itemsize).any())
