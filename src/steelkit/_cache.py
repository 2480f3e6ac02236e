"""The kernel cache on disk. It is disposable: an entry that is missing or damaged is rebuilt."""

import hashlib
import os
import tempfile
import warnings
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = 32


def directory() -> Path:
    chosen = os.environ.get("STEELKIT_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("steelkit")


def key_for(*parts: str) -> str:
    """The key of an entry that depends on `parts`, and on nothing else."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def read(key: str) -> bytes | None:
    try:
        entry = (directory() / key).read_bytes()
    except OSError:
        return None
    checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return payload if checksum == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    """Publish an entry in one rename, so that other processes never see a part of it."""
    folder = directory()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            staged = Path(staging, key)
            staged.write_bytes(_checksum(key, payload) + payload)
            staged.replace(folder / key)
    except OSError as error:
        warnings.warn(
            f"steelkit cannot write its kernel cache in {folder} ({error.strerror}), so each "
            "process compiles anew; set STEELKIT_CACHE_DIR to a writable folder",
            RuntimeWarning,
            stacklevel=1,
        )


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
