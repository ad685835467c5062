"""Links of the chain that break with no telltale operation: from the start, or midway."""

import textwrap

import pytest

PROGRAM = """
first, last = nn.Linear(4, 8), nn.Linear(8, 1)
parameters = [*first.parameters(), *last.parameters()]
{setup}
for step in range(1, {steps} + 1):
    x = torch.randn(32, 4)
    h = first(x).tanh()
{forward}
    optimizer.zero_grad()
    loss = (last(h) - x[:, :1]).square().mean()
    loss.backward()
{update}
"""
SGD = "optimizer = torch.optim.SGD(parameters, lr=0.05)"


@pytest.fixture
def train(run):
    def train_(forward="pass", update="optimizer.step()", setup=SGD, steps=12, **options):
        forward, update = (textwrap.indent(code, "    ") for code in (forward, update))
        program = PROGRAM.format(forward=forward, update=update, setup=setup, steps=steps)
        return run(program, **options)

    return train_


@pytest.mark.parametrize(
    "gate",
    [
        "torch.maximum(h, torch.tensor(1.5))",
        "h.clamp(min=1.5)",
        "torch.where(h > 100, h, 1.0)",
        "F.threshold(h, 100, 1.0)",
        "torch.fmin(h, torch.tensor(-1.5))",
        "h.masked_fill(h < 100, 1.0)",
    ],
)
def test_a_gradient_dies_in_any_spelling(train, gate):
    finding = train(f"h = {gate}  # <-").assert_blames("zero-gradient")
    assert finding.parameters == ("first.weight", "first.bias")


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("h.detach()", "graph-cut"),
        ("h.round()", "zero-gradient"),
        ("h.clamp(min=1.5)", "zero-gradient"),
    ],
)
def test_a_layer_stops_learning_midway(train, fault, kind):
    finding = train(f"if step >= 6: h = {fault}  # <-").assert_blames(kind)
    assert "since step 6" in finding.message


@pytest.mark.parametrize(
    "forward",
    [
        "if step % 3: h = h.detach()",
        "if step < 6: h = h.detach()",
        "if step == 6: first.requires_grad_(False)",
        "h = h + (h.round() - h).detach() if step > 5 else h",
    ],
)
def test_a_layer_that_rests_on_purpose(train, forward):
    train(forward).assert_quiet()


def test_a_layer_that_is_no_longer_called(run):
    finding = run("""
        trunk, branch = nn.Linear(4, 4), nn.Linear(4, 4)
        optimizer = torch.optim.SGD([*trunk.parameters(), *branch.parameters()], lr=0.1)
        for step in range(12):
            h = trunk(torch.randn(8, 4))
            if step < 4: h = branch(h)  # <-
            optimizer.zero_grad()
            h.square().mean().backward()
            optimizer.step()
    """).assert_blames("unreachable-parameter")
    assert "since step 5" in finding.message


def test_updates_that_stop(train):
    (finding,) = train(update="if step < 5: optimizer.step()").alarms
    assert (finding.kind, finding.severity, finding.count) == ("step-order", "warning", 7)


@pytest.mark.parametrize(
    "setup",
    [
        "optimizer = torch.optim.SGD(parameters, lr=0)  # <-",
        "optimizer = torch.optim.Adam(parameters, lr=1e-30)  # <-",
    ],
)
def test_an_optimizer_that_moves_nothing(train, setup):
    assert len(train(setup=setup).assert_blames("stalled-update").parameters) == 4


def test_a_rate_that_is_set_to_zero_midway(train):
    update = "optimizer.step()\nif step == 4: optimizer.param_groups[0]['lr'] = 0.0  # <-"
    assert "since step 5" in train(update=update).assert_blames("stalled-update").message


def test_a_warm_up_from_zero(train):
    setup = f"{SGD}\nwarm = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: n / 10)"
    train(update="optimizer.step(); warm.step()", setup=setup).assert_quiet()


HALF = """
    model = nn.Linear(32, 32)
    model.to(torch.bfloat16)  # <-
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.SGD({held}, lr=1e-5)
    for _ in range(4):
        model.zero_grad()
        model(torch.randn(16, 32).bfloat16()).square().mean().backward()
        for master, p in zip(masters, model.parameters()):
            master.grad = p.grad.float()
        optimizer.step()
        if {copies}:
            for master, p in zip(masters, model.parameters()):
                p.data.copy_(master.data)
"""


def test_steps_that_half_precision_rounds_away(run):
    run(HALF.format(held="model.parameters()", copies=False)).assert_blames("stalled-update")
    run(HALF.format(held="masters", copies=True)).assert_quiet()


def test_a_step_inside_autocast(run):
    program = """
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with torch.autocast("cpu", cache_enabled={}):  # <-
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(8, 4)).float().square().mean().backward()
                optimizer.step()
    """
    run(program.format(True)).assert_blames("stalled-update")
    run(program.format(False)).assert_quiet()


def test_an_update_that_is_undone(train):
    setup = f"{SGD}\nsaved = copy.deepcopy(first.state_dict())"
    update = "optimizer.step()\nfirst.load_state_dict(saved)  # <-"
    train(update=update, setup=setup).assert_blames("stalled-update")


