"""What a binary may assume of a Launch, and what it takes at run time.

Triton's dispatcher is not used. It would cost more than the launch itself, and it specialises on
values by rules of its own. Here a binary assumes only what its Variant says.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from steelkit._backends.cuda import versions
from steelkit._backends.cuda.codegen import triton_dtype
from steelkit._backends.cuda.hardware import VECTOR_BYTES
from steelkit._backends.cuda.plan import (
    Constant,
    Descriptor,
    FoldFunctions,
    Function,
    Launch,
    Multiple,
    Path,
    RowFunctions,
    StepFunctions,
    carrier_of,
    leaves,
)
from steelkit._ir.dtypes import DType
from steelkit._ir.view import Scalar, View
from steelkit._sizes import Size

# Kernels add and round up their ints, so 32-bit ones need headroom.
_MAX_NARROW_INT = 1 << 30
_MAX_NARROW_OFFSET = (1 << 31) - 1

_UNUSED_SCRATCH_POINTERS = (0, 0)  # Triton adds these to every kernel


@dataclass(frozen=True, eq=False)
class Variant:
    """All that a binary depends on in a Launch. No size is part of it."""

    kernel: Callable[..., None]
    is_gluon: bool
    name: str
    signature: tuple[Any, ...]  # Triton's names for the types, nested as the arguments are
    constants: tuple[tuple[Path, Any], ...]
    factors: tuple[tuple[Path, int], ...]  # of ints, and of addresses
    parameter_count: int
    warps: int
    stages: int
    registers: int | None
    contracts: bool
    triggers_at_start: bool

    @cached_property
    def text(self) -> str:
        """The same in every process. Unlike the fields, it tells True from 1 and -0.0 from 0.0."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return repr(values | {"kernel": f"{self.kernel.__module__}.{self.kernel.__name__}"})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variant) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    items = [map_leaves(function, item) for item in tree]
    return tree._make(items) if hasattr(tree, "_make") else tuple(items)


def positional_arguments(launch: Launch) -> tuple[Any, ...]:
    """The arguments in the kernel's order, with all that is compiled in marked as a Constant."""
    assert launch.arguments.keys() == set(launch.kernel.arg_names)

    def argument(name: str) -> Any:
        def marked(leaf: Any) -> Any:
            if isinstance(leaf, Constant) and not name.isupper():
                return Constant(map_leaves(_pinned, leaf.value))
            is_constant = name.isupper() or leaf is None or callable(leaf)
            return Constant(_pinned(leaf)) if is_constant else leaf

        return map_leaves(marked, launch.arguments[name])

    return tuple(map(argument, launch.kernel.arg_names))


def _pinned(value: Any) -> Any:
    """What is compiled in must be the same for a whole class of shapes."""
    return int(value) if isinstance(value, Size) else value


def variant_of(launch: Launch) -> Variant:
    arguments = positional_arguments(launch)
    found = list(leaves(arguments))
    index_type = "i64" if any(_needs_wide_indices(leaf) for _, leaf in found) else "i32"
    is_gluon = launch.kernel.is_gluon()
    return Variant(
        launch.kernel.fn,
        is_gluon,
        launch.name,
        map_leaves(lambda leaf: _type_of(leaf, index_type, is_gluon), arguments),
        tuple((path, leaf.value) for path, leaf in found if isinstance(leaf, Constant)),
        tuple((path, _factor(leaf)) for path, leaf in found if _factor(leaf) > 1),
        len(_parameters_in(arguments)),
        int(launch.warps),
        int(launch.stages),
        _pinned(launch.registers),
        launch.contracts and not any(_needs_unfused(leaf) for _, leaf in found),
        launch.triggers_at_start,
    )


def parameters_of(launch: Launch) -> list[View | Scalar | Descriptor | float]:
    """What the binary takes at run time, in order."""
    return _parameters_in(positional_arguments(launch))


def _parameters_in(arguments: tuple[Any, ...]) -> list[Any]:
    parameters: list[Any] = []
    for _, leaf in leaves(arguments):
        if isinstance(leaf, Descriptor):
            parameters += itertools.chain([leaf], *leaf.axes())
        elif not isinstance(leaf, Constant):
            parameters.append(leaf.value if isinstance(leaf, Multiple) else leaf)
    return [*parameters, *_UNUSED_SCRATCH_POINTERS]


def _needs_unfused(value: Any) -> bool:
    match value:
        case Constant() | FoldFunctions() | RowFunctions() | StepFunctions():
            return any(_needs_unfused(leaf) for _, leaf in leaves(tuple(vars(value).values())))
        case Function(graph):
            return any(node.op in versions.NEEDS_UNFUSED for node in graph.nodes)
    return False


def _needs_wide_indices(leaf: Any) -> bool:
    if isinstance(leaf, View):
        return leaf.span_bytes // leaf.dtype.itemsize > _MAX_NARROW_OFFSET
    value = leaf.value if isinstance(leaf, Multiple) else leaf
    return isinstance(value, int | Size) and not -_MAX_NARROW_INT <= value <= _MAX_NARROW_INT


def _type_of(leaf: Any, index_type: str, is_gluon: bool) -> str:
    match leaf:
        case Constant():
            return "constexpr"
        case View():
            return f"*{_element_type(leaf.dtype)}"
        case Scalar():
            return _element_type(leaf.dtype)
        case Descriptor(view, block):
            shape = [1] * (view.rank - 2) + [*map(int, block)]
            element = triton_dtype(carrier_of(view.dtype))
            layout = f",{versions.shared_layout(shape, element)}" * is_gluon
            return f"tensordesc<{_element_type(view.dtype)}{shape}{layout}>"
        case float():
            return "fp64"
        case _:
            return index_type


def _element_type(dtype: DType) -> str:
    name = carrier_of(dtype).short_name
    return f"fp{dtype.bits}" if name.startswith("f") else name


def _factor(leaf: Any) -> int:
    if isinstance(leaf, View) and leaf.aligned:
        return VECTOR_BYTES
    return int(leaf.factor) if isinstance(leaf, Multiple) else 1
