"""How `graphscope diff` reads its two runs, and starts them."""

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
