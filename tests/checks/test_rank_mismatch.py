"""On reports that are built by hand. Real ranks are started in cli/test_ranks.py."""

import reports

from graphscope._checks import rank_mismatch
from graphscope._report.report import Rank, Replica


def rank(number, checksum, *, steps=3, is_bypassed=False):
    replica = Replica({"weight": checksum}, reports.place(7), is_bypassed)
    own = Rank(number, 2, allows_unused=False, backwards={"weight": steps}, replicas=(replica,))
    return reports.diagnosis(rank=own, steps=steps)._report


def compare(*ranks):
    return list(rank_mismatch.compare(ranks))


def test_replicas_with_equal_weights_are_quiet():
    assert not compare(rank(0, "a"), rank(1, "a"))


def test_replicas_with_different_weights_are_an_error():
    (finding,) = compare(rank(0, "a"), rank(1, "b"))
    assert (finding.severity, finding.parameters) == ("error", ("weight",))
    assert "no_sync()" in finding.fix


def test_a_wrapper_that_one_rank_bypasses_is_named_as_the_cause():
    (finding,) = compare(rank(0, "a"), rank(1, "b", is_bypassed=True))
    assert "DistributedDataParallel" in finding.fix


def test_a_rank_that_was_stopped_early_has_not_drifted():
    assert not compare(rank(0, "a"), rank(1, "b", steps=2))
