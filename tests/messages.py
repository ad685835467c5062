"""Snapshots of all that the checks say: one file for each kind, and one line for each sentence.

A test in `tests/checks` or `tests/test_docs.py` fails if a finding says anything that its kind's
file does not. `--update-messages` adds it, and `make messages` writes every file afresh.
"""

import re
from pathlib import Path

FOLDER = Path(__file__).parent / "checks" / "messages"
NUMBER = re.compile(r"(?<![\w.])-?\d[\d,]*(\.\d+)?(e[-+]?\d+)?(?<!,)")


def sentences(finding):
    """With N for each number, as those differ between versions of torch."""
    places = [("here", finding.location), *(("also", span) for span in finding.spans)]
    parts = [(finding.severity, finding.message), ("fix", finding.fix)]
    parts += [(part, place.label) for part, place in places if place]
    return {f"{part}: {NUMBER.sub('N', text)}".rstrip() for part, text in parts}


def compare(finding, *, update):
    path = FOLDER / f"{finding.kind}.txt"
    known = set(path.read_text(encoding="utf-8").splitlines()) if path.exists() else set()
    new = sentences(finding) - known
    if new and update:
        path.write_text("".join(f"{line}\n" for line in sorted(known | new)), encoding="utf-8")
    assert update or not new, f"not in {path.name}; if that is meant, pass --update-messages"
