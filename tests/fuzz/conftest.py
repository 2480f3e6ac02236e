"""`--calls N` cuts N calls into shards for pytest-xdist. The summary says what was checked."""

import collections

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from fuzz import FORMS, REPEATS, machines
from fuzz.draws import Draws

QUICK_SHARDS = 3


def pytest_addoption(parser):
    parser.addoption("--calls", type=int, help="how many calls each fuzzer makes on each back end")
    parser.addoption("--seed", type=int, default=0, help="another seed draws other calls")


def pytest_generate_tests(metafunc):
    calls = metafunc.config.getoption("calls", None)
    shards = QUICK_SHARDS if calls is None else -(-calls // (FORMS * REPEATS))
    metafunc.parametrize("shard", range(shards))


@pytest.fixture
def run_shard(backend, shard, monkeypatch, request, record_property):
    """Runs `check(draws, tally)`, which draws one call and holds it to its reference."""
    if shard % 3 == 2:
        machines.plan_for_another(backend, monkeypatch)
    tally, for_gradients = collections.Counter(), "gradients" in request.keywords

    def run(check):
        @hypothesis.seed(f"{request.node.name} {request.config.getoption('seed', 0)}")
        @hypothesis.settings(
            max_examples=FORMS,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(st.data())
        @np.errstate(all="ignore")
        def check_a_form(data):
            draws = Draws(backend, data, for_gradients)
            for _ in range(REPEATS):
                draws.start_call()
                check(draws, tally)

        check_a_form()
        record_property("tally", {f"{request.function.__name__}: {x}": tally[x] for x in tally})
        assert tally["elements held to the reference"] > 0

    return run


def pytest_terminal_summary(terminalreporter):
    tally = collections.Counter()
    for report in terminalreporter.stats.get("passed", []):
        tally.update(dict(report.user_properties).get("tally", {}))
    if terminalreporter.config.getoption("calls", None):
        for name, count in sorted(tally.items()):
            terminalreporter.write_line(f"{count:15,} {name}")
