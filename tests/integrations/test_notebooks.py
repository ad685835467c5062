"""Real kernels: the committed notebooks, and what a cell shows."""

import re
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

pytestmark = pytest.mark.slow
NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def execute(notebook, **options):
    nbclient.NotebookClient(notebook, timeout=900, kernel_name="python3", **options).execute()
    return notebook


def diagnoses(cell):
    bundles = (output.get("data", {}) for output in cell.get("outputs", ()))
    return [each for each in bundles if 'class="graphscope' in each.get("text/html", "")]


def texts(notebook):
    return [bundle["text/plain"] for cell in notebook.cells for bundle in diagnoses(cell)]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=[path.stem for path in NOTEBOOKS])
def test_a_notebook_goes_from_broken_to_clean_as_committed(path):
    if "transformers" in path.read_text(encoding="utf-8"):
        pytest.importorskip("transformers")
    committed = texts(nbformat.read(path, 4))
    fresh = texts(execute(nbformat.read(path, 4)))
    alarmed = [bool(re.search(r"(error|warning)\[", text)) for text in fresh]
    assert (any(alarmed), alarmed[-1]) == (True, False)
    assert [
        re.findall(r"^graphscope: [^:]*|\w+\[[\w-]+\]|Cell In.*? line \d+", text) for text in fresh
    ] == [
        re.findall(r"^graphscope: [^:]*|\w+\[[\w-]+\]|Cell In.*? line \d+", text)
        for text in committed
    ]


def test_what_cells_show():
    sources = [
        "import torch, graphscope\n%load_ext graphscope\nmodel = torch.nn.Linear(2, 1)",
        "with graphscope.trace():\n    y = model(torch.ones(2)).exp()\n    y += 1\n    y.backward()",
        "%%graphscope kept\n\ny = model(torch.ones(2)).detach()\ny.backward()",
        "%%graphscope\nmodel(torch.ones(2)).backward()\n6 * 7",
        *["t = graphscope.trace().start()\ny = model(torch.ones(2)).exp()"] * 2,
        "y.backward()\ny.grad.sum()",
        "t.stop()",
        "%%graphscope --colour\npass",
        "%%graphscope kept\nx = = 2",
        "print(torch._C._len_torch_function_stack(), model.weight._backward_hooks, len(kept.findings))",
    ]
    cells = execute(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))),
        allow_errors=True,
    ).cells
    assert [len(diagnoses(cell)) for cell in cells] == [0, 1, 1, 1, 0, 0, 0, 1, 0, 0, 0]
    assert [cells[i].outputs[-1].ename for i in (1, 2)] == ["RuntimeError"] * 2

    html = diagnoses(cells[1])[0]["text/html"]
    assert all(
        part in html for part in ("Cell In[2], line 3", "y += 1", "<table", '<img src="data:')
    )
    assert not re.search(r"<(style|svg|script)", html)  # an untrusted notebook would strip them
    assert "Cell In[3], line 3" in diagnoses(cells[2])[0]["text/plain"]
    assert cells[3].outputs[-1].data["text/plain"] == "42"
    assert "error[none-gradient]" in diagnoses(cells[7])[0]["text/plain"]
    assert cells[8].outputs[0].text.splitlines() == [
        "UsageError: unrecognized arguments: --colour (see %%graphscope --help)"
    ]
    assert cells[9].outputs[-1].ename == "SyntaxError"
    assert cells[10].outputs[0].text == "0 None 1\n"


def test_the_magic_runs_what_a_plain_cell_runs(tmp_path):
    step = "model(torch.ones(2)).backward()"
    cut = "torch.nn.Linear(1, 1)(model(torch.ones(2)).detach()).backward()"
    sources = {
        "setup": "import asyncio, torch, graphscope\n%load_ext graphscope\n%reload_ext graphscope\n"
        "model = torch.nn.Linear(2, 1)",
        "await": f"%%graphscope\nawait asyncio.sleep(0)\n{step}\nawait asyncio.sleep(0, 42)",
        "time": f"%%graphscope\n%%time\n{cut}",
        "quiet": f"%%graphscope\n{step}\n42;",
        "path": f"%%graphscope --svg 'a b\\c.dot'\n{step}",
        "help": "%%graphscope --help",
        "help, with a body": "%%graphscope -h\nawait 1 / 0",
        "empty": "%%graphscope",
        "suffix": "%%graphscope --svg graph.jpg\npass",
        "quote": "%%graphscope 'open\npass",
        "ends in t": f"with graphscope.trace() as t:\n    {step}\nt",
        "t again": "t",
        "not shown": f"with graphscope.trace(show=False) as t:\n    {step}\nt",
    }
    (tmp_path / "a b").mkdir()  # for Windows, where the backslash is a separator
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, sources.values()))
    )
    execute(notebook, allow_errors=True, resources={"metadata": {"path": tmp_path}})
    cells = dict(zip(sources, notebook.cells, strict=True))

    def outputs(name, kind):
        return [each for each in cells[name].outputs if each.output_type == kind]

    assert [name for name in cells if outputs(name, "error")] == []
    shown = {name: len(diagnoses(cell)) for name, cell in cells.items() if diagnoses(cell)}
    once = ("await", "time", "quiet", "path", "ends in t", "t again", "not shown")
    assert shown == dict.fromkeys(once, 1)
    assert outputs("await", "execute_result")[0].data["text/plain"] == "42"
    assert "Wall time" in outputs("time", "stream")[0].text
    assert "[graph-cut]" in diagnoses(cells["time"])[0]["text/plain"]
    assert outputs("quiet", "execute_result") == []
    assert (tmp_path / "a b\\c.dot").exists()
    for name in ("help", "help, with a body"):
        assert "--probe" in outputs(name, "stream")[0].text
    for name in ("empty", "suffix", "quote"):
        assert re.fullmatch(r"UsageError: .*\n", outputs(name, "stream")[0].text)


def test_advice_and_display_in_a_kernel():
    loop = "for _ in range({}):\n        trainer.step(model)"
    sources = {
        "class": "import torch, graphscope\n%load_ext graphscope\nfrom torch import nn\n"
        "class Trainer:\n"
        "    def __init__(self, model):\n"
        "        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)\n"
        "    def step(self, model):\n"
        "        self.optimizer.zero_grad()\n"
        "        (model(torch.ones(2)) + 9).square().sum().backward()\n"
        "        self.optimizer.step()",
        "model": "model = nn.Linear(2, 1)",
        "object": "trainer = Trainer(model)",
        "named": f"with graphscope.trace() as seen:\n    {loop.format(8)}",
        "unnamed": f"with graphscope.trace():\n    {loop.format(8)}",
        "magic": f"%%graphscope kept\nif True:\n    {loop.format(8)}",
        "display": f"with graphscope.trace() as t:\n    {loop.format(1)}\ndisplay(t)",
        "rebuilt": "model = nn.Linear(2, 1)",
        "stale": f"with graphscope.trace():\n    {loop.format(30)}",
    }
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources.values())])
    cells = dict(zip(sources, execute(notebook).cells, strict=True))

    def text(name):
        return " ".join(diagnoses(cells[name])[0]["text/plain"].split())

    assert "seen.layers shows" in text("named")
    assert "t.layers (after `trace() as t`) shows" in text("unnamed")
    assert "kept.layers shows" in text("magic")
    assert len(diagnoses(cells["display"])) == 2
    assert "run In[3] again" in text("stale")
    shown = (each.get("text") or each.data["text/plain"] for each in cells["stale"].outputs)
    assert "".join(shown).count("error[optimizer-mismatch]") == 1
