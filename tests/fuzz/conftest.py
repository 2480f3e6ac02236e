"""`--calls N` cuts N calls into shards for pytest-xdist. The summary says what was checked."""

import collections

from fuzz import FORMS, REPEATS

QUICK_SHARDS = 4


def pytest_addoption(parser):
    parser.addoption("--calls", type=int, help="how many drawn calls to run on each back end")
    parser.addoption("--seed", type=int, default=0, help="another seed draws other calls")


def pytest_generate_tests(metafunc):
    calls = metafunc.config.getoption("calls", None)
    shards = QUICK_SHARDS if calls is None else -(-calls // (FORMS * REPEATS))
    metafunc.parametrize("shard", range(shards))


def pytest_terminal_summary(terminalreporter):
    tally = collections.Counter()
    for report in terminalreporter.stats.get("passed", []):
        tally.update(dict(report.user_properties).get("tally", {}))
    if terminalreporter.config.getoption("calls", None):
        for name, count in sorted(tally.items()):
            terminalreporter.write_line(f"{count:15,} {name}")
