"""Scans on the CPU, for any Fold. The operator need not commute.

A result is `base` combined with a `local` carry. The local carry starts afresh every 64 steps,
and `base`, which covers all before, comes from a Cascade, so rounding errors do not pile up along
the axis. If there are few scans, each is cut into *segments*: one pass finds their totals, a small
scan of those gives each its seed, and a last pass writes the results. The problem alone decides
these cuts, so the bits do not depend on the number of threads.

Vectors run along the scanned axis in `scan_rows`, and along a kept one in `scan_columns`. Both are
bound by memory bandwidth, for a cheap operator.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from steelkit._arrays.view import Operand, View
from steelkit._cpu.carries import (
    Carries,
    Carry,
    Cascade,
    Running,
    VectorFold,
    runs_along_rows,
    strip_columns,
)
from steelkit._cpu.elementwise import (
    load_each,
    prefetch_each,
    store_each,
    vector_width,
    width_to_hold,
)
from steelkit._cpu.plan import Plan
from steelkit._cpu.simd import (
    Lanes,
    Source,
    Tensor,
    Value,
    apply,
    kernel,
    loop,
    smaller,
    unravel,
    vectors,
)
from steelkit._cpu.simd.values import powers_of_two_below
from steelkit._expr.graph import Graph, identity_graph
from steelkit._integers import ceil_div, round_up
from steelkit._problems import Fold, ScanProblem

_BLOCK_STEPS = 64
_ROWS_AT_ONCE = 4  # for which a column's carry stays in registers
_MAX_LANES = 16
_MIN_STRIP_VECTORS = 16
_FEW_SCANS = 8  # items, below which a second reading of the input pays for the threads it feeds
_SEGMENT_WORK = 1 << 16
_MIN_SEGMENT_LENGTH = 1024
_MIN_SEGMENTS = 4


def add_to(plan: Plan, problem: ScanProblem) -> None:
    kept, length = problem.kept_shape, problem.length
    width = min(vector_width(plan.target, problem.fold.carry), _MAX_LANES)
    # Outputs count twice: a strided store costs more than a strided load.
    by_rows = runs_along_rows((*problem.inputs, *problem.outputs * 2), length, kept[-1], -2)
    if not by_rows:
        width = min(width, width_to_hold(kept[-1]))
    narrowest = 1 if by_rows else min(kept[-1], _MIN_STRIP_VECTORS * width)
    segment_length = round_up(max(_SEGMENT_WORK // narrowest, _MIN_SEGMENT_LENGTH), _BLOCK_STEPS)
    segments = ceil_div(length, segment_length)
    if math.prod(kept) >= _FEW_SCANS * narrowest or segments < _MIN_SEGMENTS:
        _add_pass(plan, problem, by_rows, width, length)
        return

    def carry_for_each_segment() -> tuple[View, ...]:
        views = (plan.temporary((segments, *kept), dtype) for dtype in problem.fold.carry)
        return tuple(view.permute([*range(1, view.rank), 0]) for view in views)

    totals, seeds = carry_for_each_segment(), carry_for_each_segment()
    first_pass = replace(problem, seed=problem.fold.identity, initial=())
    _add_pass(plan, first_pass, by_rows, width, segment_length, totals)
    between = problem.fold.from_carries().to_carries()
    add_to(plan, ScanProblem(between, totals, seeds, problem.seed, problem.initial, False, False))
    last_pass = replace(problem, seed=identity_graph(problem.fold.carry), initial=seeds)
    _add_pass(plan, last_pass, by_rows, width, segment_length)


def _add_pass(
    plan: Plan,
    problem: ScanProblem,
    by_rows: bool,
    width: int,
    segment_length: int,
    totals: tuple[View, ...] = (),
) -> None:
    """Scan each segment from its own `initial`. With `totals`, store only each one's last carry."""
    *outer, columns = problem.kept_shape
    segments = ceil_div(problem.length, segment_length)
    groups: list[tuple[Operand, ...]] = [problem.inputs, problem.initial]
    groups += [() if totals else problem.outputs, totals]
    launch, strip = scan_rows, 1
    if not by_rows:
        # Any strips give the same bits, so these may follow the machine.
        strips = ceil_div(plan.target.cores, segments * math.prod(outer))
        share = max(round_up(ceil_div(columns, strips), width), _MIN_STRIP_VECTORS * width)
        strip = min(share, strip_columns(problem.fold, width), columns)
        launch = scan_columns
        groups = [tuple(operand.transpose() for operand in group) for group in groups]
    grid = (*outer, segments, ceil_div(columns, strip))
    items = math.prod(grid)
    plan.launches.append(
        launch(
            items,
            plan.grain(items, strip * segment_length),
            grid,
            (problem.length, segment_length, columns, strip),
            *groups,
            fold=problem.fold,
            seed=problem.seed,
            reverse=problem.reverse,
            inclusive=problem.inclusive,
            width=width,
        )
    )


