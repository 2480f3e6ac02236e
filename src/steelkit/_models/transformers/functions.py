"""Stand-ins for the functions that a layer finds in its file: rotations and recurrences."""

import dis
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from steelkit import _debug
from steelkit._models import observers
from steelkit._models.replacement import Formula, replacement
from steelkit._models.transformers import recurrent, rotary
from steelkit._models.transformers.twins import is_stock

_Formulas = Callable[..., list[Formula]]
_scalar_decays = functools.partial(recurrent.delta_formulas, recurrent.DeltaRule)
_vector_decays = functools.partial(recurrent.delta_formulas, recurrent.VectorDeltaRule)

# What a function of each name may compute, given its options.
_SUGGESTED: dict[str, _Formulas] = {
    "apply_rotary_pos_emb": rotary.formulas,
    "causal_conv1d_fn": recurrent.convolution_formulas,
    "mamba_selective_scan": recurrent.scan_formulas,
    "mamba2_chunk_scan": recurrent.chunk_scan_formulas,
    "torch_chunk_gated_delta_rule": _scalar_decays,
    "torch_recurrent_gated_delta_rule": _scalar_decays,
    "chunk_kimi_delta_attention": _vector_decays,
    "recurrent_kimi_delta_attention": _vector_decays,
}
_PACKING = ("cu_seqlens", "seq_idx")  # which the decorators look for among the other keywords
_MAX_OPTIONS = 64


def stand_in_for(name: str, function: Any) -> Callable[..., Any] | None:
    if name not in _SUGGESTED or not is_stock(function):
        return None
    own = inspect.unwrap(function)
    parameters, formulas = inspect.signature(own).parameters.values(), _SUGGESTED[name]
    tensors, options = formulas()[0].axes, inspect.signature(formulas).parameters
    named = {x.name: x.default for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD}
    others = {x.name for x in parameters} - named.keys()
    reads_others = any(step.argval in others for step in _local_uses(own))
    if reads_others or not tensors.keys() <= named.keys() <= {*tensors, *options}:
        _debug.log(_debug.PLANS, f"accelerate: {name} is left alone: its parameters are unknown")
        return None
    attempt = _Attempt(own, formulas, named, bool(others))

    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        found = attempt(arguments, keywords)
        return function(*arguments, **keywords) if found is None else found

    return stand_in


def _local_uses(function: Any) -> list[dis.Instruction]:
    steps = dis.get_instructions(function)
    return [
        x for x in steps if isinstance(x.argval, str) and x.opcode in dis.haslocal + dis.hasfree
    ]


class _Attempt:
    """It gives None for a call that it leaves to the function."""

    training = False  # which `is_observed` asks of a layer

    def __init__(
        self, stock: Any, formulas: _Formulas, defaults: dict[str, Any], takes_others: bool
    ) -> None:
        self._stock, self._formulas = stock, formulas
        self._defaults, self._takes_others = defaults, takes_others
        self._tensors = [*formulas()[0].axes]
        self._options = [name for name in defaults if name not in self._tensors]
        self._replacement = functools.lru_cache(_MAX_OPTIONS)(self._replace)

    def __call__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if observers.is_observed(self):  # type: ignore[arg-type]
            return None
        given = self._defaults | dict(zip(self._defaults, arguments, strict=False)) | keywords
        if len(arguments) > len(self._defaults):
            return None
        if len(given) > len(self._defaults):
            is_packed = any(keywords.get(name) is not None for name in _PACKING)
            if is_packed or not self._takes_others:
                return None
        options = [tuple(x) if type(x) is list else x for x in map(given.get, self._options)]
        if any(isinstance(x, torch.Tensor) or type(x).__hash__ is None for x in options):
            return None
        return self._replacement(*options)([given[name] for name in self._tensors])

    def _replace(self, *values: Any) -> Any:
        options = dict(zip(self._options, values, strict=True))

        def stock(*tensors: Any) -> Any:
            return self._stock(**dict(zip(self._tensors, tensors, strict=True)), **options)

        return replacement(self._stock.__name__, stock, self._formulas(**options))
