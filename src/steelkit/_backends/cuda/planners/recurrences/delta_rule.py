"""Plans for the gated delta rule in chunks: three launches each way."""

from typing import Any

from steelkit._backends.cuda.hardware import Hardware
from steelkit._backends.cuda.plan import Function, Launch, Plan
from steelkit._backends.cuda.planners.elementwise import plan_map, plan_zeros
from steelkit._backends.cuda.planners.folds.reduction import plan_reduction
from steelkit._backends.cuda.planners.matrices import LEAST_BLOCK
from steelkit._backends.cuda.planners.recurrences import delta_tiles
from steelkit._backends.cuda.planners.recurrences.delta_arrays import (
    CHUNK,
    DeltaArrays,
    has_vector_decays,
)
from steelkit._backends.cuda.planners.recurrences.steps import plan_steps
from steelkit._backends.cuda.portable.recurrences.chunks import LEAST_TOKENS, Tokens
from steelkit._backends.cuda.portable.recurrences.delta_gradients import delta_gradients
from steelkit._backends.cuda.portable.recurrences.delta_solve import delta_solve
from steelkit._backends.cuda.portable.recurrences.delta_sweep import (
    delta_sweep,
    delta_sweep_both_ways,
)
from steelkit._backends.cuda.portable.recurrences.delta_vector_gradients import (
    delta_vector_gradients,
)
from steelkit._integers import ceil_div
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import read
from steelkit._ir.problems import MapProblem, RecurrenceProblem
from steelkit._ir.problems.recurrences import COLUMNS
from steelkit._ir.problems.rows import summed
from steelkit._ir.view import View, only_views


def suits_chunks(problem: RecurrenceProblem, hardware: Hardware) -> bool:
    """If the columns are a value's, and the sizes and dtypes suit the tensor cores."""
    (*_, columns, steps, keys), rule = problem.shape, problem.delta_rule
    if rule is None or steps < LEAST_TOKENS.value or hardware.longest_tile_side < CHUNK:
        return False
    arithmetic, most_keys = delta_tiles.arithmetic_of(rule, hardware), delta_tiles.MOST_KEYS
    is_fast = arithmetic.operand.is_half or arithmetic.precision != "ieee"
    if has_vector_decays(rule):
        is_fast, most_keys = arithmetic.operand is DType.bfloat16, delta_tiles.MOST_USUAL_KEYS
    shared = only_views(Tokens(*rule.inputs)._replace(v=None))
    return (
        is_fast
        and problem.state_dtypes == (DType.float32,)
        and not any(x.dtype.is_float8 for x in only_views([*rule.inputs, rule.out]))
        and not any(x.strides[COLUMNS] for x in shared)
        and columns >= LEAST_BLOCK
        and LEAST_BLOCK <= keys <= most_keys
    )


def plan_in_chunks(plan: Plan, problem: RecurrenceProblem) -> None:
    if problem.forward:
        _Planner(plan, problem).backward(problem.forward)
    else:
        _Planner(plan, problem).forward()


