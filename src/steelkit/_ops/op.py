"""An Op declares all that is known of one operation. Frameworks read that, and are generic."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

from steelkit._ir.dtypes import DType, complex_of
from steelkit._ir.library import Library
from steelkit._runtime.builder import Builder
from steelkit._sizes import INT64, Size

Parsed: TypeAlias = tuple[list[Any], tuple[Hashable, ...], Any]  # the inputs, the options and `out`
Sizes: TypeAlias = tuple[Any, ...]  # a shape whose sizes may be a compiler's symbols
Shapes: TypeAlias = Sequence[Any]  # the Sizes of each input; () for a number, None if omitted
Broadcast: TypeAlias = Callable[..., Sequence[Any]]  # like numpy.broadcast_shapes, for Sizes
Label: TypeAlias = Any  # a letter, or the number of an axis
Labels: TypeAlias = Sequence[Label]

PUBLIC_OPS: dict[str, type["Op"]] = {}  # by the name of their function


class Omitted:
    """The type of OMITTED, which takes the place of an optional array that was not given."""


OMITTED = Omitted()


def optional(array: Any) -> Any:
    return OMITTED if array is None else array


class Autocast(Enum):
    """What autocast does to PyTorch's matching op, according to ATen/autocast_mode.h."""

    NOTHING = auto()
    LOWER_PRECISION = auto()  # of the inputs that the Op has `promoted`
    FLOAT32 = auto()  # which becomes the Op's option `dtype`, if its input is a half
    FLOAT32_ON_CUDA = auto()


class Equation(NamedTuple):
    """As in einsum: a label for each axis of each input, and of the results.

    An input's labels are aligned to its last axes. Batch axes are labelled by their numbers. The
    work can be split along any label that is not `across`, and never along None.
    """

    inputs: Sequence[Labels]
    result: Labels
    across: Labels = ()  # the labels that are summed, reduced or scanned
    others: Sequence[Labels] = ()  # of the results after the first, if theirs may differ


class Op:
    """A subclass is a frozen dataclass, whose fields are the operation's options.

    `class Sum(Op, name="sum")` declares the Op of a public function. Exported programs hold that
    name and the options in order, so a new option goes last and has a default.

    Gradients are derived from the Problems that `lower` emits, so an Op declares none.
    """

    name: str  # in errors
    array_count: ClassVar[int] = 1  # the first inputs are arrays, and any others are operands
    promoted: int | None = 0  # how many leading inputs promote to the result's dtype; None for all
    autocast: ClassVar[Autocast] = Autocast.NOTHING
    dynamic_options: ClassVar[tuple[str, ...]] = ()  # numbers that may vary from call to call
    indexes_operands: ClassVar[bool] = False  # or else they are broadcast

    __match_args__: ClassVar[tuple[str, ...]] = ()  # in a dataclass, the names of the fields

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            cls.name, PUBLIC_OPS[name] = name, cls

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__match_args__}

    @classmethod
    def split_options(cls, options: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Those that a class of shapes shares, and its sizes: the dynamic ones that hold ints."""
        shared, sizes = [*options], ()
        for name in cls.dynamic_options:
            if _is_size(shared[at := cls.__match_args__.index(name)]):
                sizes += (shared[at],)  # type: ignore[assignment]
                shared[at] = Size
        return tuple(shared), sizes

    def with_sizes(self, sizes: tuple[Any, ...]) -> Self:
        names = [name for name in self.dynamic_options if _is_size(getattr(self, name))]
        return replace(self, **dict(zip(names, sizes, strict=True))) if names else self  # type: ignore[type-var]

    @classmethod
    def parse(cls, given: Sequence[Any]) -> Parsed:
        """From a public function's arguments to a new list of the inputs, the options and `out`.

        This runs at every call, so it checks only what it must to make the options hashable. They
        are a bare tuple, because a repeated call is looked up without making an Op.
        """
        raise NotImplementedError

    def lower(self, builder: Builder, arrays: Sequence[Any], operands: Sequence[Any]) -> None:
        """Check the inputs, and emit the results and Problems. This runs once for each signature.

        Each input is a View, a Scalar if it is a number, or None if it was omitted.
        """
        raise NotImplementedError

    def shapes(self, arrays: Shapes, operands: Shapes, broadcast: Broadcast) -> list[Sizes]:
        """Of the results of a valid call, and then of every possible residual.

        Any that are left out have the first's leading axes.
        """
        raise NotImplementedError

    def equation(self, arrays: Shapes, operands: Shapes, rank: int) -> Equation:
        """For a valid call whose first result has this rank."""
        raise NotImplementedError

    def complex_number_dtype(self, dtypes: Sequence[DType | None]) -> DType:
        """What a Python complex number among the inputs is rounded to, given the arrays' dtypes.

        A slot holds only one word, so such a number is passed as an array.
        """
        promoted = [dtype.component for dtype in dtypes[: self.promoted] if dtype is not None]
        return complex_of(DType.float64 if DType.float64 in promoted else DType.float32)

    def returns_tuple(self) -> bool:
        """Whether even a single result comes in a tuple."""
        return False


def _is_size(option: Any) -> bool:
    return option in INT64 if type(option) is int else type(option) is Size


class Call(NamedTuple):
    """An Op and its arguments. Unlike `arrays`, `operands` may also be run-time numbers."""

    op: Op
    arrays: Sequence[Any]
    operands: Sequence[Any] = ()
    out: Any = None

    @property
    def inputs(self) -> list[Any]:
        return [*self.arrays, *self.operands]

    @property
    def arguments(self) -> list[Any]:
        _, arrays, operands, out = self
        return [*arrays, *operands] if out is None else [*arrays, *operands, out]

    def with_inputs(self, inputs: Sequence[Any]) -> "Call":
        count = len(self.arrays)
        return Call(self.op, inputs[:count], inputs[count:], self.out)

    def input_shapes(self) -> tuple[Shapes, Shapes]:
        """Of the arrays and of the operands."""

        def shape_of(x: Any) -> Sizes | None:
            return None if x is OMITTED else tuple(getattr(x, "shape", ()))

        return [*map(shape_of, self.arrays)], [*map(shape_of, self.operands)]

    def lower(self, library: Library) -> Builder:
        """For a Call whose arguments are Views and Scalars."""
        builder = Builder(self.op.name, library, len(self.arguments), self.out)
        self.op.lower(builder, self.arrays, self.operands)
        return builder


def call_of(op: type[Op], parsed: Parsed) -> Call:
    inputs, options, out = parsed
    return Call(op(*options), inputs[: op.array_count], inputs[op.array_count :], out)
