"""The hooks by which transformers saves and loads a quantized model."""

import copy
import functools
import json
import statistics
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.quantizers.base import HfQuantizer
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from steelkit._models.quantized import conversion
from steelkit._models.quantized.layers import Matrices
from steelkit._models.quantized.transformers import dialects, loading, saving
from steelkit._ops import checks

NAME = "steelkit"

_HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    "token",
)


class Settings(QuantizationConfigMixin):  # type: ignore[misc]
    """A config's `quantization_config`. As in mlx-lm, it repeats the config's `quantization`."""

    def __init__(self, precision: str = "full", **quantization: Any) -> None:
        checks.allows("from_pretrained", precision, "int8")
        self.__dict__.update(quantization, quant_method=NAME, precision=precision)


class Quantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True  # which means that it loads only what is already quantized
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **unused: Any
    ) -> None:
        if not hasattr(HfQuantizer, "update_weight_conversions"):
            raise ImportError(
                "from_pretrained: this release of transformers is too old to load a quantized "
                "model; pip install --upgrade transformers"
            )
        if not checkpoint_files:
            raise ValueError(
                "from_pretrained: a quantized model loads only from a name or a folder"
            )
        self._tied = model.all_tied_weights_keys
        # The config of a model's text part inherits only `quantization_config`.
        settings = self.quantization_config.to_dict()
        quantization = getattr(model.config, "quantization", settings)
        if quantization is settings and settings.keys() == Settings().to_dict().keys():
            loading.refuse_quantized(checkpoint_files)
        else:
            stored = loading.Checkpoint(checkpoint_files, quantization)
            self._converters = loading.fit(model, stored, settings["precision"])

    def update_weight_conversions(self, conversions: Any, *unused: Any) -> Any:
        """Ours replace the model's, but not for an adapter that is loaded later."""
        return self.__dict__.pop("_converters", conversions)

    def _process_model_after_weight_loading(self, model: Any, **unused: Any) -> None:
        model.all_tied_weights_keys = self.__dict__.pop("_tied")
        model.is_quantized = False  # or transformers would refuse `half` and `float`
        held = [
            x for module in model.modules() if isinstance(module, Matrices) for x in module.packed
        ]
        for array in held:
            if isinstance(array, Tensor):
                array.requires_grad_(False)
        if held:
            attach(model)
        else:
            self.dequantize(model)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return None, {}
        tensors, quantization = saving.checkpoint_of(model)
        if not hasattr(model.config, "quantization"):
            _unshare_config(model)
        precisions = {x.precision for x in model.modules() if isinstance(x, Matrices)}
        settings = Settings("int8" if precisions == {"int8"} else "full", **quantization)
        model.config.quantization, model.config.quantization_config = quantization, settings
        for config in (model.config, model.config.get_text_config()):
            # `setattr` would send an older name on to the newer one.
            vars(config).update(dialects.older_settings(config))
        return tensors, {}

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        conversion.dequantize(model)
        for part in _pretrained_parts(model):
            self.remove_quantization_config(part)
            for name in ("quantization", "_is_quantized", "rope_scaling"):
                vars(part.config).pop(name, None)
        return model if dtype is None else model.to(dtype)


def attach(model: nn.Module) -> None:
    """Have `save_pretrained` write our format, for each part that has quantized modules."""
    for part in _pretrained_parts(model):
        if any(isinstance(module, Matrices) for module in part.modules()):
            part.hf_quantizer = Quantizer(Settings())
            part._weight_conversions = []  # or it would rename our tensors
            # With no head, it may be part of a model whose `save_pretrained` knows nothing of us.
            # That writes this config, so that loading can refuse the folder.
            if part is model and part.base_model is part:
                vars(part.config).setdefault("quantization_config", Settings())


def _pretrained_parts(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _unshare_config(model: Any) -> None:
    """Another model on the same config must not be saved as quantized."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        held = {name: x for name, x in vars(module).items() if isinstance(x, PreTrainedConfig)}
        vars(module).update({name: copies.get(id(x), x) for name, x in held.items()})


def from_pretrained(name: Any, options: dict[str, Any]) -> Any:
    hub = {key: options.pop(key) for key in (*_HUB_OPTIONS, "trust_remote_code") if key in options}
    precision = options.pop("precision", None)
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
    config = copy.deepcopy(options.pop("config", None))
    if config is None:
        config, options = AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, **hub, **options
        )
    if (quantization := getattr(config, "quantization", None)) is not None:
        given = getattr(config, "quantization_config", None) or {}
        given = given if isinstance(given, dict) else given.to_dict()
        if given.get("quant_method") != NAME:  # mlx-lm's, which has only a model's text part
            if type(text := config.get_text_config()) in MODEL_FOR_CAUSAL_LM_MAPPING:
                config = text
            if dtype == "auto":
                dtype = _stored_dtype(name, {x: hub[x] for x in _HUB_OPTIONS if x in hub})
        settings = Settings(precision or given.get("precision", "full"))
        config.quantization, config.quantization_config = quantization, settings.to_dict()
        config.get_text_config().quantization = quantization
    return AutoModelForCausalLM.from_pretrained(name, config=config, dtype=dtype, **hub | options)


def _stored_dtype(name: Any, hub: dict[str, Any]) -> Any:
    """mlx-lm casts a model and leaves the config's dtype as it was."""
    find = functools.partial(cached_file, name, _raise_exceptions_for_missing_entries=False, **hub)
    if not (index := find(SAFE_WEIGHTS_INDEX_NAME)):
        return "auto"
    if not (shard := find(min(json.loads(Path(index).read_text())["weight_map"].values()))):
        return "auto"
    stored = [loading.FLOATS.get(x.dtype) for x in loading.read_headers([shard]).values()]
    return statistics.mode([*filter(None, stored)] or ["auto"])
