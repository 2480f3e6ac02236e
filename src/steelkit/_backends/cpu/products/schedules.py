"""Schedules: which tiles of a product a launch computes. The third kind is in `segments.py`.

A planner asks a Schedule for its sizes, and has it deal out the work tiles. Inside the kernel, its
TileScheduler finds each work tile, and the masks that say which blocks of that are live.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from steelkit._backends.cpu import loaders
from steelkit._backends.cpu.loaders.interface import LoaderTraits
from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.products.masks import BLOCK_UNIT
from steelkit._backends.cpu.runtime.launch import RunTimeCount
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.values import Value
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import Shape, View


class Region(NamedTuple):
    """Where a work tile starts, and where its part of the product ends, along M, N and K."""

    batch: Sequence[Value]
    starts: list[Value]
    stops: list[Value]
    masks: Sequence[Tensor | None] = (None, None, None)  # of `out`, `a` and `b`


class Deal(NamedTuple):
    items: int | RunTimeCount
    grain: int
    grid: Shape  # the batch, the splits of K, and the work tiles down and across
    arrays: tuple[View | None, ...]  # for the TileScheduler


@dataclass(frozen=True)
class TileScheduler:
    """A constant, for which a kernel is compiled."""

    block_size: int = 0  # of the masks' blocks; 0 without masks

    def locate(self, arrays: Sequence[Any], dense: Region) -> Region:
        """`dense` is where the grid alone puts the work tile."""
        return dense


@dataclass(frozen=True)
class Schedule:
    """The dense schedule: every tile, over all of K."""

    problem: ProductProblem

    can_split_k = True
    varies_k = False  # whether only the kernel can know how long a work tile's K is
    masks_columns = False  # whether a work tile must start at a block along N, as it does along M

    @property
    def scheduler(self) -> TileScheduler:
        return TileScheduler()

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.problem.sizes

    @property
    def batch_shape(self) -> Shape:
        return self.problem.batch_shape

    @property
    def loader(self) -> LoaderTraits:
        return loaders.traits_for(self.problem)

    @property
    def unit(self) -> int:
        """A cut of K or N at a multiple of this splits no mask's block, and no group."""
        return max(BLOCK_UNIT, *map(self.loader.alignment, "kn"))

    @property
    def b_arrays(self) -> tuple[View, ...]:
        b, b_format, scales = self.problem.b, self.problem.b_format, self.problem.scales
        return b, *(b_format.arrays if b_format else [scales.b] if scales else ())

    def transpose(self) -> Self:
        return replace(self, problem=self.problem.transpose())

    def deal(self, plan: Plan, grid: Shape, tile: tuple[int, int], work: int) -> Deal:
        """`work` is that of a whole work tile, in elements read."""
        return Deal(math.prod(grid), plan.grain(math.prod(grid), work), grid, ())


class MaskedScheduler(TileScheduler):
    def locate(self, arrays: Sequence[Any], dense: Region) -> Region:
        return dense._replace(masks=arrays)


class MaskedSchedule(Schedule):
    """Every tile of the result, but only the blocks of K that the masks keep."""

    def __init__(self, problem: ProductProblem) -> None:
        super().__init__(problem)
        assert problem.masks is not None
        self._masks = problem.masks
        self.masks_columns = bool(self._masks.rhs or self._masks.out)

    @property
    def scheduler(self) -> TileScheduler:
        return MaskedScheduler(self._masks.block_size)

    def deal(self, plan: Plan, grid: Shape, tile: tuple[int, int], work: int) -> Deal:
        arrays = self._masks.out, self._masks.lhs, self._masks.rhs
        return super().deal(plan, grid, tile, work)._replace(arrays=arrays)
