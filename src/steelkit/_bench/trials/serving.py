"""Trials of attention on sequences of uneven lengths, in pages, latent, and with dropout."""

import functools
import importlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import steelkit as sk
from steelkit._bench.arenas import Arena
from steelkit._bench.contenders import Contender
from steelkit._bench.cuda_arena import CudaArena
from steelkit._bench.trials import Trial, label, training
from steelkit._bench.trials.attention import prefill
from steelkit._ir.dtypes import DType

_HEADS, _KEY_HEADS, _HEAD_DIM = 32, 8, 128  # of a paged cache, as in Llama-3-8B
_LATENT_KEYS, _LATENT_VALUES = 576, 512
_PAGE = 16


def _drawn(count: int, least: int, most: int) -> np.ndarray:
    """Lengths, which are the same in every run."""
    return np.random.default_rng(count).integers(least, most, count, endpoint=True)


def _bounds(lengths: Any) -> np.ndarray:
    return np.cumsum([0, *lengths], dtype=np.int32)


def _one_sequence(module: Any, q: Any, k: Any, v: Any) -> Any:
    """Causal, on arrays of (tokens, heads, head size)."""
    (queries, heads, size), (keys, key_heads, _) = q.shape, k.shape
    rows = q.swapaxes(0, 1).reshape(key_heads, -1, queries, size) / math.sqrt(size)
    scores = rows @ k.swapaxes(0, 1).mT[:, None]
    i, j = (module.arange(count, device=q.device) for count in (queries, keys))
    scores = module.where(j <= i[:, None] + (keys - queries), scores, -math.inf)
    weights = module.exp(scores - module.amax(scores, -1)[..., None])
    out = weights @ v.swapaxes(0, 1)[:, None] / weights.sum(-1)[..., None]
    return out.reshape(heads, queries, -1).swapaxes(0, 1)


def _in_a_loop(attend: Any, lengths: Sequence[int], module: Any, *arrays: Any) -> Any:
    spans = itertools.starmap(slice, itertools.pairwise(_bounds(lengths).tolist()))
    return module.concatenate([attend(module, *(x[rows] for x in arrays[:3])) for rows in spans])


def _pytorchs_causal(torch: Any, *arrays: Any) -> Any:
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*(x.swapaxes(0, 1)[None] for x in arrays), is_causal=True)[0].swapaxes(0, 1)


def ragged(arena: Arena, dtype: DType, lengths: Sequence[int], heads: int, size: int) -> Trial:
    """Causal. `lengths` are the number of sequences, and the least and the most tokens of each."""
    drawn = _drawn(*lengths)
    tokens, longest = int(drawn.sum()), int(drawn.max())
    if isinstance(arena, CudaArena):
        varlen = importlib.import_module("torch.nn.attention.varlen").varlen_attn

        def theirs(q: Any, k: Any, v: Any, bounds: Any) -> Any:
            return varlen(q, k, v, bounds, bounds, longest, longest, window_size=(-1, 0))

        peers = {"PyTorch's varlen_attn": Contender(theirs)}
    else:
        loop = functools.partial(_in_a_loop, _pytorchs_causal, [*drawn])
        peers = {"a loop of PyTorch's": arena.libraries["PyTorch"](loop)}

    def reference(*arrays: Any) -> Any:
        wide = (arena.cast(x, DType.float64) for x in arrays[:3])
        return _in_a_loop(_one_sequence, [*drawn], arena.module, *wide)

    return Trial(
        label(f"{lengths[0]} of {lengths[1]} to {lengths[2]} tokens,", dtype, heads, size),
        lambda: [
            *(arena.normal(dtype, tokens, heads, size) for _ in range(3)),
            arena.from_numpy(_bounds(drawn)),
        ],
        functools.partial(sk.varlen_attn, mask="causal"),
        peers,
        reference,
        traffic=4 * tokens * heads * size * dtype.itemsize,
        flops=2 * int((drawn**2).sum()) * heads * size,
    )


def ragged_training(arena: Arena, dtype: DType, lengths: Sequence[int], *sizes: int) -> Trial:
    forward = ragged(arena, dtype, lengths, *sizes)

    def recomputing(torch: Any, *arrays: Any) -> Any:
        checkpoint = importlib.import_module("torch.utils.checkpoint").checkpoint
        return checkpoint(_one_sequence, torch, *arrays, use_reentrant=False)

    answer = functools.partial(_in_a_loop, recomputing, [*_drawn(*lengths)])
    return training.of_attention(arena, forward, answer, rank=3)


