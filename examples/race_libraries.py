"""What a call costs on JAX's and MLX's arrays, beside each library's own function, on the CPU.

pip install . jax "mlx[cpu]"
python examples/race_libraries.py
"""

import functools
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np

import steelkit as sk

ROUNDS, SMALL_CALLS = 15, 200
FURTHER_CALLS = 10

Function = Callable[[Any], Any]


def race(contenders: list[Function], x: Any, wait: Function, calls: int) -> list[float]:
    """The median seconds of a call of each. They take turns, so that a busy spell slows all."""
    timers = [timeit.Timer(lambda f=function: wait(f(x))) for function in contenders]
    rounds = [[timer.timeit(calls) / calls for timer in timers] for _ in range(1 + ROUNDS)]
    return [*map(statistics.median, zip(*rounds[1:], strict=True))]  # the first round compiles


def print_row(name: str, module: Any, wait: Function, wrap: Function = lambda f: f) -> None:
    small, large = (module.array(np.ones(shape, np.float32)) for shape in (16, (4096, 4096)))
    sums = [wrap(each.sum) for each in (sk, module)]
    scans = [wrap(functools.partial(each.cumsum, axis=1)) for each in (sk, module)]
    print(
        f"{name:16}",
        *(f"{1e6 * seconds:10.0f} µs" for seconds in race(sums, small, wait, SMALL_CALLS)),
        *(f"{1e3 * seconds:10.0f} ms" for seconds in race(scans, large, wait, 1)),
    )


def chain(x: Any, length: int) -> Any:
    for _ in range(length):
        x = sk.cumsum(x)
    return x


def print_costs_of_xla() -> None:
    chains = [jax.jit(functools.partial(chain, length=1 + more)) for more in (0, FURTHER_CALLS)]
    one, many = race(chains, jnp.ones(16), jax.block_until_ready, SMALL_CALLS)
    print(f"Each further call in a jitted function: {1e6 * (many - one) / FURTHER_CALLS:.0f} µs")

    arrays = iter([jnp.ones(length) for length in range(100, 100 + ROUNDS)])
    firsts = timeit.repeat(lambda: sk.sum(next(arrays)), number=1, repeat=ROUNDS)
    print(f"The first call on a new shape in JAX: {1e3 * statistics.median(firsts):.0f} ms")


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    mx.set_default_device(mx.cpu)
    titles = ("sum of 16", "the library's", "cumsum", "the library's")
    print(f"{'Arrays':16}", *(f"{title:>13}" for title in titles))
    print_row("NumPy", np, wait=np.asarray)
    print_row("JAX", jnp, jax.block_until_ready)
    print_row("JAX, under jit", jnp, jax.block_until_ready, jax.jit)
    print_row("MLX", mx, mx.eval)
    print_costs_of_xla()


if __name__ == "__main__":
    main()
