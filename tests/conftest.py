import os
import tempfile

import pytest

pytest.register_assert_rewrite("masks", "support")
# Commands under test must not write to the user's cache. Workers inherit the folder, and so share programs.
_cache = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = _cache.name
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")


@pytest.fixture(autouse=True)
def _compile_in_haste(monkeypatch):
    # JAX reads the variables above when it is first imported.
    import compiling

    compiling.hurry(monkeypatch)


def pytest_unconfigure():
    _cache.cleanup()
