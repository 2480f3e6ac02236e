"""Copies of an array in other layouts. Gaps are poisoned, so a stray read shows as NaN."""

import ctypes
import mmap

import numpy as np

from support.guards import POISON


def poisoned(shape, dtype):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(POISON)
    return array


def _filled(target, values):
    target[...] = values
    return target


def contiguous(x):
    return np.array(x, order="C")


def transposed(x):
    """The last two axes are swapped in memory."""
    return contiguous(x.swapaxes(-1, -2)).swapaxes(-1, -2) if x.ndim > 1 else contiguous(x)


def column_major(x):
    return np.array(x, order="F")


def shifted(x, items=1):
    """Contiguous, but starting some items into its buffer."""
    return _filled(poisoned(x.size + 2 * items, x.dtype)[items:-items].reshape(x.shape), x)


def padded(x):
    """A window of a larger array, with a margin on every side."""
    buffer = poisoned([size + 3 for size in x.shape], x.dtype)
    return _filled(buffer[(*(slice(1, 1 + size) for size in x.shape), ...)], x)


def stepped(x):
    """No axis has a stride of 1."""
    return _filled(poisoned((*x.shape, 2), x.dtype)[..., 1], x)


def flipped(x):
    """Every stride is negative."""
    backwards = (*[slice(None, None, -1)] * x.ndim, ...)
    return padded(x[backwards])[backwards]


def byte_swapped(x):
    return x.astype(x.dtype.newbyteorder())


def odd_address(x):
    buffer = poisoned(x.nbytes + 1, np.uint8)
    return _filled(np.ndarray(x.shape, x.dtype, buffer, offset=1), x)


def odd_strides(x):
    """A field of packed records, so that strides are no multiple of the item size."""
    strides = np.empty(x.shape, f"V{x.itemsize + 1}").strides
    buffer = poisoned(x.nbytes + x.size, np.uint8)
    return _filled(np.ndarray(x.shape, x.dtype, buffer, strides=strides), x)


def read_only(x):
    view = contiguous(x).view()
    view.flags.writeable = False
    return view


def before_guard_page(x):
    """Contiguous, and the process dies if it touches the byte after the last element."""
    return _guarded(x, lambda room: room - x.nbytes)


def after_guard_page(x):
    """Contiguous, and the process dies if it touches the byte before the first element."""
    return _guarded(x, lambda room: 0)


def _guarded(x, start_within):
    page = mmap.PAGESIZE
    room = -(-x.nbytes // page) * page
    pages = mmap.mmap(-1, room + 2 * page)
    buffer = np.frombuffer(pages, np.uint8, room, offset=page)
    buffer.fill(POISON)
    for guard in (buffer.ctypes.data - page, buffer.ctypes.data + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    return _filled(np.ndarray(x.shape, x.dtype, buffer, start_within(room)), x)


PORTABLE = [contiguous, transposed, padded, stepped]
NUMPY_ONLY = [flipped, byte_swapped, odd_address, odd_strides]
