"""`quantize`: choosing the modules of a model and their formats, and converting them."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from steelkit import _debug
from steelkit._ir.formats import MODES
from steelkit._models import observers
from steelkit._models.quantized.layers import (
    Matrices,
    QuantizedEmbedding,
    QuantizedLayer,
    QuantizedLinear,
    QuantizedModule,
    frozen,
)
from steelkit._models.quantized.packed import Format, Packed
from steelkit._ops import checks
from steelkit._ops.quantized.weights import GROUP_SIZES, checked_encoding, parse_format

Kind: TypeAlias = type[QuantizedModule]
KindOf: TypeAlias = Callable[[nn.Module], Kind | None]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NOTABLE_SHARE = 0.25  # of a model's parameters
_SKIPPED, _FINE_TUNED, _ADAPTER = "it is skipped", "it is being fine-tuned", "it is an adapter's"


def kind_of(module: nn.Module) -> Kind | None:
    """What one of PyTorch's own modules would become."""
    if isinstance(module, nn.Linear):
        return QuantizedLinear
    return QuantizedEmbedding if isinstance(module, nn.Embedding) else None


class Member(NamedTuple):
    name: str
    module: Any
    kind: Kind

    @property
    def weights(self) -> list[Any]:
        """The parameters that quantizing replaces. A parametrization leaves None."""
        return [self.module._parameters.get(x) for x in self.kind.weight_names(self.module)]


def _tied_groups(model: nn.Module, kind_of: KindOf) -> list[list[Member]]:
    """The float modules that have a quantized kind, grouped by the weights that they share."""
    groups = defaultdict(list)
    for name, module in model.named_modules():
        if not isinstance(module, QuantizedModule) and (kind := kind_of(module)):
            member = Member(name, module, kind)
            groups[tuple(id(module if x is None else x) for x in member.weights)].append(member)
    return [*groups.values()]


def checked_format(name: str, group_size: Any, bits: Any, mode: Any) -> Format:
    format = Format(*parse_format(name, group_size, bits, mode))
    with checks.errors_of(name):
        checked_encoding(format.mode, format.group_size, format.bits)
        if format.group_size not in GROUP_SIZES:
            raise ValueError(f"group_size must be 16, 32, 64, 128 or 256, got {group_size}")
    return format


def quantize(model: nn.Module, format: Format, precision: str, skip: Any, kind_of: KindOf) -> None:
    """Nothing is changed until all has been checked. Each float weight is freed before the next."""
    checks.allows("quantize", precision, "int8")
    plan = _plan(model, format, _patterns(skip), kind_of)
    # The largest come last, when the others have made room for their codes.
    plan.sort(key=lambda step: sum(weight.numel() for weight in step[0][0].weights))
    with torch.inference_mode(False):  # or no adapter could be trained over the arrays
        for group, formats in plan:
            packed = _packed(group[0], formats)
            for _, module, kind in group:
                kind.convert(module, packed, precision)


def dequantize(model: nn.Module) -> None:
    """Tied layers stay tied."""
    modules = [x for x in model.modules() if isinstance(x, QuantizedModule)]
    tied = defaultdict(list)
    for module in modules:
        tied[id(module.words if isinstance(module, QuantizedLayer) else module)].append(module)
    for first, *others in tied.values():
        first.dequantize()
        for layer in others:
            layer.weight = first.weight


def _packed(member: Member, formats: dict[str, Format]) -> dict[str, Packed]:
    matrices = member.kind.matrices(member.module)
    return {name: frozen(Packed.of(x, formats[name])) for name, x in matrices.items()}


def _patterns(skip: Any) -> list[str]:
    patterns = [*skip] if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                'quantize: skip must hold patterns of modules\' names, such as "*.mlp.gate", '
                f"got {type(pattern).__name__}"
            )
    return patterns


def _plan(
    model: nn.Module, format: Format, patterns: Sequence[str], kind_of: KindOf
) -> list[tuple[list[Member], dict[str, Format]]]:
    groups = _tied_groups(model, kind_of)
    kept = _being_trained(model, groups) | _within(_matching(model, patterns), _SKIPPED)
    holders = Counter(id(x) for module in model.modules() for x in module._parameters.values())
    outputs = _within(_output_layers(model), "")
    group_size = format.group_size if format.mode == "affine" else MODES["affine"].group_size

    plan, reasons = [], dict[int, str]()
    for group in groups:
        (name, module, kind), weights = group[0], group[0].weights
        reason = next((kept[x.module] for x in group if x.module in kept), None)
        if reason is None and (reason := _obstacle(group, weights, holders)) is None:
            _check_device(name, weights[0])
            is_fine = any(x.kind is QuantizedEmbedding or x.module in outputs for x in group)
            wanted = Format(group_size, 8, "affine") if is_fine else format
            widths = {x: matrix.shape[-1] for x, matrix in kind.matrices(module).items()}
            formats = {x: fit for x, width in widths.items() if (fit := wanted.fitted_to(width))}
            if len(formats) == len(widths):
                plan.append((group, formats))
                continue
            reason = f"no group size divides {next(widths[x] for x in widths if x not in formats)}"
        reasons |= dict.fromkeys(map(id, weights), reason)
    _report(model, {id(x) for (member, *_), _ in plan for x in member.weights}, reasons)
    return plan


