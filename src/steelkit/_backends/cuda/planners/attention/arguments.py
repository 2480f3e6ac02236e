"""What the plans for attention's kernels share."""

from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.plan import Function
from steelkit._backends.cuda.planners.arithmetic import choose_arithmetic
from steelkit._backends.cuda.planners.operands import strided, table
from steelkit._backends.cuda.portable.attention.kv_layout import HAS_BAD_PAGE, IS_BAD, KVLayout
from steelkit._backends.cuda.portable.attention.scores import Rules, ScoreFunctions
from steelkit._backends.cuda.portable.attention.softmax import Extras
from steelkit._backends.cuda.portable.matrices import Arithmetic
from steelkit._backends.cuda.portable.operands import Strided
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.bounds import FIRST_OPERAND
from steelkit._ir.expr.expressions import call, parameters, to_graph
from steelkit._ir.problems import AttentionProblem
from steelkit._ir.problems.attention import OPEN
from steelkit._ir.view import View, only_views
from steelkit._sizes import at_most

ROW_AXES = 3  # batch, head and query

_CACHED_BYTES = 16 << 20  # of keys and values, for the heads that are worked on together

# A scale in this range can be left to the exponent: it keeps the order of the scores, and times
# log2(e) it is still a normal float32.
_FOLDABLE_SCALES = (1e-30, 1e30)


class Mirrored(AttentionProblem):
    """Attention with queries and keys exchanged, for dk and dv. Only the shape of its q is read.

    Its Sequences are not exchanged: `list_sequences` does that.
    """

    @property
    def most_keys(self) -> int:
        return self.k.shape[2]

    @property
    def query_bounds(self) -> View | None:
        return self.sequences.key_bounds if self.sequences else None


class InProgram(AttentionProblem):
    """Attention in a compiled program, where the sequence table is written long before its use."""


def may_wait_late(problem: AttentionProblem) -> bool:
    """Whether a kernel may follow its schedule while the one before it still runs."""
    reads_more = problem.has_mask or problem.score_mod or problem.dropout
    return isinstance(problem, InProgram) and not reads_more


def slots_of(layout: KVLayout) -> tuple[int, ...]:
    """Those that such a kernel then reads."""
    return layout.table.base.slot, *([layout.pages.entries.slot] if layout.pages else [])


def arithmetic(problem: AttentionProblem, hardware: Hardware) -> Arithmetic:
    """The weights are an operand too, and have the result's precision."""
    views = [problem.q, problem.k, problem.v, problem.out]
    return choose_arithmetic(views, problem.accumulator, problem.q.shape[3], hardware)


def exponent_scale(problem: AttentionProblem) -> float | None:
    """The scale, if it can be applied inside the exponential and not to each score."""
    least, greatest = _FOLDABLE_SCALES
    adds_mask = problem.mask is not None and problem.mask.dtype.is_float
    is_foldable = least < problem.scale < greatest and not adds_mask and not problem.score_mod
    return float(problem.scale) if is_foldable else None


def unit(problem: AttentionProblem) -> float:
    """What a difference of scores is multiplied by in the exponent."""
    return exponent_scale(problem) or 1.0


def rules(problem: AttentionProblem) -> Rules:
    return Rules(
        None if exponent_scale(problem) else float(problem.scale),
        problem.mask and strided(problem.mask, ROW_AXES, 1),
        tuple(map(table, problem.operands)),
        problem.dropout and (problem.dropout.threshold, problem.dropout.gain),
    )


def functions(problem: AttentionProblem) -> ScoreFunctions:
    arity = FIRST_OPERAND + len(problem.operands)
    mask = problem.mask_function and Function(problem.mask_function, arity)
    draw = problem.dropout and Function(problem.dropout.draw, arity)
    if problem.score_mod is None:
        return ScoreFunctions(mask, None, draw)
    # It takes the product and the scale apart, so that their multiplication can join an FMA.
    dtypes = [*[DType.int32] * FIRST_OPERAND, *(operand.dtype for operand in problem.operands)]
    *others, product, scale = parameters([*dtypes, problem.accumulator, problem.accumulator])
    graph = to_graph(call(problem.score_mod, [*others, product * scale]))
    return ScoreFunctions(mask, Function(graph, arity + 2, arity, problem.out.dtype.is_half), draw)


def hides_keys(problem: AttentionProblem) -> bool:
    """Whether the diagonal range or a mask may hide some key from some query."""
    if problem.sequences:
        return problem.has_mask or problem.sequences.diagonals != (-OPEN, OPEN)
    lowest, highest = problem.diagonals
    return problem.has_mask or lowest > 1 - problem.q.shape[2] or highest < problem.k.shape[2] - 1


def keys_reached(problem: AttentionProblem) -> int:
    """An upper bound on the number of keys that the diagonal range lets the queries see."""
    lowest, highest = problem.diagonals
    return at_most(problem.most_keys, highest - lowest + problem.q.shape[2])


def keys_in_l2(problem: AttentionProblem) -> int:
    """How many keys stay in L2 together with their values."""
    return _CACHED_BYTES // sum(x.shape[3] * x.dtype.itemsize for x in (problem.k, problem.v))


def heads_in_l2(problem: AttentionProblem) -> int:
    return ceil_div(keys_in_l2(problem), problem.k.shape[2]) * problem.group


def extras(problem: AttentionProblem, layout: KVLayout) -> Extras:
    sinks = problem.sinks and problem.sinks.insert_axis(0).insert_axis(-1)
    fields = [IS_BAD] * bool(layout.table) + [HAS_BAD_PAGE] * bool(layout.pages)
    faults = [layout.table.base.narrow(0, x.value, 1).transpose().insert_axis(-1) for x in fields]
    gain = (problem.dropout.gain,) if problem.dropout else ()
    arrays = [problem.lse], problem.statistics, [sinks], faults
    lse, statistics, sink, flags = (by_row(*each) for each in arrays)
    return Extras(lse, statistics, sink, flags, gain)


def by_row(*views: View | None) -> tuple[Strided, ...]:
    """Arrays of one value for each query, without those that are not given."""
    return tuple(strided(view, ROW_AXES, hints=False) for view in only_views(views))
