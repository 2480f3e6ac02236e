"""A Report as a chart: a line for each group, and a dot for each case."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from steelkit._bench.report import Report, speed_ups

_DOT, _RULE = "#2b6cb0", "#555555"


def plot(report: Report, path: Path) -> None:
    groups = {name: rows for name, rows in report.groups().items() if speed_ups(rows)}
    figure = Figure((10, 1.3 + 0.27 * len(groups)), layout="constrained")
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
        axes.axvline(1, color=_RULE, linewidth=0.8)
        axes.grid(axis="y", color="#eeeeee")
        axes.set_axisbelow(True)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
    caption = f"A dot for each case, and their geometric mean. {report.heading}"
    figure.supxlabel(caption, fontsize="x-small", color=_RULE)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=150)


def _strip(axes: Any, line: int, values: Sequence[float], form: str) -> None:
    if values:
        axes.scatter(values, [line] * len(values), s=22, color=_DOT, alpha=0.55, linewidths=0)
        mean = form.format(statistics.geometric_mean(values))
        axes.text(1.01, line, mean, transform=axes.get_yaxis_transform(), va="center")
