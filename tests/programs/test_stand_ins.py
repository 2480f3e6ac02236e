"""What a compiled function can do with its arrays, against NumPy doing the same."""

import collections
import copy
import dataclasses

import ml_dtypes
import numpy as np
import pytest
from support.calls import CALLS
from support.programs import assert_same, run_both

import steelkit as sk

VIEWS = {
    "reshape": lambda x: x.reshape(-1, 5),
    "reshape by a tuple": lambda x: x.reshape((2, 2, 30)),
    "reshape that copies": lambda x: x.swapaxes(0, 2).reshape(30, 4),
    "T": lambda x: x.T,
    "mT": lambda x: x.mT,
    "integers": lambda x: x[-1, 2],
    "one element": lambda x: x[1, 2, 3],
    "slices": lambda x: x[1:, ::2, -3:],
    "backward": lambda x: x[::-1, 4:0:-2, ::-1],
    "new axes": lambda x: x[None, ..., None, 1],
    "empty": lambda x: x[3:1],
    "unpacked": lambda x: tuple(x[:2]),
    "itself, twice": lambda x: (x, x),
    "sizes": lambda x: x.reshape(len(x), x.ndim, -1) if x.shape[1] == 6 else None,
}


@pytest.mark.every_library
@pytest.mark.parametrize("name", VIEWS)
def test_views(backend, name):
    x = np.arange(120, dtype=np.float32).reshape(4, 6, 5)
    assert_same(backend.run(sk.compile(VIEWS[name]), x), VIEWS[name](x))


def test_views_go_into_calls(backend, rng):
    x = rng.integers(-4, 4, (9, 40)).astype(np.float32)

    def function(x):
        return sk.cumsum(x[::-1, 3:], 1), x[1:, 1:] @ x[::-2, :0:-1].T, sk.max(x.T[5::7], 0)

    assert_same(*run_both(backend, function, x))


@pytest.mark.every_library
def test_operators(backend, rng):
    x, n = rng.integers(1, 9, (2, 3, 4)).astype(np.float32), rng.integers(1, 9, 4).astype(np.int32)

    def function(x, n):
        floats = -x + 2 * x[0] - 1, 3 - x / 4, abs(x) ** 2, x @ x.mT, x.astype(n.dtype)
        integers = n // 2 + 7 % n, ~n & 5 | n << 1 ^ 64 >> n, np.maximum(n, 4)
        return *floats, *integers, (x < 3) | (x >= 7), x == x[0], x != 2

    assert_same(backend.run(sk.compile(function), x, n), function(x, n))


@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_call_gives_the_same_bits(backend, rng, name):
    x = rng.standard_normal((41, 17), np.float32)
    compiled = sk.compile(lambda x: CALLS[name](x[1:, 1:]))
    assert_same(backend.run(compiled, x), backend.run(CALLS[name], x[1:, 1:]))


def test_quantized_and_gathered_calls(backend, rng):
    x, w = rng.standard_normal((3, 64), np.float32), rng.standard_normal((2, 8, 64), np.float32)

    def function(x, w, picks):
        weights = sk.quantize(w)
        second = [part[1] for part in weights]
        experts = sk.gather_qmm(x[:, None], *weights, rhs_indices=picks)
        return sk.quantized_matmul(x, *second), sk.dequantize(*second), experts

    given = x, w, np.array([1, 0, 1])
    assert_same(backend.run(sk.compile(function), *given), backend.run(function, *given))


@pytest.mark.parametrize(
    "dtype", [bool, np.uint8, np.int64, ml_dtypes.float8_e4m3fn, np.float16, np.complex64]
)
def test_take_and_write_move_any_dtype(backend, rng, dtype):
    x, indices = rng.integers(0, 9, (7, 3, 5)).astype(dtype), np.array([[6, -7], [2, 2]], np.int8)

    def function(x, indices):
        x[indices[0]] = x[indices[1], ::-1]
        return x[indices]

    assert_same(*run_both(backend, function, x, indices))


