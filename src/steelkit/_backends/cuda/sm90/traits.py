"""Kernel traits: how a program's warps, registers and shared memory are shared out.

Planners choose them. This module needs no Gluon, so it can be imported with any Triton.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from steelkit._backends.cuda.hardware import REGISTER_FILE, WARP_THREADS

WARPGROUP_WARPS = tl.constexpr(4)
WARPGROUP_THREADS: int = WARPGROUP_WARPS.value * WARP_THREADS
PRODUCER_REGISTERS = tl.constexpr(40)  # of each thread in the producer's warpgroup
SLAB_COLUMNS = tl.constexpr(64)  # halves in a cache line

_WARPGROUPS = 3  # two consumers and the producer's
_REGISTER_STEP = 8
_MOST_WIDTHS = 8  # of one kernel: ptxas takes 0.1 s for each, and longer if there are more


class GemmTraits(NamedTuple):
    cluster_m: int  # 2 for programs one above the other, which share their blocks of `b`
    cluster_n: int  # 2 for programs side by side, which share those of `a`
    cluster_size: int  # the product of the two
    consumers: int  # warpgroups
    consumers_per_tile: int  # 2 if they cooperate; 1 if each takes its own tiles
    stages: int
    registers: int  # of a consumer's thread
    a_transposed: bool = False
    b_transposed: bool = False
    width_step: int = 0  # between the `tile_widths`; 0 if a tile always has the widest
    splits_k: bool = False  # whether the last batch axis counts the splits of K
    staged: int = 0  # slices of the result that each consumer can stage for TMA stores
    is_swapped: bool = False  # whether those stores transpose the result
    accumulates: bool = False  # whether they add it to what memory holds
    requests_late: bool = False  # whether the mainloop leaves no registers for epilogue operands
    factor_words: tuple[int, ...] = ()  # in a stage, of each of the loader's factors


class AttentionTraits(NamedTuple):
    query_stages: int
    key_stages: int  # and as many of values
    staged: int  # slices of the result that each consumer can stage for TMA stores


class GatherTraits(NamedTuple):
    keys: int  # of a block
    key_slabs: int
    value_slabs: int
    query_stages: int
    stages: int  # of keys and values together
    float8: object  # their dtype, if they must be converted
    float8_stages: int
    adders: int
    registers: tuple[int, ...]  # of the producer, adders and converter; the scorer has the rest
    may_share: bool  # whether the values are the keys' first columns, if they start at one address
    waits_late: bool = False  # whether only the producer waits, once it has found its first rows


class GradientTraits(NamedTuple):
    swept_stages: int
    staged: int  # slices of its results that a consumer can stage for TMA stores
    holds_rows: bool  # in registers, which halves the products' reads of shared memory


@triton.constexpr_function
def tile_widths(widest, step):
    return range(widest, 0, -step)[:_MOST_WIDTHS]


@triton.constexpr_function
def start_registers(residents=1, warpgroups=_WARPGROUPS):
    """Of each thread: the register file, shared out evenly among the programs on an SM."""
    even = REGISTER_FILE // (residents * warpgroups * WARPGROUP_THREADS)
    return even // _REGISTER_STEP * _REGISTER_STEP


@triton.constexpr_function
def consumer_registers(residents=1, of_producer=PRODUCER_REGISTERS.value):
    """Of a consumer's thread, once the producer's warpgroup has given up most of its own."""
    even = (_WARPGROUPS * start_registers(residents) - of_producer) // (_WARPGROUPS - 1)
    return even // _REGISTER_STEP * _REGISTER_STEP
