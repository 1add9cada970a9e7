import os

import pytest


@pytest.fixture(autouse=True)
def cache_home(monkeypatch, tmp_path_factory):
    """A prefix cache of the test's own. Downloaded models stay where they are."""
    from huggingface_hub.constants import HF_HOME

    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "pocl"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder / "anybit/prefixes-v1"


def pytest_sessionfinish(session):
    """In CI, a skipped test is a lane that did not run."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter.stats.get("skipped"):
        reporter.write_line("\nerror: tests were skipped in CI", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
