"""Running a Call that no framework is watching, through a Program that is built only once."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from steelkit._frameworks.arguments import (
    as_array,
    as_operand,
    common_place,
    describe_all,
    is_cacheable,
    library_of,
    signature,
)
from steelkit._frameworks.outs import check_out
from steelkit._ir.dtypes import parse_dtype
from steelkit._ir.library import Library
from steelkit._ir.view import only_views
from steelkit._ops.checks import errors_of
from steelkit._ops.lowering import lower_for_backend
from steelkit._ops.op import OMITTED, Call
from steelkit._ops.pullback import Pullback
from steelkit._runtime import program
from steelkit._runtime.program import Program, remember

T = TypeVar("T")

_pullbacks: dict[Hashable, Pullback] = {}


def run(call: Call) -> Any:
    arguments, kept = kept_for(call, build)
    if call.out is None or can_write_in_place(call.op.name, kept, arguments, call.out):
        return kept.run(arguments)
    return run_and_copy(call)


def can_write_in_place(name: str, kept: Program, arguments: list[Any], out: Any) -> bool:
    """Whether kernels may write straight into `out`. Its library is told that it will change."""
    with errors_of(name):
        kept.library.begin_write(out)
    return arguments[-1] is out and not kept.out_may_overlap(arguments)


def run_and_copy(call: Call) -> Any:
    library = library_of(type(call.out))
    assert library is not None
    library.assign(call.out, run(Call(call.op, call.arrays, call.operands)))
    return call.out


def key_of(call: Call, arguments: list[Any]) -> tuple[Hashable, ...]:
    op = call.op
    return signature((type(op), (*op.__dict__.values(),), call.out is None), arguments)


def kept_for(call: Call, make: Callable[[Call], T]) -> tuple[list[Any], T]:
    """The arguments made plain, and what `make` gave for the first Call with their signature.

    `dispatch` takes later calls straight to its method `run`.
    """
    arguments = call.arguments
    if kept := program._programs.get(key_of(call, arguments)):
        return arguments, kept
    with errors_of(call.op.name):
        call = made_plain(call)
        key = key_of(call, arguments := call.arguments)
        assert is_cacheable(key)
        return arguments, program._programs.get(key) or remember(program._programs, key, make(call))


def made_plain(call: Call) -> Call:
    """With numbers and plain arrays of one library as its arguments."""
    (library, device), out = common_place(call.arguments), call.out
    arrays = [x if x is OMITTED else as_array(x, library, device) for x in call.arrays]
    operands = [x if x is OMITTED else as_operand(x, library, device) for x in call.operands]
    if any(isinstance(x, complex) for x in operands):
        inputs: list[Any] = [*arrays, *operands]
        dtypes = [parse_dtype(x.dtype) if library_of(type(x)) else None for x in inputs]
        number = call.op.complex_number_dtype(dtypes).numpy.type
        operands = [
            as_array(number(x), library, device) if isinstance(x, complex) else x for x in operands
        ]
    if out is not None:
        check_out(out)
        out = out if library.is_plain(out) else library.plain_copy(out)
    return Call(call.op, arrays, operands, out)


def on_views(call: Call, library: Library) -> Call:
    """A plain Call with Views and Scalars as its arguments."""
    described = describe_all(call.arguments, library)
    out = None if call.out is None else described.pop()
    return call.with_inputs(described)._replace(out=out)


def build(call: Call) -> Program:
    library, device = common_place(call.arguments)
    call = on_views(call, library)
    return program.build(lower_for_backend(call, library), only_views(call.arguments), device)


def pullback_of(call: Call, wanted: tuple[int, ...]) -> Pullback:
    """For a plain Call, and the places of the inputs that need gradients."""
    key = wanted, key_of(call, call.inputs)
    if known := _pullbacks.get(key):
        return known
    with errors_of(call.op.name):
        library, _ = common_place(call.inputs)
        assert is_cacheable(key[1])
        return remember(_pullbacks, key, Pullback(on_views(call, library), library, wanted))
