"""Whole programs that were written without sight of the rules. See programs/README.md."""

import re
from pathlib import Path

import pytest
import torch

PROGRAMS = Path(__file__).parent / "programs"
FIX = re.compile(r"^(\s*).*?\s+# FIX: (.*)$")

pytestmark = pytest.mark.filterwarnings("ignore")


def programs(folder):
    paths = sorted((PROGRAMS / folder).glob("*.py"))
    return pytest.mark.parametrize("path", paths, ids=[path.stem for path in paths])


def header(path, name):
    return re.search(rf"^# {name}: (.*)$", path.read_text(encoding="utf-8"), re.MULTILINE)[1]


def mended(text):
    return "\n".join(FIX.sub(r"\1\2", line) for line in text.splitlines())


def outcome(result):
    modules = [value for value in result.names.values() if isinstance(value, torch.nn.Module)]
    tensors = [p for module in modules for p in module.parameters()] + result.names.get(
        "result", []
    )
    return repr(result.error), [repr(t.detach().to_dense().tolist()) for t in tensors]


def symptom(bare, proof):
    """How an untraced program went wrong, in the words of its `# symptom:` line."""
    if bare.error:
        return f"raises {type(bare.error).__name__}"
    try:
        exec(proof, bare.names)
    except AssertionError:
        return "silent"
    return "none"


def run_unchanged(run, text, expected):
    """Check the symptom without a trace, then that a trace changes nothing."""
    source, _, proof = text.replace('__name__ == "__main__"', "True").partition("# --- proof")
    bare = run(source, traced=False)
    untraced = outcome(bare)
    assert symptom(bare, proof) == expected
    torch.set_grad_enabled(True)
    traced = run(source)
    torch.set_grad_enabled(True)
    assert outcome(traced) == untraced
    return traced


@programs("broken")
def test_a_broken_program_is_pinpointed_and_its_twin_is_quiet(run, path):
    text = path.read_text(encoding="utf-8")
    alarms = run_unchanged(run, text, header(path, "symptom")).alarms
    assert 1 <= len(alarms) <= 2
    assert alarms[0].kind == header(path, "kind")
    assert re.search(r"# (FIX: |ALSO$)", alarms[0].location.source)
    run_unchanged(run, mended(text), "none").assert_quiet()


@programs("correct")
def test_a_correct_program_is_quiet(run, path):
    run_unchanged(run, path.read_text(encoding="utf-8"), "none").assert_quiet()
