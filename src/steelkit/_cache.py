"""The kernel cache on disk. It is disposable: an entry that is missing or damaged is rebuilt."""

import contextlib
import hashlib
import os
import re
import warnings
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = 32

# The folder may hold a user's files too. Ours are entries, and drafts that a killed process left.
_SUFFIX = ".steelkit"
_OUR_NAME = re.compile(r"[0-9a-f]{64}(-[0-9a-f]+)?" + re.escape(_SUFFIX))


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
    try:
        entry = (directory() / f"{key}{_SUFFIX}").read_bytes()
    except OSError:
        return None
    checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return payload if checksum == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    """Publish an entry in one rename, so that other processes never see a part of it."""
    folder = directory()
    draft = folder / f"{key}-{os.urandom(8).hex()}{_SUFFIX}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.write_bytes(_checksum(key, payload) + payload)
        draft.replace(folder / f"{key}{_SUFFIX}")
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        warnings.warn(
            f"steelkit cannot write its kernel cache in {folder} ({error.strerror}), so each "
            "process compiles anew; set STEELKIT_CACHE_DIR to a writable folder",
            RuntimeWarning,
            stacklevel=1,
        )


def files() -> dict[Path, int]:
    """Each of steelkit's files in the cache, with its size in bytes."""
    sizes = {}
    for path in directory().glob(f"*{_SUFFIX}"):
        if _OUR_NAME.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # another process has moved it
                sizes[path] = path.lstat().st_size
    return sizes


def clear() -> dict[Path, int]:
    """Remove the `files`, and return them."""
    found = files()
    for path in found:
        path.unlink(missing_ok=True)
    return found


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
