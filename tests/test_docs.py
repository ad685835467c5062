"""The manual's pages come from the checks, and their examples are true."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import graphscope
from graphscope import _checks
from graphscope._checks import rank_mismatch

KINDS = _checks.kinds()
ROOT = Path(__file__).parent.parent


def examples(kind):
    return re.findall(r"```python\n(.*?)```", _checks.page(kind), re.DOTALL)


@pytest.mark.parametrize(
    "kind", [kind for kind in KINDS if kind not in ("rank-mismatch", "divergence")]
)
def test_the_broken_example_is_found_and_the_fixed_one_is_quiet(run, kind):
    broken, fixed = examples(kind)
    probe = getattr(_checks.modules()[kind], "PROBED", False)
    run(broken, probe=probe).assert_blames(kind)
    run(fixed, probe=probe).assert_quiet()


def test_the_examples_of_rank_mismatch(run):
    def findings(example):
        traces = [run(f"rank = {rank}", example).trace for rank in (0, 1)]
        for rank, trace in enumerate(traces):
            trace._session.recorder.facts.ending.rank = (rank, 2)
        return list(
            rank_mismatch.compare([t._session._diagnose(t._session.recorder) for t in traces])
        )

    broken, fixed = examples("rank-mismatch")
    (finding,) = findings(broken)
    assert finding.location.source.endswith("# <-")
    assert findings(fixed) == []


def test_the_examples_of_divergence(run):
    broken, reference = (run(example, values=True).trace for example in examples("divergence"))
    (finding,) = graphscope.diff(reference, broken).findings
    assert any(each.source.endswith("# <-") for each in (finding.location, *finding.spans))


@pytest.mark.parametrize("kind", KINDS)
def test_the_page_is_the_docstring(kind):
    page = (ROOT / "docs" / "kinds" / f"{kind}.md").read_text(encoding="utf-8")
    assert page == _checks.page(kind), "run `make docs`"


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.slow
def test_the_readme_shows_the_real_output(tmp_path):
    demo = [sys.executable, ROOT / "examples" / "frozen_encoder.py"]
    output = subprocess.run(demo, cwd=tmp_path, capture_output=True, encoding="utf-8", check=True)
    assert output.stdout in (ROOT / "README.md").read_text(encoding="utf-8")
    assert "graph-cut" in (tmp_path / "graph.svg").read_text(encoding="utf-8")
