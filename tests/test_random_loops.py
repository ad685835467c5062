"""Random training loops. Every figure and arrow that is shown is checked against plain torch."""

import contextlib
import math
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import graphscope
from graphscope._render import focus, folding, plots
from graphscope._report.headline import headline


@dataclass
class Plan:
    steps: int
    passes: int  # of backward, to each update
    two_optimizers: bool
    way: str  # of calling backward and step
    sparse: bool
    half: bool
    inner_grad: bool
    event: str | None  # what happens to `body` from the step `at` on
    at: int
    every: int | None


plans = st.builds(
    Plan,
    steps=st.sampled_from([1, 2, 5, 14, 30]),
    passes=st.integers(1, 3),
    two_optimizers=st.booleans(),
    way=st.sampled_from(["plain", "scaler", "closure"]),
    sparse=st.booleans(),
    half=st.booleans(),
    inner_grad=st.booleans(),
    event=st.sampled_from([None, "cut", "frozen"]),
    at=st.integers(2, 13),
    every=st.sampled_from([None, None, 4]),
)


class Net(nn.Module):
    def __init__(self, plan):
        super().__init__()
        self.embed = nn.Embedding(9, 4, sparse=plan.sparse)
        self.body = nn.Linear(3, 4)
        self.head = nn.Linear(4, 1, dtype=torch.bfloat16 if plan.half else None)
        self.is_cut = False

    def forward(self, ids, x):
        features = self.body(x).tanh()
        if self.is_cut:
            features = features.detach()
        return self.head((self.embed(ids) * 0.7 + features).to(self.head.weight.dtype)).float()


@dataclass
class Truth:
    """By step. The loop notes it itself, when it runs untraced."""

    losses: dict = field(default_factory=lambda: defaultdict(float))
    norms: dict = field(default_factory=lambda: defaultdict(dict))
    moves: dict = field(default_factory=lambda: defaultdict(dict))  # pairs of a step and a size
    terms: dict = field(default_factory=dict)
    shares: list = field(default_factory=list)  # of the terms, in each of the latest passes
    saved: dict = field(default_factory=dict)  # bytes by storage, in the first pass
    rates: dict = field(default_factory=dict)


def norm(tensor):
    return tensor.detach().to_dense().double().norm().item()


def train(plan, context, truth=None):
    torch.manual_seed(0)
    model = Net(plan)
    named = dict(model.named_parameters())
    groups = [list(named.values())]
    if plan.two_optimizers:
        groups = [groups[0][:3], groups[0][3:]]
    optimizers = [torch.optim.SGD(group, lr=0.1 / n) for n, group in enumerate(groups, 1)]
    scaler = torch.amp.GradScaler("cpu", init_scale=64, enabled=plan.way == "scaler")

    def keep(tensor):
        storage = tensor.untyped_storage()
        if all(storage.data_ptr() != p.untyped_storage().data_ptr() for p in named.values()):
            truth.saved[storage.data_ptr()] = storage.nbytes(), tensor
        return tensor

    def passes():
        model.zero_grad()
        for _ in range(plan.passes):
            ids, x = torch.randint(9, (6,)), torch.randn(6, 3, requires_grad=plan.inner_grad)
            is_first = truth and not truth.saved
            hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
            with hooks if is_first else contextlib.nullcontext():
                y = model(ids, x)
                fit = (y - 2).square().mean()
                size = y.abs().mean()
                loss = fit + 0.25 * size
                scaled = scaler.scale(loss / plan.passes)
            if plan.inner_grad:
                torch.autograd.grad(y.sum() * 99, x, retain_graph=True, allow_unused=True)
            scaled.backward()
            if truth:
                truth.losses[step] += loss.item() / plan.passes
                shares = {"fit": fit.item() / plan.passes, "size": 0.25 * size.item() / plan.passes}
                truth.shares = [*truth.shares, shares][-plan.passes :]
                truth.terms = {name: sum(each[name] for each in truth.shares) for name in shares}

    with context:
        for step in range(1, plan.steps + 1):
            model.is_cut = plan.event == "cut" and step >= plan.at
            if plan.event == "frozen" and step == plan.at:
                model.body.requires_grad_(False)
            before = truth and {name: p.detach().clone() for name, p in named.items()}
            if plan.way == "closure":
                optimizers[0].step(passes)
            else:
                passes()
                scaler.step(optimizers[0])
            for optimizer in optimizers[1:]:
                scaler.step(optimizer)
            scaler.update()
            for name, p in named.items() if truth else ():
                if p.grad is not None:
                    truth.norms[name][step] = norm(p.grad)
                    truth.moves[name][step] = norm(p.double() - before[name]), norm(before[name])
                truth.rates[name] = 0.05 if plan.two_optimizers and "head" in name else 0.1
    return named


def near(value):
    return pytest.approx(value, rel=1e-2, abs=1e-7)  # bfloat16 has two or three digits


