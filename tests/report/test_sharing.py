"""What goes into a file holds no secret of the program, and no path of the user's."""

import base64
import json
import zlib
from pathlib import Path

import pytest

import graphscope
from graphscope._facts.masking import masked, masked_alone
from graphscope._report.sharing import portable_path

FORMATS = Path(__file__).parent / "formats"
TRIPLE = "'" * 3


@pytest.mark.parametrize(
    "line",
    [
        'login("SECRET")',
        "login('SECRET', b'SECRET', rb'SECRET', u'SECRET')",
        r'login("a\"SECRET", "b\\", "SECRET")',
        r'login(r"\"SECRET")',
        'login("it\'s SECRET", \'a "SECRET"\')',
        'login("#", "SECRET")  # SECRET, isn\'t it',
        'login(")]}", "SECRET" "SECRET")',
        'login(f"{user}:SECRET@{host!r:>{width}}")',
        'login(f"{{", "SECRET", "}}")',
        'login(f"{fetch("SECRET")} SECRET")',
        'login("SECRET',
        'login("SECRET\\',
        f"x = {TRIPLE}SECRET ' SECRET\nSECRET{TRIPLE}",
        'x = {"key": "SECRET"}',
        'x = ["SECRET"]',
        'for x in["SECRET"]: pass',
        'x[login("SECRET")]',
        'x["k"] = "SECRET"',
        'F.relu(fetch("SECRET"), ["SECRET"]) + g("SECRET")',
        "F.relu(x,  # SECRET",
        'torch.load("https://SECRET@host")',
        'torch.hub.load("a/b", token="SECRET")',
        'torch.distributed.init_process_group(init_method="tcp://SECRET")',
        'mytorch.relu("SECRET")',
        'rows["postgres://me:SECRET@db/train"]',
        'rows["hf_aSECRETb3Xy"]',
        'rows[f"{user}:SECRET"]',
        'mail.to("SECRET@example.org")',
        'torch._assert(ok, "the password is SECRET")',
        'größe = login("é SECRET")',
    ],
)
def test_a_secret_goes_and_the_columns_stay(line):
    hidden = masked(line)
    assert "SECRET" not in hidden
    assert all(now in (was, "*") for was, now in zip(line, hidden, strict=True))
    assert (hidden[:2], masked(hidden)) == (line[:2], hidden)


@pytest.mark.parametrize(
    "line",
    [
        'loss = out["loss"] + batch[0]["a"]["b"] + model(x)["logits"]',
        'F.mse_loss(f(a), b, reduction="sum")',
        "torch.einsum('ij,jk->ik', a, b).to('cuda')",
        'state["layer1.0.fc2.weight"].to("cuda:0") * logs["val/Loss"] * batch["input_ids"]',
        "if a < b: y = x[1:] @ w",
    ],
)
def test_what_explains_a_line_stays(line):
    assert masked(line) == line


def test_a_line_may_begin_inside_a_string():
    assert "SECRET" not in masked_alone(f"SECRET{TRIPLE}, x)")


@pytest.mark.parametrize(
    ("file", "saved"),
    [
        ("{home}/work/src/a.py", "src/a.py"),
        ("{home}/other/a.py", "~/other/a.py"),
        ("{home}/work/.venv/lib/site-packages/lib/a.py", "site-packages/lib/a.py"),
        ("/home/someone/a.py", "~/a.py"),
        ("/Users/someone/a.py", "~/a.py"),
        (r"C:\Users\Some One\src\a.py", "~/src/a.py"),
        ("<string>", "<string>"),
        ("~/a.py", "~/a.py"),
    ],
)
def test_paths(tmp_path, monkeypatch, file, saved):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    assert portable_path(file.format(home=tmp_path)) == saved


def written(diagnosis, folder):
    """All that can be written of it."""
    paths = [diagnosis.save(folder / "out.json")]
    for view in ("focus", "full"):
        paths += [diagnosis.render(folder / f"{view}.{end}", view) for end in ("svg", "html")]
    texts = [path.read_text(encoding="utf-8") for path in paths]
    if steps := json.loads(texts[0])["first_steps"]:
        texts.append(zlib.decompress(base64.b64decode(steps)).decode())
    return "\n".join([*texts, diagnosis.to_dot("full").source])


