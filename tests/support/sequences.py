"""Batches of uneven sequences, laid out padded, packed or in pages, and checked one by one.

Memory that belongs to no sequence holds NaN, and unused entries of a table are out of range.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import steelkit as sk
from support import attention_gradients
from support.attention_gradients import Bounded
from support.numerics import assert_close, is_float, sample, wide, widened
from support.references import assert_attention, qkv

_WILD_PAGE = 1 << 30


class Layout(NamedTuple):
    function: Callable
    matrices: tuple  # q, k and v
    options: dict
    query_rows: list  # for each sequence, where its queries lie
    key_rows: list | None  # likewise, unless they are in pages

    def of_queries(self, array, number):
        """One sequence's rows of an array like q or the lse, as a dense batch of one."""
        return self._rows(array, self.query_rows[number])

    def of_keys(self, array, number):
        return self._rows(array, self.key_rows[number])

    def _rows(self, array, rows):
        if self.function is sk.scaled_dot_product_attention:
            return array[rows]
        return (array[rows].swapaxes(0, 1) if array.ndim == 3 else array[:, rows])[None]


def draw(rng, lengths, dtype=np.float32, kv_dtype=None, **sizes):
    """The q, k and v of each sequence, given its numbers of queries and of keys."""
    drawn = [qkv(rng, queries, keys, dtype, **sizes) for queries, keys in lengths]
    return [(q, k.astype(kv_dtype or dtype), v.astype(kv_dtype or dtype)) for q, k, v in drawn]


def _garbage(like, *shape):
    return np.full(shape, np.nan if is_float(like.dtype) else 99).astype(like.dtype)


def _lengths(sequences, which):
    return np.array([each[which].shape[2] for each in sequences], np.int32)


def padded(sequences, spare=3):
    """They must have equally many queries."""
    lengths, (_, *first) = _lengths(sequences, 1), sequences[0]
    room = lengths.max() + spare
    caches = [_garbage(x, len(sequences), x.shape[1], room, x.shape[3]) for x in first]
    members = [np.s_[number : number + 1] for number in range(len(sequences))]
    key_rows = [np.s_[member, :, :length] for member, length in zip(members, lengths, strict=True)]
    for rows, (_, k, v) in zip(key_rows, sequences, strict=True):
        caches[0][rows], caches[1][rows] = k, v
    matrices = np.concatenate([q for q, _, _ in sequences]), *caches
    options = {"key_lengths": lengths}
    return Layout(sk.scaled_dot_product_attention, matrices, options, members, key_rows)


def _pack(parts, lead, gap, trail):
    """The array, the bounds, and each part's rows."""
    lengths = np.array([part.shape[2] for part in parts])
    bounds = np.cumsum([lead, *(lengths + gap)], dtype=np.int32)
    array = _garbage(parts[0], bounds[-1] + trail, parts[0].shape[1], parts[0].shape[3])
    rows = [*map(slice, bounds, bounds[:-1] + lengths)]
    for own, part in zip(rows, parts, strict=True):
        array[own] = part[0].swapaxes(0, 1)
    return array, bounds, rows


def packed(sequences, lead=0, trail=0, gap=0):
    """With unused rows before the first sequence, after the last, and after each one's keys."""
    queries, *keys = zip(*sequences, strict=True)
    q, cu_seq_q, query_rows = _pack(queries, lead, 0, trail)
    (k, cu_seq_k, key_rows), (v, _, _) = (_pack(parts, 2 * lead, gap, trail) for parts in keys)
    options = {"cu_seq_q": cu_seq_q, "cu_seq_k": cu_seq_k}
    options |= {"seqused_k": _lengths(sequences, 1)} if gap else {}
    return Layout(sk.varlen_attn, (q, k, v), options, query_rows, key_rows)


