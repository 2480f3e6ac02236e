"""Other libraries' products with quantized weights. Each is given words, scales and biases."""

import functools
import importlib
from typing import Any

import numpy as np

from steelkit import _threads
from steelkit._bench.contenders import Contender

_INT8_ACCURACY = 4


def pytorch_int4(torch: Any, group_size: int) -> Contender:
    """Its weights are `scale * (code - 8) + zero`, and a byte's high half comes first."""

    def convert(x: Any, words: Any, scales: Any, biases: Any) -> tuple[Any, ...]:
        octets = words.view(torch.uint8)
        inner_tiles = next(count for count in (8, 4, 2) if x.shape[1] % (16 * count) == 0)
        packed = torch._convert_weight_to_int4pack(octets << 4 | octets >> 4, inner_tiles)
        scales_and_zeros = torch.stack([scales.T, (biases + 8 * scales).T], -1).contiguous()
        return x, packed, group_size, scales_and_zeros

    return Contender(torch._weight_int4pack_mm, convert)


def mlx(options: dict[str, Any]) -> Contender:
    mx = importlib.import_module("mlx.core")

    def multiply(*arrays: Any) -> Any:
        result = mx.quantized_matmul(*arrays, **options, stream=mx.cpu)
        mx.eval(result)
        return result

    return Contender(multiply, lambda *arrays: [*map(mx.array, arrays)])


def onnx_runtime_int8(bits: int, group_size: int) -> Contender:
    """MatMulNBits, on weights that it has repacked. Their biases must centre the codes on 0."""
    onnx = importlib.import_module("onnx")

    def convert(x: Any, words: Any, scales: Any, biases: Any) -> tuple[Any, Any]:
        sizes = {"N": len(words), "K": x.shape[-1], "bits": bits, "block_size": group_size}
        node = onnx.helper.make_node(
            *("MatMulNBits", ["x", "w", "scales"], ["y"]),
            **{"domain": "com.microsoft", "accuracy_level": _INT8_ACCURACY, **sizes},
        )
        constants = {"w": words.view(np.uint8).reshape(*scales.shape, -1), "scales": scales}
        graph = onnx.helper.make_graph(
            [node],
            "layer",
            *([onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None)] for x in "xy"),
            [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
        )
        versions = [onnx.helper.make_opsetid(*x) for x in [("", 21), ("com.microsoft", 1)]]
        model = onnx.helper.make_model(graph, opset_imports=versions, ir_version=10)
        return onnx_session(model.SerializeToString()), {"x": x}

    return Contender(lambda session, inputs: session.run(None, inputs)[0], convert)


def onnx_session(model: bytes) -> Any:
    options = _onnx_runtime().SessionOptions()
    options.use_per_session_threads = False  # or each one's would spin through the next's turn
    return _onnx_runtime().InferenceSession(model, options)


@functools.cache
def _onnx_runtime() -> Any:
    runtime = importlib.import_module("onnxruntime")
    runtime.set_global_thread_pool_sizes(_threads.count(), 1)
    return runtime
