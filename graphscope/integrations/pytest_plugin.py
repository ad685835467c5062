"""The `graphscope` marker and the `--graphscope` flag. torch is imported only when one is used."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

import graphscope

_FAILURE = "_graphscope_failure"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("graphscope").addoption(
        "--graphscope",
        action="store_true",
        help="trace every test, and fail those whose gradients have an error or a warning",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "graphscope(*watch, **options): trace the test, and fail it on an error or a warning",
    )


# The old style of wrapper: pluggy 1.0 refuses to load a plugin that has the new one.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    marker = item.get_closest_marker("graphscope")
    if marker is None and not item.config.getoption("graphscope"):
        yield
        return
    watch, options = (marker.args, marker.kwargs) if marker else ((), {})
    with graphscope.trace(*watch, **{"show": False, **options}) as trace:
        outcome = yield
        # A `unittest.TestCase` raises nothing: pytest keeps its failures on the item.
        kept = [failure.value for failure in getattr(item, "_excinfo", None) or ()]
        error = outcome.excinfo[1] if outcome.excinfo else next(iter(kept), None)
        trace._close(error)
    if trace._report.exit_status and error:
        item.add_report_section("call", "graphscope", str(trace))
    elif trace._report.exit_status:
        vars(item)[_FAILURE] = str(trace)


def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """Fail a test that passed, ahead of its report. An old-style wrapper cannot raise."""
    if diagnosis := vars(item).pop(_FAILURE, None):
        try:
            pytest.fail(diagnosis, pytrace=False)
        except pytest.fail.Exception:
            call.excinfo = pytest.ExceptionInfo.from_current()
