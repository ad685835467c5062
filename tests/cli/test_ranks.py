"""Two gloo ranks on loopback, under torchrun."""

import os
import socket
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback device")

JOB = """
    import contextlib, os, graphscope, torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.out = nn.Linear(4, 4), nn.Linear(4, 2)
            self.extra = nn.Linear(4, 4)
        def forward(self, x, use_extra):
            h = self.body(x).tanh()
            return self.out(self.extra(h) if use_extra else h)
    def sharded(net):
        mesh = init_device_mesh("cpu", (2,))
        fully_shard(net.body, mesh=mesh)
        return fully_shard(net, mesh=mesh)
    def train(wrap, use_extra=True):
        torch.manual_seed(0)
        model = wrap(Net())
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(8, 4) + rank, use_extra).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return [getattr(p, "to_local", p.detach)().tolist() for p in model.parameters()]
"""


@pytest.fixture
def torchrun(script, tmp_path):
    def run(body, *launcher):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        path = script(JOB, body, "dist.destroy_process_group()")
        return subprocess.run(
            [sys.executable, "-m", "torch.distributed.run", *options, *launcher, path],
            cwd=tmp_path,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            encoding="utf-8",
            timeout=300,
            check=False,
        )

    return run


def test_correct_runs_are_quiet_unchanged_and_add_no_collective(torchrun, cli):
    done = torchrun("""
        def collectives():
            return dist.group.WORLD._get_sequence_number_for_group()
        for name, wrap in (("ddp", DistributedDataParallel), ("fsdp", sharded)):
            start, bare, middle = collectives(), train(wrap), collectives()
            with graphscope.trace() as trace:
                assert train(wrap) == bare
            assert collectives() - middle == middle - start > 0
            trace.save(name + ".json")
    """)
    assert done.returncode == 0, done.stderr
    for name in ("ddp", "fsdp"):
        shown = cli("show", f"{name}.rank0.json", f"{name}.rank1.json")
        assert shown.stdout.startswith(
            "graphscope: gradients flow: 6 of 6 parameters were updated in 3 steps"
        )


def test_an_unfinished_reduction_gets_the_name_and_the_reason(torchrun, cli):
    done = torchrun("""
        with contextlib.suppress(RuntimeError), graphscope.trace(show=False) as trace:
            train(DistributedDataParallel, use_extra=False)
        trace.save("{rank}.json")
    """)
    assert done.returncode == 0, done.stderr
    shown = " ".join(cli("show", "0.json", "1.json").stdout.split())
    assert "graphscope: 1 error." in shown
    assert "no finding explains" not in shown
    assert (
        "`extra` (Linear) is only used on a branch that was not taken, so it gets no gradient, and Distr"
        in shown
    )


def test_ranks_that_disagree_under_find_unused_parameters(torchrun, cli):
    body = "train(lambda net: DistributedDataParallel(net, find_unused_parameters=True), rank == 0)"
    done = torchrun(body, "-m", "--", "graphscope", "run", "--json", "r.json")
    assert done.returncode == 0, done.stdout + done.stderr
    shown = cli("show", "r.rank0.json", "r.rank1.json")
    assert shown.returncode == 0
    assert "note[rank-mismatch] on rank 1" in shown.stdout
    assert "parameters: extra.* (2)" in shown.stdout


def test_ranks_that_disagree_without_it(torchrun, cli):
    done = torchrun("""
        with graphscope.trace(show=False) as trace:
            train(lambda net: net, use_extra=rank == 0)
        trace.save("{rank}.json")
    """)
    assert done.returncode == 0, done.stderr
    shown = cli("show", "0.json", "1.json", "--svg", "both.svg")
    assert shown.returncode == 1
    assert "error[rank-mismatch]" in shown.stdout
    assert "on rank 1, backward" in " ".join(shown.stdout.split())


def test_replicas_that_drift_apart_are_an_error_at_the_call_that_bypasses_the_wrapper(
    torchrun, cli
):
    done = torchrun("""
        for name in ("wrapper", "inner"):
            net = Net()
            model = DistributedDataParallel(net)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            with graphscope.trace(show=False) as trace:
                for _ in range(2):
                    optimizer.zero_grad()
                    out = (net if name == "inner" else model)(torch.randn(8, 4) + rank, True)
                    out.square().mean().backward()
                    optimizer.step()
            trace.save(name + ".json")
        with graphscope.trace(show=False) as trace:
            train(sharded)
        trace.save("fsdp.json")
    """)
    assert done.returncode == 0, done.stderr
    together = cli("show", "wrapper.rank0.json", "wrapper.rank1.json")
    assert together.returncode == 0 and "shard" not in together.stdout
    apart = cli("show", "inner.rank0.json", "inner.rank1.json")
    assert apart.returncode == 1
    assert "error[rank-mismatch] the replicas have drifted apart" in apart.stdout
    assert (
        "out = (net if name" in apart.stdout and "call the DistributedDataParallel" in apart.stdout
    )
    shards = cli("show", "fsdp.rank0.json", "fsdp.rank1.json")
    assert shards.returncode == 0 and "one rank's shard" in " ".join(shards.stdout.split())
