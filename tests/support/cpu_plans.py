"""The plans that a call would run on some processor. Nothing is compiled or run."""

from unittest import mock

import torch

import steelkit as sk
from steelkit._backends import cpu as _cpu
from steelkit._backends.cpu.plan import Plan
from steelkit._ir.problems import AttentionGradientProblem
from steelkit._runtime import program
from support.problems import recorded_problems


def plan_for(problem, target):
    plan = Plan(target)
    _cpu.add_to(plan, problem)
    return plan


def plans_of(call, target):
    with recorded_problems() as problems, mock.patch.object(program.Program, "run"):
        call()
    return [plan_for(problem, target) for problem in problems]


def trained(*shape):
    """Its memory is never touched."""
    return torch.empty(shape, requires_grad=True)


def plan_of_attention_gradients(target, q, k, v, **options):
    """Results are allocated, since autograd needs them, but not written."""
    with recorded_problems() as problems:
        out = sk.scaled_dot_product_attention(q, k, v, **options)
        torch.autograd.grad(out, q, out.detach())
    [problem] = [x for x in problems if isinstance(x, AttentionGradientProblem)]
    return plan_for(problem, target)
