"""What an attention kernel is compiled for: its traits, and the user's functions."""

from typing import NamedTuple

from steelkit._backends.simd.target import Target
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import AttentionProblem

KEY_TILE = 64


class Functions(NamedTuple):
    mask: Graph | None
    score_mod: Graph | None
    draw: Graph | None = None  # dropout's

    @staticmethod
    def of(problem: AttentionProblem) -> "Functions":
        draw = problem.dropout.draw if problem.dropout else None
        return Functions(problem.mask_function, problem.score_mod, draw)


class Traits(NamedTuple):
    dtype: DType  # of the accumulators
    width: int  # lanes in a vector
    head_dim: int
    value_dim: int
    tile_rows: int  # of the register tile
    tile_columns: int  # each is one vector

    @staticmethod
    def of(problem: AttentionProblem, target: Target, rows: int, columns: int) -> "Traits":
        dtype, head_dims = problem.accumulator, (problem.q.shape[3], problem.v.shape[3])
        return Traits(dtype, target.lanes(dtype), *map(int, (*head_dims, rows, columns)))

    @property
    def strip_rows(self) -> int:
        return self.tile_columns * self.width
