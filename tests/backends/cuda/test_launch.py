"""What a loaded Plan hands to the driver, which is replaced here so that no GPU is needed."""

import ctypes
import functools
import itertools
import struct
import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from cuda.bindings import driver as cu
from support.backends import swept
from support.cuda_plans import B200, H100, bf16, f16, f32, i8, plan_of, u32
from support.problems import recorded_problems
from triton.tools import disasm

import steelkit as sk
from steelkit._backends import cuda as _cuda
from steelkit._backends.cuda import binaries, driver, graphs, hardware, launch, modules
from steelkit._backends.cuda.binaries import binaries_for
from steelkit._backends.cuda.compiler import Binary, DescriptorLayout
from steelkit._frameworks.pytorch.arrays import TorchLibrary
from steelkit._ir.library import CPU
from steelkit._runtime import program
from steelkit._runtime.cache import Cache
from steelkit._sizes import deferred

SUCCESS = cu.CUresult.CUDA_SUCCESS
SWIZZLE_128_BYTES = 3


class HostLibrary(TorchLibrary):
    allocations = current_stream = 0

    def stream(self, ordinal):
        return self.current_stream

    def allocator(self, shape, dtype, device):
        return deferred(functools.partial, self._watched, super().allocator(shape, dtype, device))

    def _watched(self, allocate):
        self.allocations += 1
        array = allocate()
        self.newest, self.newest_address = weakref.ref(array), array.data_ptr()
        return array


def _array_at(address, count, kind=ctypes.c_uint64):
    return (kind * count).from_address(address) if count else []


@pytest.fixture
def cuda(monkeypatch):
    """A driver that notes its launches. The first word of a tensor map is its array's address.

    A context is the number of its device, and `contexts` is the stack of the current ones.
    """
    fake = SimpleNamespace(launches=[], encoded=[], contexts=[0], names=[], parameter_counts={})
    fake.failures, fake.nodes, fake.set_nodes, fake.is_capturing = {}, [], [], False

    def get_device(device):
        if fake.contexts:
            _array_at(device, 1, ctypes.c_int)[0] = fake.contexts[-1]
        return 0 if fake.contexts else int(cu.CUresult.CUDA_ERROR_INVALID_CONTEXT)

    def note_launch(address, function, parameters, extra):
        config, name = cu.CUlaunchConfig(_ptr=address), fake.names[function]
        pointers = _array_at(parameters, fake.parameter_counts[name])
        attributes = [_array_at(address, 6)[5]] * config.numAttrs  # which the bindings do not read
        fake.launches.append(
            SimpleNamespace(
                name=name,
                shape=(config.gridDimX, config.blockDimX, config.sharedMemBytes),
                others=(
                    config.gridDimY,
                    config.gridDimZ,
                    config.blockDimY,
                    config.blockDimZ,
                    extra,
                ),
                stream=int(config.hStream),
                context=fake.contexts[-1],
                early=[*map(_attribute_at, attributes)],
                values=[_array_at(pointer, 1)[0] for pointer in pointers],
            )
        )
        return fake.failures.get("launch", 0)

    def set_node(executable, node, address):
        given = cu.CUDA_KERNEL_NODE_PARAMS(_ptr=address)
        pointers = _array_at(given.kernelParams, fake.parameter_counts[fake.names[int(given.func)]])
        assert (given.gridDimX, given.blockDimX, given.sharedMemBytes) == fake.nodes[node]
        fake.set_nodes.append((node, [_array_at(pointer, 1)[0] for pointer in pointers]))
        return 0

    def add_node(graph, dependencies, count, given):
        fake.nodes.append((given.gridDimX, given.blockDimX, given.sharedMemBytes))
        return SUCCESS, cu.CUgraphNode(len(fake.nodes) - 1)

    def encode(words, dtype, rank, base, sizes, strides, box, steps, *settings):
        _array_at(words, 2)[:] = base, -1
        boxes = (_array_at(x, rank, ctypes.c_uint)[:] for x in (box, steps))
        axes = _array_at(sizes, rank)[:], _array_at(strides, rank - 1)[:]
        fake.encoded.append((base, *axes, *boxes, (words % 64, dtype, *settings)))
        return fake.failures.get("encode", 0)

    def count_parameters(parameters, binary, *rest):
        fake.parameter_counts[binary.name.encode()] = len(parameters)
        return parameter_words(parameters, binary, *rest)

    def get_function(module, name):
        fake.names.append(name)
        return SUCCESS, len(fake.names) - 1

    no_context = cu.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
    functions = {
        "cuModuleLoadData": lambda cubin: (SUCCESS, "a module"),
        "cuModuleGetFunction": get_function,
        "cuFuncSetAttribute": lambda function, attribute, value: (SUCCESS,),
        "cuDriverGetVersion": lambda: (SUCCESS, 13000),
        "cuGetErrorString": lambda status: (SUCCESS, b"its text"),
        "cuCtxGetDevice": lambda: (SUCCESS, fake.contexts[-1]) if fake.contexts else no_context,
        "cuCtxPushCurrent": lambda context: (SUCCESS, fake.contexts.append(context)),
        "cuCtxPopCurrent": lambda: (SUCCESS, fake.contexts.pop()),
        "cuStreamIsCapturing": lambda stream: (SUCCESS, fake.is_capturing),
        "cuThreadExchangeStreamCaptureMode": lambda mode: (SUCCESS, mode),
        "cuGraphCreate": lambda flags: (SUCCESS, 1),
        "cuGraphAddKernelNode": add_node,
        "cuGraphAddDependencies": lambda *edge: (SUCCESS,),
        "cuGraphInstantiate": lambda graph, flags: (SUCCESS, 2),
        "cuGraphLaunch": lambda executable, stream: (SUCCESS,),
        "cuGraphDestroy": lambda graph: (SUCCESS,),
        "cuGraphExecDestroy": lambda executable: (SUCCESS,),
    }
    for name, function in functions.items():
        setattr(fake, name, mock.Mock(side_effect=function, __name__=name))
        monkeypatch.setattr(cu, name, getattr(fake, name))
    fake.native = [
        ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * count)(function)
        for function, count in ((get_device, 1), (encode, 12), (note_launch, 4), (set_node, 3))
    ]
    addresses = [ctypes.cast(each, ctypes.c_void_p).value for each in fake.native]
    parameter_words = launch._parameter_words
    monkeypatch.setattr(launch, "_parameter_words", count_parameters)
    names = "cuCtxGetDevice", "cuTensorMapEncodeTiled", launch.LAUNCH, launch.SET_NODE
    monkeypatch.setattr(launch, "_driver_address", dict(zip(names, addresses, strict=True)).get)
    monkeypatch.setattr(modules, "_modules", {})
    monkeypatch.setattr(driver, "_primary_context", lambda ordinal: ordinal)
    return fake


