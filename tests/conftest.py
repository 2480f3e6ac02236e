"""The `backend` fixture, through which every back end runs the same tests.

By default a test runs on NumPy arrays, and on CUDA tensors if there is a GPU. The other libraries
share their kernels, so only tests marked `every_library` run on those too. `--backend=NAME` runs
every test that takes the fixture on that back end, and no other tests.

A back end leaves out the tests with some MARKERS. With keywords, as in `sweep(axis=[0, 2])`, it
leaves out only the cases in which a parameter has one of those values. All tests marked `sweep` run
under `--sweep`. Without it, a back end that needs no GPU runs a fixed sample of its own.
"""

import os
import tempfile
import zlib

import hypothesis
import numpy as np
import pytest

pytest.register_assert_rewrite("support.backends", "support.other_backends", "support.numerics")

from support import backends  # noqa: E402
from support.backends import has_gpu  # noqa: E402
from support.guards import watch_memory  # noqa: E402
from support.other_backends import OTHER_BACKENDS, is_at_hand  # noqa: E402

BACKENDS = backends.BACKENDS | OTHER_BACKENDS

MARKERS = {
    "every_library": "runs on every kind of array by default",
    "gradients": "needs autograd, so runs on PyTorch's CPU tensors in place of NumPy's arrays",
    "tensors": "uses more of PyTorch than `backend.gradients`",
    "out": "needs arrays that can be written",
    "large": "too much work for Triton's interpreter",
    "sweep": "too slow for a quick run, most often as one of many variants of a kernel",
}

hypothesis.settings.register_profile("steelkit", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("steelkit")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=list(BACKENDS),
        help="run only the tests of the backend fixture, on this back end; may be repeated",
    )
    parser.addoption("--sweep", action="store_true", help="run all the tests marked sweep")
    parser.addoption(
        "--kernel-cache", metavar="FOLDER", help="keep compiled kernels here, for later runs"
    )


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the environment
        cache = tempfile.TemporaryDirectory(prefix="steelkit-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["STEELKIT_CACHE_DIR"] = config.getoption("kernel_cache") or cache.name

    chosen = set(config.getoption("backend") or ())
    if "cuda" in chosen and not has_gpu():
        raise pytest.UsageError("--backend=cuda needs a GPU and a CUDA build of PyTorch")
    for name in chosen & OTHER_BACKENDS.keys():
        if not is_at_hand(name):
            raise pytest.UsageError(f"--backend={name} needs its library, and perhaps a GPU")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # workers and libraries share the GPU
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"
    if "interpreter" in chosen:
        if chosen != {"interpreter"}:
            raise pytest.UsageError("--backend=interpreter needs a process of its own")
        os.environ["TRITON_INTERPRET"] = "1"
        from support import interpreter

        interpreter.install()


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    names = metafunc.config.getoption("backend")
    if not names:
        names = ["torch" if metafunc.definition.get_closest_marker("gradients") else "numpy"]
        if metafunc.definition.get_closest_marker("every_library"):
            names += ["torch", *filter(is_at_hand, OTHER_BACKENDS)]
        if has_gpu():
            names.append("cuda")
    metafunc.parametrize("backend", dict.fromkeys(names), indirect=True)


def pytest_collection_modifyitems(config, items):
    def applies(mark, item):
        cases = mark.kwargs.items()
        return not cases or any(item.callspec.params[name] in values for name, values in cases)

    def has_any(names, item):
        return any(applies(mark, item) for mark in item.iter_markers() if mark.name in names)

    def is_wanted(item):
        if "backend" not in getattr(item, "fixturenames", ()):
            is_left_out = has_any({"sweep"}, item) and not config.getoption("sweep")
            return not config.getoption("backend") and not is_left_out
        backend, lot = BACKENDS[item.callspec.params["backend"]], zlib.crc32(item.nodeid.encode())
        left_out = set(backend.left_out)
        if config.getoption("sweep"):
            left_out.discard("sweep")
        elif lot % backend.sampled:
            return False
        elif lot % backend.sweep_sampled:
            left_out.add("sweep")
        return not has_any(left_out, item)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture
def backend(request, monkeypatch):
    watch_memory(monkeypatch)
    BACKENDS[request.param].prepare(monkeypatch)
    return BACKENDS[request.param]


@pytest.fixture
def rng(request):
    """Random numbers that differ from test to test, but not from run to run."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
