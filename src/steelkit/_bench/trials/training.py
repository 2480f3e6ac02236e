"""Trials of a forward and a backward pass together. Each is made from the forward one's Trial.

The last input is the gradient of each result, and the answer is the gradients of the inputs.
"""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from steelkit._bench.arenas import Arena
from steelkit._bench.contenders import (
    Contender,
    Formula,
    as_tensors,
    cpu_jax,
    is_installed,
)
from steelkit._bench.cuda_arena import CudaArena
from steelkit._bench.trials import Trial, folds, variants
from steelkit._bench.trials.attention import plain_attention, prefill
from steelkit._bench.trials.products import fused_product
from steelkit._ir.dtypes import DType, parse_dtype
from steelkit._ir.expr.trace import flatten

_ATTENTION_WORK = 3.5  # the backward pass needs five products to the forward's two


def _with_autograd(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """The first `count` inputs get gradients."""
    torch = importlib.import_module("torch")

    def function_and_gradients(*arguments: Any) -> Any:
        leaves = [tensor.detach().requires_grad_() for tensor in arguments[:count]]
        results = flatten([function(*leaves, *arguments[count:-1])])
        return torch.autograd.grad(results, leaves, [arguments[-1]] * len(results))

    return function_and_gradients


def with_jax(formula: Formula) -> Formula:
    def function_and_gradients(module: Any, *arrays: Any) -> Any:
        function = functools.partial(formula, module)
        result, pull_back = importlib.import_module("jax").vjp(function, *arrays[:-1])
        return result, pull_back(arrays[-1])  # or the compiler could skip storing the result

    return function_and_gradients


def both_passes(
    arena: Arena, forward: Trial, count: int, answer: Formula, peers: dict[str, Contender]
) -> Trial:
    """`peers` do the forward pass with PyTorch."""
    torch = importlib.import_module("torch")
    tensors_of = (lambda *tensors: tensors) if isinstance(arena, CudaArena) else as_tensors

    def make_inputs() -> list[Any]:
        inputs = forward.make_inputs()
        result, *_ = flatten([forward.ours(*inputs)])
        return [*inputs, arena.normal(parse_dtype(result.dtype), *result.shape)]

    def reference(*arrays: Any) -> Any:
        wide = [x.double() if x.is_floating_point() else x for x in tensors_of(*arrays)]
        return _with_autograd(functools.partial(answer, torch), count)(*wide)

    def trained(peer: Contender) -> Contender:
        return Contender(
            _with_autograd(peer.function, count),
            lambda *arrays: [*peer.convert(*arrays[:-1]), *tensors_of(arrays[-1])],
            peer.wait,
        )

    return forward._replace(
        label=f"{forward.label}, both passes",
        make_inputs=make_inputs,
        ours=_with_autograd(forward.ours, count),
        convert=tensors_of,
        peers={name: trained(peer) for name, peer in peers.items()},
        reference=reference,
    )


def of_formula(arena: Arena, forward: Trial, count: int, formula: Formula) -> Trial:
    peers = {"PyTorch": arena.libraries["PyTorch"](formula)}
    return both_passes(arena, forward, count, formula, peers)


def _by_batch(answer: Formula) -> Formula:
    """With the scores of one member at a time in memory."""

    def recomputing(torch: Any, q: Any, k: Any, v: Any, *operands: Any) -> Any:
        checkpoint = importlib.import_module("torch.utils.checkpoint").checkpoint
        members = zip(q.split(1), k.split(1), v.split(1), strict=True)
        parts = [checkpoint(answer, torch, *x, *operands, use_reentrant=False) for x in members]
        return torch.cat(parts)

    return recomputing


def of_attention(
    arena: Arena, forward: Trial, answer: Formula, left_out: str | None = None, rank: int = 4
) -> Trial:
    peers = {name: peer for name, peer in forward.peers.items() if name.split()[0] != left_out}
    trial = both_passes(arena, forward, 3, answer, peers)
    # Where one key has nearly all the weight, a row of dq cancels to far less than its terms. Other
    # rows at that position, or of that head, show the size of those.
    return trial._replace(
        traffic=3 * forward.traffic,
        flops=_ATTENTION_WORK * forward.flops,
        kin_axes=((0, 1, 3), (0, 2, 3)) if rank == 4 else ((1, 2), (0, 2)),
        half_roundings=4,  # the result, the weights, the scores' gradient, and the gradient itself
    )


def attention(arena: Arena, dtype: DType, shape: Sequence[int], causal: bool) -> Trial:
    answer = functools.partial(plain_attention, causal=causal)
    return of_attention(arena, prefill(arena, dtype, shape, causal), _by_batch(answer), "NumPy")


def variant(arena: Arena, dtype: DType, shape: Sequence[int], variant: variants.Variant) -> Trial:
    """FlexAttention has no backward pass on a CPU."""
    forward = variants.against_pytorch(arena, dtype, shape, variant)
    left_out = None if isinstance(arena, CudaArena) else "FlexAttention"
    answer = functools.partial(variants.answer, variant)
    return of_attention(arena, forward, _by_batch(answer), left_out)


def _by_stacking(torch: Any, a: Any, b: Any) -> Any:
    """Indexing each step would make each one's gradient as large as the whole."""
    h, states = 0.0, []
    for gain, term in zip(a.unbind(1), b.unbind(1), strict=True):
        h = gain * h + term
        states.append(h)
    return torch.stack(states, 1)


def recurrence(arena: Arena, dtype: DType, shape: Sequence[int]) -> Trial:
    """The least traffic is a, b and h forward; then a, h and three gradients."""
    peers = {"PyTorch loop": arena.libraries["PyTorch"](_by_stacking)}
    trial = both_passes(arena, folds.recurrence(arena, dtype, shape), 2, _by_stacking, peers)
    if "JAX" in arena.libraries:
        trial.peers["JAX"] = arena.libraries["JAX"](with_jax(folds.by_scan))
    elif not isinstance(arena, CudaArena) and is_installed("jax"):
        trial.peers["jax.lax.scan"] = cpu_jax(with_jax(folds.by_lax_scan))
    return trial._replace(traffic=8 * math.prod(shape) * dtype.itemsize)


def _layer(torch: Any, x: Any, w: Any, bias: Any) -> Any:
    functional = torch.nn.functional
    return functional.gelu(functional.linear(x, w.T, bias), approximate="tanh")


def layer(arena: Arena, dtype: DType, sizes: Sequence[int]) -> Trial:
    forward = fused_product(arena, dtype, sizes, "bias + GELU")
    trial = both_passes(arena, forward, 3, _layer, {"PyTorch": arena.libraries["PyTorch"](_layer)})
    return trial._replace(traffic=3 * forward.traffic, flops=3 * forward.flops)