def _attribute_at(address):
    attribute = cu.CUlaunchAttribute(_ptr=address)
    return attribute.id, attribute.value.programmaticStreamSerializationAllowed


def loaded(plan, library):
    return launch.load(plan, binaries_for(plan.launches, H100), library, CPU)


def test_each_launch_gets_its_calls_addresses_and_the_librarys_stream_and_arena(cuda):
    library = HostLibrary()
    run = loaded(plan_of(H100, sk.sum, f32(1_000_003)), library)

    for stream, x, total in [(each, f32(1_000_003), f32(1)) for each in (7, 7, 0, 1 << 40)]:
        library.current_stream = stream
        cuda.launches.clear()
        run([x, total])
        first, second = cuda.launches
        assert first.stream == second.stream == stream
        assert {x.data_ptr(), library.newest_address} <= set(first.values)
        assert {library.newest_address, total.data_ptr()} <= set(second.values)
        assert library.newest() is None


def test_an_sm90_kernel_gets_its_warps_its_memory_and_its_tensor_maps(cuda):
    arrays = [bf16(64, 64) for _ in range(3)]
    plan = plan_of(H100, sk.matmul, *arrays[:2])
    loaded(plan, HostLibrary())(arrays)

    [planned], [made] = plan.launches, cuda.launches
    [binary] = binaries_for([planned], H100)
    assert cuda.cuModuleLoadData.call_args.args[0] == binary.cubin
    assert cuda.cuModuleGetFunction.call_args.args[1].startswith(b"sm90_gemm")
    assert cuda.cuFuncSetAttribute.call_args.args[2] == binary.shared_bytes > 0
    assert made.shape == (1, 2 * 128, binary.shared_bytes)  # a consumer and the producer
    assert made.early == [(cu.CUlaunchAttributeID(6), 1)]  # programmatic stream serialization
    assert {array.data_ptr() for array in arrays} <= set(made.values)
    assert made.others == (1, 1, 1, 1, 0)
    bfloat16 = cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
    for _, sizes, strides, box, steps, settings in cuda.encoded:
        assert (sizes, strides[0], box, steps) == ([64, 64, 1], 128, [64, 64, 1], [1, 1, 1])
        assert settings == (0, bfloat16, 0, SWIZZLE_128_BYTES, 2, 0)
    assert len(cuda.encoded) == 3


