"""The classes that `accelerate` and `quantize` give to modules."""

from typing import Any

from torch import nn

# Attributes of the subclasses that `accelerate` derives, which keep their base's name and file.
STOCK_CLASS, IS_WHOLE = "_steelkit_stock_class", "_steelkit_is_whole"


def stock_class(module: nn.Module) -> Any:
    """Its class, or the one that it had before."""
    bases = (x for x in type(module).__mro__ if not x.__module__.startswith("steelkit."))
    return vars(type(module)).get(STOCK_CLASS) or next(bases)
