"""The plans that a call would run on some processor. Nothing is compiled or run."""

from unittest import mock

import torch

import steelkit as sk
from steelkit import _cpu
from steelkit._ops import program
from steelkit._problems import AttentionGradientProblem


def plans_of(call, target):
    plans = []

    def record(problem, library, device):
        plans.append(_cpu.make_plan(problem, target))

    with (
        mock.patch.multiple(program, _prepare=record, _programs={}),
        mock.patch.object(program.Program, "run"),
    ):
        call()
    return plans


def trained(*shape):
    """Its memory is never touched."""
    return torch.empty(shape, requires_grad=True)


def plan_of_attention_gradients(target, q, k, v, **options):
    """Results are allocated, since autograd needs them, but not written."""
    plans = []

    def record(problem, library, device):
        if isinstance(problem, AttentionGradientProblem):
            plans.append(_cpu.make_plan(problem, target))
        return lambda slots: None

    with mock.patch.multiple(program, _prepare=record, _programs={}):
        out = sk.scaled_dot_product_attention(q, k, v, **options)
        torch.autograd.grad(out, q, out.detach())
    [plan] = plans
    return plan
