"""Where each tensor of a model lies in a checkpoint, under mlx-lm's names and in its layouts."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.pytorch_utils import Conv1D

from steelkit._models.quantized.experts import QuantizedExperts, Stack
from steelkit._models.quantized.layers import Matrices
from steelkit._models.quantized.transformers.dialects import dialect_of
from steelkit._models.quantized.transformers.modules import kind_of

_STACKS = {"gates": "gate_proj", "ups": "up_proj", "downs": "down_proj"}
ARRAYS = ("words", "scales", "biases", "global_scale")


class Placement(NamedTuple):
    """Of one entry of a state dict."""

    names: tuple[str, ...]
    split: Callable[[Tensor], Sequence[Tensor]] = lambda tensor: [tensor]
    join: Callable[..., Tensor] = lambda tensor: tensor
    is_wider: bool = False  # whether it may be stored with more bits, which `join` needs


def stem(weight: str) -> str:
    """The name of a matrix in config.json, from that of its weight."""
    return weight.removesuffix(".weight")


class Namer:
    """The names that a model's authors gave its tensors, changed as mlx-lm changes them."""

    def __init__(self, model: Any, prefix: str = "", stored_prefix: str = "") -> None:
        conversions = get_model_conversion_mapping(model, add_legacy=False)[::-1]
        self._renamings = [x.reverse_transform() for x in conversions if type(x) is WeightRenaming]
        self._prefixes, self.dialect = (prefix, stored_prefix), dialect_of(model.config)

    def __call__(self, key: str) -> str:
        if key.startswith(self._prefixes[0]):
            key = key.replace(*self._prefixes, 1)
        for renaming in self._renamings:
            key, _ = renaming.rename_source_key(key)
        for pattern, replacement in self.dialect.renamings.items():
            key = re.sub(pattern, replacement, key)
        return key

    def of_matrix(self, module: str, stack: str = "", part: str = "weight") -> str:
        """For a layer, or for a stack of a module of experts."""
        if stack:
            module = f"{re.sub(r'experts$', 'switch_mlp', module)}.{_STACKS[stack]}"
        return self(f"{module}.{part}")


def placements(model: Any, name: Namer) -> dict[str, Placement]:
    """By the keys of its state dict."""
    return {key: _placement(model, key, name) for key in model.state_dict()}


def _placement(model: Any, key: str, name: Namer) -> Placement:
    path, _, leaf = key.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(module, Matrices):
        owner, _, stack = path.rpartition(".") if isinstance(module, Stack) else (path, "", "")
        if leaf not in ARRAYS:
            return Placement((name.of_matrix(owner, stack, leaf),))
        weight = name.of_matrix(owner, stack)
        if leaf != "words":
            return Placement((f"{stem(weight)}.{leaf}",))
        return Placement((weight,), lambda x: [x.view(torch.uint32)], lambda x: x.view(torch.int32))

    kind = kind_of(module)
    if kind and issubclass(kind, QuantizedExperts):
        layout = kind.layout(module)
        for part, parameters in (("weight", layout.weights), ("bias", layout.biases)):
            if leaf in parameters:
                names = tuple(name.of_matrix(path, stack, part) for stack in parameters[leaf])
                return Placement(
                    names, functools.partial(layout.parts, count=len(names)), layout.joined
                )

    names = (name(key),)
    is_moved = isinstance(module, (Conv1D, nn.Conv1d, nn.Conv2d, nn.Conv3d))
    if leaf == "weight" and is_moved and name.dialect.moves_channels:
        # In MLX the inputs are the last axis.
        axis = 0 if isinstance(module, Conv1D) else 1
        return Placement(names, lambda x: [x.movedim(axis, -1)], lambda x: x.movedim(-1, axis))
    if re.search(name.dialect.shifted_norms, names[0]):
        return Placement(names, lambda x: [_widened(x) + 1], lambda x: x - 1, is_wider=True)
    return Placement(names)


def _widened(gain: Tensor) -> Tensor:
    """In a half, adding 1 would round a small gain away."""
    return gain.to(torch.promote_types(gain.dtype, torch.float32))


def of_latent_attention(model: Any, key: str, name: Namer) -> Placement | None:
    """mlx-lm reads `kv_b_proj`, but writes each head's keys, transposed, and values apart."""
    path = key.removesuffix(".kv_b_proj.weight")
    if path == key:
        return None
    config = model.config.get_text_config()
    heads, key_dim = config.num_attention_heads, config.qk_nope_head_dim

    def split(weight: Tensor) -> list[Tensor]:
        by_head = torch.unflatten(weight, 0, (heads, -1))
        return [by_head[:, :key_dim].mT, by_head[:, key_dim:]]

    def join(keys: Tensor, values: Tensor) -> Tensor:
        return torch.cat((keys.mT, values), 1).flatten(0, 1)

    names = name(f"{path}.embed_q.weight"), name(f"{path}.unembed_out.weight")
    return Placement(names, split, join)
