"""llama.cpp on a model of a Decoder's shape, through `llama-cpp-python` and `gguf`.

pip compiles that package for this processor. A prebuilt one may be ten times slower.
"""

import ctypes
import functools
import importlib
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from steelkit import _threads
from steelkit._bench.contenders import Contender
from steelkit._bench.decoder import EPSILON, ROPE_BASE, Architecture, Decoder
from steelkit._ir.dtypes import DType

FORMATS = {None: "BF16", 8: "Q8_0", 4: "Q4_0"}


def contenders(decoder: Decoder) -> dict[str, Contender]:
    """With and without flash attention, since either may be faster."""
    name = f"llama.cpp {FORMATS[decoder.bits]}"
    model = functools.cache(lambda: _Model(decoder.sizes, decoder.bits))

    def contender(flash: bool) -> Contender:
        return Contender(lambda step: step(), lambda: [model().stepper(decoder, flash)])

    return {f"{name}, flash attention": contender(True), name: contender(False)}


class _Model:
    def __init__(self, sizes: Architecture, bits: int | None) -> None:
        self._api = api = _library()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.gguf")
            _write(sizes, path)
            if bits:  # by llama.cpp itself, which gives the output layer more bits
                options, source = api.llama_model_quantize_default_params(), path
                options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{FORMATS[bits]}")
                path = path.with_stem("quantized")
                if api.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
                    raise RuntimeError("llama.cpp could not quantize the model")
            options = api.llama_model_default_params()
            options.use_mmap = False
            self._model = api.llama_model_load_from_file(bytes(path), options)
        if not self._model:
            raise RuntimeError("llama.cpp could not load the model")
        weakref.finalize(self, api.llama_model_free, self._model)

    def stepper(self, decoder: Decoder, flash: bool) -> Callable[[], None]:
        api, options = self._api, self._api.llama_context_default_params()
        options.n_ctx = options.n_batch = decoder.cached + decoder.new
        options.n_threads = options.n_threads_batch = _threads.count()
        options.flash_attn_type = int(flash)
        context = api.llama_init_from_model(self._model, options)

        def decode(count: int) -> None:
            tokens = (api.llama_token * count)(*range(count))
            if api.llama_decode(context, api.llama_batch_get_one(tokens, count)):
                raise RuntimeError("llama.cpp could not decode")
            api.llama_synchronize(context)

        def step() -> None:
            self._api.llama_memory_seq_rm(api.llama_get_memory(context), 0, decoder.cached, -1)
            decode(decoder.new)

        weakref.finalize(step, api.llama_free, context)
        if decoder.cached:
            decode(decoder.cached)
        return step


@functools.cache
def _library() -> Any:
    api = importlib.import_module("llama_cpp")
    importlib.import_module("llama_cpp._logger").logger.setLevel("CRITICAL")
    api.llama_backend_init()
    return api


def _write(sizes: Architecture, path: Path) -> None:
    """In bfloat16, and with no tokenizer."""
    gguf, rng = importlib.import_module("gguf"), np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    for key, value in {
        "block_count": sizes.layers,
        "context_length": 8192,
        "embedding_length": sizes.width,
        "feed_forward_length": sizes.hidden,
        "head_count": sizes.heads,
        "head_count_kv": sizes.key_heads,
        "layer_norm_rms_eps": EPSILON,
        "rope_freq_base": ROPE_BASE,
        "vocab_size": sizes.vocabulary,
    }.items():
        getattr(writer, f"add_{key}")(value)

    @functools.cache  # the file has a copy for each layer
    def matrix(shape: tuple[int, int]) -> np.ndarray:
        values = rng.standard_normal(shape, np.float32) / np.float32(shape[1] ** 0.5)
        return values.astype(DType.bfloat16.numpy).view(np.uint8)

    outer = ["token_embd"] if sizes.is_tied else ["token_embd", "output"]
    matrices, gains = dict.fromkeys(outer, (sizes.vocabulary, sizes.width)), ["output_norm"]
    for layer in range(sizes.layers):
        matrices |= {f"blk.{layer}.{name}": shape for name, shape in sizes.matrices().items()}
        gains += f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"
    for name, shape in matrices.items():
        writer.add_tensor(f"{name}.weight", matrix(shape), raw_dtype=gguf.GGMLQuantizationType.BF16)
    for name in gains:
        writer.add_tensor(f"{name}.weight", np.ones(sizes.width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
