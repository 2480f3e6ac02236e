"""Fitting a model that has no weights yet to a quantized checkpoint, which is checked on the way.

transformers then loads the tensors itself. It would only warn of one that is missing, and draw it
at random, so a checkpoint that does not fit its config is refused here.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter

from steelkit._models.quantized import conversion
from steelkit._models.quantized.layers import QuantizedLayer
from steelkit._models.quantized.packed import Format, Packed
from steelkit._models.quantized.transformers.modules import kind_of
from steelkit._models.quantized.transformers.placements import (
    ARRAYS,
    Namer,
    Placement,
    of_latent_attention,
    placements,
    stem,
)

FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_CODES = {torch.int32: "U32", torch.uint8: "U8"}


class Header(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


def read_headers(files: Sequence[str]) -> dict[str, Header]:
    headers: dict[str, Header] = {}
    for file in files:
        try:
            with safe_open(file, "pt") as opened:
                slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
                headers |= {n: Header(x.get_dtype(), (*x.get_shape(),)) for n, x in slices.items()}
        except (SafetensorError, FileNotFoundError) as error:
            raise ValueError(
                f"from_pretrained: {file} is missing, truncated or not safetensors ({error}); "
                "download or save the checkpoint again"
            ) from None
    return headers


def refuse_quantized(files: Sequence[str]) -> None:
    """For a checkpoint that was written without our hooks."""
    if any(name.endswith(".words") for name in read_headers(files)):
        raise ValueError(
            f"from_pretrained: {Path(files[0]).parent} was saved by a model of which quantize had "
            "been given only a part, so it records no formats. Call quantize on the whole model, "
            "with skip= for the other parts, and save it again"
        )


class Checkpoint:
    def __init__(self, files: Sequence[str], quantization: Any) -> None:
        self.folder, self.headers = Path(files[0]).parent, read_headers(files)
        self._quantization = quantization
        if not isinstance(quantization, dict) or not {"bits", "group_size"} <= quantization.keys():
            raise self.mismatch(
                f'"quantization" must give "bits" and "group_size", but is {quantization!r}'
            )

    def mismatch(self, what: str) -> ValueError:
        return ValueError(
            f"from_pretrained: the tensors in {self.folder} do not fit its config.json: {what}. "
            "Both must come from the same save, of an architecture that steelkit can read"
        )

    def is_quantized(self, weight: str) -> bool:
        header = self.headers.get(weight)
        return header is not None and (header.dtype == "U32" or self._has(weight, "scales"))

    def _has(self, weight: str, array: str) -> bool:
        return f"{stem(weight)}.{array}" in self.headers

    def _format(self, weight: str) -> Format:
        own = self._quantization.get(stem(weight))
        given = own if isinstance(own, dict) else self._quantization
        who = f"from_pretrained: in the config.json of {self.folder}, for {stem(weight)}"
        options = given.get("group_size"), given.get("bits"), given.get("mode", "affine")
        return conversion.checked_format(who, *options)

    def packed(self, weight: str, like: Tensor) -> tuple[Packed, dict[str, str]]:
        """Empty arrays for the matrices `like`, and the name that each is stored under."""
        format = self._format(weight)
        why = f"{tuple(like.shape)} weights with " + ", ".join(
            f"{option}={value!r}" for option, value in format._asdict().items()
        )
        if format.fitted_to(like.shape[-1]) != format:
            raise self.mismatch(f"{weight} cannot hold {why}")
        packed = Packed.empty(like, format)
        if format.mode == "nvfp4" and like.ndim == 3 and self._has(weight, "global_scale"):
            packed = packed._replace(global_scale=like.new_empty(len(like), dtype=torch.float32))
        arrays = [x for x in ARRAYS if getattr(packed, x) is not None]
        names = {x: weight if x == "words" else f"{stem(weight)}.{x}" for x in arrays}
        for array, name in names.items():
            self.check(name, getattr(packed, array), f" for {why}", _CODES)
        return packed, names

    def check(self, name: str, like: Tensor, why: str = "", codes: Any = ()) -> None:
        if name not in self.headers:
            raise self.mismatch(f"{name} is missing")
        dtype, shape = self.headers[name]
        if shape != like.shape:
            raise self.mismatch(f"{name} has shape {shape}, but needs {tuple(like.shape)}{why}")
        if like.is_floating_point() and dtype not in FLOATS:
            raise self.mismatch(f"{name} is {dtype}, but must be floats{why}")
        if like.dtype in codes and dtype != codes[like.dtype]:
            raise self.mismatch(f"{name} is {dtype}, but must be {codes[like.dtype]}{why}")


def fit(model: Any, checkpoint: Checkpoint, precision: str) -> list[Any]:
    """Quantizes the model's modules as they are stored. Returns the converters that load it."""
    name = _namer(model, checkpoint)
    _quantize_as_stored(model, checkpoint, name, precision)
    state, tied = model.state_dict(), model.all_tied_weights_keys
    optional = [*(model._keys_to_ignore_on_load_missing or ())]
    optional += map(re.escape, model._keys_to_ignore_on_save or ())
    places, converters, used = placements(model, name), [], set()
    for key, placement in places.items():
        apart = of_latent_attention(model, key, name)
        placement = apart if apart and apart.names[0] in checkpoint.headers else placement
        if not any(x in checkpoint.headers for x in placement.names):
            is_optional = key in tied or any(re.search(x, key) for x in optional)
            if is_optional or _is_new_head(model, key):
                continue
        sources, join = _reader(checkpoint, placement, state[key], key.endswith(".words"))
        used |= {*sources}
        if sources != [key] or placement.join is not Placement(()).join:
            patterns = [f"^{re.escape(source)}$" for source in sources]
            converters.append(
                WeightConverter(patterns, key, [_Joining(key, join, placement.is_wider)])
            )
    _refuse_strays(model, checkpoint, used, places)
    return converters


