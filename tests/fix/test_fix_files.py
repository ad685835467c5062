"""The user's files: what a run of `fix` or `diff` may write, and what `fix --write` may."""

import os
import select
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from graphscope._cli.main import main
from graphscope._fix.edits.editor import Edit
from graphscope._fix.launch import Launcher
from graphscope._fix.workspace import Workspace, WorkspaceError
from graphscope._launch import caches, confine
from graphscope._launch.program import Program

# It passes on the real file system too, which is the oracle.
BUSY = """
    import glob, gzip, logging, os, shutil, sqlite3, subprocess, sys, tarfile, tempfile, zipfile
    from pathlib import Path
    from safetensors.torch import load_file, save_file

    def fails(error, action, *arguments):
        try:
            action(*arguments)
        except error:
            return True

    with open("train.log", "a") as log:
        log.write("new")
    assert Path("train.log").read_text() == "oldnew"
    assert fails(FileExistsError, open, "notes.txt", "x")
    assert fails(FileNotFoundError, open, "nowhere/x", "w")
    Path("alias").write_text("through a link")
    assert Path("notes.txt").read_text() == "through a link"
    Path("../outside.txt").write_text("changed")

    assert torch.load("last.pt") == 1
    torch.save(torch.ones(2), "last.tmp")
    os.replace("last.tmp", "last.pt")
    assert torch.load("last.pt", mmap=True).sum() == 2 and not os.path.exists("last.tmp")
    save_file({"w": torch.ones(3)}, "weights.safetensors")
    assert load_file("weights.safetensors")["w"].sum() == 3
    np.save("array", np.arange(3)), np.savez("arrays", a=1), np.savetxt("array.txt", [1])
    np.arange(3).tofile("array.bin")
    assert np.load("array.npy").sum() == np.fromfile("array.bin", int).sum() == 3

    shutil.copytree("runs", "backup")
    shutil.move("runs/a", "runs/b")
    assert os.listdir("runs") == ["b"] and Path("runs/b/model.pt").read_text() == "old"
    shutil.rmtree("runs")
    os.makedirs("runs/a")
    assert os.listdir("runs/a") == [] and glob.glob("backup/*/*") == [os.path.join("backup", "a", "model.pt")]
    os.symlink(os.path.abspath("data"), "latest")
    Path("latest/rows.csv").write_text("changed")
    assert Path("data/rows.csv").read_text() == "changed"
    assert fails(OSError, os.rmdir, "data")
    os.remove("data/rows.csv"), os.rmdir("data")
    assert fails(FileNotFoundError, os.remove, "data/rows.csv")

    logging.FileHandler("handler.log").close(), gzip.open("x.gz", "w").close()
    tarfile.open("x.tar", "w").close(), zipfile.ZipFile("x.zip", "w").close()
    sqlite3.connect("study.db").execute("create table trials (x)")
    with tempfile.NamedTemporaryFile(dir=".") as file, tempfile.TemporaryDirectory(dir="."):
        assert os.path.exists(file.name)
    open(os.devnull, "w").close()

    home = os.getcwd()
    os.chdir("runs/a")
    Path("here").touch()
    assert os.getcwd() == os.path.join(home, "runs", "a") and os.path.isfile(f"{home}/runs/a/here")
    assert Path("../../train.log").read_text() == "oldnew" and Path("../../train.py").exists()

    Path(home, "generated.py").write_text("answer = 42")
    sys.path.insert(0, home)
    assert __import__("generated").answer == 42
    child = "import os; assert not os.path.exists('../../data'); os.rename('here', 'there')"
    subprocess.run([sys.executable, "-c", child], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    assert os.listdir() == ["there"]

    def save(_):
        Path(home, "worker.txt").write_text("x")
    assert len(list(torch.utils.data.DataLoader([1], num_workers=1, worker_init_fn=save, multiprocessing_context="fork"))) == 1
"""


def contents(folder):
    """Every name, byte, mode and time."""
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mode, path.lstat().st_mtime_ns)
        for path in folder.rglob("*")
    }


def trial(path):
    launcher = Launcher(Program(str(path)), 1, 120)
    with launcher.started():
        return launcher.trace({})


