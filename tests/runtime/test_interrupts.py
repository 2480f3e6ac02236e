"""Signals that arrive during a call on the CPU, or during its compile."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import steelkit as sk
from steelkit import _cache, _threads
from steelkit._backends.cpu.runtime import pool
from steelkit._backends.simd import compiler


class Interrupted(BaseException):
    """As KeyboardInterrupt, which would end the whole session if it came late."""


def interrupt(*_, **__):
    raise Interrupted


@contextlib.contextmanager
def signalled(handler, delay):
    before = signal.signal(signal.SIGUSR1, handler)
    timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGUSR1))
    try:
        timer.start()
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)


def repeated(array, *shape):
    return array.expand(shape) if torch.is_tensor(array) else np.broadcast_to(array, shape)


@pytest.fixture(params=["one thread", "our pool", "PyTorch's team"])
def convert(request, monkeypatch):
    """From NumPy's arrays, to those that these threads work on."""
    monkeypatch.setattr(_threads, "_count", 1 if request.param == "one thread" else 2)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield torch.from_numpy if request.param == "PyTorch's team" else np.asarray
    torch.set_num_threads(before)


def test_a_long_call_stops_and_nothing_writes_afterwards(convert):
    row, out = convert(np.zeros(1 << 14, np.float32)), np.full(1 << 22, np.nan, np.float32)

    def check_a_short_call():
        result = np.asarray(sk.logsumexp(repeated(row, 4096, len(row)), 1))
        assert np.allclose(result, np.log(len(row)))

    check_a_short_call()
    started = time.monotonic()
    with pytest.raises(Interrupted), signalled(interrupt, delay=0.1):
        sk.logsumexp(repeated(row, len(out), len(row)), 1, out=convert(out))
    assert time.monotonic() - started < 5  # of about a minute
    assert np.isnan(out).any()
    out[:] = 0
    check_a_short_call()
    assert not out.any()


def product_with_depth(length):
    a = repeated(torch.ones(1), 256, 16 * length)
    return lambda: sk.matmul(a, a.T)


def attention_to_keys(length):
    q, k = (repeated(torch.ones(64), 1, 1, rows, 64) for rows in (256, length))
    return lambda: sk.scaled_dot_product_attention(q, k, k)


@pytest.mark.parametrize("make_call", [product_with_depth, attention_to_keys])
def test_tasks_that_would_take_minutes_stop_halfway(monkeypatch, make_call):
    monkeypatch.setattr(_threads, "_count", 2)
    make_call(1 << 12)()
    started = time.monotonic()
    with pytest.raises(Interrupted), signalled(interrupt, delay=0.1):
        make_call(1 << 29)()
    assert time.monotonic() - started < 5


def test_a_handler_may_use_steelkit_and_the_call_goes_on(convert, rng):
    """Small integers, whose product is exact."""
    a, b = (rng.integers(-9, 9, x).astype(np.float32) for x in [(192, 4096), (4096, 192)])
    out, seen = np.full((160, 192, 192), np.nan, np.float32), []

    def multiply(*operands, **options):
        return np.asarray(sk.matmul(*operands, **options))

    def handle(*_):
        seen.append((np.isnan(out).any(), multiply(convert(-a), convert(b))))

    whole = repeated(convert(a), len(out), *a.shape), convert(b)
    multiply(whole[0][:16], whole[1], out=convert(out[:16].copy()))  # compiles
    with signalled(handle, delay=0.05):
        multiply(*whole, out=convert(out))
    [(was_under_way, inner)] = seen
    assert was_under_way
    assert (inner == -(a @ b)).all()
    assert (out == a @ b).all()


def test_ctrl_c_ends_a_program_whose_other_thread_has_the_pool(warm_python):
    program = """
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)  # which a shell may have taken
        endless = np.broadcast_to(np.float32(1), (1 << 26, 1 << 14))
        sk.logsumexp(endless[:4096], 1)
        threading.Thread(target=sk.logsumexp, args=(endless, 1), daemon=True).start()
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        threading.Event().wait(0.1)
        sk.logsumexp(endless, 1)
    """
    _, errors = warm_python.run(program, status=-signal.SIGINT, STEELKIT_NUM_THREADS="2")
    assert errors.splitlines()[-1] == "KeyboardInterrupt"


@pytest.mark.parametrize(
    ("module", "step"), [(compiler, "optimise"), (os, "replace"), (compiler, "_linker")]
)
def test_an_interrupted_compile_is_done_again_by_any_thread(cache, monkeypatch, rng, module, step):
    factor = int(rng.integers(1 << 40))

    def call():
        return sk.reduce(np.add, np.arange(5), 0, prologue=lambda x: x * factor)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(module, step, interrupt)
        call()
    assert not any("-" in path.name for path in _cache.files())
    with ThreadPoolExecutor(1) as other:
        assert other.submit(call).result() == 10 * factor


def test_a_pool_that_is_interrupted_as_it_starts_leaves_no_thread(monkeypatch):
    started, start = [], threading.Thread.start

    def start_one(thread):
        start(thread)
        started.append(thread)
        interrupt()

    monkeypatch.setattr(threading.Thread, "start", start_one)
    with pytest.raises(Interrupted):
        pool.Pool(4, None)
    [thread] = started
    thread.join(60)
    assert not thread.is_alive()


def test_a_compiled_program_stops_between_its_kernels_and_runs_again(convert):
    @sk.compile
    def function(x, steps):
        for _ in range(len(steps)):
            steps += sk.logsumexp(x + steps[0] * 0)

    row = convert(np.zeros(1 << 14, np.float32))
    x, steps = repeated(row, 1 << 11, len(row)), convert(np.zeros(40, np.float32))
    function(x, steps)
    whole, steps[:] = float(steps[0]), 0
    with pytest.raises(Interrupted), signalled(interrupt, delay=0.05):
        function(x, steps)
    assert steps[0] < whole
    steps[:] = 0
    function(x, steps)
    assert steps[0] == whole
