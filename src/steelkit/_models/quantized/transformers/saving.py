"""What `save_pretrained` writes for a quantized model."""

from collections import Counter
from typing import Any

from torch import Tensor

from steelkit._ir.formats import MODES
from steelkit._models.quantized.packed import Format
from steelkit._models.quantized.transformers.placements import ARRAYS, Namer, placements, stem


def checkpoint_of(model: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Its tensors, and the `quantization` of its config."""
    state = model.state_dict(keep_vars=True)
    left_out = _tied_copies(model, state)
    for key in model._keys_to_ignore_on_save or ():
        left_out |= {key, *(f"{stem(key)}.{array}" for array in ARRAYS)}
    tensors: dict[str, Tensor] = {}
    formats, sizes, seen = {}, Counter[Format](), set()
    for key, placement in placements(model, Namer(model)).items():
        if key in left_out:
            continue
        # safetensors refuses tensors that share their memory.
        is_shared = id(state[key]) in seen or len(placement.names) > 1
        seen.add(id(state[key]))
        for name, part in zip(placement.names, placement.split(state[key].detach()), strict=True):
            assert name not in tensors, name
            tensors[name] = part.clone() if is_shared else part.contiguous()
        path, _, leaf = key.rpartition(".")
        if leaf == "words":
            formats[stem(placement.names[0])] = format = model.get_submodule(path).format
            sizes[format] += 1

    affine = MODES["affine"]
    usual = max(
        sizes, key=sizes.__getitem__, default=Format(affine.group_size, affine.bits, "affine")
    )
    others = {name: format._asdict() for name, format in formats.items() if format != usual}
    return tensors, usual._asdict() | others


def _tied_copies(model: Any, state: dict[str, Tensor]) -> set[str]:
    """The keys that loading will tie to others."""
    pairs = [*model.all_tied_weights_keys.items()]
    pairs += [(f"{stem(x)}.{array}", f"{stem(y)}.{array}") for x, y in pairs for array in ARRAYS]
    return {copy for copy, source in pairs if copy in state and state[copy] is state.get(source)}
