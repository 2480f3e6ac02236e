"""On a GPU, our work must follow that of an array's producer, and precede that of its consumer.

Each producer is slow to write, so a kernel on the wrong stream would find stale values.
"""

import operator

import numpy as np
import pytest
import torch
from support.calls import CALLS
from support.other_backends import Producer

import steelkit as sk

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

NAMES = ("softmax", "sum", "cumsum", "matmul", "prefill")
each_call = pytest.mark.parametrize("call", [CALLS[name] for name in NAMES], ids=NAMES)
ROUNDS = 12
DELAY_CYCLES = 20_000_000


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")
    return jax


@pytest.fixture
def inputs(rng):
    return rng.standard_normal((ROUNDS, 20000, 32), np.float32)


def on_tensors(call, inputs):
    return [call(torch.from_numpy(x).cuda()).cpu().numpy() for x in inputs]


def assert_all_near(got, want):
    """Another layout sums in another order. A stale input would be wrong in the first digit."""
    for one, other in zip(got, want, strict=True):
        assert abs(one - other).max() <= 1e-4 * abs(other).max()


def delay(stream):
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(DELAY_CYCLES)


@each_call
def test_cupy_on_several_busy_streams(cupy, inputs, call):
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    sources, results = cupy.asarray(inputs), []
    call(sources[0])
    cupy.cuda.Device().synchronize()
    for number, source in enumerate(sources):
        with streams[number % len(streams)] as stream:
            x = cupy.zeros_like(source)
            delay(stream)
            x[...] = source
            results.append(call(x).copy())
            x[...] = 0
    cupy.cuda.Device().synchronize()
    assert_all_near([result.get() for result in results], on_tensors(call, inputs))


def test_a_call_on_cupy_arrays_can_be_captured(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, out = cupy.ones((64, 32), np.float32), cupy.empty(64, np.float32)
        sk.sum(x, 1, out=out)
        stream.begin_capture()
        sk.sum(x, 1, out=out)
        graph = stream.end_capture()
        x *= 2
        graph.launch(stream)
        assert (out.get() == 64).all()


@each_call
@pytest.mark.parametrize("is_jitted", [False, True])
def test_jax_between_slow_operations_of_its_own(jax, inputs, call, is_jitted):
    ones = jax.numpy.ones((4096, 4096))

    def step(x, ones):
        one = (ones @ ones @ ones).max() / 4096**2
        return call(x * one) * one

    step = jax.jit(step) if is_jitted else step
    results = [step(jax.numpy.asarray(x), ones) for x in inputs]
    assert_all_near([*map(np.asarray, results)], on_tensors(call, inputs))


def test_jax_takes_python_numbers_and_gives_gradients(jax):
    def total(x, gain):
        return sk.sum(sk.matmul(x, x, epilogue=operator.mul, operands=(gain,)))

    x = jax.numpy.arange(3.0)
    assert [total(x, gain) for gain in (2.0, 3.0)] == [10, 15]
    assert jax.jit(jax.grad(lambda x: total(x, 0.5)))(x).tolist() == [0, 1, 2]


def test_a_jax_array_on_the_cpu_stays_there(jax):
    cpu = jax.devices("cpu")[0]
    got = sk.cumsum(jax.device_put(np.ones(3, np.float32), cpu))
    assert (got.device, got.tolist()) == (cpu, [1, 2, 3])


@each_call
def test_an_unknown_producer_on_a_stream_of_its_own(cupy, inputs, call):
    sources, results = cupy.asarray(inputs), []
    call(Producer(sources[0]))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for source in sources:
            x = cupy.zeros_like(source)
            delay(stream)
            x[...] = source
            torch.cuda._sleep(2 * DELAY_CYCLES)  # so that the producer's next write comes first
            results.append(call(Producer(x)))
            x[...] = 0
    assert_all_near([result.cpu().numpy() for result in results], on_tensors(call, inputs))


def test_an_unknown_producer_with_negative_strides_or_bfloat16(cupy):
    backwards = cupy.arange(6.0).reshape(2, 3)[::-1, ::-1]
    assert sk.cumsum(Producer(backwards), 1).tolist() == [[5, 9, 12], [2, 3, 3]]
    got = sk.sum(Producer(torch.ones(3, dtype=torch.bfloat16, device="cuda")))
    assert (got.dtype, got.item()) == (torch.bfloat16, 3)


def test_two_kinds_on_one_gpu_are_refused_by_name(cupy):
    with pytest.raises(ValueError, match="a CuPy array on cuda:0 and a PyTorch array on cuda:0"):
        sk.matmul(cupy.ones(2), torch.ones(2, device="cuda"))
