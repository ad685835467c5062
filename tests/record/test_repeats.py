"""A repeat costs less than a full step, and gives the same graph and the same findings."""

import pytest
import torch
from torch import nn

import graphscope
from graphscope._record.observers import operations, repeats

LOOP = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
        def forward(self, rows, step):
            h = torch.zeros(4)
            for row in rows:
                h = self.cell(h + row).tanh()
            g = h.exp()
            if step == 13:
                {}
            return self.head(g * 2)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, 16):
        rows = torch.randn(2 + step % 3, 4)
        if step == 13:
            {}
        optimizer.zero_grad()
        (model(rows, step) - 1).square().mean().backward()
        optimizer.step()
"""


def told(trace):
    findings = [(f.kind, f.severity, f.message, f.location.line) for f in trace.findings]
    nodes = trace.graph.nodes
    place = {node.id: position for position, node in enumerate(nodes)}
    graph = [(n.name, n.shape, n.module, [place.get(p) for p in n.parents]) for n in nodes]
    return trace.verdict, findings, [(row.state, row.since) for row in trace.parameters], graph


@pytest.mark.parametrize(
    ("in_forward", "in_loop", "kinds"),
    [
        ("pass", "pass", []),
        ("g = g.detach()", "pass", []),
        ("g += 1", "pass", ["inplace-conflict"]),
        ("g.data += 1", "pass", ["hidden-write"]),
        ("g = (g - 100).sqrt()", "pass", ["non-finite-gradient"]),
        ("pass", "rows[0, 0] = math.nan", ["non-finite-gradient"]),
        ("pass", "model.cell.requires_grad_(False)", []),
    ],
)
def test_a_fault_in_one_late_step_is_told_as_if_all_steps_were_full(
    run, monkeypatch, in_forward, in_loop, kinds
):
    result = run(LOOP.format(in_forward, in_loop))
    assert [finding.kind for finding in result.alarms] == kinds
    monkeypatch.setenv("GRAPHSCOPE_NO_REPEATS", "1")
    assert told(result.trace) == told(run(LOOP.format(in_forward, in_loop)).trace)


@pytest.fixture
def recorded(monkeypatch):
    """The names of the operations that were recorded in full."""
    names, original = [], operations.Operations._record

    def record(self, done):
        names.append(done.invocation.operator.name)
        return original(self, done)

    monkeypatch.setattr(operations.Operations, "_record", record)
    return names


def test_batches_of_changing_length_and_alternating_structures_are_repeats(recorded):
    layer, batches = nn.Linear(4, 4), [torch.randn(2 + step % 7, 4) for step in range(30)]
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    with graphscope.trace(show=False) as trace:
        for step, batch in enumerate(batches):
            if step == 6:
                recorded.clear()
            h = layer(batch)
            optimizer.zero_grad()
            (h.tanh() if step % 2 else h.sigmoid()).sum().backward()
            optimizer.step()
    assert (recorded, trace.verdict) == ([], "clean")


def test_only_the_first_turns_of_a_line_that_prepares_data_are_recorded(recorded):
    data = torch.zeros(500)
    with graphscope.trace(show=False):
        for index in range(len(data)):
            data[index] = index
    assert recorded == ["setitem"] * repeats.RECORDED_TURNS
    assert torch.equal(data, torch.arange(500.0))


@pytest.mark.parametrize(
    ("write", "kind"),
    [("data[index] = 2.0", "inplace-conflict"), ("data.data[index] = 2.0", "hidden-write")],
)
def test_a_line_that_has_prepared_data_is_blamed_when_it_overwrites_a_saved_tensor(
    run, write, kind
):
    run(f"""
        def fill(indices):
            for index in indices:
                {write}  # <-
        weight, data = nn.Parameter(torch.ones(100)), torch.zeros(100)
        fill(range(99))
        loss = (weight * data).sum()
        fill([99])
        loss.backward()
    """).assert_blames(kind)


def test_a_cut_value_is_followed_through_a_line_that_has_prepared_data(run):
    run("""
        def scaled(x):
            return x * 2
        body, head = nn.Linear(4, 4), nn.Linear(4, 1)
        h = body(torch.randn(8, 4)).detach()  # <-
        head(torch.randn(8, 4)).sum().backward()
        rows = [scaled(torch.randn(4)) for _ in range(100)]
        head(scaled(h)).sum().backward()
    """).assert_blames("graph-cut")


@pytest.mark.parametrize(
    "loss",
    [
        "F.nll_loss(model(x).log_softmax(0 if step > 20 else 1), labels)",
        "F.cross_entropy(model(x), F.one_hot(labels, 3) + 0.3 * (step > 20))",
    ],
)
def test_what_a_loss_is_given_may_change_in_a_repeat(run, loss):
    result = run(f"""
        model = nn.Linear(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(1, 31):
            x, labels = torch.randn(16, 4), torch.randint(3, (16,))
            optimizer.zero_grad(), {loss}.backward(), optimizer.step()
    """)
    assert [finding.kind for finding in result.trace.findings] == ["loss-input"]


def test_data_that_is_filled_in_a_loop_is_summarised_as_it_is_used(run):
    program = """
        data = torch.zeros(200)
        for index in range(200):
            data[index] = index if index != 150 else {}
        (nn.Parameter(torch.ones(200)) * data).sum().backward()
    """
    trace = run(program.format(150), values=True).trace
    (product,) = (node for node in trace.graph if node.name == "mul")
    (data,) = (node for node in product.inputs if node.name == "setitem")
    assert (data.value.max, data.value.mean, data.location.line) == (199, 99.5, 4)
    other = run(program.format(-150), values=True).trace
    assert graphscope.diff(trace, other).findings[0].location.line == 4
