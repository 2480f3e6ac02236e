"""Plans for an AttentionProblem: which kernel takes which of its sequences."""

from collections.abc import Iterator

from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.plan import Plan
from steelkit._backends.cuda.planners.attention import portable_forward, sm90_forward, sm90_gather
from steelkit._backends.cuda.planners.attention.sequences import Selection
from steelkit._backends.cuda.planners.elementwise import without_float8
from steelkit._ir.problems import AttentionProblem
from steelkit._sizes import at_least, at_most

# Beside prompts, sequences of up to so many queries are streamed. Most of those have one or two.
_FEW_QUERIES, _USUAL_FEW = 16, 2
_USUAL_PROMPT = 256  # at least, since decoding sequences lower the mean
_LEAST_QUERIES_TO_WIDEN = 96  # for fewer, copying float8 keys to halves costs more than it saves


def plan_attention(plan: Plan, problem: AttentionProblem) -> None:
    unused = problem.fill_values
    for selection in _selections(problem, plan.hardware):
        selection, unused = selection._replace(unused=unused), []
        # Pages are never copied, since a call may read few of them.
        widens = selection.usual_queries >= _LEAST_QUERIES_TO_WIDEN and not problem.pages
        kept = problem.operands if widens else (*problem.operands, problem.k, problem.v)
        readable = without_float8(plan, problem, kept)
        if portable_forward.is_short(readable, selection, plan.hardware):
            portable_forward.plan_attention(plan, readable, selection)
        elif sm90_gather.can_take(readable, selection, plan.hardware):
            sm90_gather.plan_attention(plan, readable, selection)
        elif tiling := sm90_forward.choose_tiling(readable, selection, plan.hardware):
            sm90_forward.plan_attention(plan, readable, selection, tiling)
        else:
            portable_forward.plan_attention(plan, readable, selection)


def _selections(problem: AttentionProblem, hardware: Hardware) -> Iterator[Selection]:
    """The lengths are unknown here, so a ragged batch may get two kernels, one with no work."""
    everything, queries = Selection.of_all(problem), problem.q.shape[2]
    if problem.sequences is None:
        yield everything
    elif problem.query_bounds is None:
        yield everything._replace(is_streamed=not sm90_forward.fills_tiles(problem, hardware))
    elif queries <= at_least(problem.batch, sm90_forward.LEAST_QUERIES - 1):
        yield everything._replace(is_streamed=True)
    else:
        is_all_short = everything.usual_queries <= _FEW_QUERIES and queries % problem.batch == 0
        usual = everything.usual_queries if is_all_short else _USUAL_FEW
        yield Selection(0, _FEW_QUERIES, usual, is_streamed=True)
        usual = at_most(queries, at_least(everything.usual_queries, _USUAL_PROMPT))
        yield Selection(_FEW_QUERIES + 1, queries, usual)
