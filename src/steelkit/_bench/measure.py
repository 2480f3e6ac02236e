"""From a Trial to a row of the report."""

import operator
import statistics
import time
from typing import Any

from steelkit._bench.arenas import Arena
from steelkit._bench.cases.groups import Case
from steelkit._bench.contenders import Contender
from steelkit._bench.report import Peer, Row
from steelkit._bench.trials import Trial
from steelkit._ir.dtypes import DType, parse_dtype
from steelkit._ir.expr.trace import flatten

_OURS = "steelkit"
_CACHES_OF_INPUT = 3
_MAX_INPUT_SETS = 128
_COLD_BYTES = 200 << 20  # a few times the last cache that some cores of a server share

# Relative to an element's size plus the typical one's: each rounding to a half, or float32's
# rounding over sums of some thousands of terms.
_TOLERANCES = {
    DType.float16: 2**-6,
    DType.bfloat16: 2**-6,
    DType.float32: 1e-4,
    DType.float64: 1e-12,
}


def measure(arena: Arena, case: Case, trial: Trial) -> Row:
    inputs = [trial.make_inputs()]
    started = time.perf_counter()
    result = trial.ours(*trial.convert(*inputs[0]))
    first_call = time.perf_counter() - started
    results, is_right = flatten([result]), None
    if trial.reference:
        pairs = zip(results, flatten([trial.reference(*inputs[0])]), strict=True)
        is_right = all(_agrees(arena, trial, *pair) for pair in pairs)

    on_host = case.family in ("host", "shapes")
    moving = trial.traffic / arena.roofline.bandwidth()
    dtype, multiple = trial.peak or (parse_dtype(results[0].dtype), 1)
    computing = trial.flops and trial.flops / (multiple * arena.roofline.peak(dtype))
    cached = _CACHES_OF_INPUT * arena.cache_bytes
    while not on_host and len(inputs) < min(cached / trial.traffic, _MAX_INPUT_SETS):
        inputs.append(trial.make_inputs())
    while (
        trial.is_cold
        and not cached
        and len(inputs) < min(_COLD_BYTES / trial.traffic, _MAX_INPUT_SETS)
    ):
        inputs.append([array.copy("K") for array in inputs[0]])

    def timer(contender: Contender) -> Any:
        if on_host:
            return arena.host_timer(contender, inputs)
        return arena.timer(contender, inputs, heats=computing > moving)

    failures = {}
    if trial.timers:
        timers = {_OURS: trial.timers[0], **trial.timers[1]}
    else:
        timers = {_OURS: timer(Contender(trial.ours, trial.convert))}
        for name, contender in trial.peers.items():
            try:
                timers[name] = timer(contender)
            except Exception as error:  # a peer may lack a kernel for this case or this machine
                failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]

    rounds = arena.race(timers)
    ours = rounds.pop(_OURS)
    seconds = statistics.median(ours)
    # Round by round, so that a machine whose speed drifts slows both sides of each ratio.
    peers = [
        Peer(name, statistics.median(times), statistics.median(map(operator.truediv, times, ours)))
        for name, times in rounds.items()
    ]
    work, unit = (trial.flops, "FLOP/s") if computing > moving else (trial.traffic, "B/s")
    return Row(
        family=case.family,
        group=case.group,
        label=trial.label,
        is_right=is_right,
        first_call_seconds=first_call,
        seconds=seconds,
        rate=work / seconds,
        unit=unit,
        roofline_share=None if on_host else max(moving, computing) / seconds,
        peers=sorted(peers, key=lambda peer: peer.speed_up),
        failed_peers=failures,
    )


def _agrees(arena: Arena, trial: Trial, result: Any, reference: Any) -> bool:
    dtype = parse_dtype(result.dtype)
    result, reference = (arena.widened(x) for x in (result, reference))
    # A row's errors follow its own size: causal attention's first rows are far above the typical.
    squares = reference.reshape(reference.shape or 1) ** 2
    of_kin = sum(squares.mean(axes, keepdims=True) for axes in trial.kin_axes)
    typical = (squares.mean() + squares.mean(-1)[..., None] + of_kin) ** 0.5
    tolerance = _TOLERANCES.get(dtype, 0) * (trial.half_roundings if dtype.is_half else 1)
    allowed = (trial.tolerance or tolerance) * (abs(reference) + typical)
    return result.shape == reference.shape and bool((abs(result - reference) <= allowed).all())
