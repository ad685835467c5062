"""`graphscope fix` and the user's files: what a run may write, and what `--write` may."""

import os
import time

import pytest
import torch

from graphscope._cli.program import Program
from graphscope._fix.edits.editor import Edit
from graphscope._fix.launch import Launcher
from graphscope._fix.sandbox import tree
from graphscope._fix.workspace import Workspace, WorkspaceError

# It passes on the real file system too, which is the oracle.
BUSY = """
    import glob, gzip, logging, os, shutil, sqlite3, tarfile, tempfile, zipfile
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

    def save(_):
        Path(home, "worker.txt").write_text("x")
    assert len(list(torch.utils.data.DataLoader([1], num_workers=1, worker_init_fn=save, multiprocessing_context="fork"))) == 1
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.filterwarnings("ignore")
def test_a_run_sees_its_own_writes_and_leaves_none(run, script, tmp_path, monkeypatch):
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
    path = script(BUSY, unseen, name="work/train.py")
    monkeypatch.chdir(work)
    before = contents(tmp_path)
    outcome = Launcher(Program(str(path)), 1, 120).trace({})
    assert outcome.error is None, outcome.stderr
    assert contents(tmp_path) == before
    assert run(BUSY, traced=False).error is None


def test_a_write_that_cannot_be_redirected_stops_the_runs_and_is_named(script, cli):
    write = "import os, sys; os.spawnl(os.P_WAIT, sys.executable, 'python', '-c', 'open(\"side.txt\", \"w\")')"
    done = cli("fix", script(write))
    assert done.returncode == 2
    assert "side.txt changed during a run" in done.stderr
    assert "as they were" not in done.stderr


def test_the_tree_tells_new_changed_and_removed_files(tmp_path, monkeypatch):
    for name in "abc":
        (tmp_path / name).write_text("old")
    before = tree.Tree([str(tmp_path)], "")
    (tmp_path / "a").write_text("newer"), (tmp_path / "b").unlink(), (tmp_path / "d").touch()
    changes = tree.Tree([str(tmp_path)], "").changes_since(before)
    assert list(map(os.path.basename, changes)) == ["a", "b", "d"]
    (tmp_path / "deeper").mkdir()
    monkeypatch.setattr(tree, "MAX_FILES", 2)
    assert before.complete
    assert not tree.Tree([str(tmp_path)], "").complete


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
