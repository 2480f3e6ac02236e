"""The `steelkit` command."""

import argparse
import importlib.util
from collections.abc import Sequence

FAMILIES = ("gemm", "masked", "attention", "scan", "reduce")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="steelkit")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "check the kernels against float64, and time them beside NumPy and PyTorch"
    bench = commands.add_parser("bench", help=summary, description=summary)
    bench.add_argument("--quick", action="store_true", help="a few cases, in under a minute")
    bench.add_argument("--device", choices=("cpu", "cuda"), help="by default, the best present")
    bench.add_argument("--family", choices=FAMILIES, action="append", help="may be repeated")
    options = parser.parse_args(arguments)

    if not all(importlib.util.find_spec(name) for name in ("rich", "threadpoolctl")):
        parser.error('bench needs an extra; in the checkout, run: pip install ".[bench]"')
    from steelkit._bench import run
    from steelkit._bench.arenas import has_gpu

    if options.device == "cuda" and not has_gpu():
        parser.error('--device cuda needs an NVIDIA GPU and the extra: pip install ".[cuda]"')
    device = options.device or ("cuda" if has_gpu() else "cpu")
    return 0 if run(device, options.family or FAMILIES, options.quick) else 1