@pytest.fixture
def run_on(cuda, monkeypatch):
    """Makes a call as if on some GPU, and gives the names of the kernels that it loads."""

    def run(gpu, function, *arrays, library=None):
        library = library or HostLibrary()
        monkeypatch.setattr(hardware, "describe", lambda ordinal: gpu)
        monkeypatch.setattr(program, "_programs", Cache())

        def prepare(problems, temporaries, *_):
            return _cuda.prepare(problems, temporaries, library, CPU)

        monkeypatch.setattr("steelkit._backends.prepare", prepare)
        function(*arrays)
        return [call.args[1].decode() for call in cuda.cuModuleGetFunction.call_args_list]

    return run


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (sk.matmul, [bf16(2048, 2048)] * 2),
        swept(sk.scaled_dot_product_attention, [bf16(1, 200, 256, 64)] * 3),
    ],
    ids=["matmul", "attention"],
)
def test_tiles_shrink_until_they_fit_in_tensor_memory(run_on, monkeypatch, function, arrays):
    monkeypatch.setattr(hardware.Hardware, "tensor_memory_columns", 0)
    monkeypatch.setattr(binaries, "_binaries", {})
    small = replace(B200, shared_bytes=B200.shared_bytes - 1)  # so that it has its own cache keys
    [name] = run_on(small, function, *arrays)
    assert "_32x32x64_" in name


class Nowhere(HostLibrary):
    """An array's address follows from its shape, so that two runs can be compared."""

    def address(self, array):
        return hash(tuple(array.shape)) % (1 << 30) << 10


def _uncompiled(variant, gpu):
    layouts = (DescriptorLayout((64, 64), SWIZZLE_128_BYTES),) * variant.parameter_count
    return Binary(variant.text, b"", 0, variant.warps, layouts, starts_early=False)


def _both_passes(function, *arrays):
    out = function(*(x.requires_grad_() for x in arrays))
    torch.autograd.grad(out, arrays, torch.empty_like(out))


def _attend(q, k, v):
    return sk.scaled_dot_product_attention(q, k, v, mask="causal")


OF_ANY_LENGTH = {
    "linear": lambda n: _both_passes(sk.matmul, bf16(n, 1024), bf16(1024, 1024).T),
    "quantized": lambda n: sk.quantized_matmul(bf16(n, 512), u32(512, 64), *[bf16(512, 8)] * 2),
    "experts": lambda n: sk.gather_mm(bf16(n, 1, 256), bf16(8, 256, 256), None, i8(n)),
    "decoding": lambda n: _attend(bf16(1, 32, 1, 128), *[bf16(1, 8, n, 128)] * 2),
    "prefill": lambda n: _both_passes(_attend, *(bf16(1, x, n, 64) for x in (8, 2, 2))),
    "softmax": lambda n: _both_passes(lambda x: sk.softmax(x, 1), f32(n, 100)),
    "sum": lambda n: sk.sum(f32(n, 1000), 0),
    "scan": lambda n: sk.cumsum(f32(2, n, 64), 1, reverse=True),
}


@pytest.mark.parametrize("call", OF_ANY_LENGTH.values(), ids=OF_ANY_LENGTH)
def test_a_known_class_launches_just_what_a_first_call_would(run_on, cuda, monkeypatch, call):
    monkeypatch.setattr(binaries, "_binaries", {})
    monkeypatch.setattr(binaries, "_load_or_compile", _uncompiled)
    monkeypatch.setattr(launch, "load", mock.Mock(wraps=launch.load))
    lengths = [n for start in (9, 70, 1801) for n in range(start, start + 7)]

    def made_by(lengths):
        cuda.launches.clear(), cuda.encoded.clear()
        run_on(H100, lambda: [*map(call, lengths)], library=Nowhere())
        return [*cuda.launches], [*cuda.encoded]

    in_turn, planned = made_by(lengths), launch.load.call_count
    launches, encoded = zip(*(made_by([n]) for n in lengths), strict=True)
    assert in_turn == ([*itertools.chain(*launches)], [*itertools.chain(*encoded)])
    assert planned < (launch.load.call_count - planned) * 0.7


def test_shapes_of_one_class_can_take_turns(run_on, cuda):
    arrays = [(bf16(rows, 64), bf16(64, 64)) for rows in (70, 100)]
    run_on(H100, lambda: [sk.matmul(*pair) for pair in arrays * 2], library=Nowhere())
    assert cuda.launches[:2] == cuda.launches[2:]
    assert cuda.launches[0] != cuda.launches[1]
    assert [sizes[1] for _, sizes, *_ in cuda.encoded[::3]] == [70, 100] * 2


def test_a_call_of_several_problems_allocates_once(run_on, cuda):
    library, indices = HostLibrary(), i8(8)
    run_on(H100, sk.gather_mm, f32(8, 1, 16), f32(2, 16, 16), None, indices, library=library)
    assert len(cuda.launches) > 5
    assert library.allocations == 1


