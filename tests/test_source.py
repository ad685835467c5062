"""Questions about the source, asked without running it."""

import ast
import linecache
import sys
import textwrap
from types import SimpleNamespace

import pytest

from graphscope._facts.places import Place
from graphscope._source import dataflow, files, lookup

CLASSES = """
class Stats:
    def log(self, x):
        self.m = x.item()
class Heir(Stats):
    pass
"""
LAYER = "class Layer:\n    def forward(self, x):\n        self.m = x.item()\n"
LINKED = {
    "one variable": "a = Box(); a.m = x.item(); use(a.m)",
    "an import": "import a\ndef f(): a.m = x.item()\ndef g(): use(a.m)",
    "one path": "a = Box(); a.b.m = x.item(); use(a.b.m)",
    "self in a subclass": f"{CLASSES}    def f(self): use(self.m)",
    "a submodule": f"{LAYER}use(sum(each.m for each in model.modules()))",
    "a wrapped module": f"{LAYER}net = nn.Sequential(Layer()); use(net[0].m)",
    "a global": "def f():\n    global v\n    v = x.item()\nuse(v)",
    "a closure": "def f():\n    v = []\n    def g(): v.append(x.item())\n    def h(): use(v)",
    "the last round of a loop": "v = 0\nwhile True:\n    use(v)\n    v = x.item()",
    "one branch": "v = x.item()\nif c:\n    v = 0\nuse(v)",
}
APART = {
    "two objects": "a, b = Box(), Box(); b.m = x.item(); use(a.m)",
    "two imports": "import a, b; b.m = x.item(); use(a.m)",
    "two parts": "a = Box(); a.b.m = x.item(); use(a.c.m)",
    "a setting": f"{CLASSES}args = parser.parse_args(); use(args.m)",
    "a setting that the logger was given": "a = Box(); b = Log(a); b.m = x.item(); use(a.m)",
    "self in another class": f"{CLASSES}class Loss:\n    def f(self): use(self.m)",
    "self in another module": f"{LAYER}class Loss:\n    def forward(self): use(self.m)",
    "another function's variable": "def f():\n    v = 0\n    v += x.item()\nv = 1\ndef g(): use(v)",
    "a replaced value": "v = x.item(); v = 0; use(v)",
    "the other branch": "if c:\n    v = x.item()\nelse:\n    use(v)",
}


@pytest.fixture
def source(tmp_path):
    def read(text):
        path = tmp_path / "program.py"
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        linecache.checkcache(str(path))
        return files.read(str(path))

    return read


@pytest.mark.parametrize("name", [*LINKED, *APART])
def test_whether_a_value_flows_to_its_use(source, name):
    read = source((LINKED | APART)[name])
    calls = {files.called_name(n): read.place(n) for n in read.parent if isinstance(n, ast.Call)}
    found = dataflow.Exits([calls["item"]]).origins(calls["use"], [], set())
    assert found == ([calls["item"]] if name in LINKED else [])


@pytest.mark.parametrize(
    ("text", "ignored"),
    [
        ("x = 1  # graphscope: ignore[graph-cut, graph-leak]", True),
        ("x = '#'  # why; graphscope: ignore", True),
        ("x = '# graphscope: ignore[other]'  # graphscope: ignore[graph-cut]", True),
        ("x = '# graphscope: ignore'", False),
        ("x = '# graphscope: ignore'  # a comment", False),
        ("x = '''# graphscope: ignore\n'''", False),
    ],
)
def test_only_a_comment_silences(source, text, ignored):
    assert lookup.is_ignored(Place(source(text).file, 1), "graph-cut") is ignored


def test_a_file_is_parsed_again_only_when_it_changes(source):
    first = source("x = 1")
    linecache.clearcache()
    assert files.read(first.file) is first
    assert source("x = 22").text == "x = 22\n"


@pytest.mark.parametrize(
    ("file", "name"),
    [("<ipython-input-7-0a1b>", "Cell In[7]"), ("/kernel/42.py", "Cell In[2]"), ("train.py", None)],
)
@pytest.mark.parametrize("typed", ["x = 2", "%%graphscope\nx = 2"])
def test_a_cell_of_ipython_7(monkeypatch, typed, file, name):
    cells = {
        each: (6, None, ["x = 2\n"], each) for each in ("<ipython-input-7-0a1b>", "/kernel/42.py")
    }
    inputs = ["", "x = 1", typed, "x = 3"]
    history = SimpleNamespace(input_hist_raw=inputs, input_hist_parsed=inputs)
    shell = SimpleNamespace(compile=object(), history_manager=history)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr(linecache, "_ipython_cache", cells, raising=False)
    monkeypatch.setattr(linecache, "cache", dict(cells))
    assert files.cell_name(file) == name
