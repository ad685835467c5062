import pytest
from facts import Training
from templates import PLAIN_SGD, alarms_of


@pytest.mark.parametrize(
    "setup",
    [
        "optimizer = torch.optim.SGD(parameters, lr=0)  # <-",
        "optimizer = torch.optim.Adam(parameters, lr=1e-30)  # <-",
    ],
)
def test_an_optimizer_that_moves_nothing(train_two_layers, setup):
    assert len(train_two_layers(setup=setup).assert_blames("stalled-update").parameters) == 4


def test_a_rate_that_is_set_to_zero_midway(train_two_layers):
    update = "optimizer.step()\nif step == 4: optimizer.param_groups[0]['lr'] = 0.0  # <-"
    assert "since step 5" in train_two_layers(update=update).assert_blames("stalled-update").message


def test_a_warm_up_from_zero(train_two_layers):
    setup = f"{PLAIN_SGD}\nwarm = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: n / 10)"
    train_two_layers(update="optimizer.step(); warm.step()", setup=setup).assert_quiet()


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


def test_an_update_that_is_undone(train_two_layers):
    setup = f"{PLAIN_SGD}\nsaved = copy.deepcopy(first.state_dict())"
    update = "optimizer.step()\nfirst.load_state_dict(saved)  # <-"
    train_two_layers(update=update, setup=setup).assert_blames("stalled-update")


STILL = """
    class Own(torch.optim.Optimizer):
        steps = 0
        @torch.no_grad()
        def step(self):
            self.steps += 1
            for p in self.param_groups[0]["params"]:
                {}
    model = nn.Linear(64, 64).to(torch.{})
    nn.init.uniform_(model.weight, 0.5, 1)
    optimizer = Own(model.parameters(), dict(lr=1e-4))
    for x in torch.randn({}, 8, 64).to(model.weight.dtype):
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
"""


def test_an_optimizer_that_waits(run):
    waits = "p -= 1e-4 * p.grad.sign() * (self.steps > {})"
    early = run(STILL.format(waits.format(4), "float32", 3))
    assert (early.alarms, early.trace.verdict) == ([], "inconclusive")
    assert run(STILL.format(waits.format(99), "float32", 8)).alarms


def test_an_optimizer_that_rounds_at_random(run):
    at_random = "p -= p.grad.sign() * 2**-8 * (torch.rand(p.shape) < 1e-4 * 2**8)"
    run(STILL.format(at_random, "bfloat16", 8)).assert_quiet()
    assert run(STILL.format("p -= 1e-4 * p.grad.sign()", "bfloat16", 8)).alarms


def test_one_step_at_a_rate_of_zero_may_be_a_warm_up():
    training = Training("a").steps(1, rate=0, a=1)
    assert training.diagnosis().verdict == "inconclusive"
    assert alarms_of(training.steps(1, rate=0, a=1)) == [("stalled-update", 1, ("a",))]
