"""`steelkit bench`: each case is checked against float64, then timed beside its peers.

`cases` lists the shapes, and `trials` turns each into steelkit's call and its `contenders`.
`measure` checks the answer, has the device's arena time them all, and makes a row of the `report`.
"""

import gc
from collections.abc import Sequence

from rich.console import Console
from rich.progress import Progress

from steelkit._bench.arenas import Arena, CpuArena
from steelkit._bench.cases import CASES
from steelkit._bench.cases.drawn import drawn_cases
from steelkit._bench.cases.groups import Case
from steelkit._bench.cuda_arena import CudaArena
from steelkit._bench.measure import measure
from steelkit._bench.report import Report

_DRAWN_STINT_SECONDS = 0.005


def run(device: str, families: Sequence[str], quick: bool) -> Report:
    arena = (CudaArena if device == "cuda" else CpuArena)(quick)
    cases = [c for c in CASES[device] if c.family in families and (c.is_quick or not quick)]
    return _measure_all(arena, cases)


def run_drawn(device: str, families: Sequence[str], count: int, seed: int) -> Report:
    arena = CudaArena(True) if device == "cuda" else CpuArena(True, _DRAWN_STINT_SECONDS)
    return _measure_all(arena, drawn_cases(count, seed, families))


def _measure_all(arena: Arena, cases: Sequence[Case]) -> Report:
    rows = []
    # The bar is not redrawn while timing, which would take a core.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        bar = progress.add_task("measuring")
        for case in progress.track(cases, task_id=bar):
            trial = case.build(arena)
            progress.update(bar, description=trial.label, refresh=True)
            if not progress.console.is_terminal:
                progress.console.print(f"measuring {trial.label}", highlight=False)
            rows.append(measure(arena, case, trial))
            del trial
            gc.collect()  # a model and its compiled step refer to each other, and fill the memory
    return Report(arena.machine, arena.versions, arena.roofline.measured(), rows)
