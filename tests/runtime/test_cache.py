"""The cache on disk: shared by processes, damaged, exposed to other users, and full."""

import dataclasses
import itertools
import os
import resource
import signal
import stat
import time

import pytest
from support.processes import SUM, THREADED_CALLS

from steelkit import _cache
from steelkit._backends.cpu.runtime import workers
from steelkit._backends.simd import compiler, routines, target

KEY, CODE = _cache.key_for("an entry"), b"machine code"
ANOTHER_USER = 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


def test_a_second_process_loads_what_the_first_compiled(python):
    assert python.events(SUM) == {"plan", "compile"}
    assert python.events(SUM) == {"plan", "load"}


def test_closures_from_one_factory_are_told_apart_across_processes(python):
    program = """
        def factory(operation):
            return lambda x, y: operation(x, y)
        print(sk.reduce(factory({}), [1, 2, 3], 0))
    """
    for operation, want in [("np.add", "6"), ("np.maximum", "3"), ("np.add", "6")]:
        assert python.run(program.format(operation))[0].strip() == want


DAMAGES = [
    lambda entry: entry[: len(entry) // 2],
    lambda entry: b"",
    lambda entry: entry[:-99] + bytes([entry[-99] ^ 1]) + entry[-98:],
]


def test_a_damaged_entry_is_rebuilt(python):
    calls = SUM, "assert sk.max(np.arange(5.0)) == 4"
    python.run(*calls)
    assert len(python.entries()) >= len(DAMAGES)
    for entry, damage in zip(python.entries(), itertools.cycle(DAMAGES)):
        entry.write_bytes(damage(entry.read_bytes()))
    assert python.events(*calls) == {"plan", "compile"}
    assert python.events(*calls) == {"plan", "load"}


def test_an_entry_under_the_name_of_another_is_not_trusted(python):
    both = SUM, "assert sk.max(np.arange(5.0)) == 4"
    python.run(*both)
    contents = [entry.read_bytes() for entry in python.entries()]
    for entry, content in zip(python.entries(), contents[1:] + contents[:1], strict=True):
        entry.write_bytes(content)
    assert python.events(*both) == {"plan", "compile"}


def test_several_processes_fill_one_empty_cache(python):
    for process in [python.start(THREADED_CALLS, "check()") for _ in range(4)]:
        assert python.finish(process) == ("", "")
    assert all(entry.is_file() for entry in python.entries())
    assert python.events(THREADED_CALLS, "check()") == {"plan", "load"}


def test_an_unwritable_cache_warns_once_and_still_computes(python, tmp_path):
    (tmp_path / "not").write_text("a file where a folder is needed")
    _, errors = python.run(SUM, "assert sk.max(np.arange(5.0)) == 4")
    assert errors.count("RuntimeWarning") == 1
    assert "STEELKIT_CACHE_DIR" in errors


def test_the_cache_may_be_deleted_at_any_time(python):
    delete = f"import shutil; shutil.rmtree({str(python.cache)!r})"
    assert python.run(SUM, delete, SUM, "assert sk.max(np.arange(5.0)) == 4") == ("", "")


def test_another_processor_or_version_shares_no_entry(cache, monkeypatch):
    def entries_after_loading(**changes):
        cpu = dataclasses.replace(target.host(), **changes)
        compiler.load("a routine", cpu, lambda: routines.emit(workers.initialise_pool, cpu))
        return len(_cache.files())

    assert entries_after_loading() == entries_after_loading(cores=99) == 1
    assert entries_after_loading(features="") == 2
    assert entries_after_loading(cpu="x86-64" if target.host().is_x86 else "cortex-a53") == 3
    monkeypatch.setattr(compiler, "_TOOLCHAIN", "another LLVM")
    assert entries_after_loading() == 4
    monkeypatch.setattr(_cache, "_SOURCES", "another steelkit")
    assert entries_after_loading() == 5


@pytest.mark.parametrize("umask", [0o000, 0o002, 0o077])
def test_a_new_cache_is_private_under_any_umask(cache, umask):
    before = os.umask(umask)
    try:
        _cache.write(KEY, CODE)
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (cache.parent, cache, *cache.iterdir())]
    assert modes == [0o700, 0o700, 0o600]
    assert _cache.read(KEY) == CODE


EXPOSURES = [
    pytest.param(lambda path: path.chmod(0o770), "chmod go-w", id="group"),
    pytest.param(lambda path: path.chmod(0o1707), "chmod go-w", id="others"),
    pytest.param(
        lambda x: os.chown(x, ANOTHER_USER, -1), "another user", id="owner", marks=needs_root
    ),
]


