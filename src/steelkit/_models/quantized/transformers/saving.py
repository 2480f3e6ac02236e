"""What `save_pretrained` writes for a quantized model."""

import statistics
from typing import Any

from torch import Tensor

from steelkit._models.quantized.packed import Format
from steelkit._models.quantized.transformers.placements import ARRAYS, Namer, placements, stem
from steelkit._models.quantized.weight import QuantizedWeight


def checkpoint_of(model: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Its tensors, and the `quantization` of its config."""
    state = model.state_dict(keep_vars=True)
    left_out = _tied_copies(model, state)
    for key in model._keys_to_ignore_on_save or ():
        left_out |= {key, *(f"{stem(key)}.{array}" for array in ARRAYS)}
    tensors: dict[str, Tensor] = {}
    formats, seen = {}, set()
    for key, placement in placements(model, Namer(model)).items():
        if key in left_out:
            continue
        # safetensors needs each tensor to have memory of its own.
        is_shared = id(state[key]) in seen or len(placement.names) > 1
        is_shared |= isinstance(state[key], QuantizedWeight)  # in a float layer that was tied to it
        seen.add(id(state[key]))
        for name, part in zip(placement.names, placement.split(state[key].detach()), strict=True):
            assert name not in tensors, name
            tensors[name] = part.clone() if is_shared else part.contiguous()
        path, _, leaf = key.rpartition(".")
        if leaf == "words":
            formats[stem(placement.names[0])] = model.get_submodule(path).format

    usual = statistics.mode([*formats.values()] or [Format(64, 4, "affine")])
    others = {name: format._asdict() for name, format in formats.items() if format != usual}
    return tensors, usual._asdict() | others


def _tied_copies(model: Any, state: dict[str, Tensor]) -> set[str]:
    """The keys that loading will tie to others."""
    pairs = [*model.all_tied_weights_keys.items()]
    pairs += [(f"{stem(x)}.{array}", f"{stem(y)}.{array}") for x, y in pairs for array in ARRAYS]
    return {copy for copy, source in pairs if copy in state and state[copy] is state.get(source)}
