"""Compiled programs as CUDA graphs: new addresses, streams, threads, captures and memory."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import steelkit as sk

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WIDTH = 1024
LONG = 200_000_000  # cycles, for which a stream is kept busy


def integers(*shape):
    """Their sums are exact, so any right order gives the same bits."""
    return torch.randint(-1, 2, shape, device="cuda").bfloat16()


class Chain:
    """Products with temporaries between them. Many rows take TMA, and one row the GEMV."""

    def __init__(self, rows):
        self.rows, self.weights = rows, [integers(WIDTH, WIDTH).T for _ in range(3)]
        self.compiled = sk.compile(self.plain)

    def plain(self, x):
        for w in self.weights:
            x = sk.matmul(x, w, epilogue=lambda y: sk.math.minimum(sk.math.maximum(y, -1), 1))
        return x

    def draw(self):
        return integers(self.rows, WIDTH)


@pytest.fixture(params=[1, 512])
def chain(request):
    return Chain(request.param)


def test_queued_calls_keep_their_own_addresses(chain):
    given = [chain.draw() for _ in range(20)]
    chain.compiled(given[0])
    torch.cuda._sleep(LONG)
    found = [*map(chain.compiled, given)]
    assert all(torch.equal(y, chain.plain(x)) for x, y in zip(given, found, strict=True))


def test_a_weight_may_move_or_change_just_before_a_call(chain):
    x = chain.draw()
    for turn in range(20):
        chain.compiled(x)
        if turn % 2:
            chain.weights[0].data = integers(WIDTH, WIDTH).T
        else:
            sk.map(lambda w: w, integers(WIDTH, WIDTH), out=chain.weights[0])
        assert torch.equal(chain.compiled(x), chain.plain(x))


def test_a_call_is_one_graph_launch(chain):
    x = chain.draw()
    chain.compiled(x)
    with torch.profiler.profile() as profile:
        chain.compiled(x)
        torch.cuda.synchronize()
    assert not any("LaunchKernel" in event.name for event in profile.events())


@pytest.mark.parametrize("has_own_stream", [False, True])
def test_threads(chain, has_own_stream):
    given = [chain.draw() for _ in range(24)]
    wanted = [*map(chain.plain, given)]
    torch.cuda.synchronize()

    def work(x, want):
        with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
            found = [chain.compiled(x) for _ in range(20)]
            return all(torch.equal(y, want) for y in found)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, given, wanted))


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_callers_graph_outlives_the_program(chain, is_warm, monkeypatch):
    from steelkit._backends.cuda import modules

    x, graph, doomed = chain.draw(), torch.cuda.CUDAGraph(), sk.compile(lambda x: x + x)
    doomed(x)
    if is_warm:
        chain.compiled(x)
    with torch.cuda.graph(graph):
        sk.map(lambda w: -w, chain.weights[1], out=chain.weights[0])
        found = chain.compiled(x)
        del doomed  # its graph is destroyed during the capture
        gc.collect()
    del chain.compiled
    gc.collect()
    monkeypatch.setattr(modules, "_MAX_IDLE", 0)
    modules.unload_idle(0)
    for _ in range(3):
        x.copy_(chain.draw())
        chain.weights[1].copy_(integers(WIDTH, WIDTH))
        graph.replay()
        assert torch.equal(found, chain.plain(x))


def test_a_program_may_be_dropped_while_in_flight(chain, monkeypatch):
    from steelkit._backends.cuda import modules

    x = chain.draw()
    want = chain.plain(x) * 3
    gc.collect()
    before = torch.cuda.memory_allocated()
    step = sk.compile(lambda x: sk.cumsum(chain.plain(x)[None] * 3, 0)[0])
    step(x)
    torch.cuda._sleep(LONG)
    found = step(x)
    del step
    gc.collect()
    monkeypatch.setattr(modules, "_MAX_IDLE", 0)
    modules.unload_idle(0)
    assert torch.equal(found, want)
    del found
    assert torch.cuda.memory_allocated() == before


def test_memory_is_bounded_over_many_signatures():
    step, before = (
        sk.compile(lambda x: sk.cumsum(sk.cumsum(x, 0), 1)),
        torch.cuda.memory_allocated(),
    )
    x = torch.ones(2048, 1024, device="cuda")
    for rows in range(256, 2048, 16):
        assert step(x[:rows])[-1, -1] == rows * 1024
    assert torch.cuda.memory_allocated() - before < 5 * x.nbytes


def test_a_large_arena_is_not_kept():
    step, x = (
        sk.compile(lambda x: sk.sum(sk.cumsum(x, 1), 0)),
        torch.ones(8192, 4096, device="cuda"),
    )
    before, held = torch.cuda.memory_allocated(), []
    for _ in range(3):
        assert step(x)[-1] == x.numel()
        held.append(torch.zeros_like(x))  # it takes the arena's place
    assert not any(each.any() for each in held)
    assert torch.cuda.memory_allocated() - before == 3 * x.nbytes


def test_idle_modules_are_unloaded(monkeypatch):
    from steelkit._backends.cuda import modules

    monkeypatch.setattr(modules, "_MAX_IDLE", 4)
    x, before = torch.ones(8, device="cuda"), len(modules._modules)
    for number in range(2, 14):
        step = sk.compile(lambda x, number=number: sk.map(lambda x: x * number + 0.125, x))
        assert step(x)[0] == number + 0.125
        gc.collect()
    assert len(modules._modules) <= before + 6
