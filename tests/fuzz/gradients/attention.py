"""The formula of attention."""

import math

import numpy as np
import torch
from support.numerics import is_float, widened

from fuzz.attention import Hiding, features_of, kept_scores, positions, unseen_keys
from fuzz.gradients import functions, steps


def _modified(tape, scores, dtype, options):
    """With -inf where a key is masked."""
    shape = scores.shape
    kept, mask = tape.condition(kept_scores(shape, dtype, options)), options.get("mask")
    score_mod = options.get("score_mod")
    if score_mod is not None and not isinstance(score_mod, Hiding):
        *inputs, number = positions(shape, options)
        for at, table in enumerate(options["operands"][:-1], start=4):
            inputs[at] = functions.Indexed(tape, table) if is_float(table.dtype) else inputs[at]
        values = functions.taken(kept, [scores, *features_of(*inputs, number)])
        [scores] = functions.apply(tape, score_mod, values, widened(dtype))
        # The slopes of a score_mod multiply its gradient, even where that is NaN and they are 0.
        scores = scores + steps.zeroed(True, 0 * sum(filter(torch.is_tensor, values)))
    if isinstance(mask, np.ndarray) and mask.dtype != np.bool:
        scores = steps.rounded_sum(scores, steps.cast(tape[mask], widened(dtype)), widened(dtype))
    return torch.where(kept, steps.in_rows(scores.expand(shape)), -math.inf)


def _negligible(total):
    """A weight under epsilon cubed may count as 0."""
    return lambda x: (x.magnitude + x.error).clamp(max=total * x.precision.epsilon**3)


def scaled_dot_product_attention(tape, q, k, v, return_lse, sinks=None, **options):
    dtype, shape = tape.backend.promote(q.dtype, k.dtype), (*q.shape[:3], k.shape[2])
    heads = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    # A key that is not finite concerns only the queries that see it, whose rows are left open.
    is_bad = ~(np.isfinite(k).all(-1) & np.isfinite(v).all(-1))
    is_left_out = is_bad | unseen_keys(shape, k.shape[1], dtype, options)
    k, v = (steps.zeroed(is_left_out[..., None], tape[x])[:, heads] for x in (k, v))
    scores = (tape[q] @ k.mT) * options.get("scale", q.shape[-1] ** -0.5)
    spoiling = torch.where(torch.tensor(is_bad)[:, heads, None], math.inf, 0)

    # A GPU's tensor cores take the weights, and the gradients of the scores, as halves.
    factors = dtype if tape.backend.uses_triton else widened(dtype)
    scores = steps.loosened(scores, lambda _: spoiling, steps.rounding_to(factors))
    scores = _modified(tape, steps.in_rows(scores), dtype, options)
    sinks = tape.constant(-math.inf) if sinks is None else tape[sinks][:, None, None]
    scores = torch.cat([scores, sinks.expand(*shape[:3], 1)], -1)
    weights, peak = steps.exponentials(scores, _negligible)
    total = weights.sum(-1, keepdim=True)
    total = torch.where(peak == -math.inf, 1, total)
    most = total.magnitude
    weighted = steps.loosened(weights[..., :-1], steps.rounding_to(factors, most)) @ v
    # The backward pass reads the stored result.
    out = steps.loosened(weighted, steps.rounding_to(dtype, most)) / total
    return (out, (peak + total.log())[..., 0]) if return_lse else out
