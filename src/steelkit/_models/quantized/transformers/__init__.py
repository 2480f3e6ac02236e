"""Quantized models of transformers. Importing this registers steelkit as a quantization method."""

from transformers.quantizers.auto import register_quantization_config, register_quantizer

from steelkit._models.quantized.transformers.quantizer import NAME, Quantizer, Settings

register_quantization_config(NAME)(Settings)
register_quantizer(NAME)(Quantizer)
