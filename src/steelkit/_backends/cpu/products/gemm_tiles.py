"""The tile sizes of the CPU's GEMM: what fits the registers, and what fits L2."""

import math
from typing import NamedTuple

from steelkit._backends.cpu.products.masks import BLOCK_UNIT
from steelkit._backends.cpu.products.schedules import Schedule
from steelkit._backends.simd.target import Target
from steelkit._integers import Integer, ceil_div, round_up

_SUMS_BYTES = 3 << 20  # of a work tile
_MAX_ROWS = 4096


class Tiling(NamedTuple):
    mr: int  # rows of the register tile
    nr_vectors: int  # its columns, in vectors
    kc: int  # the usual length of a chunk of K
    max_rows: int  # of a work tile
    max_columns: int

    @staticmethod
    def choose(schedule: Schedule, target: Target) -> "Tiling":
        # Three quarters of the registers hold sums. Without FMA, products need some too.
        mr, nr_vectors = target.vector_registers // 4, 3 if target.has_fma else 2
        dtype, a = schedule.problem.accumulator, schedule.problem.a
        width = target.lanes(dtype)
        nr_vectors = int(min(nr_vectors, ceil_div(schedule.sizes[1], width)))
        # A staged block of `b` takes just over half of L2. Each block costs a pass over the sums
        # and one over `a`. Reading `a` is the cheaper pass, unless `a` has to be transposed.
        elements = target.l2_bytes * 9 // 16 // dtype.itemsize
        kc = math.isqrt(elements * 2 if a.strides[-1] == 1 else elements // 2)
        kc = max(round(kc / BLOCK_UNIT), 1) * BLOCK_UNIT
        columns = max(elements // kc // width * width, BLOCK_UNIT)
        rows = min(_SUMS_BYTES // (columns * dtype.itemsize) // BLOCK_UNIT * BLOCK_UNIT, _MAX_ROWS)
        return Tiling(mr, nr_vectors, kc, rows, columns)

    @property
    def max_kc(self) -> int:
        return self.kc + BLOCK_UNIT

    def chunk_k(self, k: Integer, alignment: int) -> Integer:
        """Chunks are of equal length, and grow by up to an eighth if that saves a pass."""
        return round_up(ceil_div(k, ceil_div(8 * k, 9 * self.kc)), alignment)

    @property
    def edge_vectors(self) -> int:
        """The width of a second, narrower tile. Tiles of three and two vectors fill any width."""
        return min(self.nr_vectors, 2)
