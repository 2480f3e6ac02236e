"""`steelkit bench`: each case is checked against float64, then timed beside its peers."""

import operator
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from rich.table import Table

from steelkit._bench.arenas import Arena, CpuArena, CudaArena
from steelkit._bench.cases import CASES
from steelkit._bench.trials import Trial
from steelkit._dtypes import parse_dtype

OURS = "steelkit"

# Relative to an element's size plus the typical one's: two roundings to a half, or float32's
# rounding over sums of some thousands of terms.
_TOLERANCES = {16: 2.0**-5, 32: 1e-4, 64: 1e-12}


class Outcome(NamedTuple):
    is_right: bool
    first_call: float  # seconds, with compiling or loading the kernel
    seconds: dict[str, list[float]]  # of each round


def run(device: str, families: Sequence[str], quick: bool) -> bool:
    """Print the table, and tell whether every answer was right."""
    arena = (CudaArena if device == "cuda" else CpuArena)(quick)
    cases = [c for c in CASES[device] if c.family in families and (c.is_quick or not quick)]
    table = Table("case", "check", "first call", OURS, "rate", "speed-up over peers", box=None)
    all_right = True
    # The bar is not redrawn while timing, which would take a core.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        bar = progress.add_task("measuring")
        for case in progress.track(cases, task_id=bar):
            trial = case.build(arena)
            progress.update(bar, description=trial.label, refresh=True)
            if not progress.console.is_terminal:
                progress.console.print(f"measuring {trial.label}", highlight=False)
            outcome = _measure(arena, trial)
            all_right &= outcome.is_right
            table.add_row(*_cells(trial, outcome))
    console = Console(width=None if sys.stdout.isatty() else 160)
    console.print(escape(arena.describe()), table)
    return all_right


def _measure(arena: Arena, trial: Trial) -> Outcome:
    started = time.perf_counter()
    result = trial.ours()
    first_call = time.perf_counter() - started
    is_right = _agrees(arena.widen(result), trial.reference(), parse_dtype(result.dtype).bits)
    return Outcome(is_right, first_call, arena.race({OURS: trial.ours, **trial.peers}))


def _agrees(result: Any, reference: Any, bits: int) -> bool:
    # A row's errors follow its own size: causal attention's first rows are far above the typical.
    squares = reference.reshape(reference.shape or 1) ** 2
    typical = (squares.mean() + squares.mean(-1)[..., None]) ** 0.5
    allowed = _TOLERANCES[bits] * (abs(reference) + typical)
    return result.shape == reference.shape and bool((abs(result - reference) <= allowed).all())


def _cells(trial: Trial, outcome: Outcome) -> list[str]:
    ours = statistics.median(outcome.seconds[OURS])
    # Round by round, so that a machine whose speed drifts slows both sides of each ratio.
    speed_ups = sorted(
        (
            statistics.median(map(operator.truediv, outcome.seconds[peer], outcome.seconds[OURS])),
            peer,
        )
        for peer in trial.peers
    )
    rate = trial.work / ours
    prefix, scale = ("T", 1e12) if rate >= 1e12 else ("G", 1e9)
    return [
        trial.label,
        "[green]ok" if outcome.is_right else "[red]WRONG",
        f"{outcome.first_call:.2f} s",
        f"{ours * 1e3:.3g} ms",
        f"{rate / scale:.3g} {prefix}{trial.unit}/s",
        ", ".join(f"{ratio:.2f}x {peer}" for ratio, peer in speed_ups),
    ]
