"""zero-gradient and non-finite-gradient."""

import pytest

PROGRAM = """
    first, last = nn.Linear(4, {width}), nn.Linear({width}, 1)
    optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], lr=0.01)
    {setup}
    for step in range(3):
        x = torch.randn(8, 4)
        h = first(x)
        h = {middle}  # <-
        optimizer.zero_grad()
        (last(h) - 1).square().mean().backward()
        {then}
"""


def program(middle, width=3, setup="pass", then="optimizer.step()"):
    return PROGRAM.format(middle=middle, width=width, setup=setup, then=then)


@pytest.mark.parametrize(
    ("middle", "width"),
    [
        ("h.round()", 3),
        ("torch.sign(h)", 3),
        ("h.softmax(-1)", 1),
        ("F.relu(h - 100)", 3),
        ("(h + 100).clamp(0, 1)", 3),
        ("torch.tanh(h + 100)", 3),
        ("torch.maximum(h, torch.tensor(100.0))", 3),
        ("h * 0", 3),
        ("h * torch.zeros(3)", 3),
        ("torch.where(h > 100, h, 1.0)", 3),
        ("F.dropout(h, 1.0)", 3),
        ("F.layer_norm(h, [1])", 1),
        ("F.threshold(h, 100, 1)", 3),
        ("h - h.mean(-1, keepdim=True)", 1),
    ],
)
def test_an_operation_that_passes_only_zeros(run, middle, width):
    finding = run(program(middle, width)).assert_blames("zero-gradient")
    assert finding.parameters[:2] == ("first.weight", "first.bias")


@pytest.mark.parametrize(
    "middle",
    ["h + (h.round() - h).detach()", "h.softmax(-1)", "F.relu(h - 100 * (step == 0))"],
)
def test_zeros_that_do_not_last(run, middle):
    run(program(middle)).assert_quiet()


def test_one_zero_factor_is_about_to_move_but_two_are_stuck(run):
    run(program("h", setup="nn.init.zeros_(last.weight)")).assert_quiet()
    both = "[nn.init.zeros_(p) for p in (*first.parameters(), last.weight)]"
    (finding,) = run(program("h", setup=both)).alarms
    assert (finding.kind, finding.location.source.strip()) == ("zero-gradient", both)


def test_a_relu_that_is_inactive_on_a_few_numbers_is_a_note(run):
    result = run("F.relu(nn.Linear(2, 2)(torch.ones(2)) - 9).sum().backward()")
    result.assert_quiet()
    assert [note.kind for note in result.notes] == ["zero-gradient"]


def test_a_gradient_too_small_to_square_is_not_zero(run):
    result = run(program("F.relu(h) * 1e-30"))
    assert all(row.norm > 0 for row in result.trace.parameters)
    assert "zero-gradient" not in [finding.kind for finding in result.trace.findings]


@pytest.mark.parametrize(
    "middle",
    [
        "(h - h).square().sqrt()",
        "torch.where(h > 0, h.sqrt(), 0)",
        "h.log()",
        "h / torch.zeros(3)",
        "(h * 0 + 1).acos()",
        "(h - math.inf).softmax(-1)",
        "(h * 1000).exp()",
    ],
)
def test_the_operation_that_makes_a_nan(run, middle):
    assert "step 1" in run(program(middle)).assert_blames("non-finite-gradient").message


def test_a_nan_is_found_in_the_step_where_it_first_happens(run):
    finding = run(program("(h.abs() * (step != 1)).sqrt()")).assert_blames("non-finite-gradient")
    assert "step 2" in finding.message


def test_a_nan_in_the_data(run):
    result = run("""
        model, x = nn.Linear(4, 3), torch.full((2, 4), math.nan)
        h = model(x)  # <-
        h.log_softmax(-1).mean().backward()
    """)
    assert "given data" in result.assert_blames("non-finite-gradient").message


@pytest.mark.parametrize(
    "middle",
    ["(h.square() + 1e-6).sqrt()", "h.masked_fill(torch.eye(8, 3) > 0, -math.inf).softmax(-1)"],
)
def test_risky_operations_that_stay_finite(run, middle):
    run(program(middle)).assert_quiet()


@pytest.mark.parametrize(
    "handling",
    [
        "first.weight.grad.isfinite().all() and optimizer.step(); optimizer.zero_grad()",
        "[p.grad.nan_to_num_(0, 0, 0) for p in first.parameters()]; optimizer.step()",
    ],
)
def test_a_nan_that_the_program_handles(run, handling):
    run(program("(h.abs() * (step != 1)).sqrt()", then=handling)).assert_quiet()


def test_a_scaler_may_overflow_but_not_for_ever(run):
    scaled = """
        model = nn.Linear(4, 1)
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
        for _ in range({}):
            optimizer.zero_grad()
            loss = (model(torch.ones(4)) * 0).sqrt().sum()  # <-
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    run(scaled.format(5)).assert_quiet()
    run(scaled.format(25)).assert_blames("non-finite-gradient")


@pytest.mark.parametrize(
    "spelling",
    ["h.clamp(2, 3)", "h.clip(2, 3)", "h.clone().clip_(2, 3)", "h.fix()", "torch.special.round(h)"],
)
def test_each_spelling_of_an_operation_is_that_operation(run, spelling):
    finding = run(f"""
        first, last = nn.Linear(4, 4), nn.Linear(4, 1)
        h = first(torch.randn(8, 4)).tanh()
        h = {spelling}  # <-
        (last(h + 1) - 1).square().mean().backward()
    """).assert_blames("zero-gradient")
    assert any(f"`{name}" in finding.message for name in ("clamp", "trunc", "round"))
