"""Making small products take the paths of those that are too large to store."""

from steelkit._ir.problems import products
from steelkit._runtime import program
from steelkit._runtime.cache import Cache


def with_small_chunks(monkeypatch, elements):
    monkeypatch.setattr(products, "_CHUNK_ELEMENTS", (elements, elements))
    monkeypatch.setattr(program, "_programs", Cache())
