"""Plans for a machine unlike this one, which reach other tiles and cuts of the work."""

import dataclasses

from steelkit._backends.cpu import tiles
from steelkit._backends.simd import target
from steelkit._runtime import program
from steelkit._runtime.cache import Cache


class WithWideVectors(target.Target):
    """Gets the kernels of AVX-512, whose vectors LLVM splits into those of this processor."""

    vector_bytes = 64
    permute_intrinsic = byte_permute_intrinsic = None

    def dot_intrinsic(self, *dot):
        return None

    def prefers_dot(self, *dot):
        return True


def plan_for_another(backend, monkeypatch):
    """A CPU of many cores and wide vectors, or a GPU so small that small shapes fill it."""
    monkeypatch.setattr(program, "_programs", Cache())
    if backend.uses_triton:
        from steelkit._backends.cuda import hardware

        gpu = dataclasses.replace(hardware.describe(0), sm_count=2)
        monkeypatch.setattr(hardware, "describe", lambda ordinal: gpu)
    else:
        here = target.host()
        # The features stand twice, so that the cache keeps these kernels apart.
        cpu = WithWideVectors(here.triple, here.cpu, f"{here.features},{here.features}", cores=32)
        monkeypatch.setattr(target, "host", lambda: cpu)
        # This only orders instructions, and needs each vector to fit a register.
        monkeypatch.setattr(tiles, "load_only_after", lambda vectors: None)
