"""What a user's editor shows. mypy checks this file with the sources; it is never run.

Each `type: ignore` marks a mistake that must be caught: mypy reports one that it does not need.
"""

from typing import Any, assert_type

import jax
import mlx.core as mx
import numpy as np
import torch
from numpy.typing import NDArray

import steelkit as sk


def results_are_of_their_inputs_kind(
    array: NDArray[np.float32], tensor: torch.Tensor, weight: torch.nn.Parameter
) -> None:
    assert_type(sk.all(array, np.int64(0)), NDArray[Any])
    assert_type(sk.sum([[1, 2], [3, 4]], (0, 1)), NDArray[Any])
    assert_type(sk.cumsum(range(3), out=array), NDArray[Any])
    assert_type(sk.cummax(tensor, 0, out=tensor), torch.Tensor)
    assert_type(sk.softmax(weight), torch.Tensor)
    assert_type(sk.matmul([1.0, 2.0], weight, dtype=torch.float32), torch.Tensor)
    assert_type(sk.addmm(0.5, tensor, weight), torch.Tensor)
    assert_type(sk.block_masked_mm(tensor, tensor, mask_out=[[True]]), torch.Tensor)
    assert_type(sk.logsumexp(jax.numpy.ones(3)), jax.Array)
    assert_type(sk.logcumsumexp(mx.ones(3)), mx.array)


def attention_gives_a_pair_on_request(x: torch.Tensor, wanted: bool) -> None:
    attend = sk.scaled_dot_product_attention
    assert_type(attend(x, x, x, mask="causal", sinks=x), torch.Tensor)
    assert_type(attend(x, x, x, mask=lambda b, h, i, j: j <= i), torch.Tensor)
    assert_type(attend(x, x, x, mask=x, return_lse=True), tuple[torch.Tensor, torch.Tensor])
    either = attend(x, x, x, return_lse=wanted)
    assert_type(either, torch.Tensor | tuple[torch.Tensor, torch.Tensor])


@sk.op
def decay(earlier: tuple[Any, Any], later: tuple[Any, Any]) -> tuple[Any, Any]:
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def state(gain: float, h: float) -> float:
    return h


def folds_have_the_structure_of_their_last_stage(x: torch.Tensor, array: NDArray[Any]) -> None:
    assert_type(decay((1, 0), (1, 0)), tuple[Any, Any])
    assert_type(sk.reduce(np.add, array, 0, axis=[0, 1]), NDArray[Any])
    assert_type(sk.reduce(np.add, (x, x), 0, prologue=np.multiply), torch.Tensor)
    assert_type(sk.reduce(np.add, x, 0, epilogue=lambda s: (s, -s)), tuple[torch.Tensor, ...])
    assert_type(sk.scan(np.add, array, 0, 0, initial=1.0), NDArray[Any])
    assert_type(sk.scan(decay, (0.5, x), (1, 0), axis=0), tuple[torch.Tensor, ...])
    assert_type(sk.scan(decay, (x, x), (1, 0), 0, epilogue=state), torch.Tensor)


def mistakes_are_caught(x: torch.Tensor) -> None:
    sk.sum("text")  # type: ignore[arg-type]
    sk.sum(x, dim=0)  # type: ignore[call-arg]
    sk.matmul(x, x, precision="half")  # type: ignore[arg-type]
    sk.scaled_dot_product_attention(x, x, x, mask="casual")  # type: ignore[arg-type]
    sk.scaled_dot_product_attention(x, x, x, is_causal=True)  # type: ignore[call-overload]
    sk.math.gelu(x)  # type: ignore[arg-type]
    decay((1, 0))  # type: ignore[call-arg]
