"""Calls for which JAX and MLX must give the gradients that PyTorch does."""

import numpy as np

import steelkit as sk
from support.backends import BACKENDS
from support.calls import CALLS
from support.numerics import assert_same_bits, sample


def layer(x):
    """It keeps a residual, and has a Python number and an operand."""

    def epilogue(product, bias, gain):
        return sk.math.tanh(gain * product + bias)

    return sk.matmul(x.T, x, epilogue=epilogue, operands=(x[0], 0.01))


# Each of these reads its argument once, so no framework adds gradients in an order of its own.
READ_ONCE = {name: CALLS[name] for name in ("softmax", "cumsum-columns", "cummax-rows", "reduce")}
OTHERS = {name: CALLS[name] for name in ("block_masked_mm", "score functions")} | {"layer": layer}


def check_against_pytorch(backend, rng, name, transform=lambda function: function):
    call, x = (READ_ONCE | OTHERS)[name], sample(rng, (37, 24))
    cotangent = sample(rng, call(x).shape)
    [got] = backend.gradients(transform(call), (x,), cotangent)
    [want] = BACKENDS["torch"].gradients(call, (x,), cotangent)
    if name in READ_ONCE:
        assert_same_bits(got, want)
    else:  # a sum of a few such gradients, in another order
        assert abs(got - want).max() <= 8 * np.finfo(np.float32).eps * abs(want).max()


NAMES = [*READ_ONCE, *OTHERS]
