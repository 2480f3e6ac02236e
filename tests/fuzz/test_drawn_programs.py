"""Drawn compiled programs, held to the same steps in NumPy."""

import numpy as np
import pytest
from support.programs import assert_same

import steelkit as sk
from fuzz import FORMS, machines
from fuzz.programs import Chain, draw_arguments


@pytest.mark.out
def test_drawn_programs(backend, shard, monkeypatch, request, record_property):
    if shard % 3 == 2:
        machines.plan_for_another(backend, monkeypatch)
    # A program makes about as many calls as a form is repeated.
    steps, programs = 0, FORMS
    for number in range(programs):
        steps += check_a_program(backend, [request.config.getoption("seed", 0), shard, number])
    record_property("tally", {"test_drawn_programs: programs": programs})
    assert steps > 0


def check_a_program(backend, seed):
    rng = np.random.default_rng(seed)
    views, buffer = draw_arguments(rng, rng.choice([np.float32, np.float64]))
    memory, chain = backend.upload(buffer.copy().view(np.uint8)), Chain(rng, views)

    def placed(view):
        offset = view.ctypes.data - buffer.ctypes.data
        if isinstance(memory, np.ndarray):
            return np.ndarray(view.shape, view.dtype, memory, offset, view.strides)
        return backend.view(memory, offset, view)

    arguments = [*map(placed, views)]
    for _ in range(rng.integers(2, 14)):
        chain.draw_step()
    returned = [-1, *rng.integers(len(chain.arrays), size=rng.integers(3))]

    @sk.compile
    def function(arguments, indices):
        arrays = chain.run(arguments, indices)
        return [arrays[at] for at in returned]

    try:
        found = function(arguments, [backend.array(np.array(x)) for x in chain.indices])
        assert_same(tuple(map(backend.numpy, found)), tuple(chain.arrays[at] for at in returned))
        assert_same(backend.read_buffer(memory).view(buffer.dtype), buffer)
    except Exception as error:
        layouts = [(x.shape, x.strides) for x in views]
        error.add_note("\n".join([f"{seed}: {layouts}", *chain.notes, f"return {returned}"]))
        raise
    return len(chain.steps)
