import os
import sys
import tempfile
from pathlib import Path

import pytest

# The tests expect MLX's CPU device, also on a Mac.
os.environ.setdefault("ANYBIT_MLX_DEVICE", "cpu")


@pytest.fixture(autouse=True)
def cache_home(monkeypatch, tmp_path_factory):
    """A prefix cache of the test's own. Downloaded models stay where they are."""
    from huggingface_hub.constants import HF_HOME

    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "pocl"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder / "anybit/prefixes-v1"


@pytest.fixture(autouse=True, scope="module")
def own_servers():
    """A command finds only the servers of its own module, and no other program's models."""
    # A socket's path has to be short.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_RUNTIME_DIR", folder)
        patch.setenv("OLLAMA_MODELS", folder)
        yield Path(folder, "anybit")


def pytest_collection_modifyitems(config, items):
    """A test of another system is no lane of this one, so it is left out and not skipped."""

    def belongs(item):
        return all(marker.args[0] == sys.platform for marker in item.iter_markers("only_on"))

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


def pytest_sessionfinish(session):
    """In CI, a skipped test is a lane that did not run."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter.stats.get("skipped"):
        reporter.write_line("\nerror: tests were skipped in CI", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
