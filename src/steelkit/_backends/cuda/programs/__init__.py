"""What a compiled program gains from planning its Problems together. None of it needs a GPU.

`one_row` and `few_rows` restate the products of decoding. `schedule` then makes one chain of all
the launches.
"""

from collections.abc import Sequence

from steelkit._backends.cuda.plan import Plan
from steelkit._backends.cuda.planners import AnyProblem
from steelkit._backends.cuda.planners.attention.arguments import InProgram
from steelkit._backends.cuda.programs.accesses import Memory
from steelkit._backends.cuda.programs.few_rows import with_few_rows
from steelkit._backends.cuda.programs.one_row import with_gemvs
from steelkit._ir.problems import AttentionProblem, Problem


def restated(problems: Sequence[Problem], plan: Plan, memory: Memory) -> list[AnyProblem]:
    """The Plan has the program's temporaries, and may get more."""
    marked = (InProgram(**vars(x)) if isinstance(x, AttentionProblem) else x for x in problems)
    fused = with_gemvs(marked, {view.slot for view in plan.temporaries}, memory)
    return [*with_few_rows(fused, plan)]
