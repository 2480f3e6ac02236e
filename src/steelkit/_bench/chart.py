"""A Report as a chart: a band for each family, a line for each group, and a dot for each case."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from steelkit._bench.report import Report, speed_ups

_DOT, _RULE, _GRID, _BAND = "#2b6cb0", "#555555", "#e2e2e2", "#f4f6f9"


def plot(report: Report, path: Path) -> None:
    groups = {name: rows for name, rows in report.groups().items() if speed_ups(rows)}
    figure = Figure((10, 1.5 + 0.25 * len(groups)), layout="constrained")
    ratios, shares = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for line, rows in enumerate(groups.values()):
        _strip(ratios, line, speed_ups(rows), "{:.2f}x")
        _strip(shares, line, [row.roofline_share for row in rows if row.roofline_share], "{:.0%}")

    ratios.set(title="Speed-up over the fastest peer", ylim=(len(groups) - 0.5, -0.5))
    ratios.set_yticks(range(len(groups)), groups)
    ratios.set_xscale("log", base=2)
    ratios.xaxis.set(major_formatter="{x:g}x", minor_locator=NullLocator())
    shares.set(xlim=(0, None), title="Share of the measured roofline")
    shares.xaxis.set_major_formatter(PercentFormatter(1))
    for axes in (ratios, shares):
        _shade_every_other(axes, [rows[0].family for rows in groups.values()])
        axes.axvline(1, color=_RULE, linewidth=0.8)
        axes.grid(axis="y", color=_GRID)
        axes.set_axisbelow(True)
        axes.tick_params(axis="y", length=0)
        axes.tick_params(axis="x", labeltop=True)  # a whole run is taller than a screen
        axes.spines[["top", "right", "left"]].set_visible(False)
    caption = f"A dot for each case, and their geometric mean. {report.heading}"
    figure.supxlabel(caption, fontsize="x-small", color=_RULE)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=150)


def _shade_every_other(axes: Any, families: Sequence[str]) -> None:
    """`families` has the family of each line."""
    heights = (len([*lines]) for _, lines in itertools.groupby(families))
    edges = [*itertools.accumulate(heights, initial=-0.5)]
    for top, bottom in zip(edges[::2], edges[1::2], strict=False):
        axes.axhspan(top, bottom, color=_BAND, linewidth=0, zorder=0)


def _strip(axes: Any, line: int, values: Sequence[float], form: str) -> None:
    if values:
        axes.scatter(values, [line] * len(values), s=22, color=_DOT, alpha=0.55, linewidths=0)
        mean = form.format(statistics.geometric_mean(values))
        axes.text(1.01, line, mean, transform=axes.get_yaxis_transform(), va="center")
