"""Plans for a GroupProblem and a TakeProblem."""

import math
from dataclasses import replace

from steelkit._backends.cuda.hardware import WARP_THREADS
from steelkit._backends.cuda.plan import Launch, Plan
from steelkit._backends.cuda.planners.operands import (
    dtype_names,
    extent,
    extents,
    strided,
    vector_width,
)
from steelkit._backends.cuda.portable.indexing.grouping import (
    Keys,
    clear_bounds,
    find_bounds,
    sort_by_digit,
)
from steelkit._backends.cuda.portable.indexing.take import take
from steelkit._integers import ceil_div, tile_side
from steelkit._ir.dtypes import DType
from steelkit._ir.problems import GroupProblem, Groups, TakeProblem
from steelkit._ir.view import by_falling_stride, merge_axes
from steelkit._sizes import at_most

_DIGIT_BITS = 8  # a program for each digit reads all the keys
_KEYS_AT_ONCE, _KEY_WARPS = 4096, 16
_COMPARED_AT_ONCE = 512  # one key for each thread
_TAKEN_AT_ONCE = 2048


def plan_group(plan: Plan, problem: GroupProblem) -> None:
    groups = problem.groups
    if problem.order:
        _plan_sort(plan, problem)
    ranges, blocks = groups.bounds.shape[0], ceil_div(groups.keys.size, _COMPARED_AT_ONCE)
    programs = 1 if groups.is_sparse else at_most(blocks, plan.hardware.sm_count)
    # Narrow blocks are quickest side by side, and wide ones if one program must take many in turn.
    width = _KEYS_AT_ONCE if blocks > 4 * programs else _COMPARED_AT_ONCE
    arguments = {"bounds": groups.bounds, "ranges": ranges, "faults": groups.faults, "WIDTH": width}
    if programs > 1:
        clearing = at_most(ceil_div(2 * ranges, width), programs)
        plan.launches.append(Launch(clear_bounds, "i64", clearing, arguments))
    arguments = arguments | {"keys": keys_argument(groups), "IS_SPARSE": groups.is_sparse}
    name = dtype_names([groups.keys])
    plan.launches.append(Launch(find_bounds, name, programs, arguments, _KEY_WARPS))


def _plan_sort(plan: Plan, problem: GroupProblem) -> None:
    indices, groups = problem.indices, problem.groups
    bits = max((groups.count - 1).bit_length(), 1)
    digit_bits = ceil_div(bits, ceil_div(bits, _DIGIT_BITS))
    order = None
    for shift in range(0, bits, digit_bits):
        is_last = shift + digit_bits >= bits
        sorted_keys = groups.keys if is_last else plan.temporary(indices.shape, DType.int64)
        sorted_order = problem.order if is_last else plan.temporary(indices.shape, DType.int64)
        arguments = {
            "keys": keys_argument(replace(groups, keys=indices)),
            "order": order,
            "sorted_keys": sorted_keys,
            "sorted_order": sorted_order,
            "places": problem.places if is_last else None,
            "shift": shift,
            "WIDTH": _KEYS_AT_ONCE,
        }
        name, programs = dtype_names([indices]), (1 << digit_bits) + 1
        plan.launches.append(Launch(sort_by_digit, name, programs, arguments, _KEY_WARPS))
        indices, order = sorted_keys, sorted_order


def keys_argument(groups: Groups) -> Keys:
    return Keys(strided(groups.keys, 1, hints=False), groups.keys.size, groups.count)


def plan_take(plan: Plan, problem: TakeProblem) -> None:
    [source] = merge_axes([problem.source], 0, problem.source.rank - 2)
    batch_shape, out = source.shape[:-2], problem.out
    # Put the matrices' two axes in the order of the result's memory, and merge them if possible.
    inner = by_falling_stride([-2, -1], [out])
    matrices = [view.with_axes([view.axes()[axis] for axis in inner]) for view in (source, out)]
    source_matrix, out_matrix = merge_axes(matrices, 0, 2)
    source = source.with_axes([*source.axes()[:-2], *source_matrix.axes()])
    out = out.with_axes([out.axes()[0], *out_matrix.axes()])

    width, elements = vector_width(source, out), out_matrix.size
    columns = tile_side(elements, 1, _TAKEN_AT_ONCE)
    rows = min(_TAKEN_AT_ONCE // columns, 4 * WARP_THREADS)
    groups = problem.groups
    count = groups.bounds.shape[0] if groups else out.shape[0]
    arguments = {
        "source": strided(source, len(batch_shape), out_matrix.rank),
        "indices": strided(problem.indices, 1, hints=False),
        "out": strided(out, 1, out_matrix.rank),
        "bounds": groups and groups.bounds,
        "keys": groups.keys if groups and groups.is_sparse else None,
        "batch_shape": batch_shape,
        "matrix_shape": extents(out_matrix.shape, width),
        "sizes": (math.prod(batch_shape), count, extent(elements, width)),
        "SUM": max(source.dtype.widened, out.dtype.widened, key=lambda dtype: dtype.bits),
        "ROWS": rows,
        "COLUMNS": columns,
    }
    programs = ceil_div(count, rows) * ceil_div(elements, columns)
    plan.launches.append(
        Launch(take, f"{dtype_names([source, out])}_{rows}x{columns}", programs, arguments)
    )
