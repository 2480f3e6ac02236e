"""Poisoned results, and guard pages around all that a CPU kernel is given.

Before the CPU solves a Problem, it solves it twice on copies of its arrays. Each copy spans just
the bytes that the Problem's Views do, and begins right after a guard page in the first run, and
ends right before one in the second. So do the plan's own intermediates. A stray access kills the
process. All three runs must leave the same bits.
"""

import contextlib
import ctypes
import functools
import mmap
import threading

import numpy as np
import torch

from steelkit._backends import cpu as _cpu
from steelkit._frameworks.numpy import NUMPY, NumPyLibrary
from steelkit._frameworks.pytorch.arrays import TorchLibrary
from steelkit._ir.problems import operands_in
from steelkit._ir.view import View
from steelkit._runtime import program

POISON = 0xFF  # as every byte of an element: NaN in each float type, and no valid bool

_MAX_GUARDED_BYTES = 16 << 20  # a Problem with a larger array runs only once, to save time
_ROOM_BYTES = 128 << 20  # of addresses: only the pages at the two ends are ever touched
_GUARD_BYTES = 16 << 20  # wide enough to catch a row too many, not only an element
_PROT_NONE = 0

_watched_programs = {}


def watch_memory(monkeypatch):
    """Poison and guard the calls that are made from now on."""
    monkeypatch.setattr(NumPyLibrary, "allocator", _guarding(NumPyLibrary.allocator))
    poison_allocations(monkeypatch, NumPyLibrary, lambda array: array.reshape(-1))
    poison_allocations(monkeypatch, TorchLibrary, lambda array: array.reshape(-1), torch.uint8)
    monkeypatch.setattr(
        _cpu, "prepare_problem", functools.partial(_prepare_guarded, _cpu.prepare_problem)
    )
    monkeypatch.setattr(program, "_programs", _watched_programs)


def poison_allocations(monkeypatch, library, flat_view, byte=np.uint8):
    """Fill new results with POISON, lest recycled memory hide an element that is never written."""
    original = library.allocator

    def allocator(*arguments):
        allocate = original(*arguments)

        def allocate_poisoned():
            array = allocate()
            if 0 not in array.shape:
                flat_view(array).view(byte)[...] = POISON
            return array

        return allocate_poisoned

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


def _guarding(original):
    """A plan allocates its intermediates as it runs, and always from NumPy."""

    def allocator(library, shape, dtype, device):
        allocate = original(library, shape, dtype, device)
        size = len(View.contiguous(0, dtype, shape).span)

        def allocate_guarded():
            if not is_guarding():
                return allocate()
            return _rooms.take(size).view(dtype.numpy).reshape(shape)

        return allocate_guarded

    return allocator


def _prepare_guarded(prepare, problem, library):
    step = prepare(problem, library)
    views = [view for view in operands_in(problem) if isinstance(view, View)]
    spans = _spans(views)
    sizes = [*map(len, spans.values()), *(view.size * view.dtype.itemsize for view in views)]
    if max(sizes) > _MAX_GUARDED_BYTES:
        return step
    step_on_copies = step if library is NUMPY else prepare(problem, NUMPY)

    def run_on_copies(slots, originals, end):
        slots, copies = list(slots), {}
        with _rooms.filled_from(end):
            for slot, span in spans.items():
                copies[slot] = _rooms.take(len(span))
                copies[slot][:] = originals[slot]
                slots[slot] = _bytes_at(NUMPY.address(copies[slot]) - span.start, 1)
            step_on_copies(slots)
        return copies

    def run(slots):
        originals = {
            slot: _bytes_at(library.address(slots[slot]) + span.start, len(span))
            for slot, span in spans.items()
        }
        runs = [run_on_copies(slots, originals, end) for end in ("low", "high")]
        step(slots)
        for copies in runs:
            for slot, copy in copies.items():
                is_same = np.array_equal(copy, originals[slot])
                assert is_same, f"the bits of slot {slot} depend on an address, in {problem}"

    return run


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
