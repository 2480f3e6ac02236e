"""Which calls of an accelerated model are ours: those in which its own code is slower.

Under batch invariance all that can be are ours, or a size would decide whose bits a token gets.
Each call is judged anew, as a model may since have been moved, cast or set to train.
The limits are where the two took equally long, on a Zen 3, a Zen 5, a Skylake and an Ice Lake.
"""

import importlib.util
import math
import platform
from typing import NamedTuple

import torch
from torch import Tensor

from steelkit import _invariance
from steelkit._ops.attention.attending import MAX_HEAD_DIM

_HALVES = (torch.bfloat16, torch.float16)
_FLOATS = (torch.float32, *_HALVES)


class Rival(NamedTuple):
    """What PyTorch is good at on a kind of CPU, with instructions that we do not use."""

    fast_products: tuple[torch.dtype, ...] = ()  # but for a few rows, which memory bounds
    fast_attention: tuple[torch.dtype, ...] = ()
    max_float32_rows: float = 1023  # if watched. With more, BLAS is at the roofline too


PLAIN_X86 = Rival()
ZEN = Rival((torch.bfloat16,), max_float32_rows=math.inf)  # MKL has half our speed on Zen 5
AMX = Rival(_HALVES, _HALVES)


def _rival() -> Rival | None:
    """None where nothing has been timed."""
    if platform.machine() != "x86_64":
        return None
    if torch.cpu._is_amx_tile_supported():
        return AMX
    return ZEN if torch.cpu._is_avx512_bf16_supported() else PLAIN_X86


RIVAL = _rival()
_HAS_TRITON = importlib.util.find_spec("triton") is not None

_FEW_ROWS = 4
_MIN_WEIGHTS = 1 << 16
_MIN_AUTOCAST_ROWS = 32  # PyTorch keeps a weight's cast, and we make it at each call
_MIN_WATCHED_WEIGHTS = 1 << 19  # which pay for our Python, under autograd or the compiler

# Attention's work is its scores times the head size.
_MIN_WORK = 1 << 18
_MIN_WATCHED_WORK = 1 << 21
_MIN_HALF_DECODING_WORK = 1 << 15

# The fewer of PyTorch's operations a kernel replaces, the more elements pay for its Python.
_MIN_WATCHED_NORM = 1 << 12
_MIN_ELEMENTS = 1 << 16  # of a rotation, a gate or a loss
_MIN_WATCHED_GATE = 1 << 19
_MIN_LOGITS = 1 << 22  # that are not stored
_MAX_STEP_TOKENS = 8

_GPU_HEAD_DIMS = (64, 128, 256)
_MIN_GPU_QUERIES = 1024
_MIN_GPU_QUERIES_OVER_SDPA = 4096  # from here the lead over cuDNN pays for transposing the result


def can_win_product(*tensors: Tensor) -> bool:
    """At some sizes. On the H100 a plain product is only as fast as cuBLAS's."""
    dtype = working_dtype(tensors[0])
    is_uniform = all(x.is_cpu and working_dtype(x) == dtype for x in tensors)
    return (RIVAL is not None or _invariance.is_on()) and is_uniform and dtype in _FLOATS


def wins_product(x: Tensor, weight: Tensor, rows: int, weights: int) -> bool:
    """Of one that we can win. The tensors' sizes are given apart, since they may be Sizes."""
    if _invariance.is_on():
        return True
    assert RIVAL is not None
    dtype, is_watched = working_dtype(weight), _is_watched(x, weight)
    if dtype in RIVAL.fast_products and (rows > _FEW_ROWS or is_watched):
        return False
    if dtype == torch.float32 and rows > RIVAL.max_float32_rows and is_watched:
        return False
    if dtype != weight.dtype and rows < _MIN_AUTOCAST_ROWS:
        return False
    is_costly = dtype == torch.float32 and is_watched
    return weights >= (_MIN_WATCHED_WEIGHTS if is_costly else _MIN_WEIGHTS)


def can_win(*tensors: Tensor | None) -> bool:
    """In work other than products. Those that are integers are indices."""
    x, *others = (each for each in tensors if each is not None)
    if not all(y.device == x.device and y.dtype in (*_FLOATS, torch.int64) for y in others):
        return False
    if _invariance.is_on():
        return x.dtype in _FLOATS and x.is_cpu
    return x.dtype in _FLOATS and (RIVAL is not None if x.is_cpu else _is_hopper(x))


