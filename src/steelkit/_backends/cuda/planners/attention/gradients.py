"""Plans for an AttentionGradientProblem: a pass for dq, one for dk and dv, and two for Scatters."""

from collections.abc import Callable
from dataclasses import replace

from steelkit._backends.cuda.plan import Plan
from steelkit._backends.cuda.planners.attention import (
    gradient_passes,
    portable_gradients,
    scatters,
    sm90_gradients,
)
from steelkit._backends.cuda.planners.attention.gradient_passes import Pass
from steelkit._backends.cuda.planners.folds.reduction import plan_reduction
from steelkit._backends.cuda.planners.matrices import can_describe, in_fast_layout, padded_copy
from steelkit._integers import ceil_div
from steelkit._ir.expr.graph import identity_graph
from steelkit._ir.problems import AttentionGradientProblem, Fold, ReduceProblem
from steelkit._ir.view import View

_NOMINAL_ROWS = 128  # of a tile, for judging whether there are enough


def plan_attention_gradients(plan: Plan, problem: AttentionGradientProblem) -> None:
    on_sm90 = sm90_gradients.can_take(problem, plan.hardware)
    plan_pass = sm90_gradients.plan_pass if on_sm90 else portable_gradients.plan_pass
    problem = _in_fast_layouts(plan, problem, on_sm90)
    if problem.dq:
        plan_pass(plan, gradient_passes.by_queries(problem, (problem.dq,)))
    if problem.dk and problem.dv:
        _plan_keys(plan, problem, (problem.dk, problem.dv), plan_pass)
    if problem.scatters:
        _plan_scatters(plan, problem)


def _in_fast_layouts(
    plan: Plan, problem: AttentionGradientProblem, for_tma: bool
) -> AttentionGradientProblem:
    """With q, k, v and d_out row-major, as each is multiplied both ways round."""
    forward = problem.forward

    def by_rows(view: View, reuse: int) -> View:
        if for_tma:
            return view if can_describe(view, plan.hardware) else padded_copy(plan, view, True)
        columns = in_fast_layout(plan, view.transpose(), reuse, use_tma=False, column_major=True)
        return columns.transpose()

    q, d_out = (by_rows(view, forward.k.shape[2]) for view in (forward.q, problem.d_out))
    reuse = 0 if forward.pages else forward.q.shape[2] * forward.group  # few pages may be read
    k, v = (by_rows(view, reuse) for view in (forward.k, forward.v))
    return replace(problem, forward=replace(forward, q=q, k=k, v=v), d_out=d_out)


def _plan_keys(
    plan: Plan,
    problem: AttentionGradientProblem,
    results: tuple[View, View],
    plan_pass: Callable[[Plan, Pass], None],
) -> None:
    """If there are too few tiles, a group's heads are split, and a reduction adds the splits."""
    group, accumulator = problem.forward.group, problem.forward.accumulator
    batch, key_heads, keys, _ = results[0].shape
    tiles = batch * key_heads * ceil_div(keys, _NOMINAL_ROWS)
    wanted = ceil_div(gradient_passes.least_tiles(plan.hardware), tiles)
    splits = next((x for x in range(1, group) if group % x == 0 and x >= wanted), group)
    if splits == 1:
        plan_pass(plan, gradient_passes.by_keys(problem, results))
        return
    partials = [
        plan.temporary((batch, key_heads * splits, *x.shape[2:]), accumulator) for x in results
    ]
    plan_pass(plan, gradient_passes.by_keys(problem, tuple(partials)))
    for partial, result in zip(partials, results, strict=True):
        total = result.insert_axis(2, splits)
        terms = View.contiguous(partial.slot, accumulator, total.shape)
        fold = Fold.sum_of(identity_graph([accumulator]), result.dtype)
        plan_reduction(plan, ReduceProblem.arranged(fold, [terms], [total], total.shape, [2]))


def _plan_scatters(plan: Plan, problem: AttentionGradientProblem) -> None:
    sums = [scatters.plan_sums(plan, problem.forward, scatter) for scatter in problem.scatters]
    without_slope = gradient_passes.by_queries(replace(problem, score_and_slope=None), ())
    launch = portable_gradients.launch_of(plan, without_slope)
    for finds_units in (True, False):
        arguments = launch.arguments | scatters.arguments(problem.forward, sums, finds_units)
        plan.launches.append(replace(launch, arguments=arguments))
    for each in sums:
        scatters.plan_conversion(plan, each)
