"""Allocations that fail. Each is a MemoryError, and the next call works."""

import pickle
import sys

import numpy as np
import pytest
import torch
from support.processes import SUM, THREADED_CALLS

import steelkit as sk
from steelkit._frameworks.pytorch.arrays import TorchLibrary
from steelkit._runtime import program
from steelkit._runtime.cache import Cache

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="limits Linux's address space")

LIMIT = """
    import resource
    def allow_more(size):
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + size, resource.RLIM_INFINITY))

    def fails(call):
        try:
            call()
        except MemoryError:
            return True
"""


@pytest.mark.usefixtures("with_views")
def test_a_result_too_large_for_the_device(backend):
    """A GPU's is 1 TiB. A CPU's is past its address space, whatever the system overcommits."""
    rows, row = 1 << (24 if backend.name == "cuda" else 44), np.ones(1 << 14, np.float32)
    with pytest.raises(MemoryError) as raised:
        sk.cumsum(backend.array(np.broadcast_to(row, (rows, len(row)))), 1)
    if backend.name == "cuda":
        assert isinstance(raised.value, torch.OutOfMemoryError)
        assert "CUDA out of memory" in str(raised.value)
    assert backend.run(sk.sum, row) == len(row)


@pytest.mark.parametrize(
    ("error", "is_out_of_memory"),
    [(torch.OutOfMemoryError("CUDA out of memory."), True), (RuntimeError("another fault"), False)],
)
def test_pytorchs_error_keeps_its_type_and_message(monkeypatch, error, is_out_of_memory):
    def fail():
        raise error

    monkeypatch.setattr(TorchLibrary, "allocator", lambda *_: fail)
    monkeypatch.setattr(program, "_programs", Cache())
    with pytest.raises(type(error)) as raised:
        sk.sum(torch.ones(3))
    passed_on = pickle.loads(pickle.dumps(raised.value))  # as from a worker process
    assert isinstance(passed_on, MemoryError) == is_out_of_memory
    assert passed_on.args == error.args


@on_linux
def test_no_room_for_scratch_a_copy_or_threads(warm_python):
    """Threads that cannot start only cost time."""
    program = """
        import threading
        x, swapped = np.ones((1500, 500), np.float32), np.zeros(1 << 26, ">f4")
        check()
        sk.set_num_threads(1024)
        threading.stack_size(64 << 20)
        allow_more(200 << 20)
        assert sk.sum(x) == 750000
        assert fails(lambda: sk.matmul(x.T, x))
        assert fails(lambda: sk.sum(swapped))
        sk.set_num_threads(1)
        allow_more(200 << 20)
        check()
    """
    _, errors = warm_python.run(THREADED_CALLS, LIMIT, program, STEELKIT_NUM_THREADS="1")
    assert errors.count("of its 1024 threads") == 1


@on_linux
@pytest.mark.sweep
def test_no_room_for_a_small_tensor(warm_python):
    """Large ones come from NumPy."""
    program = """
        import torch, weakref
        x = torch.ones(1 << 19)
        results = [sk.cumsum(x)]
        allow_more(50 << 20)
        assert fails(lambda: results.extend(sk.cumsum(x) for _ in range(1000)))
        last = weakref.ref(results.pop())
        assert last() is None
        allow_more(50 << 20)  # malloc may not reuse an aligned block for another of its size
        assert sk.cumsum(x)[-1] == 1 << 19
    """
    warm_python.run(LIMIT, program, STEELKIT_NUM_THREADS="1", OMP_NUM_THREADS="1")


@pytest.mark.skipif(sys.platform != "linux", reason="Linux fills the highest gap first")
def test_a_kernel_loads_when_free_pages_are_gigabytes_apart(warm_python):
    program = """
        import ctypes, mmap
        libc, page = ctypes.CDLL(None), mmap.PAGESIZE
        libc.mmap.restype = ctypes.c_void_p

        def reserve(size):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANON
            return libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_long(0))

        start = reserve(64 << 30)
        while reserve(page) > start:
            pass
        for offset in range(4 << 30, 64 << 30, 4 << 30):
            libc.munmap(ctypes.c_void_p(start + offset), ctypes.c_size_t(page))
        assert np.isclose(sk.logsumexp(np.zeros(3, np.float32)), np.log(3))
    """
    warm_python.run(SUM, program)
