"""A RecurrenceProblem. A program takes a tile of columns by a whole row through all their steps.

The state stays in registers. A backward pass first computes a chunk's states again, into a
`history` of its own, which stays in L2. Bound by the latency of a step.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.portable.folds.carries import select, spread
from steelkit._backends.cuda.portable.operands import (
    Positions,
    along,
    any_of,
    at,
    below,
    digits,
    load,
    load_all,
    store,
    unravel,
)
from steelkit._backends.cuda.portable.overlap import follow_earlier_kernels
from steelkit._ir.problems import recurrences

CHUNK = tl.constexpr(recurrences.CHUNK)


class StepTile(NamedTuple):
    columns: int
    row: int
    is_whole: bool  # no tile reaches past the last column, or the row's end
    stages: int
    early: int  # a bit for each input that is too narrow for Triton's pipeline


class Arrays(NamedTuple):
    """Their groups of axes are the outer ones, the columns, time, and the row if they have one."""

    inputs: Any
    results: Any
    sums: Any  # which have a tile's sum in place of its columns


@triton.jit
def recurrence(
    arrays,
    initial,
    final,
    checkpoints,
    history,
    sequences,
    only,
    outer_shape,
    sizes,
    SEED: tl.constexpr,
    STEP: tl.constexpr,
    REPLAY: tl.constexpr,
    REVERSE: tl.constexpr,
    TILE: tl.constexpr,
):
    follow_earlier_kernels()
    COLUMNS: tl.constexpr = TILE.columns
    ROW: tl.constexpr = TILE.row
    columns, steps, length = sizes
    program = tl.program_id(0).to(steps.dtype)
    member, tile = digits(program, (tl.cdiv(columns, COLUMNS),))
    outer = Positions(unravel(member, outer_shape), True)
    own, row = below(along(tile * COLUMNS, COLUMNS, 0), columns), below(along(0, ROW, 1), length)
    if TILE.is_whole:
        own = Positions(own.indices, tl.full((COLUMNS, 1), True, tl.int1))
        row = Positions(row.indices, tl.full((1, ROW), True, tl.int1))
    if only is not None:
        own = Positions(own.indices, load(only, (outer, own)) != 0)
        if not any_of(own.inside):
            return
    start, first_chunk = steps * 0, steps * 0
    if len(sequences) > 0:
        bounds = load_all(sequences, (outer,))
        start, first_chunk = bounds[0].to(steps.dtype), bounds[2].to(steps.dtype)
        steps = bounds[1].to(steps.dtype) - start

    ends, place = (outer, own, at(start), row), (outer, own, row, tile)
    seed, state = SEED(*load_all(initial, ends)), ()
    for part in tl.static_range(len(final)):
        like = own.inside & row.inside if len(final[part].strides) == 4 else own.inside
        state = state + (tl.broadcast(seed[part], like)[0],)

    if len(checkpoints) == 0:
        state = _run(state, arrays, (), place, start, steps, STEP, REVERSE, TILE)
    else:
        cells = program * (CHUNK * COLUMNS * ROW) + along(0, COLUMNS, 0) * ROW + along(0, ROW, 1)
        past = [each + cells for each in history]
        chunks = tl.cdiv(steps, CHUNK)
        for number in range(chunks):
            chunk = chunks - 1 - number if REVERSE else number
            first, count = start + chunk * CHUNK, tl.minimum(steps - chunk * CHUNK, CHUNK)
            kept = (outer, own, at(first_chunk + chunk), row)
            if REPLAY is None:
                _store(checkpoints, kept, state)
            else:
                earlier = spread(load_all(checkpoints, kept), cells)
                _replay(
                    earlier, arrays.inputs, past, place, first, count, REPLAY, not REVERSE, TILE
                )
            state = _run(state, arrays, past, place, first, count, STEP, REVERSE, TILE)
    _store(final, ends, state)


@triton.jit
def _run(
    state,
    arrays,
    past,
    place,
    first,
    count,
    STEP: tl.constexpr,
    REVERSE: tl.constexpr,
    TILE: tl.constexpr,
):
    outer, own, row, tile = place
    early = _load_early(arrays.inputs, place, first, count, 0, REVERSE, TILE)
    for number in tl.range(count, num_stages=TILE.stages):
        time = at(first + (count - 1 - number if REVERSE else number))
        groups, back = (outer, own, time, row), count - 1 - number
        elements = _elements(arrays.inputs, groups, early, TILE)
        early = _load_early(arrays.inputs, place, first, count, number + 1, REVERSE, TILE)
        replayed = [tl.load(each + back * each.numel) for each in past]
        found = _step(_joined(_joined(state, replayed), elements), groups, STEP)
        _store(arrays.results, groups, found[len(state) :])
        for each in tl.static_range(len(arrays.sums)):
            terms = tl.where(own.inside, found[len(state) + len(arrays.results) + each], 0)
            total = tl.sum(terms, 0, keep_dims=True)
            _store(
                (arrays.sums[each],),
                (outer, below(along(tile, 1, 0), tile + 1), time, row),
                (total,),
            )
        state = _like(found, state)
    return state


@triton.jit
def _replay(
    state,
    inputs,
    past,
    place,
    first,
    count,
    STEP: tl.constexpr,
    REVERSE: tl.constexpr,
    TILE: tl.constexpr,
):
    """Stores the state before each step. Other threads may read it, or still read the last."""
    outer, own, row, _ = place
    tl.debug_barrier()
    early = _load_early(inputs, place, first, count, 0, REVERSE, TILE)
    for number in tl.range(count, num_stages=TILE.stages):
        for part in tl.static_range(len(past)):
            tl.store(past[part] + number * past[part].numel, state[part])
        groups = (outer, own, at(first + (count - 1 - number if REVERSE else number)), row)
        elements = _elements(inputs, groups, early, TILE)
        early = _load_early(inputs, place, first, count, number + 1, REVERSE, TILE)
        state = _like(_step(_joined(state, elements), groups, STEP), state)
    tl.debug_barrier()


@triton.jit
def _load_early(inputs, place, first, count, number, REVERSE: tl.constexpr, TILE: tl.constexpr):
    """They wait in registers for one step."""
    time = Positions((first + (count - 1 - number if REVERSE else number),), number < count)
    early = ()
    for each in tl.static_range(len(inputs)):
        if (TILE.early >> each) & 1:
            early = early + (load(inputs[each], (place[0], place[1], time, place[2])),)
        else:
            early = early + (count,)  # keeps the place
    return early


@triton.jit
def _elements(inputs, groups, early, TILE: tl.constexpr):
    elements = ()
    for each in tl.static_range(len(inputs)):
        if (TILE.early >> each) & 1:
            elements = elements + (early[each],)
        else:
            elements = elements + (load(inputs[each], groups),)
    return elements


@triton.jit
def _step(values, groups, STEP: tl.constexpr):
    FOLDS: tl.constexpr = STEP.folds
    return STEP.function(*_with_carries(values, groups, FOLDS))


@triton.jit
def _with_carries(values, groups, FOLDS: tl.constexpr):
    if FOLDS is None:
        return values
    else:
        carry = select(groups[3].inside, FOLDS.prologue(*values), FOLDS.identity())
        carry = spread(carry, groups[1].inside & groups[3].inside)
        LATER: tl.constexpr = FOLDS.later
        return _with_carries(values + tl.reduce(carry, 1, FOLDS.combine, True), groups, LATER)


@triton.jit
def _joined(values, others):
    for each in tl.static_range(len(others)):
        values = values + (others[each],)
    return values


@triton.jit
def _like(values, state):
    new = ()
    for part in tl.static_range(len(state)):
        new = new + (tl.broadcast(values[part], state[part])[0],)
    return new


@triton.jit
def _store(outputs, groups, values):
    for each in tl.static_range(len(outputs)):
        store(outputs[each], groups[: len(outputs[each].strides)], values[each])
