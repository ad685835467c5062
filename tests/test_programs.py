"""Whole programs that were written without sight of the rules. See programs/README.md."""

import ast
import contextlib
import re
from pathlib import Path

import pytest
import torch

import graphscope
from graphscope import _checks
from graphscope._record.intercept import samples

PROGRAMS = Path(__file__).parent / "programs"
FIX = re.compile(r"^(\s*).*?\s+# FIX: (.*)$")

pytestmark = pytest.mark.filterwarnings("ignore")


def programs(folder):
    paths = sorted(PROGRAMS.glob(f"{folder}/*.py"))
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
    assert len(alarms) == 1
    assert alarms[0].kind == header(path, "kind")
    assert re.search(r"# (FIX: |ALSO$)", alarms[0].location.source)
    run_unchanged(run, mended(text), "none").assert_quiet()


@programs("correct")
def test_a_correct_program_is_quiet(run, path):
    run_unchanged(run, path.read_text(encoding="utf-8"), "none").assert_quiet()


WARM_UP = (
    "warm = nn.Linear(2, 1); warming = torch.optim.SGD(warm.parameters(), lr=0.1); "
    "warm(torch.ones(2)).square().sum().backward(); warming.step(); del warm, warming; "
    "torch.manual_seed(0)"
)


def renamed(source):
    """Its classes, functions and variables, but for those that a keyword, an attribute or a string names."""
    own, spoken = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.ClassDef(name=name):
                own.add(name)
            case ast.FunctionDef(name=name, col_offset=0):  # a method may be one that torch calls
                own.add(name)
            case ast.keyword(arg=name) | ast.Attribute(attr=name) | ast.alias(name=name):
                spoken.add(name)
            case ast.Constant(value=str(text)):
                spoken.update(re.findall(r"\w+", text))
    names = {name: f"v{number}" for number, name in enumerate(sorted(own - spoken - {"f", "r"}))}
    return re.sub(r"(?<![\w.])\w+", lambda word: names.get(word[0], word[0]), source)


def blamed(trace):
    probed = [kind for kind, check in _checks.modules().items() if getattr(check, "PROBED", False)]
    alarms = (f for f in trace.findings if f.severity != "note" and f.kind not in probed)
    return [(f.kind, f.severity, f.location and f.location.line) for f in alarms]


@pytest.mark.slow
@programs("*")
def test_the_findings_do_not_depend_on_what_is_beside_the_point(run, path, monkeypatch):
    text = path.read_text(encoding="utf-8").replace('__name__ == "__main__"', "True")
    source = text.partition("# --- proof")[0]

    def findings(source, first="pass", **options):
        torch.set_grad_enabled(True)
        return blamed(run(first, source, **options).trace)

    def everything(source):
        torch.set_grad_enabled(True)
        found = run("pass", source, probe=True).trace.findings
        return [(f.kind, f.severity, f.location and f.location.line) for f in found]

    assert everything(renamed(source)) == everything(source)
    expected = findings(source)
    found = {
        "after a warm-up step": findings(source, WARM_UP),
        "probed": findings(source, probe=True),
        "with values": findings(source, values=True),
    }
    torch.set_grad_enabled(True)
    with contextlib.suppress(Exception), graphscope.trace(show=False) as outer:
        inner = run("pass", source)
        found["inside a trace"] = blamed(inner.trace)
        if inner.error:
            raise inner.error
    found["around a trace"] = blamed(outer)
    monkeypatch.setattr(samples, "SIZE", 32)  # so that these small layers are too large for it
    found["with layers that are only sampled"] = findings(source)
    assert found == dict.fromkeys(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(PROGRAMS.glob("*/*.py")), ids=lambda path: path.stem)
def test_the_findings_are_the_same_if_every_step_is_full(run, monkeypatch, path):
    text = path.read_text(encoding="utf-8").replace('__name__ == "__main__"', "True")

    def found():
        trace = run(text.partition("# --- proof")[0]).trace
        torch.set_grad_enabled(True)
        findings = [(f.kind, f.severity, f.location and f.location.line) for f in trace.findings]
        return trace.verdict, findings

    usual = found()
    monkeypatch.setenv("GRAPHSCOPE_NO_REPEATS", "1")
    assert found() == usual
