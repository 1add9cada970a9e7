import os

import pytest


def pytest_sessionfinish(session):
    """In CI, a skipped test is a lane that did not run."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter.stats.get("skipped"):
        reporter.write_line("\nerror: tests were skipped in CI", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
