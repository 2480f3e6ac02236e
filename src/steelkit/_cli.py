"""The `steelkit` command."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

FAMILIES = ("gemm", "masked", "attention", "scan", "reduce", "training", "host")

_STANDARD_OUTPUT = Path("-")
_CHART_SUFFIXES = (".svg", ".png", ".pdf")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    needed = ["rich", "threadpoolctl", *(["matplotlib"] if options.plot else [])]
    if not all(map(importlib.util.find_spec, needed)):
        parser.error('bench needs an extra; in the checkout, run: pip install ".[bench]"')
    from steelkit._bench import run
    from steelkit._bench.cuda_arena import has_gpu

    if options.device == "cuda" and not has_gpu():
        parser.error('--device cuda needs an NVIDIA GPU and the extra: pip install ".[cuda]"')
    if options.plot and options.plot.suffix.lower() not in _CHART_SUFFIXES:
        parser.error(f"--plot takes a file that ends in one of {', '.join(_CHART_SUFFIXES)}")

    device = options.device or ("cuda" if has_gpu() else "cpu")
    report = run(device, options.family or FAMILIES, options.quick)
    if options.json == _STANDARD_OUTPUT:
        print(report.to_json(), end="")
    else:
        report.print(sys.stdout)
        if options.json:
            options.json.write_text(report.to_json())
    if options.plot:
        from steelkit._bench.chart import plot

        plot(report, options.plot)
    return 1 if any(row.is_right is False for row in report.rows) else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="steelkit")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "check the kernels against float64, and time them beside the installed peers"
    bench = commands.add_parser("bench", help=summary, description=summary)
    bench.add_argument("--quick", action="store_true", help="a few cases, in under a minute")
    bench.add_argument("--device", choices=("cpu", "cuda"), help="by default, the best present")
    bench.add_argument("--family", choices=FAMILIES, action="append", help="may be repeated")
    for flag, default, meaning in (
        (
            "--json",
            _STANDARD_OUTPUT,
            "save the results; with no FILE, print them in place of the table",
        ),
        ("--plot", Path("bench.svg"), "draw a chart; with no FILE, in bench.svg"),
    ):
        bench.add_argument(
            flag, nargs="?", const=default, type=_new_file, metavar="FILE", help=meaning
        )
    return parser


def _new_file(text: str) -> Path:
    """Checked now, and not after minutes of measuring."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in an existing folder")
    return path
