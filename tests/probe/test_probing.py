"""Probing changes nothing, is bounded, and says where it cannot go. Untraced torch is the oracle."""

import gc
import sys
import weakref
from pathlib import Path

import pytest
import torch

import graphscope
from graphscope._probe.replay import Replay

CORRECT = sorted((Path(__file__).parent.parent / "programs" / "correct").glob("*.py"))

# A language model that leaks, so that every probe runs, with a witness on all that could notice.
PROGRAM = """
from torch.utils.flop_counter import FlopCounterMode
import contextlib, random
log, calls = [], 0

class Swish(torch.autograd.Function):
    count = 0

    @staticmethod
    def forward(ctx, x):
        global calls
        calls += 1
        log.append("forward")
        ctx.gate = x.sigmoid()
        ctx.save_for_backward(x)
        return x * ctx.gate

    @staticmethod
    def backward(ctx, g):
        Swish.count += 1
        print("backward")
        slope = ctx.gate.mul_(1 + ctx.saved_tensors[0] * (1 - ctx.gate))
        del ctx.gate
        return g * slope

class Noisy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: g * torch.rand(()) * np.random.rand() * random.random())

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 8), nn.Linear(8, 40)
        self.lstm = nn.LSTM(8, 4, 2, batch_first=True, dropout=0.1, bidirectional=True)
        self.raw = nn.GRU(1, 8, 2, batch_first=True, dropout=0.5)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(12), nn.Dropout(0.1))

    def forward(self, ids):
        x = self.embed(ids) + self.raw(ids[..., None] / 40)[0]
        x.register_hook(lambda g: log.append(("tensor", g.sum().item())))
        x.retain_grad()
        kept.append(x)
        x = {block}
        x.grad_fn.register_prehook(lambda g: log.append("before node"))
        x.grad_fn.register_hook(lambda made, got: log.append("node"))
        x = Swish.apply(self.lstm(x)[0])
        x[:, :, :2] *= x[:, :, 2:4].clone()
        return self.head(x)

np.random.seed(0), random.seed(0)
model, kept = Model(), []
model.block.register_forward_hook(lambda *args: log.append("module"))
model.head.register_full_backward_hook(lambda *args: log.append("module backward"))
for p in model.parameters():
    p.register_hook(lambda g: log.append(("leaf", g.sum().item())))
    p.register_post_accumulate_grad_hook(lambda p: log.append("accumulated"))
optimizer = torch.optim.Adam(model.parameters())
call = {call}
for text in torch.utils.data.DataLoader(torch.randint(40, (12, 13)), 4, shuffle=True):
    with {context} as context:
        logits = call(text[:, :-1])
        loss = F.cross_entropy(logits.mT, text[:, 1:]) + 0.1 * logits.square().mean()
        optimizer.zero_grad()
        loss.backward()
    optimizer.step()
    log.append(getattr(context, "get_total_flops", int)())
tensors = [*model.state_dict().values(), *(each.grad for each in [*model.parameters(), *kept])]
result = [each.tolist() for each in [*tensors, torch.get_rng_state()]]
result += [log, calls, Swish.count, np.random.rand(), random.random()]
"""
HOOKS = "torch.autograd.graph.saved_tensors_hooks(lambda t: log.append('pack') or t.detach(), lambda t: log.append('unpack') or t)"


def assert_unchanged(run, capsys, **parts):
    plain = {"block": "self.block(x)", "context": "contextlib.nullcontext()", "call": "model"}
    program = PROGRAM.format(**plain | parts)
    bare, printed = run(program, traced=False), capsys.readouterr()
    probed = run(program, probe=True, ignore="graph-leak")
    assert bare.error is None
    assert probed.error is None
    assert probed.names["result"] == bare.names["result"]
    assert capsys.readouterr() == printed
    return probed


def gaps(result):
    return " ".join(gap for gap in result.trace.gaps if gap.startswith("probe=True"))


@pytest.mark.parametrize(
    "context",
    ["contextlib.nullcontext()", "FlopCounterMode(display=False)", "torch.autograd.set_detect_anomaly(True)"],
)  # fmt: skip
def test_nothing_notices(run, capsys, context):
    result = assert_unchanged(run, capsys, context=context)
    assert [finding.kind for finding in result.alarms] == ["future-leak"]
    assert not gaps(result)


def test_the_autocast_cache_is_left_alone(run):
    program = """
        lstm, head = nn.GRU(4, 4), nn.Linear(4, 2)
        with torch.autocast("cpu"):
            for x in torch.randn(2, 12, 5, 4):
                states, _ = lstm(x)  # <-
                F.cross_entropy(head(states[:, -1]), torch.randint(2, (12,))).backward(retain_graph=True)
        result = [p.grad.tolist() for p in [*lstm.parameters(), *head.parameters()]]
    """
    probed = run(program, probe=True)
    probed.assert_blames("sample-mixing")
    assert probed.names["result"] == run(program, traced=False).names["result"]


@pytest.mark.parametrize(
    ("parts", "why"),
    [
        ({"block": "checkpoint(self.block, x, use_reentrant=False)"}, "checkpointing"),
        ({"block": "checkpoint(self.block, x, use_reentrant=True)"}, "checkpointing"),
        ({"context": HOOKS}, "behind hooks"),
        ({"block": "Noisy.apply(self.block(x))"}, "Noisy.backward cannot be run again"),
    ],
)
def test_what_is_not_safe_is_a_gap(run, capsys, parts, why):
    assert why in gaps(assert_unchanged(run, capsys, **parts))


