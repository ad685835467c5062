"""Random programs, with and without a planted fault, against untraced torch."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import graphscope


def written_through_a_view(layer, a, b):
    h = layer(a) + b
    earlier, other = h[1:], h[:, :2]
    h[:2].mul_(0.3)
    return h * 0.7 + earlier.sum(0) * 1.3 + other.repeat(1, 2) / 3 + earlier.mean(0)


SOUND = [
    written_through_a_view,
    lambda layer, a, b: layer(a),
    lambda layer, a, b: layer(a).tanh() + b,
    lambda layer, a, b: layer(a * b).softmax(-1),
    lambda layer, a, b: nn.functional.dropout(layer(a), 0.2),
    lambda layer, a, b: layer(a).add_(b).sigmoid_(),
    lambda layer, a, b: torch.cat([layer(a), b], -1).chunk(4, -1)[0].repeat(1, 2),
    lambda layer, a, b: layer(a) + (b.round() - b).detach() + b,
    lambda layer, a, b: torch.utils.checkpoint.checkpoint(layer, a, use_reentrant=False),
    lambda layer, a, b: layer(a)[:2].mul_(b[:2]).repeat(2, 1),
]
FAULTS = [
    lambda x: x.detach(),
    lambda x: x.data,
    lambda x: torch.tensor(x.tolist()),
    lambda x: torch.from_numpy(x.detach().numpy() * 2),
    lambda x: x.detach().requires_grad_(),
    lambda x: (x > 0).float(),
    lambda x: x.exp().add_(1),
    lambda x: x.exp()[:].mul_(2),
    torch.no_grad()(lambda x: x * 2),
]
steps = st.lists(
    st.tuples(st.sampled_from(SOUND), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=6
)
faults = st.none() | st.tuples(st.sampled_from(FAULTS), st.integers(0, 5))


def train(plan, fault, keeps_all, context):
    torch.manual_seed(0)
    model = nn.ParameterDict({f"layer{i}": nn.Linear(4, 4) for i in range(len(plan))})
    optimizer, error = torch.optim.SGD(model.parameters(), lr=0.01), None
    with contextlib.suppress(RuntimeError), context:
        try:
            for _ in range(2):
                values = [torch.randn(4, 4)]
                for i, (step, a, b) in enumerate(plan):
                    value = step(
                        model[f"layer{i}"], values[a % len(values)], values[b % len(values)]
                    )
                    values.append(fault[0](value) if fault and fault[1] % len(plan) == i else value)
                optimizer.zero_grad()
                torch.stack(values[1:] if keeps_all else values[-1:]).square().mean().backward()
                optimizer.step()
        except RuntimeError as raised:
            error = str(raised)
            raise
    gradients = {
        name: p.grad is not None and p.grad.tolist() for name, p in model.named_parameters()
    }
    return (
        error,
        gradients,
        [p.tolist() for p in model.parameters()],
        torch.get_rng_state().tolist(),
    )


@pytest.mark.slow
@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(steps, faults, st.booleans())
def test_a_trace_changes_nothing_and_knows_who_got_no_gradient(plan, fault, keeps_all):
    expected = train(plan, fault, keeps_all, contextlib.nullcontext())
    trace = graphscope.trace(show=False)
    assert train(plan, fault, keeps_all, trace) == expected

    error, gradients = expected[:2]
    starved = {name for name, gradient in gradients.items() if gradient is False}
    assert {row.name for row in trace.parameters if row.reason} == starved
    alarms = [finding for finding in trace.findings if finding.severity != "note"]
    if error:
        assert alarms
    else:
        assert {name for finding in alarms for name in finding.parameters} >= starved
    if fault is None and keeps_all:
        assert not alarms
