"""Data flows one way: record, facts, analysis, checks, report, render."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import graphscope

PACKAGE = Path(graphscope.__file__).parent
BASE = {"_facts", "_patching", "_source"}
FLOW = {"_record", "_probe", "_analysis", "_checks", "_compare", "_report", "_render"}
MAY_IMPORT = {
    "_facts": set(),
    "_source": {"_facts"},
    "_record": BASE,
    "_probe": {*BASE, "_record"},
    "_analysis": BASE,
    "_report": {*BASE, "_analysis"},
    "_checks": {*BASE, "_analysis", "_report"},
    "_compare": {*BASE, "_report"},
    "_render": {*BASE, "_report"},
    "_fix.edits": {*BASE, "_report", "_fix.measurements"},
    "_launch": set(),
    "_git": {"_launch", "_report"},
    "_fix": {*BASE, "_api", "_launch", "_record", "_report"},
    "_api": {*BASE, *FLOW, "_fix.edits"},
    "integrations": {*BASE, "_api", "_checks", "_record", "_render", "_report"},
    "_cli": {*BASE, *FLOW, "_api", "_fix", "_git", "_launch", "integrations"},
}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    """Wherever they stand: in a function or under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else node.module


def inside(package):
    return [name for name in MODULES if f"{name}.".startswith(f"graphscope.{package}.")]


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_what_is_below_it(layer):
    allowed = {name for each in (layer, *MAY_IMPORT[layer]) for name in inside(each)}
    for module in inside(layer):
        assert set(imports(module)) & set(MODULES) - allowed <= {"graphscope"}, module


def test_every_package_has_its_rule():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= MAY_IMPORT.keys()


def test_there_is_no_import_circle():
    # The package's own names are lazy, and so import nothing until they are used.
    graph = {module: set(imports(module)) & set(MODULES) for module in MODULES}
    graphlib.TopologicalSorter(graph | {"graphscope": set()}).prepare()


def test_a_detector_sees_neither_the_recorder_nor_another_detector():
    hidden = {
        "graphscope._record.recorder",
        *inside("_record.observers"),
        *(
            name
            for name in inside("_record.detectors")
            if "._" not in name.partition("detectors")[2]
        ),
    }
    for module in inside("_record.detectors"):
        assert hidden.isdisjoint(imports(module)), module


def test_a_detector_hands_the_state_on_and_keeps_only_its_view():
    """mypy then refuses whatever else it would do to the state."""
    for module in (*inside("_record.detectors"), *inside("_record.values"), *inside("_probe")):
        text = MODULES[module].read_text(encoding="utf-8").replace("super().__init__(state)", "")
        for function in ast.walk(ast.parse(text)):
            if isinstance(function, ast.FunctionDef) and ": State" in ast.unparse(function.args):
                assert "state" not in [getattr(n, "id", None) for n in ast.walk(function)], module


def test_only_the_recorder_and_what_runs_beside_it_import_torch():
    users = {m for m in MODULES if any(name.split(".")[0] == "torch" for name in imports(m))}
    beside = {
        *inside("_record"),
        *inside("_probe"),
        *inside("_fix.trial"),
        "graphscope._launch.seeds",
    }
    assert users - beside == {"graphscope._api.make_dot"}


def test_torchs_private_names_stand_in_compat():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|\b(tensor|node|module|output)\._[a-z]")
    users = [p.name for p in PACKAGE.rglob("*.py") if private.search(p.read_text(encoding="utf-8"))]
    assert users == ["compat.py"]


def test_checking_and_printing_import_no_torch():
    code = "import sys, facts; print(facts.Training('a').steps(1, a=1).diagnosis(), 'torch' in sys.modules)"
    tests = Path(__file__).parent
    done = subprocess.run([sys.executable, "-c", code], cwd=tests, capture_output=True, check=True)
    assert done.stdout.startswith(b"graphscope: gradients flow") and b"False" in done.stdout