@pytest.mark.every_library
@pytest.mark.parametrize("shape", [(6,), (6, 2, 3, 2, 4)])
@pytest.mark.parametrize("indices", [np.array(-1), np.array([5, 0, 5]), np.zeros((2, 0), int)])
def test_take(backend, rng, shape, indices):
    x = rng.standard_normal(shape[::-1], np.float32)
    found = backend.run(sk.compile(lambda x, at: x.T[at]), x, indices.astype(np.int32))
    assert_same(found, x.T[indices])


@pytest.mark.out
@pytest.mark.parametrize("count", [0, 1, 40, pytest.param(1500, marks=pytest.mark.large)])
@pytest.mark.parametrize("row", [(), (3, 20)])
def test_the_last_of_equal_indices_wins(backend, rng, count, row):
    x, y = np.zeros((30, *row), np.float32), rng.standard_normal((count, *row))

    def function(x, indices, y):
        x[indices] = y

    assert_same(*run_both(backend, function, x, rng.integers(-30, 30, count), y))


WRITES = {
    "a number": lambda x, at: x.__setitem__(at, 2.5),
    "a row": lambda x, at: x.__setitem__(at, x[0]),
    "a list": lambda x, at: x.__setitem__([0, 3], [[1], [2]]),
    "through a view": lambda x, at: x.T[::-1, 1:].__setitem__(at, x[1:].T[:3] * 2),
    "through a reshape": lambda x, at: x.reshape(-1, 2).__setitem__(at, x[0, :2]),
    "some columns": lambda x, at: x.__setitem__((at, slice(1, 3)), 0),
    "a slice that overlaps": lambda x, at: x.__setitem__(slice(1, None), x[:-1]),
    "in place": lambda x, at: x.__iadd__(x.T),
    "its own indices": lambda x, at: at.__setitem__(at % 3, at + 1),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes(backend, name):
    x = np.arange(36, dtype=np.float32).reshape(6, 6)
    assert_same(*run_both(backend, WRITES[name], x, np.array([4, 0, 2])))


def test_views_see_later_writes_and_results_do_not(backend):
    def function(x, at):
        total = x + 1
        view, before = total[1:], total * 2
        total += x
        total[at] = -1
        total[0] *= 3
        x[at] += view[:2]
        return view, before, total, x

    assert_same(*run_both(backend, function, np.arange(8.0).reshape(4, 2), np.array([3, 1])))


def test_out(backend):
    def function(x, out):
        assert sk.cumsum(x, 0, out=out) is out
        return sk.matmul(x, x, out=x) + out

    assert_same(*run_both(backend, function, np.arange(4.0).reshape(2, 2), np.zeros((2, 2))))


@pytest.mark.parametrize("bad", [np.int32(4), np.int8(-5), np.uint64(2**64 - 1)])
def test_an_index_out_of_range(backend, bad):
    x, at = np.ones((4, 3), np.float32), np.array([1, bad], bad.dtype)

    def write(x, at):
        x[at] = 7
        return x

    take = sk.compile(lambda x, at: x[at])
    if backend.uses_triton:
        assert_same(backend.run(take, x, at), np.array([[1] * 3, [np.nan] * 3], np.float32))
        found = backend.numpy(sk.compile(write)(backend.array(x), backend.array(at)))
        assert found[:, 0].tolist() == [1, 7, 1, 1]
        return
    for function in (take, sk.compile(write)):  # `run` checks that nothing was written
        with pytest.raises(ValueError, match=f"has {bad} at position 1, but must be from -4 to 3"):
            backend.run(function, x, at)


def _if(x):
    return x if x[0, 0] > 0 else -x


def _rebind(xs):
    xs[0] = xs[0] + 1


def _add_half(x):
    n = x.astype(np.int32)
    n += 0.5


TABLE = np.ones((3, 3))
REFUSED = [
    (_if, TypeError, r"has no values yet(.|\n)*if x\[0, 0\] > 0"),
    (lambda x: int(x[0, 0]), TypeError, r"has no values yet(.|\n)*int\(x\[0, 0\]\)"),
    (lambda x: np.asarray(x), TypeError, r"has no values yet(.|\n)*np.asarray"),
    (
        lambda x: TABLE[x.astype(int)],
        TypeError,
        "pass an array that is indexed or written as an argument",
    ),
    (lambda x: x[x > 0], ValueError, "must be integers; for a mask"),
    (lambda x: x[:, x.astype(int)], IndexError, "an array only for the first axis"),
    (lambda x: x[3], IndexError, "out of bounds"),
    (lambda x: x.reshape(4), ValueError, "cannot reshape"),
    (lambda x: x.T.reshape(-1).__setitem__(0, 1), ValueError, "a write would be lost"),
    (lambda x: x.__setitem__(0, x), ValueError, r"shape \(3, 3\) cannot be written to \(3,\)"),
    (lambda x: x.__setitem__(0, x[0] * 1j), ValueError, "complex"),
    (lambda x: x.sum(), AttributeError, r"has no `sum`.*sk\.sum"),
    (_add_half, TypeError, "cannot go back into int32"),
    (lambda x: sk.matmul(x, x[:2]), ValueError, "matmul: cannot multiply"),
]


@pytest.mark.parametrize(("function", "error", "message"), REFUSED)
def test_refusals(function, error, message):
    with pytest.raises(error, match=message):
        sk.compile(function)(np.ones((3, 3)))
    assert sk.sum(np.ones(2)) == 2  # the tracer is gone


def test_a_change_to_a_list_of_arguments_is_refused():
    with pytest.raises(TypeError, match="changed a list or dict"):
        sk.compile(_rebind)([np.ones(2)])


def test_a_stand_in_is_of_no_use_after_its_call():
    kept = []
    sk.compile(kept.append)(np.ones(2))
    for use in (lambda: kept[0] + 1, lambda: sk.compile(lambda x: x + kept[0])(np.ones(2))):
        with pytest.raises(TypeError, match="outside the call that it belongs to"):
            use()


def test_arrays_that_cannot_be_written():
    clear, frozen = sk.compile(lambda x: x.__setitem__(0, 0)), np.ones(3)
    clear(frozen)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="writes to is read-only"):
        clear(frozen)
    with pytest.raises(ValueError, match="elements that share memory"):
        clear(np.lib.stride_tricks.as_strided(np.ones(2), (2, 2), (8, 0)))


