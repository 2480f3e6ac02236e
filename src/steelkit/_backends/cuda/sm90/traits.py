"""How a program's warps, registers and shared memory are shared out. Planners choose a *crew*.

This needs no Gluon, so it can be imported with any Triton.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.hardware import REGISTER_FILE, WARP_THREADS

WARPGROUP_WARPS = tl.constexpr(4)
WARPGROUP_THREADS: int = WARPGROUP_WARPS.value * WARP_THREADS
PRODUCER_REGISTERS = tl.constexpr(40)  # of each thread in its group of four warps

_GROUPS = 3  # of four warps: two teams, and the feeder's
_REGISTER_STEP = 8


class GemmTraits(NamedTuple):
    down: int  # programs, one above the other: a pair shares its blocks of `b`
    across: int  # or side by side, and shares those of `a`
    teams: int
    layers: int
    stages: int
    block_size: int  # the depth that an entry of a list of live blocks stands for
    registers: int  # of a thread of the second team
    staged: int = 0  # slices of the result that each team can have on their way out
    slice_width: int = 0
    is_swapped: bool = False  # whether the kernel computes the result's transpose
    segmented_axis: str = ""


class AttentionTraits(NamedTuple):
    query_stages: int
    key_stages: int  # and as many of values
    staged: int  # slices of the result that each team can have on their way out


class GradientTraits(NamedTuple):
    swept_stages: int
    staged: int  # slices of its results that a team can have on their way out
    holds_rows: bool  # in registers, which halves the products' reads of shared memory


@triton.constexpr_function
def start_registers(residents=1):
    """Of each thread: the file, shared out evenly among the programs on a processor."""
    even = REGISTER_FILE // (residents * _GROUPS * WARPGROUP_THREADS)
    return even // _REGISTER_STEP * _REGISTER_STEP


@triton.constexpr_function
def consumer_registers(residents=1, of_feeder=PRODUCER_REGISTERS.value):
    """Of a thread of a team, once the feeder's group has given up most of its own."""
    even = (_GROUPS * start_registers(residents) - of_feeder) // (_GROUPS - 1)
    return even // _REGISTER_STEP * _REGISTER_STEP