def test_only_the_problem_that_does_not_fit_gets_smaller_tiles(monkeypatch):
    def refuse_float16(launches, gpu):
        names = [each.name for each in launches]
        return ["too large" if "_f16" in x and "_64x64" not in x else [x] for x in names]

    with recorded_problems() as problems:
        for make in (bf16, f16, bf16):
            sk.matmul(make(4096, 4096 + len(problems) * 64), make(4096 + len(problems) * 64, 4096))
    monkeypatch.setattr(hardware, "describe", lambda ordinal: H100)
    monkeypatch.setattr(_cuda, "binaries_for", refuse_float16)
    monkeypatch.setattr(launch, "load", lambda plan, found, *_: (plan, [name for [name] in found]))
    plan, names = _cuda.prepare(problems, [], HostLibrary(), CPU)
    fast = "sm90_gemm_tt_bf16_128x256x64"
    assert names == [x.name for x in plan.launches] == [fast, "gemm_nn_f16_64x64x64", fast]


@pytest.mark.parametrize("contexts", [[], [0], [1]], ids=["none", "the same", "another"])
def test_a_launch_runs_in_its_devices_context_and_leaves_the_threads_alone(cuda, contexts):
    cuda.contexts[:] = contexts
    loaded(plan_of(H100, sk.sum, f32(1_000_003)), HostLibrary())([f32(1_000_003), f32(1)])
    assert [made.context for made in cuda.launches] == [0, 0]
    assert cuda.contexts == contexts


@pytest.mark.parametrize(
    ("step", "name"), [("launch", "cuLaunchKernelEx"), ("encode", "cuTensorMapEncodeTiled")]
)
def test_a_failed_launch_raises(cuda, step, name):
    cuda.failures[step], arrays = 1, [bf16(64, 64) for _ in range(3)]
    with pytest.raises(RuntimeError, match=f"CUDA error 1 in {name}: its text"):
        loaded(plan_of(H100, sk.matmul, *arrays[:2]), HostLibrary())(arrays)


def test_numbers_are_read_at_each_call(run_on, cuda):
    a, shifted = f32(8, 8), sk.op(lambda x, shift, scale: x * scale + shift)
    run_on(H100, lambda: [sk.matmul(a, a, epilogue=shifted, operands=(n, n / 4)) for n in (-7, 9)])
    for made, n in zip(cuda.launches, (-7, 9), strict=True):
        assert {*struct.unpack("2Q", struct.pack("qd", n, n / 4))} <= {*made.values}


@pytest.mark.sweep
def test_float32_attention_fits_on_blackwell(run_on, cuda):
    """With Triton 3.6 the first choice of tile takes 608 columns of tensor memory."""
    names = run_on(B200, sk.scaled_dot_product_attention, *[f32(1, 8, 1024, 128)] * 3)
    cubin = cuda.cuModuleLoadData.call_args_list[0].args[0]
    assert names[0].startswith("attention_f32")
    assert "MMA" in disasm.get_sass(cubin)


def test_a_call_that_fits_with_no_tile_is_refused(run_on):
    with pytest.raises(ValueError, match=r"needs \d+ bytes of shared memory, but the GPU has 1;"):
        run_on(replace(H100, shared_bytes=1), sk.sum, f32(4096))


def test_no_memory_for_a_kernel_is_a_memory_error(cuda):
    cuda.cuModuleLoadData.side_effect = [(cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)]
    with pytest.raises(MemoryError, match="CUDA error 2 in cuModuleLoadData: its text"):
        loaded(plan_of(H100, sk.sum, f32(1_000_003)), HostLibrary())


def test_a_graph_sets_only_the_nodes_whose_addresses_have_changed(cuda):
    library, plan = HostLibrary(), plan_of(H100, sk.sum, f32(1_000_003))
    run = graphs.load(plan, binaries_for(plan.launches, H100), library, CPU)
    x, first, second = f32(1_000_003), f32(), f32()

    def nodes_set_by(*slots):
        cuda.set_nodes.clear()
        run([*slots])
        return dict(cuda.set_nodes)

    assert [*nodes_set_by(x, first)] == [0, 1]
    assert not nodes_set_by(x, first)
    [(node, values)] = nodes_set_by(x, second).items()
    assert node == 1 and {second.data_ptr(), library.newest_address} <= {*values}
    assert (cuda.cuGraphLaunch.call_count, library.allocations, cuda.launches) == (3, 1, [])

    library.current_stream = 7
    assert [*nodes_set_by(x, second)] == [2, 3]
    cuda.is_capturing = True
    assert not nodes_set_by(x, first)
    assert len(cuda.launches) == 2

    run = None
    assert cuda.cuGraphDestroy.call_count == cuda.cuGraphExecDestroy.call_count == 2
