"""How many threads CPU kernels use."""

import contextlib
import math
import numbers
import os
from collections.abc import Callable
from pathlib import Path

MAX_THREADS = 1024

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # v2, then v1

_count: int | None = None
is_forked = False
listeners: list[Callable[[], None]] = []  # called after the count is set


def _note_fork() -> None:
    global is_forked
    is_forked = True


os.register_at_fork(after_in_child=_note_fork)


def count() -> int:
    global _count
    if _count is None:
        setting = os.environ.get("STEELKIT_NUM_THREADS") or str(usable_cores())
        _count = _checked("STEELKIT_NUM_THREADS", int(setting) if setting.isdecimal() else setting)
    return _count


def set_count(threads: int) -> None:
    global _count
    _count = _checked("set_num_threads", threads)
    for listener in listeners:
        listener()


def _checked(source: str, threads: object) -> int:
    if not isinstance(threads, numbers.Integral) or not 1 <= int(threads) <= MAX_THREADS:
        raise ValueError(f"{source}: got {threads!r}, but needs an integer from 1 to {MAX_THREADS}")
    return int(threads)


def usable_cores() -> int:
    """The cores that affinity allows, less any that a container's CPU quota could not feed."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1, MAX_THREADS]
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError):
            quota, period = " ".join((_CGROUP / name).read_text() for name in names).split()
            if quota.isdecimal():
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)
