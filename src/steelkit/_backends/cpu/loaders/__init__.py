"""Loaders, one for each format of a product's `b`. `interface.py` says what a loader provides."""

from steelkit._backends.cpu.loaders.affine import AffineTraits
from steelkit._backends.cpu.loaders.interface import LoaderTraits
from steelkit._backends.cpu.loaders.plain import PlainTraits
from steelkit._ir.formats import Affine, Format


def traits_for(b_format: Format | None, block_size: int) -> LoaderTraits:
    """`block_size` is that of the blocks that the schedule may skip, or 0 if it skips none."""
    match b_format:
        case None:
            return PlainTraits()
        case Affine(bits, group_size, along_k):
            return AffineTraits(bits, group_size, along_k, block_size)