def _report(model: nn.Module, planned: set[int], reasons: dict[int, str]) -> None:
    """Of the matrices that stay floats. It is a warning if many do, and not by request."""
    held = [x.packed for x in model.modules() if isinstance(x, Matrices)]
    done = planned | {id(array) for packed in held for array in packed.arrays}
    sizes = {}
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and id(weight) not in done:
            reason = reasons.get(id(weight), "its module is of no kind that can be quantized")
            _debug.log(_debug.PLANS, f"quantize leaves {name} as it is: {reason}")
            if reason not in (_SKIPPED, _FINE_TUNED, _ADAPTER):
                sizes[f"{name}: {reason}"] = weight.numel()
    total = sum(x.numel() for x in model.parameters())
    if sum(sizes.values()) > _NOTABLE_SHARE * total:
        warnings.warn(
            f"quantize leaves {sum(sizes.values()) / total:.0%} of the parameters as they are, "
            f"such as {max(sizes, key=sizes.__getitem__)}. STEELKIT_DEBUG=1 lists them all",
            stacklevel=6,
        )


def _within(roots: Iterable[nn.Module], reason: str) -> dict[nn.Module, str]:
    return {module: reason for root in roots for module in root.modules()}


def _matching(model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    modules, found = dict(model.named_modules(remove_duplicate=False)), []
    for pattern in patterns:
        matches = [module for name, module in modules.items() if fnmatchcase(name, pattern)]
        if not matches:
            warnings.warn(
                f"quantize: {pattern!r} in skip matches no module; a pattern must match a whole "
                f"name, such as {next(reversed(modules))!r}, and * matches any part",
                stacklevel=6,
            )
        found += matches
    return found


def _output_layers(model: nn.Module) -> list[nn.Module]:
    found = [x for name, x in model.named_modules() if name.rpartition(".")[2] == "lm_head"]
    asked: list[Any] = [x for x in model.modules() if hasattr(type(x), "get_output_embeddings")]
    return found + [x for each in asked if isinstance(x := each.get_output_embeddings(), nn.Module)]


def _being_trained(model: nn.Module, groups: Sequence[Sequence[Member]]) -> dict[nn.Module, str]:
    """peft's adapters, and whatever is trainable in a model whose products are mostly frozen."""
    adapters, adapted = [], []
    for wrapper in model.modules():
        parts = getattr(type(wrapper), "adapter_layer_names", ())
        adapters += [x for name in parts if isinstance(x := getattr(wrapper, name, 0), nn.Module)]
        if parts and "parameter_name" in vars(wrapper):
            adapted.append(wrapper)

    trainable, balance = [], 0
    for group in groups:
        weights = [x for x in group[0].weights if observers.is_plain(x)]
        if any(x.requires_grad for x in weights):
            trainable.append(group[0].module)
        if all(x.kind is not QuantizedEmbedding for x in group):
            balance += sum(x.numel() if x.requires_grad else -x.numel() for x in weights)
    return (
        dict.fromkeys(trainable if balance < 0 else (), _FINE_TUNED)
        | _within(adapted, "an adapter adds to it as floats")
        | _within(adapters, _ADAPTER)
    )


def _obstacle(group: Sequence[Member], weights: Sequence[Any], holders: Counter[int]) -> str | None:
    if not all(observers.is_plain(x) and x.dtype in _FLOATS and x.numel() for x in weights):
        return "its weight is not a plain parameter of floats"
    if any(holders[id(x)] > len(group) for x in weights):
        return "another kind of module shares its weight"
    layers = [x.kind for x in group if issubclass(x.kind, QuantizedLayer)]
    if layers and weights[0].ndim != 2:
        return "its weight is not a matrix"
    if len(group) > 1 and len({x.is_transposed for x in layers}) != 1:
        return "the modules that share its weight cannot share its codes"
    if any(getattr(x.module, "max_norm", None) is not None for x in group):
        return "max_norm writes to its weight"
    return None


def _check_device(name: str, weight: Tensor) -> None:
    if weight.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"quantize: the weight of {name or 'the model'} is on {weight.device}; load the model "
            "onto the CPU or a CUDA device, without offloading, or skip that module"
        )
