"""A plain copy of `b`, for segments that may start where its loader cannot: inside a group, say.

All the members of the batch share one `b` if its own axis is segmented, so this is one matrix.
"""

from collections.abc import Sequence
from dataclasses import replace

from steelkit._backends.cpu.loaders.interface import LoaderTraits
from steelkit._backends.cpu.panels import Panels
from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.products.schedules import Schedule
from steelkit._backends.cpu.runtime.launch import kernel
from steelkit._backends.simd.control import Lanes, loop, vectors
from steelkit._backends.simd.memory import Tensor
from steelkit._backends.simd.values import Value, smaller
from steelkit._integers import ceil_div
from steelkit._ir.problems import ProductProblem

_SIDE = 256  # of the squares that it converts: a whole number of groups of any size


def with_plain_b(plan: Plan, problem: ProductProblem) -> ProductProblem:
    (_, n, k), dense, dtype = problem.sizes, Schedule(problem), problem.accumulator
    b, items, width = (
        plan.temporary((k, n), dtype),
        ceil_div(n, _SIDE),
        plan.hardware.lanes(dtype),
    )
    tasks = items, plan.grain(items, k * _SIDE)
    plan.launches.append(expand(*tasks, k, n, dense.b_arrays, b, loader=dense.loader, width=width))
    return replace(problem, b=b.broadcast_to((*problem.batch_shape, k, n)), b_format=None)


@kernel
def expand(
    item: Value,
    k: Value,
    n: Value,
    arrays: Sequence[Tensor],
    out: Tensor,
    *,
    loader: LoaderTraits,
    width: int,
) -> None:
    b, left = loader.loader(arrays, out.dtype, width), item * _SIDE
    panels = Panels.allocate(out.dtype, _SIDE, _SIDE, width)
    for top in loop(0, k, _SIDE):
        rows, columns = smaller(_SIDE, k - top), smaller(_SIDE, n - left)
        b[0, top:, left:].stage(panels, rows, columns, (_SIDE, _SIDE), lambda x: x)
        for row in loop(0, rows):
            for column, lanes in vectors(0, columns, width):
                out[top + row, left + column].store(panels[row, column].load(Lanes(width)), lanes)
