"""Keeps the tests from the user's cache, and the quick tier from the shared assets.

pytest            the quick tier, which needs no assets, no network and only the extra `test`
pytest -m slow    the tests that are marked slow
pytest -m ""      both
"""

import gc
import os
import re
import tempfile

import pytest

_MISSING_LIBRARY = re.compile("could not import|is not installed|needs robustbench")

pytest.register_assert_rewrite("masks", "support")
# Commands under test must not write to the user's cache. Workers inherit the folder, and so share programs.
_cache = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = _cache.name
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
# Tracing makes many small objects, and collecting them at Python's usual pace takes 7% of the time.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def _compile_in_haste(monkeypatch):
    # JAX reads the variables above when it is first imported.
    import compiling

    compiling.hurry(monkeypatch)


@pytest.fixture(autouse=True)
def _no_assets_unless_slow(request, monkeypatch):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("JOSTLE_ASSETS", "no assets for a test that is not marked slow")


@pytest.fixture(autouse=True, scope="module")
def _drop_compiled_programs():
    """Each takes a few of the 65,530 memory maps that Linux allows a process, and XLA crashes with none."""
    import jax

    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture
def exact_matmuls():
    """For a test that runs a model itself: a GPU or TPU rounds a float32 matmul by default."""
    import jax

    with jax.default_matmul_precision("highest"):
        yield


def pytest_unconfigure():
    _cache.cleanup()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _no_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A file that needs PyTorch skips as a whole while it is collected, which the quick tier allows."""
    report = yield
    return report if collector.config.option.markexpr == "not slow" else _no_skip_in_ci(report)


def _no_skip_in_ci(report):
    """CI installs every library that its tests need, so there a skip for a missing one is a failure."""
    if os.environ.get("CI") == "true" and report.skipped and _MISSING_LIBRARY.search(str(report.longrepr)):
        report.outcome, report.longrepr = "failed", f"no test may skip for this in CI: {report.longrepr[2]}"
    return report