TRAINS = "nn.Linear(2, 1)(torch.ones(2)).sum().backward()"


@pytest.fixture(params=["fix", "diff"])
def run_to_its_end(request):
    """Runs a program that ends in `TRAINS` under either command, which must find no fault."""

    def run(path):
        if request.param == "diff":
            assert main(["diff", str(path), str(path)]) == 0
        else:
            outcome = trial(path)
            assert (outcome.error, outcome.refusal, outcome.steps) == (None, "", 1), outcome.stderr

    return run


@pytest.fixture
def confined():
    if obstacle := confine.find_obstacle([]):
        pytest.skip(obstacle)


@pytest.mark.slow
@pytest.mark.usefixtures("confined")
@pytest.mark.filterwarnings("ignore")
def test_a_run_sees_its_own_writes_and_leaves_none(
    run, run_to_its_end, script, tmp_path, monkeypatch
):
    pytest.importorskip("safetensors")
    work = tmp_path / "work"
    for name in ("train.log", "notes.txt", "runs/a/model.pt", "data/rows.csv", "../outside.txt"):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text("old")
    (work / "alias").symlink_to("notes.txt")
    torch.save(1, work / "last.pt")
    unseen = """
        import io
        assert fails(PermissionError, io.FileIO, os.path.join(home, "notes.txt"), "w")
        assert os.environ["WANDB_MODE"] == "disabled"
    """
    path = script(BUSY, unseen, TRAINS, name="work/train.py")
    monkeypatch.chdir(work)
    before = contents(tmp_path)
    run_to_its_end(path)
    assert contents(tmp_path) == before
    monkeypatch.setattr(sys, "path", sys.path[:])
    assert run(BUSY, traced=False).error is None
    del sys.modules["generated"]


