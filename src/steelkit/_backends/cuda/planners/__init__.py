"""Planners: pure functions of a Problem and a Hardware, which need no GPU.

Each appends its launches to a Plan, so one planner can call another: split-K ends in a reduction.
The tile rules come from sweeps on an H100, and `docs/gpu.md` gives their reasons.
"""

from collections.abc import Sequence
from typing import TypeAlias, assert_never

from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.plan import Plan
from steelkit._backends.cuda.planners.attention.forward import plan_attention
from steelkit._backends.cuda.planners.attention.gradients import plan_attention_gradients
from steelkit._backends.cuda.planners.elementwise import plan_map, without_float8
from steelkit._backends.cuda.planners.folds.reduction import plan_reduction
from steelkit._backends.cuda.planners.folds.rows import plan_rows
from steelkit._backends.cuda.planners.folds.scan import plan_scan
from steelkit._backends.cuda.planners.indexing import plan_group, plan_take
from steelkit._backends.cuda.planners.products.dense import (
    LEAST_FOLDED_SIDE,
    can_fold_in_gemm,
    plan_dense_product,
    plan_folded_product,
)
from steelkit._backends.cuda.planners.products.few_rows import FewRowsProblem, plan_few_rows
from steelkit._backends.cuda.planners.products.gemv import GemvProblem, plan_gemv
from steelkit._backends.cuda.planners.products.masked import plan_masked_product
from steelkit._backends.cuda.planners.products.segmented import plan_segmented_product
from steelkit._backends.cuda.planners.recurrences.delta_rule import plan_in_chunks, suits_chunks
from steelkit._backends.cuda.planners.recurrences.steps import plan_steps
from steelkit._integers import ceil_div
from steelkit._ir.problems import (
    AttentionGradientProblem,
    AttentionProblem,
    BlockMasks,
    GroupProblem,
    LossGradientProblem,
    LossProblem,
    MapProblem,
    Problem,
    ProductProblem,
    RecurrenceProblem,
    ReduceProblem,
    RowProblem,
    ScanProblem,
    Segments,
    TakeProblem,
    TargetProblem,
    Totals,
)
from steelkit._ir.view import View

AnyProblem: TypeAlias = Problem | GemvProblem | FewRowsProblem

# A GEMM unrolls its epilogue for a hundred elements in each thread, so a long one would take Triton
# minutes to compile. Past these limits it becomes a map, which unrolls only what it can afford.
_MAX_FUSED_NODES = 128
_MAX_FUSED_OPERANDS = 16


def plan_for(problem: AnyProblem, hardware: Hardware, temporaries: Sequence[View] = ()) -> Plan:
    """The launches for one Problem. Its temporaries are added to those that are given."""
    plan = Plan(hardware, [*temporaries])
    _add_to(plan, problem)
    return plan


def _add_to(plan: Plan, problem: AnyProblem) -> None:
    match problem:
        case MapProblem():
            plan_map(plan, problem)
        case ReduceProblem():
            plan_reduction(plan, problem)
        case RowProblem():
            plan_rows(plan, problem)
        case ScanProblem():
            plan_scan(plan, problem)
        case RecurrenceProblem() if suits_chunks(problem, plan.hardware):
            plan_in_chunks(plan, problem)
        case RecurrenceProblem():
            plan_steps(plan, problem)
        case LossProblem() | LossGradientProblem():
            for each in problem.in_passes(plan.temporary):
                _add_to(plan, each)
        case ProductProblem(totals=Totals()):
            is_fused = has_short_epilogue(problem) and can_fold_in_gemm(problem, plan.hardware)
            for chunk in problem.chunks(
                ceil_div(problem.sizes[1], LEAST_FOLDED_SIDE if is_fused else 1)
            ):
                (plan_folded_product if is_fused else _add_unfused)(plan, problem.narrow(*chunk))
        case ProductProblem() if not has_short_epilogue(problem):
            _add_unfused(plan, problem)
        case ProductProblem(schedule=BlockMasks()):
            plan_masked_product(plan, problem)
        case ProductProblem(schedule=Segments()):
            plan_segmented_product(plan, problem)
        case ProductProblem():
            plan_dense_product(plan, problem)
        case GemvProblem():
            plan_gemv(plan, problem)
        case FewRowsProblem():
            plan_few_rows(plan, problem)
        case GroupProblem():
            plan_group(plan, problem)
        case TargetProblem():
            pass
        case TakeProblem():
            plan_take(plan, without_float8(plan, problem))
        case AttentionProblem():
            plan_attention(plan, problem)
        case AttentionGradientProblem():
            plan_attention_gradients(plan, without_float8(plan, problem, problem.forward.operands))
        case _:
            assert_never(problem)


def has_short_epilogue(problem: ProductProblem) -> bool:
    graphs = [problem.epilogue, *([problem.totals.fold.combine] if problem.totals else [])]
    nodes, arrays = sum(len(x.nodes) for x in graphs), len(problem.operands) + len(problem.others)
    return nodes <= _MAX_FUSED_NODES and arrays <= _MAX_FUSED_OPERANDS


def _add_unfused(plan: Plan, problem: ProductProblem) -> None:
    product = plan.temporary(problem.out.shape, problem.accumulator)
    _add_to(plan, problem.into(product))
    _add_to(plan, problem.from_stored(product))
