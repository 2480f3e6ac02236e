"""Plans for the quantized products that `hopper_gemm` can take.

Only the tensor cores' left operand can come from registers, so the kernel computes the transposed
product: a tile's rows are *lines* of weights, and its columns are *tokens*, the rows of `a`.
"""

import math
from dataclasses import dataclass, replace

from steelkit._backends.cuda.hardware import BARRIER_BYTES, WARPGROUP_ROWS, Hardware
from steelkit._backends.cuda.plan import Constant, Descriptor, Function, Launch, Plan
from steelkit._backends.cuda.planners.matrices import can_describe, pointer_matrices
from steelkit._backends.cuda.planners.operands import all_strided, strided
from steelkit._backends.cuda.planners.products.gemm_tiles import LONGEST_SIDE
from steelkit._backends.cuda.planners.products.sums import destination
from steelkit._backends.cuda.portable.products.packed import unit_words
from steelkit._backends.cuda.portable.products.tiles import ProductTile, Sizes
from steelkit._backends.cuda.sm90.traits import GemmTraits, consumer_registers, start_registers
from steelkit._integers import ceil_div, clamp, power_of_two_above
from steelkit._ir.dtypes import DType
from steelkit._ir.formats import WORD_BITS, Affine
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View, only_views

_LAYERS = 2  # each with a team
_LINES = _LAYERS * WARPGROUP_ROWS
_LEAST_TOKENS = 8
_FEW_TOKENS = 64  # up to which two programs fit on a processor, and hide each other's waits
_DEPTHS = {64: 128, 256: 128}  # by tokens, where registers or shared memory allow no more
_DEEPEST = 256
_FEW_BYTES_AHEAD = 32 << 10  # of weights: beside a longer ring, the scales arrive late
_MAX_STAGES = 8
_FETCHED_BYTES = 256  # of a line: 3% faster than a step's 128
_RESERVED_BYTES = 1024  # of shared memory, for each program
_SHUFFLED_AT_ONCE = 4096
_LEAST_STEPS_PER_SPLIT = 2


