"""Snapshots of all that the checks say: one file for each kind, and one line for each sentence.

A test in `tests/checks` or `tests/test_docs.py` fails if a finding says anything that its kind's
file does not. With `--all-messages`, as in `make test`, the run also fails if a file has a sentence
that no test has seen. `make messages` writes the files afresh.
"""

import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "checks" / "messages"
NUMBER = re.compile(r"(?<![\w.])-?\d[\d,]*(\.\d+)?(e[-+]?\d+)?(?<!,)")


def sentences(finding):
    """With N for each number, as those differ between versions of torch."""
    places = [("here", finding.location), *(("also", span) for span in finding.spans)]
    parts = [(finding.severity, finding.message), ("fix", finding.fix)]
    parts += [(part, place.label) for part, place in places if place]
    return {f"{part}: {NUMBER.sub('N', text)}".rstrip() for part, text in parts}


def known(kind):
    path = FOLDER / f"{kind}.txt"
    return set(path.read_text(encoding="utf-8").splitlines()) if path.exists() else set()


def compare(finding, request):
    said = sentences(finding)
    # A report carries these from a worker of xdist to the process that ends the run.
    request.node.user_properties += [(f"says {finding.kind}", sentence) for sentence in said]
    if not request.config.getoption("update_messages"):
        assert said <= known(finding.kind), "if that is meant, run `make messages`"


class Tally:
    """The pytest plugin that knows all that was said in a run."""

    def __init__(self):
        self.said = {path.stem: set() for path in FOLDER.glob("*.txt")}

    def pytest_runtest_logreport(self, report):
        for name, sentence in report.user_properties:
            if name.startswith("says "):
                self.said.setdefault(name.removeprefix("says "), set()).add(sentence)

    def pytest_sessionfinish(self, session):
        if session.exitstatus != pytest.ExitCode.OK:
            return
        for kind, said in self.said.items():
            if session.config.getoption("update_messages"):
                text = "".join(f"{line}\n" for line in sorted(said))
                (FOLDER / f"{kind}.txt").write_text(text, encoding="utf-8")
            elif stale := known(kind) - said:
                print(f"\nNo test saw these of {kind}.txt: run `make messages`.", *stale, sep="\n")
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
