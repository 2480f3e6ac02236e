"""When a compiled function is traced, what it captures, and what it keeps."""

import collections
import copy
import gc
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from support.programs import assert_same

import steelkit as sk
from steelkit._frameworks.compiler.function import MAX_SIGNATURES


def counted(function):
    traces = []

    def counting(*arguments, **keywords):
        traces.append(None)
        return function(*arguments, **keywords)

    return sk.compile(counting), traces


def test_one_trace_for_each_signature():
    scaled, traces = counted(lambda x, factor=1: x * factor)
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    calls = [(x,), (x.T,), (x[:1],), (x.astype(np.float64),), (torch.ones(2, 3),)]
    calls += [(x, factor) for factor in (1, True, 1.0, 0.0, -0.0, np.float32(0.0), np.nan)]
    for _ in range(2):
        for given in calls:
            found, wanted = (np.asarray(f(*given)) for f in (scaled, lambda x, y=1: x * y))
            assert found.tobytes() == wanted.tobytes()
        assert len(traces) == len(calls)
    assert_same(scaled(x + 1, factor=2), (x + 1) * 2)


def test_nested_arguments_and_results():
    Pair = collections.namedtuple("Pair", "left right")

    @sk.compile
    def function(pair, *, table):
        return {"sum": [pair.left + table["a"][0]], "rest": Pair(None, table["b"])}

    one, two = np.ones(2), np.full(2, 2.0)
    for table in ({"a": [two], "b": "text"}, {"b": "text", "a": [two]}):
        found = function(Pair(one, 3), table=table)
        assert (found["sum"][0].tolist(), found["rest"].right) == ([3, 3], "text")


def test_an_argument_that_cannot_be_hashed():
    with pytest.raises(TypeError, match="an argument is a set, which cannot be hashed"):
        sk.compile(lambda x, axes: x)(np.ones(1), {0})


@pytest.mark.out
def test_captured_arrays_are_read_at_each_call(backend):
    x, weight = (backend.array(np.ones((2, 2), np.float32)) for _ in range(2))
    function, traces = counted(
        lambda x: (x @ weight.T, sk.sum(weight), sk.math.relu(weight), weight, x + weight * 2)
    )
    function(x)
    weight[...] = 3
    assert [backend.numpy(y).max() for y in function(x)] == [6, 12, 3, 3, 3]
    assert len(traces) == 1


def test_a_captured_tensor_that_is_given_other_memory():
    weight = torch.nn.Parameter(torch.ones(3), requires_grad=False)
    total = sk.compile(lambda: sk.sum(weight))
    assert total() == 3
    for data in (torch.full((3,), 2.0), torch.ones(50, dtype=torch.float64)):
        weight.data = data
        assert total() == data.sum()
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no memory"):
        total()


def test_arrays_that_are_not_plain():
    x, table = np.zeros(3, ">f4"), np.ones(3, ">f8")

    @sk.compile
    def add(x):
        x += table

    for _ in range(2):
        add(x)
        table *= 5
    assert x.tolist() == [6, 6, 6]


def test_arrays_of_two_libraries():
    with pytest.raises(ValueError, match="a NumPy array on cpu and a PyTorch array"):
        sk.compile(lambda x: x + torch.ones(2))(np.ones(2))


@pytest.mark.parametrize("library", [np, torch])
def test_each_call_gives_arrays_of_its_own(library):
    x, function = library.ones(4), sk.compile(lambda x: (x, y := x + 1, y, y[:]))
    arrays = [np.asarray(y) for y in (x, *function(x), *function(x))]
    assert not any(np.shares_memory(a, b) for at, a in enumerate(arrays) for b in arrays[:at])


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("shift", [0, 1, 40, 64])
def test_arguments_that_overlap(library, shift):
    def function(x, y, at):
        before = y * 2
        x[at] = y[at[::-1] if library is np else 63 - at] + 1
        x[...] = y + before
        return y * 2

    compiled, at = sk.compile(function), library.arange(64)
    compiled(library.ones(64, dtype=float), library.ones(64, dtype=float), at)
    ours, theirs = (library.arange(128, dtype=float) for _ in range(2))
    found, wanted = (
        f(x[:64], x[shift:][:64], at) for f, x in ((compiled, ours), (function, theirs))
    )
    assert (found.tolist(), ours.tolist()) == (wanted.tolist(), theirs.tolist())


