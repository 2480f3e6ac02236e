"""GPU kernels in steelkit's cache. None of this needs a GPU."""

import multiprocessing
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import triton
from support.cuda_plans import A100, H100, f32, plan_of
from support.processes import Python

import steelkit as sk
from steelkit import _cache, _threads
from steelkit._backends.cuda import binaries, compiler, ptx
from steelkit._backends.cuda.compiler import Binary, DescriptorLayout
from steelkit._backends.cuda.variants import variant_of

PATIENCE = 120  # seconds


def small_launch(addend=1.0, length=8):
    plan = plan_of(H100, sk.reduce, np.add, f32(length), 0, epilogue=lambda total: total + addend)
    [launch] = plan.launches
    return launch


def key_of(launch, gpu=H100):
    return binaries.cache_key(variant_of(launch), gpu)


def binary_for(launch):
    [binary] = binaries.binaries_for([launch], H100)
    return binary


def as_in_a_new_process(launch):
    binaries._binaries.clear()
    return binary_for(launch)


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """The compiler, watched, with every cache cold."""
    small_launch()  # planning compiles CPU routines once, which would land in that cache too
    monkeypatch.setenv("STEELKIT_CACHE_DIR", str(tmp_path / "steelkit"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(binaries, "_binaries", {})
    monkeypatch.setattr(compiler, "compile_variant", mock.Mock(wraps=compiler.compile_variant))
    return compiler.compile_variant


def test_a_kernel_is_compiled_once_and_kept_in_steelkits_cache_alone(compiles, tmp_path):
    first = as_in_a_new_process(small_launch())
    assert first.cubin.startswith(b"\x7fELF")
    assert as_in_a_new_process(small_launch()) == first
    assert compiles.call_count == len(_cache.files()) == 1
    assert not (tmp_path / "triton").exists()


def test_a_kernel_that_does_not_fit_is_compiled_once_too(compiles):
    launch = replace(small_launch(), warps=16, registers=255)
    for _ in range(2):
        assert "needs 130560 registers, but the GPU has 65536" in as_in_a_new_process(launch)
    assert compiles.call_count == 1


def test_an_entry_holds_all_of_a_binary():
    layouts = DescriptorLayout((1, 64, 32), 3), DescriptorLayout((8, 16), 0)
    binary = Binary("name", bytes(range(256)), 4096, 12, layouts, starts_early=True)
    assert Binary.from_bytes(binary.to_bytes()) == binary


def test_a_damaged_entry_is_rebuilt(compiles):
    first = as_in_a_new_process(small_launch())
    [path] = _cache.files()
    entry = path.read_bytes()
    for damaged in (entry[:-1], entry.replace(b'"warps": ', b'"warps":1')):
        path.write_bytes(damaged)
        assert as_in_a_new_process(small_launch()).warps == first.warps
    as_in_a_new_process(small_launch())
    assert compiles.call_count == 3


def test_eight_threads_on_a_cold_cache_compile_once(compiles):
    launch, start = small_launch(), threading.Barrier(8)

    def ask(_):
        start.wait(PATIENCE)
        return binary_for(launch)

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(ask, range(8)))) == 1
    assert compiles.call_count == 1


def test_a_calls_kernels_are_compiled_side_by_side(compiles, monkeypatch):
    both_have_begun = threading.Barrier(2)

    def wait_for_the_other(*_):
        both_have_begun.wait(PATIENCE)
        return mock.DEFAULT

    compiles.side_effect = wait_for_the_other
    monkeypatch.setattr(_threads, "count", lambda: 2)
    launches = [small_launch(addend) for addend in (1.0, 2.0, 1.0)]
    first, second, third = binaries.binaries_for(launches, H100)
    assert first is third
    assert first.cubin != second.cubin
    assert compiles.call_count == 2


def test_a_thread_that_outlives_the_main_one_can_compile(tmp_path):
    program = """
        import threading
        from steelkit._backends.cuda.binaries import binaries_for
        from support.cuda_plans import H100, f32, plan_of

        def compile_two():
            threading.main_thread().join()
            print(len({binary.cubin for binary in binaries_for(launches, H100)}))

        launches = [plan_of(H100, total, f32(8)).launches[0] for total in (sk.sum, sk.max)]
        threading.Thread(target=compile_two).start()
    """
    output, errors = Python(tmp_path).run(program)
    assert output == "2\n", errors


def test_an_interrupted_compile_leaves_nothing_behind(compiles):
    interrupt = mock.patch.object(ptx, "amend", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        binary_for(small_launch())
    assert not _cache.files()
    assert binary_for(small_launch()).cubin


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_does_not_wait_for_its_parents_compile(compiles):
    launch = small_launch()
    as_in_a_new_process(launch)
    child = multiprocessing.get_context("fork").Process(target=as_in_a_new_process, args=[launch])
    with binaries._lock:
        child.start()
    child.join(PATIENCE)
    child.kill()
    assert child.exitcode == 0


def test_the_key_leaves_out_sizes_and_addresses():
    launch = small_launch()
    assert key_of(small_launch(length=12), replace(H100, sm_count=2)) == key_of(
        small_launch(length=16)
    )
    assert " at 0x" not in variant_of(launch).text + "".join(compiler.toolchain(H100.capability))


def test_the_key_covers_the_launch_and_the_gpu():
    launch = small_launch()
    launches = [
        *map(small_launch, (0.0, -0.0, 1.0, float("nan"), float(np.nextafter(np.float32(1), 2)))),
        replace(launch, warps=2 * launch.warps),
        replace(launch, stages=2),
        replace(launch, registers=64),
    ]
    keys = [*map(key_of, launches), key_of(launch, A100)]
    keys.append(key_of(launch, replace(H100, shared_bytes=1 << 16)))
    assert len(set(keys)) == len(keys)


def test_constants_that_python_calls_equal_are_different_variants():
    variant = variant_of(small_launch())
    values = (1, True, 1.0, 0.0, -0.0)
    assert len({replace(variant, constants=(((0,), value),)) for value in values}) == len(values)


@pytest.mark.parametrize(
    "change",
    [
        mock.patch.object(triton, "__version__", "3.0.0"),
        mock.patch.object(type(compiler._backend(H100.capability)), "hash", lambda _: "a ptxas"),
        mock.patch.dict("os.environ", DISABLE_LLVM_OPT="1"),
        mock.patch.dict("os.environ", DISABLE_PTXAS_OPT="1"),
        mock.patch.dict("os.environ", TRITON_OVERRIDE_ARCH="sm80"),
        mock.patch.dict("os.environ", TRITON_LIBDEVICE_PATH=__file__),
    ],
    ids=["triton", "ptxas", "llvm-flag", "ptxas-flag", "architecture", "libdevice"],
)
def test_the_key_covers_the_toolchain(change):
    launch = small_launch()
    with change:
        changed = key_of(launch)
    assert changed != key_of(launch)


def test_debug_shows_compiles_and_loads_and_then_source(compiles, monkeypatch, capsys):
    monkeypatch.setenv("STEELKIT_DEBUG", "1")
    for action in ("compiled", "loaded"):
        as_in_a_new_process(small_launch(1234.5))
        assert re.fullmatch(
            rf"steelkit: {action} reduce_\w+ in [\d.]+ s\n", capsys.readouterr().err
        )
    monkeypatch.setenv("STEELKIT_DEBUG", "2")
    as_in_a_new_process(small_launch(6789.5))
    assert "6789.5" in capsys.readouterr().err
