"""Where a benchmark runs: how arrays are made there, who the peers are, and how calls are timed."""

import functools
import importlib
import itertools
import random
import statistics
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import threadpoolctl

from steelkit import _threads
from steelkit._backends.simd.target import host
from steelkit._bench import contenders
from steelkit._bench.contenders import Contender, Formula, Library, is_installed
from steelkit._ir.dtypes import DType

Inputs: TypeAlias = Sequence[Sequence[Any]]  # sets of arrays, which calls take in turn
Timer: TypeAlias = Callable[[], float]  # runs a stint of calls, and gives the seconds of one

_INTEGER_SPREAD = 20
_HOPELESS_FACTOR = 5
_FEWEST_ROUNDS, _LONG_RACE_SECONDS = 3, 120
_IDLE_CHECK_SECONDS, _IDLE_CHECKS = 0.01, 50
_HOST_CALLS = 300  # too few to fill a GPU's queue


class Arena(ABC):
    module: ModuleType  # of the arrays that steelkit is given
    machine: str
    versions: dict[str, str]
    libraries: dict[str, Library]
    cache_bytes = 0  # that inputs must not stay in
    _FULL_ROUNDS: int
    PEAK_SIDE: int  # of a product that runs at full speed
    COPY_BYTES: int

    def __init__(self, quick: bool) -> None:
        self.is_quick, self._rounds = quick, _FEWEST_ROUNDS if quick else self._FULL_ROUNDS
        self.roofline = Roofline(self)

    def normal(self, dtype: DType, *shape: int) -> Any:
        values = self._standard_normal(shape)
        return self.cast(values if dtype.is_float else values * _INTEGER_SPREAD, dtype)

    def widened(self, result: Any) -> Any:
        """One of the arena's arrays or a tensor, as float64 in the arena's library."""
        return self.cast(result.double() if hasattr(result, "double") else result, DType.float64)

    def peers(self, formula: Formula, dtype: DType = DType.float32) -> dict[str, Contender]:
        return {name: library(formula) for name, library in self.libraries.items()}

    def multiplies_in(self, dtype: DType) -> DType:
        """The dtype whose peak rate bounds a product of `dtype`."""
        return dtype

    def race(self, timers: Mapping[str, Timer]) -> dict[str, list[float]]:
        """Each call's seconds in each round. The order is shuffled, as each affects the next."""
        samples, stop = defaultdict(list), time.perf_counter() + _LONG_RACE_SECONDS
        for number in range(self._rounds):
            if number >= _FEWEST_ROUNDS and time.perf_counter() > stop:
                break
            for name in random.sample(list(timers), len(timers)):
                samples[name].append(timers[name]())
            # A peer far behind another cannot matter, and may take minutes.
            first, *peers = timers
            limit = _HOPELESS_FACTOR * min((samples[name][0] for name in peers), default=0)
            timers = {x: timers[x] for x in timers if x == first or samples[x][0] <= limit}
        return samples

    def host_timer(self, contender: Contender, inputs: Inputs) -> Timer:
        """For the time until a call returns."""
        function, arrays = contender.function, contender.convert(*inputs[0])

        def stint() -> float:
            function(*arrays)
            self.synchronize()
            start = time.perf_counter()
            for _ in range(_HOST_CALLS):
                function(*arrays)
            return (time.perf_counter() - start) / _HOST_CALLS

        return stint

    @abstractmethod
    def timer(self, contender: Contender, inputs: Inputs, heats: bool) -> Timer:
        """`heats` tells whether the call is bound by arithmetic, which lowers a chip's clock."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def cast(self, array: Any, dtype: DType) -> Any: ...

    @abstractmethod
    def from_numpy(self, array: np.ndarray) -> Any: ...

    @abstractmethod
    def bits_as(self, array: Any, dtype: DType) -> Any: ...

    @abstractmethod
    def vendors(
        self, formula: Formula, gpu_name: str, dtype: DType = DType.float32
    ) -> dict[str, Contender]:
        """The peers for work that on a GPU every library hands to the same kernel of NVIDIA's."""

    @abstractmethod
    def _standard_normal(self, shape: Sequence[int]) -> Any: ...


