"""The tile rules and the launch of `sm90_gemm` for a `b` that has a format.

Only the tensor cores' left operand can come from registers, so the kernel computes the transposed
product. Its rows are the columns of `b`, and its columns are *tokens*: the rows of `a`.
"""

import math
from dataclasses import dataclass

from steelkit._backends.cuda.hardware import BARRIER_BYTES, WARPGROUP_ROWS, WORD_BYTES, Hardware
from steelkit._backends.cuda.plan import Constant, Descriptor, Function, Launch, Plan
from steelkit._backends.cuda.planners.matrices import can_store_by_tma, windows
from steelkit._backends.cuda.planners.operands import all_strided
from steelkit._backends.cuda.planners.products import gemm_tiles, sm90_weights
from steelkit._backends.cuda.planners.products.sums import destination
from steelkit._backends.cuda.portable.products.schedule import Schedule
from steelkit._backends.cuda.portable.products.segments import SegmentList
from steelkit._backends.cuda.portable.products.tiles import ProductTile, Sizes
from steelkit._backends.cuda.sm90.traits import GemmTraits, consumer_registers, start_registers
from steelkit._integers import ceil_div, clamp, tile_side
from steelkit._ir.problems import ProductProblem
from steelkit._ir.view import View, only_views
from steelkit._sizes import at_least, at_most

_CONSUMERS = 2
_WEIGHT_ROWS = _CONSUMERS * WARPGROUP_ROWS
_LEAST_TOKENS = 8
_FEW_TOKENS = 64  # up to which two programs fit on an SM, and hide each other's waits
_MOST_K = {64: 128, 256: 128}  # of a step, by tokens, where registers or shared memory limit it
_USUAL_MOST_K = 256
_FEW_BYTES_AHEAD = 32 << 10  # of weights: with a longer pipeline, the scales arrive late
_MAX_STAGES = 8
_RESERVED_BYTES = 1024  # of shared memory, for each program
_LEAST_STEPS_PER_SPLIT = 2
_STAGED_TOKENS = 32  # so few that a slice fits beside the longest pipeline
_MOST_TOKEN_TILES_IN_A_WAVE = 8


@dataclass(frozen=True)
class QuantizedTiling:
    m: int  # tokens
    n: int
    weights: sm90_weights.Sm90Weights
    splits: int
    residents: int  # programs on each SM
    cluster_size: int  # a cluster shares its tokens
    stages: int
    staged: int  # slices of the result, for each consumer; 0 if it is stored from registers


