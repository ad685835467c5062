"""`diff` of one process and a job of two gloo ranks on loopback, which torchrun starts."""

import os
import socket
import subprocess
import sys
import textwrap

import pytest

import graphscope

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback device"),
]

JOB = """
    import contextlib, os, graphscope, torch, torch.distributed as dist, torch.nn.functional as F
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor import parallel as tp
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        def forward(self, x):
            return x + self.down(F.gelu(self.up(self.norm(x))))

    def wrap(net, way):
        if way == "ddp":
            return DistributedDataParallel(net)
        mesh = init_device_mesh("cpu", (size,))
        for block in net[1:3]:
            if way == "fsdp":
                fully_shard(block, mesh=mesh)
            elif way == "tp":
                plan = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
                tp.parallelize_module(block, mesh, plan)
        return fully_shard(net, mesh=mesh) if way == "fsdp" else net

    def train(way, fault):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Embedding(31, 16), Block(), Block(), nn.Linear(16, 7))
        ids = torch.randint(31, (24, 6))
        labels = (ids % 7).masked_fill(torch.arange(6) > torch.randint(6, (24, 1)), -100)
        model = wrap(net, way) if size > 1 else net
        shares = size if way != "tp" else 1
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        data = TensorDataset(ids, labels)
        mine = 0 if fault == "same batch" else rank % shares
        sampler = DistributedSampler(data, shares, mine, shuffle=False)
        with graphscope.trace(values=True, show=False) as trace:
            for x, y in DataLoader(data, 8 // shares, sampler=sampler):  # same batch
                optimizer.zero_grad()
                logits = (net if fault == "not reduced" else model)(x)  # not reduced
                if fault == "own mean":
                    loss = F.cross_entropy(logits.flatten(0, 1), y.flatten())  # own mean
                else:
                    tokens = (y != -100).sum()
                    if shares > 1:
                        dist.all_reduce(tokens)
                    total = F.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="sum")
                    loss = total * shares / tokens
                loss.backward()
                if fault == "norm of a shard":
                    norm = torch.stack([p.grad.to_local().norm() for p in model.parameters()]).norm()
                    for p in model.parameters():
                        p.grad.to_local().mul_(min(0.1 / norm.item(), 1))  # norm of a shard
                elif way != "tp":
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                for p in model.parameters() if fault == "reduced twice" else ():
                    dist.all_reduce(p.grad)  # reduced twice
                optimizer.step()
        trace.save(f"{way} {fault} {size} {{rank}}.json")

    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    cases = [("ddp", ""), ("fsdp", ""), ("tp", "")]
    if size > 1:
        dist.init_process_group("gloo")
        cases += [("ddp", f) for f in ("same batch", "own mean", "not reduced", "reduced twice")]
        cases += [("fsdp", f) for f in ("same batch", "own mean", "norm of a shard")]
    for case in cases:
        train(*case)
    if size > 1:
        dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Run every case alone and in one job. Return a function that gives the paths of one."""
    folder = tmp_path_factory.mktemp("job")
    (folder / "train.py").write_text(textwrap.dedent(JOB), encoding="utf-8")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    for launcher in ([], ["-m", "torch.distributed.run", *options]):
        done = subprocess.run(
            [sys.executable, *launcher, "train.py"],
            cwd=folder,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            encoding="utf-8",
            timeout=300,
            check=False,
        )
        assert done.returncode == 0, done.stderr

    def paths(way, fault="", size=2):
        return [folder / f"{way} {fault} {size} {rank}.json" for rank in range(size)]

    return paths


@pytest.mark.parametrize("way", ["ddp", "fsdp", "tp"])
def test_a_correct_job_agrees_with_one_process(reports, way):
    alone, job = reports(way, size=1), reports(way)
    for diagnosis in (graphscope.diff(alone, job), graphscope.diff(job[::-1], alone)):
        diagnosis.assert_clean()
        rows = [row for row in diagnosis.distances if row.name == "1.down"]
        assert [max(row.output, row.gradient, row.update) < 1e-3 for row in rows] == [True]


def test_two_ways_to_divide_the_work_agree(reports):
    graphscope.diff(reports("ddp"), reports("fsdp")).assert_clean()


@pytest.mark.parametrize(
    ("way", "fault", "words"),
    [
        ("ddp", "same batch", "every rank got the same batch"),
        ("fsdp", "same batch", "every rank got the same batch"),
        ("ddp", "own mean", "each rank averages over its own number of elements"),
        ("fsdp", "own mean", "each rank averages over its own number of elements"),
        ("ddp", "not reduced", "was not reduced"),
        ("ddp", "reduced twice", "was reduced twice"),
        ("fsdp", "norm of a shard", "the clipping norm of its own shard"),
    ],
)
def test_the_line_of_a_fault_of_the_job(reports, way, fault, words):
    diagnosis = graphscope.diff(reports(way, size=1), reports(way, fault))
    (finding,) = diagnosis.findings
    lines = JOB.splitlines()
    assert lines[finding.location.line - 1].endswith(f"# {fault}"), str(diagnosis)
    assert words in finding.message


def test_one_rank_alone_is_inconclusive_against_a_whole_run(reports):
    diagnosis = graphscope.diff(reports("ddp", size=1), reports("ddp")[0])
    assert diagnosis.verdict == "inconclusive"
    assert "lacks the report of rank 1" in " ".join(str(diagnosis).split())


def test_one_rank_can_be_compared_with_the_same_rank_of_another_job(reports):
    graphscope.diff(reports("fsdp")[1], reports("fsdp")[1]).assert_clean()
    assert graphscope.diff(reports("ddp")[1], reports("ddp", "reduced twice")[1]).findings


def test_reports_of_different_jobs_are_refused(reports):
    with pytest.raises(ValueError, match="ranks of one job"):
        graphscope.diff(reports("ddp", size=1), [reports("ddp")[0], reports("fsdp")[0]])
