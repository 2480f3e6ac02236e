"""What a loaded Plan hands to the driver, which is replaced here so that no GPU is needed."""

import ctypes
import functools
import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.backends import swept
from support.cuda_plans import B200, H100, bf16, f32, plan_of
from triton.tools import disasm

import steelkit as sk
from steelkit._backends import cuda as _cuda
from steelkit._backends.cuda import binaries, driver, hardware, launch
from steelkit._backends.cuda.binaries import binary_for
from steelkit._backends.cuda.binary import DescriptorLayout
from steelkit._backends.cuda.plan import Descriptor
from steelkit._frameworks.pytorch.arrays import TorchLibrary
from steelkit._ir.dtypes import DType
from steelkit._ir.library import CPU
from steelkit._ir.view import View
from steelkit._runtime import program

STREAM = 7
SWIZZLE_128_BYTES = 3


class HostLibrary(TorchLibrary):
    def stream(self, ordinal):
        return STREAM

    def allocator(self, shape, dtype, device):
        allocate = super().allocator(shape, dtype, device)

        def watched():
            array = allocate()
            self.newest, self.newest_address = weakref.ref(array), array.data_ptr()
            return array

        return watched


@pytest.fixture
def cuda(monkeypatch):
    """A driver that notes its launches. The first word of a tensor map is its array's address."""
    launches = []

    def note_launch(configuration, function, pointers, extra):
        given = configuration._obj
        launches.append(
            SimpleNamespace(
                shape=(given.grid[0], given.block[0], given.shared_bytes),
                stream=given.stream,
                attributes=[(x.id, x.value[0]) for x in given.attributes[: given.attribute_count]],
                values=[ctypes.c_uint64.from_address(pointer).value for pointer in pointers],
            )
        )
        return 0

    def encode(words, dtype, rank, base, *rest):
        words[0] = base.value
        return 0

    succeeding = "cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute"
    fake = SimpleNamespace(
        launches=launches,
        cuLaunchKernelEx=note_launch,
        cuTensorMapEncodeTiled=mock.Mock(side_effect=encode),
        cuDriverGetVersion=lambda version: 0,
        cuGetErrorString=lambda status, message: 0,
        **{name: mock.Mock(return_value=0) for name in succeeding},
    )
    monkeypatch.setattr(driver, "_library", lambda: fake)
    monkeypatch.setattr(driver, "_load", functools.cache(driver._load.__wrapped__))
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    return fake


def loaded(plan, library):
    return launch.LoadedPlan(plan, [binary_for(x, H100) for x in plan.launches], library, CPU)


def test_each_launch_gets_its_calls_addresses_and_the_librarys_stream_and_scratch(cuda):
    library = HostLibrary()
    run = loaded(plan_of(H100, sk.sum, f32(1_000_003)), library)

    for x, total in [(f32(1_000_003), f32(1)) for _ in range(2)]:
        cuda.launches.clear()
        run([x, total])
        first, second = cuda.launches
        assert first.stream == second.stream == STREAM
        assert {x.data_ptr(), library.newest_address} <= set(first.values)
        assert {library.newest_address, total.data_ptr()} <= set(second.values)
        assert library.newest() is None


def test_a_hopper_kernel_gets_its_warps_its_memory_and_its_tensor_maps(cuda):
    arrays = [bf16(64, 64) for _ in range(3)]
    plan = plan_of(H100, sk.matmul, *arrays[:2])
    loaded(plan, HostLibrary())(arrays)

    [planned], [made] = plan.launches, cuda.launches
    binary = binary_for(planned, H100)
    assert cuda.cuModuleLoadData.call_args.args[1] == binary.cubin
    assert cuda.cuModuleGetFunction.call_args.args[2].startswith(b"sm90_gemm")
    assert cuda.cuFuncSetAttribute.call_args.args[2] == binary.shared_bytes > 0
    assert made.shape == (1, 2 * 128, binary.shared_bytes)  # a team, and the feeder's group
    assert made.attributes == [(driver._PROGRAMMATIC_STREAM_SERIALIZATION, 1)]
    assert {array.data_ptr() for array in arrays} <= set(made.values)
    maps = [call.args for call in cuda.cuTensorMapEncodeTiled.call_args_list]
    assert [(list(x[6]), x[9]) for x in maps] == [([64, 64, 1], SWIZZLE_128_BYTES)] * 3


@pytest.fixture
def run_on(cuda, monkeypatch):
    """Makes a call as if on some GPU, and gives the names of the kernels that it loads."""

    def run(gpu, function, *arrays):
        monkeypatch.setattr(hardware, "describe", lambda ordinal: gpu)
        monkeypatch.setattr(program, "_programs", {})
        monkeypatch.setattr(
            "steelkit._backends.prepare", lambda x, y, *_: _cuda.prepare(x, y, HostLibrary(), CPU)
        )
        function(*arrays)
        return [call.args[2].decode() for call in cuda.cuModuleGetFunction.call_args_list]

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


@pytest.mark.sweep
def test_float32_attention_fits_on_blackwell(run_on, cuda):
    """With Triton 3.6 the first choice of tile takes 608 columns of tensor memory."""
    names = run_on(B200, sk.scaled_dot_product_attention, *[f32(1, 8, 1024, 128)] * 3)
    cubin = cuda.cuModuleLoadData.call_args_list[0].args[1]
    assert names[0].startswith("attention_f32")
    assert "MMA" in disasm.get_sass(cubin)


def test_a_call_that_fits_with_no_tile_is_refused(run_on):
    with pytest.raises(ValueError, match=r"needs \d+ bytes of shared memory, but the GPU has 1;"):
        run_on(replace(H100, shared_bytes=1), sk.sum, f32(4096))


def test_a_tensor_map_is_encoded_again_after_a_move_or_an_interruption(cuda):
    descriptor = Descriptor(View.contiguous(0, DType.float16, (64, 64)), (64, 64))
    tensor_map = driver.TensorMap(descriptor, DescriptorLayout((64, 64), SWIZZLE_128_BYTES), 0)
    for address in (1024, 1024, 2048):
        tensor_map.point_at(address)
    assert cuda.cuTensorMapEncodeTiled.call_count == 2

    interrupt = mock.patch.object(cuda, "cuTensorMapEncodeTiled", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        tensor_map.point_at(4096)
    tensor_map.point_at(4096)
    assert ctypes.c_uint64.from_address(tensor_map.address).value == 4096


def test_no_memory_for_a_kernel_is_a_memory_error(cuda):
    cuda.cuModuleLoadData.return_value = driver._ERROR_OUT_OF_MEMORY
    with pytest.raises(MemoryError, match="cuModuleLoadData"):
        loaded(plan_of(H100, sk.sum, f32(1_000_003)), HostLibrary())
