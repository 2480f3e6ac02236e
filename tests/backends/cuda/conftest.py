"""The `launched` fixture: calls are planned for a GPU of two SMs.

Small shapes are then split, walked and dealt out as large ones are. The fixture's parameter names
the kernels that the GPU may use: "tma", "portable" or "sm90", and with "wide", 64-bit indices.
"""

import dataclasses

import pytest

from steelkit._runtime import program
from steelkit._runtime.cache import Cache


@pytest.fixture
def launched(backend, request, monkeypatch):
    """The names of the kernels that have been planned."""
    if not backend.uses_triton:
        pytest.skip("for the GPU's kernels")
    # Only now, since this file may be read before Triton has been told to interpret.
    from steelkit._backends import cuda as _cuda
    from steelkit._backends.cuda import hardware, variants

    class WithoutTma(hardware.Hardware):
        has_tma = False
        has_fast_tf32 = False

    model, real = getattr(request, "param", "tma").split("-"), hardware.describe(0)
    if "sm90" in model and not real.has_gluon:
        pytest.skip("needs a Hopper GPU")
    gpu = dataclasses.replace(real, sm_count=2, has_gluon="sm90" in model)
    if "portable" in model:
        gpu = WithoutTma(gpu.capability, gpu.sm_count, shared_bytes=99 << 10)
    if "wide" in model:
        monkeypatch.setattr(variants, "_MAX_NARROW_INT", -1)
    names, plan_for = [], _cuda.plan_for

    def plan_and_record(problem, _, temporaries):
        plan = plan_for(problem, gpu, temporaries)
        names.extend(launch.kernel.__name__ for launch in plan.launches)
        return plan

    monkeypatch.setattr(_cuda, "plan_for", plan_and_record)
    monkeypatch.setattr(program, "_programs", Cache())
    return names