def _paged(
    arena: Arena, dtype: DType, queries: Any, keys: Any, page: int, key_dtype: DType
) -> Trial:
    """Its inputs are q, the pages of k and of v, the bounds, the lengths and the table."""
    counts = -(-keys // page)
    pages, table = int(counts.sum()), np.zeros((len(keys), counts.max()), np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(0).permutation(pages)

    def make_inputs() -> list[Any]:
        q = arena.normal(dtype, int(queries.sum()), _HEADS, _HEAD_DIM)
        pools = (arena.normal(key_dtype, pages, page, _KEY_HEADS, _HEAD_DIM) for _ in range(2))
        return [q, *pools, *map(arena.from_numpy, (_bounds(queries), keys.astype(np.int32), table))]

    def ours(q: Any, k: Any, v: Any, bounds: Any, lengths: Any, table: Any) -> Any:
        return sk.varlen_attn(q, k, v, bounds, seqused_k=lengths, block_table=table, mask="causal")

    def reference(*arrays: Any) -> Any:
        (q, *pools), parts = (arena.cast(x, DType.float64) for x in arrays[:3]), []
        for number, (start, stop) in enumerate(itertools.pairwise(_bounds(queries))):
            own = (pool[arrays[-1][number, : counts[number]]] for pool in pools)
            k, v = (x.reshape(-1, *x.shape[2:])[: keys[number]] for x in own)
            parts.append(_one_sequence(arena.module, q[start:stop], k, v))
        return arena.module.concatenate(parts)

    traffic = 2 * int(keys.sum()) * _KEY_HEADS * _HEAD_DIM * key_dtype.itemsize
    return Trial("", make_inputs, ours, {}, reference, traffic)


def paged_decoding(
    arena: Arena, dtype: DType, count: int, total: int, page: int, key_dtype: DType | None = None
) -> Trial:
    """`count` sequences, whose lengths differ up to sixteenfold, with `total` keys in all."""
    shares = _drawn(count, 100, 1600)
    keys = shares * total // shares.sum()
    trial = _paged(arena, dtype, np.ones(count, int), keys, page, key_dtype or dtype)

    def unpaged(q: Any, *others: Any) -> list[Any]:
        rows = (
            x.reshape(-1)[: count * (total // count) * _KEY_HEADS * _HEAD_DIM] for x in others[:2]
        )
        return [q[:, :, None], *(x.reshape(count, _KEY_HEADS, -1, _HEAD_DIM) for x in rows)]

    def widened(*arrays: Any) -> list[Any]:
        return [*(arena.cast(x, dtype) for x in arrays[:3]), *arrays[3:]]

    peers = {"unpaged, of equal lengths": Contender(sk.scaled_dot_product_attention, unpaged)}
    if key_dtype:
        peers = {f"{dtype} pages": Contender(trial.ours, widened)}
    what = f"{count} with {total} keys, pages of {page},"
    return trial._replace(
        label=f"{what} {(key_dtype or dtype).short_name}", peers=peers, is_cold=True
    )


def chunk_beside_decoding(arena: Arena, dtype: DType, chunk: int, count: int, most: int) -> Trial:
    """The second half of a prompt, and `count` decoding sequences of up to `most` keys."""
    queries, keys = np.array([chunk] + [1] * count), np.array([2 * chunk, *_drawn(count, 1, most)])
    trial = _paged(arena, dtype, queries, keys, _PAGE, dtype)

    def in_two(q: Any, k: Any, v: Any, bounds: Any, lengths: Any, table: Any) -> list[Any]:
        prompt = q[:chunk], k, v, bounds[:2], lengths[:1], table[:1]
        return [prompt, (q[chunk:], k, v, bounds[1:] - chunk, lengths[1:], table[1:])]

    return trial._replace(
        label=f"a chunk of {chunk} and {count} decoding, {dtype.short_name}",
        peers={"two calls": Contender(lambda *calls: [trial.ours(*x) for x in calls], in_two)},
        flops=6 * chunk * chunk * _HEADS * _HEAD_DIM,
    )


def latent_decoding(arena: Arena, dtype: DType, batch: int, heads: int, keys: int) -> Trial:
    """DeepSeek's MLA: all heads share one key, whose first columns are its value."""

    def formula(module: Any, q: Any, k: Any) -> Any:
        scores = q[:, :, 0] @ k[:, 0].mT / math.sqrt(_LATENT_KEYS)
        weights = module.exp(scores - module.amax(scores, -1)[..., None])
        return (weights @ k[:, 0, :, :_LATENT_VALUES] / weights.sum(-1)[..., None])[:, :, None]

    shapes = (batch, heads, 1, _LATENT_KEYS), (batch, 1, keys, _LATENT_KEYS)
    return Trial(
        label("MLA", dtype, batch, heads, keys),
        lambda: [arena.normal(dtype, *shape) for shape in shapes],
        lambda q, k: sk.scaled_dot_product_attention(q, k, k[..., :_LATENT_VALUES]),
        arena.vendors(formula, "PyTorch's products", dtype),
        lambda *arrays: formula(arena.module, *(arena.cast(x, DType.float64) for x in arrays)),
        traffic=math.prod(shapes[1]) * dtype.itemsize,
        flops=2 * batch * heads * keys * (_LATENT_KEYS + _LATENT_VALUES),
    )


def dropout_training(arena: Arena, dtype: DType, shape: Sequence[int]) -> Trial:
    """Only steelkit knows what is dropped, so the answer is its own, in float64.

    There is no mask. Under a causal one the first row of dq is 0, from terms that cancel only to a
    rounding error, and the check has no size to compare that with.
    """
    plain = prefill(arena, dtype, shape, False)
    torch = importlib.import_module("torch")
    theirs = functools.partial(torch.nn.functional.scaled_dot_product_attention, dropout_p=0.1)
    peer = arena.libraries["PyTorch"](lambda _, *arrays: theirs(*arrays))
    forward = plain._replace(
        label=f"dropout, {plain.label}",
        ours=functools.partial(plain.ours, dropout_p=0.1, seed=1),
        peers={"no dropout": peer._replace(function=plain.ours), "PyTorch": peer},
    )
    return training.of_attention(arena, forward, lambda _, *arrays: forward.ours(*arrays))
