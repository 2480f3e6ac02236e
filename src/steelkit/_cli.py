"""The `steelkit` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from steelkit import __version__, _cache, _info, _threads
from steelkit._extras import require

FAMILIES = (
    "model",
    "gemm",
    "masked",
    "quantized",
    "experts",
    "attention",
    "scan",
    "recurrent",
    "reduce",
    "rows",
    "folded",
    "training",
    "serving",
    "shapes",
    "host",
)

_STANDARD_OUTPUT = Path("-")
_CHART_SUFFIXES = (".svg", ".png", ".pdf")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        _threads.count()  # which checks STEELKIT_NUM_THREADS
        if options.run is _bench:
            _prepare_bench(options)
    except (ModuleNotFoundError, ValueError) as error:
        parser.error(str(error))
    status: int = options.run(options)
    return status


def _prepare_bench(options: argparse.Namespace) -> None:
    """Choose the device. What cannot work is refused now, and not after minutes of measuring."""
    if options.drawn is not None and options.drawn < 1:
        raise ValueError(f"--drawn needs at least 1 case, got {options.drawn}")
    if options.seed is not None and not options.drawn:
        raise ValueError("--seed needs --drawn")
    if options.drawn and {*(options.family or FAMILIES)} <= {
        "model",
        "recurrent",
        "shapes",
        "host",
    }:
        raise ValueError("--drawn has no cases in the families model, recurrent, shapes and host")
    if options.plot:
        require("bench", "matplotlib")
    if options.device != "cpu":
        obstacle = _info.why_no_gpus() or _info.gpus()[0].obstacle or _why_no_cuda_tensors()
        if obstacle and options.device == "cuda":
            raise ValueError(f"--device cuda: {obstacle}")
        options.device = "cpu" if obstacle else "cuda"


def _why_no_cuda_tensors() -> str | None:
    """The GPU's benchmark runs on PyTorch's tensors."""
    try:
        require("cuda", "torch")
    except ModuleNotFoundError as error:
        return str(error)
    import torch

    return None if torch.cuda.is_available() else f"PyTorch {torch.__version__} sees no GPU"


def _bench(options: argparse.Namespace) -> int:
    from steelkit._bench import run, run_drawn

    families = options.family or FAMILIES
    if options.drawn:
        report = run_drawn(options.device, families, options.drawn, options.seed or 0)
    else:
        report = run(options.device, families, options.quick)
    if options.json == _STANDARD_OUTPUT:
        print(report.to_json(), end="")
    else:
        (report.print_spread if options.drawn else report.print)(sys.stdout)
        if options.json:
            options.json.write_text(report.to_json())
    if options.plot:
        from steelkit._bench.chart import plot

        plot(report, options.plot)
    return 1 if any(row.is_right is False for row in report.rows) else 0


def _print_info(options: argparse.Namespace) -> int:
    print("".join(f"{label:16}{value}\n" for label, value in _info.facts()), end="")
    return 0


def _clear_cache(options: argparse.Namespace) -> int:
    try:
        removed = _cache.clear()
    except OSError as error:
        print(f"steelkit: cannot remove {error.filename}: {error.strerror}", file=sys.stderr)
        return 1
    print(f"Removed {_info.amount(removed)}, from {_cache.directory()}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="steelkit")
    parser.add_argument("--version", action="version", version=f"steelkit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "check the kernels against float64, and time them beside the installed peers"
    bench = commands.add_parser("bench", help=summary, description=summary)
    bench.set_defaults(run=_bench)
    cases = bench.add_mutually_exclusive_group()
    cases.add_argument("--quick", action="store_true", help="a few cases, in under a minute")
    meaning = "N cases of random shapes, layouts and dtypes; shows the spread and the worst"
    cases.add_argument("--drawn", type=int, metavar="N", help=meaning)
    bench.add_argument("--seed", type=int, metavar="S", help="of the drawn cases; 0 by default")
    bench.add_argument("--device", choices=("cpu", "cuda"), help="by default, the best present")
    bench.add_argument("--family", choices=FAMILIES, action="append", help="may be repeated")
    for flag, default, kind, meaning in (
        (
            "--json",
            _STANDARD_OUTPUT,
            _new_file,
            "save the results; with no FILE, print them in place of the table",
        ),
        ("--plot", Path("bench.svg"), _new_chart, "draw a chart; with no FILE, in bench.svg"),
    ):
        bench.add_argument(flag, nargs="?", const=default, type=kind, metavar="FILE", help=meaning)

    summary = "show the devices, the kernels that each gets, the versions and the cache"
    commands.add_parser("info", help=summary, description=summary).set_defaults(run=_print_info)

    summary = "remove the kernels that are cached on disk, and no other file"
    cache = commands.add_parser("cache", help=f"`cache clear`: {summary}", description=summary)
    cache.set_defaults(run=_clear_cache)
    cache.add_argument("action", choices=("clear",))
    return parser


def _new_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in an existing folder")
    return path


def _new_chart(text: str) -> Path:
    path = _new_file(text)
    if path.suffix.lower() not in _CHART_SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text} must end in one of {', '.join(_CHART_SUFFIXES)}")
    return path
