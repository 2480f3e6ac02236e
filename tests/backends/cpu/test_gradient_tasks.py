"""How attention's backward pass is cut into tasks, and the memory that they add their sums in."""

import dataclasses

import numpy as np
import pytest
from support.attention_gradients import check_gradients, run_gradients
from support.backends import BACKENDS
from support.cpu_plans import plan_of_attention_gradients, trained
from support.numerics import assert_same_bits, sample
from support.references import qkv

from steelkit._backends.cpu.attention import gradient_planner, scatters
from steelkit._backends.simd import target
from steelkit._runtime import program
from steelkit._runtime.cache import Cache

MB = 1 << 20
TORCH = BACKENDS["torch"]
HOST = target.host()


def bias(index):
    return lambda s, b, h, i, j, table: s + table[index(b, h, i, j)]


def grid_of(plan):
    """The tasks along the batches, the key heads, and the parts."""
    launches = [x for x in plan.launches if x.body.__name__ == "attention_gradients"]
    assert len(launches) == launches[0].arguments[0][2]
    return launches[0].arguments[0]


def temporary_bytes(plan):
    return sum(len(view.span) for view in plan.temporaries)


@pytest.mark.parametrize(
    ("heads", "length", "tasks"), [(1, 2048, 8), (1, 8192, 16), (1, 65536, 64), (8, 8192, 64)]
)
def test_few_long_heads_feed_many_cores_with_no_more_memory(heads, length, tasks):
    x = trained(1, heads, length, 64)
    plan = plan_of_attention_gradients(HOST, x, x, x, mask="causal")
    assert {launch.items // launch.grain for launch in plan.launches} == {tasks}
    assert temporary_bytes(plan) == 0


def test_the_largest_heads_need_little_scratch_memory():
    x = trained(1, 1, 64, 576).double()
    [launch] = plan_of_attention_gradients(HOST, x, x, x).launches
    assert launch.emit(HOST).scratch_bytes <= 5 * MB


@pytest.mark.parametrize(
    ("index", "shape", "grid", "copies"),
    [
        (lambda b, h, i, j: h, (4,), (2, 4, 2), 4),
        (lambda b, h, i, j: (h, j), (4, 2048), (2, 4, 2), 2),
        (lambda b, h, i, j: (h // 2, j // 2), (4, 2048), (2, 4, 2), 16),
        (lambda b, h, i, j: (b, h, i, j), (2, 4, 2048, 2048), (2, 4, 2), 0),
        (lambda b, h, i, j: (j, i), (2048, 2048), (1, 1, 8), 0),
        (lambda b, h, i, j: (h, i, j - i), (4, 2048, 512), (1, 4, 4), 1),
        (lambda b, h, i, j: (i + 1, j + 1), (2048, 2048), (1, 1, 1), 1),  # two are clamped to one
    ],
    ids=["head", "key", "halved", "full", "shared", "relative", "clamped"],
)
def test_tasks_share_a_target_only_where_its_indices_keep_them_apart(index, shape, grid, copies):
    x, table = trained(2, 4, 2048, 16), trained(*shape)
    plan = plan_of_attention_gradients(HOST, x, x, x, score_mod=bias(index), operands=(table,))
    assert grid_of(plan) == grid
    assert temporary_bytes(plan) == 8 * copies * table.numel()


def test_two_reads_must_agree_to_keep_tasks_apart():
    def score_mod(s, b, h, i, j, table):
        return s + table[h] + table[3 - h]

    x = trained(1, 4, 64, 16)
    plan = plan_of_attention_gradients(HOST, x, x, x, score_mod=score_mod, operands=(trained(4),))
    assert temporary_bytes(plan) == 8 * 4 * 4


def test_many_heads_do_not_make_many_copies():
    x, options = trained(512, 64, 4, 16), {"score_mod": bias(lambda b, h, i, j: j - i)}
    plan = plan_of_attention_gradients(HOST, x, x, x, **options, operands=(trained(7),))
    assert temporary_bytes(plan) == 8 * 64 * 7


def variant(rng, queries, keys):
    options = {"score_mod": bias(lambda b, h, i, j: (h, (i - j) // 16))}
    mask = np.where(rng.random((queries, keys)) < 0.8, sample(rng, (queries, keys)), -np.inf)
    mask[:70, 60:200] = -np.inf
    return options | {"operands": (sample(rng, (6, 9)),), "mask": mask, "window_size": 230}


@pytest.mark.parametrize("name", ["numpy", "sse2", "avx2"])
@pytest.mark.parametrize("room", [0, MB])
def test_parts_and_ring_steps_at_each_vector_width(monkeypatch, rng, name, room):
    """Without room for copies, a task takes several batches."""
    BACKENDS[name].prepare(monkeypatch)
    monkeypatch.setattr(program, "_programs", Cache())
    monkeypatch.setattr(gradient_planner, "_KEYS_IN_PART", 128)
    monkeypatch.setattr(scatters, "_MIN_ROOM", room)
    inputs = qkv(rng, 101, 301, batch=2, heads=6, key_heads=2, head_dim=21, width=43)
    check_gradients(TORCH, rng, *inputs, **variant(rng, 101, 301), through="both")


def test_the_bits_do_not_depend_on_the_cores(monkeypatch, rng):
    inputs, options = qkv(rng, 200, 600, heads=6, head_dim=21, width=43), variant(rng, 200, 600)
    d_out, results = sample(rng, (1, 6, 200, 43)), []
    for cores in (1, 16, 64):
        monkeypatch.setattr(target, "host", lambda n=cores: dataclasses.replace(HOST, cores=n))
        monkeypatch.setattr(program, "_programs", Cache())
        results.append(run_gradients(TORCH, *inputs, d_out, **options | {"window_size": -1}))
    for result in results[1:]:
        for name, gradient in result.items():
            assert_same_bits(gradient, results[0][name])


def test_a_query_that_sees_no_key_may_be_anything(rng):
    (q, k, v), kept = qkv(rng, 35, 83), np.arange(35)[:, None] < 33
    q[:, :, 33], q[:, :, 34] = np.nan, np.inf
    got = check_gradients(TORCH, rng, q, k, v, mask=kept)
    assert all(np.isfinite(gradient).all() for gradient in got.values())
