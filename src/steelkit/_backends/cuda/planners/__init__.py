"""Planners: pure functions of a Problem and a Hardware, which need no GPU.

Each adds its launches to a Plan, so that one can finish with another: a product cut along its
depth ends in a reduction. Tile rules come from sweeps on an H100; `docs/gpu.md` gives the reasons.
"""

from collections.abc import Sequence
from typing import assert_never

from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.plan import Plan
from steelkit._backends.cuda.planners.attention.forward import plan_attention
from steelkit._backends.cuda.planners.attention.gradients import plan_attention_gradients
from steelkit._backends.cuda.planners.elementwise import plan_map
from steelkit._backends.cuda.planners.folds.normalise import plan_normalise
from steelkit._backends.cuda.planners.folds.reduction import plan_reduction
from steelkit._backends.cuda.planners.folds.scan import plan_scan
from steelkit._backends.cuda.planners.indexing import plan_group, plan_take
from steelkit._backends.cuda.planners.products.dense import plan_dense_product
from steelkit._backends.cuda.planners.products.long_epilogues import (
    has_long_epilogue,
    without_epilogue,
)
from steelkit._backends.cuda.planners.products.masked import plan_masked_product
from steelkit._backends.cuda.planners.products.segmented import plan_segmented_product
from steelkit._ir.problems import (
    AttentionGradientProblem,
    AttentionProblem,
    BlockMasks,
    GroupProblem,
    MapProblem,
    NormaliseProblem,
    Problem,
    ProductProblem,
    ReduceProblem,
    ScanProblem,
    Segments,
    TakeProblem,
)
from steelkit._ir.view import View


def plan_for(problem: Problem, hardware: Hardware, temporaries: Sequence[View] = ()) -> Plan:
    """The launches for one Problem. Its temporaries are added to those that are given."""
    plan = Plan(hardware, [*temporaries])
    if isinstance(problem, ProductProblem) and has_long_epilogue(problem):
        for part in without_epilogue(plan, problem):
            _add_to(plan, part)
    else:
        _add_to(plan, problem)
    return plan


def _add_to(plan: Plan, problem: Problem) -> None:
    match problem:
        case MapProblem():
            plan_map(plan, problem)
        case ReduceProblem():
            plan_reduction(plan, problem)
        case NormaliseProblem():
            plan_normalise(plan, problem)
        case ScanProblem():
            plan_scan(plan, problem)
        case ProductProblem(schedule=BlockMasks()):
            plan_masked_product(plan, problem)
        case ProductProblem(schedule=Segments()):
            plan_segmented_product(plan, problem)
        case ProductProblem():
            plan_dense_product(plan, problem)
        case GroupProblem():
            plan_group(plan, problem)
        case TakeProblem():
            plan_take(plan, problem)
        case AttentionProblem():
            plan_attention(plan, problem)
        case AttentionGradientProblem():
            plan_attention_gradients(plan, problem)
        case _:
            assert_never(problem)