def _has(x: Tensor, elements: int) -> bool:
    return _invariance.is_on() or x.numel() >= elements


def wins_norm(x: Tensor, *others: Tensor | None) -> bool:
    return _has(x, _MIN_WATCHED_NORM) or not _is_watched(x, *others)


def wins_rotation(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if _is_watched(cos, sin):  # for which ours has no gradient
        return False
    return _has(q, _MIN_ELEMENTS) or (is_step(len(q) * q.shape[2]) and not _is_watched(q, k))


def wins_gate(gate: Tensor, value: Tensor) -> bool:
    return _has(gate, _MIN_WATCHED_GATE if _is_watched(gate, value) else _MIN_ELEMENTS)


def wins_loss(logits: Tensor) -> bool:
    return can_win(logits) and _has(logits, _MIN_ELEMENTS)


def wins_recurrence(x: Tensor, *others: Tensor | None) -> bool:
    """On a GPU the model's own code may be a package's tuned kernel."""
    return x.is_cpu


def wins_experts(x: Tensor, up: Tensor, down: Tensor, rows: int) -> bool:
    """`rows` counts a token once for each of its experts."""
    if not can_win_product(x, up, down):
        return False
    return wins_product(x, up, math.ceil(rows / len(up)), up.numel())


def wins_fused_loss(x: Tensor, weight: Tensor) -> bool:
    """It copies the weight, so the logits must be larger."""
    rows, dtype = math.prod(x.shape[:-1]), working_dtype(x)
    if not can_win(x, weight) or working_dtype(weight) != dtype:
        return False
    if RIVAL and x.is_cpu and dtype in RIVAL.fast_products:
        return False
    return rows * len(weight) >= max(_MIN_LOGITS, weight.numel())


def is_step(tokens: int) -> bool:
    """Whether a call is of decoding, whose few shapes are each worth a compiled program."""
    return tokens <= _MAX_STEP_TOKENS


def wins_attention(
    q: Tensor, k: Tensor, v: Tensor, stock: str, is_causal: bool, has_bias: bool, has_dropout: bool
) -> bool:
    """`stock` is "sdpa" or "eager". The bias is one of positions."""
    dtype, (_, _, queries, head_dim) = working_dtype(q), q.shape
    if max(head_dim, v.shape[3]) > MAX_HEAD_DIM:
        return False
    if q.is_cpu and _invariance.is_on():
        return dtype in _FLOATS
    if q.is_cpu:
        if not RIVAL or dtype not in _FLOATS:
            return False
        if dtype in RIVAL.fast_attention and queries > _FEW_ROWS:
            return False
        work = q.numel() * k.shape[2]
        # Reentrant checkpointing runs a call without autograd and then with it, for the same draws.
        if has_dropout or _is_watched(q, k, v):
            return work >= _MIN_WATCHED_WORK
        return work >= (_MIN_HALF_DECODING_WORK if queries == 1 and dtype in _HALVES else _MIN_WORK)

    if dtype not in _HALVES or head_dim not in _GPU_HEAD_DIMS or has_bias or has_dropout:
        return False
    if stock == "eager":
        return queries >= _MIN_GPU_QUERIES and _is_hopper(q)
    is_long = queries >= _MIN_GPU_QUERIES_OVER_SDPA and head_dim >= 128
    return is_long and is_causal and not _is_watched(q, k, v) and _is_hopper(q)


def _is_hopper(x: Tensor) -> bool:
    """ROCm calls its devices "cuda" too, and gives an MI250 the capability (9, 0)."""
    if not x.is_cuda or torch.version.hip is not None or not _HAS_TRITON:
        return False
    return torch.cuda.get_device_capability(x.device) == (9, 0)


def working_dtype(x: Tensor) -> torch.dtype:
    device = "cuda" if x.is_cuda else "cpu"
    is_cast = x.dtype in _FLOATS and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


def _is_watched(*tensors: Tensor | None) -> bool:
    given = (x for x in tensors if x is not None)
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in given)
    return needs_gradient or torch.compiler.is_compiling()
