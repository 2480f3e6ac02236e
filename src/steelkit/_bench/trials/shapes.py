"""Trials with a new shape at each call. They are timed by the clock, with all the host's work.

Each has more shapes than steelkit keeps signatures, so none is remembered when it comes again.
"""

import functools
import importlib
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import steelkit as sk
from steelkit._bench.arenas import Arena, Inputs, Timer, wait_for_idle_threads
from steelkit._bench.contenders import as_tensors
from steelkit._bench.cuda_arena import CudaArena
from steelkit._bench.trials import Trial
from steelkit._ir.dtypes import DType
from steelkit._runtime.cache import MAX_SIGNATURES

_SHAPES = 2 * MAX_SIGNATURES
_CALLS_IN_STINT = 256
_SIDES = [*itertools.product(range(8, 72), repeat=2)]
_HEADS, _KEY_HEADS, _HEAD_DIM = 32, 8, 64


def _timer(arena: Arena, function: Callable[..., Any], inputs: Inputs, repeats: bool) -> Timer:
    """All timers take the same inputs in the same round. If it `repeats`, the third go counts."""
    stints = _SHAPES // _CALLS_IN_STINT
    firsts = itertools.cycle(range(stints))

    def run(calls: Inputs) -> float:
        arena.synchronize()
        start = time.perf_counter()
        for arrays in calls:
            function(*arrays)
        arena.synchronize()
        return (time.perf_counter() - start) / len(calls)

    @functools.cache
    def meet_every_class() -> None:
        run(inputs)

    def stint() -> float:
        meet_every_class()
        wait_for_idle_threads()
        calls = inputs[next(firsts) :: stints]
        return [run(calls) for _ in range(3 if repeats else 1)][-1]

    return stint


def _trial(
    arena: Arena, label: str, inputs: Inputs, formula: Callable[..., Any], against_repeats: bool
) -> Trial:
    """`formula` takes steelkit, or PyTorch, and then the tensors."""
    torch = importlib.import_module("torch")
    ours, theirs = functools.partial(formula, sk), functools.partial(formula, torch)
    if against_repeats:  # in the other order, so that neither timer meets the other's shapes
        peers = {"a repeated shape": _timer(arena, ours, inputs[::-1], repeats=True)}
    else:
        peers = {"PyTorch": _timer(arena, theirs, inputs, repeats=False)}
    return Trial(
        label,
        lambda: inputs[-1],
        ours,
        {},
        lambda *tensors: theirs(*(x.double() for x in tensors)),
        traffic=1,
        timers=(_timer(arena, ours, inputs, repeats=False), peers),
    )


def _tensor(arena: Arena, dtype: DType, *shape: int) -> Any:
    array = arena.normal(dtype, *shape)
    return array if isinstance(arena, CudaArena) else as_tensors(array)[0]


def _product(library: Any, a: Any, b: Any) -> Any:
    return library.matmul(a, b)


def _softmax(library: Any, a: Any, b: Any) -> Any:
    return library.softmax(b, -1)


def _training_step(library: Any, a: Any, b: Any) -> Any:
    """A linear classifier's gradients."""
    leaves = a.detach().requires_grad_(), b.detach().requires_grad_()
    loss = library.logsumexp(library.matmul(*leaves), -1).sum()
    return importlib.import_module("torch").autograd.grad(loss, leaves)


def _product_both_passes(library: Any, a: Any, b: Any) -> Any:
    leaves = a.detach().requires_grad_(), b.detach().requires_grad_()
    out = library.matmul(*leaves)
    return importlib.import_module("torch").autograd.grad(out, leaves, out.detach())


SMALL_CALLS = {
    "matmul": _product,
    "softmax": _softmax,
    "matmul, both passes": _product_both_passes,
    "training step": _training_step,
}


def small_call(arena: Arena, dtype: DType, name: str, against_repeats: bool = False) -> Trial:
    """On `a` of (m, 64) and `b` of (64, n), or for softmax on (m, n)."""
    values = _tensor(arena, dtype, 2, 128 * 128) / 8

    def matrices(m: int, n: int) -> Sequence[Any]:
        shapes = (m, 64), (m if name == "softmax" else 64, n)
        return [x[: rows * k].view(rows, k) for x, (rows, k) in zip(values, shapes, strict=True)]

    inputs = [*itertools.starmap(matrices, _SIDES)]
    label = f"{name}, sides of 8 to 71 {dtype.short_name}"
    return _trial(arena, label, inputs, SMALL_CALLS[name], against_repeats)


def growing_cache(arena: Arena, dtype: DType) -> Trial:
    """One query in each head. PyTorch's CPU kernel is faster with a group's heads as queries."""
    q = _tensor(arena, dtype, 1, _HEADS, 1, _HEAD_DIM)
    k, v = _tensor(arena, dtype, 2, 1, _KEY_HEADS, _SHAPES, _HEAD_DIM)
    if isinstance(arena, CudaArena):  # which leaves FlashAttention-2: cuDNN plans each length anew
        arena.module.backends.cuda.enable_cudnn_sdp(False)

    def attend(library: Any, q: Any, k: Any, v: Any) -> Any:
        if library is sk:
            return sk.scaled_dot_product_attention(q, k, v)
        theirs = library.nn.functional.scaled_dot_product_attention
        if q.is_cuda:
            return theirs(q, k, v, enable_gqa=True)
        return theirs(q.view(1, _KEY_HEADS, -1, _HEAD_DIM), k, v).view(q.shape)

    inputs = [(q, k[:, :, :keys], v[:, :, :keys]) for keys in range(1, _SHAPES + 1)]
    label = f"decoding, 1 to {_SHAPES} keys {dtype.short_name}"
    return _trial(arena, label, inputs, attend, against_repeats=False)