def test_an_argument_that_overlaps_a_captured_array():
    memory = np.arange(65.0)

    @sk.compile
    def shift(x):
        x[...] = sk.math.relu(memory[:-1])

    shift(np.zeros(64))
    shift(memory[1:])
    assert memory.tolist() == [0, *range(64)]


def test_autograd_notices_a_write():
    x, weight = torch.ones(2), torch.ones(2, requires_grad=True)
    loss = (x * weight).sum()
    sk.compile(lambda x: x.__setitem__(0, 5))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_one_compiled_function_inside_another():
    table = np.arange(4.0)
    inner = sk.compile(lambda table, at: (table[at], table))

    @sk.compile
    def outer(at):
        picked, whole = inner(table, at)
        whole[at] = -1
        return picked, whole

    assert [x.tolist() for x in outer(np.array([3]))] == [[3], [0, 1, 2, -1]]
    assert table[3] == 3


class Layer:
    def __init__(self, gain):
        self.gain = np.full(2, gain)

    @sk.compile
    def __call__(self, x):
        return x * self.gain


def test_a_method_has_programs_for_each_object_and_frees_them():
    first, second, x = Layer(2.0), Layer(3.0), np.ones(2)
    copied = copy.copy(first)
    copied.gain = np.full(2, 4.0)
    assert [layer(x)[0] for layer in (first, second, copied, first)] == [2, 3, 4, 2]
    gain = weakref.ref(first.gain)
    del first
    gc.collect()
    assert gain() is None


@sk.compile
def doubled(x):
    return 2 * x


def test_pickling():
    assert doubled(np.ones(1)) == 2
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert pickle.loads(pickle.dumps(sk.compile(sk.sum)))(np.ones(3)) == 3


def test_memory_is_bounded_and_goes_with_the_function():
    tables = []

    def function(x):
        table = np.ones(len(x))
        tables.append(weakref.ref(table))
        return x + table

    compiled, x = sk.compile(function), np.ones(2)
    argument = weakref.ref(x)
    for size in range(2, MAX_SIGNATURES + 10):
        compiled(x)  # which stays, as it is used
        compiled(np.ones(size))
    del x
    gc.collect()
    assert argument() is None
    assert len(tables) == MAX_SIGNATURES + 8
    assert sum(table() is not None for table in tables) == MAX_SIGNATURES
    del compiled
    gc.collect()
    assert not any(table() is not None for table in tables)


def test_no_python_runs_between_kernels():
    def count_lines(layers):
        @sk.compile
        def function(x):
            for _ in range(layers):
                x = sk.softmax(x @ x, -1)
            return x

        function(x := np.ones((4, 4)))
        events = []
        sys.setprofile(lambda *event: events.append(event[1]))
        function(x)
        sys.setprofile(None)
        return len(events)

    assert count_lines(1) == count_lines(20)


def test_threads_trace_and_run_at_once():
    inside, results = threading.Barrier(5), {}

    @sk.compile
    def step(cache, at, x):
        if threading.current_thread() is not threading.main_thread() and len(x) < 100:
            inside.wait(10)
            inside.wait(10)
        cache[at] += sk.sum(x, 0)

    def work(number):
        cache = np.zeros((2, 300))
        for rows in (number + 1, *[500] * 50):
            step(cache, np.array([1]), np.ones((rows, 300)))
        results[number] = cache[1, -1]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    inside.wait(10)
    assert type(sk.sum(np.ones(3))) is np.ndarray  # while the others are tracing
    inside.wait(10)
    for thread in threads:
        thread.join()
    assert results == {number: 25_001 + number for number in range(4)}
