"""Where a benchmark runs: how arrays are made there, who the peers are, and how calls are timed."""

import importlib
import importlib.metadata
import importlib.util
import random
import statistics
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import threadpoolctl

from steelkit import _threads
from steelkit._cpu.simd.target import host
from steelkit._dtypes import DType

Call: TypeAlias = Callable[[], Any]


def _installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def has_gpu() -> bool:
    if not (_installed("torch") and _installed("triton")):
        return False
    return bool(importlib.import_module("torch").cuda.is_available())


def _versions(*packages: str) -> str:
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)


class Arena(ABC):
    module: ModuleType  # of the arrays that steelkit is given
    peers: dict[str, ModuleType]
    _FULL_ROUNDS: int

    def __init__(self, quick: bool) -> None:
        self._rounds = 3 if quick else self._FULL_ROUNDS
        self._rng = np.random.default_rng(0)

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def normal(self, dtype: DType, *shape: int) -> Any: ...

    @abstractmethod
    def widen(self, array: Any) -> Any:
        """The array in float64."""

    @abstractmethod
    def for_peer(self, module: ModuleType, array: Any) -> Callable[[], Any]:
        """A function that gives the array as that peer computes fastest with it."""

    @abstractmethod
    def _timer(self, call: Call) -> Callable[[], float]:
        """A function that runs `call` for a stint, and gives its seconds."""

    def race(self, calls: Mapping[str, Call]) -> dict[str, list[float]]:
        """Each call's seconds in each round. The order is shuffled, as each affects the next."""
        timers = {name: self._timer(call) for name, call in calls.items()}
        samples = defaultdict(list)
        for _ in range(self._rounds):
            for name in random.sample(list(timers), len(timers)):
                samples[name].append(timers[name]())
        return samples


class CpuArena(Arena):
    module = np
    _FULL_ROUNDS = 15
    _STINT_SECONDS = 0.06
    _PAUSE_SECONDS = 0.15  # for the last library's idle threads to stop spinning

    def __init__(self, quick: bool) -> None:
        super().__init__(quick)
        self.peers = {"NumPy": np}
        if _installed("torch"):
            self.peers["PyTorch"] = importlib.import_module("torch")
            self.peers["PyTorch"].set_num_threads(_threads.count())
        threadpoolctl.threadpool_limits(_threads.count())

    def describe(self) -> str:
        machine = f"{host().cpu}, {8 * host().vector_bytes}-bit vectors, {_threads.count()} threads"
        return f"CPU: {machine}; {_versions(*(peer.__name__ for peer in self.peers.values()))}"

    def normal(self, dtype: DType, *shape: int) -> Any:
        return self._rng.standard_normal(shape, np.float32).astype(dtype.numpy, copy=False)

    def widen(self, array: Any) -> Any:
        return array.astype(np.float64)

    def for_peer(self, module: ModuleType, array: Any) -> Callable[[], Any]:
        # Both peers are much faster on halves if they convert them first.
        is_half = array.itemsize == 2
        if module is np:
            return lambda: array.astype(np.float32) if is_half else array
        bits = module.from_numpy(array.view(f"i{array.itemsize}"))
        tensor = bits.view(getattr(module, array.dtype.name))
        return lambda: tensor.float() if is_half else tensor

    def _timer(self, call: Call) -> Callable[[], float]:
        def stint() -> float:
            time.sleep(self._PAUSE_SECONDS)
            call()
            times, stop = [], time.perf_counter() + self._STINT_SECONDS
            while (start := time.perf_counter()) < stop:
                call()
                times.append(time.perf_counter() - start)
            return statistics.median(times)

        return stint


class CudaArena(Arena):
    _FULL_ROUNDS = 5
    _STINT_SECONDS = 0.04
    _CALLS_IN_GRAPH = 5

    def __init__(self, quick: bool) -> None:
        super().__init__(quick)
        self.module = importlib.import_module("torch")
        self.module.manual_seed(0)
        self.peers = {"PyTorch": self.module}

    def describe(self) -> str:
        return f"GPU: {self.module.cuda.get_device_name()}; {_versions('torch', 'triton')}"

    def normal(self, dtype: DType, *shape: int) -> Any:
        return self.module.randn(shape, dtype=getattr(self.module, dtype.name), device="cuda")

    def widen(self, array: Any) -> Any:
        return array.double()

    def for_peer(self, module: ModuleType, array: Any) -> Callable[[], Any]:
        return lambda: array

    def _timer(self, call: Call) -> Callable[[], float]:
        """Calls are replayed from a CUDA graph, so this is the GPU's time, without the host's."""
        cuda = self.module.cuda
        call()
        graph = cuda.CUDAGraph()
        with cuda.graph(graph):
            for _ in range(self._CALLS_IN_GRAPH):
                call()

        def replay(times: int) -> float:
            start, stop = (cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            for _ in range(times):
                graph.replay()
            stop.record()
            stop.synchronize()
            return float(start.elapsed_time(stop)) / 1e3 / times

        replays = max(1, round(self._STINT_SECONDS / replay(1)))

        def stint() -> float:
            replay(replays)  # the card throttles on power, so let it settle under this load
            return replay(replays) / self._CALLS_IN_GRAPH

        return stint
