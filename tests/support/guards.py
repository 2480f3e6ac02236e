"""Poisoned results, and guard pages around all that a CPU kernel is given.

Before the CPU runs a call, it runs it twice on copies of its arrays, one Problem at a time and with
no arena. Each copy spans just the bytes that the Problem's Views do, and begins right after a guard
page in the first run, and ends right before one in the second. So do the planners' own temporaries.
A stray access kills the process. All three runs must leave the same bits.
"""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import mmap
import threading

import numpy as np
import torch

from steelkit._backends import cpu as _cpu
from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.runtime import loaded_plan
from steelkit._backends.plan import Arena
from steelkit._backends.simd import target
from steelkit._frameworks.numpy import NUMPY, NumPyLibrary
from steelkit._frameworks.pytorch.arrays import TorchLibrary
from steelkit._ir.problems import operands_in
from steelkit._ir.view import View
from steelkit._runtime import program
from steelkit._runtime.cache import Cache
from steelkit._sizes import deferred
from support.problems import for_each_shape

POISON = 0xFF  # as every byte of an element: NaN in each float type, and no valid bool

_MAX_GUARDED_BYTES = 16 << 20  # a call with a larger array runs only once, to save time
_ROOM_BYTES = 128 << 20  # of addresses: only the pages at the two ends are ever touched
_GUARD_BYTES = 16 << 20  # wide enough to catch a row too many, not only an element
_PROT_NONE = 0

_watched_programs = Cache()


def watch_memory(monkeypatch):
    """Poison and guard the calls that are made from now on."""
    poison_allocations(monkeypatch, NumPyLibrary, lambda array: array.reshape(-1))
    poison_allocations(monkeypatch, TorchLibrary, lambda array: array.reshape(-1), torch.uint8)
    monkeypatch.setattr(_cpu, "prepare", functools.partial(_prepare_guarded, _cpu.prepare))
    monkeypatch.setattr(loaded_plan, "_new_block", _poisoned(loaded_plan._new_block))
    monkeypatch.setattr(program, "_programs", _watched_programs)


def poison_allocations(monkeypatch, library, flat_view, byte=np.uint8):
    """Fill new results with POISON, lest recycled memory hide an element that is never written."""
    original = library.allocator

    def allocate_poisoned(allocate):
        array = allocate()
        if 0 not in array.shape:
            flat_view(array).view(byte)[...] = POISON
        return array

    def allocator(*arguments):
        return deferred(functools.partial, allocate_poisoned, original(*arguments))

    monkeypatch.setattr(library, "allocator", allocator)


class _Rooms(threading.local):
    """Memory between guard pages, which one run after another uses."""

    def __init__(self):
        self._rooms, self._taken, self.end = [], 0, None

    @contextlib.contextmanager
    def filled_from(self, end):
        self._taken, self.end = 0, end
        try:
            yield
        finally:
            self.end = None

    def take(self, size):
        assert size <= _ROOM_BYTES
        if self._taken == len(self._rooms):
            self._rooms.append(new_room())
        room = self._rooms[self._taken]
        self._taken += 1
        return room[:size] if self.end == "low" else room[_ROOM_BYTES - size :]


_rooms = _Rooms()


def is_guarding():
    """Whether this thread is in a run between guard pages."""
    return _rooms.end is not None


def new_room():
    pages = mmap.mmap(-1, _ROOM_BYTES + 2 * _GUARD_BYTES, mmap.MAP_PRIVATE)
    room = np.frombuffer(pages, np.uint8, _ROOM_BYTES, offset=_GUARD_BYTES)
    for guard in (room.ctypes.data - _GUARD_BYTES, room.ctypes.data + _ROOM_BYTES):
        place = ctypes.c_void_p(guard), ctypes.c_size_t(_GUARD_BYTES)
        assert ctypes.CDLL(None).mprotect(*place, _PROT_NONE) == 0
    return room


def _poisoned(new_block):
    def new_poisoned_block(size):
        block = new_block(size)
        block[2 * loaded_plan.PAGE_BYTES :] = POISON  # what the entry reads lies before that
        return block

    return new_poisoned_block


