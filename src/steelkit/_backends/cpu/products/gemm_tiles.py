"""The tile sizes of the CPU's GEMM: what fits the registers, and what fits L2."""

import math
from typing import NamedTuple

from steelkit import _invariance
from steelkit._backends.cpu.loaders.plain_dots import choose_dot
from steelkit._backends.cpu.loaders.rounding import Rounding
from steelkit._backends.cpu.products.masks import BLOCK_UNIT
from steelkit._backends.cpu.products.schedules import Schedule
from steelkit._backends.simd.dots import Dot
from steelkit._backends.simd.target import Target
from steelkit._backends.simd.values import Index, divided
from steelkit._integers import Integer, ceil_div, round_up
from steelkit._ir.dtypes import DType

_SUMS_BYTES = 3 << 20  # of a work tile
_MAX_ROWS = 4096


class Tiling(NamedTuple):
    mr: int  # rows of the register tile
    nr_vectors: int  # its columns, in vectors
    kc: int  # the usual length of a chunk of K
    max_rows: int  # of a work tile
    max_columns: int
    dot: Dot | None  # the instruction that multiplies, if it is not an FMA
    rounding: Rounding | None  # of `a`, for quantized weights
    unit: int  # of K, at which a chunk may end

    @staticmethod
    def choose(schedule: Schedule, target: Target) -> "Tiling":
        problem, unit = schedule.problem, schedule.unit
        rounding = Rounding.choose(problem, target) if problem.allow_int8 else None
        dot = rounding.dot if rounding else choose_dot(problem, target)
        # Three quarters of the registers hold sums. Unless they are fused, products need some too.
        is_fused = dot.left is not DType.int16 and not dot.is_narrow if dot else target.has_fma
        mr, nr_vectors = target.vector_registers // 4, 3 if is_fused else 2
        dtype, a = problem.accumulator, problem.a
        width = target.lanes(dtype)
        nr_vectors = int(min(nr_vectors, ceil_div(schedule.sizes[1], width)))
        # A staged block of `b` takes just over half of L2. Each block costs a pass over the sums
        # and one over `a`. Reading `a` is the cheaper pass, unless `a` has to be transposed.
        elements = target.l2_bytes * 9 // 16 // dtype.itemsize
        is_streamed = _invariance.is_on() or a.strides[-1] == 1  # the chunks fix the order
        kc = math.isqrt(elements * 2 if is_streamed else elements // 2)
        # Rounding `a` costs more than a pass, so then more columns share it.
        kc = unit if rounding else max(round(kc / unit), 1) * unit
        columns = max(elements // kc // width * width, unit)
        rows = min(_SUMS_BYTES // (columns * dtype.itemsize) // BLOCK_UNIT * BLOCK_UNIT, _MAX_ROWS)
        return Tiling(
            mr, nr_vectors, kc * (dot.depth if dot else 1), rows, columns, dot, rounding, unit
        )

    @property
    def depth(self) -> int:
        """The elements of K that one instruction multiplies in each lane."""
        return self.dot.depth if self.dot else 1

    def steps(self, k: Index) -> Index:
        """How many instructions take a range of K."""
        return divided(k + (self.depth - 1), self.depth) if self.depth > 1 else k

    @property
    def max_kc(self) -> int:
        return self.kc + self.unit * self.depth

    @property
    def max_steps(self) -> int:
        return self.max_kc // self.depth

    def chunk_k(self, k: Integer, alignment: int) -> Integer:
        """Chunks are of equal length, and grow by up to an eighth if that saves a pass."""
        return round_up(ceil_div(k, ceil_div(8 * k, 9 * self.kc)), alignment)

    @property
    def edge_vectors(self) -> int:
        """The width of a second, narrower tile. Tiles of three and two vectors fill any width."""
        return min(self.nr_vectors, 2)
