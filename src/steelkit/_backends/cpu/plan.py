"""What the CPU's planners append to, and how they cut a launch into tasks."""

from steelkit._backends import plan
from steelkit._backends.cpu.runtime.launch import Launch
from steelkit._backends.simd.target import Target
from steelkit._integers import ceil_div, clamp, round_up
from steelkit._ir.expr.graph import Graph
from steelkit._ir.expr.primitives import FLOATING
from steelkit._sizes import at_most

# Work is counted in elements read. This much takes some ten microseconds, which is worth handing
# to another thread.
MIN_TASK_WORK = 1 << 15
_MAX_TASK_WORK = 1 << 20  # signals are handled between tasks, and a user's function may be slow
FMAS_FOR_EACH_READ = 8  # in the time that an element takes to read or stage
ENOUGH_ITEMS = 64  # for a cut that changes the order of a sum, and so must not depend on the cores
_TASKS_FOR_EACH_CORE = 8  # so that a late or slow thread delays the others little
_OPERATIONS_FOR_EACH_READ = 8
_OPERATIONS_IN_A_FUNCTION = 12  # such as exp


def count_operations(*graphs: Graph) -> int:
    return sum(node.op != "input" for graph in graphs for node in graph.nodes)


def work_of_element(*graphs: Graph) -> int:
    """Of reading one and applying the Graphs to it."""
    functions = sum(node.op in FLOATING for graph in graphs for node in graph.nodes)
    operations = count_operations(*graphs) + functions * _OPERATIONS_IN_A_FUNCTION
    return 1 + operations // _OPERATIONS_FOR_EACH_READ


class Plan(plan.Plan[Target, Launch]):
    def grain(self, items: int, work_of_each: int) -> int:
        """How many items make a task. Tasks are equal, and if they are many, so are the shares."""
        cores, work = self.hardware.cores, items * work_of_each
        fewest, most = work // _MAX_TASK_WORK + 1, work // MIN_TASK_WORK
        tasks = clamp(cores * _TASKS_FOR_EACH_CORE, fewest, most)
        return ceil_div(items, round_up(tasks, at_most(tasks, cores)))