@pytest.mark.parametrize(("expose", "reason"), EXPOSURES)
def test_an_exposed_folder_is_neither_read_nor_written_and_warns_once(cache, expose, reason):
    _cache.write(KEY, CODE)
    expose(cache)
    assert _cache.read(KEY) is None
    with pytest.warns(RuntimeWarning, match=f"{reason}.*STEELKIT_CACHE_DIR") as warned:
        for name in "ab":
            _cache.write(_cache.key_for(name), CODE)
    assert len(warned) == len(_cache.files()) == 1


def link_in_place_of(entry):
    entry.symlink_to(entry.rename(entry.with_name("elsewhere")))


def pipe_in_place_of(entry):
    entry.unlink()
    os.mkfifo(entry)


@pytest.mark.parametrize(
    "spoil",
    [
        *(pytest.param(case.values[0], id=case.id, marks=case.marks) for case in EXPOSURES),
        link_in_place_of,
        pipe_in_place_of,
    ],
)
def test_only_a_private_file_is_read_and_any_other_is_replaced(cache, spoil):
    _cache.write(KEY, CODE)
    spoil(*_cache.files())
    assert _cache.read(KEY) is None
    _cache.write(KEY, CODE)
    assert _cache.read(KEY) == CODE


def test_a_read_only_cache_is_still_read(python):
    """Root may write anywhere, so it hands the folder over to another user."""
    program = f"""
        import os
        from steelkit import _cache
        _cache.write({KEY!r}, {CODE!r})
        os.chdir(_cache.directory())
        os.environ["STEELKIT_CACHE_DIR"] = "."
        for name in [*os.listdir(), "."]:
            os.chmod(name, 0o555)
        if os.geteuid() == 0:
            os.seteuid({ANOTHER_USER})
        _cache.write(_cache.key_for("another"), b"")
        assert _cache.read({KEY!r}) == {CODE!r}
    """
    assert "Permission denied" in python.run(program)[1]


def test_a_disk_that_fills_warns_and_keeps_no_part_of_an_entry(python):
    program = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (100, 100))"
    _, errors = python.run(program, SUM)
    assert errors.count("RuntimeWarning") == 1
    assert python.entries() == []


def test_what_a_killed_writer_left_is_never_read_and_is_swept_later(python):
    die = "import os; os.replace = lambda *_, **__: os.kill(os.getpid(), 9)"
    python.run(die, SUM, status=-signal.SIGKILL)
    [builder] = python.entries()
    recent = builder.with_name(f"{KEY}-0123.steelkit")
    recent.write_text("whose writer may be alive")
    make_older(builder, 3600)
    assert python.events(SUM) == {"plan", "compile"}
    assert [path for path in python.entries() if "-" in path.name] == [recent]


def make_older(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


@pytest.mark.parametrize(("bound", "value"), [("MAX_ENTRIES", 3), ("MAX_BYTES", 3500)])
def test_trimming_spares_what_was_used_last_and_a_users_files(cache, monkeypatch, bound, value):
    keys = [_cache.key_for(name) for name in "abcdef"]
    for age, key in enumerate(keys):
        _cache.write(key, bytes(1000))
        make_older(cache / f"{key}.steelkit", 100 + age)
    theirs = [cache / name for name in ("notes.steelkit", KEY, f"{KEY}.steelkit.txt")]
    for path in theirs:
        path.write_bytes(bytes(10_000))
        make_older(path, 10**6)
    assert _cache.read(keys[-1])

    monkeypatch.setattr(_cache, bound, value)
    monkeypatch.setattr(_cache, "_write_numbers", itertools.count())
    _cache.write(KEY, CODE)
    kept = [cache / f"{key}.steelkit" for key in (KEY, keys[-1], *keys[:2])]
    assert set(cache.iterdir()) == {*kept, *theirs}


def test_a_full_cache_stays_bounded_with_few_listings(cache, monkeypatch):
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listings.append(folder) or scandir(folder))
    monkeypatch.setattr(_cache, "MAX_ENTRIES", 10)
    for number in range(4 * _cache.WRITES_BETWEEN_TRIMS):
        _cache.write(_cache.key_for(str(number)), CODE)
    assert len(listings) == 4
    assert 10 < len(_cache.files()) <= 10 + _cache.WRITES_BETWEEN_TRIMS
