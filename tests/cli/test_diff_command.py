"""How `graphscope diff` reads its two runs, and starts them."""

import os
import socket

import pytest

from graphscope._cli.misuse import MisuseError
from graphscope._cli.program import join_command, split_command
from graphscope._cli.sides import side_of


def test_on_windows_quotes_are_removed_and_backslashes_stay():
    words = [r"src\train.py", "--data", "a b", "#1"]
    assert split_command(r"src\train.py --data 'a b' #1", windows=True) == words
    assert join_command(words, windows=True) == r'src\train.py --data "a b" #1'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.py", "job0.json", "job1.json", "a run.json"):
        (tmp_path / name).touch()


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    ("text", "torchrun", "program"),
    [
        ("python train.py --config job0.json", None, ("train.py", "--config", "job0.json")),
        ("torchrun --nproc-per-node 2 train.py -m", ("--nproc-per-node", "2"), ("train.py", "-m")),
        (
            "python3 -m torch.distributed.run --standalone -m train 1",
            ("--standalone", "-m"),
            ("train", "1"),
        ),
    ],
)
def test_a_command(text, torchrun, program):
    side = side_of(text)
    assert (side.torchrun, (side.program.target, *side.program.arguments)) == (torchrun, program)


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("text", ["job*.json", "job{rank}.json", "job0.json job1.json"])
def test_the_reports_of_a_job(text):
    assert list(map(str, side_of(text))) == ["job0.json", "job1.json"]


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("torchrun --nnodes 2 train.py", "this machine only"),
        ("torchrun --no-python train.py", "cannot trace"),
        ("torchrun --nproc-per-node 2", "required: training_script"),
        ("torchrun missing.py", "no such file"),
        ("train.py 'a", "cannot read the command"),
    ],
)
def test_a_command_that_cannot_be_traced(text, complaint):
    with pytest.raises(MisuseError, match=complaint):
        side_of(text)


JOB = """
    import os, sys, torch.distributed as dist
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    if size > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    share = 0 if "--same-batch" in sys.argv else rank
    for step in range(100):
        x, y = torch.randn(8, 8).chunk(size)[share], torch.randint(4, (8,)).chunk(size)[share]
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        torch.save(step, f"last{rank}.pt")
        optimizer.step()
"""


@pytest.mark.parametrize(("flag", "status"), [("", 0), ("--same-batch", 1)])
def test_a_torchrun_job_against_one_process(script, cli, tmp_path, flag, status):
    path = script(JOB)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = (
        f"torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} train.py {flag}"
    )
    done = cli(
        "diff",
        "train.py",
        "--steps=3",
        job,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        timeout=600,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == [path]


SCALED = """
    import sys
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(2):
        optimizer.zero_grad()
        model[2](model[:2](torch.randn(8, 8)) * torch.linspace(1, float(sys.argv[1]), 16)).square().mean().backward()
        optimizer.step()
"""


def test_a_small_difference_is_confirmed_unless_rtol_allows_it(script, cli):
    script(
        SCALED.replace("float(sys.argv[1]), 16)", "2, 16).pow(torch.tensor(float(sys.argv[1])))")
    )
    done = cli("diff", "--table", "distances", "train.py 1", "train.py 1.003")
    assert (done.returncode, "output" in done.stdout) == (1, True)
    assert cli("diff", "--rtol", 0.05, "train.py 1", "train.py 1.003").returncode == 0
    assert "not a positive number" in cli("diff", "--rtol=nan", "train.py", "train.py").stderr


def test_programs_in_two_folders_are_said_to_share_one(script, cli, tmp_path):
    (tmp_path / "old").mkdir()
    script(SCALED), script(SCALED, name="old/train.py")
    assert "The programs lie in two folders" in cli("diff", "old/train.py 1", "train.py 1").stdout
