"""Plans for the passes that `hopper_attention_gradients` can take, and its tile rules."""

from steelkit._arrays.view import View, only_views
from steelkit._cuda.hardware import LINE_BYTES, Hardware
from steelkit._cuda.plan import Descriptor, Launch, Plan
from steelkit._cuda.planners.attention import arguments as shared
from steelkit._cuda.planners.attention.gradient_passes import Pass, common_arguments
from steelkit._cuda.planners.attention.hopper_forward import ROWS, plan_counter
from steelkit._cuda.planners.attention.score_parts import cut_parts
from steelkit._cuda.planners.matrices import can_store_by_tma
from steelkit._cuda.planners.operands import dtype_names, power_of_two_above, vector_width
from steelkit._cuda.planners.products.gemm_tiles import WARPGROUP_ROWS
from steelkit._cuda.planners.products.hopper_gemm import START_REGISTERS
from steelkit._problems import AttentionGradientProblem

_MAX_DEPTH = 128  # dk and dv then take half of the registers
_LEAST_LENGTH = 64


def can_take(problem: AttentionGradientProblem, hardware: Hardware) -> bool:
    forward = problem.forward
    inputs = forward.q, forward.k, forward.v, problem.d_out
    results = only_views([problem.dq, problem.dk, problem.dv])
    return (
        hardware.has_gluon
        and forward.q.dtype.is_half
        and all(view.dtype is forward.q.dtype for view in inputs)
        and all(view.shape[2] >= _LEAST_LENGTH for view in inputs)
        and all(x.shape[3] <= _MAX_DEPTH and x.shape[3] % vector_width(x) == 0 for x in inputs)
        and all(can_store_by_tma(result, hardware) for result in results)
    )


def _line(view: View) -> int:
    return LINE_BYTES // view.dtype.itemsize


def _depth(view: View) -> int:
    return max(power_of_two_above(view.shape[3]), _line(view))


def _choose_tiling(each: Pass, has_parts: bool) -> tuple[int, int, int, int, bool]:
    """The keys of a block, and a GradientCrew. Parts need shared memory of their own."""
    if max(map(_depth, each.own)) <= 64:
        return (64, 2, 4, 1, True) if each.mirrored else (128, 2, 3, 1, True)
    staged = 1 if has_parts else 2
    return (64, 2, 3, staged, False) if each.mirrored else (64, 2, 4, staged, True)


def plan_pass(plan: Plan, each: Pass) -> None:
    from steelkit._cuda.hopper.attention.feed import Schedule
    from steelkit._cuda.hopper.attention.gradients import GradientCrew, hopper_attention_gradients
    from steelkit._cuda.hopper.attention.scores import Parts

    attention, hardware = each.attention, plan.hardware
    tiles = each.stacks * each.row_tiles(ROWS)
    together = each.stacks_together(ROWS, hardware)
    functions, parts = cut_parts(shared.functions(attention), len(attention.operands))
    keys, own_slots, swept_stages, staged, holds_rows = _choose_tiling(each, any(parts))
    arguments = {
        "schedule": Schedule(each.stacks, together, tiles, plan_counter(plan, attention, tiles)),
        **common_arguments(plan, each, ROWS, keys),
        "own": tuple(Descriptor(view, (WARPGROUP_ROWS, _depth(view))) for view in each.own),
        "swept": tuple(Descriptor(view, (keys, _depth(view))) for view in each.swept),
        "results": tuple(Descriptor(x, (WARPGROUP_ROWS, _line(x))) for x in each.results),
        "CREW": GradientCrew(own_slots, swept_stages, staged, holds_rows),
        "FUNCTIONS": functions,
        "PARTS": Parts(*parts),
    }
    traits = f"{each.name}_{dtype_names(each.own)}_{ROWS}x{keys}x{_depth(each.own[0])}"
    programs = min(tiles, hardware.processors)
    plan.launches.append(
        Launch(hopper_attention_gradients, traits, programs, arguments, registers=START_REGISTERS)
    )
