"""Quantized models, and float models that must agree with them."""

import copy

import torch
from transformers.pytorch_utils import Conv1D

import steelkit as sk
from steelkit._models.quantized.layers import Matrices
from support.models import batch


def rounded(weights, **options):
    return sk.dequantize(*sk.quantize(weights.detach(), **options), **options, dtype=weights.dtype)


def on_rounded_weights(model, **options):
    """A float copy, with the weights that `quantize` should give it, in groups of 64."""
    model, weights = copy.deepcopy(model), {}
    output = getattr(model, "get_output_embeddings", lambda: None)()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding) or module is output:
            weights[module.weight] = False, {"bits": 8}
        elif isinstance(module, (torch.nn.Linear, Conv1D)):
            weights.setdefault(module.weight, (isinstance(module, Conv1D), options))
        elif isinstance(getattr(module, "gate_up_proj", None), torch.Tensor):
            is_transposed = getattr(module, "is_transposed", True)
            weights |= dict.fromkeys(
                (module.gate_up_proj, module.down_proj), (is_transposed, options)
            )
    for weight, (is_transposed, its_options) in weights.items():
        matrices = weight.data.mT if is_transposed else weight.data
        if matrices.shape[-1] % 64 == 0:
            matrices.copy_(rounded(matrices, **its_options))
    return model


def formats(model):
    """The bits, group size and mode of each quantized matrix."""
    held = {name: x for name, x in model.named_modules() if isinstance(x, Matrices)}
    return {name: (x.bits, x.group_size, x.mode) for name, x in held.items()}


def logits(model, padded=True):
    inputs = batch(padded)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    torch.manual_seed(0)
    with torch.no_grad():
        return model(**inputs, use_cache=False).logits


def size_of(model):
    return sum(x.nbytes for x in (*model.parameters(), *model.buffers()))