@dataclass(frozen=True)
class PackedTiling:
    tokens: int
    depth: int  # of a step
    splits: int
    residents: int  # programs on each processor
    down: int  # 2 for a pair that shares its tokens
    stages: int

    def block_words(self, packing: Affine) -> int:
        """Of a line. With 3, 5 or 6 bits, a block reaches into the next step."""
        return power_of_two_above(self.depth * packing.bits // WORD_BITS)


def choose_tiling(
    problem: ProductProblem, packing: Affine, hardware: Hardware
) -> PackedTiling | None:
    """None if the portable kernel is needed."""
    (m, n, k), half = problem.sizes, problem.a.dtype
    is_possible = (
        hardware.has_gluon
        and packing.along_k
        and half.is_half
        and half is packing.scales.dtype is packing.biases.dtype
        and can_describe(_words(problem), hardware)
    )
    if not is_possible:
        return None
    # An operand that varies with the token takes registers, as the sums do.
    by_token = any(view.strides[-2] for view in only_views(problem.operands))
    tokens = clamp(power_of_two_above(m), _LEAST_TOKENS, LONGEST_SIDE // (1 + 3 * by_token))
    depth = min(_DEPTHS.get(tokens, _DEEPEST), 4 * packing.group_size)
    residents = 2 if tokens * (1 + by_token) <= _FEW_TOKENS else 1
    by_tokens, by_lines = ceil_div(m, tokens), ceil_div(n, _LINES)
    tiles = math.prod(problem.batch_shape) * by_tokens * by_lines
    most_splits = ceil_div(k, depth) // _LEAST_STEPS_PER_SPLIT
    splits = clamp(hardware.sm_count * residents // tiles, 1, most_splits)
    down = 2 if tokens >= 128 and hardware.sm_count % 2 == 0 else 1
    tiling = PackedTiling(tokens, depth, splits, residents, down, stages=0)
    return _with_stages(tiling, packing, hardware)


def _with_stages(tiling: PackedTiling, packing: Affine, hardware: Hardware) -> PackedTiling:
    weight_bytes = _LINES * tiling.block_words(packing) * 4
    stage_bytes = weight_bytes + 2 * tiling.depth * tiling.tokens
    room = (hardware.shared_bytes + _RESERVED_BYTES) // tiling.residents - _RESERVED_BYTES
    wanted = max(_FEW_BYTES_AHEAD // weight_bytes, 2) if tiling.residents > 1 else _MAX_STAGES
    return replace(tiling, stages=min((room - BARRIER_BYTES) // stage_bytes, wanted, _MAX_STAGES))


def plan_hopper_packed(
    plan: Plan, problem: ProductProblem, packing: Affine, tiling: PackedTiling
) -> None:
    from steelkit._backends.cuda.sm90.products.gemm import hopper_gemm
    from steelkit._backends.cuda.sm90.products.unpacking import Factors

    (m, n, k), batch = problem.sizes, (*problem.batch_shape, tiling.splits)
    rank, tile = len(batch), (_LINES, tiling.tokens, tiling.depth)
    shuffled = _plan_shuffle(plan, problem.a, packing.bits, tiling.depth).insert_axis(-3)
    scales, biases = (
        strided(view.transpose().insert_axis(-3), rank, 1, 1, hints=False)
        for view in (packing.scales, packing.biases)
    )
    words_block = (WARPGROUP_ROWS, tiling.block_words(packing))
    across = ceil_div(m, tiling.tokens)
    tiles = math.prod(batch) * ceil_div(n, _LINES * tiling.down) * tiling.down * across
    programs = min(tiles, plan.hardware.sm_count * tiling.residents)
    # A wave takes all the tokens of a few lines, or a rough square if there are many tokens.
    band = max(programs // tiling.down // min(across, 8), 1)

    with destination(plan, problem, tiling.splits) as target:
        out = target.out.permute([*range(rank - 1), -1, -2, -3])
        operands = [operand.transpose().insert_axis(-3) for operand in target.operands]
        arguments = {
            "a": Descriptor(_words(problem), words_block, _FETCHED_BYTES),
            "b": (Descriptor(shuffled, (tiling.tokens, tiling.depth)),),
            "out": strided(out, rank, 1, 1),
            "operands": all_strided(operands, rank, 1, 1),
            "sizes": Sizes(batch, n, m, Constant(1), band),
            "tiles": tiles,
            "steps": ceil_div(k, tiling.depth * tiling.splits),
            "live": (),
            "segment_list": (),
            "factors": (Factors(scales, biases, k // packing.group_size),),
            "EPILOGUE": Function(target.epilogue, 1 + len(operands)),
            "TILE": ProductTile(
                *tile, b_transposed=True, bits=packing.bits, group_size=packing.group_size
            ),
            "TRAITS": GemmTraits(
                down=tiling.down,
                across=1,
                teams=_LAYERS,
                layers=_LAYERS,
                stages=tiling.stages,
                block_size=tiling.depth,
                registers=consumer_registers(tiling.residents),
            ),
        }
        registers = start_registers(tiling.residents)
        traits = f"q{packing.bits}_{problem.a.dtype.short_name}_{'x'.join(map(str, tile))}"
        plan.launches.append(Launch(hopper_gemm, traits, programs, arguments, registers=registers))


def _words(problem: ProductProblem) -> View:
    """Line by line, with an axis for the splits. TMA moves their bits as it would a float's."""
    return replace(problem.b.transpose().insert_axis(-3), dtype=DType.float32)


def _plan_shuffle(plan: Plan, a: View, bits: int, depth: int) -> View:
    from steelkit._backends.cuda.sm90.products.shuffle_depth import shuffle_depth

    m, k = a.shape[-2:]
    stored, steps = a.without_repeats().shape[:-2], ceil_div(k, depth)
    out = plan.temporary((*stored, m, steps * depth), a.dtype)
    rows = clamp(power_of_two_above(m), _LEAST_TOKENS, _SHUFFLED_AT_ONCE // depth)
    arguments = {
        "source": pointer_matrices(a),
        "out": strided(out, len(stored), 1, 1),
        "batch_shape": stored,
        "steps": steps,
        "PAIRS": 16 * unit_words(bits) // bits,
        "ROWS": rows,
        "DEPTH": depth,
    }
    programs = math.prod(stored) * ceil_div(m, rows) * steps
    plan.launches.append(Launch(shuffle_depth, a.dtype.short_name, programs, arguments))
    return out
