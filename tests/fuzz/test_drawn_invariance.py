"""Drawn calls under `batch_invariant`: some rows must have the bits that they get alone."""

import numpy as np
import pytest
from support.invariance import CALLS, check_attention, check_rows

from fuzz import FORMS, machines


def test_drawn_invariance(backend, shard, monkeypatch, request, record_property):
    if backend.library != "numpy":
        pytest.skip("these calls are on NumPy's arrays")
    if shard % 3 == 2:
        machines.plan_for_another(backend, monkeypatch)
    names = [*CALLS, "attention"]
    for number in range(FORMS):
        rng = np.random.default_rng([request.config.getoption("seed", 0), shard, number])
        name = names[(shard * FORMS + number) % len(names)]
        check_attention(rng) if name == "attention" else check_rows(name, rng)
    record_property("tally", {"test_drawn_invariance: calls": FORMS})
