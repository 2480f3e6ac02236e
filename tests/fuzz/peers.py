"""The same call in NumPy, PyTorch and MLX. A peer gives None where the contracts differ.

Peers round halves at every step, so they are given float32 in their place.
"""

import importlib
import importlib.util
import math

import numpy as np
import torch
from support.backends import flatten
from support.numerics import HALVES, is_float

SCAN_FLAGS = {"reverse": False, "inclusive": True}
OURS_ALONE = {"epilogue", "prologue", "operands", "dtype", "sinks", "window_size", "query_offset"}
OURS_ALONE |= {"key_lengths"}
WITHOUT_PEERS = {"map", "rowwise", "rms_norm", "layer_norm", "log_softmax", "rope", "minmax"}
WITHOUT_PEERS |= {"scaled_mm", "varlen_attn"}
WITHOUT_PEERS |= {"cross_entropy", "linear_cross_entropy", "mean", "var", "std", "argmax", "argmin"}


def _are_moderate(arrays):
    """Peers differ on NaNs under masks, and may overflow by scaling a factor first."""
    return all(((abs(x) < 1e6) | (x.dtype.kind == "u")).all() for x in arrays)


def from_numpy(name, x, *others, **options):
    ufuncs = {"cummax": np.maximum, "cummin": np.minimum, "logcumsumexp": np.logaddexp}
    if name == "matmul":
        return x @ others[0]
    if name in ("sum", "prod", "min", "max", "all", "any"):
        return getattr(np, name)(x, **options)
    if options.items() >= SCAN_FLAGS.items() and name in ("cumsum", "cumprod"):
        return getattr(np, name)(x, options["axis"])
    if options.items() >= SCAN_FLAGS.items() and options["axis"] is not None and is_float(x.dtype):
        return ufuncs[name].accumulate(x, options["axis"])
    return None


def from_pytorch(name, *arguments, **options):
    arrays = [x for x in arguments if isinstance(x, np.ndarray)]
    if any(x.dtype.kind == "u" and x.itemsize > 1 for x in arrays):  # it has few kernels for those
        return None
    x, *others = (torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in arguments)
    axis, result = options.get("axis"), None
    if name == "matmul" and x.dtype == others[0].dtype:
        result = x @ others[0]
    elif name == "addmm" and len({x.dtype for x in arrays}) == 1 and _are_moderate(arrays):
        a, b, alpha, beta = others
        result = torch.addmm(x, a, b, alpha=alpha, beta=beta) if a.ndim == b.ndim == 2 else None
    elif name == "scaled_dot_product_attention":
        result = _attention_of_pytorch(x, *others, **options) if _are_moderate(arrays) else None
    elif not isinstance(axis, int) or options.get("reverse") or options.get("inclusive") is False:
        return None
    elif name in ("sum", "prod", "min", "max", "all", "any"):
        function = getattr(torch, {"min": "amin", "max": "amax"}.get(name, name))
        result = function(x, axis, keepdim=options["keepdims"])
    elif name in ("cumsum", "cumprod", "cummax", "cummin"):
        result = flatten([getattr(torch, name)(x, axis)])[0]
    elif name == "logsumexp" and x.is_floating_point():
        result = torch.logsumexp(x, axis, options["keepdims"])
    elif name in ("softmax", "logcumsumexp") and x.is_floating_point():
        result = getattr(torch, name)(x, axis)
    return None if result is None else result.numpy()


def _attention_of_pytorch(q, k, v, mask=None, scale=None, return_lse=False):
    queries, keys = q.shape[2], k.shape[2]
    if isinstance(mask, str):
        mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    elif mask is not None:
        mask = torch.from_numpy(mask).expand(*q.shape[:3], keys)
    if q.dtype != k.dtype or (mask is not None and mask.dtype not in (torch.bool, q.dtype)):
        return None
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, attn_mask=mask, scale=scale, enable_gqa=True)


