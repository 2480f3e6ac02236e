"""JAX's custom calls: threads, errors, and how long XLA keeps the kernels."""

import contextlib
import gc
import operator
import subprocess
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import serialize_executable
from support.numerics import assert_equal

import steelkit as sk
from steelkit._frameworks import runner
from steelkit._frameworks.jax import ffi
from steelkit._frameworks.jax.custom_calls import CustomCall
from steelkit._runtime import program
from steelkit._runtime.cache import Cache


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def run_script(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, check=True, timeout=100, stdout=subprocess.PIPE).stdout.decode()


def test_queued_calls_need_no_gil_and_survive_the_exit():
    run_script("""if True:
        import jax, steelkit as sk
        x = jax.numpy.ones((512, 512))
        step = jax.jit(lambda x: sk.softmax(x @ x, 0))  # costly enough to be queued
        step(step(x)).unsafe_buffer_pointer()  # which waits, and keeps the GIL
        for _ in range(30):
            x = step(x)
    """)


def test_threads_share_executables_while_the_pool_changes():
    @jax.jit
    def totals(x):  # XLA may run the two at once, and each has temporaries
        return sk.sum(x), sk.cumsum(x.ravel())[-1], (x @ x.T)[0, 0]

    def work(value):
        x = jax.device_put(np.full((256, 512), value, np.float32), jax.devices("cpu")[value % 2])
        return {tuple(map(float, each)) for each in [totals(x) for _ in range(20)]}

    before = sk.get_num_threads()
    try:
        with ThreadPoolExecutor(4) as threads:
            results = [threads.submit(work, value) for value in range(8)]
            while wait(results, timeout=0.005).not_done:
                sk.set_num_threads(1 + sk.get_num_threads() % 3)
    finally:
        sk.set_num_threads(before)
    assert [x.result() for x in results] == [{(v << 17, v << 17, 512 * v * v)} for v in range(8)]


def experts(indices):
    return sk.gather_mm(jnp.ones((2, 1, 3)), jnp.ones((4, 3, 5)), rhs_indices=indices)


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (experts, np.array([1, -7], np.int32)),
        (experts, np.array([2**64 - 1, 0], np.uint64)),
        (lambda targets: sk.cross_entropy(jnp.ones((2, 3)), targets), np.array([0, 3], np.int32)),
    ],
    ids=["negative", "unsigned", "target"],
)
def test_a_bad_index_raises_and_spoils_no_later_call(function, bad):
    with jax.enable_x64(True):
        with pytest.raises(ValueError, match=f"has {max(bad.tolist(), key=abs)} at") as eager:
            function(jnp.asarray(bad))
        assert str(eager.value).startswith(("gather_mm: ", "cross_entropy: "))
        jitted = jax.jit(function)
        for _ in range(2):  # JAX dispatches the first call in Python
            with pytest.raises((ValueError, jax.errors.JaxRuntimeError)) as caught:
                jitted(bad).block_until_ready()
            assert str(eager.value) in str(caught.value)
            assert jnp.isfinite(jitted(bad * 0)).all()


@pytest.fixture
def forget_calls(monkeypatch):
    def forget():
        program._programs = Cache()
        runner._once.cache_clear()
        jax.clear_caches()
        gc.collect()
        ffi.drop_released()

    monkeypatch.setattr(program, "_programs", Cache())
    yield forget
    runner._once.cache_clear()


def test_kernels_live_just_as_long_as_jax_needs_them(monkeypatch, forget_calls):
    loaded, load = [], ffi.load

    def spy(*arguments):
        loaded.append(weakref.ref(target := load(*arguments)))
        return target

    monkeypatch.setattr(ffi, "load", spy)
    x = jnp.arange(77.0)
    lowered = jax.jit(lambda x: sk.cummax(-x)).lower(x)
    forget_calls()
    executable = lowered.compile().runtime_executable()  # XLA's own, which holds nothing of JAX's
    del lowered
    forget_calls()
    [[result]] = executable.execute_sharded([x]).disassemble_into_single_device_arrays()
    assert result.tolist() == [0] * 77
    del executable, result
    forget_calls()
    assert [target() is None for target in loaded] == [True]


def test_a_serialized_executable_finds_its_kernels_or_says_so(forget_calls):
    def compiled(function):
        return jax.jit(function).lower(x).compile()

    def loaded():
        return serialize_executable.deserialize_and_load(*stored, execution_devices=[x.device])

    x = jnp.arange(79.0)
    stored = serialize_executable.serialize(compiled(sk.cumsum))
    forget_calls()
    kept = [compiled(sk.cummax)]
    with pytest.raises(jax.errors.JaxRuntimeError, match="this process has not loaded"):
        loaded()
    kept.append(compiled(sk.cumsum))
    assert_equal(np.asarray(loaded()(x)), np.cumsum(x), np.float32)


def test_the_compilation_cache_serves_another_process(tmp_path):
    script = """if True:
        import sys, jax, steelkit as sk
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_compilation_cache_dir", sys.argv[1])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        x, events = jax.numpy.array([1.0, 3.0, 2.0]), []
        jax.monitoring.register_event_listener(events.append)
        for name in sys.argv[2:]:
            events.clear()
            result = jax.jit(lambda x: getattr(sk, name)(x))(x)
            print(result.tolist(), any("cache_hits" in event for event in events))
    """
    assert run_script(script, tmp_path, "cumsum") == "[1.0, 4.0, 6.0] False\n"
    later = run_script(script, tmp_path, "cummax", "cumsum")
    assert later == "[1.0, 3.0, 3.0] False\n[1.0, 4.0, 6.0] True\n"


def test_a_call_runs_with_jit_disabled():
    with jax.disable_jit():
        assert sk.map(operator.mul, jnp.arange(3.0), 2.0).tolist() == [0, 2, 4]


def test_a_gpu_gets_a_callback_that_launches_on_xlas_stream(monkeypatch, forget_calls):
    """The callback is then run on the CPU's buffers, with a stand-in for the stream."""

    def scaled(x):
        return sk.map(operator.mul, x, 2.5)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    forget_calls()
    x, streams, launch = jnp.arange(3.0), [], CustomCall._launch
    text = jax.jit(scaled).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert "xla_buffer_python_gpu_callback" in text

    def on_stream_7(call, numbers, _, *buffers):
        launch(call, numbers, types.SimpleNamespace(stream=7), *buffers)

    monkeypatch.setattr(CustomCall, "lower_for_cpu", CustomCall.lower_for_gpu)
    monkeypatch.setattr(CustomCall, "_launch", on_stream_7)
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda stream, _: streams.append(stream))
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    assert jax.jit(scaled)(x).tolist() == [0, 2.5, 5]
    assert streams == [7]
