"""The shapes that are measured. Odd sizes stand beside round ones, to keep the tuning honest."""

from steelkit._bench.cases import cpu, cuda

CASES = {"cpu": cpu.CASES, "cuda": cuda.CASES}
