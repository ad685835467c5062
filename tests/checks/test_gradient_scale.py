import pytest
from templates import LINEAR_AND_DATA, assert_noted, between_layers, scheduled_loop

DEEP = """
    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(10))
    for layer in layers:
        nn.init.{init}
    x = torch.randn(32, 16)
    for layer in layers:
        x = {body}  # <-
    ({scale} * x.square().mean()).backward()
"""


@pytest.mark.parametrize(
    ("init", "body", "word"),
    [
        ("normal_(layer.weight, std=0.01)", "layer(x).tanh()", "shrinks"),
        ("normal_(layer.weight, std=8)", "layer(x).sin()", "grows"),
    ],
)
def test_a_gradient_that_changes_scale(run, init, body, word):
    finding = run(DEEP.format(init=init, body=body, scale=1)).assert_blames("gradient-scale")
    assert word in finding.message


@pytest.mark.parametrize(
    ("init", "body", "scale"),
    [
        ("xavier_normal_(layer.weight)", "layer(x).tanh()", 1),
        ("xavier_normal_(layer.weight)", "layer(x).tanh()", 1e-9),
        ("xavier_normal_(layer.weight)", "x + 1e-6 * layer(x)", 1),
        ("zeros_(layer.weight)", "x + layer(x)", 1),
    ],
)
def test_gradients_that_are_small_on_purpose(run, init, body, scale):
    run(DEEP.format(init=init, body=body, scale=scale)).assert_quiet()


def test_a_gradient_that_explodes_through_time(run):
    program = """
        first, last, recurrent = nn.Linear(3, 48), nn.Linear(48, 3), nn.Parameter(torch.randn(48, 48) * {})
        optimizer = torch.optim.Adam([recurrent, *first.parameters(), *last.parameters()])
        for x in torch.randn(3, 8, 3):
            state = first(x)
            for _ in range(40):
                state = (state @ recurrent).tanh()  # <-
            optimizer.zero_grad()
            F.mse_loss(last(state), x).backward()
            optimizer.step()
    """
    run(program.format(1)).assert_blames("gradient-scale")
    run(program.format(48**-0.5)).assert_quiet()


def test_a_recurrence_that_forgets_its_learned_first_state(run):
    run("""
        first, cell, last = nn.Parameter(torch.randn(1, 8)), nn.GRUCell(3, 8), nn.Linear(8, 3)
        optimizer = torch.optim.Adam([first, *cell.parameters(), *last.parameters()])
        for inputs in torch.randn(3, 40, 8, 3):
            state = first.expand(8, 8)
            for x in inputs:
                state = cell(x, state)
            optimizer.zero_grad()
            F.mse_loss(last(state), x).backward()
            optimizer.step()
    """).assert_quiet()


@pytest.mark.parametrize("warm_up", [1, 1000])
def test_a_small_gradient_is_a_fault_only_if_the_weights_lag(run, warm_up):
    model = "model = nn.Sequential(*(m for _ in range(7) for m in (nn.Linear(8, 8), nn.Sigmoid())), nn.Linear(8, 1))"
    assert [each.kind for each in run(model, scheduled_loop("SGD", warm_up)).alarms] == [
        "gradient-scale"
    ]
    assert_noted(run(model, scheduled_loop("Adam", warm_up)), "gradient-scale")


def test_a_gradient_that_drops_in_one_operation(run):
    result = run(between_layers("torch.sigmoid(h - 20) + 1", width=8))
    assert "hardly depends" in result.assert_blames("gradient-scale").fix


def test_a_spike_of_the_loss_alone_is_a_note(run):
    result = run(
        LINEAR_AND_DATA,
        """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(40):
            optimizer.zero_grad()
            F.l1_loss(model(x), y + 1000 * (step == 35)).backward()
            optimizer.step()
    """,
    )
    assert_noted(result, "gradient-scale")
    assert "loss jumped" in result.notes[0].message


FADING = """
    body, head = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)
    for step in range(40):
        x, fading = torch.randn(16, 4), 0.7**step
        optimizer.zero_grad()
        ({loss}).backward()
        optimizer.step()
"""


def test_a_gradient_that_fades_in_one_layer_is_a_note(run):
    result = run(FADING.format(loss="head(x + fading * body(x)).square().mean()"))
    result.assert_quiet()
    (note,) = [each for each in result.notes if each.kind == "gradient-scale"]
    assert note.parameters == ("body.weight",)


@pytest.mark.parametrize("factor", ["1", "fading"])
def test_gradients_that_stay_or_fade_together_get_no_note(run, factor):
    result = run(FADING.format(loss=f"{factor} * head(x + body(x)).square().mean()"))
    assert "gradient-scale" not in [each.kind for each in result.trace.findings]