def paged(sequences, page_size=16, lead=0, trail=0):
    """The pages lie in a scrambled order."""
    q, cu_seq_q, query_rows = _pack([q for q, _, _ in sequences], lead, 0, trail)
    lengths, (_, *first) = _lengths(sequences, 1), sequences[0]
    counts = -(-lengths // page_size)
    table = np.full((len(sequences), counts.max() + 1), _WILD_PAGE, np.int32)
    free = np.random.default_rng(0).permutation(counts.sum() + 1)
    table[np.arange(table.shape[1]) < counts[:, None]] = free[1:]
    pools = [_garbage(x, len(free), page_size, x.shape[1], x.shape[3]) for x in first]
    for pages, (_, *own) in zip(table, sequences, strict=True):
        page, row = np.divmod(np.arange(own[0].shape[2]), page_size)
        for pool, x in zip(pools, own, strict=True):
            pool[pages[page], row] = x[0].swapaxes(0, 1)
    options = {"cu_seq_q": cu_seq_q, "seqused_k": lengths, "block_table": table}
    return Layout(sk.varlen_attn, (q, *pools), options, query_rows, None)


def result_dtype(backend, matrices):
    return functools.reduce(backend.promote, (x.dtype for x in matrices if x.itemsize > 1))


def _for_reference(options, number, sequence):
    """The options of a dense call on one sequence."""
    own = options | {"first_batch": number}
    if isinstance(own.get("query_offset"), np.ndarray):
        own["query_offset"] = int(own["query_offset"][number])
    if isinstance(mask := own.get("mask"), np.ndarray):
        own["mask"] = mask[min(number, len(mask) - 1), None, ..., : sequence[1].shape[2]]
    if isinstance(own.get("window_size"), tuple):
        left, right = (np.inf if side == -1 else side for side in own.pop("window_size"))
        right = 0 if own.get("mask") == "causal" else right
        own["mask"] = lambda b, h, i, j, *_: (i - j <= left) & (j - i <= right)
    return own


def _assert_rest_is(value, array, parts):
    """All but these parts of the array."""
    rest = wide(array).copy()
    for part in parts(rest):
        part[...] = value
    assert (rest == value).all()


def check_sequences(backend, sequences, layout, **options):
    got = backend.run(
        layout.function, *layout.matrices, **layout.options, **options, return_lse=True
    )
    dtype, numbers = result_dtype(backend, layout.matrices), range(len(sequences))
    for number, sequence in enumerate(sequences):
        own = [layout.of_queries(x, number) for x in got]
        assert_attention(
            backend, own, dtype, *sequence, **_for_reference(options, number, sequence)
        )
    for value, array in zip((0, -np.inf), got, strict=True):
        _assert_rest_is(value, array, lambda x: [layout.of_queries(x, n) for n in numbers])
    return got


def check_sequence_gradients(backend, rng, sequences, layout, **options):
    """Of q, of k and v unless they are in pages, and of sinks and operands that are floats."""
    q, k, v = layout.matrices
    operands, numbers = options.get("operands", ()), range(len(sequences))
    given = {"q": q, "k": k, "v": v, "sinks": options.get("sinks"), **dict(enumerate(operands))}
    floats = [name for name, x in given.items() if isinstance(x, np.ndarray) and is_float(x.dtype)]
    wanted = [name for name in floats if layout.key_rows or name not in ("k", "v")]

    def attend(*tensors):
        placed = {
            name: backend.array(x) if isinstance(x, np.ndarray) else x
            for name, x in (options | layout.options | given).items()
        } | dict(zip(wanted, tensors, strict=True))
        placed["operands"] = tuple(placed.pop(number) for number in range(len(operands)))
        matrices = [placed.pop(name) for name in "qkv"]
        return layout.function(*matrices, **placed, return_lse=True)

    dtype, rows = result_dtype(backend, layout.matrices), q.shape[:-1]
    d_out = sample(rng, (*rows, v.shape[-1]), dtype)
    d_lse = sample(rng, rows if q.ndim == 4 else rows[::-1], widened(dtype))
    found = backend.gradients(attend, [given[name] for name in wanted], (d_out, d_lse))
    got, shared = dict(zip(wanted, found, strict=True)), dict.fromkeys(wanted, Bounded(0.0))
    parts = {"q": layout.of_queries, "k": layout.of_keys, "v": layout.of_keys}
    for number, sequence in enumerate(sequences):
        cotangents = (layout.of_queries(x, number) for x in (d_out, d_lse))
        own = _for_reference(options, number, sequence)
        want = attention_gradients.gradients(*sequence, *cotangents, backend.uses_triton, **own)
        for name, gradient in got.items():
            if name in parts:
                assert_close(parts[name](gradient, number), *want[name], gradient.dtype)
            else:
                shared[name] = Bounded(*map(np.add, shared[name], want[name]))
    for name, gradient in got.items():
        if name in parts:
            _assert_rest_is(0, gradient, lambda x, of=parts[name]: [of(x, n) for n in numbers])
        else:
            assert_close(gradient, *shared[name], gradient.dtype)
    return got
