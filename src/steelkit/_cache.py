"""The kernel cache on disk. It is disposable: an entry that is missing or damaged is rebuilt.

Entries are machine code, so only those that no other user could have written are read. Owners and
modes are asked of what is already open, so nothing can be swapped between the check and the use.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import re
import stat
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import platformdirs

MAX_BYTES = 10**9
MAX_ENTRIES = 10_000  # which take 50 ms to list
WRITES_BETWEEN_TRIMS = 64
_DRAFT_SECONDS = 600  # after which its writer must have been killed

_CHECKSUM_BYTES = 32

# The folder may hold a user's files too. Ours are entries, and the drafts of entries.
_SUFFIX = ".steelkit"
_OUR_NAME = re.compile(r"[0-9a-f]{64}(-[0-9a-f]+)?" + re.escape(_SUFFIX))

_write_numbers = itertools.count()


def directory() -> Path:
    chosen = os.environ.get("STEELKIT_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("steelkit")


def digest(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _digest_of_sources() -> str:
    """A frozen application has none to tell its versions apart, and so shares no entry."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(b"\0".join(sources) or os.urandom(16)).hexdigest()


_SOURCES = _digest_of_sources()  # as a back end is imported, so that it is the code that will run


def key_for(*parts: str) -> str:
    """The key of an entry that depends on steelkit's sources and `parts`, and on nothing else."""
    return digest(_SOURCES, *parts)


def read(key: str) -> bytes | None:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # opening a pipe would wait
    try:
        with (
            _private_folder(directory()) as folder,
            open(os.open(key + _SUFFIX, flags, dir_fd=folder), "rb") as file,
        ):
            _check_private(file.fileno())
            checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
            with contextlib.suppress(OSError):  # the folder may be read-only
                os.utime(file.fileno())  # trimming spares what was used last
    except OSError:  # the write that follows a miss reports what is wrong with the folder
        return None
    return payload if checksum == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    path = directory()
    try:
        _make_folder(path)
        # The folder, or a builder in it, may be deleted at any time.
        with contextlib.suppress(FileNotFoundError), _private_folder(path) as folder:
            if next(_write_numbers) % WRITES_BETWEEN_TRIMS == 0:
                _trim(folder)
            _publish(folder, key, _checksum(key, payload) + payload)
    except OSError as error:
        _warn_once(path, error.strerror)


def obstacle() -> str | None:
    """Why nothing is read from the folder, if it exists."""
    try:
        with contextlib.suppress(FileNotFoundError), _private_folder(directory()):
            pass
    except OSError as error:
        return error.strerror
    return None


def files() -> dict[Path, int]:
    """Each of steelkit's files in the cache, with its size in bytes."""
    path = directory()
    found = _our_files(path) if path.is_dir() else {}
    return {path / name: status.st_size for name, status in found.items()}


def clear() -> dict[Path, int]:
    """Remove the `files`, and return them."""
    found = files()
    for path in found:
        path.unlink(missing_ok=True)
    return found


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _make_folder(path: Path) -> None:
    """`mkdir(parents=True)` would leave the parents as open as the umask does."""
    for folder in reversed([*itertools.takewhile(lambda x: not x.exists(), [path, *path.parents])]):
        folder.mkdir(mode=0o700, exist_ok=True)


@contextlib.contextmanager
def _private_folder(path: Path) -> Iterator[int]:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _check_private(folder)
        yield folder
    finally:
        os.close(folder)


def _check_private(descriptor: int) -> None:
    status = os.fstat(descriptor)
    if status.st_uid not in (os.geteuid(), 0):  # root may have filled it for a container's image
        raise PermissionError(None, "it belongs to another user")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(None, "other users can write to it, which `chmod go-w` would stop")


def _publish(folder: int, key: str, entry: bytes) -> None:
    """In one rename, so that other processes never see a part of it."""
    builder, flags = f"{key}-{os.urandom(8).hex()}{_SUFFIX}", os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with open(os.open(builder, flags, 0o600, dir_fd=folder), "wb") as file:
            file.write(entry)
        os.replace(builder, key + _SUFFIX, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(builder, dir_fd=folder)
        raise


def _trim(folder: int) -> None:
    """Remove abandoned drafts, and the entries past the bounds that have gone unused longest."""
    kept_bytes = kept_entries = 0
    for name, status in sorted(_our_files(folder).items(), key=lambda file: -file[1].st_mtime):
        if "-" in name:
            is_unwanted = time.time() - status.st_mtime > _DRAFT_SECONDS
        else:
            kept_bytes, kept_entries = kept_bytes + status.st_size, kept_entries + 1
            is_unwanted = kept_bytes > MAX_BYTES or kept_entries > MAX_ENTRIES
        if is_unwanted:
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(name, dir_fd=folder)


def _our_files(folder: Path | int) -> dict[str, os.stat_result]:
    found = {}
    with os.scandir(folder) as listing:
        for file in listing:
            if _OUR_NAME.fullmatch(file.name):
                with contextlib.suppress(FileNotFoundError):  # another process has moved it
                    found[file.name] = file.stat(follow_symlinks=False)
    return found


@functools.cache
def _warn_once(path: Path, reason: str) -> None:
    """Python's own record of warnings is wiped whenever any library changes a filter."""
    warnings.warn(
        f"steelkit cannot keep kernels in {path} ({reason}), so each process compiles them anew; "
        "set STEELKIT_CACHE_DIR to a folder that you, and no one else, can write to",
        RuntimeWarning,
        stacklevel=1,
    )