# None of these goes through the redirect. Each has a folder of its own, which holds `old`, `link`
# (a symbolic link to it), `hard` (a hard link), and `empty`, a folder.
UNSEEN = {
    "FileIO": "io.FileIO('old', 'w').close()",
    "FileIO through a symbolic link": "io.FileIO('link', 'a').write(b'x')",
    "FileIO through a hard link": "io.FileIO('hard', 'a').write(b'x')",
    "torch's C++ writer": "torch._C.PyTorchFileWriter('old').write_end_of_file()",
    "torch's shared map": "torch.from_file('old', True, 3, dtype=torch.uint8).zero_()",
    "C fopen": "libc.fopen(b'old', b'w')",
    "C open to read, with O_TRUNC": "libc.open(b'old', os.O_RDONLY | os.O_TRUNC)",
    "C truncate": "libc.truncate(b'old', 0)",
    "C unlink": "libc.unlink(b'old')",
    "C rename": "libc.rename(b'old', b'backup')",
    "C rename into the temporary folder": "libc.rename(b'old', temporary())",
    "C rename out of it": "libc.creat(t := temporary(), 0o600); libc.rename(t, b'old')",
    "C mkdir": "libc.mkdir(b'new', 0o700)",
    "C rmdir": "libc.rmdir(b'empty')",
    "C chmod": "libc.chmod(b'old', 0o600)",
    "C utime": "libc.utime(b'old', None)",
    "a new hard link": "libc.link(b'old', t := temporary()); io.FileIO(t, 'w').write(b'x')",
    "a new symbolic link": "os.symlink(os.path.abspath('old'), t := temporary()); io.FileIO(t, 'w')",
    "a folder's descriptor": "os.unlink('old', dir_fd=os.open('.', os.O_RDONLY))",
    "a file's descriptor": "os.fchmod(os.open('old', os.O_RDONLY), 0o600)",
    "a descriptor's path": "open(f'/proc/self/fd/{os.open(\"old\", os.O_RDONLY)}', 'w')",
    "an SQLite URI": "sqlite3.connect('file:new.db', uri=True).execute('create table t (x)')",
    "a shell's >": "os.system('echo x > old')",
    "rm": "subprocess.run(['rm', '-r', 'old', 'empty'])",
    "mv": "subprocess.run(['mv', 'old', 'backup'])",
    "sed -i": "subprocess.run(['sed', '-i', 's/o/x/', 'old'])",
    "another Python": "subprocess.run([sys.executable, '-I', '-c', 'open(\"old\", \"w\")'])",
    "a thread": "t = threading.Thread(target=libc.unlink, args=[b'old']); t.start(); t.join()",
}
ATTEMPTS = """
    import contextlib, ctypes, io, os, sqlite3, subprocess, sys, tempfile
    libc, home = ctypes.CDLL(None), os.getcwd()
    def temporary():
        return os.fsencode(tempfile.mkdtemp() + "/file")
    for name, attempt in {}.items():
        os.chdir(os.path.join(home, name))
        with contextlib.suppress(OSError, RuntimeError, sqlite3.Error):
            exec(attempt)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("confined")
def test_no_way_to_write_delete_or_rename_reaches_a_file(
    run_to_its_end, script, tmp_path, monkeypatch
):
    for folder in (tmp_path / name for name in UNSEEN):
        (folder / "empty").mkdir(parents=True)
        (folder / "old").write_text("old")
        os.utime(folder / "old", (0, 0))
        (folder / "link").symlink_to("old")
        (folder / "hard").hardlink_to(folder / "old")
    path = script(ATTEMPTS.format(UNSEEN), TRAINS)
    monkeypatch.chdir(tmp_path)
    before = {name: contents(tmp_path / name) for name in UNSEEN}

    run_to_its_end(path)
    assert [name for name in UNSEEN if contents(tmp_path / name) != before[name]] == []

    # Each of them does its damage when the program simply runs.
    (tmp_path / "tmp").mkdir()
    subprocess.run(
        [sys.executable, path], check=True, env=os.environ | {"TMPDIR": f"{tmp_path}/tmp"}
    )
    assert [name for name in UNSEEN if contents(tmp_path / name) == before[name]] == []


@pytest.mark.slow
@pytest.mark.usefixtures("confined")
def test_a_refused_write_that_ends_the_program_is_named(script, cli, tmp_path):
    done = cli("fix", script("import io", "io.FileIO('side.txt', 'w')"))
    assert (done.returncode, (tmp_path / "side.txt").exists()) == (3, False)
    assert "train.py:3: io.FileIO('side.txt', 'w')" in done.stdout
    assert "nothing was touched" in done.stdout

    cli("fix", "--allow-side-effects", "train.py")
    assert (tmp_path / "side.txt").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("confined")
def test_neither_a_trial_nor_its_children_connect(script):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()})"
        child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {connect!r}])"
        outcome = trial(script(child, connect))
        assert "train.py:3" in outcome.refusal
        assert select.select([server], [], [], 0)[0] == []


def test_where_trials_cannot_be_confined_nothing_runs(script, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("platform.machine", lambda: "riscv64")
    monkeypatch.chdir(tmp_path)
    path = script("import io; io.FileIO('side.txt', 'w')")
    assert main(["fix", str(path)]) == 2
    assert "Nothing was run" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
@pytest.mark.usefixtures("confined")
def test_a_data_set_that_is_only_read_is_not_copied(script, tmp_path, monkeypatch):
    with (tmp_path / "data.bin").open("wb") as file:
        file.truncate(2**26)
    program = """
        import pathlib, tempfile
        data = np.memmap("data.bin")
        assert data[:8].sum() == 0
        scratch = pathlib.Path(tempfile.gettempdir()).parent
        assert not list(scratch.rglob("data.bin"))
        data[0] = 1
        data.flush()
        with open("data.bin", "r+b") as file:
            file.write(b"new")
        assert open("data.bin", "rb").read(3) == b"new"
    """
    monkeypatch.chdir(tmp_path)
    outcome = trial(script(program))
    assert (outcome.error, outcome.refusal) == (None, ""), outcome.stderr
    assert not any((tmp_path / "data.bin").read_bytes()[:8])


@pytest.mark.slow
def test_diff_keeps_the_network_and_runs_where_it_cannot_confine(
    script, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("platform.machine", lambda: "riscv64")
    monkeypatch.chdir(tmp_path)
    path = script("open('log.txt', 'x')", TRAINS)
    assert main(["diff", str(path), str(path)]) == 0
    assert capsys.readouterr().err.count("can still change your files") == 1
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
@pytest.mark.usefixtures("confined")
def test_diff_connects_and_names_a_refused_write(script, cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import io, socket; socket.create_connection({server.getsockname()}).close()"
        script(connect, TRAINS, "io.FileIO('side.txt', 'w').close()")
        done = cli("diff", "train.py", "train.py")
        assert select.select([server], [], [], 0)[0] == [server]
        assert (done.returncode, (tmp_path / "side.txt").exists()) == (3, False)
        assert "--allow-side-effects" in done.stderr

        assert cli("diff", "--allow-side-effects", "train.py", "train.py").returncode == 0
        assert (tmp_path / "side.txt").exists()


@pytest.mark.slow
def test_a_file_that_only_the_trial_has_is_no_fault_of_the_program(script, cli):
    script("import io; open('made.txt', 'w').close()", "io.FileIO('made.txt')")
    done = cli("fix", "--allow-side-effects", "train.py")
    assert "The program made made.txt in this run" in done.stdout


@pytest.mark.parametrize(
    ("variable", "subfolder", "entry"),
    [
        ("HF_HUB_CACHE", "", "models--org--name/blobs"),
        ("HF_DATASETS_CACHE", "", "json/default-1a/0.0.0/dataset_info.json"),
        ("HF_HOME", "datasets", "json/default-1a/0.0.0/01ab/dataset_info.json"),
        ("TRITON_CACHE_DIR", "", "A2" * 26),
        ("TORCH_EXTENSIONS_DIR", "", "fused/build.ninja"),
    ],
)
def test_on_a_work_disk_only_a_librarys_entries_are_writable(
    tmp_path, monkeypatch, variable, subfolder, entry
):
    disk = tmp_path.resolve() / "disk"
    cache = disk / subfolder
    for folder in (entry, "runs/a/1.0.0/best", "downloads/corpus"):
        (cache / folder).mkdir(parents=True)
    for name in ("HF_HUB_CACHE", "HF_DATASETS_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(disk))
    before = sorted(disk.rglob("*"))
    with caches.prepared(tmp_path / "private") as shared:
        writable = [
            path
            for path in map(Path, shared.writable)
            if path.is_relative_to(cache) or path in cache.parents
        ]
        assert writable == [cache / entry.split("/")[0]]
        private = shared.variables["HF_DATASETS_CACHE" if subfolder else variable]
        assert Path(private, entry).samefile(cache / entry)
    assert sorted(disk.rglob("*")) == before


def test_a_project_inside_a_cache_is_not_writable(tmp_path, monkeypatch):
    project = tmp_path.resolve() / "models--org--name" / "code"
    project.mkdir(parents=True)
    monkeypatch.chdir(project)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    with caches.prepared(tmp_path / "private") as shared:
        assert not any(map(project.is_relative_to, shared.writable))


def edited(*paths):
    workspace = Workspace(started=time.time() + 1)
    return workspace, workspace.edited({}, [Edit(str(path), 1, 4, 1, 5, "2") for path in paths])


def test_with_one_file_read_only_none_is_written(tmp_path):
    paths = tmp_path / "a.py", tmp_path / "b.py"
    for path in paths:
        path.write_text("x = 1\n")
    paths[1].chmod(0o444)
    workspace, texts = edited(*paths)
    with pytest.raises(WorkspaceError, match=r"b\.py is read-only"):
        workspace.write(texts)
    assert [path.read_text() for path in paths] == ["x = 1\n"] * 2


def test_a_file_keeps_its_byte_order_mark_and_its_hard_links(tmp_path):
    path, other = tmp_path / "a.py", tmp_path / "b.py"
    path.write_bytes(b"\xef\xbb\xbfx = 1\r\ny = 1\n")
    other.hardlink_to(path)
    workspace, texts = edited(path)
    workspace.write(texts)
    assert other.read_bytes() == b"\xef\xbb\xbfx = 2\r\ny = 1\n"
