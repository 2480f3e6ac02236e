"""How the CPU's GEMM is cut up: tiles for the registers, blocks for L2, items for threads."""

import itertools
import math
from typing import NamedTuple

from steelkit._cpu.products.items import BLOCK_UNIT, RangesProblem, Splits
from steelkit._cpu.simd.target import Target
from steelkit._integers import ceil_div, round_up
from steelkit._problems import ProductProblem

MIN_SIDE = 32  # of a rectangle that is cut to feed more cores

_PACKING_COST, _STREAMING_COST = 24, 12  # of an element, in FMAs
_CACHED_ELEMENTS, _CACHED_PACKING_COST = 1 << 17, 8  # for a `b` that is in L2 already
_SUMS_BYTES = 3 << 20
_EDGE_COST = 0.1  # what a narrow tile adds to the time of its columns
_MAX_ROWS = 4096
_STRAGGLING = 0.05  # the part of an item by which the last thread is expected to end late


class Tiling(NamedTuple):
    strip_rows: int  # of the register tile
    tile_vectors: int
    usual_depth: int  # of a chunk
    max_rows: int  # of a rectangle
    max_columns: int

    @staticmethod
    def choose(problem: ProductProblem, target: Target) -> "Tiling":
        # Three quarters of the registers hold sums. Without FMA, products need some too.
        strip_rows, tile_vectors = target.vector_registers // 4, 3 if target.has_fma else 2
        # A block of b takes a good half of L2. Each block makes a pass over the sums, which are
        # read and written, and one over `a`, which costs less unless it has to be transposed.
        itemsize, unit = problem.accumulator.itemsize, target.lanes(problem.accumulator)
        elements = target.l2_bytes * 9 // 16 // itemsize
        tile_vectors = min(tile_vectors, ceil_div(problem.sizes[1], unit))
        depth = math.isqrt(elements * 2 if problem.a.strides[-1] == 1 else elements // 2)
        depth = max(round(depth / BLOCK_UNIT), 1) * BLOCK_UNIT
        columns = max(elements // depth // unit * unit, BLOCK_UNIT)
        rows = min(_SUMS_BYTES // (columns * itemsize) // BLOCK_UNIT * BLOCK_UNIT, _MAX_ROWS)
        return Tiling(strip_rows, tile_vectors, depth, rows, columns)

    @property
    def max_depth(self) -> int:
        return self.usual_depth + BLOCK_UNIT

    def chunk_depth(self, depth: int, unit: int) -> int:
        """Chunks are even, and stretch by an eighth rather than make one more pass."""
        return round_up(ceil_div(depth, ceil_div(8 * depth, 9 * self.usual_depth)), unit)

    @property
    def edge_vectors(self) -> int:
        """The width of a second tile. Tiles of three vectors and of two add up to any width."""
        return min(self.tile_vectors, 2)


def rectangle(
    problem: ProductProblem, splits: Splits, tiling: Tiling, cores: int
) -> tuple[int, int]:
    """The item size that should finish soonest: large to pack little, small to share evenly."""
    (m, n, k), masks, batch = problem.sizes, problem.masks, math.prod(splits.batch_shape)
    if isinstance(problem, RangesProblem):  # as much work, in members of the longest kind
        batch = max(batch * problem.ranges.mean // problem.ranges.longest, 1)
    width = splits.setting.width
    b_cost = _PACKING_COST if n * k > _CACHED_ELEMENTS else _CACHED_PACKING_COST
    a_cost = _STREAMING_COST if problem.a.strides[-1] == 1 else 2 * _PACKING_COST

    def sides(size: int, unit: int, limit: int) -> list[int]:
        fewest = ceil_div(size, limit // unit * unit)
        counts = range(fewest, max(fewest, min(size // MIN_SIDE, fewest + 2 * cores)) + 1)
        return sorted({round_up(ceil_div(size, count), unit) for count in counts})

    def time(size: tuple[int, int]) -> float:
        rows, columns = size
        rounds: float = ceil_div(batch * ceil_div(m, rows) * ceil_div(n, columns), cores)
        rounds += _STRAGGLING if cores > 1 else 0
        edges = -ceil_div(columns, width) % tiling.tile_vectors * tiling.edge_vectors * width
        return rounds * (rows * (columns + _EDGE_COST * edges) + a_cost * rows + b_cost * columns)

    row_unit = masks.block_size if masks else tiling.strip_rows
    column_unit = masks.block_size if masks and (masks.rhs or masks.out) else width
    if problem.packing and not problem.packing.along_depth:
        column_unit = problem.packing.group_size
    heights, widths = sides(m, row_unit, tiling.max_rows), sides(n, column_unit, tiling.max_columns)
    return min(itertools.product(heights, widths), key=time)
