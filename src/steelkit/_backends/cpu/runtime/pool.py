"""Which threads run a call: steelkit's own, or those that the arrays' library already keeps busy.

A library's OpenMP workers spin for a while after each of its operations, and would take the cores
from ours. So its arrays are worked on by its threads.
"""

import ctypes
import os
import threading
import warnings
from typing import Any

from steelkit import _threads
from steelkit._backends.cpu.runtime import workers
from steelkit._backends.cpu.runtime.workers import State
from steelkit._backends.simd import compiler, routines, target
from steelkit._ir.library import Library, OpenMP


class Pool:
    def __init__(self, threads: int, team: OpenMP | None) -> None:
        self.threads = threads
        self._state = state = (ctypes.c_int64 * (State.SHARES + threads * workers.SHARE_WORDS))()
        self.address = ctypes.addressof(state)
        state[State.THREADS], state[State.SUBMIT] = threads, _address_of(workers.submit_job)
        if team is not None:
            state[State.GOMP_PARALLEL], state[State.OMP_GET_THREAD_NUM] = team.functions
            state[State.JOIN_TEAM] = _address_of(workers.join_team)
            return
        _callable(workers.initialise_pool, 1)(state)
        try:
            self._start_workers()
        except BaseException:  # Ctrl-C, for one
            self.retire()
            raise

    def _start_workers(self) -> None:
        """Callers wait for tasks and not for workers, so one that fails to start is harmless."""
        work = _callable(workers.work_in_pool, 2)
        for number in range(1, self.threads):
            try:
                # The thread's frame keeps the state alive, even while the interpreter exits.
                threading.Thread(None, work, "steelkit", (self._state, number), daemon=True).start()
            except RuntimeError as error:
                message = f"steelkit has only {number} of its {self.threads} threads ({error})"
                remedy = "ask for fewer with STEELKIT_NUM_THREADS or set_num_threads"
                warnings.warn(f"{message}; {remedy}", RuntimeWarning, stacklevel=1)
                return

    def retire(self) -> None:
        _callable(workers.retire_pool, 1)(self._state)


_pools: dict[OpenMP | None, Pool] = {}
os.register_at_fork(after_in_child=_pools.clear)  # a child has none of the workers


def pool_for(library: Library) -> Pool:
    threads, team = _threads.count(), library.openmp()
    # Resizing an OpenMP team destroys its threads, so it is used at its own size or not at all. It
    # may be half our size, since PyTorch counts cores and we count hardware threads.
    if team is not None and max(threads // 2, 2) <= (members := team.count_threads()) <= threads:
        threads = members
    else:
        team = None
    pool = _pools.get(team)
    return pool if pool is not None and pool.threads == threads else _replace(threads, team)


def _replace(threads: int, team: OpenMP | None) -> Pool:
    with compiler.lock:
        old = _pools.get(team)
        if old is None or old.threads != threads:
            _pools[team] = Pool(threads, team)
            if old is not None:
                old.retire()
        return _pools[team]


def _address_of(routine: routines.Routine) -> int:
    return routines.address_of(routine, target.host())


def _callable(routine: routines.Routine, word_count: int) -> Any:
    """The routine as a Python function, which releases the GIL."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * word_count)(_address_of(routine))
