"""STEELKIT_DEBUG: 1 prints each plan and each compile, 2 the generated source as well."""

import os
import sys

PLANS = 1
SOURCE = 2


def enabled(level: int) -> bool:
    setting = os.environ.get("STEELKIT_DEBUG") or "0"
    if not setting.isdecimal():
        raise ValueError(f"STEELKIT_DEBUG is {setting!r}; set it to 0, 1 or 2")
    return int(setting) >= level


def log(level: int, message: object) -> None:
    if enabled(level):
        print(f"steelkit: {message}", file=sys.stderr)
