"""`quantize` and `from_pretrained`, with or without transformers."""

from typing import Any

from torch import nn

from steelkit._models import _HAS_TRANSFORMERS
from steelkit._models.quantized import conversion

if _HAS_TRANSFORMERS:
    from steelkit._models.quantized.transformers import modules, quantizer


def quantize(
    model: nn.Module, bits: Any, group_size: Any, mode: Any, precision: Any, skip: Any
) -> None:
    is_default = mode == "mxfp8" and bits == 4  # the signature's, which cannot depend on the mode
    format = conversion.checked_format("quantize", group_size, None if is_default else bits, mode)
    kind_of = modules.kind_of if _HAS_TRANSFORMERS else conversion.kind_of
    try:
        conversion.quantize(model, format, precision, skip, kind_of)
    finally:  # an interrupted call leaves a model that is partly quantized
        if _HAS_TRANSFORMERS:
            quantizer.attach(model)


def from_pretrained(name: Any, options: dict[str, Any]) -> Any:
    if not _HAS_TRANSFORMERS:
        raise ImportError("from_pretrained needs transformers; pip install --upgrade transformers")
    return quantizer.from_pretrained(name, options)
