"""The tile rules of the CPU's GEMM: what fits the registers, and what fits L2."""

import math
from typing import NamedTuple

from steelkit._backends.cpu.products.masks import BLOCK_UNIT
from steelkit._backends.cpu.simd.target import Target
from steelkit._integers import ceil_div, round_up
from steelkit._ir.problems import ProductProblem

_SUMS_BYTES = 3 << 20  # of a rectangle
_MAX_ROWS = 4096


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