def choose_tiling(problem: ProductProblem, hardware: Hardware) -> QuantizedTiling | None:
    """None if the portable kernel is needed."""
    (m, _, k), limit = problem.sizes, gemm_tiles.tile_limits(problem)[0]
    # An operand that varies with the token takes registers, as the sums do.
    by_token = any(view.strides[-2] for view in only_views(problem.operands))
    tokens = tile_side(m, _LEAST_TOKENS, limit // (1 + 3 * by_token))
    has_many = tokens > _FEW_TOKENS
    weights = sm90_weights.choose(problem, _MOST_K.get(tokens, _USUAL_MOST_K), has_many, hardware)
    if weights is None or problem.masks or problem.segmented_axis in ("n", "k"):
        return None
    residents = 2 if tokens * (1 + by_token) <= _FEW_TOKENS else 1
    tiles = gemm_tiles.count_tiles(problem, (tokens, _WEIGHT_ROWS))
    most_splits = ceil_div(k, weights.k) // _LEAST_STEPS_PER_SPLIT * gemm_tiles.may_split(problem)
    splits = clamp(hardware.sm_count * residents // tiles, 1, most_splits)
    cluster_size = 2 if has_many and hardware.sm_count % 2 == 0 else 1

    weight_bytes = _CONSUMERS * math.prod(weights.blocks.block) * weights.blocks.view.dtype.itemsize
    stage_bytes = weight_bytes + tokens * weights.k * problem.a.dtype.itemsize
    stage_bytes += _CONSUMERS * WORD_BYTES * sum(weights.factor_words)
    room = (hardware.shared_bytes + _RESERVED_BYTES) // residents - _RESERVED_BYTES - BARRIER_BYTES
    wanted = max(_FEW_BYTES_AHEAD // weight_bytes, 2) if residents > 1 else _MAX_STAGES
    stages, staged = min(room // stage_bytes, wanted, _MAX_STAGES), 0
    if has_many and splits == 1 and _can_stage(problem, hardware):
        slice_bytes = _STAGED_TOKENS * _WEIGHT_ROWS * problem.out.dtype.itemsize
        staged = min((room - stages * stage_bytes) // slice_bytes, tokens // _STAGED_TOKENS)
    return QuantizedTiling(
        tokens, _WEIGHT_ROWS, weights, splits, residents, cluster_size, stages, staged
    )


def _can_stage(problem: ProductProblem, hardware: Hardware) -> bool:
    """From registers, a transposed result is stored one element at a time."""
    out = problem.out.insert_axis(-3)
    return not problem.others and out.dtype.is_half and can_store_by_tma(out, hardware)


def plan_launch(
    plan: Plan, problem: ProductProblem, tiling: QuantizedTiling, segments: SegmentList | None
) -> None:
    from steelkit._backends.cuda.sm90.products.gemm import sm90_gemm

    (m, n, k), weights, cluster = problem.sizes, tiling.weights, tiling.cluster_size
    batch, tile = (*problem.batch_shape, tiling.splits), (tiling.n, tiling.m, weights.k)
    loader, tokens = sm90_weights.prepare(plan, problem, weights)
    tiles = gemm_tiles.count_tiles(problem, (tiling.m, tiling.n * cluster))
    tiles *= cluster * tiling.splits
    programs = at_most(tiles, plan.hardware.sm_count * tiling.residents)
    if segments:  # a tile group is made of pieces, and those of one expert share its weights
        sizes = Sizes(batch, n, m, tiling.splits, _MOST_TOKEN_TILES_IN_A_WAVE)
    else:  # a wave takes all the tokens of a few rows, or a rough square if there are many
        across = at_most(ceil_div(m, tiling.m), _MOST_TOKEN_TILES_IN_A_WAVE)
        sizes = Sizes(batch, n, m, Constant(1), at_least(programs // cluster // across, 1))
    steps, axis = ceil_div(k, weights.k * tiling.splits), "n" if segments else ""

    with destination(plan, problem, tiling.splits) as target:
        outputs = [x.permute([*range(len(batch) - 1), -1, -2, -3]) for x in target.outputs]
        operands = [operand.transpose().insert_axis(-3) for operand in target.operands]
        arguments = {
            "a": weights.blocks,
            "b": Descriptor(tokens.insert_axis(-3), (tiling.m, weights.k)),
            "outputs": (_out_descriptor(outputs[0].transpose(), bool(segments)),)
            if tiling.staged
            else all_strided(outputs, len(batch), 1, 1),
            "operands": all_strided(operands, len(batch), 1, 1),
            "sizes": sizes,
            "schedule": Schedule(tiles, steps, None, segments, Constant(axis)),
            "width": Constant(tiling.m),
            "loader": loader,
            "EPILOGUE": Function(target.epilogue, 1 + len(operands)),
            "FOLD": None,
            "TILE": ProductTile(*tile),
            "TRAITS": GemmTraits(
                cluster_m=cluster,
                cluster_n=1,
                cluster_size=cluster,
                consumers=_CONSUMERS,
                consumers_per_tile=_CONSUMERS,
                stages=tiling.stages,
                registers=consumer_registers(tiling.residents),
                b_transposed=True,
                splits_k=True,
                staged=tiling.staged,
                is_swapped=True,
                factor_words=tuple(_CONSUMERS * words for words in weights.factor_words),
            ),
        }
        codes = f"q{loader.bits.value}" if loader.codes.value == "unsigned" else loader.codes.value
        name = f"{codes}_{problem.a.dtype.short_name}_{'x'.join(map(str, tile))}"
        registers = start_registers(tiling.residents)
        plan.launches.append(Launch(sm90_gemm, name, programs, arguments, registers=registers))


def _out_descriptor(out: View, has_pieces: bool) -> Descriptor:
    stored = windows(out, _STAGED_TOKENS) if has_pieces else out
    return Descriptor(stored, (_STAGED_TOKENS, WARPGROUP_ROWS))
