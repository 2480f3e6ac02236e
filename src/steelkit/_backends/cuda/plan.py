"""What a planner returns, and the kinds of argument that it can give a kernel.

An argument is one of these, or a tuple of them:

- a View, for its address, or a Scalar, for its value: both are read from the slots at each call;
- an int or a float, of which the compiled kernel knows nothing;
- a `Multiple`, a `Constant` or a `Descriptor`, or None for a feature that is compiled out.

A jit function is a Constant, and so is whatever is given to a parameter in capitals.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from steelkit._backends import plan
from steelkit._backends.cuda.hardware import VECTOR_BYTES, Hardware
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.graph import Graph
from steelkit._ir.view import View

Path: TypeAlias = tuple[int, ...]  # the number of a parameter, then positions in nested tuples

_MAX_PROGRAMS = (1 << 31) - 1


@dataclass(frozen=True)
class Multiple:
    """An int with a factor that the compiler is told of, so that it can use wide loads."""

    value: int
    factor: int


@dataclass(frozen=True)
class Constant:
    """A number, string, DType, Function or FoldFunctions that is compiled in."""

    value: Any


@dataclass(frozen=True)
class Function:
    """A Graph, as a Triton function of `arity` arguments that returns a tuple."""

    graph: Graph
    arity: int
    product: int | None = None  # of a score_mod: the number of the input that is q . k
    gives_half_scores: bool = False  # they reach the user only through weights that are halves
    coarse: tuple[int, ...] = ()  # the outputs that are only summed, and then rounded to halves


@dataclass(frozen=True)
class FoldFunctions:
    """One Constant, and not a tuple of them: `tl.reduce` cannot take a function out of a tuple."""

    prologue: Any
    combine: Any
    identity: Any
    epilogue: Any
    combine_pairs: Any  # of (inclusive, exclusive) carries, to scan both ways at once


@dataclass(frozen=True)
class RowFunctions:
    """The first Fold of a row function, and a link to those after it."""

    prologue: Any
    combine: Any
    identity: Any
    words: int  # of its carry, each of 32 bits
    later: Any  # or None


@dataclass(frozen=True)
class StepFunctions:
    """A recurrence's step, cut at its reductions."""

    folds: Any  # RowFunctions, or None
    function: Any


@dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor, for blocks of the last two axes of a View."""

    view: View
    block: tuple[int, int]
    fetched_bytes: int = 128  # at once, from memory into L2
    rows: int | None = None  # that a copy moves, if not all of a block's; the binary is not told

    def axes(self) -> tuple[list[int], list[int]]:
        """Sizes and strides. TMA cannot broadcast: such an axis gets size 1, and kernels clamp."""
        unused_stride = VECTOR_BYTES // self.view.dtype.itemsize
        sizes = [size if stride else 1 for size, stride in self.view.axes()]
        return sizes, [stride or unused_stride for stride in self.view.strides]


@dataclass(frozen=True)
class Launch:
    kernel: Any  # a function under triton.jit or gluon.jit
    suffix: str  # of the binary's name: the dtypes and the tile
    programs: int
    arguments: dict[str, Any]
    warps: int = 4
    stages: int = 1  # of the software pipeline
    registers: int | None = None  # the most for each thread
    contracts: bool = True  # whether the compiler may join a multiply and an add into an FMA
    # The rest is for compiled programs.
    can_join: bool = False  # whether it may be a part of `side_by_side`
    makes: int | None = None  # the slot of a temporary, if that is all it writes, and only it does
    in_parts: tuple["Launch", ...] = ()  # the same work, where one part may be left out
    triggers_at_start: bool = False  # whether the next kernel may start before this one's wait
    reads_early: tuple[int, ...] = ()  # slots that it reads while the kernel before still runs
    starts_early: bool = True  # false if that kernel writes one of them, or is not the program's

    def __post_init__(self) -> None:
        if self.programs > _MAX_PROGRAMS:  # the driver would be given only the low 32 bits
            raise ValueError(
                f"the GPU would need {self.programs} programs for this call, but can start at "
                f"most {_MAX_PROGRAMS}; make it in parts of the batch"
            )

    @property
    def name(self) -> str:
        return f"{self.kernel.__name__}_{self.suffix}"

    def operands(self) -> Iterator[View]:
        for _, leaf in leaves(tuple(self.arguments.values())):
            if isinstance(leaf, Descriptor | View):
                yield leaf.view if isinstance(leaf, Descriptor) else leaf

    def __str__(self) -> str:
        return f"{self.name}: {self.programs} programs of {self.warps} warps, {self.stages} stages"


Plan: TypeAlias = plan.Plan[Hardware, Launch]


def carrier_of(dtype: DType) -> DType:
    """The type in which kernels load, hold and store a value."""
    return DType.uint8 if dtype.is_float8 else dtype


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, tuple):
        for position, item in enumerate(tree):
            yield from leaves(item, (*path, position))
    else:
        yield path, tree