class _PlanWithoutArena(Plan):
    """Its temporaries are passed in slots, from `first_slot` on."""

    def __init__(self, first_slot):
        super().__init__(target.host())
        self.first_slot = first_slot

    def temporary(self, shape, dtype):
        slot = self.first_slot + len(self.temporaries)
        return dataclasses.replace(super().temporary(shape, dtype), slot=slot)

    def arena(self):
        return Arena({}, 0)


def _between_guards(problem, whole_spans):
    """What solves a Problem on copies of its parts of `memory`, and then copies those back."""
    spans = _spans(_views_in(problem))
    plan = _PlanWithoutArena(1 + max(operand.slot for operand in operands_in(problem)))
    _cpu.add_to(plan, problem)
    step = loaded_plan.load(plan, NUMPY)

    def run(slots, memory, end):
        slots, pairs = slots[: plan.first_slot], []
        with _rooms.filled_from(end):
            for slot, span in spans.items():
                part = memory[slot][span.start - whole_spans[slot].start :][: len(span)]
                copy = _rooms.take(len(span))
                copy[:] = part
                slots[slot] = _bytes_at(NUMPY.address(copy) - span.start, 1)
                pairs.append((part, copy))
            for view in plan.temporaries:
                slots.append(_rooms.take(len(view.span)))
                slots[-1][:] = POISON
            step(slots)
        for part, copy in pairs:
            part[:] = copy

    return run


def _prepare_guarded(prepare, problems, temporaries, library, device, **options):
    """The guarded runs are planned on ints, so they also check the script that a class gives."""
    stated = for_each_shape(tuple(problems))
    step = prepare(problems, temporaries, library, device, **options)
    return deferred(_guarded, step, stated, library)


def _guarded(step, problems, library):
    spans = _spans(views := _views_in(problems))
    sizes = [*map(len, spans.values()), *(view.size * view.dtype.itemsize for view in views)]

    def run_in_a_new_arena(slots):
        vars(loaded_plan._memory).clear()
        step(slots)

    if max(sizes, default=0) > _MAX_GUARDED_BYTES:
        return run_in_a_new_arena
    written = {view.slot for problem in problems for view in problem.outputs}
    guarded_steps = [_between_guards(problem, spans) for problem in problems]

    def run_on_copies(slots, originals, end):
        memory = {
            slot: originals[slot].copy()
            if slot in originals
            else np.full(len(span), POISON, np.uint8)
            for slot, span in spans.items()
        }
        for guarded_step in guarded_steps:
            guarded_step(slots, memory, end)
        return memory

    def run(slots):
        given = [slot for slot in spans if slots[slot] is not None]  # so no temporary
        originals = {
            slot: _bytes_at(library.address(slots[slot]) + spans[slot].start, len(spans[slot]))
            for slot in given
        }
        pairs = itertools.product(written.intersection(given), given)
        if any(x != y and np.shares_memory(originals[x], originals[y]) for x, y in pairs):
            step(slots)  # as copies would not overlap
            return
        try:
            runs = [run_on_copies(slots, originals, end) for end in ("low", "high")]
        except ValueError:
            step(slots)  # so that tests see the real call's error, and whatever it writes first
            raise AssertionError("only the run between guard pages raised") from None
        step(slots)
        for memory, slot in itertools.product(runs, given):
            is_same = np.array_equal(memory[slot], originals[slot])
            assert is_same, f"the bits of slot {slot} depend on an address, in {problems}"

    return run


def _views_in(problems):
    return [view for view in operands_in(problems) if isinstance(view, View)]


def _spans(views):
    """For each slot, the bytes that its Views reach, counted from its array's first element."""
    spans = {}
    for view in views:
        start, stop = view.offset_bytes + view.span.start, view.offset_bytes + view.span.stop
        known = spans.get(view.slot, range(start, stop))
        spans[view.slot] = range(min(start, known.start), max(stop, known.stop))
    return spans


def _bytes_at(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)