def test_the_hooks_of_ddp(run, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed = torch.distributed
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    call = (
        "nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)\n"
        "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook\n"
        "call.register_comm_hook(None, lambda s, bucket: log.append('bucket') or allreduce_hook(s, bucket))"
    )
    try:
        result = assert_unchanged(run, capsys, call=call)
    finally:
        distributed.destroy_process_group()
    assert [finding.kind for finding in result.alarms] == ["future-leak"]


def test_a_weight_whose_memory_was_freed_is_not_read(run):
    program = """
        first, last = nn.Linear(4, 4), nn.Linear(4, 2)
        logits = last(first(torch.randn(8, 4)))
        storage = last.weight.untyped_storage()
        values = storage.clone()
        storage.resize_(0)
        logits.register_hook(lambda g: [storage.resize_(len(values)), storage.copy_(values)] and None)
        F.cross_entropy(logits, torch.zeros(8).long()).backward()
    """
    result = run(program, probe=True)
    assert result.error is None
    assert "sharded" in gaps(result)


def test_a_backward_that_fails_raises_as_untraced(run):
    program = """
        hidden = nn.Linear(4, 4)(torch.randn(8, 4)).sigmoid()
        hidden += 1
        F.mse_loss(hidden, torch.zeros(8, 4)).backward()
    """
    assert repr(run(program, probe=True).error) == repr(run(program, traced=False).error)


@pytest.mark.parametrize("start", ["pass", "nn.init.zeros_(model[1].weight); rate = 0"])
def test_only_full_steps_cost_passes(run, monkeypatch, start):
    passes, replay = [], Replay.replay
    monkeypatch.setattr(Replay, "replay", lambda *a, **k: passes.append(1) or replay(*a, **k))
    program = """
        model, rate = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), 0.1
        {}
        optimizer = torch.optim.SGD(model.parameters(), rate)
        for x in torch.randn({}, 8, 4):
            optimizer.zero_grad()
            F.mse_loss(model(x), x[:, :2]).backward()
            optimizer.step()
    """
    counts = []
    for steps in (33, 60):
        passes.clear()
        assert run(program.format(start, steps), probe=True).error is None
        counts.append(len(passes))
    assert 0 < counts[0] == counts[1] <= 32


@pytest.mark.parametrize("shape", [(0, 4), (4,)])
def test_a_step_with_no_batch_is_a_gap(run, shape):
    program = (
        f"x = torch.randn{shape}; F.mse_loss(nn.Linear(4, 4)(x)[..., 0], x[..., 0]).backward()"
    )
    result = run(program, probe=True)
    assert result.error is None
    assert "no output" in gaps(result)


def test_it_keeps_no_data_alive():
    model = torch.nn.Linear(4, 2)
    with graphscope.trace(show=False, probe=True):
        x = torch.randn(8, 4)
        memory = weakref.ref(x.untyped_storage())
        loss = torch.nn.functional.mse_loss(model(x), torch.zeros(8, 2))
        loss.backward()
        del x
        gc.collect()
        assert memory() is None


def test_each_term_gets_the_norm_of_its_own_gradient(run):
    program = """
        model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.BatchNorm1d(4), nn.Linear(4, 2))
        out = model(torch.randint(9, (16,)))
        fit, small = F.mse_loss(out, torch.randn(16, 2)), out.abs().mean()
        terms = [{}]
        {}
    """
    for terms, ending in [
        ("fit, 0.1 * small", "((terms[0] + terms[1]) / 4).backward()"),
        ("fit * 3", "(fit * 3 / 4).backward()"),
    ]:
        names = run(program.format(terms, ""), traced=False).names
        parameters = list(names["model"].parameters())
        own = [term / 4 for term in names["terms"]]
        gradients = (torch.autograd.grad(term, parameters, retain_graph=True) for term in own)
        expected = [
            float(torch.cat([g.to_dense().flatten() for g in gs]).norm()) for gs in gradients
        ]
        rows = run(program.format(terms, ending), probe=True).trace.terms
        assert [row.norm for row in rows] == pytest.approx(expected, rel=1e-4)
        assert all(row.norm is None for row in run(program.format(terms, ending)).trace.terms)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", CORRECT, ids=[path.stem for path in CORRECT])
def test_a_correct_program_is_quiet_and_unchanged(run, path):
    text = path.read_text(encoding="utf-8").replace('__name__ == "__main__"', "True")
    outcomes = []
    for options in ({"traced": False}, {"probe": True}):
        result = run(text.partition("# --- proof")[0], **options)
        torch.set_grad_enabled(True)
        modules = [each for each in result.names.values() if isinstance(each, torch.nn.Module)]
        tensors = [p for each in modules for p in each.parameters()] + result.names.get(
            "result", []
        )
        values = [t.detach().to_dense().tolist() for t in [*tensors, torch.get_rng_state()]]
        outcomes.append(repr(values))
    assert outcomes[0] == outcomes[1]
    result.assert_quiet()
