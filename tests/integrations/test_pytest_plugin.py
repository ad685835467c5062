import pytest

pytestmark = pytest.mark.slow

TESTS = """
    import sys
    import pytest

    def step(cut):
        import torch
        output = torch.nn.Linear(2, 1)(torch.ones(2))
        (output.detach().requires_grad_() if cut else output).backward()

    def test_first():
        assert "torch" not in sys.modules

    def test_unmarked():
        step(cut=True)

    @pytest.mark.graphscope
    def test_healthy():
        step(cut=False)

    @pytest.mark.graphscope
    def test_broken():
        step(cut=True)

    @pytest.mark.graphscope(ignore=["detached-leaf", "graph-cut"])
    def test_ignored():
        step(cut=True)

    @pytest.mark.graphscope
    def test_failing_by_itself():
        step(cut=True)
        raise KeyError("mine")
"""


def test_the_marker(pytester):
    pytester.makepyfile(TESTS)
    result = pytester.runpytest_subprocess("--strict-markers")
    result.assert_outcomes(passed=4, failed=2)
    result.stdout.fnmatch_lines(
        [
            "*_ test_broken _*",
            "*error?detached-leaf?*",
            "*KeyError: 'mine'",
            "*Captured graphscope call*",
        ]
    )


def test_the_flag(pytester):
    pytester.makepyfile(TESTS)
    result = pytester.runpytest_subprocess("--graphscope", "-k", "unmarked or healthy")
    result.assert_outcomes(passed=1, failed=1)


def test_every_way_to_fail_keeps_the_diagnosis(pytester):
    pytester.makepyfile(
        """
        import unittest, pytest, torch
        def step():
            torch.nn.Linear(2, 1)(torch.ones(2)).detach().requires_grad_().backward()
        def test_fail():
            step(), pytest.fail("mine")
        def test_skip():
            step(), pytest.skip()
        @pytest.mark.xfail(strict=True)
        def test_known():
            step()
        class Case(unittest.TestCase):
            def test_failing(self):
                step(), self.fail("mine")
            def test_passing(self):
                step()
        """
    )
    result = pytester.runpytest("--graphscope", "-rN")
    result.assert_outcomes(failed=3, skipped=1, xfailed=1)
    assert result.stdout.str().count("error[detached-leaf]") == 3


def test_graphscopes_own_fault_fails_the_test(pytester, monkeypatch):
    monkeypatch.setattr("graphscope._report.report.Report.exit_status", 3)
    pytester.makepyfile(TESTS)
    pytester.runpytest("-k", "healthy").assert_outcomes(failed=1)


def test_only_a_clean_verdict_passes_the_marker(pytester):
    pytester.makepyfile(
        """
        import pytest, torch
        def test_unmarked_trains_nothing():
            pass
        @pytest.mark.graphscope
        def test_marked_trains_nothing():
            pass
        def test_no_weight_moves():
            model = torch.nn.Linear(2, 1)
            model(torch.ones(2)).backward()
            torch.optim.SGD(model.parameters(), lr=0).step()
        """
    )
    result = pytester.runpytest("--graphscope", "-v")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(["*test_unmarked_trains_nothing PASSED*"])
