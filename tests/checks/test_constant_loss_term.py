import pytest
from templates import BACKWARD_AND_STEP, CROSS_ENTROPY, ENCODER_AND_HEAD

FIT = "out = head(encoder(x)); fit = out.square().mean()"


@pytest.mark.parametrize(
    "term",
    [
        "out.abs().mean().item()",
        "math.sqrt(out.abs().mean())",
        "torch.tensor(np.abs(out.detach().numpy()).mean())",
        "(out > 0).float().mean()",
        "sum(w.square().sum() for w in encoder.state_dict().values())",
        "torch.autograd.grad(out.sum(), encoder.weight, retain_graph=True)[0].norm()",
        "torch.tensor(out.abs().mean().item(), requires_grad=True)",
    ],
)
def test_a_constant_term(run, term):
    result = run(
        ENCODER_AND_HEAD,
        FIT,
        f"term = {term}  # <-",
        "loss = (fit + 0.1 * term) / 2",
        BACKWARD_AND_STEP,
    )
    result.assert_blames("constant-loss-term")


def test_a_hook_that_detaches_makes_a_constant_term(run):
    hook = "taps = []\nencoder.register_forward_hook(lambda m, i, o: taps.append(o.detach()))  # <-"
    total = "loss = torch.stack([fit, taps[0].abs().mean()]).sum()"
    run(ENCODER_AND_HEAD, hook, FIT, total, BACKWARD_AND_STEP).assert_blames("constant-loss-term")


def test_a_term_that_only_trains_what_is_never_stepped(run):
    program = """
        maker, judge = nn.Linear(2, 3), nn.Linear(3, 1)
        optimizer = torch.optim.SGD(maker.parameters(), lr=0.1)
        fake = maker(torch.randn(4, 2))
        loss = fake.abs().mean() + judge({}).mean()  # <-
    """
    run(program.format("fake.detach()"), BACKWARD_AND_STEP).assert_blames("constant-loss-term")
    run(program.format("fake"), BACKWARD_AND_STEP).assert_quiet()


@pytest.mark.parametrize(
    "loss",
    [
        "fit + 0.1 * out.abs().mean()",
        "fit + 0.5",
        "fit / fit.item()",
        "(fit - fit.item() * 0.9).square()",
        "fit + (out.abs().mean() - fit).detach()",
        "fit - fit.detach() + out.abs().mean().detach()",
        "fit + out.new_zeros(())",
        "(top := out.max()).detach() + (out - top.detach()).exp().sum().log()",
        "(top := out.max().item()) + (out - top).exp().sum().log()",
        "fit + nn.Linear(4, 1).requires_grad_(False)(x).mean()",
    ],
)
def test_constants_that_are_meant(run, loss):
    run(ENCODER_AND_HEAD, FIT, f"loss = {loss}", BACKWARD_AND_STEP).assert_quiet()


def test_a_second_order_result_copied_into_the_parameters(run):
    program = """
        (slope,) = torch.autograd.grad(fit, head.weight, create_graph={})
        head.load_state_dict({{"weight": head.weight - slope, "bias": head.bias}})  # <-
        loss = head(encoder(x)).mean()
    """
    run(ENCODER_AND_HEAD, FIT, program.format(True), BACKWARD_AND_STEP).assert_blames(
        "constant-loss-term"
    )
    run(ENCODER_AND_HEAD, FIT, program.format(False), BACKWARD_AND_STEP).assert_quiet()


def test_a_sum_that_is_never_differentiated_is_a_note(run):
    result = run(
        ENCODER_AND_HEAD, FIT, "total = fit + out.abs().mean(); loss = fit", BACKWARD_AND_STEP
    )
    result.assert_quiet()
    assert [note.kind for note in result.notes] == ["constant-loss-term"]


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


OBJECTIVES = {
    "a value minus itself": (
        f"old = head.weight.detach()\ngap = head.weight - old  # <-\nloss = {CROSS_ENTROPY} + gap.square().sum()",
        f"gap = head.weight - 0.1\nloss = {CROSS_ENTROPY} + gap.square().sum()",
        f"loss = {CROSS_ENTROPY} + (h - h.detach()).sum() + (h.abs() - 1).relu().mean()",
    ),
    "a product that starts at zero": (
        f"total = 0\nfor p in parameters:\n    total = total * p.norm()  # <-\nloss = {CROSS_ENTROPY} + total",
        f"total = 1\nfor p in parameters:\n    total = total * p.norm()\nloss = {CROSS_ENTROPY} + 0.01 * total",
        f"loss = {CROSS_ENTROPY} + 0 * sum(p.sum() for p in parameters)",
    ),
    "an empty selection": (
        f"rare = h[y == 5]  # <-\nloss = {CROSS_ENTROPY} + rare.abs().sum()",
        f"loss = {CROSS_ENTROPY} + h[y == 4].abs().sum()",
        f"loss = {CROSS_ENTROPY} + h[y * (step == 6) > 0].abs().sum()",
    ),
}


@pytest.mark.parametrize(("broken", "fixed", "alike"), OBJECTIVES.values(), ids=OBJECTIVES)
def test_a_loss_that_does_not_do_what_it_says(train_classifier, broken, fixed, alike):
    train_classifier(broken).assert_blames("constant-loss-term")
    train_classifier(fixed).assert_quiet()
    train_classifier(alike).assert_quiet()


def test_a_term_that_is_zero_anyway_is_not_blamed_on_its_detach(train_classifier):
    body = f"rare = h.detach()[y == 5]  # <-\nloss = {CROSS_ENTROPY} + rare.abs().sum()"
    train_classifier(body).assert_blames("constant-loss-term")


def test_the_cost_of_a_sample_that_is_also_scored_is_reinforce(train_classifier):
    body = """
policy = torch.distributions.Normal(head(h), 1.0)
action = policy.sample()
cost = action.square().mean()
loss = cost + (policy.log_prob(action) * action.square()).mean()
"""
    train_classifier(body).assert_quiet()


def test_a_straight_through_rounding_of_the_loss_is_meant(train_classifier):
    train_classifier(
        f"soft = {CROSS_ENTROPY}\nloss = soft.round().detach() - soft.detach() + soft"
    ).assert_quiet()
