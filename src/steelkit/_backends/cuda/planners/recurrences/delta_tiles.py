"""Tiles for the gated delta rule in chunks. The rules come from compiled code, and no timings."""

import math
from dataclasses import dataclass

from steelkit._backends.cuda.hardware import WARPGROUP_ROWS, Hardware
from steelkit._backends.cuda.planners.arithmetic import choose_arithmetic
from steelkit._backends.cuda.planners.matrices import LEAST_BLOCK
from steelkit._backends.cuda.planners.recurrences.delta_arrays import CHUNK, has_vector_decays
from steelkit._backends.cuda.portable.matrices import Arithmetic
from steelkit._backends.cuda.portable.recurrences.chunks import Tokens
from steelkit._backends.cuda.portable.recurrences.delta_gradients import GradientTile
from steelkit._backends.cuda.portable.recurrences.delta_sweep import SweepTile
from steelkit._integers import ceil_div, tile_side
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import DeltaRule, RecurrenceProblem
from steelkit._ir.view import only_views

MOST_KEYS = 256
MOST_USUAL_KEYS = 128  # a transposed state, and its copy in halves, then take 96 registers
_NARROW_COLUMNS = 32
_GATE_BYTES = 3 << 10  # of shared memory, with the barriers


@dataclass(frozen=True)
class DeltaTiles:
    solve_keys: int
    solve_registers: int | None
    sweep: SweepTile
    sweep_warps: int
    gradients: GradientTile
    gradient_warps: int
    gradient_stages: int
    use_tma: bool = True


def arithmetic_of(rule: DeltaRule, hardware: Hardware) -> Arithmetic:
    """With any float32 among q, k and v, the products keep float32's accuracy."""
    return choose_arithmetic([*only_views(rule.inputs[:3])], DType.float32, CHUNK, hardware)


def count_sweeps(problem: RecurrenceProblem) -> int:
    return math.prod(problem.shape[:-3]) * (2 if problem.forward else 1)


def choose_tiles(problem: RecurrenceProblem, rule: DeltaRule, hardware: Hardware) -> DeltaTiles:
    """The least are for float32, and for a Problem whose first kernels did not fit."""
    (*_, columns, _, keys), arithmetic = problem.shape, arithmetic_of(rule, hardware)
    keys = tile_side(keys, LEAST_BLOCK, MOST_KEYS)
    is_roomy = arithmetic.operand.is_half and hardware.longest_tile_side > 2 * CHUNK
    # On Blackwell's data-centre chips, Triton's pipelines for such loops are reported to race.
    is_roomy &= hardware.capability // 10 != 10
    is_usual = is_roomy and keys <= MOST_USUAL_KEYS and hardware.capability == 90

    def pipelined(side: int, is_transposed: bool) -> SweepTile:
        """Triton starts a load at the end of an iteration, so only a third stage hides its wait."""
        tiles = (SweepTile(keys, side, is_transposed, x, arithmetic) for x in (3, 2) if is_roomy)
        fitting = (x for x in tiles if _shared_bytes(x, rule, hardware) <= hardware.shared_bytes)
        return next(fitting, SweepTile(keys, side, is_transposed, 1, arithmetic))

    if is_usual and columns > _NARROW_COLUMNS:
        # A program has an SM to itself. Two warpgroups share its loads, but take longer than one.
        sweep, warps = pipelined(WARPGROUP_ROWS, True), 4
        programs = count_sweeps(problem) * ceil_div(columns, WARPGROUP_ROWS)
        if columns > WARPGROUP_ROWS and programs > hardware.sm_count:
            sweep, warps = pipelined(2 * WARPGROUP_ROWS, True), 8
    else:
        sweep, warps = pipelined(tile_side(columns, LEAST_BLOCK, _NARROW_COLUMNS), False), 4

    # With scalar decays, four programs of `delta_solve` share an SM, and two of `delta_gradients`.
    # Vector decays would spill with more key columns at once.
    has_vectors = has_vector_decays(rule)
    gradient_keys = min(keys, 32 if has_vectors else 64)
    return DeltaTiles(
        solve_keys=min(keys, 64) if has_vectors else keys,
        solve_registers=128 if is_usual and not has_vectors else None,
        sweep=sweep,
        sweep_warps=warps,
        gradients=GradientTile(gradient_keys, 64 if is_roomy else _NARROW_COLUMNS, arithmetic),
        gradient_warps=4,
        gradient_stages=2 if is_roomy else 1,
    )


def _shared_bytes(tile: SweepTile, rule: DeltaRule, hardware: Hardware) -> int:
    """Of a sweep. A block that the tensor cores read in place has one more buffer."""
    has_beta = bool(Tokens(*rule.inputs).beta)
    matrices = tile.keys * (2 + has_beta * has_vector_decays(rule)) + CHUNK * (1 + has_beta)
    buffers = tile.stages - (hardware.capability != 90)
    loaded = CHUNK * (buffers * matrices + (tile.stages - 1) * tile.columns)
    stored = tile.columns * (2 * CHUNK + tile.keys if rule.gradients else CHUNK)
    stored += 0 if tile.is_transposed else tile.columns * tile.keys
    return (loaded + stored) * tile.arithmetic.operand.itemsize + _GATE_BYTES  # type: ignore[no-any-return]
