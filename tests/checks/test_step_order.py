import textwrap

import pytest
from templates import (
    BODY_AND_HEAD,
    CALLS,
    MLP_AND_SCALER,
    PLAIN_SGD,
    REGRESSION_DATA,
    loop_of_calls,
)


@pytest.mark.parametrize(
    "order",
    [
        "backward zero* step",
        "backward zeros* step",
        "zero step* backward",
        "backward* step",
        "zero backward*",
        "zero forward step*",
        "zero clip* backward step",
        "zero backward step clip*",
        "zero scaled clip* scaler",
        "zero scaled step*",
        "rebuild* zero backward step",
    ],
)
def test_a_wrong_order(run, order):
    run(MLP_AND_SCALER, loop_of_calls(order)).assert_blames("step-order")


def test_clearing_between_micro_batches(run):
    inner = textwrap.indent(loop_of_calls("zero* backward"), "    ")
    run(MLP_AND_SCALER, f"for _ in range(3):\n{inner}\n    optimizer.step()").assert_blames(
        "step-order"
    )


@pytest.mark.parametrize(
    "order",
    [
        "zero backward step",
        "backward step zeros",
        "zero backward backward clip step",
        "step zero backward",  # each step applies the round before
        "zero backward read zero backward step",
        "zero scaled unscale clip scaler",
        "plain zero backward step",
        "reload rebuild zero backward step",
    ],
)
def test_a_right_order(run, order):
    run(MLP_AND_SCALER, loop_of_calls(order)).assert_quiet()


def test_a_warm_up_pass_is_a_note(run):
    result = run(MLP_AND_SCALER, CALLS["backward"], loop_of_calls("zero backward step"))
    result.assert_quiet()
    assert [note.kind for note in result.notes] == ["step-order"]


def test_a_second_optimizer_that_never_steps(run):
    split = """
        del optimizer
        other = torch.optim.Adam(model[0].parameters())  # <-
        optimizer = torch.optim.Adam(model[2].parameters())
    """
    run(
        split, loop_of_calls("zero backward step", "other.zero_grad()"), before=MLP_AND_SCALER
    ).assert_blames("step-order")
    both = loop_of_calls("zero backward step", "other.step(); other.zero_grad()")
    run(split, both, before=MLP_AND_SCALER).assert_quiet()


def test_descent_by_hand_must_clear_too(run):
    program = """
        w = torch.randn(3, requires_grad=True)
        for _ in range(3):
            w.square().sum().backward()  # <-
            w.data -= 0.1 * w.grad
            {}
    """
    run(program.format("pass")).assert_blames("step-order")
    run(program.format("w.grad.zero_()")).assert_quiet()
    run(program.format("w.grad.mul_(0.9)")).assert_quiet()


def test_a_subclass_that_calls_super_steps_once(run):
    subclass = """
        class Logged(torch.optim.Adam):
            def step(self):
                return super().step()
        optimizer = Logged(model.parameters())
    """
    result = run(subclass, loop_of_calls("zero backward step"), before=MLP_AND_SCALER)
    result.assert_quiet()
    assert "in 4 steps" in str(result.trace)


def test_updates_that_stop(train_two_layers):
    (finding,) = train_two_layers(update="if step < 5: optimizer.step()").alarms
    assert (finding.kind, finding.severity, finding.count) == ("step-order", "warning", 8)


def test_a_clip_that_is_given_no_gradients(train_two_layers):
    clip = "nn.utils.clip_grad_norm_(clipped, 1.0)  # <-\noptimizer.step()"
    spent = "clipped = iter(parameters)\noptimizer = torch.optim.SGD(clipped, lr=0.05)"
    train_two_layers(update=clip, setup=spent).assert_blames("step-order")
    train_two_layers(update=clip, setup=f"{PLAIN_SGD}\nclipped = parameters").assert_quiet()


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


