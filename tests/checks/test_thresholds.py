"""Where each rule of the chain draws its line, on facts that are built by hand."""

import subprocess
import sys
from pathlib import Path

import pytest
from facts import Training


def alarms(training):
    findings = training.diagnosis().findings
    return [(f.kind, f.location.line, f.parameters) for f in findings if f.severity != "note"]


def healthy(steps=5):
    return Training("a", "b").steps(steps, a=1, b=1)


@pytest.mark.parametrize(("steps", "expected"), [(2, []), (3, [("graph-cut", 4, ("a",))])])
def test_a_cut_that_begins_midway_must_last(steps, expected):
    assert alarms(healthy().cut("a", 4).steps(steps, b=1)) == expected


@pytest.mark.parametrize(("steps", "expected"), [(8, []), (9, [("zero-gradient", 8, ("a",))])])
def test_zeros_must_outlast_twice_what_was_usual(steps, expected):
    training = healthy().steps(4, a=0, b=1).steps(1, a=1, b=1)
    assert alarms(training.steps(steps, a=0, b=1)) == expected


def test_zeros_with_no_profile_say_that_their_origin_was_not_found():
    (finding,) = Training("a", "b").steps(5, a=0, b=1).diagnosis().findings
    assert "origin not found" in finding.message


def test_one_step_at_a_rate_of_zero_may_be_a_warm_up():
    training = Training("a").steps(1, rate=0, a=1)
    assert training.diagnosis().verdict == "inconclusive"
    assert alarms(training.steps(1, rate=0, a=1)) == [("stalled-update", 1, ("a",))]


def test_checking_and_printing_import_no_torch():
    code = "import sys, facts; print(facts.Training('a').steps(1, a=1).diagnosis(), 'torch' in sys.modules)"
    tests = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", code], cwd=tests, capture_output=True, check=True)
    assert done.stdout.startswith(b"graphscope: gradients flow") and b"False" in done.stdout
