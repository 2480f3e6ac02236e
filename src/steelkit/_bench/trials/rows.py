"""Trials of maps and row functions, against PyTorch, `torch.compile` and on a GPU Liger."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import steelkit as sk
from steelkit._bench.arenas import Arena
from steelkit._bench.contenders import Contender, Formula, compiled_torch, is_installed
from steelkit._bench.cuda_arena import CudaArena
from steelkit._bench.trials import Trial, label
from steelkit._bench.trials.training import both_passes
from steelkit._ir.dtypes import DType

_EPS = 1e-5


@sk.op
def _add_and_norm(x: Any, residual: Any, gain: Any) -> Any:
    total = x + residual
    return total, total * sk.math.rsqrt(sk.math.mean(total * total) + _EPS) * gain


@sk.op
def _swiglu(gate: Any, up: Any) -> Any:
    return sk.math.silu(gate) * up


def _rms_norm(torch: Any, x: Any, gain: Any) -> Any:
    return torch.nn.functional.rms_norm(x, gain.shape, gain, _EPS)


def _cross_entropy(torch: Any, x: Any, targets: Any) -> Any:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.nn.functional.cross_entropy(wide, targets, reduction="none")


class _Function(NamedTuple):
    inputs: str  # a letter for each: m for a matrix, v for a vector along a row, t for targets
    ours: Callable[..., Any]
    formula: Formula
    liger: Formula  # whose module is `liger_kernel.transformers.functional`
    passes: tuple[int, int]  # over a matrix, that the forward and the backward pass need


_FUNCTIONS = {
    "rms_norm": _Function(
        "mv",
        lambda x, gain: sk.rms_norm(x, gain, _EPS),
        _rms_norm,
        lambda liger, x, gain: liger.liger_rms_norm(x, gain, _EPS),
        (2, 3),
    ),
    "layer_norm": _Function(
        "mvv",
        lambda *inputs: sk.layer_norm(*inputs, _EPS),  # type: ignore[call-arg]
        lambda torch, x, gain, bias: torch.layer_norm(x, gain.shape, gain, bias, _EPS),
        lambda liger, *inputs: liger.liger_layer_norm(*inputs, _EPS),
        (2, 3),
    ),
    "softmax": _Function(
        "m",
        lambda x: sk.softmax(x, -1),
        lambda torch, x: x.softmax(-1),
        lambda liger, x: liger.liger_softmax(x),
        (2, 3),
    ),
    "cross_entropy": _Function(
        "mt",
        sk.cross_entropy,
        _cross_entropy,
        lambda liger, x, targets: liger.liger_cross_entropy(x, targets, reduction="none"),
        (1, 2),
    ),
    "add and norm": _Function(
        "mmv",
        lambda *inputs: sk.rowwise(_add_and_norm, *inputs),
        lambda torch, x, residual, gain: (total := x + residual, _rms_norm(torch, total, gain)),
        lambda liger, *inputs: liger.liger_fused_add_rms_norm(*inputs, _EPS)[::-1],
        (4, 3),  # its two results are given the same gradient
    ),
    "SwiGLU": _Function(
        "mm",
        lambda gate, up: sk.map(_swiglu, gate, up),
        lambda torch, gate, up: torch.nn.functional.silu(gate) * up,
        lambda liger, gate, up: liger.liger_swiglu(gate, up),
        (3, 5),
    ),
}
NAMES = tuple(_FUNCTIONS)


def targets_for(arena: Arena, rows: int, classes: int) -> Any:
    noise = arena.normal(DType.float64, rows)
    return arena.cast(abs(noise) * 1e9 % classes, DType.int64)


def torch_peers(
    arena: Arena, formula: Formula, liger: Formula, is_loss: bool
) -> dict[str, Contender]:
    eager = arena.libraries["PyTorch"](formula)
    peers = {"PyTorch": eager}
    if not arena.is_quick:
        peers["torch.compile"] = compiled_torch(formula)._replace(convert=eager.convert)
    if isinstance(arena, CudaArena) and is_installed("liger_kernel"):
        module = importlib.import_module("liger_kernel.transformers.functional")
        # Some of its kernels overwrite their inputs. Its losses wait for the GPU, so have no graph.
        wait = (lambda _: arena.synchronize()) if is_loss else None
        function = functools.partial(liger, module)
        peers["Liger"] = Contender(function, lambda *xs: [x.clone() for x in xs], wait)
    return peers


def by_torch(arena: Arena, formula: Formula) -> Callable[..., Any]:
    """The answer, in float64."""
    peer = arena.libraries["PyTorch"](formula)
    return lambda *arrays: peer.function(
        *(x.double() if x.is_floating_point() else x for x in peer.convert(*arrays))
    )


def row_function(
    arena: Arena, dtype: DType, shape: Sequence[int], name: str, trains: bool
) -> Trial:
    function, matrix_bytes = _FUNCTIONS[name], math.prod(shape) * dtype.itemsize
    makers = {
        "m": lambda: arena.normal(dtype, *shape),
        "v": lambda: arena.normal(dtype, shape[-1]),
        "t": lambda: targets_for(arena, *shape),
    }
    trial = Trial(
        label(name, dtype, *shape),
        lambda: [makers[letter]() for letter in function.inputs],
        function.ours,
        torch_peers(arena, function.formula, function.liger, "t" in function.inputs),
        by_torch(arena, function.formula),
        traffic=function.passes[0] * matrix_bytes,
    )
    if not trains:
        return trial
    count = len(function.inputs.rstrip("t"))
    trial = both_passes(arena, trial, count, function.formula, trial.peers)
    return trial._replace(traffic=sum(function.passes) * matrix_bytes)
