"""`graphscope diff --git`, with real repositories."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import graphscope
from graphscope._cli.main import main
from graphscope._git.changes import changes_used
from graphscope._git.revision import Revision, find_revision
from graphscope._launch.overlay import Overlay
from graphscope._launch.program import Program

MODEL = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 0.5
        self.hidden, self.head = nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, x):
        h = self.hidden(x).tanh()
        return self.head(h * self.scale)

def unused():
    return 1
"""
TRAIN = """\
import json, torch
from net.model import Net

config = json.load(open("config.json"))
data = torch.tensor(json.load(open("data.json")))
model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    loss = torch.nn.functional.cross_entropy(model(data), torch.tensor([0, 2]), label_smoothing=config["smoothing"])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


class Repository:
    def __init__(self, root):
        self.root = root

    def git(self, *words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        done = subprocess.run(
            ["git", *identity, *words], cwd=self.root, check=True, capture_output=True, text=True
        )
        return done.stdout.strip()

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(text))

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-m", "A change")
        return self.git("rev-parse", "--short", "HEAD")

    def state(self):
        """Every byte and time, those of `.git` too."""
        return {
            p: (p.is_file() and p.read_bytes(), p.lstat().st_mtime_ns) for p in self.root.rglob("*")
        }

    def diff(self, revision, command="train.py"):
        report = self.root.parent / "report.json"
        status = main(["diff", "--git", revision, "--steps=2", "--json", str(report), command])
        return status, graphscope.load(report)


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """Its package is on PYTHONPATH, as an editable install would put it, and its data is ignored."""
    repo = Repository(tmp_path.resolve() / "my project")
    repo.write("src/net/__init__.py", "")
    repo.write("src/net/model.py", MODEL)
    repo.write("train.py", TRAIN)
    repo.write("config.json", '{\n  "smoothing": 0.0\n}\n')
    repo.write(".gitignore", "data.json\n__pycache__\n")
    repo.write("data.json", json.dumps([[1, 2, 3, 4.0], [0, -1, 2, 1]]))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.resolve()))
    monkeypatch.setenv("PYTHONPATH", str(repo.root / "src"), prepend=os.pathsep)
    monkeypatch.chdir(repo.root)
    repo.git("init")
    repo.first = repo.commit()
    return repo


@pytest.mark.slow
def test_the_changed_line_is_named_beside_its_old_text(repo, capsys):
    repo.edit("src/net/model.py", "tanh", "relu")  # the same size, and maybe the same second
    repo.edit("src/net/model.py", "return 1", "return 2")
    subprocess.run([sys.executable, "-m", "compileall", "-q", "src"], check=True)
    repo.commit()
    repo.write("notes.txt", "stashed")
    repo.git("stash", "-u")
    os.utime("train.py")  # `git diff` would now refresh the index
    before = repo.state()
    status, report = repo.diff("HEAD~1")
    (finding,) = report.findings
    assert (status, str(finding.location)) == (1, "model.py:11")
    assert (str(finding.spans[0]), finding.spans[0].source.strip()) == (
        f"model.py:11 ({repo.first})",
        "h = self.hidden(x).tanh()",
    )
    assert f"model.py:11 ({repo.first})" in capsys.readouterr().out
    assert 15 not in [span.line for span in finding.spans]
    assert repo.state() == before


@pytest.mark.slow
def test_an_uncommitted_line_that_calls_no_operation_is_a_suspect(repo):
    repo.edit("src/net/model.py", "0.5", "0.25")
    repo.write("driver.py", "import runpy; runpy.run_path('train.py')")
    status, report = repo.diff("HEAD", "driver.py")
    assert status == 1
    (finding,) = report.findings
    assert "probably model.py:7, the only changed line" in finding.message
    assert [
        (str(each), each.source.strip()) for each in (finding.location, *finding.spans[:1])
    ] == [
        ("model.py:7", "self.scale = 0.25"),
        (f"model.py:7 ({repo.first})", "self.scale = 0.5"),
    ]
    assert "model.py:12" in map(str, finding.spans)


@pytest.mark.slow
def test_the_reference_reads_the_old_config_which_files_do_not_quote(repo, capsys):
    repo.edit("config.json", "0.0", "0.375")
    status, report = repo.diff("HEAD")
    place = report.findings[0].location
    assert (status, str(place), set(place.source)) == (1, "config.json:2", {" ", "*"})
    assert '"smoothing": 0.375' in capsys.readouterr().out


@pytest.mark.slow
def test_a_compiled_line_is_a_suspect(repo):
    repo.edit("train.py", "Net()", "torch.compile(Net(), backend='eager', fullgraph=True)")
    repo.commit()
    repo.edit("src/net/model.py", "tanh", "relu")
    status, report = repo.diff("HEAD")
    (finding,) = report.findings
    assert (status, "model.py:11" in map(str, (finding.location, *finding.spans))) == (1, True)


@pytest.mark.slow
def test_a_moved_module_agrees(repo):
    repo.git("mv", "src/net", "src/models")
    repo.edit("train.py", "net.model", "models.model")
    assert repo.diff("HEAD")[0] == 0


@pytest.mark.slow
def test_a_spawned_worker_runs_the_old_code(repo):
    repo.write("rows.py", "def collate(rows):\n    return rows[0] * 2\n")
    loader = "DataLoader([data], num_workers=1, collate_fn=rows.collate, multiprocessing_context='spawn')"
    repo.edit(
        "train.py",
        "model = Net()",
        f"import rows; data = next(iter(torch.utils.data.{loader}))\nmodel = Net()",
    )
    repo.write("main.py", "if __name__ == '__main__':\n    import train")
    repo.commit()
    repo.edit("rows.py", "* 2", "* 3")
    status, report = repo.diff("HEAD", "main.py")
    assert status == 1
    assert "rows.py:2" in report.findings[0].message


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="inotify")
def test_runs_that_both_read_the_new_file_are_not_called_equal(repo):
    repo.edit(
        "train.py",
        'json.load(open("config.json"))',
        'json.loads(__import__("subprocess").getoutput("cat config.json"))',
    )
    repo.commit()
    repo.edit("config.json", "0.0", "0.3")
    status, report = repo.diff("HEAD")
    assert status == 3
    assert "opened config.json while the reference ran" in report.gaps[-1]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(repo, tmp_path, number):
    repo.write(
        "slow.py",
        "import time; open('config.json', 'w'); print('started', flush=True); time.sleep(999)",
    )
    repo.edit("config.json", "0.0", "0.3")
    (tmp_path / "tmp").mkdir()
    before = repo.state()
    with subprocess.Popen(
        [sys.executable, "-m", "graphscope", "diff", "--git", "HEAD", "slow.py"],
        env=os.environ | {"TMPDIR": str(tmp_path / "tmp")},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert b"started\n" in process.stderr
        process.send_signal(number)
        process.communicate(timeout=120)  # the run holds the pipe too, so it has ended
    assert process.returncode == 128 + number
    assert (repo.state(), list((tmp_path / "tmp").iterdir())) == (before, [])


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--git=nowhere", "train.py"], "no commit called 'nowhere'"),
        (["--git=--all", "train.py"], "no commit called '--all'"),
        (["--git=HEAD~1", "new.py --fast"], "new.py did not exist at HEAD~1"),
        (["--git=HEAD~1", "-m new"], "new did not exist at HEAD~1"),
        (["--git=HEAD", "train.py", "new.py"], "takes one program"),
        (["--git=HEAD", "config.json"], "not a saved report"),
        (["train.py"], "takes two runs"),
    ],
)
def test_misuse_gets_one_line(repo, capsys, words, complaint):
    repo.write("new.py", "")
    repo.commit()
    assert main(["diff", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line


def test_old_files_are_never_put_where_writes_are_real(repo, tmp_path):
    repo.edit("config.json", "0.0", "0.3")
    revision = find_revision("HEAD", Program("train.py"), tmp_path / "old")
    with pytest.raises(ValueError, match="cannot be redirected"):
        revision.show_in(Overlay(str(tmp_path / "run"), [str(repo.root)]))
    assert "0.3" in Path("config.json").read_text()


def test_no_repository(repo, capsys):
    Path(".git").rename("not git")
    assert main(["diff", "--git", "HEAD", "train.py"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "--git needs a repository" in line


def test_the_reference_sees_what_a_checkout_would_hold(repo, tmp_path):
    for name in ("gone/deep/a.txt", "was_file", "was_folder/b.txt", "lib/c.txt", 'é "odd".txt'):
        repo.write(name, "old")
    Path("link").symlink_to("was_file")
    library = Repository(repo.root / "lib")
    library.git("init")
    library.commit()
    repo.commit()
    old = {p: p.read_text() for p in Path().rglob("*") if p.is_file() and ".git" not in p.parts}
    repo.git("rm", "-r", "gone", "was_file", "was_folder", "link")
    for name in (
        "was_file/d.txt",
        "was_folder",
        "added/deep/e.txt",
        "link",
        "lib/c.txt",
        'é "odd".txt',
    ):
        repo.write(name, "new")
    library.commit()
    repo.commit()

    overlay = Overlay(str(tmp_path / "run"), [])
    find_revision("HEAD~1", Program("train.py"), tmp_path / "old").show_in(overlay)

    def files(folder):
        for name in overlay.names_in(str(folder)) or os.listdir(folder):
            shown = Path(overlay.reading(str(folder / name)))
            if name != ".git":
                yield from (
                    files(folder / name) if shown.is_dir() else [(folder / name, shown.read_text())]
                )

    assert dict(files(Path())) == old
    assert "added" not in overlay.names_in(".")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("x = f(1, 2)", '"""Words."""\nx = f(\n    1,  # one\n    2,\n)', []),
        ("x = {\n'a': 1,\n'b': 2,\n}", "x = {\n'a': 1,\n'b': 3,\n}", ["a.py:3"]),
        ("f()\ng()\nh()", "f()\nh()", ["a.py:2 (old)"]),
        ("for _ in [0]:\n    f()\ng()", "for _ in [0]:\n    f()\n    g()", ["a.py:3"]),
        ("if not f:\n    g(1)", "if not f:\n    g(2)", []),
        ("def k(a=1):\n    f()", "def k(a=2):\n    f()", []),
        ("def k(a=1):\n    f()\nk()", "def k(a=2):\n    f()\nk()", ["a.py:1"]),
        (
            "try:\n    1 / 0\nexcept OSError:\n    f()\nexcept Exception:\n    g(1)",
            "try:\n    1 / 0\nexcept OSError:\n    f(2)\nexcept Exception:\n    g(2)",
            ["a.py:6"],
        ),
        (
            "match 1:\n    case 1:\n        f()",
            "match 1:\n    case 1 | 2:\n        f()",
            ["a.py:2"],
        ),
    ],
)
def test_only_statements_that_changed_and_ran_are_suspects(tmp_path, old, new, expected):
    path, usages = tmp_path / "a.py", []
    (tmp_path / "old.py").write_text(old)
    path.write_text(new)
    for text in (old, new):
        ran, earlier = set(), sys.gettrace()

        def tracer(frame, event, _, ran=ran):
            ran.update(
                [frame.f_lineno] * (event == "line" and frame.f_code.co_filename == "<string>")
            )
            return tracer

        sys.settrace(tracer)
        try:
            exec(text, dict.fromkeys("fgh", lambda *_: None))
        finally:
            sys.settrace(earlier)
        usages.append({str(path): ran})
    changes = changes_used(Revision("old", {path}, {path: tmp_path / "old.py"}), *usages)
    assert [str(change.location) for change in changes] == expected
