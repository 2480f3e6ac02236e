"""Loaders, one for each format of a product's `b`. `interface.py` says what a loader provides."""

from steelkit._backends.cpu.loaders.interface import LoaderTraits
from steelkit._backends.cpu.loaders.packed import PackedTraits
from steelkit._backends.cpu.loaders.plain import PlainTraits
from steelkit._backends.cpu.loaders.scaled import ScaledTraits
from steelkit._ir.problems import ProductProblem


def traits_for(problem: ProductProblem) -> LoaderTraits:
    if packed := problem.b_format:
        block_size = problem.masks.block_size if problem.masks else 0
        return PackedTraits(packed.encoding, packed.along_k, block_size)
    return ScaledTraits(problem.scales.columns) if problem.scales else PlainTraits()
