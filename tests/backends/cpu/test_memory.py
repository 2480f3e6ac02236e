"""Beyond its results, a call needs a few MB for each thread, whatever the input."""

import dataclasses
import threading
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from support.cpu_plans import plans_of, trained

import steelkit as sk
from steelkit._backends import cpu as cpu_backend
from steelkit._backends.simd import target
from steelkit._runtime import program
from steelkit._runtime.cache import Cache

MB = 1 << 20


def untouched(*shape):
    """A row-major array far larger than the memory behind it, for calls that are only planned."""
    strides = [4 * int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    return np.lib.stride_tricks.as_strided(np.empty(1, np.float32), shape, strides)


SQUARE, LONG, NARROW = untouched(40960, 40960), untouched(1 << 33), untouched(1 << 31, 3)
HEADS, CACHE = untouched(1, 8, 1 << 20, 576), untouched(4096, 8, 4096, 128)
CALLS = {
    "gemm": lambda: sk.matmul(SQUARE.T, SQUARE),
    "masked gemm": lambda: sk.block_masked_mm(SQUARE, SQUARE, 128, mask_lhs=np.ones((320, 1))),
    "deep gemm": lambda: sk.matmul(untouched(250, 1 << 24), untouched(1 << 24, 250)),
    "gemv_dot": lambda: sk.matmul(SQUARE[:8], SQUARE.T),
    "gemv_axpy": lambda: sk.matmul(SQUARE[:8], SQUARE),
    "attention": lambda: sk.scaled_dot_product_attention(HEADS, HEADS, HEADS),
    "decoding of a batch": lambda: sk.scaled_dot_product_attention(CACHE[:, :, :4], CACHE, CACHE),
    "decoding of one": lambda: sk.scaled_dot_product_attention(HEADS[:, :, :4], HEADS, HEADS),
    "sum": lambda: sk.sum(LONG),
    "sum of columns": lambda: sk.sum(SQUARE, 0),
    "softmax of short rows": lambda: sk.softmax(NARROW, 1),
    "softmax of columns": lambda: sk.softmax(SQUARE, 0),
    "cumsum": lambda: sk.cumsum(LONG),
    "cumsum of few columns": lambda: sk.cumsum(untouched(1 << 24, 1000), 0),
}


@pytest.mark.parametrize("name", CALLS)
def test_huge_inputs_need_little_memory(name):
    cpu = dataclasses.replace(target.host(), cores=64)
    [plan] = plans_of(CALLS[name], cpu)
    assert plan.arena().size <= 4 * MB
    assert max(launch.emit(cpu).scratch_bytes for launch in plan.launches) <= 5 * MB


@pytest.mark.parametrize("in_order", [True, False])
def test_unused_experts_take_no_memory(monkeypatch, in_order):
    def arena_bytes(experts):
        """Of both passes."""
        a, b, indices = trained(2, 4, 4), trained(experts, 4, 4), torch.tensor([3, experts - 1])
        sizes = []
        monkeypatch.setattr(program, "_programs", Cache())

        def load(plan, *_):
            sizes.append(int(plan.arena().size))
            return lambda slots: None

        with mock.patch.object(cpu_backend, "load", load):
            out = sk.gather_mm(a, b, None, indices, sorted_indices=in_order)
            torch.autograd.grad(out, (a, b), out.detach())
        return sizes

    forward, backward = arena_bytes(103)
    assert arena_bytes(100_003) == [forward, backward]


def test_scratch_memory_goes_with_its_thread():
    x, held = np.ones((300, 300), np.float32), []

    def multiply():
        sk.matmul(x, x)
        held.append(tracemalloc.get_traced_memory()[0])

    sk.matmul(x, x)
    tracemalloc.start()
    try:
        thread = threading.Thread(target=multiply)
        thread.start()
        thread.join()
        assert tracemalloc.get_traced_memory()[0] < MB / 8 < MB < held[0]
    finally:
        tracemalloc.stop()
