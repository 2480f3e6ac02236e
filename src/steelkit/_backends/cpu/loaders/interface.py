"""What the product kernels and their planners may ask of a format. They know no more about it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Protocol, Self, TypeAlias

from steelkit._backends.cpu.loaders.pairs import Pairs
from steelkit._backends.cpu.panels import Adjustment, Panels
from steelkit._backends.cpu.tiles import Tile
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.target import Target
from steelkit._backends.simd.values import Index, Value
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View

Span: TypeAlias = tuple[Index, Index]  # a start and a stop
Room: TypeAlias = tuple[int, int]  # upper bounds on rows and columns, for sizing scratch memory
Step: TypeAlias = Any  # has a `position` and `lanes`, and whatever else its loader needs

MAX_STEP_VECTORS = 8


class Loader(Protocol):
    """Reads matrices in one format, inside a kernel, as vectors of the accumulator's dtype.

    GEMM only calls `stage`. A GEMV streams along the rows, a few pairs of vectors at each step.
    """

    @property
    def pairs(self) -> Pairs:
        """The order of the lanes that `load` gives."""

    @property
    def converts(self) -> bool:
        """Whether `load` does more than load."""

    def __getitem__(self, indices: tuple[Any, ...]) -> Self:
        """As for a Tensor, but both axes of the matrices take a slice."""

    @property
    def T(self) -> Self: ...

    def stage(
        self, panels: Panels, rows: Value, columns: Value, room: Room, adjust: Adjustment
    ) -> None:
        """panels[i, j] = adjust(self[i, j])"""

    def from_row(self, row: Index) -> Self: ...

    def ahead(self, rows: Index, is_further: Index) -> Self:
        """For prefetching: some rows down and, if `is_further` is 1, some way along them."""

    def opened(self, parts: Sequence[Self], rows: Index, span: Span, room: Room) -> Sequence[Self]:
        """Results of `from_row`, made ready to `load` a span of their first rows."""

    def steps(self, start: Index, stop: Index, max_vectors: int) -> Iterator[Step]: ...

    def load(self, row: Index, step: Step) -> Iterable[Value]: ...

    def prefetch(self, row: Index, step: Step, level: int = 1) -> None: ...


class StagedDots(Protocol):
    def stage(self, rows: Iterable[tuple[Value, Tensor]]) -> Value:
        """Take in the rows of `a`. Returns whether their values are safe to multiply."""

    def add(self, tile: Tile, top: Value, streams: Sequence[Any], next_row: Index) -> None:
        """tile[i][j] += row `top + i` of `a` times Loader j. `next_row` is as for `ahead`."""


class FastDots(Protocol):
    """A format's own dot products, which are faster than loading values but less robust.

    `gemv_dot` loads values after all if `a` is not safe, or if a sum comes out not finite.
    """

    @property
    def streams(self) -> int: ...

    def chunk_k(self, most: int, rows: int) -> int: ...

    def staged(self, b: Any, span: Span, room: Room) -> StagedDots:
        """For the Loader `b`, over a span of K. The `room` is that of `a`."""


class LoaderTraits(Protocol):
    """A format without its arrays: a hashable constant, for which a kernel is compiled."""

    dot_columns: ClassVar[int]  # the most in a work tile of `gemv_dot`
    dot_chunk_bytes: ClassVar[int]  # how much of `a` that kernel stages at a time
    needs_fence: ClassVar[bool]  # whether LLVM would hoist a step's loads and then spill them

    def alignment(self, axis: str) -> int:
        """Work tiles and chunks must start at multiples of this power of two, along "k" or "n"."""

    def streams_along_k(self, b: View, n: int, k: int) -> bool:
        """Whether a GEMV should read `b` along K, rather than along N."""

    def max_streams(self, target: Target, dtype: DType, rows: int) -> int:
        """How many columns of `b` fit the registers, beside their sums with `rows` rows of `a`."""

    def loader(self, arrays: Sequence[Tensor], dtype: DType, width: int) -> Loader:
        """`arrays` are `b` and then its format's."""

    def fast_dots(self, problem: ProductProblem, target: Target, rows: int) -> FastDots | None:
        """A constant, for a register tile with so many rows."""
