"""Trials of gather_mm on tokens that are sorted by expert."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import steelkit as sk
from steelkit._bench.arenas import Arena
from steelkit._bench.contenders import Contender
from steelkit._bench.cuda_arena import CudaArena
from steelkit._bench.trials import Trial, in_float64, label
from steelkit._ir.dtypes import DType


def sorted_experts(arena: Arena, dtype: DType, sizes: Sequence[int], is_skewed: bool) -> Trial:
    """Sizes are (experts, mean tokens for each, n, k). Skewed shares follow Zipf's law."""
    experts, m, n, k = sizes
    shares = np.cumsum(1 / np.arange(1, experts + 1) if is_skewed else np.ones(experts))
    stops = np.rint(shares / shares[-1] * experts * m).astype(np.int32)
    counts = np.diff(stops, prepend=0)
    ranges = [slice(*pair) for pair in zip((stops - counts).tolist(), stops.tolist(), strict=True)]

    def make_inputs() -> list[Any]:
        tokens, weights = arena.normal(dtype, experts * m, 1, k), arena.normal(dtype, experts, n, k)
        indices = np.repeat(np.arange(experts, dtype=np.int32), counts)
        return [tokens, weights.mT, arena.module.asarray(indices, device=tokens.device)]

    def loop(module: Any, tokens: Any, weights: Any, indices: Any) -> Any:
        """It is told each expert's range, and does not read the indices."""
        out = module.empty((len(tokens), 1, n), dtype=tokens.dtype, device=tokens.device)
        for rows, matrix in zip(ranges, weights, strict=True):
            module.matmul(tokens[rows, 0], matrix, out=out[rows, 0])
        return out

    peers = {f"{name} loop": peer for name, peer in arena.vendors(loop, "cuBLAS").items()}
    if isinstance(arena, CudaArena) and dtype is DType.bfloat16:
        torch = arena.module
        offsets = torch.asarray(stops, device="cuda")
        peers["PyTorch grouped"] = Contender(
            lambda tokens, weights, indices: torch._grouped_mm(tokens[:, 0], weights, offs=offsets)
        )
    return Trial(
        label(f"gather_mm, {'skewed' if is_skewed else 'even'}", dtype, *sizes),
        make_inputs,
        lambda a, b, indices: sk.gather_mm(a, b, rhs_indices=indices, sorted_indices=True),
        peers,
        in_float64(arena, loop),
        traffic=experts * (m * k + k * n + m * n) * dtype.itemsize,
        flops=2 * experts * m * n * k,
    )
