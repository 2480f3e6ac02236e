"""Trials of a CPU kernel in less kind settings: among other work, and in a new process."""

import contextlib
import importlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import steelkit as sk
from steelkit._bench.arenas import Arena, Timer, wait_for_idle_threads
from steelkit._bench.contenders import Contender, as_tensors
from steelkit._bench.trials import Trial, in_float64, label
from steelkit._bench.trials.products import product
from steelkit._ir.dtypes import DType

_CROWDED_STINT_SECONDS = 0.25  # many of the scheduler's time slices

# The neighbour ends when its parent does, however that happens.
_NEIGHBOUR = """
import os
parent = os.getppid()
print(flush=True)
while os.getppid() == parent: pass
"""

_NEW_PROCESS = """
import sys, time
import numpy as np
start = time.perf_counter()
import steelkit as sk
if sys.argv[1] != "import":
    x = np.ones((256, 256), np.float32)
    sk.any(x[0]), sk.any(x, 1)  # so that LLVM and the threads are ready
    calls = {
        "sum": lambda: sk.sum(x, 1),
        "cumsum": lambda: sk.cumsum(x, 1),
        "GEMV": lambda: sk.matmul(x, x[0]),
        "GEMM": lambda: sk.matmul(x, x),
        "attention": lambda: sk.scaled_dot_product_attention(*[x.reshape(1, 4, 256, 64)] * 3),
        "attention variant": lambda: sk.scaled_dot_product_attention(
            *[x.reshape(1, 4, 256, 64)] * 3,
            mask=lambda b, h, i, j, slopes: abs(i - j) < 64,
            score_mod=lambda s, b, h, i, j, slopes: s + slopes[h] * (j - i),
            operands=(x[0],),
        ),
    }
    start = time.perf_counter()
    calls[sys.argv[1]]()
print(time.perf_counter() - start)
"""


def between_torch_ops(arena: Arena, dtype: DType, sizes: Sequence[int]) -> Trial:
    """A product of tensors, with an operation of PyTorch's before it and after."""

    def chain(multiply: Callable[..., Any]) -> Callable[..., Any]:
        return lambda a, b: multiply(a.relu(), b).relu()

    torch = importlib.import_module("torch")
    return product(arena, dtype, sizes)._replace(
        label=label("relu, matmul nt, relu", dtype, *sizes),
        ours=chain(sk.matmul),
        convert=as_tensors,
        peers={"PyTorch": Contender(chain(torch.matmul), as_tensors)},
        reference=in_float64(arena, lambda module, a, b: (a.clip(0) @ b).clip(0)),
    )


@contextlib.contextmanager
def _busy_neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _NEIGHBOUR], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            process.stdout.readline()
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    threads = sk.get_num_threads()
    sk.set_num_threads(1)
    try:
        yield
    finally:
        sk.set_num_threads(threads)


def beside_busy_process(arena: Arena, build: Callable[..., Trial], *arguments: Any) -> Trial:
    """Against steelkit on one thread of an idle machine. Times are means, so that stalls count."""
    trial = build(arena, *arguments)
    inputs = trial.make_inputs()

    def timer(setting: Callable[[], contextlib.AbstractContextManager[None]]) -> Timer:
        def stint() -> float:
            wait_for_idle_threads()
            with setting():
                trial.ours(*inputs)
                calls, start = 0, time.perf_counter()
                while (elapsed := time.perf_counter() - start) < _CROWDED_STINT_SECONDS:
                    trial.ours(*inputs)
                    calls += 1
            return elapsed / calls

        return stint

    return trial._replace(timers=(timer(_busy_neighbour), {"one thread": timer(_one_thread)}))


def new_process(arena: Arena, what: str, is_cached: bool) -> Trial:
    """The time of the import, or of a kernel's first call. There is no peer, and no answer."""
    kept = tempfile.TemporaryDirectory()

    def seconds_with(cache: str) -> float:
        environment = os.environ | {"STEELKIT_CACHE_DIR": cache}
        command = [sys.executable, "-c", _NEW_PROCESS, what]
        return float(subprocess.check_output(command, env=environment))

    def stint() -> float:
        with tempfile.TemporaryDirectory() as empty:
            return seconds_with(kept.name if is_cached else empty)

    if is_cached:
        stint()
    action = (
        "import steelkit" if what == "import" else f"{'load' if is_cached else 'compile'} {what}"
    )
    return Trial(action, tuple, tuple, {}, None, traffic=0, timers=(stint, {}))
