"""The passes of attention's backward, and what their plans for either kernel share."""

from dataclasses import dataclass, replace
from typing import Any

from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.plan import Plan
from steelkit._backends.cuda.planners.attention import arguments as shared
from steelkit._backends.cuda.planners.attention import sequences
from steelkit._backends.cuda.planners.attention.arguments import Mirrored
from steelkit._backends.cuda.planners.attention.block_mask import plan_block_mask
from steelkit._backends.cuda.planners.attention.sequences import Selection
from steelkit._backends.cuda.planners.elementwise import plan_map
from steelkit._backends.cuda.planners.operands import divisor
from steelkit._backends.cuda.portable.attention.schedule import TileOrder
from steelkit._backends.cuda.portable.attention.score_gradients import GradientTile, Sharing
from steelkit._integers import ceil_div
from steelkit._ir.expr.bounds import KEY, QUERY
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import AttentionGradientProblem, AttentionProblem, MapProblem
from steelkit._ir.view import View
from steelkit._sizes import at_least

# In causal attention the longest tile takes twice the mean, so fewer waves leave SMs idle.
_LEAST_WAVES = 1.9


@dataclass(frozen=True)
class Pass:
    attention: AttentionProblem  # its score_mod also gives the slope, unless that is 1
    own: tuple[View, View]
    swept: tuple[View, View]
    problem: AttentionGradientProblem
    results: tuple[View, ...]

    @property
    def mirrored(self) -> bool:
        return isinstance(self.attention, Mirrored)

    @property
    def name(self) -> str:
        return ("scatters", "dq", "dk_dv")[len(self.results)]

    @property
    def heads(self) -> int:
        return self.attention.q.shape[1]

    @property
    def summed(self) -> int:
        return self.heads // self.results[0].shape[1] if self.results else 1

    @property
    def packs(self) -> int:
        """Over the whole batch. Heads whose gradients are summed count as one."""
        return self.own[0].shape[0] * self.heads // self.summed

    def row_tiles(self, rows: int) -> int:
        return ceil_div(self.own[0].shape[2], rows)

    def tile_order(self, rows: int, hardware: Hardware) -> TileOrder:
        """As many packs go together as fit in L2, but enough that short tiles fill the gaps."""
        cached = ceil_div(shared.heads_in_l2(self.attention), self.summed)
        least = ceil_div(least_tiles(hardware), self.row_tiles(rows))
        in_l2 = ceil_div(self.packs, at_least(self.packs // at_least(cached, least), 1))
        everything, packs = Selection.of_all(self.attention), self.heads // self.summed
        return sequences.tile_order(self.attention, everything, packs, 1, rows, in_l2)


def least_tiles(hardware: Hardware) -> int:
    return round(_LEAST_WAVES * hardware.sm_count)


def by_queries(problem: AttentionGradientProblem, results: tuple[View, ...]) -> Pass:
    forward, graph = problem.forward, problem.score_and_slope
    if graph is not None:
        slope = graph.nodes[graph.outputs[1]]
        if slope.op != "constant" or slope.value != 1:
            forward = replace(forward, score_mod=graph)
    own, swept = (forward.q, problem.d_out), (forward.k, forward.v)
    return Pass(forward, own, swept, problem, results)


def by_keys(problem: AttentionGradientProblem, results: tuple[View, ...]) -> Pass:
    plain = by_queries(problem, ())
    forward, (lowest, highest) = plain.attention, plain.attention.diagonals
    mirrored = replace(
        Mirrored(**vars(forward)),
        q=forward.k.with_axes([*forward.q.axes()[:2], *forward.k.axes()[2:]]),
        k=forward.q,
        v=problem.d_out,
        diagonals=(-highest, -lowest),
        mask=forward.mask and forward.mask.transpose(),
        mask_function=forward.mask_function and _mirrored(forward.mask_function),
        score_mod=forward.score_mod and _mirrored(forward.score_mod),
        dropout=forward.dropout and replace(forward.dropout, draw=_mirrored(forward.dropout.draw)),
    )
    return Pass(mirrored, plain.swept, plain.own, problem, results)


def _mirrored(graph: Graph) -> Graph:
    swap: dict[float, int] = {QUERY: KEY, KEY: QUERY}
    nodes = (
        node._replace(value=swap.get(node.value, node.value)) if node.op == "input" else node
        for node in graph.nodes
    )
    return Graph(tuple(nodes), graph.outputs)


def common_arguments(plan: Plan, each: Pass, rows: int, keys: int) -> dict[str, Any]:
    """The arguments of either kernel. This also adds the launches that must come first."""
    attention, problem = each.attention, each.problem
    unused = [(result, 0.0) for result in each.results]
    if each.mirrored and attention.sequences and attention.sequences.key_lengths:
        while unused:  # there may be gaps between the sequences too
            plan_map(plan, MapProblem.zeros(unused.pop()[0]))
    selection = Selection.of_all(attention)._replace(unused=unused)
    layout = sequences.plan_layout(plan, attention, selection, 1, rows, keys)
    return {
        "statistics": shared.by_row(*problem.forward.statistics, problem.delta),
        "block_mask": plan_block_mask(plan, attention, layout, 1, rows, keys),
        "layout": layout,
        "sharing": Sharing(divisor(each.heads // each.own[0].shape[1]), divisor(each.summed)),
        "rules": shared.rules(attention),
        "scale": float(attention.scale),
        "unit": shared.unit(attention),
        "TILE": GradientTile(rows, keys, each.mirrored),
    }
