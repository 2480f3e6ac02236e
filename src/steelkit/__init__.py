"""JIT kernels for products, attention, scans and reductions, open to your own operators."""

import sys as _sys

if _sys.platform == "win32":
    raise ImportError(
        "steelkit does not run on Windows, as its kernels need POSIX threads and signals; install "
        "it in WSL (the Windows Subsystem for Linux), which can also use an NVIDIA GPU"
    )

from steelkit import math
from steelkit._api.attention import scaled_dot_product_attention, varlen_attn
from steelkit._api.compiling import compile
from steelkit._api.gathered import gather_mm, gather_qmm, segmented_mm
from steelkit._api.products import (
    addmm,
    block_masked_mm,
    linear_cross_entropy,
    matmul,
    matmul_reduce,
    scaled_mm,
)
from steelkit._api.quantized import dequantize, qqmm, quantize, quantized_matmul
from steelkit._api.recurrences import gated_delta_update, recurrence
from steelkit._api.reductions import all, any, logsumexp, max, min, prod, reduce, softmax, sum
from steelkit._api.rows import cross_entropy, layer_norm, log_softmax, map, rms_norm, rope, rowwise
from steelkit._api.runtime import batch_invariant, get_num_threads, op, set_num_threads
from steelkit._api.scans import cummax, cummin, cumprod, cumsum, logcumsumexp, scan
from steelkit._api.statistics import argmax, argmin, mean, minmax, std, var

__version__ = "0.1.0"

__all__ = [
    "addmm",
    "all",
    "any",
    "argmax",
    "argmin",
    "batch_invariant",
    "block_masked_mm",
    "compile",
    "cross_entropy",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "dequantize",
    "gated_delta_update",
    "gather_mm",
    "gather_qmm",
    "get_num_threads",
    "layer_norm",
    "linear_cross_entropy",
    "log_softmax",
    "logcumsumexp",
    "logsumexp",
    "map",
    "math",
    "matmul",
    "matmul_reduce",
    "max",
    "mean",
    "min",
    "minmax",
    "op",
    "prod",
    "qqmm",
    "quantize",
    "quantized_matmul",
    "recurrence",
    "reduce",
    "rms_norm",
    "rope",
    "rowwise",
    "scaled_dot_product_attention",
    "scaled_mm",
    "scan",
    "segmented_mm",
    "set_num_threads",
    "softmax",
    "std",
    "sum",
    "var",
    "varlen_attn",
]