def update(moves):
    return math.hypot(*(step for step, _ in moves)) / math.hypot(*(size for _, size in moves))


def check_parameters_and_layers(trace, truth, named, plan):
    assert {row.name: row.shape for row in trace.parameters} == {
        name: tuple(p.shape) for name, p in named.items()
    }
    (step,) = {row.step for row in trace.parameters}
    assert step == plan.steps
    for row in trace.parameters:
        norms, moves = truth.norms[row.name], truth.moves[row.name]
        assert (row.steps, row.reason) == (len(norms), None)
        assert row.norm == (near(norms[step]) if step in norms else None)
        assert row.lr == truth.rates[row.name] or (row.lr is None and step not in norms)
        assert (row.update or 0) == (near(update([moves[step]])) if step in moves else 0)
        assert row.history == tuple((at, near(norms.get(at))) for at, _ in row.history)
        assert len(row.history) == len(norms)
    assert {row.name for row in trace.layers} == {"embed", "body", "head"}
    for row in trace.layers:
        own = [name for name in named if name.startswith(row.name) and step in truth.norms[name]]
        total = math.hypot(*(truth.norms[name][step] for name in own))
        assert row.norm == (near(total) if own else None)
        assert (row.update or 0) == (
            near(update([truth.moves[n][step] for n in own])) if own else 0
        )


def check_terms_and_memory(trace, truth, named, plan):
    terms = {row.name.split()[-1]: row for row in trace.terms}
    assert terms.keys() == truth.terms.keys()
    for name, row in terms.items():
        assert plan.every or row.value == near(truth.terms[name])
        assert {n for n in named if plan.steps in truth.norms[n]} <= set(row.trains) <= set(named)
    assert sum(row.bytes for row in trace.memory) == sum(n for n, _ in truth.saved.values())


def check_plots(trace, truth, plan):
    charts = {chart.title: chart for chart in plots.every(trace._report)}
    assert ("Loss by step" in charts) == (plan.steps > 1)
    for title, chart in charts.items():
        points = [(line.name, x, y) for line in chart.lines for x, y in line.points]
        if title == "Loss by step":
            assert points == [("loss", x, near(truth.losses.get(x))) for _, x, _ in points]
            assert len(points) == plan.steps
        elif title.startswith("Gradient norms by step"):
            names = [r.name for r in trace.parameters if title.endswith((r.optimizer, "by step"))]
            ranks = {"largest": max, "median": statistics.median_low, "smallest": min}
            for label, x, y in points:
                assert y == near(
                    ranks[label](truth.norms[n][x] for n in names if x in truth.norms[n])
                )
        else:
            field = "norm" if title.startswith("Gradient") else "update"
            assert [y for *_, y in points] == [
                value for row in trace.layers if (value := getattr(row, field)) is not None
            ]


def check_arrows(trace, truth):
    """A layer has a solid way to the loss just if it got a gradient in the step that is drawn."""
    report = trace._report
    picture = focus.focus(report).picture
    solid = [
        (arrow.tail, arrow.head)
        for arrow in picture.arrows
        if folding.flow_of(report.graph, arrow.edges) is folding.Flow.FLOWS
    ]
    ahead = [box for box in picture.boxes if any(node.is_loss for node in box.nodes)]
    for box in ahead:
        ahead += [source for source, target in solid if target is box and source not in ahead]
    path = report.graph.on_gradient_path  # a box may hold a whole model, with its cut
    nodes = (node for box in ahead for node in box.nodes if node.id in path)
    operands = (each for node in nodes for each in node.inputs)
    drawn = {each.name for each in operands if each.live} & truth.norms.keys()
    fed = {name for name, norms in truth.norms.items() if report.graph.step in norms}
    assert drawn == fed


@pytest.mark.slow
@settings(max_examples=120, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(plans)
def test_all_that_is_shown_is_what_plain_torch_measures(plan):
    truth, trace = Truth(), graphscope.trace(show=False, every=plan.every)
    bare, named = train(plan, contextlib.nullcontext(), truth), train(plan, trace)
    assert all(map(torch.equal, bare.values(), named.values()))

    first = headline(trace._report)
    fed = sum(plan.steps in norms for norms in truth.norms.values())
    if trace.verdict == "clean":
        assert re.search(rf": {fed} of 5 parameters were updated in {plan.steps} step", first)
    elif trace.verdict == "problems":
        assert first == f"1 error. 2 of 5 parameters stopped training at step {plan.at}."
    else:
        assert first.startswith(f"inconclusive: 2 parameters did not train from step {plan.at} on")
    is_cut = plan.event == "cut" and plan.steps >= plan.at
    # A step that `every=` leaves out does not show that a cut is why the gradient is missing.
    assert (trace.verdict != "clean") == is_cut or (plan.every and plan.steps == plan.at)
    check_parameters_and_layers(trace, truth, named, plan)
    check_terms_and_memory(trace, truth, named, plan)
    check_plots(trace, truth, plan)
    check_arrows(trace, truth)
