"""JIT kernels for products, attention, scans and reductions, open to your own operators."""

import sys as _sys

if _sys.platform == "win32":
    raise ImportError(
        "steelkit does not run on Windows, as its kernels need POSIX threads and signals; install "
        "it in WSL (the Windows Subsystem for Linux), which can also use an NVIDIA GPU"
    )

from steelkit import math
from steelkit._api.attention import scaled_dot_product_attention
from steelkit._api.gathered import gather_mm, gather_qmm, segmented_mm
from steelkit._api.products import addmm, block_masked_mm, matmul
from steelkit._api.quantized import dequantize, quantize, quantized_matmul
from steelkit._api.reductions import all, any, logsumexp, max, min, prod, reduce, softmax, sum
from steelkit._api.runtime import get_num_threads, op, set_num_threads
from steelkit._api.scans import cummax, cummin, cumprod, cumsum, logcumsumexp, scan

__version__ = "0.1.0"

__all__ = [
    "addmm",
    "all",
    "any",
    "block_masked_mm",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "dequantize",
    "gather_mm",
    "gather_qmm",
    "get_num_threads",
    "logcumsumexp",
    "logsumexp",
    "math",
    "matmul",
    "max",
    "min",
    "op",
    "prod",
    "quantize",
    "quantized_matmul",
    "reduce",
    "scaled_dot_product_attention",
    "scan",
    "segmented_mm",
    "set_num_threads",
    "softmax",
    "sum",
]
