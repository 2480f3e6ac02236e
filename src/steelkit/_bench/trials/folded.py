"""Trials of products that reduce. Sizes are (m, n, k)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import steelkit as sk
from steelkit._bench.arenas import Arena
from steelkit._bench.contenders import Contender
from steelkit._bench.trials import Trial, in_float64, label
from steelkit._bench.trials.products import product
from steelkit._bench.trials.rows import targets_for, torch_peers
from steelkit._bench.trials.training import both_passes
from steelkit._ir.dtypes import DType

_POINTS_IN_A_CHUNK = 1024  # whose distances stay in the cache
_GREATER = sk.op(sk.math.maximum)


@sk.op
def _nearer(x: Any, y: Any) -> Any:
    is_later = (y[0] < x[0]) | ((y[0] == x[0]) & (y[1] < x[1]))
    return sk.math.minimum(x[0], y[0]), sk.math.where(is_later, y[1], x[1])


@sk.op
def _distance(dot: Any, half_norm: Any, number: Any) -> Any:
    return half_norm - dot, number


def row_maxima(arena: Arena, dtype: DType, sizes: Sequence[int]) -> Trial:
    """Against the product alone, which is then stored."""
    (m, n, k), plain = sizes, product(arena, dtype, sizes)
    return plain._replace(
        label=label("matmul_reduce max", dtype, *sizes),
        ours=lambda a, b: sk.matmul_reduce(a, b, _GREATER, -math.inf),
        peers={"steelkit's matmul": Contender(sk.matmul)},
        reference=in_float64(arena, lambda module, a, b: module.amax(a @ b, -1)),
        traffic=(m + n) * k * dtype.itemsize,
    )


def nearest_centres(arena: Arena, dtype: DType, sizes: Sequence[int]) -> Trial:
    """A step of k-means on a CPU. Near ties go either way, so the least distance is checked."""
    m, n, k = sizes
    numbers = np.arange(n, dtype=np.int32)

    def ours(points: Any, centres: Any) -> Any:
        operands = (centres * centres).sum(0) / 2, numbers
        return sk.matmul_reduce(
            points, centres, _nearer, (math.inf, n), prologue=_distance, operands=operands
        )[0]

    def in_chunks(module: Any, points: Any, centres: Any) -> Any:
        norms, starts = (centres * centres).sum(0) / 2, range(0, m, _POINTS_IN_A_CHUNK)
        chunks = (points[start : start + _POINTS_IN_A_CHUNK] for start in starts)
        return module.concatenate([(norms - chunk @ centres).argmin(1) for chunk in chunks])

    def least(module: Any, points: Any, centres: Any) -> Any:
        return module.amin((centres * centres).sum(0) / 2 - points @ centres, 1)

    return product(arena, dtype, sizes)._replace(
        label=label("nearest centre", dtype, *sizes),
        ours=ours,
        peers=arena.vendors(in_chunks, "PyTorch"),
        reference=in_float64(arena, least),
        traffic=(m + n) * k * dtype.itemsize,
    )


def _loss(torch: Any, x: Any, weight: Any, targets: Any) -> Any:
    logits = (x @ weight.T).to(torch.promote_types(x.dtype, torch.float32))
    return torch.nn.functional.cross_entropy(logits, targets)


def _by_liger(liger: Any, *inputs: Any) -> Any:
    return liger.liger_fused_linear_cross_entropy(*inputs)


def vocabulary_loss(arena: Arena, dtype: DType, sizes: Sequence[int]) -> Trial:
    m, n, k = sizes

    def make_inputs() -> list[Any]:
        weight = arena.cast(arena.normal(dtype, n, k) / math.sqrt(k), dtype)
        return [arena.normal(dtype, m, k), weight, targets_for(arena, m, n)]

    forward = Trial(
        label("linear_cross_entropy", dtype, *sizes),
        make_inputs,
        sk.linear_cross_entropy,
        torch_peers(arena, _loss, _by_liger, is_loss=True),
        None,
        traffic=3 * (m + n) * k * dtype.itemsize,
        flops=6 * m * n * k,
    )
    return both_passes(arena, forward, 2, _loss, forward.peers)
