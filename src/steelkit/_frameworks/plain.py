"""Running a Call that no framework is watching, through a Program that is built only once."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, TypeVar

from steelkit._frameworks.arguments import (
    as_array,
    as_operand,
    common_place,
    describe_all,
    library_of,
)
from steelkit._frameworks.outs import check_out, guard_out
from steelkit._frameworks.signatures import (
    Signature,
    of_known_class,
    of_new_class,
    signature_of,
    signer,
)
from steelkit._ir.dtypes import parse_dtype
from steelkit._ir.library import Device, Library
from steelkit._ir.view import only_views
from steelkit._ops.checks import errors_of
from steelkit._ops.lowering import lower_for_backend
from steelkit._ops.op import OMITTED, Call, Op
from steelkit._ops.pullback import Pullback
from steelkit._runtime import program
from steelkit._runtime.cache import Cache
from steelkit._runtime.program import Program

T = TypeVar("T")
Maker: TypeAlias = Callable[[Call, Library, Device], T]  # from a Call on Views that have Sizes

_pullbacks = Cache()


def run(call: Call) -> Any:
    arguments, kept = kept_for(call, build)
    if call.out is None or can_write_in_place(call.op.name, kept, arguments, call.out):
        return kept.run(arguments)
    return run_and_copy(call)


def can_write_in_place(name: str, kept: Program, arguments: list[Any], out: Any) -> bool:
    """Whether kernels may write straight into `out`. Its library is told that it will change."""
    with errors_of(name):
        kept.library.begin_write("out", out)
    return arguments[-1] is out and not kept.out_may_overlap(arguments)


def run_and_copy(call: Call) -> Any:
    library = library_of(type(call.out))
    assert library is not None
    library.assign(call.out, run(Call(call.op, call.arrays, call.operands)))
    return call.out


def kept_for(call: Call, make: Maker[T], purpose: Hashable = None) -> tuple[list[Any], T]:
    """The arguments made plain, and what `make` gives for any Call with their signature.

    Unless it has a `purpose` of its own, `dispatch` takes later calls straight to its method `run`.
    """
    if kept := of_known_class(
        program._programs, signature_of(call, arguments := call.arguments, purpose)
    ):
        return arguments, kept
    with errors_of(call.op.name):
        call = made_plain(call)
        key = signature_of(call, arguments := call.arguments, purpose)
        return arguments, _made(program._programs, key, call, make)


def known_for(op: Op, inputs: list[Any]) -> Any:
    """The Program of a Call with no `out`, if its class is known. Else None."""
    options, numbers = op.split_options((*op.__dict__.values(),))
    family, sizes = signer()(type(op), options, True, numbers, inputs)
    instance = program._programs.get(family)
    return instance and instance(sizes)


def _made(cache: Cache, key: Signature, call: Call, make: Maker[T]) -> T:
    if kept := of_known_class(cache, key):
        return kept  # type: ignore[no-any-return]
    library, device = common_place(call.arguments)
    call = on_views(call, library)
    return of_new_class(cache, key, call, library, lambda each: make(each, library, device))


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


def program_for(call: Call) -> Program:
    """For those who keep an object of their own in its place."""
    return kept_for(call, build, Program)[1]


def build(call: Call, library: Library, device: Device) -> Program:
    if call.out:
        guard_out(call.out)
    may_overlap = only_views(call.arguments) if call.out else ()
    return program.build(lower_for_backend(call, library), may_overlap, device)


def pullback_of(call: Call, wanted: tuple[int, ...]) -> Pullback:
    """For a plain Call, and the places of the inputs that need gradients."""
    key = signature_of(call, call.inputs, wanted)
    with errors_of(call.op.name):
        return _made(_pullbacks, key, call, lambda on, library, _: Pullback.of(on, library, wanted))


def pullback_on_views(call: Call, library: Library, wanted: tuple[int, ...]) -> Pullback:
    """For a compiled graph, which knows only the layouts. Its strides count elements."""
    key = signature_of(call, call.inputs, wanted)
    with errors_of(call.op.name):
        return of_known_class(_pullbacks, key) or of_new_class(
            _pullbacks, key, call, library, lambda on: Pullback.of(on, library, wanted)
        )
