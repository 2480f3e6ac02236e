"""Fusion: a few rules that shorten the list of a compiled program's Problems. There is no search.

A rule keeps every rounding, since a Graph gives and takes storage dtypes. Only a compiler's FMA can
join a multiply of one call to an add of the next.
"""

from steelkit import _debug
from steelkit._runtime.fusion.maps import join_maps
from steelkit._runtime.fusion.nodes import Memory, Node
from steelkit._runtime.fusion.repeats import without_repeats

__all__ = ["Memory", "Node", "fuse"]


def fuse(nodes: list[Node], memory: Memory) -> list[Node]:
    fused = join_maps(without_repeats(nodes, memory), memory)
    if _debug.enabled(_debug.PLANS):
        lines = "".join(f"\n  {node}" for node in fused)
        _debug.log(_debug.PLANS, f"fused {len(nodes)} problems into {len(fused)}:{lines}")
    return fused
