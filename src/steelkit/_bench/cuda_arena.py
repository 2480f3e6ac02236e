"""Benchmarks on a GPU. Calls are replayed from a CUDA graph, so the host's time is left out."""

import importlib
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

from steelkit._bench import contenders
from steelkit._bench.arenas import Arena, Inputs, Timer, versions_of
from steelkit._bench.contenders import Contender, Formula, is_installed
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType


class CudaArena(Arena):
    _FULL_ROUNDS = 11  # the clock swings by several percent under the power limit
    PEAK_SIDE = 8192
    COPY_BYTES = 512 << 20
    _STINT_SECONDS = 0.004
    _HOT_STINT_SECONDS = 0.05  # the card throttles on power, and takes this long to settle
    _LONG_CALL_SECONDS = 0.1  # one that takes longer is timed just once, and is put in no graph
    _LEAST_CALLS_IN_GRAPH = 4

    def __init__(self, quick: bool) -> None:
        super().__init__(quick)
        self.module = torch = importlib.import_module("torch")
        torch.manual_seed(0)
        gpu = torch.cuda.get_device_properties()
        self.machine, self.cache_bytes = gpu.name, gpu.L2_cache_size
        self.versions = versions_of("torch", "triton") | {
            "CUDA": torch.version.cuda,
            "cuDNN": str(torch.backends.cudnn.version()),
        }
        self.libraries = {"PyTorch": contenders.eager_torch}
        if not quick:  # each of these compiles for seconds
            self.libraries["torch.compile"] = contenders.compiled_torch
            for name, library in (("CuPy", contenders.cupy), ("JAX", contenders.jax)):
                if is_installed(name.lower()):
                    self.libraries[name] = library
                    self.versions |= versions_of(name.lower())

    def timer(self, contender: Contender, inputs: Inputs, heats: bool) -> Timer:
        inputs = [contender.convert(*arrays) for arrays in inputs]
        stint_seconds = self._HOT_STINT_SECONDS if heats else self._STINT_SECONDS
        by_clock = self._by_clock(contender, inputs)
        by_clock(1)
        once = by_clock(1)
        if once > self._LONG_CALL_SECONDS:
            return lambda: once
        run = by_clock if contender.wait else self._by_graph(contender, inputs)
        calls = round(stint_seconds / run(len(inputs))) + 1

        def stint() -> float:
            run(calls)
            return run(calls)

        return stint

    def _by_clock(self, contender: Contender, inputs: Inputs) -> Callable[[int], float]:
        """Calls are queued ahead, so for large inputs this too is the GPU's time."""
        wait = contender.wait or (lambda result: self.synchronize())

        def run(calls: int) -> float:
            self.synchronize()
            start = time.perf_counter()
            for arrays in itertools.islice(itertools.cycle(inputs), calls):
                result = contender.function(*arrays)
            wait(result)
            return (time.perf_counter() - start) / calls

        return run

    def _by_graph(self, contender: Contender, inputs: Inputs) -> Callable[[int], float]:
        cuda = self.module.cuda
        try:  # a call that waits for the GPU cannot be captured, and trying would break later ones
            cuda.set_sync_debug_mode("error")
            contender.function(*inputs[0])
        finally:
            cuda.set_sync_debug_mode("default")
        graph = cuda.CUDAGraph()
        inputs = [*inputs] * ceil_div(self._LEAST_CALLS_IN_GRAPH, len(inputs))
        with cuda.graph(graph):
            # Results are kept until the end, so that they too take turns in L2.
            list(itertools.starmap(contender.function, inputs))

        def run(calls: int) -> float:
            start, stop = (cuda.Event(enable_timing=True) for _ in range(2))
            replays = max(1, calls // len(inputs))
            graph.replay()  # so that the GPU is busy when the clock starts
            start.record()
            for _ in range(replays):
                graph.replay()
            stop.record()
            stop.synchronize()
            return float(start.elapsed_time(stop)) / 1e3 / (replays * len(inputs))

        return run

    def synchronize(self) -> None:
        self.module.cuda.synchronize()

    def cast(self, array: Any, dtype: DType) -> Any:
        return array.to(getattr(self.module, dtype.name))

    def from_numpy(self, array: Any) -> Any:
        return self.module.from_numpy(array).cuda()

    def bits_as(self, array: Any, dtype: DType) -> Any:
        return array.view(getattr(self.module, dtype.name))

    def vendors(
        self, formula: Formula, gpu_name: str, dtype: DType = DType.float32
    ) -> dict[str, Contender]:
        return {gpu_name: contenders.eager_torch(formula)}

    def _standard_normal(self, shape: Sequence[int]) -> Any:
        return self.module.randn(shape, device="cuda")
