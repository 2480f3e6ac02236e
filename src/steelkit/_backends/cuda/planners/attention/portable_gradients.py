"""Plans for the passes that the portable `attention_gradients` takes, and its tile rules."""

from dataclasses import dataclass
from typing import Any

from steelkit._backends.cuda.hardware import BARRIER_BYTES, Hardware
from steelkit._backends.cuda.plan import Launch, Plan
from steelkit._backends.cuda.planners.attention import arguments as shared
from steelkit._backends.cuda.planners.attention import gradient_passes
from steelkit._backends.cuda.planners.attention.arguments import ROW_AXES
from steelkit._backends.cuda.planners.attention.forward_tiles import MAX_HEAD_BYTES, SLICE_BYTES
from steelkit._backends.cuda.planners.attention.gradient_passes import Pass
from steelkit._backends.cuda.planners.matrices import LEAST_BLOCK, pointer_matrices
from steelkit._backends.cuda.planners.operands import (
    divisor,
    dtype_names,
    extent,
    strided,
    vector_width,
)
from steelkit._backends.cuda.portable.attention.gradients import Widths, attention_gradients
from steelkit._integers import ceil_div, power_of_two_above

_MAX_SUM_BYTES = 1024  # of one row of all results, which is half of its four threads' registers


@dataclass(frozen=True)
class _Tiling:
    rows: int
    keys: int
    widths: Widths
    warps: int
    stages: int


def plan_pass(plan: Plan, each: Pass) -> None:
    plan.launches.append(launch_of(plan, each))


def launch_of(plan: Plan, each: Pass) -> Launch:
    arithmetic = shared.arithmetic(each.problem.forward, plan.hardware)
    tiling = _choose_tiling(each, arithmetic.operand.itemsize, plan.hardware)
    widths = zip(each.results, tiling.widths.columns, strict=True)
    column_tiles = max((ceil_div(x.shape[3], columns) for x, columns in widths), default=1)
    order = each.tile_order(tiling.rows, plan.hardware)
    arguments: dict[str, Any] = {
        **gradient_passes.common_arguments(plan, each, tiling.rows, tiling.keys),
        "own": tuple(map(pointer_matrices, each.own)),
        "swept": tuple(map(pointer_matrices, each.swept)),
        "results": tuple(strided(result, ROW_AXES, 1) for result in each.results),
        "scatters": (),
        "order": order,
        "column_tiles": divisor(column_tiles),
        "result_dims": tuple(extent(x.shape[3], vector_width(x)) for x in each.results),
        "WIDTHS": tiling.widths,
        "ARITHMETIC": arithmetic,
        "FUNCTIONS": shared.functions(each.attention),
        "READS": (),
    }
    traits = f"{each.name}_{dtype_names(each.own + each.swept)}_{tiling.rows}x{tiling.keys}"
    programs = order.tiles * column_tiles
    return Launch(
        attention_gradients,
        traits,
        programs,
        arguments,
        tiling.warps,
        tiling.stages,
        contracts=False,
    )


def _choose_tiling(each: Pass, itemsize: int, hardware: Hardware) -> _Tiling:
    heads = [max(power_of_two_above(view.shape[3]), LEAST_BLOCK) for view in each.swept]
    whole_head = max(heads) * itemsize <= MAX_HEAD_BYTES
    # The scores are sliced as in the forward pass, so that they are rounded alike.
    first, second = (
        x if x * itemsize <= MAX_HEAD_BYTES else SLICE_BYTES // itemsize for x in heads
    )
    sum_bytes = each.attention.accumulator.itemsize
    widest = min(MAX_HEAD_BYTES // itemsize, _MAX_SUM_BYTES // sum_bytes // (1 + each.mirrored))
    columns = tuple(min(head, widest) for head in heads[: len(each.results)])
    whole_columns = whole_head and list(columns) == heads[: len(columns)]
    widths = Widths((first, second), whole_head, columns, whole_columns)

    rows, keys, stages = (128, 64, 3) if itemsize == 2 else (64, 32, 2)
    if sum(columns) * sum_bytes > _MAX_SUM_BYTES // 2:
        keys //= 2
    if not each.results:
        rows = 64
    if itemsize == 4:  # for wgmma, the heads and tails of TF32 would go through shared memory
        rows, keys = 32, 64 if max(heads) <= 64 else 32
    rows, keys = (min(side, hardware.longest_tile_side) for side in (rows, keys))

    def shared_bytes() -> int:
        step = first + second + (0 if whole_columns else sum(columns))
        return (rows * (first + second) + stages * keys * step) * itemsize

    while shared_bytes() > hardware.shared_bytes - 2 * BARRIER_BYTES:
        if stages > 2:
            stages -= 1
        elif rows > 2 * keys or keys == LEAST_BLOCK:
            rows //= 2
        else:
            keys //= 2
    return _Tiling(rows, keys, widths, 8 if rows == 128 else 4, stages)
