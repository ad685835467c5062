"""An all-clear is a claim: what gives one, and what never does."""

import asyncio
import contextlib
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import graphscope

STEP = """
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
"""
OVERFLOWS = """
    model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(model(torch.full([8, 4], 1e3)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
"""


@pytest.mark.parametrize(
    ("parts", "verdict", "words"),
    [
        ([STEP], "clean", "2 of 2 parameters were updated in 1 step"),
        ([STEP.replace("optimizer.step()", "")], "clean", "optimizer.step() was not called"),
        ([STEP.replace(".square()", ".detach()")], "problems", "1 error"),
        (["nn.Linear(2, 2)(torch.ones(2))"], "inconclusive", "no backward ran"),
        ([STEP, "{}['key']"], "inconclusive", "ended with KeyError"),
        ([OVERFLOWS], "inconclusive", "skipped every update"),
    ],
)
def test_the_verdict_survives_saving(run, tmp_path, parts, verdict, words):
    trace = run(*parts).trace
    for each in (trace, graphscope.load(trace.save(tmp_path / "report.json"))):
        assert each.verdict == verdict
        assert words in " ".join(str(each).split())
        with pytest.raises(AssertionError) if verdict != "clean" else contextlib.nullcontext():
            each.assert_clean()


def test_an_interrupt_is_called_an_interrupt():
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), graphscope.trace(show=False) as trace:
        loss = nn.Linear(2, 1)(torch.ones(2))
        loss.register_hook(interrupt)
        loss.backward()
    assert (trace.verdict, trace.findings) == ("inconclusive", ())
    assert "interrupted" in repr(trace)


def test_a_trace_in_another_thread_is_refused():
    inside, errors = threading.Event(), []

    def other():
        inside.wait()
        try:
            graphscope.trace().start()
        except RuntimeError as error:
            errors.append(str(error))

    thread = threading.Thread(target=other)
    thread.start()
    with graphscope.trace(show=False):
        inside.set()
        thread.join()
    assert "another thread or task" in errors[0]


def test_a_trace_in_another_task_is_refused():
    async def traced():
        with graphscope.trace(show=False):
            await asyncio.sleep(0)

    async def both():
        return await asyncio.gather(traced(), traced(), return_exceptions=True)

    first, second = asyncio.run(both())
    assert first is None and "another thread or task" in str(second)


def without_graph(h):
    with torch.no_grad():
        return h * 1


def set_rate(optimizer, rate):
    optimizer.param_groups[0]["lr"] = rate


IN_FORWARD = [
    lambda h: h.detach(),
    lambda h: h.data,
    lambda h: torch.tensor(h.tolist()),
    lambda h: h.detach().requires_grad_(),
    lambda h: torch.randn(h.shape),
    lambda h: torch.zeros_like(h).copy_(h.data),
    without_graph,
    lambda h: (h > 0).float(),
    lambda h: h.sign(),
    lambda h: h.floor(),
    lambda h: torch.maximum(h, torch.tensor(5.0)),
    lambda h: torch.where(h > 9, h, 0.5),
    lambda h: h * torch.zeros(h.shape) + 1,
    lambda h: (h - 50).relu() + 1,
    lambda h: h[..., None].softmax(-1)[..., 0],
    lambda h: (h - 2).log(),
    lambda h: h + (h * 0).sqrt(),
    lambda h: h / 0,
    lambda h: h + torch.full(h.shape, torch.nan),
]
BEFORE_THE_STEP = [
    lambda layer, optimizer: optimizer.zero_grad(),
    lambda layer, optimizer: layer.zero_grad(),
    lambda layer, optimizer: layer.zero_grad(set_to_none=False),
    lambda layer, optimizer: layer.weight.grad.mul_(0),
    lambda layer, optimizer: setattr(layer.weight, "grad", torch.zeros(6, 6)),
    lambda layer, optimizer: layer.weight.grad.fill_(torch.inf),
    lambda layer, optimizer: nn.utils.clip_grad_value_(layer.parameters(), 0),
    lambda layer, optimizer: set_rate(optimizer, 0.0),
    lambda layer, optimizer: set_rate(optimizer, 1e-25),
    lambda layer, optimizer: set_rate(optimizer, torch.inf),
]
OPTIMIZERS = [torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad]
STEPS, TAIL = 16, 6


def train(depth, optimizer_class, fault, place, start):
    """Return whether some layer stood still in the last steps, or a weight is not finite."""
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(depth))
    optimizer = optimizer_class(layers.parameters(), lr=0.01)
    for step in range(STEPS):
        if step == STEPS - TAIL:
            earlier = [layer.weight.tolist() for layer in layers]
        h = x = torch.randn(16, 6)
        for number, layer in enumerate(layers):
            h = layer(h).tanh()
            if step >= start and number == place % (depth - 1) and fault in IN_FORWARD:
                h = fault(h)
        optimizer.zero_grad()
        (h - x).square().mean().backward()
        if step >= start and fault in BEFORE_THE_STEP:
            fault(layers[place % depth], optimizer)
        if step < start or fault != "no step":
            optimizer.step()
    is_still = any(layer.weight.tolist() == old for layer, old in zip(layers, earlier))
    return is_still or not all(p.isfinite().all() for p in layers.parameters())


@pytest.mark.slow
@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.integers(2, 4),
    st.sampled_from(OPTIMIZERS),
    st.sampled_from([*IN_FORWARD, *BEFORE_THE_STEP, "no step", None]),
    st.integers(0, 3),
    st.integers(0, STEPS - TAIL),
)
def test_a_broken_link_never_gets_an_all_clear(depth, optimizer_class, fault, place, start):
    is_broken = train(depth, optimizer_class, fault, place, start)
    with graphscope.trace(show=False) as trace:
        train(depth, optimizer_class, fault, place, start)
    if is_broken or fault is None:
        assert (trace.verdict == "clean") != is_broken, str(trace)
