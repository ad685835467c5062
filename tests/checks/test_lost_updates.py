"""Loops whose calls all come in the right order, and which still teach the model nothing."""

import pytest

DATA = "x, y = torch.randn(16, 4), torch.randn(16, 1)"
STEP = """
    def step(model, optimizer):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
"""


def test_a_model_that_is_built_in_every_step(run):
    program = """
        for _ in range(6):
            model = nn.Linear(4, 1)  # <-
            step(model, torch.optim.SGD(model.parameters(), lr=0.1))
    """
    assert "built again" in run(DATA, STEP, program).assert_blames("step-order").message


@pytest.mark.parametrize(
    "body",
    [
        "for _ in range(3): step(model, optimizer)",  # a sweep over seeds
        "model.load_state_dict(state); step(model, optimizer); state = model.state_dict()",
    ],
)
def test_models_that_are_built_again_on_purpose(run, body):
    program = f"""
        state = nn.Linear(4, 1).state_dict()
        for _ in range(6):
            model = nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            {body}
    """
    run(DATA, STEP, program).assert_quiet()


INPUTS = """
    body, head = nn.Linear(4, 4), nn.Linear(4, 1)
    both = [*body.parameters(), *head.parameters()]
    optimizer = torch.optim.SGD({held}, lr=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        F.mse_loss(head(body(x)), y).backward(inputs=list({inputs}))  # <-
        optimizer.step()
"""


def test_inputs_that_leave_out_half_of_the_optimizer(run):
    result = run(DATA, INPUTS.format(held="both", inputs="head.parameters()"))
    assert result.assert_blames("step-order").parameters == ("body.weight", "body.bias")
    assert result.names["body"].weight.grad is None


@pytest.mark.parametrize("trained", ["both", "head.parameters()"])
def test_inputs_that_match_the_optimizer(run, trained):
    run(DATA, INPUTS.format(held=trained, inputs=trained)).assert_quiet()


BY_HAND = """
    model = nn.Linear(4, 1)
    for _ in range(4):
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        with torch.no_grad():
            for p in model.parameters():
                {}
"""


def test_an_update_that_only_rebinds_the_loop_variable(run):
    finding = run(DATA, BY_HAND.format("p = p - 0.1 * p.grad  # <-")).assert_blames("step-order")
    assert finding.parameters == ("weight", "bias")


@pytest.mark.parametrize(
    "update", ["p -= 0.1 * p.grad", "p.data = p - 0.1 * p.grad", "q = p - 0.1 * p.grad; p.copy_(q)"]
)
def test_an_update_by_hand(run, update):
    result = run(DATA, BY_HAND.format(update))
    assert result.trace.verdict == "clean"


GUARDED = """
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(40):
        optimizer.zero_grad()
        shift = -100 if {bad} else 100
        loss = (model(x) + shift).log().mean()  # <-
        if not torch.isfinite(loss):
            continue
        loss.backward()
        optimizer.step()
"""


def test_a_guard_that_skips_every_step_from_some_step_on(run):
    run(DATA, GUARDED.format(bad="step >= 3")).assert_blames("non-finite-gradient")


@pytest.mark.parametrize("bad", ["False", "step % 10 == 5"])
def test_a_guard_that_skips_a_batch_now_and_then(run, bad):
    run(DATA, GUARDED.format(bad=bad)).assert_quiet()


def test_a_nan_in_a_list_of_losses(run):
    program = """
        model = nn.Linear(4, 1)
        good = model(x).square().mean()
        bad = (model(x) - 100).sqrt().mean()  # <-
        torch.autograd.backward([good, bad])
    """
    run(DATA, program).assert_blames("non-finite-gradient")
    run(DATA, program.replace("- 100", "+ 100")).assert_quiet()


@pytest.mark.parametrize(("eps", "kinds"), [(0, ["non-finite-gradient"]), (1e-8, [])])
def test_an_embedding_whose_unused_rows_become_nan(run, eps, kinds):
    program = f"""
        table = nn.Embedding(5000, 16)
        optimizer = torch.optim.Adam(table.parameters(), eps={eps})
        for _ in range(3):
            optimizer.zero_grad()
            table(torch.tensor([0, 1])).square().sum().backward()
            optimizer.step()
    """
    result = run(program)
    assert [finding.kind for finding in result.alarms] == kinds
    assert result.names["table"].weight.isnan().any() == bool(kinds)
