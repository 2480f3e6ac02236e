"""Quantized matrices as a value: the results of `sk.quantize`, and how to read them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import steelkit as sk
from steelkit._ir.formats import MODES, WORD_BITS

add_bias = sk.op(lambda product, bias: product + bias)

_BLOCK_WEIGHTS = 1 << 22  # quantized at a time, which bounds the temporaries
_SMALLER_GROUPS = (128, 64, 32)  # those that MLX reads


class Format(NamedTuple):
    group_size: int
    bits: int
    mode: Any

    def fitted_to(self, width: int) -> "Format | None":
        """With smaller groups, if these do not divide the width. None if none do."""
        smaller = [x for x in _SMALLER_GROUPS if x < self.group_size and self.mode == "affine"]
        sizes = [x for x in (self.group_size, *smaller) if width % x == 0]
        is_whole = width * self.bits % WORD_BITS == 0
        return self._replace(group_size=sizes[0]) if sizes and is_whole else None


class Packed(NamedTuple):
    """Of shape (..., outputs, inputs). Words are int32, as PyTorch does little with uint32."""

    words: Tensor
    scales: Tensor
    biases: Tensor | None
    format: Format
    dtype: torch.dtype  # of the weights
    global_scale: Tensor | None = None  # nvfp4's, for each matrix of a stack

    @staticmethod
    def empty(like: Tensor, format: Format) -> "Packed":
        *rows, width = like.shape
        groups, is_affine = (*rows, width // format.group_size), MODES[format.mode].is_affine
        words = like.new_empty((*rows, width * format.bits // WORD_BITS), dtype=torch.int32)
        scales = like.new_empty(groups, dtype=like.dtype if is_affine else torch.uint8)
        biases = like.new_empty(groups) if is_affine else None
        return Packed(words, scales, biases, format, like.dtype)

    @staticmethod
    def of(weights: Tensor, format: Format) -> "Packed":
        weights = weights.detach()
        packed = Packed.empty(weights, format)
        step = max(1, _BLOCK_WEIGHTS // math.prod(weights.shape[1:]))
        for start in range(0, len(weights), step):
            block = slice(start, start + step)
            words, *factors = sk.quantize(weights[block], *format)
            for array, part in zip(packed.arrays, (words.view(torch.int32), *factors), strict=True):
                array[block] = part
        return packed

    @property
    def arrays(self) -> tuple[Tensor, ...]:
        return (self.words, self.scales) + (() if self.biases is None else (self.biases,))

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.scales.shape[:-1], self.scales.shape[-1] * self.format.group_size

    def dequantized(self) -> Tensor:
        if self.global_scale is not None:
            matrices = zip(self.words, self.scales, self.global_scale, strict=True)
            return torch.stack([self._dequantized(w, x, None, peak) for w, x, peak in matrices])
        return self._dequantized(self.words, self.scales, self.biases)

    def rows(self, indices: Tensor) -> Tensor:
        """Dequantized, as an embedding looks them up."""
        flat = indices.reshape(-1)
        rows = self._dequantized(*[torch.embedding(array, flat) for array in self.arrays])
        return rows.view(*indices.shape, rows.shape[1])

    def _dequantized(
        self, words: Tensor, scales: Tensor, biases: Tensor | None = None, peak: Any = None
    ) -> Tensor:
        return sk.dequantize(words, scales, biases, *self.format, peak, self.dtype)

    def product(
        self, x: Tensor, bias: Tensor | None, precision: Any, transpose: bool = True
    ) -> Tensor:
        return sk.quantized_matmul(
            *(x, self.words, self.scales, self.biases, transpose),
            *self.format,
            epilogue=None if bias is None else add_bias,
            operands=() if bias is None else (bias,),
            precision=precision,
        )
