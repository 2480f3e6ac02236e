"""Drawn attention on uneven sequences: padded, packed or in pages, and perhaps with dropout."""

import numpy as np
from ml_dtypes import float8_e4m3fn, float8_e5m2
from support.numerics import widened
from support.sequences import packed, padded, paged

from fuzz.attention import DEPTHS, SINKS, add_functions, expected_of, with_a_bad_row
from fuzz.draws import COMMON_FLOATS, FINITE_VALUES, Call, normal
from fuzz.estimates import Estimate

QUERIES = [1, 1, 1, 0, 2, 5, 16, 17, 64, 129, 200]
KEYS = [0, 1, 7, 63, 64, 65, 128, 300, 1031]


def uneven_attention(draws):
    key_heads, group = draws.choose([1, 2, 3, 8]), draws.choose([1, 1, 2, 7])
    heads, head_dim, dtype = key_heads * group, draws.choose(DEPTHS), draws.choose(COMMON_FLOATS)
    float8s = [] if draws.backend.library == "mlx" else [float8_e4m3fn, float8_e5m2]
    key_dtype = draws.choose([dtype] * 6 + float8s)
    width = draws.choose([head_dim, head_dim, head_dim, draws.choose(DEPTHS)])
    arrange, most = draws.choose([paged, paged, packed, packed, padded]), draws.choose([3, 7, 11])
    count = draws.choose([3, 1, 2, 6])
    lengths = np.array([draws.rng.choice(x, count) for x in (QUERIES[:most], KEYS)]).T
    if arrange is padded:
        lengths[:, 0] = lengths[0, 0]

    def sequence(queries, keys):
        flavours = [normal] if key_dtype != dtype else [*FINITE_VALUES * 4, with_a_bad_row]
        return (
            draws.array((1, heads, queries, head_dim), dtype, FINITE_VALUES),
            draws.array((1, key_heads, keys, head_dim), key_dtype, flavours[:1]),
            draws.array((1, key_heads, keys, width), key_dtype, flavours),
        )

    sequences = [sequence(*pair) for pair in lengths.tolist()]
    room = {
        paged: (draws.choose([16, 16, 1, 5, 64, 256]), draws.vary([0, 3]), draws.vary([0, 2])),
        packed: (draws.vary([0, 3]), draws.vary([0, 70]), draws.choose([0, 0, 2])),
        padded: (),
    }
    layout = arrange(sequences, *room[arrange])
    options = _options(draws, (1, heads, *lengths.max(0).tolist()), dtype)

    rows = layout.matrices[0].shape[:-1]
    out = Estimate(np.zeros((*rows, width), np.longdouble), np.zeros((*rows, width)), dtype)
    rows = rows if arrange is padded else rows[::-1]
    lse = Estimate(np.full(rows, -np.inf, np.longdouble), np.zeros(rows), widened(dtype))
    for number, own in enumerate(sequences):
        parts = expected_of(draws.backend, *own, dtype, True, first_batch=number, **options)
        for whole, part in zip((out, lse), parts, strict=True):
            layout.of_queries(whole.value, number)[...] = part.value
            layout.of_queries(whole.error, number)[...] = part.error
    options |= layout.options | {"return_lse": True}
    return Call(layout.function.__name__, layout.matrices, options, (out, lse))


def _options(draws, largest_shape, dtype):
    modifies_scores, masks = draws.chance(6), draws.chance(5)
    options = {} if masks else {"mask": draws.choose([None, "causal", "causal"])}
    if draws.chance(4):
        options["window_size"] = draws.vary([40, 1, 64, 129])
    if draws.chance(4):
        options["sinks"] = draws.array(largest_shape[1:2], np.float32, SINKS)
    if draws.chance(4):
        options |= {"dropout_p": draws.vary([0.1, 0.5, 1.0]), "seed": draws.vary([1, -(2**63)])}
    if modifies_scores or masks:
        options["query_offset"] = largest_shape[3]  # the operands must hold every position
        add_functions(draws, largest_shape, dtype, options, modifies_scores, masks)
        del options["query_offset"]
    return options