def test_a_clip_that_is_given_no_gradients(train):
    clip = "nn.utils.clip_grad_norm_(clipped, 1.0)  # <-\noptimizer.step()"
    spent = "clipped = iter(parameters)\noptimizer = torch.optim.SGD(clipped, lr=0.05)"
    train(update=clip, setup=spent).assert_blames("step-order")
    train(update=clip, setup=f"{SGD}\nclipped = parameters").assert_quiet()


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("first.weight.grad.zero_()", "step-order"),
        ("first.weight.grad.div_(0)", "non-finite-gradient"),
    ],
)
def test_the_gradient_is_that_which_the_update_uses(train, line, kind):
    train(update=f"{line}  # <-\noptimizer.step()").assert_blames(kind)


def test_the_norm_is_accumulated_and_unscaled(run):
    result = run("""
        model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(3, 8, 4):
            scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
    """)
    expected = [p.grad.norm().item() for p in result.names["model"].parameters()]
    assert [row.norm for row in result.trace.parameters] == pytest.approx(expected)


def test_an_update_that_makes_a_nan(run):
    run("""
        model = nn.Embedding(8, 4).half()
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.tensor([1])).sum().backward()
        optimizer.step()  # <-
    """).assert_blames("non-finite-gradient")


def test_a_parameter_that_is_listed_twice(train):
    setup = "optimizer = torch.optim.SGD([*parameters, *first.parameters()], lr=0.05)  # <-"
    assert "twice" in train(setup=setup).assert_blames("optimizer-mismatch").message


def test_an_optimizer_that_holds_the_target_network(run):
    program = """
        class Agent(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.online, self.target = nn.Linear(4, 4), nn.Linear(4, 2), nn.Linear(4, 2)
        agent = Agent()
        optimizer = torch.optim.SGD([*agent.body.parameters(), *agent.{}.parameters()], lr=0.1)  # <-
        for x in torch.randn(3, 8, 4):
            with torch.no_grad():
                wanted = agent.target(x)
            optimizer.zero_grad()
            F.mse_loss(agent.online(agent.body(x)), wanted).backward()
            optimizer.step()
    """
    run(program.format("target")).assert_blames("optimizer-mismatch")
    run(program.format("online")).assert_quiet()


TWO = """
    maker, judge = nn.Linear(4, 4), nn.Linear(4, 1)
    makes = torch.optim.SGD(maker.parameters(), lr=0.1)
    judges = torch.optim.SGD(judge.parameters(), lr=0.1)
    for x in torch.randn(4, 8, 4):
        makes.zero_grad()
        judge(maker(x)).mean().backward()  # <-
        makes.step()
        {}
        (judge(x) - judge(maker(x).detach())).square().mean().backward()
        judges.step()
        judges.zero_grad()
"""


def test_gradients_left_over_for_another_optimizer(run):
    run(TWO.format("pass")).assert_blames("step-order")
    run(TWO.format("judges.zero_grad()")).assert_quiet()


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


def test_a_node_that_raises_is_blamed_on_its_forward_line(train):
    result = train("h = torch.special.zeta(h + 3, 2.0)  # <-")
    assert isinstance(result.error, RuntimeError)
    result.assert_blames("graph-cut")


def test_a_branch_behind_a_gain_of_zero_that_opens_slowly(train):
    setup = "norm = nn.LayerNorm(8); nn.init.zeros_(norm.weight); parameters += norm.parameters()"
    adam = "optimizer = torch.optim.Adam(parameters, lr=1e-6)"
    train("h = x.repeat(1, 2) + norm(h)", setup=f"{setup}\n{adam}").assert_quiet()


def test_a_deep_stack_whose_head_starts_at_zero_and_wakes_up(run):
    run("""
        body = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8)))
        head = nn.Linear(8, 1)
        nn.init.zeros_(head.weight)
        optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], lr=1e-4)
        for x in torch.randn(4, 16, 8):
            optimizer.zero_grad()
            (head(body(x)) - 1).square().mean().backward()
            optimizer.step()
    """).assert_quiet()


def test_a_clip_whose_generator_is_spent_after_one_step(train):
    clip = "nn.utils.clip_grad_norm_(clipped, 1.0)  # <-\noptimizer.step()"
    train(update=clip, setup=f"{SGD}\nclipped = iter(parameters)").assert_blames("step-order")


@pytest.mark.parametrize(
    "norm",
    [
        "get_total_norm(parameters)",
        "get_total_norm(p.grad for p in parameters)",
        "clip_grad_norm_(parameters, float('inf'))",
        "clip_grad_norm_(parameters, max_norm=torch.inf)",
    ],
)
@pytest.mark.parametrize("order", ["{}\noptimizer.step()", "optimizer.step()\n{}"])
def test_a_norm_that_is_only_logged_is_no_clip(train, norm, order):
    assert not train(update=order.format(f"norm = nn.utils.{norm}")).trace.findings


def test_a_clip_in_two_calls(train):
    clip = (
        "norm = nn.utils.get_total_norm([p.grad for p in parameters])\n"
        "nn.utils.clip_grads_with_norm_(clipped, 1.0, norm)  # <-\n"
        "optimizer.step()"
    )
    train(update=clip, setup=f"{SGD}\nclipped = iter(parameters)").assert_blames("step-order")
    assert not train(update=clip, setup=f"{SGD}\nclipped = parameters").trace.findings


def test_an_optimizer_may_start_afresh_with_its_weights(train):
    rebuild = (
        "if step % 3 == 0: {}; optimizer = torch.optim.Adam(parameters)  # <-\noptimizer.step()"
    )
    train(update=rebuild.format("pass")).assert_blames("step-order")
    train(update=rebuild.format("first.reset_parameters()")).assert_quiet()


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
