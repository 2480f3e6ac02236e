"""Memory does not grow with the number of calls, of shapes, or of kernels."""

import gc
import itertools
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import steelkit as sk
from steelkit._backends.cpu.runtime import launch
from steelkit._runtime import cache, program
from steelkit._runtime.cache import Cache

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's accounts of memory")


def usage():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array(
        [sys.getallocatedblocks(), pages * os.sysconf("SC_PAGESIZE"), torch.cuda.memory_allocated()]
    )


def assert_flat(warm_up, work):
    """The allowances are the same for any number of calls, and less than an object for each."""
    warm_up()
    usage()
    before = usage()
    work()
    objects, resident_bytes, gpu_bytes = usage() - before
    assert objects < 200
    assert resident_bytes < 16 << 20
    assert gpu_bytes <= 0


@pytest.mark.usefixtures("with_views")
def test_over_many_calls(backend, pytestconfig):
    x = backend.array(np.ones((16, 16), np.float32))
    add_shift = sk.op(lambda acc, shift: acc + shift)

    def call(times):
        for number in range(times // 4):
            sk.sum(x, 1)
            sk.cumsum(x, 1)
            sk.matmul(x, x, epilogue=add_shift, operands=(number + 0.5,))
            sk.softmax(x, 1)

    calls = 1_000_000 if pytestconfig.getoption("sweep") else 8000
    assert_flat(lambda: call(2000), lambda: call(calls))


@pytest.mark.usefixtures("with_views")
def test_over_many_shapes(backend, pytestconfig, monkeypatch):
    """The warm-up has other sizes from the same range, and so meets the same kernels."""
    monkeypatch.setattr(program, "_programs", Cache())
    shapes = 10_000 if pytestconfig.getoption("sweep") else 400
    x = backend.array(np.ones((2048 + 4 * shapes, 32), np.float32))

    def call(first):
        for rows in range(first, len(x), 4):
            sk.sum(x[:rows], 1)

    assert_flat(lambda: call(2049), lambda: call(2051))


def test_kernels_that_no_program_holds_are_unloaded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CLASSES", 2)
    monkeypatch.setattr(program, "_programs", Cache())
    monkeypatch.setattr(launch, "MAX_KERNELS", 1)
    monkeypatch.setattr(launch, "_compiled", {})

    def mappings_after(factors):
        for factor in factors:
            prologue = sk.op(lambda x, factor=factor: x * factor)
            assert sk.reduce(np.add, np.arange(5), 0, prologue=prologue) == 10 * factor
        return Path("/proc/self/maps").read_text().count(" r-xp 00000000 00:00 0")

    before = mappings_after(range(100, 104))
    gc.disable()  # a large process may not collect for a long time
    try:
        assert mappings_after(range(104, 124)) - before < 5
    finally:
        gc.enable()
    mappings_after([123, 122, 100])  # in use, held by a Program alone, and loaded again


@pytest.mark.sweep
def test_over_a_million_shapes(monkeypatch):
    monkeypatch.setattr(program, "_programs", Cache())
    x = np.ones((1100, 1100), np.uint8)

    def call(step):
        for rows, columns in itertools.product(range(100, 1100, step), repeat=2):
            sk.any(x[:rows, :columns], 1)

    assert_flat(lambda: call(9), lambda: call(1))