def _scan_lanes(folding: VectorFold, carry: Carry) -> Carry:
    """The inclusive scan of a vector's lanes.

    At each step, the upper half of every group takes in the last lane of the lower half
    (Sklansky's network). Only the later steps cross 128-bit boundaries.
    """
    width = folding.width
    for half in powers_of_two_below(width):
        picks = [(lane & -half) - 1 if lane & half else width + lane for lane in range(width)]
        pairs = zip(carry, folding.identity, strict=True)
        carry = folding.combine([part.shuffle(picks, fill) for part, fill in pairs], carry)
    return carry


@kernel
def scan_rows(
    item: Value,
    grid: Sequence[Value],
    sizes: Sequence[Value],
    inputs: Sequence[Source],
    initial: Sequence[Source],
    outputs: Sequence[Tensor],
    totals: Sequence[Tensor],
    *,
    fold: Fold,
    seed: Graph,
    reverse: bool,
    inclusive: bool,
    width: int,
) -> None:
    """An item is one segment of one row."""
    *outer, segment, row = unravel(item, grid)
    length, segment_length, *_ = sizes
    inputs, outputs = ([tensor[*outer, row] for tensor in group] for group in (inputs, outputs))
    if reverse:
        inputs, outputs = (
            [line.flipped(0, length) for line in group] for group in (inputs, outputs)
        )
    folding, block_length = VectorFold(fold, width), _BLOCK_STEPS * width
    first = segment * segment_length
    stop = smaller(first + segment_length, length)
    cascade = Cascade(folding, width)
    start_carry = apply(seed, load_each(initial, (*outer, row, segment), Lanes(1)), width)
    base = Running(start_carry)

    for block in loop(0, ceil_div(stop - first, block_length)):
        start = first + block * block_length
        local = Running(folding.identity)
        for position, lanes in vectors(start, smaller(start + block_length, stop), width):
            before = local.carry
            scanned = _scan_lanes(folding, folding.read(inputs, position, lanes))
            through = folding.combine(before, scanned)
            local.carry = [part.shuffle([width - 1] * width) for part in through]
            if not inclusive:
                shifted = [width, *range(width - 1)]
                through = [
                    part.shuffle(shifted, old) for part, old in zip(through, before, strict=True)
                ]
            if outputs:
                folding.write(outputs, position, folding.combine(base.carry, through), lanes)
        cascade.push(block, 0, local.carry)
        base.carry = folding.combine(start_carry, cascade.total(block + 1, 0))

    if totals:
        store_each(totals, (*outer, row, segment), [part.lane(0) for part in base.carry], Lanes(1))


@kernel
def scan_columns(
    item: Value,
    grid: Sequence[Value],
    sizes: Sequence[Value],
    inputs: Sequence[Source],
    initial: Sequence[Source],
    outputs: Sequence[Tensor],
    totals: Sequence[Tensor],
    *,
    fold: Fold,
    seed: Graph,
    reverse: bool,
    inclusive: bool,
    width: int,
) -> None:
    """An item is one segment of a strip of columns. The scanned axis is the last but one."""
    *outer, segment, strip = unravel(item, grid)
    length, segment_length, columns, strip_width = sizes
    left = strip * strip_width
    count = smaller(strip_width, columns - left)
    inputs, outputs = (
        [tensor[*outer, :, left:] for tensor in group] for group in (inputs, outputs)
    )
    if reverse:
        inputs, outputs = (
            [part.flipped(0, length) for part in group] for group in (inputs, outputs)
        )
    folding, capacity = VectorFold(fold, width), strip_columns(fold, width)
    first = segment * segment_length
    stop = smaller(first + segment_length, length)
    cascade = Cascade(folding, capacity)
    start_carries, bases, locals_ = (Carries(folding, capacity + width) for _ in range(3))

    for column, lanes in vectors(0, count, width):
        carry = apply(seed, load_each(initial, (*outer, segment, left + column), lanes), width)
        start_carries[column] = bases[column] = carry
        locals_[column] = folding.identity

    for block in loop(0, ceil_div(stop - first, _BLOCK_STEPS)):
        start = first + block * _BLOCK_STEPS
        block_stop = smaller(start + _BLOCK_STEPS, stop)
        for top in loop(start, block_stop, _ROWS_AT_ONCE):
            for column, lanes in vectors(0, count, width):
                base, local = bases[column], Running(locals_[column])
                for row in loop(top, smaller(top + _ROWS_AT_ONCE, block_stop)):
                    prefetch_each(inputs, (row + _ROWS_AT_ONCE, column), width)
                    before = local.carry
                    local.carry = folding.combine(
                        before, folding.read(inputs, (row, column), lanes)
                    )
                    if outputs:
                        result = folding.combine(base, local.carry if inclusive else before)
                        folding.write(outputs, (row, column), result, lanes)
                locals_[column] = local.carry
        for column in loop(0, count, width):
            cascade.push(block, column, locals_[column])
            bases[column] = folding.combine(start_carries[column], cascade.total(block + 1, column))
            locals_[column] = folding.identity

    if totals:
        for column, lanes in vectors(0, count, width):
            store_each(totals, (*outer, segment, left + column), bases[column], lanes)
