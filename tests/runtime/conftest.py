import os

import pytest
from support.processes import Python


@pytest.fixture
def python(tmp_path):
    return Python(tmp_path / "not" / "yet" / "made")


@pytest.fixture
def warm_python():
    """For tests that are not about compiling: with the cache that the whole suite shares."""
    return Python(os.environ["STEELKIT_CACHE_DIR"])


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """This process's cache, which is not yet made."""
    monkeypatch.setenv("STEELKIT_CACHE_DIR", str(tmp_path / "parent" / "cache"))
    return tmp_path / "parent" / "cache"


@pytest.fixture
def with_views(backend):
    if backend.name not in ("numpy", "torch", "cuda"):
        pytest.skip("needs quick calls, and views that cost nothing")
