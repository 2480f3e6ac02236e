"""What a loaded Plan hands to the driver, which is replaced here so that no GPU is needed."""

import ctypes
import weakref
from unittest import mock

import torch
from planning import H100, f32, plan_of

import steelkit as sk
from steelkit._arrays.library import CPU
from steelkit._arrays.torch_arrays import TorchLibrary
from steelkit._cuda import driver, launch

STREAM = 7


class HostLibrary(TorchLibrary):
    def stream(self, ordinal):
        return STREAM

    def allocator(self, shape, dtype, device):
        allocate = super().allocator(shape, dtype, device)

        def watched():
            self.newest = weakref.ref(array := allocate())
            return array

        return watched


def test_each_launch_gets_its_calls_addresses_and_the_librarys_stream_and_scratch(monkeypatch):
    library, launched = HostLibrary(), []

    class Kernel:
        def __init__(self, binary, ordinal, programs, parameters):
            self.cells = [*map(ctypes.c_uint64.from_address, parameters)]

        def launch(self, stream):
            launched.append((stream, library.newest().data_ptr(), {x.value for x in self.cells}))

    monkeypatch.setattr(driver, "Kernel", Kernel)
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    run = launch.LoadedPlan(plan_of(H100, sk.sum, f32(1_000_003)), library, CPU)

    for x, total in [(f32(1_000_003), f32(1)) for _ in range(2)]:
        launched.clear()
        run([x, total])
        (first_stream, scratch, first), (second_stream, _, second) = launched
        assert first_stream == second_stream == STREAM
        assert {x.data_ptr(), scratch} <= first
        assert {scratch, total.data_ptr()} <= second
        assert library.newest() is None
