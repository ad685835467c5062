"""Optimizers that step flat copies of the parameters: the real libraries, on one gloo rank."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback device"),
]

JOB = """
    import json, os, sys, graphscope
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)
    class Net(nn.Module):
        def __init__(self, fault):
            super().__init__()
            self.fault, self.body, self.out = fault, nn.Linear(8, 8), nn.Linear(8, 1)
        def forward(self, x):
            h = self.body(x).tanh()
            h = h.detach() if self.fault == "cut" else h
            h = h + (h * 0).sqrt() if self.fault == "nan" else h
            return self.out(h)
    def diagnose(step):
        with graphscope.trace(show=False) as trace:
            for _ in range(4):
                step(torch.randn(4, 8))
        alarms = [(f.kind, f.location.line, f.parameters) for f in trace.findings if f.severity != "note"]
        print("found", json.dumps([trace.verdict, alarms]))
"""
BODY = ["body.weight", "body.bias"]
EXPECTED = [
    ["clean", []],
    ["problems", [["graph-cut", 10, BODY]]],
    ["problems", [["non-finite-gradient", 11]]],
]


@pytest.fixture
def found(script, tmp_path):
    def found_(body, **variables):
        done = subprocess.run(
            [sys.executable, script(JOB, body)],
            cwd=tmp_path,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", **variables},
            capture_output=True,
            encoding="utf-8",
            check=False,
        )
        assert done.returncode == 0, done.stderr
        results = [
            json.loads(line[6:]) for line in done.stdout.splitlines() if line[:6] == "found "
        ]
        for _, alarms in results[2::3]:  # a NaN spreads further where the update is not skipped
            alarms[:] = [alarm[:2] for alarm in alarms]
        return results

    return found_


def test_fsdp1(found):
    body = """
        from torch.distributed.fsdp import FullyShardedDataParallel
        for keeps in (False, True):
            for fault in (None, "cut", "nan"):
                model = FullyShardedDataParallel(Net(fault), use_orig_params=keeps, device_id=torch.device("cpu"))
                optimizer = torch.optim.AdamW(model.parameters())
                diagnose(lambda x: (optimizer.zero_grad(), model(x).square().mean().backward(), optimizer.step()))
    """
    assert found(body) == EXPECTED * 2


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed")
def test_each_stage_of_deepspeed(found, tmp_path):
    body = """
        import deepspeed
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it takes minutes to compile
        for stage in range(4):
            for fault in (None, "cut", "nan"):
                model = Net(fault)
                config = {"train_batch_size": 4, "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000}}
                engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
                diagnose(lambda x: (engine.backward(engine(x).square().mean()), engine.step()))
    """
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    results = found(body, DS_ACCELERATOR="cpu", TRITON_CACHE_DIR=str(tmp_path), **ranks)
    assert results == EXPECTED * 4
