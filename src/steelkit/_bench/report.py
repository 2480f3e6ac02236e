"""What a benchmark found, as a table and as JSON."""

import dataclasses
import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TextIO

from rich.console import Console
from rich.markup import escape
from rich.table import Table

_COLUMNS = "case", "check", "first call", "time", "rate", "roofline", "speed-up", "peers"
_QUANTILES = {"least": 0, "5%": 0.05, "25%": 0.25, "median": 0.5, "75%": 0.75, "greatest": 1}
_FAIR, _CLIFF, _CLIFF_SECONDS = 0.8, 0.6, 20e-6
_WORST_ROWS = 20


@dataclass(frozen=True)
class Peer:
    name: str
    seconds: float
    speed_up: float  # ours over it


@dataclass(frozen=True)
class Row:
    family: str
    group: str
    label: str
    is_right: bool | None  # None where there is no answer to check
    first_call_seconds: float  # with compiling or loading the kernel
    seconds: float
    rate: float
    unit: str
    roofline_share: float | None
    peers: list[Peer]  # the fastest first
    failed_peers: dict[str, str]  # with the reasons


@dataclass(frozen=True)
class Report:
    machine: str
    versions: dict[str, str]
    roofline: dict[str, float]
    rows: list[Row]

    @property
    def heading(self) -> str:
        return f"{self.machine}; " + ", ".join(map(" ".join, self.versions.items()))

    def groups(self) -> dict[str, list[Row]]:
        """Those of one family stand together, in whatever order they were measured."""
        families, groups = [row.family for row in self.rows], defaultdict(list)
        for row in sorted(self.rows, key=lambda row: families.index(row.family)):
            groups[row.group].append(row)
        return groups

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1) + "\n"

    def print(self, stream: TextIO) -> None:
        table = Table(*_COLUMNS, box=None)
        for group, rows in self.groups().items():
            for row in rows:
                table.add_row(*_cells(row))
            if len(found := speed_ups(rows)) > 1:
                mean = f"{statistics.geometric_mean(found):.2f}x"
                table.add_row(f"{group}: geometric mean", *[""] * 5, mean, style="bold")
        self._print(stream, table)

    def print_spread(self, stream: TextIO) -> None:
        """For drawn cases: how the speed-ups are spread, and the rows that are wrong or slowest."""
        spread = Table("family", "cases", *_QUANTILES, f"at {_FAIR}x", "cliffs", box=None)
        for group, rows in [*self.groups().items(), ("all", self.rows)]:
            if ratios := sorted(speed_ups(rows)):
                cuts = (f"{ratios[round(x * (len(ratios) - 1))]:.2f}x" for x in _QUANTILES.values())
                fair = f"{sum(x >= _FAIR for x in ratios) / len(ratios):.1%}"
                spread.add_row(group, str(len(ratios)), *cuts, fair, str(sum(map(_is_cliff, rows))))
        ranked = sorted(self.rows, key=lambda row: (not _is_cliff(row), speed_ups([row]) or [1.0]))
        worst = Table(*_COLUMNS, box=None)
        for place, row in enumerate(ranked):
            if place < _WORST_ROWS or row.is_right is False:
                worst.add_row(*_cells(row))
        behind = _duration(_CLIFF_SECONDS)
        self._print(stream, spread, f"a cliff is under {_CLIFF}x and {behind} behind", worst)

    def _print(self, stream: TextIO, *parts: Table | str) -> None:
        console = Console(file=stream, width=None if stream.isatty() else 220, highlight=False)
        ceilings = ", ".join(_with_prefix(rate, unit) for unit, rate in self.roofline.items())
        console.print(escape(self.heading), f"roofline: {ceilings}", *parts, sep="\n")
        for row in self.rows:
            for name, reason in row.failed_peers.items():
                console.print(escape(f"{name} could not run {row.label}: {reason}"))


def speed_ups(rows: Sequence[Row]) -> list[float]:
    """Over each row's fastest peer."""
    return [row.peers[0].speed_up for row in rows if row.peers]


def _is_cliff(row: Row) -> bool:
    fastest = row.peers[:1]
    return any(x.speed_up < _CLIFF and row.seconds - x.seconds > _CLIFF_SECONDS for x in fastest)


def _cells(row: Row) -> list[str]:
    on_host = row.roofline_share is None
    return [
        row.label,
        {True: "[green]ok", False: "[red]WRONG", None: ""}[row.is_right],
        "" if row.is_right is None else f"{row.first_call_seconds:.2f} s",
        _duration(row.seconds),
        "" if on_host else _with_prefix(row.rate, row.unit),
        "" if on_host else f"{row.roofline_share:.0%}",
        f"{row.peers[0].speed_up:.2f}x" if row.peers else "",
        ", ".join(f"{peer.name} {_duration(peer.seconds)}" for peer in row.peers),
    ]


def _duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e6:.3g} µs" if seconds < 9.995e-4 else f"{seconds * 1e3:.3g} ms"


def _with_prefix(rate: float, unit: str) -> str:
    """A unit may begin with a dtype."""
    prefix, scale = ("T", 1e12) if rate >= 9.995e11 else ("G", 1e9)
    *dtype, unit = unit.split()
    return " ".join([f"{rate / scale:.3g}", prefix + unit, *dtype])
