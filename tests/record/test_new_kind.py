"""A new kind of finding is a fact, a detector and a check, and no other file changes."""

import sys
import textwrap

import pytest

import graphscope
from graphscope import _checks, _facts
from graphscope._record import detectors

FACT = """
    from graphscope._facts.incidents import Incident

    class Cosine(Incident):
        pass
"""
CHECK = '''
    """A cosine was taken."""
    from graphscope._facts.cosine import Cosine
    from graphscope._report.claims import Claim
    from graphscope._report.finding import Severity
    from graphscope._report.finding import Kind

    KIND = Kind("cosine", rank=1)

    def check(analysis):
        for seen, count in analysis.incidents(Cosine):
            yield Claim(KIND, Severity.WARNING, "a cosine", site=seen.site, label="here", fix="use a sine",
                        count=count, marks=[(seen.site, "the cosine")])
'''
DETECTOR = """
    from graphscope._facts.cosine import Cosine
    from graphscope._record import events
    from graphscope._record.detector import Detector, on

    class Cosines(Detector):
        doing = "looking for cosines"
        writes = (Cosine,)

        @on(events.Computed, {"cos"})
        def computed(self, event):
            self.report(Cosine(event.invocation.call.site))
"""


@pytest.fixture
def toy_kind(tmp_path, monkeypatch):
    for package, text in ((_facts, FACT), (_checks, CHECK), (detectors, DETECTOR)):
        folder = tmp_path / package.__name__
        folder.mkdir()
        (folder / "cosine.py").write_text(textwrap.dedent(text), encoding="utf-8")
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
    yield
    for package in (_facts, _checks, detectors):
        del sys.modules[f"{package.__name__}.cosine"], package.cosine


def test_a_toy_kind_is_found_drawn_saved_ignored_and_explained(toy_kind, run, tmp_path):
    program = "nn.Linear(2, 1)(torch.ones(2)).cos().backward()  # <-"
    result = run(program)
    result.assert_blames("cosine")
    assert "1 cosine" in graphscope.load(result.trace.save(tmp_path / "r.json")).to_dot().source
    run(program, ignore="cosine").assert_quiet()
    run(program.replace("cos", "sin")).assert_quiet()
    assert _checks.page("cosine") == "# cosine\n\nA cosine was taken."