class _Planner:
    def __init__(self, plan: Plan, problem: RecurrenceProblem) -> None:
        assert problem.delta_rule
        self._plan, self._problem, self._rule = plan, problem, problem.delta_rule
        self._tiles = delta_tiles.choose_tiles(problem, self._rule, plan.hardware)
        self._arithmetic = self._tiles.sweep.arithmetic
        self._arrays = DeltaArrays(plan, problem, self._rule, self._tiles.use_tma)
        self._stash = self._arrays.new_stash(self._arithmetic.operand)

    def forward(self) -> None:
        problem, arrays = self._problem, self._arrays
        assert self._rule.out
        flags = self._plan.temporary((*problem.shape[:-2], 1, 1), DType.int32)
        is_left, out = flags.broadcast_to(problem.shape), arrays.along(self._rule.out, COLUMNS)
        self._solve(LEAST_TOKENS.value)
        self._sweep(
            delta_sweep,
            out=arrays.matrices(out, self._tiles.sweep.columns),
            initial=tuple(map(arrays.of_state, problem.initial)),
            final=arrays.of_state(problem.final[0]),
            is_left=arrays.of_state(is_left, [COLUMNS]),
            SEED=Function(problem.seed, len(problem.initial)),
        )
        plan_steps(self._plan, problem, only=is_left)

    def backward(self, forward: RecurrenceProblem) -> None:
        problem, arrays, v = self._problem, self._arrays, self._arrays.inputs.v
        if self._rule.out:
            d_out = arrays.readable(arrays.along(self._rule.out, COLUMNS))
        else:
            d_out = plan_zeros(self._plan, v.shape[-1:], v.dtype).broadcast_to(v.shape)
        targets = arrays.by_token([*self._rule.gradients, None])
        terms = Tokens(*(x and self._terms_of(x) for x in targets))

        self._solve(least_length=0)
        self._sweep(
            delta_sweep_both_ways,
            d_out=arrays.matrices(d_out, self._tiles.sweep.columns),
            dv=terms.v and arrays.matrices(terms.v, self._tiles.sweep.columns),
            initial=tuple(map(arrays.of_state, forward.initial)),
            d_final=tuple(map(arrays.of_state, problem.initial)),
            d_initial=arrays.of_state(problem.final[0]),
            SEED=Function(forward.seed, len(forward.initial)),
            D_SEED=Function(problem.seed, len(problem.initial)),
        )
        if any(others := terms._replace(v=None)):
            self._gradients(d_out, others)
        for target, partial in zip(targets, terms, strict=True):
            if partial != target:
                total = summed([read(partial)], [target], target.shape, target.broadcast_axes)
                plan_reduction(self._plan, total)

    def _solve(self, least_length: int) -> None:
        """It loads by pointers: outside a loop, Triton waits for each TMA load before the next."""
        arrays, keys, arithmetic = self._arrays, self._tiles.solve_keys, self._arithmetic
        stash = self._stash._replace(updates=None, d_updates=None, states=None, d_states=None)
        # In bfloat16, keys that are alike would magnify the inverse's errors.
        precision = "tf32" if arithmetic.operand.is_half else arithmetic.precision
        arguments = {
            "tokens": arrays.tokens(arrays.inputs._replace(v=None), None, None),
            "stash": arrays.stash(stash, keys, 0),
            "KEYS": keys,
            "least_length": least_length,
            "ARITHMETIC": arithmetic,
            "INVERSION": arithmetic._replace(operand=DType.float32, precision=precision),
        }
        options = {"registers": self._tiles.solve_registers, "contracts": False}
        self._launch(delta_solve, f"{keys}", arrays.places, arguments, **options)

    def _sweep(self, kernel: Any, **arguments: Any) -> None:
        """Without contraction, a sequence's results have the same bits in any tile."""
        arrays, tile, inputs = self._arrays, self._tiles.sweep, self._arrays.inputs
        read = inputs._replace(q=None, k=None) if self._stash.queries else inputs
        arguments |= {
            "tokens": arrays.tokens(read._replace(gamma=None), tile.keys, tile.columns),
            "stash": arrays.stash(self._stash._replace(overlaps=None), tile.keys, tile.columns),
            "TILE": tile,
        }
        tiles = ceil_div(self._problem.shape[COLUMNS], tile.columns)
        programs = delta_tiles.count_sweeps(self._problem) * tiles
        options = {"warps": self._tiles.sweep_warps, "contracts": False}
        self._launch(kernel, f"{tile.columns}x{tile.keys}", programs, arguments, **options)

    def _gradients(self, d_out: View, terms: Tokens) -> None:
        arrays, tiles, tile = self._arrays, self._tiles, self._tiles.gradients
        unused = dict.fromkeys(["weights", "inverses", "queries", "keys", "remaining_keys"])
        arguments = {
            "tokens": arrays.tokens(arrays.inputs, tile.keys, tile.columns),
            "d_out": arrays.matrices(d_out, tile.columns),
            "gradients": arrays.tokens(terms, tile.keys, tile.columns),
            "stash": arrays.stash(self._stash._replace(**unused), tile.keys, tile.columns),
            "TILE": tile,
        }
        kernel = delta_vector_gradients if self._stash.queries else delta_gradients
        options = {"warps": tiles.gradient_warps, "stages": tiles.gradient_stages}
        self._launch(kernel, f"{tile.columns}x{tile.keys}", arrays.places, arguments, **options)

    def _terms_of(self, target: View) -> View:
        """Where heads share q and k, each first stores its own term."""
        if target.broadcast_axes:
            target = self._plan.temporary(target.shape, DType.float32)
        if self._problem.sequences:  # they may leave out some tokens
            plan_map(self._plan, MapProblem.zeros(target))
        return target

    def _launch(
        self, kernel: Any, tile: str, programs: int, arguments: dict[str, Any], **options: Any
    ) -> None:
        name, arguments = (
            f"{self._arithmetic.operand.short_name}_{tile}",
            arguments | self._arrays.shared,
        )
        self._plan.launches.append(Launch(kernel, name, programs, arguments, **options))