@pytest.mark.parametrize("change", [_rebind, lambda xs: xs.update(b=xs.pop(0))])
def test_so_is_one_by_a_compiled_function_within_another(change):
    with pytest.raises(TypeError, match="changed a list or dict"):
        sk.compile(lambda x: sk.compile(change)({0: x}))(np.ones(2))


def test_numpy_elements_are_values():
    def function(x):
        x[0], x[1] = x[1], x[0]
        first = total = x[2] * 1
        total += x[3]
        view, copied = x[3, ...], copy.copy(x)
        view += 10
        return first, total, copied

    ours, theirs = np.arange(4.0), np.arange(4.0)
    np.testing.assert_equal((sk.compile(function)(ours), ours), (function(theirs), theirs))


def test_a_complex_number_is_written_whole():
    x = np.zeros(2, np.complex128)
    sk.compile(lambda x, at: x.__setitem__(at, 0.1 + 0.2j))(x, np.array([1]))
    assert x.tolist() == [0, 0.1 + 0.2j]


def test_a_write_to_an_overlapping_array_that_is_not_plain_is_refused():
    x, function = np.zeros(4, ">f4"), sk.compile(lambda x, y: x.__setitem__(..., y + 1))
    function(x[:2], x[2:])
    with pytest.raises(ValueError, match="overlap"):
        function(x[:2], x[1:3])
    assert x.tolist() == [1, 1, 0, 0]


def test_containers_keep_their_kind():
    @dataclasses.dataclass(frozen=True)
    class Held:
        value: object

    x = np.ones(1, np.int8)
    found = sk.compile(lambda x: collections.OrderedDict(y=x))(x)
    assert type(found) is collections.OrderedDict
    scaled = sk.compile(lambda x, by: x * by.value)
    assert [scaled(x, Held(by)).dtype for by in (1, 1.0)] == [np.int8, np.float32]
    with pytest.raises(TypeError, match="returned arrays in a Held"):
        sk.compile(Held)(x)
