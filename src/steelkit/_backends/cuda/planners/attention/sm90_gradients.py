"""Plans for the passes that `sm90_attention_gradients` can take, and its tile rules."""

from steelkit._backends.cuda.hardware import WARPGROUP_ROWS, Hardware
from steelkit._backends.cuda.plan import Descriptor, Launch, Plan
from steelkit._backends.cuda.planners.attention import arguments as shared
from steelkit._backends.cuda.planners.attention.gradient_passes import Pass, common_arguments
from steelkit._backends.cuda.planners.attention.score_parts import cut_parts
from steelkit._backends.cuda.planners.attention.sm90_forward import (
    ROWS,
    block_dim,
    plan_counter,
    result_argument,
    slice_width,
)
from steelkit._backends.cuda.planners.matrices import can_store_by_tma
from steelkit._backends.cuda.planners.operands import dtype_names, vector_width
from steelkit._backends.cuda.sm90.traits import WARPGROUP_WARPS, GradientTraits, start_registers
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import AttentionGradientProblem
from steelkit._ir.view import only_views
from steelkit._sizes import at_most

_MAX_HEAD_DIM = 128  # dk and dv then take half of the registers
_LEAST_LENGTH = 64
_CONSUMERS = ROWS // WARPGROUP_ROWS


def can_take(problem: AttentionGradientProblem, hardware: Hardware) -> bool:
    forward = problem.forward
    inputs = forward.q, forward.k, forward.v, problem.d_out
    results = only_views([problem.dq, problem.dk, problem.dv])
    return (
        hardware.has_gluon
        and forward.q.dtype.is_half
        and forward.pages is None
        and all(view.dtype is forward.q.dtype for view in inputs)
        and all(view.shape[2] >= _LEAST_LENGTH for view in inputs)
        and all(x.shape[3] <= _MAX_HEAD_DIM and x.shape[3] % vector_width(x) == 0 for x in inputs)
        and all(can_store_by_tma(result, hardware) for result in results)
    )


def _choose_tiling(each: Pass, has_parts: bool) -> tuple[int, GradientTraits]:
    """The keys of a block, and the traits. Parts need shared memory of their own."""
    is_shallow = max(map(block_dim, each.own)) <= 64
    keys = 128 if is_shallow and not each.mirrored else 64
    if is_shallow:
        stages = 4 if each.mirrored else 3
        return keys, GradientTraits(swept_stages=stages, staged=1, holds_rows=True)
    stages, staged = 3 if each.mirrored else 4, 1 if has_parts else 2
    # dq's products are bound by reads of shared memory, so it holds its rows if nothing else needs
    # those registers.
    attention = each.attention
    is_plain = not (attention.has_mask or attention.score_mod or attention.dropout)
    holds_rows = is_plain and not each.mirrored
    return keys, GradientTraits(swept_stages=stages, staged=staged, holds_rows=holds_rows)


def plan_pass(plan: Plan, each: Pass) -> None:
    from steelkit._backends.cuda.sm90.attention.gradients import sm90_attention_gradients
    from steelkit._backends.cuda.sm90.attention.producers import Schedule
    from steelkit._backends.cuda.sm90.attention.redo_backward import redo_backward
    from steelkit._backends.cuda.sm90.attention.scores import Parts

    attention, hardware = each.attention, plan.hardware
    order = each.tile_order(ROWS, hardware)
    tiles = order.tiles
    functions, parts = cut_parts(shared.functions(attention), len(attention.operands))
    keys, traits = _choose_tiling(each, any(parts))
    schedule = Schedule(order, plan_counter(plan, attention, tiles))
    batch = 1 if attention.sequences else attention.batch  # listed tiles are all on one axis
    row_tiles = tiles // (batch * order.packs)
    marks_by_head = row_tiles * _CONSUMERS * WARPGROUP_WARPS.value
    marks = plan.temporary((batch, order.packs, marks_by_head), DType.int8)
    arguments = {
        **common_arguments(plan, each, ROWS, keys),
        "own": tuple(Descriptor(view, (WARPGROUP_ROWS, block_dim(view))) for view in each.own),
        "swept": tuple(Descriptor(view, (keys, block_dim(view))) for view in each.swept),
        "results": tuple(result_argument(attention, x, slice_width(x)) for x in each.results),
        "FUNCTIONS": functions,
        "PARTS": Parts(*parts),
    }
    fast = arguments | {"marks": shared.by_row(marks)[0], "schedule": schedule, "TRAITS": traits}
    careful = arguments | {"marks": marks, "row_tiles": row_tiles, "tiles": tiles * _CONSUMERS}
    name = f"{each.name}_{dtype_names(each.own)}_{ROWS}x{keys}x{block_dim(each.own[0])}"
    programs, registers = at_most(tiles, hardware.sm_count), start_registers()
    plan.launches += [
        Launch(
            sm90_attention_gradients, name, programs, fast, registers=registers, contracts=False
        ),
        Launch(redo_backward, name, programs * _CONSUMERS, careful, contracts=False),
    ]
