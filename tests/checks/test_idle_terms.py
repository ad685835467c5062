"""Terms of a loss that have a path to the parameters, and no gradient to send along it."""

import pytest

RESIDUAL = """
net = nn.Sequential(nn.Linear(1, 16), nn.{activation}(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(net.parameters(), 1e-2)
for _ in range(4):
    x = torch.rand(32, 1, requires_grad=True)
    (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    residual = {residual}  # <-
    boundary = (net(torch.ones(2, 1)) - 1).square().mean()
    optimizer.zero_grad()
    (residual + boundary).backward()
    optimizer.step()
"""
PDE = "(curvature + x.sin()).square().mean()"


def residual(run, activation, term):
    return run(RESIDUAL.format(activation=activation, residual=term), probe=True)


def test_a_second_derivative_of_a_relu_network(run):
    assert "tanh" in residual(run, "ReLU", PDE).assert_blames("constant-loss-term").fix
    assert not residual(run, "Tanh", PDE).trace.findings


def test_a_flat_operation_in_a_term(run):
    found = residual(run, "Tanh", "(net(x) * 100).round().mean()").assert_blames(
        "constant-loss-term"
    )
    assert "round" in found.fix


def test_a_term_that_rests_on_its_bound_is_a_note(run):
    result = residual(run, "Tanh", "net(x).square().mean().clamp(min=50)")
    result.assert_quiet()
    assert [note.kind for note in result.notes] == ["constant-loss-term"]


PREFERENCE = """
model = nn.Sequential(nn.Embedding(20, 16), nn.Tanh(), nn.Linear(16, 20))
{start}
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for step in range({steps}):
    chosen = torch.randint(20, (3, 12))
    rejected = torch.cat([chosen[:, :9], (chosen[:, 9:] + 1) % 20], 1)
    ids = torch.cat([chosen, rejected])[:, : {length}]
    logp = model(ids[:, :-1]).log_softmax(-1).gather(-1, ids[:, 1:, None]).sum((1, 2))
    margin = logp[:3] - logp[3:]  # <-
    optimizer.zero_grad()
    (-F.logsigmoid(0.1 * margin).mean()).backward()
    optimizer.step()
"""


@pytest.mark.parametrize("length", ["8", "8 if step >= 7 else 12"])
def test_two_sides_that_were_truncated_to_the_same_tokens(run, length):
    result = run(PREFERENCE.format(start="", steps=12, length=length))
    assert "cancel" in result.assert_blames("constant-loss-term").message


@pytest.mark.parametrize(
    ("start", "length"),
    [
        ("", "12"),
        ("", "8 if step == 2 else 12"),
        ("nn.init.zeros_(model[2].weight); nn.init.zeros_(model[2].bias)", "12"),
    ],
)
def test_sides_that_differ_in_some_batch_or_after_some_update(run, start, length):
    result = run(PREFERENCE.format(start=start, steps=6, length=length))
    assert not result.trace.findings


def test_one_step_is_too_few_for_a_warning(run):
    result = run(PREFERENCE.format(start="", steps=1, length=8))
    assert "constant-loss-term" in [note.kind for note in result.notes]
