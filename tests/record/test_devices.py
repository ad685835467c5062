"""On CUDA and MPS, backward runs on other threads, and reading a number synchronises."""

import threading

import pytest
import torch
from torch import nn

import graphscope

AVAILABLE = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
DEVICES = [
    "cpu",
    *(
        pytest.param(name, marks=pytest.mark.skipif(not there, reason=f"no {name} device"))
        for name, there in AVAILABLE.items()
    ),
]
PROGRAM = """
    first, last = nn.Linear(4, 4, device="{0}"), nn.Linear(4, 1, device="{0}")
    optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], lr=0.1)
    h = first(torch.ones(8, 4, device="{0}")).sigmoid()
    {1}  # <-
    last(h).sum().backward()
    optimizer.step()
    result = last.weight.tolist()
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("h = h.detach()", "graph-cut"),
        ("h += 1", "inplace-conflict"),
        ("h.data.mul_(2)", "hidden-write"),
        ("h = h.round()", "zero-gradient"),
        ("h = (h * 0).sqrt()", "non-finite-gradient"),
    ],
)
def test_faults_are_found(run, device, fault, kind):
    run(PROGRAM.format(device, fault)).assert_blames(kind)


@pytest.mark.parametrize("device", DEVICES)
def test_a_correct_step_is_quiet_and_unchanged(run, device):
    program = PROGRAM.format(device, "h = h.softmax(-1).sqrt()")
    result = run(program)
    result.assert_quiet()
    assert result.names["result"] == run(program, traced=False).names["result"]


@pytest.mark.skipif(not AVAILABLE["cuda"], reason="no cuda device")
def test_a_forward_pass_does_not_synchronise():
    model, x = nn.Linear(4, 4, device="cuda"), torch.ones(8, 4, device="cuda")
    with graphscope.trace(show=False) as trace:
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss = model(x).softmax(-1).sqrt().relu().sum()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        loss.backward()
    trace.assert_clean()


def test_gradients_may_arrive_on_another_thread(request):
    if request.config.getoption("device"):
        pytest.skip("a device has one backward thread, which this program would block")

    class Elsewhere(torch.autograd.Function):
        """Runs the rest of backward as a device's thread would: elsewhere, and unseen by the mode."""

        @staticmethod
        def forward(ctx, x, inner):
            ctx.inner = inner[0]
            return ctx.inner.detach() + x

        @staticmethod
        def backward(ctx, gradient):
            worker = threading.Thread(target=ctx.inner.backward, args=[gradient])
            worker.start()
            worker.join()
            return gradient, None

    first, last = nn.Linear(2, 2), nn.Linear(2, 2)
    with graphscope.trace(show=False, threads=False) as trace:
        x = torch.ones(2)
        Elsewhere.apply(last(x), [first(x)]).sum().backward()
    trace.assert_clean()
    assert [row.steps for row in trace.parameters] == [1] * 4
