"""A program gets the diagnosis on a device that it gets on the CPU, and seldom waits for it."""

import pytest
import stand_in
import torch
from torch import nn

import graphscope

LOOP = """
    first, last = nn.Linear(4, 8).to("fake"), nn.Linear(8, 1).to("fake")
    optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        h = first(torch.randn(8, 4).to("fake")).sigmoid()
        {}  # <-
        last(h).square().mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("pass", None),
        ("h.data.mul_(1)", None),
        ("h = h.detach()", "graph-cut"),
        ("h += 1", "inplace-conflict"),
        ("h.data.mul_(2)", "hidden-write"),
        ("h = h.clamp(min=1.1)", "zero-gradient"),
        ("h = h + (h * 0).sqrt()", "non-finite-gradient"),
        ("h = (h - 2).log()", "non-finite-gradient"),
        ("optimizer.param_groups[0]['lr'] *= _ < 1", "stalled-update"),
    ],
)
def test_each_fault(run, line, kind):
    result = run(LOOP.format(line))
    assert not result.names["h"].is_cpu
    result.assert_blames(kind) if kind else result.assert_quiet()


@pytest.mark.parametrize("every", [None, 4])
def test_a_healthy_step_waits_once_however_many_backward_passes_it_holds(every):
    model = nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1), nn.Linear(4, 1)).to("fake")
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(8, 4).to("fake")

    def waits(steps):
        before = stand_in.syncs()
        for _ in range(steps):
            optimizer.zero_grad()
            for _ in range(3):
                model(x).square().mean().backward()
            optimizer.step()
        return stand_in.syncs() - before

    bare = waits(20)
    with graphscope.trace(show=False, every=every):
        waits(2)
        assert 0 < waits(20) - bare <= 20


@pytest.mark.parametrize(("line", "kind"), [("pass", None), ("h = h.detach()", "graph-cut")])
def test_replicas_of_data_parallel(run, monkeypatch, line, kind):
    def broadcast(tensors, devices, *_):
        return [[each.detach().clone() for each in tensors] for _ in devices]

    def reduce(gradients, *_):
        return tuple(map(sum, zip(*gradients)))

    monkeypatch.setattr(nn.parallel.comm, "broadcast_coalesced", broadcast)  # these need CUDA
    monkeypatch.setattr(nn.parallel.comm, "reduce_add_coalesced", reduce)
    result = run(f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.out = nn.Linear(4, 4), nn.Linear(4, 1)
            def forward(self, x):
                h = self.body(x).tanh()
                {line}  # <-
                return self.out(h)
        model = Net().to("fake")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(3, 2, 8, 4).to("fake"):
            optimizer.zero_grad()
            replicas = nn.parallel.replicate(model, [0, 0])
            torch.cat([each(half) for each, half in zip(replicas, x)]).square().mean().backward()
            optimizer.step()
    """)
    result.assert_blames(kind) if kind else result.assert_quiet()


def test_a_norm_over_one_element_leaves_only_round_off(run):
    run("""
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1), nn.LayerNorm(1)).to("fake")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(5, 32, 4).to("fake"):
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(x), (x[:, :1] > 0).float()).backward()  # <-
            optimizer.step()
    """).assert_blames("zero-gradient")