class Roofline:
    """The best rates of the peers: for an elementwise copy, and for a large square product."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._rates: dict[str, float] = {}

    def bandwidth(self) -> float:
        if "B/s" not in self._rates:
            count = self._arena.COPY_BYTES // DType.float32.itemsize
            arrays = [self._arena.normal(DType.float32, count) for _ in range(2)]
            seconds = self._fastest(lambda module, x, y: module.negative(x, out=y), arrays, False)
            self._rates["B/s"] = 2 * self._arena.COPY_BYTES / seconds
        return self._rates["B/s"]

    def peak(self, dtype: DType) -> float:
        dtype = self._arena.multiplies_in(dtype)
        key, side = f"{dtype.short_name} FLOP/s", self._arena.PEAK_SIDE
        if key not in self._rates:
            arrays = [self._arena.normal(dtype, side, side) for _ in range(2)]
            seconds = self._fastest(lambda module, a, b: a @ b.T, arrays, True)
            self._rates[key] = 2 * side**3 / seconds
        return self._rates[key]

    def measured(self) -> dict[str, float]:
        return self._rates

    def _fastest(self, formula: Formula, arrays: Sequence[Any], heats: bool) -> float:
        peers = self._arena.vendors(formula, "PyTorch")
        timers = {name: self._arena.timer(peer, [arrays], heats) for name, peer in peers.items()}
        return min(map(statistics.median, self._arena.race(timers).values()))


def versions_of(*packages: str) -> dict[str, str]:
    return {name: importlib.import_module(name).__version__ for name in packages}


def wait_for_idle_threads() -> None:
    """Until the last library's threads stop spinning, which takes OpenBLAS's some 0.1 s."""
    for _ in range(_IDLE_CHECKS):
        used = time.process_time()
        time.sleep(_IDLE_CHECK_SECONDS)
        if time.process_time() - used < _IDLE_CHECK_SECONDS / 10:
            return


class CpuArena(Arena):
    module = np
    _FULL_ROUNDS = 15
    PEAK_SIDE = 1536
    COPY_BYTES = 128 << 20
    _STINT_SECONDS = 0.06

    def __init__(self, quick: bool, stint_seconds: float | None = None) -> None:
        super().__init__(quick)
        self._stint_seconds = stint_seconds or self._STINT_SECONDS
        self._rng = np.random.default_rng(0)
        threads, vector_bits = _threads.count(), 8 * host().vector_bytes
        self.machine = f"{host().cpu}, {vector_bits}-bit vectors, {threads} threads"
        self.libraries, self.versions = {"NumPy": contenders.cpu_numpy}, versions_of("numpy")
        if is_installed("torch"):
            self.libraries["PyTorch"] = contenders.cpu_torch
            self.versions |= versions_of("torch")
            importlib.import_module("torch").set_num_threads(threads)
        threadpoolctl.threadpool_limits(threads)

    def timer(self, contender: Contender, inputs: Inputs, heats: bool) -> Timer:
        sets = (contender.convert(*arrays) for arrays in inputs)
        calls = itertools.cycle([functools.partial(contender.function, *each) for each in sets])

        def stint() -> float:
            wait_for_idle_threads()
            next(calls)()
            times, stop = [], time.perf_counter() + self._stint_seconds
            while (start := time.perf_counter()) < stop:
                next(calls)()
                times.append(time.perf_counter() - start)
            return statistics.median(times)

        return stint

    def peers(self, formula: Formula, dtype: DType = DType.float32) -> dict[str, Contender]:
        if not dtype.is_half:
            return super().peers(formula)
        converting = super().peers(contenders.in_float32(formula))
        peers = {f"{name} via float32": peer for name, peer in converting.items()}
        if "PyTorch" in self.libraries:  # NumPy has no fast kernel for halves
            peers["PyTorch"] = self.libraries["PyTorch"](formula)
        return peers

    def multiplies_in(self, dtype: DType) -> DType:
        return dtype.widened

    def synchronize(self) -> None:
        """Calls are done when they return."""

    def cast(self, array: Any, dtype: DType) -> Any:
        return np.asarray(array, dtype.numpy)

    def from_numpy(self, array: np.ndarray) -> Any:
        return array

    def bits_as(self, array: Any, dtype: DType) -> Any:
        return array.view(dtype.numpy)

    def vendors(
        self, formula: Formula, gpu_name: str, dtype: DType = DType.float32
    ) -> dict[str, Contender]:
        return self.peers(formula, dtype)

    def _standard_normal(self, shape: Sequence[int]) -> Any:
        return self._rng.standard_normal(shape, np.float32)
