"""Arrays that have nothing but DLPack. `--backend=dlpack` runs the shared tests on them."""

import gc
import weakref

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from support.numerics import assert_equal
from support.other_backends import Producer

import steelkit as sk
from steelkit._runtime import dlpack


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.mark.parametrize("kind", [Producer, OldProducer])
def test_memory_is_read_in_place_and_given_back(kind):
    array = np.arange(12.0).reshape(3, 4)[::-1, 1::2]
    alive, read = weakref.ref(array), dlpack.to_numpy(kind(array))
    assert np.shares_memory(read, array)
    assert_equal(read, array)
    del array
    assert alive() is not None
    del read
    gc.collect()
    assert alive() is None


def test_a_negative_stride_that_was_divided_without_its_sign():
    class LikeCuPy(Producer):
        def __dlpack__(self, stream=None):
            capsule = self.array.__dlpack__()
            tensor = dlpack.DLTensor.from_address(dlpack._capsule_pointer(capsule, b"dltensor"))
            tensor.strides[0] = (2**64 - 8) // 8
            return capsule

    assert_equal(sk.cumsum(LikeCuPy(np.arange(3.0)[::-1])), [2.0, 3.0, 3.0])


def test_bfloat16_and_read_only_arrays():
    assert_equal(sk.sum(Producer(torch.ones(3, dtype=torch.bfloat16))), 3, bfloat16)
    assert_equal(sk.sum(Producer(np.broadcast_to(2.0, 3))), 6.0)


def test_it_goes_with_any_kind_as_a_list_does():
    assert sk.matmul(torch.ones(2), Producer(np.float32([1, 2]))) == torch.tensor(3.0)


def test_a_producer_that_declines_is_left_to_numpy():
    class PackedBools:
        def __dlpack_device__(self):
            raise TypeError("bits are packed")

        def __array__(self, dtype=None, copy=None):
            return np.array([True, True])

    assert sk.sum(PackedBools()) == 2


def test_another_dtype_is_refused():
    array = torch.ones(2).to(torch.float8_e5m2fnuz)
    with pytest.raises(ValueError, match=r"^sum: dtype .*width 8.* is not supported"):
        sk.sum(Producer(array))


def test_another_device_is_refused():
    class OnMetal(Producer):
        def __dlpack_device__(self):
            return 8, 0

    with pytest.raises(ValueError, match=r"^sum: the OnMetal is on a device of DLPack's type 8"):
        sk.sum(OnMetal(np.ones(2)))
