"""The `graphscope` marker and the `--graphscope` flag. torch is imported only when one is used."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

_FAILURE = "_graphscope_failure"
_ANNOTATIONS = "_graphscope_annotations"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("graphscope").addoption(
        "--graphscope",
        action="store_true",
        help="trace every test, and fail those that run a backward and are not clean",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "graphscope(*watch, **options): trace the test, and fail it unless the verdict is clean",
    )


# The old style of wrapper: pluggy 1.0 refuses to load a plugin that has the new one.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    marker = item.get_closest_marker("graphscope")
    if marker is None and not item.config.getoption("graphscope"):
        yield
        return
    from graphscope._api.diagnosis import Loaded
    from graphscope._api.trace import Trace, session_for
    from graphscope.integrations._ci import github_annotations

    watch, options = (marker.args, marker.kwargs) if marker else ((), {})
    session = session_for(*watch, **{"show": False, **options})
    with Trace(session):
        outcome = yield
        # A `unittest.TestCase` raises nothing: pytest keeps its failures on the item.
        kept = [failure.value for failure in getattr(item, "_excinfo", None) or ()]
        error = outcome.excinfo[1] if outcome.excinfo else next(iter(kept), None)
        session.close(error)
    report = session.report
    vars(item)[_ANNOTATIONS] = github_annotations(report)
    if error and (report.alarms or report.faulty):
        item.add_report_section("call", "graphscope", str(Loaded(report)))
    # Most of a suite's tests train nothing. One that is marked is meant to.
    elif (
        not error
        and report.exit_status
        and (marker or report.steps or report.alarms or report.faulty)
    ):
        vars(item)[_FAILURE] = str(Loaded(report))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, None]:
    """Fail a test that passed, ahead of its report. An old-style wrapper cannot raise."""
    if diagnosis := vars(item).pop(_FAILURE, None):
        try:
            pytest.fail(diagnosis, pytrace=False)
        except pytest.fail.Exception:
            call.excinfo = pytest.ExceptionInfo.from_current()
    outcome = yield
    if lines := vars(item).pop(_ANNOTATIONS, None):
        vars(outcome.get_result())[_ANNOTATIONS] = lines  # a report reaches xdist's main process


def pytest_terminal_summary(terminalreporter: Any) -> None:
    failed = terminalreporter.stats.get("failed", ())
    for line in dict.fromkeys(each for test in failed for each in getattr(test, _ANNOTATIONS, ())):
        terminalreporter.write_line(line)
