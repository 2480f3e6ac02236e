"""Plans for calls of the public functions, made without a GPU. No array's memory is touched."""

import functools
from unittest import mock

import pytest
import torch

import steelkit as sk
from steelkit import _backends
from steelkit._backends import cuda
from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.planners import plan_for
from steelkit._backends.cuda.planners.products import sm90_tiles
from steelkit._backends.cuda.sm90.traits import tile_widths
from steelkit._integers import round_up
from steelkit._ir.problems import AttentionGradientProblem
from steelkit._runtime import program
from support import layers
from support.problems import recorded_problems

A100 = Hardware(capability=80, sm_count=108, shared_bytes=163 << 10)
RTX_4090 = Hardware(capability=89, sm_count=128, shared_bytes=99 << 10)
H100 = Hardware(capability=90, sm_count=132, shared_bytes=227 << 10, has_gluon=True)
B200 = Hardware(capability=100, sm_count=148, shared_bytes=227 << 10)
GPUS = {"A100": A100, "RTX4090": RTX_4090, "H100": H100}


def _maker(dtype):
    return lambda *shape: torch.empty(shape, dtype=dtype)


f64, f32, bf16, f16, i8, flags = map(
    _maker, (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.bool)
)
u32, e4m3, e5m2 = map(_maker, (torch.uint32, torch.float8_e4m3fn, torch.float8_e5m2))


def on(*models):
    """Run a test with the `launched` fixture on each of these."""
    return pytest.mark.parametrize("launched", models, indirect=True)


def force_tiling(monkeypatch, tiling):
    """Make `sm90_gemm` take this Sm90Tiling, and any `width`, rounded up to a step."""
    assert tiling.width_step or not tiling.width, "this tiling has only one width"

    def widths(widest, step):
        return [round_up(tiling.width, step)] if tiling.width else tile_widths(widest, step)

    for name in ("_FOR_A_SMALL_WEIGHT", "_FOR_A_LARGE_WEIGHT", "_FOR_MANY_MATRICES"):
        monkeypatch.setattr(sm90_tiles, name, [tiling])
    monkeypatch.setattr(sm90_tiles, "tile_widths", widths)
    monkeypatch.setattr(sm90_tiles, "_search", sm90_tiles._search.__wrapped__)


def tiling_name(tiling):
    return "-".join(str(int(value)) for value in vars(tiling).values())


def plans_of(hardware, function, *arguments, **options):
    """The plan for each Problem that the call states."""
    with recorded_problems() as problems, mock.patch.object(program.Program, "run"):
        function(*arguments, **options)
    return [plan_for(problem, hardware) for problem in problems]


def plan_of(hardware, function, *arguments, **options):
    [plan] = plans_of(hardware, function, *arguments, **options)
    return plan


def backward_plans_of(hardware, function, leaves):
    """By kind of Problem, for the gradients of `function()`. The last of each kind is kept."""
    with recorded_problems() as problems:
        out = function()
        torch.autograd.grad(out, leaves, torch.empty_like(out))
    return {type(problem): plan_for(problem, hardware) for problem in problems}


def backward_plan_of(hardware, q, k, v, wanted="qkv", **options):
    """For attention, with gradients of `wanted` and of any other tensor that requires one."""
    inputs = [
        x.detach().requires_grad_(name in wanted) for name, x in zip("qkv", (q, k, v), strict=True)
    ]
    tensors = [*inputs, options.get("mask"), *options.get("operands", ())]
    leaves = [x for x in tensors if getattr(x, "requires_grad", False)]
    attend = functools.partial(sk.scaled_dot_product_attention, *inputs, **options)
    return backward_plans_of(hardware, attend, leaves)[AttentionGradientProblem]


def kernel_names(plan):
    return [launch.kernel.__name__ for launch in plan.launches]


def scratch_bytes(plan):
    return sum(len(view.span) for view in plan.temporaries)


def program_plan_of(hardware, function, *arguments):
    """Of the function under `sk.compile`."""
    plans = []

    def prepare(problems, temporaries, library, device, captured, aliased):
        cuda.prepare_program(problems, temporaries, library, device, aliased)
        return lambda slots: None

    with (
        mock.patch.object(_backends, "prepare_program", prepare),
        mock.patch.object(cuda.hardware, "describe", lambda ordinal: hardware),
        mock.patch.object(cuda, "binaries_for", lambda launches, gpu: launches),
        mock.patch.object(cuda.graphs, "load", lambda plan, *rest: plans.append(plan)),
    ):
        sk.compile(function)(*arguments)
    return plans[0]


def decoder_plan(hardware, count=1, is_joined=False, is_packed=False, width=1024):
    """Of two layers, for a token in each of `count` sequences."""

    def matrix(n, k):
        return (u32(n, k // 8), bf16(n, k // 64), bf16(n, k // 64)) if is_packed else bf16(n, k)

    shapes = layers.shapes_of(width, 2 * width, 128, is_joined)
    weights = [[matrix(*shape) for shape in shapes] for _ in range(2)]
    caches = [[bf16(64, 16, 2, 128) for _ in "kv"] for _ in range(2)]
    lists = [torch.zeros(size, dtype=torch.int32) for size in (count, count, count + 1, count)]
    given = bf16(count, width), bf16(width), weights, caches, *lists, u32(count, 8)
    return program_plan_of(hardware, layers.decode, *given)