TWO_OPTIMIZERS = """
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
    run(TWO_OPTIMIZERS.format("pass")).assert_blames("step-order")
    run(TWO_OPTIMIZERS.format("judges.zero_grad()")).assert_quiet()


def test_a_clip_whose_generator_is_spent_after_one_step(train_two_layers):
    clip = "nn.utils.clip_grad_norm_(clipped, 1.0)  # <-\noptimizer.step()"
    train_two_layers(update=clip, setup=f"{PLAIN_SGD}\nclipped = iter(parameters)").assert_blames(
        "step-order"
    )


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
def test_a_norm_that_is_only_logged_is_no_clip(train_two_layers, norm, order):
    assert not train_two_layers(update=order.format(f"norm = nn.utils.{norm}")).trace.findings


def test_a_clip_in_two_calls(train_two_layers):
    clip = (
        "norm = nn.utils.get_total_norm([p.grad for p in parameters])\n"
        "nn.utils.clip_grads_with_norm_(clipped, 1.0, norm)  # <-\n"
        "optimizer.step()"
    )
    train_two_layers(update=clip, setup=f"{PLAIN_SGD}\nclipped = iter(parameters)").assert_blames(
        "step-order"
    )
    assert not train_two_layers(
        update=clip, setup=f"{PLAIN_SGD}\nclipped = parameters"
    ).trace.findings


def test_an_optimizer_may_start_afresh_with_its_weights(train_two_layers):
    rebuild = (
        "if step % 3 == 0: {}; optimizer = torch.optim.Adam(parameters)  # <-\noptimizer.step()"
    )
    train_two_layers(update=rebuild.format("pass")).assert_blames("step-order")
    train_two_layers(update=rebuild.format("first.reset_parameters()")).assert_quiet()


def test_a_loss_that_reaches_the_other_network(run):
    program = """
        class Net(nn.Sequential):
            pass
        actor, critic = Net(nn.Linear(4, 1)), Net(nn.Linear(4, 1))
        of_actor = torch.optim.SGD(actor.parameters(), lr=0.1)
        of_critic = torch.optim.SGD(critic.parameters(), lr=0.1)
        for _ in range(5):
            x = torch.randn(8, 4)
            value = critic(x){}
            advantage = 1 - value  # <-
            (actor(x) * advantage).mean().backward()
            of_actor.step(); of_actor.zero_grad()
            F.mse_loss(critic(x), torch.ones(8, 1)).backward()
            of_critic.step(); of_critic.zero_grad()
    """
    assert "detach `value` here" in run(program.format("")).assert_blames("step-order").fix
    run(program.format(".detach()")).assert_quiet()


def test_a_loop_that_calls_zero_grad_is_not_told_to_call_it(run):
    result = run(
        BODY_AND_HEAD,
        """
        optimizer.zero_grad()
        for step in range(4):
            model(torch.randn(6, 4)).sum().backward()  # <-
            optimizer.step()
        """,
    )
    assert "does call zero_grad()" in result.assert_blames("step-order").fix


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
    assert "built again" in run(REGRESSION_DATA, STEP, program).assert_blames("step-order").message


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
    run(REGRESSION_DATA, STEP, program).assert_quiet()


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
    result = run(REGRESSION_DATA, INPUTS.format(held="both", inputs="head.parameters()"))
    assert result.assert_blames("step-order").parameters == ("body.weight", "body.bias")
    assert result.names["body"].weight.grad is None


@pytest.mark.parametrize("trained", ["both", "head.parameters()"])
def test_inputs_that_match_the_optimizer(run, trained):
    run(REGRESSION_DATA, INPUTS.format(held=trained, inputs=trained)).assert_quiet()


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
    finding = run(REGRESSION_DATA, BY_HAND.format("p = p - 0.1 * p.grad  # <-")).assert_blames(
        "step-order"
    )
    assert finding.parameters == ("weight", "bias")


@pytest.mark.parametrize(
    "update", ["p -= 0.1 * p.grad", "p.data = p - 0.1 * p.grad", "q = p - 0.1 * p.grad; p.copy_(q)"]
)
def test_an_update_by_hand(run, update):
    result = run(REGRESSION_DATA, BY_HAND.format(update))
    assert result.trace.verdict == "clean"


def test_the_steps_of_threads_that_overlap_are_not_judged(run):
    result = run(
        MLP_AND_SCALER,
        """
        barrier, lock = threading.Barrier(2), threading.Lock()
        def work():
            for _ in range(8):
                with lock:  # torch aborts if two threads release the same `.grad` at once
                    optimizer.zero_grad()
                loss = model(x).square().mean()
                barrier.wait()
                loss.backward()
                barrier.wait()
                with lock:
                    optimizer.step()
                barrier.wait()
        threads = [threading.Thread(target=work) for _ in range(2)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
    """,
    )
    result.assert_quiet()


def test_gradients_that_are_cleared_early_are_not_excused_by_a_later_model(run):
    run("""
        def train(is_broken):
            model = nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for step, x in enumerate(torch.randn(26, 8, 4)):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                if is_broken and step >= 14:
                    model.zero_grad()  # <-
                optimizer.step()
        train(True), train(False)
    """).assert_blames("step-order")


@pytest.mark.parametrize("other", ["second.step()", "step < 11 and second.step()"])
def test_a_step_that_stops_is_blamed_and_not_the_clearing(run, other):
    finding = run(f"""
        body, head = nn.Linear(4, 4), nn.Linear(4, 1)
        first, second = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (body, head))
        for step in range(1, 31):
            first.zero_grad(), second.zero_grad()
            head(body(torch.randn(8, 4))).square().mean().backward()
            if step < 11:
                first.step()  # <-
            {other}
    """).assert_blames("step-order")
    assert ("since step 11" in finding.message, finding.count) == (True, 20)


@pytest.mark.parametrize(("when", "lasts"), [("step >= 24", True), ("step == 3", False)])
def test_clearing_that_enters_an_accumulation_late_and_stays(run, when, lasts):
    result = run(f"""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(30):
            for x in torch.randn(2, 8, 4):
                if {when}:
                    optimizer.zero_grad()  # <-
                model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    if lasts:
        result.assert_blames("step-order")
    else:
        result.assert_quiet()


@pytest.mark.parametrize(
    ("optimizer", "inside", "is_broken"),
    [("LBFGS", "pass", True), ("LBFGS", "optimizer.zero_grad()", False), ("Adam", "pass", False)],
)
def test_a_closure_that_is_called_again_must_clear_the_gradients(run, optimizer, inside, is_broken):
    result = run(f"""
        model, x = nn.Linear(4, 1), torch.randn(16, 4)
        optimizer = torch.optim.{optimizer}(model.parameters(), lr=0.01)
        def closure():
            {inside}
            loss = (model(x) - 1).square().mean()
            loss.backward()  # <-
            return loss
        for _ in range(3):
            optimizer.zero_grad()
            optimizer.step(closure)
    """)
    if is_broken:
        assert "inside the closure" in result.assert_blames("step-order").fix
    else:
        result.assert_quiet()