def _namer(model: Any, checkpoint: Checkpoint) -> Namer:
    """Only one of the two may have a head, and the saved one may have had more than text."""
    base, keys = f"{model.base_model_prefix}.", [*model.state_dict()]
    prefixes = [("", ""), ("", base), (base, ""), ("", "language_model.")]
    namers = [Namer(model, *change) for change in (*prefixes, ("model.", "model.language_model."))]
    return max(namers, key=lambda name: sum(name(key) in checkpoint.headers for key in keys))


def _is_new_head(model: Any, key: str) -> bool:
    is_outside = model.base_model is not model and not key.startswith(f"{model.base_model_prefix}.")
    saved_as = model.config.architectures or ()
    return is_outside and type(model).__name__ not in saved_as and not model.can_generate()


def _quantize_as_stored(model: Any, checkpoint: Checkpoint, name: Namer, precision: str) -> None:
    for path, module in [*model.named_modules()]:
        if kind := kind_of(module):
            matrices = {x: (name.of_matrix(path, x), w) for x, w in kind.matrices(module).items()}
            if all(checkpoint.is_quantized(weight) for weight, _ in matrices.values()):
                packed = {x: checkpoint.packed(*matrix)[0] for x, matrix in matrices.items()}
                kind.convert(module, packed, precision)

    # transformers ties parameters by their names, after it has loaded them.
    tied = model.all_tied_weights_keys = dict(model.all_tied_weights_keys)
    for copy, source in [*tied.items()]:
        if not copy.endswith(".weight") or not source.endswith(".weight"):
            continue
        layer, origin = model.get_submodule(stem(copy)), model.get_submodule(stem(source))
        if name(copy) in checkpoint.headers and layer is not origin:
            if isinstance(layer, QuantizedLayer) or isinstance(origin, QuantizedLayer):
                del tied[copy]
        elif isinstance(origin, QuantizedLayer) and (kind := kind_of(layer)):
            if not isinstance(layer, QuantizedLayer):
                kind.convert(layer, {"": origin.packed}, precision)
            del tied[copy]
            arrays = [x for x in ARRAYS if getattr(origin, x) is not None]
            tied |= {f"{stem(copy)}.{x}": f"{stem(source)}.{x}" for x in arrays}


def _reader(
    checkpoint: Checkpoint, placement: Placement, like: Tensor, is_words: bool
) -> tuple[list[str], Callable[[Sequence[Tensor]], Tensor]]:
    """The stored tensors that make one of the model's, and how.

    A matrix is dequantized if only a float module can hold it, as with a router.
    """
    sources: list[str] = []
    parts: list[tuple[Packed | None, list[str]]] = []
    for name, part in zip(placement.names, placement.split(like), strict=True):
        if not is_words and part.ndim > 1 and checkpoint.is_quantized(name):
            packed, names = checkpoint.packed(name, part)
            sources += names.values()
            parts.append((packed, [*names]))
        else:
            checkpoint.check(name, part)
            sources.append(name)
            parts.append((None, []))

    def join(tensors: Sequence[Tensor]) -> Tensor:
        remaining = iter(tensors)
        found = [
            packed._replace(**{x: next(remaining) for x in arrays}).dequantized()  # type: ignore[arg-type]
            if packed
            else next(remaining)
            for packed, arrays in parts
        ]
        joined = placement.join(*found).contiguous()
        return joined.to(like.dtype) if placement.is_wider else joined

    return sources, join


def _refuse_strays(
    model: Any, checkpoint: Checkpoint, used: set[str], places: dict[str, Placement]
) -> None:
    """Such as more layers than the config has. A part that this class lacks is only warned of."""

    def role(name: str) -> str:
        return re.sub(r"\d+", "0", name.rpartition(".")[0])

    roles = {role(name) for placement in places.values() for name in placement.names}
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    for name in checkpoint.headers:
        is_stray = name not in used and name.rpartition(".")[2] in ("weight", "bias", *ARRAYS)
        if is_stray and role(name) in roles and not any(re.search(x, name) for x in ignored):
            raise checkpoint.mismatch(f"the model has no place for {name}")


class _Joining(ConversionOps):  # type: ignore[misc]
    def __init__(
        self, key: str, join: Callable[[Sequence[Tensor]], Tensor], is_wider: bool
    ) -> None:
        self._key, self._join = key, join
        self.hf_quantizer = is_wider  # if true, transformers does not cast what it has read

    def convert(self, tensors: Any, source_patterns: Any, **unused: Any) -> dict[str, Tensor]:
        return {self._key: self._join([tensors[pattern][0] for pattern in source_patterns])}
