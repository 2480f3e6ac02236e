"""The plans that a call would run on some processor. Nothing is compiled or run."""

from unittest import mock

from steelkit import _cpu
from steelkit._ops import program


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
