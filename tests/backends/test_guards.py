"""The guard pages of the `backend` fixture do fire, and stand around every kernel."""

import dataclasses
import faulthandler
import multiprocessing
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from support import guards
from support.calls import CALLS, WITH_OUT
from support.layouts import after_guard_page, before_guard_page
from support.numerics import sample
from support.stated_products import Weights, in_segments, stated_product

import steelkit as sk
from steelkit._backends import cpu as _cpu
from steelkit._backends.cpu.plan import Plan
from steelkit._backends.cpu.runtime.loaded_plan import LoadedPlan
from steelkit._runtime import program
from steelkit._runtime.cache import Cache

X = np.arange(37 * 24, dtype=np.float32).reshape(37, 24)


@pytest.fixture
def cpu(backend, monkeypatch):
    """With no plans yet."""
    if backend.uses_triton:
        pytest.skip("for the CPU's kernels")
    monkeypatch.setattr(program, "_programs", Cache())
    return backend


def assert_crashes(call):
    def quietly():
        faulthandler.disable()
        call()

    child = multiprocessing.get_context("fork").Process(target=quietly)
    child.start()
    child.join()
    assert -child.exitcode in (signal.SIGSEGV, signal.SIGBUS)


def displace(monkeypatch, field, elements):
    """Make kernels that find the Views in a field of their Problem some elements off."""
    add_to = _cpu.add_to

    def add_faulty(plan, problem):
        views = tuple(dataclasses.replace(x, offset=elements) for x in getattr(problem, field))
        add_to(plan, dataclasses.replace(problem, **{field: views}))

    monkeypatch.setattr(_cpu, "add_to", add_faulty)


forks = pytest.mark.filterwarnings("ignore:.*fork")


@forks
@pytest.mark.parametrize("elements", [-1, 1])
@pytest.mark.parametrize("field", ["inputs", "outputs"])
def test_one_element_beyond_an_argument_or_a_result_is_fatal(cpu, monkeypatch, field, elements):
    cpu.run(sk.sum, X[:5], 1)
    displace(monkeypatch, field, elements)
    assert_crashes(lambda: cpu.run(sk.sum, X[1:-1], 1))  # whose neighbours are in its buffer


@forks
@pytest.mark.parametrize("elements", [-1, 1])
def test_one_element_beyond_a_temporary_is_fatal(cpu, monkeypatch, elements):
    long, temporary = np.ones(1 << 20, np.float32), Plan.temporary
    cpu.run(sk.sum, long[1:])
    monkeypatch.setattr(
        Plan, "temporary", lambda *given: dataclasses.replace(temporary(*given), offset=elements)
    )
    assert_crashes(lambda: cpu.run(sk.sum, long))


def test_a_result_that_is_never_written_is_poison(cpu, monkeypatch):
    monkeypatch.setattr(_cpu, "add_to", lambda plan, problem: None)
    assert (cpu.run(sk.sum, X, 1).view(np.uint8) == guards.POISON).all()


def test_bits_that_depend_on_an_address_fail(cpu, monkeypatch):
    def run(loaded, script, spare_items, arena_bytes, slots):
        slots[-1].fill(slots[0].ctypes.data % 4096 == 0)

    monkeypatch.setattr(LoadedPlan, "run", run)
    with pytest.raises(AssertionError, match="depend on an address"):
        sk.sum(X, 1)


@pytest.mark.gradients
def test_every_kernel_runs_between_guard_pages(cpu, monkeypatch, rng):
    guarded, run = set(), LoadedPlan.run

    def record_and_run(loaded, *arguments):
        if guards.is_guarding():
            guarded.update(launch.body.__name__ for launch in loaded.launches)
        run(loaded, *arguments)

    monkeypatch.setattr(LoadedPlan, "run", record_and_run)
    for call in CALLS.values():
        cpu.run(call, X)
    for name in ("vector-matrix", "decode"):  # which are split
        cpu.run(CALLS[name], sample(rng, (20000, 24)))
    cpu.run(sk.cumsum, X.reshape(-1, 3), 1)
    cpu.run(sk.sum, X[:, :0], 1)
    cpu.run(sk.gather_mm, X[:3, None], np.stack([X.T, X.T]), None, [1, 0, 1])
    inside_a_group = in_segments("k"), np.array([[3, 9]])
    weights = Weights.sample(rng, ("k", 4, 32), 1, 32, 9)
    stated_product(cpu, sample(rng, (1, 1, 32)), weights, (1, 1, 9), 1, *inside_a_group)
    heads, gates = sample(rng, (1, 3, 1, 4)), sample(rng, (1, 3, 1))
    cpu.run(sk.gated_delta_update, *[heads] * 3, gates, gates, cu_seqlens=np.array([0, 1, 3]))
    with sk.batch_invariant():
        cpu.run(sk.matmul, X[:1], X.T)
        cpu.run(CALLS["decode"], sample(rng, (700, 24)))
    cpu.gradients(CALLS["prefill"], [X], X[None, None])

    sources = "".join(path.read_text() for path in Path(_cpu.__file__).parent.rglob("*.py"))
    assert guarded == set(re.findall(r"^@kernel\ndef (\w+)", sources, re.MULTILINE))


@pytest.mark.sweep
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_gpus_kernels_keep_within_their_arrays(backend, rng, name, dtype):
    """Interpreting is too slow to run each test thrice."""
    if backend.name != "interpreter":
        pytest.skip("for Triton's interpreter")
    x = sample(rng, (37, 83), dtype)
    want = backend.run(CALLS[name], x)
    for guarded in (after_guard_page, before_guard_page):
        out = {"out": guarded(np.zeros_like(want))} if name in WITH_OUT else {}
        got = backend.run(CALLS[name], guarded(x), **out)
        np.testing.assert_allclose(got, want, rtol=2**-9, atol=2**-9)  # in another order, perhaps