SETUP = """
    def use(value, *_):
        return value
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    x = {"rows": torch.ones(3, 2)}
"""
PROGRAMS = {
    "a cut, its edit and the terms": """
        h = use(model[0](x["rows"]), "a`SECRET").detach()  # SECRET
        (use(model[1](h), 'SECRET').sum() + use(h, "SECRET").mean()).backward()
    """,
    "a line that begins in a string": """
        h = use(model[0](x["rows"]), '\\
        SECRET').exp(); h += 1
        model[1](h).sum().backward()
    """,
    "strings that operations, modules and optimizers are given": """
        model[0].token = word = "a9SECRET".lower().upper()
        optimizer = torch.optim.SGD([{"params": model.parameters(), "token": word}], lr=0.1)
        model[1](use(model[0](x["rows"]), "SECRET").detach()).sum().backward()
        optimizer.step()
    """,
    "the program's exception": """
        model(x["rows"]).sum().backward()
        raise OSError("no access for SECRET")
    """,
    "an exception in backward": """
        class Function(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x + 1)
            @staticmethod
            def backward(ctx, gradient):
                raise KeyError("SECRET")
        Function.apply(model(x["rows"])).sum().backward()
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_files_hold_no_secret_and_the_terminal_shows_all(run, tmp_path, monkeypatch, name):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    trace = run(SETUP, PROGRAMS[name], values=True).trace
    text = written(trace, tmp_path)
    assert "SECRET" in str(trace)
    assert "SECRET" not in text
    assert str(tmp_path) not in text
    assert 'x[\\"rows\\"]' in text
    assert graphscope.load(tmp_path / "out.json").verdict == trace.verdict


def test_an_apostrophe_between_two_quotes_of_code_starts_no_string(run, tmp_path):
    trace = run(SETUP, PROGRAMS["a cut, its edit and the terms"]).trace
    trace._session.add_gap("`a` is the model's input, and `b` is not.")
    assert graphscope.load(trace.save(tmp_path / "r.json")).gaps == trace.gaps


def test_torchs_own_exception_stays(run, tmp_path):
    trace = run("torch.ones(2) @ torch.ones(3)").trace
    assert "inconsistent tensor size" in trace.save(tmp_path / "r.json").read_text()


@pytest.mark.parametrize(
    "line",
    [
        'torch.save(1, f"s3://me:{word}@bucket/last.pt")',
        'torch._check(False, lambda: f"cannot log in with {word}")',
        'torch._assert(False, f"cannot log in with {word}")',
        'torch.ones(1).to(f"a{word}")',
        'torch.ones(1).to(f"a {word}")',
    ],
)
def test_torchs_exception_loses_what_it_quotes_of_the_program(run, tmp_path, line):
    trace = run(
        SETUP, 'word = "MadeUp" + str(9) + "Word"', 'model(x["rows"]).sum().backward()', line
    ).trace
    assert "MadeUp9Word" in str(trace)
    assert "MadeUp9Word" not in written(trace, tmp_path)


def test_an_edit_is_saved_only_if_it_can_be_applied(run, tmp_path):
    for argument, is_saved in (("0", True), ('"a SECRET"', False)):
        cut = f'h = use(model[0](x["rows"]), {argument}).detach()'
        trace = run(SETUP, cut, "model[1](h).sum().backward()").trace
        assert f"- {cut}" in str(trace)
        assert bool(json.loads(trace.save(tmp_path / "r.json").read_text())["edits"]) == is_saved


def test_make_dot_quotes_no_source(run, tmp_path):
    pytest.importorskip("torchviz")
    done = run(SETUP, 'y = model[1](use(model[0](x["rows"]), "SECRET").detach())  # SECRET')
    parameters = dict(done.names["model"].named_parameters())
    source = graphscope.make_dot(done.names["y"], parameters, True, True, trace=done.trace).source
    assert "train.py:6" in source
    assert "SECRET" not in source
    assert str(tmp_path) not in source


@pytest.mark.parametrize("number", [1, 2, 3])
def test_an_old_report_is_masked_when_it_is_written_again(tmp_path, number):
    data = json.loads((FORMATS / f"{number}.json").read_text(encoding="utf-8"))
    data.pop("foreign_errors", None)
    finding = data["findings"][0]
    for place in (finding["location"], *data["graph"]["locations"]):
        place["file"] = "/home/SECRET/train.py"
        place["source"] += "; login('SECRET')  # SECRET"
    finding["message"] = "`login('SECRET')` raised KeyError: 'SECRET'"
    data["gaps"] = [
        "The block ended with OSError: a SECRET, which no finding explains.",
        "graphscope itself failed while x (OSError: (b)\nSECRET). Your program was not affected.",
    ]
    if number > 1:
        data["doubt"] = "the block ended with OSError: c SECRET"
    data["edits"][0 if number == 1 else "0"] = "-login('SECRET').detach()\n+login('SECRET')"
    (tmp_path / "old.json").write_text(json.dumps(data))
    old = graphscope.load(tmp_path / "old.json")
    assert "SECRET" in str(old)
    assert "SECRET" not in written(old, tmp_path)
