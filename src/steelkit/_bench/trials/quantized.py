"""Trials of products with quantized weights, against dense ones in the dtype of `x`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import steelkit as sk
from steelkit._bench import quantized_peers
from steelkit._bench.arenas import Arena
from steelkit._bench.contenders import Contender, is_installed
from steelkit._bench.cuda_arena import CudaArena
from steelkit._bench.trials import Trial, label
from steelkit._ir.dtypes import DType
from steelkit._ir.formats import E2M1, MODES, Encoding

_MAX_ROWS_FOR_MLX = 16  # its CPU kernel takes seconds for more
_ROUNDED_TOLERANCE = 2**-4  # 8-bit activations are off by 0.6% of a typical result


class _Format(NamedTuple):
    mode: str
    encoding: Encoding

    @staticmethod
    def of(kind: int | str) -> "_Format":
        """From a mode, or the bits of affine weights."""
        if isinstance(kind, str):
            return _Format(kind, MODES[kind])
        return _Format("affine", MODES["affine"]._replace(bits=kind))

    @property
    def name(self) -> str:
        return f"{self.encoding.bits}-bit" if self.encoding.is_affine else self.mode

    @property
    def options(self) -> dict[str, Any]:
        return {"bits": self.encoding.bits, "mode": self.mode}

    def bytes_of(self, count: int, dtype: DType) -> int:
        of_group = 2 * dtype.itemsize if self.encoding.is_affine else 1
        return count * self.encoding.bits // 8 + count // self.encoding.group_size * of_group

    def weights(self, arena: Arena, dtype: DType, lines: int, length: int) -> list[Any]:
        """Words, scales and any biases. The codes spread as those of normal weights do."""
        (_, bits, group_size, _), values = self.encoding, arena.normal(DType.float32, lines, length)
        if not self.encoding.is_affine:
            return [*sk.quantize(values, **self.options)]
        top, middle = 2**bits - 1, 2 ** (bits - 1)
        levels = values * (top / 5) + (middle + 0.5)
        words = _words(arena, arena.cast(levels.clip(0, top), DType.uint8), bits)
        scales = (5 + arena.normal(DType.float32, lines, length // group_size) / 2) / top
        return [words, arena.cast(scales, dtype), arena.cast(-middle * scales, dtype)]

    def dense(self, arena: Arena, dtype: DType, words: Any, scales: Any, *biases: Any) -> Any:
        codes, module = _codes(arena, words, self.encoding.bits), arena.module
        if self.encoding.codes == "e2m1":
            table = module.asarray([*E2M1, *(-x for x in E2M1)], device=codes.device)
            codes = table[arena.cast(codes, DType.int32)]
        elif self.encoding.codes == "e4m3":
            codes = arena.bits_as(codes, DType.float8_e4m3fn)
        if self.encoding.scales == "e4m3":
            scales = arena.cast(arena.bits_as(scales, DType.float8_e4m3fn), DType.float32)
        elif self.encoding.scales == "e8m0":
            scales = 2.0 ** (arena.cast(scales, DType.float32) - 127)
        weights = arena.cast(codes, dtype.widened).reshape(*scales.shape, -1)
        weights *= scales[..., None]
        for bias in biases:
            weights += bias[..., None]
        return arena.cast(weights.reshape(len(words), -1), dtype)


def packed_product(
    arena: Arena, dtype: DType, sizes: Sequence[int], kind: int | str = 4, transpose: bool = True
) -> Trial:
    """Sizes are (m, n, k). With `transpose` the weights are (n, k), as in a linear layer."""
    (m, n, k), packed = sizes, _Format.of(kind)
    lines, length = (n, k) if transpose else (k, n)

    def dense(wanted: DType, x: Any, *weights: Any) -> tuple[Any, Any]:
        return arena.cast(x, wanted), packed.dense(arena, wanted, *weights)

    def product(module: Any, x: Any, w: Any) -> Any:
        return x @ (w.T if transpose else w)

    def on_dense(peer: Contender) -> Contender:
        return peer._replace(convert=lambda *arrays: peer.convert(*dense(dtype, *arrays)))

    options = {"transpose": transpose, **packed.options}
    vendors = arena.vendors(product, "cuBLAS")
    peers = {f"{dtype.short_name} {name}": on_dense(peer) for name, peer in vendors.items()}
    if isinstance(arena, CudaArena):
        if (dtype, kind, transpose) == (DType.bfloat16, 4, True):
            group_size = packed.encoding.group_size
            peers["PyTorch int4"] = quantized_peers.pytorch_int4(arena.module, group_size)
    elif is_installed("mlx") and m <= _MAX_ROWS_FOR_MLX:
        peers["MLX"] = quantized_peers.mlx(options)
    return Trial(
        label(f"{packed.name} matmul{'' if transpose else ' nn'}", dtype, *sizes),
        lambda: [arena.normal(dtype, m, k), *packed.weights(arena, dtype, lines, length)],
        functools.partial(sk.quantized_matmul, **options),
        peers,
        lambda *arrays: product(arena.module, *dense(DType.float64, *arrays)),
        traffic=packed.bytes_of(n * k, dtype) + (m * k + m * n) * dtype.itemsize,
        flops=2 * m * n * k,
    )


def rounded_product(arena: Arena, sizes: Sequence[int], bits: int) -> Trial:
    """Under `precision="int8"`, on a CPU. Without ONNX Runtime, the peer is our own default."""
    trial = packed_product(arena, DType.float32, sizes, bits)
    peers = {'precision="full"': Contender(trial.ours)}
    if is_installed("onnxruntime") and is_installed("onnx"):
        group_size = MODES["affine"].group_size
        peers = {"ONNX Runtime": quantized_peers.onnx_runtime_int8(bits, group_size)}
    return trial._replace(
        label=f"{trial.label}, int8",
        ours=functools.partial(trial.ours, precision="int8"),
        peers=peers,
        tolerance=_ROUNDED_TOLERANCE,
        peak=(DType.float32, 4),
        is_cold=True,
    )


def quantized_experts(
    arena: Arena, dtype: DType, sizes: Sequence[int], kind: int | str = 4
) -> Trial:
    """Sizes are (experts, tokens, n, k). The tokens are sorted, and spread evenly over the experts.

    The peer is our own `gather_mm`, on the same weights in the dtype of `x`.
    """
    (experts, tokens, n, k), packed = sizes, _Format.of(kind)
    chosen = (np.arange(tokens) * experts // tokens).astype(np.int32)

    def make_inputs() -> list[Any]:
        x, parts = arena.normal(dtype, tokens, 1, k), packed.weights(arena, dtype, experts * n, k)
        indices = arena.module.asarray(chosen, device=x.device)
        return [x, indices, *(part.reshape(experts, n, -1) for part in parts)]

    def reference(x: Any, indices: Any, *weights: Any) -> Any:
        out = arena.module.empty((tokens, 1, n), dtype=arena.module.float64, device=x.device)
        for expert in np.unique(chosen).tolist():
            rows = slice(*np.searchsorted(chosen, [expert, expert + 1]).tolist())
            w = packed.dense(arena, DType.float64, *(part[expert] for part in weights))
            out[rows, 0] = arena.cast(x[rows, 0], DType.float64) @ w.T
        return out

    restore = functools.partial(sk.dequantize, **packed.options, dtype=dtype)
    dense = Contender(
        lambda x, indices, w: sk.gather_mm(x, w.mT, None, indices, sorted_indices=True),
        lambda x, indices, *w: (x, indices, restore(*w)),
    )
    options = {"sorted_indices": True, **packed.options}
    of_weights = packed.bytes_of(min(experts, tokens) * n * k, dtype)
    return Trial(
        label(f"{packed.name} gather_qmm", dtype, *sizes),
        make_inputs,
        lambda x, indices, *w: sk.gather_qmm(x, *w, **options | {"rhs_indices": indices}),
        {f"{dtype.short_name} gather_mm": dense},
        reference,
        traffic=of_weights + tokens * (k + n) * dtype.itemsize,
        flops=2 * tokens * n * k,
    )


def _words(arena: Arena, codes: Any, bits: int) -> Any:
    """Eight codes fill the first `bits` bytes of an int64."""
    module, lines = arena.module, len(codes)
    eights: Any = sum(arena.cast(codes[:, i::8], DType.int64) << i * bits for i in range(8))
    octets = eights.view(module.uint8).reshape(lines, -1, 8)[..., :bits]
    return octets.reshape(lines, -1).view(module.uint32)


def _codes(arena: Arena, words: Any, bits: int) -> Any:
    octets = words.view(arena.module.uint8)
    eights = sum(arena.cast(octets[:, i::bits], DType.int64) << i * 8 for i in range(bits))
    codes = [arena.cast(eights >> i * bits & 2**bits - 1, DType.uint8) for i in range(8)]
    return arena.module.stack(codes, -1)
