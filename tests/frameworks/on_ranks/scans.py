"""Scans, and second derivatives through their collectives."""

import functools
import math

import pytest
import torch
from support.sharding import N, assert_matches, check, normal, on_a_line, place

import steelkit as sk

SCANS = {
    sk.cumsum: torch.cumsum,
    sk.cumprod: torch.cumprod,
    sk.cummin: lambda x, axis: x.cummin(axis).values,
    sk.cummax: lambda x, axis: x.cummax(axis).values,
    sk.logcumsumexp: torch.logcumsumexp,
}


@pytest.mark.parametrize("ours", SCANS)
def test_scans_along_a_sharded_axis(line, ours):
    x, formula = normal(N, N).round().clamp(-1, 1) / 8 + 1, SCANS[ours]
    x[N // 2, 0] = 0
    functions = (lambda x: ours(x, 0)), (lambda x: formula(x, 0))
    check(line, *functions, [x], "0", "0", "all_gather", "0", "reduce_scatter")


def test_the_element_that_an_exclusive_scan_leaves_out(line):
    def formula(x):
        return torch.cat([torch.ones_like(x[:1]), x[:-1].cumprod(0)])

    x = 1 + normal(N, N) / 8
    x[-1] = math.inf
    check(line, lambda x: sk.cumprod(x, 0, inclusive=False), formula, [x], "0", "0")


def recurrence(a, b, start, **options):
    def step(x, y):
        return x[0] * y[0], x[1] * y[0] + y[1]

    options |= {"initial": (1.0, start), "epilogue": lambda _, h: h * h}
    return sk.scan(step, (a, b), (1, 0), 0, **options)


def recurrence_formula(a, b, start, reverse=False, inclusive=True):
    states = [start]
    for t in reversed(range(len(b))) if reverse else range(len(b)):
        states.append(a.expand_as(b)[t] * states[-1] + b[t])
    h = torch.stack(states[1:] if inclusive else states[:-1]) ** 2
    return h.flip(0) if reverse else h


@pytest.mark.parametrize("length", [N, on_a_line(1)])
@pytest.mark.parametrize("options", [{}, {"reverse": True, "inclusive": False}])
def test_a_scan_that_does_not_commute(mesh, length, options):
    arrays = 1 - normal(length, N).abs() / 16, normal(length, N), normal(N)
    functions = (functools.partial(f, **options) for f in (recurrence, recurrence_formula))
    check(mesh, *functions, arrays, "0 0 R", "0", "all_gather", "0 0 P", "reduce_scatter")


def test_scans_along_other_axes(mesh):
    arrays = 1 - normal(N, N).abs() / 16, normal(N, N), normal(N)
    check(mesh, recurrence, recurrence_formula, arrays, "1 1 0", "1", "", "1 1 0", "")
    if mesh.ndim == 2:
        check(mesh, recurrence, recurrence_formula, arrays, "10 10 0R", "10", gradients="10 10 0P")


@pytest.mark.parametrize(
    ("rows", "given", "result"), [(12, "0", "0"), (7, "0", "R"), (12, "1", "R")]
)
def test_a_flattened_scan(line, rows, given, result):
    x = normal(rows, N)
    check(line, sk.cumsum, lambda x: x.flatten().cumsum(0), [x], given, result, "all_gather")


@pytest.mark.parametrize("length", [N, 1])
def test_second_derivatives(line, length):
    """On the first rank and on an empty one, gradients depend on less than on the others."""

    def twice(scan, softmax, x, cotangent):
        [gradient] = torch.autograd.grad(softmax(scan(x, 0), 0), x, cotangent, create_graph=True)
        return torch.autograd.grad(gradient, x, cotangent)[0]

    x, cotangent = 1 + normal(length, N) / 8, normal(length, N)
    placed = place(line, x, "0").requires_grad_(), place(line, cotangent, "0")
    want = twice(torch.cumprod, torch.softmax, x.requires_grad_(), cotangent)
    assert_matches(twice(sk.cumprod, sk.softmax, *placed), want)