def from_mlx(name, *arguments, **options):
    mx = importlib.import_module("mlx.core")
    arrays = [x for x in (*arguments, *options.values()) if isinstance(x, np.ndarray)]
    if not _mlx_agrees(name, arrays, arguments, options):
        return None
    function = getattr(mx, name, None)
    if name == "scaled_dot_product_attention":
        function, head_dim = mx.fast.scaled_dot_product_attention, arrays[0].shape[-1]
        options = {"scale": options.get("scale", head_dim**-0.5), "mask": options.get("mask")}

    def converted(x):
        return mx.array(x) if isinstance(x, np.ndarray) else x

    keywords = {key: converted(value) for key, value in options.items()}
    result = function(*map(converted, arguments), **keywords)
    return tuple(map(np.array, result)) if isinstance(result, list) else np.array(result)


def _mlx_agrees(name, arrays, arguments, options):
    """See docs/migrating.md. MLX also has narrower sums of integers, and little for float64."""
    if any(x.dtype == np.float64 or x.size == 0 for x in arrays):
        return False
    if options.get("group_size") in (16, 256) or options.get("bits") == 1:
        return False
    if name == "dequantize":  # MLX's `scale * code` overflows by itself
        return not (abs(arrays[1]) > np.finfo(np.float32).max / 256).any()
    if name in ("min", "max", "all", "any", "cummin", "cummax", "quantize"):
        return True
    if name == "scaled_dot_product_attention":
        q, k, *_ = arrays
        mask = options.get("mask")
        keeps_a_key = mask is None or (isinstance(mask, str) and q.shape[2] <= k.shape[2])
        return keeps_a_key and _are_moderate(arrays)
    if name == "block_masked_mm":
        if _masks_a_shared_operand(*arguments[:2], options):
            return False
        return _are_moderate(arrays) and all(x.ndim >= 2 for x in arrays) and arguments[2] < 128
    if name == "addmm":
        return _are_moderate(arrays)
    if name == "quantized_matmul":
        return _are_moderate(arrays) and arrays[1].ndim == 2
    if name == "gather_qmm":
        return _are_moderate(arrays)
    if name == "segmented_mm":
        return bool((np.diff(arguments[2].astype(int)) >= 0).all())
    return is_float(arrays[0].dtype)


def _masks_a_shared_operand(a, b, options):
    batch = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    operands = {"mask_lhs": a, "mask_rhs": b}
    return any(name in options and math.prod(x.shape[:-2]) < batch for name, x in operands.items())


PEERS = {"NumPy": from_numpy, "PyTorch": from_pytorch}
if importlib.util.find_spec("mlx"):
    PEERS["MLX"] = from_mlx


def _may_overflow_on_the_way(factors):
    exponents = abs(np.log2(abs(factors.astype(float))))
    return is_float(factors.dtype) and exponents[np.isfinite(exponents)].sum() > 120


def answers(call):
    """The results of each peer that has this call, by the peer's name."""
    is_exact_in_halves = call.name in ("quantize", "dequantize")
    has_halves = any(isinstance(x, np.ndarray) and x.dtype in HALVES for x in call.arguments)
    if (
        call.name in WITHOUT_PEERS
        or call.options.keys() & OURS_ALONE
        or call.options.get("precision") == "int8"
        or (is_exact_in_halves and has_halves)
    ):
        return {}

    if call.name in ("prod", "cumprod") and _may_overflow_on_the_way(*call.arguments):
        return {}

    if call.name == "matmul" and all(x.dtype.kind in "iu" for x in call.arguments):
        return {}  # their sums wrap at 8 or 16 bits

    def plain(x):
        if not isinstance(x, np.ndarray):
            return x
        return np.array(x, np.float32 if x.dtype in HALVES else x.dtype, order="C")

    options = {name: plain(x) for name, x in call.options.items() if name != "precision"}
    results = {
        name: peer(call.name, *map(plain, call.arguments), **options)
        for name, peer in PEERS.items()
    }
    return {name: flatten([result]) for name, result in results.items() if result is not None}
