"""`steelkit info` and `steelkit cache clear`, and what the command says when something is missing.

GPUs here are descriptions in the driver's place.
"""

import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import steelkit as sk
from steelkit import _bench, _cache, _cli, _extras, _threads
from steelkit._backends.cuda import driver, hardware
from steelkit._backends.simd.target import host
from steelkit._runtime import program
from steelkit._runtime.cache import Cache

ROOT = Path(__file__).parents[2]
T4, A100, H100 = ("T4", 75), ("A100", 80), ("H100", 90)


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        try:
            assert _cli.main(arguments) == status
        except SystemExit as stop:
            assert stop.code == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def plug_in(monkeypatch):
    def plug_in(*gpus):
        def properties(ordinal):
            name, capability = gpus[ordinal]
            return driver.Properties(name, 40 << 30, capability, 100, 99 << 10)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
        monkeypatch.setattr(driver, "device_count", lambda: len(gpus))
        monkeypatch.setattr(driver, "properties", properties)
        monkeypatch.setattr(hardware, "describe", hardware.describe.__wrapped__)  # uncached

    return plug_in


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("STEELKIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_version(run):
    assert run("--version") == f"steelkit {sk.__version__}\n"


def test_info_describes_the_machine_and_each_gpus_kernels(run, plug_in, cache, monkeypatch):
    plug_in(H100, A100, T4)
    monkeypatch.setattr(_threads, "_count", 7)
    _cache.write(_cache.key_for("an entry"), bytes(250_000))
    printed = run("info")
    for line in [
        f"packages +numpy {np.__version__}, .*llvmlite .*torch .*triton",
        f"cpu +{host().cpu}",
        f"  vector width +{8 * host().vector_bytes} bits",
        "  threads +7;",
        r"cuda:0 +H100, sm_90, 100 multiprocessors, 40 GiB\n +kernels +Hopper kernels.*TMA",
        r"cuda:1 +A100, sm_80.*\n +kernels +portable Triton kernels$",
        r"cuda:2 +T4, sm_75.*\n +kernels +none: .*capability 8.0",
        f"cache +{re.escape(str(cache))}: 1 kernel, 0.25 MB",
    ]:
        assert re.search(f"^{line}", printed, re.M), line


@pytest.mark.parametrize(
    ("gpus", "missing", "reason"),
    [
        ([H100], "cuda.bindings", _extras.pip_line("cuda")),
        ([H100], "triton", _extras.pip_line("cuda")),
        ([T4], None, "capability 8.0"),
        ([], None, "sees no GPU"),
    ],
    ids=["no-bindings", "no-triton", "too-old", "no-gpu"],
)
def test_why_a_gpu_is_not_used(run, plug_in, monkeypatch, gpus, missing, reason):
    plug_in(*gpus)
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    assert reason in run("info")
    assert reason in run("bench", "--device", "cuda", status=2)


def test_only_the_benchmark_needs_pytorch(run, plug_in, monkeypatch):
    plug_in(H100)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "cuda:0" in run("info")
    assert _extras.pip_line("cuda") in run("bench", "--device", "cuda", status=2)


def test_an_amd_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(program, "_programs", Cache())
    monkeypatch.setattr(torch.version, "hip", "6.2")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "MI250")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with pytest.raises(ValueError, match="sum: the GPU is a MI250, but steelkit needs an NVIDIA"):
        sk.sum(torch.ones(3))


@pytest.mark.parametrize(("gpu", "device"), [(A100, "cuda"), (T4, "cpu")])
def test_bench_takes_a_gpu_only_if_it_can_use_it(run, plug_in, monkeypatch, gpu, device):
    plug_in(gpu)
    monkeypatch.setattr(_bench, "run", lambda device, *_: _bench.Report(f"on {device}", {}, {}, []))
    assert run("bench").startswith(f"on {device}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--plot"], _extras.pip_line("bench")),
        (["--plot", "chart.txt"], ".svg"),
        (["--json", "no/such/folder.json"], "existing folder"),
    ],
    ids=["no-matplotlib", "no-chart", "no-folder"],
)
def test_what_cannot_work_is_refused_before_measuring(run, monkeypatch, flags, message):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert message in run("bench", *flags, status=2)


def test_a_bad_setting_is_named_without_a_traceback(run, monkeypatch):
    monkeypatch.setattr(_threads, "_count", None)
    monkeypatch.setenv("STEELKIT_NUM_THREADS", "many")
    assert "STEELKIT_NUM_THREADS" in run("info", status=2)


def test_info_says_why_a_cache_is_not_used(run, cache):
    cache.mkdir()
    cache.chmod(0o777)
    assert f"{cache}: not used: other users can write to it" in run("info")


def test_clear_removes_kernels_and_nothing_of_the_users(run, cache):
    assert "Removed 0 kernels" in run("cache", "clear")
    assert not cache.exists()

    key = _cache.key_for("an entry")
    _cache.write(key, b"machine code")
    (cache / f"{key}-0123456789abcdef.steelkit").write_text("a builder, whose writer was killed")
    (cache / "folder").mkdir()
    theirs = [cache / x for x in ("notes.txt", "notes.steelkit", key, f"folder/{key}.steelkit")]
    for path in theirs:
        path.write_text("a user's")

    assert "Removed 2 kernels" in run("cache", "clear")
    assert _cache.read(key) is None
    assert set(cache.rglob("*")) == {*theirs, cache / "folder"}


def test_clear_names_what_it_cannot_remove(run, cache):
    stuck = cache / f"{_cache.key_for('an entry')}.steelkit"
    stuck.mkdir(parents=True)
    assert f"cannot remove {stuck}" in run("cache", "clear", status=1)


def test_a_broken_module_is_not_reported_as_missing(monkeypatch, tmp_path):
    (tmp_path / "broken.py").write_text("import what_it_needs")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="No module named 'what_it_needs'"):
        _extras.require("bench", "broken")


def test_each_extra_provides_what_is_required_of_it():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    sources = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    calls = re.findall(r'\brequire\("(\w+)", (.*?)\)', sources)
    assert calls
    for extra, modules in calls:
        provided = {re.match(r"[\w-]+", x)[0] for x in project["optional-dependencies"][extra]}
        assert set(re.findall(r"[\w-]+", modules.replace(".", "-"))) <= provided
