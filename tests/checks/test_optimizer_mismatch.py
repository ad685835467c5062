import pytest
from templates import BODY_AND_HEAD, TWO_STEPS, small_net


@pytest.mark.parametrize(
    ("init", "forward"),
    [
        ("self.parts = [nn.Linear(4, 4)]  # <-", "x = self.parts[0](x)"),
        ("self.parts = {'a': nn.Linear(4, 4)}  # <-", "x = self.parts['a'](x)"),
        ("self.gains = [nn.Parameter(torch.ones(4))]  # <-", "x = x * self.gains[0]"),
        ("self.gain = torch.ones(4, requires_grad=True)  # <-", "x = x * self.gain"),
        ("pass", "x = nn.Linear(4, 4)(x)  # <-"),
    ],
)
def test_what_parameters_does_not_find(run, init, forward):
    run(small_net(init, forward), TWO_STEPS).assert_blames("optimizer-mismatch")


def test_a_frozen_network_may_hide_in_a_list(run):
    hidden = "self.parts = [nn.Linear(4, 4).requires_grad_(False)]"
    run(small_net(hidden, "x = self.parts[0](x)"), TWO_STEPS).assert_quiet()


@pytest.mark.parametrize(
    "change",
    [
        "model = copy.deepcopy(model)",
        "model.out = nn.Linear(4, 2)",
        "model.out.weight = nn.Parameter(torch.ones(1, 4))",
        "model.out = nn.Sequential(nn.Linear(4, 4), model.out)",
    ],
)
def test_a_change_after_the_optimizer_was_built(run, change):
    run(small_net(), f"{change}  # <-", TWO_STEPS).assert_blames("optimizer-mismatch")
    rebuilt = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)"
    run(change, "del optimizer", rebuilt, TWO_STEPS, before=small_net()).assert_quiet()


def test_a_layer_replaced_before_the_block(run):
    (finding,) = run(
        TWO_STEPS, before=small_net() + "    model.out.bias = nn.Parameter(torch.ones(1))"
    ).alarms
    assert (finding.kind, finding.parameters) == ("optimizer-mismatch", ("out.bias",))


def test_an_optimizer_for_another_model(run):
    other = "optimizer = torch.optim.SGD(Net().parameters(), lr=0.1)  # <-"
    run("del optimizer", other, TWO_STEPS, before=small_net()).assert_blames("optimizer-mismatch")


TWO_LAYERS = "model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))"
HEAD_ONLY = "optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)"


def test_a_layer_unfrozen_after_the_optimizer_was_built(run):
    freeze, thaw = "model[0].requires_grad_(False)", "model[0].requires_grad_(True)  # <-"
    run(TWO_LAYERS, freeze, HEAD_ONLY, thaw, TWO_STEPS).assert_blames("optimizer-mismatch")
    add = "optimizer.add_param_group({'params': model[0].parameters()})"
    run(TWO_LAYERS, freeze, HEAD_ONLY, thaw, add, TWO_STEPS).assert_quiet()


def test_a_layer_merely_left_out_is_a_note(run):
    result = run(TWO_LAYERS, HEAD_ONLY, TWO_STEPS)
    result.assert_quiet()
    assert [note.parameters for note in result.notes] == [("0.weight", "0.bias")]


def test_a_parameter_that_is_listed_twice(train_two_layers):
    setup = "optimizer = torch.optim.SGD([*parameters, *first.parameters()], lr=0.05)  # <-"
    assert "twice" in train_two_layers(setup=setup).assert_blames("optimizer-mismatch").message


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


SHARDED = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
mesh = init_device_mesh("cpu", (1,))
"""


@pytest.mark.parametrize("reshards", [False, True])
def test_an_optimizer_that_holds_gathered_weights(run, process_group, reshards):
    result = run(
        SHARDED,
        f"""
        model = fully_shard(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)), mesh=mesh)
        with torch.no_grad():
            model(torch.randn(6, 4))
        {"model.reshard()" * reshards}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # <-
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(6, 4)).square().mean().backward()
            optimizer.step()
        """,
    )
    if reshards:
        result.assert_quiet()
    else:
        assert "zero_grad" not in result.assert_blames("optimizer-mismatch").fix


def test_a_target_is_not_accused_beside_the_real_fault(run):
    run("""
        critic, value = nn.Linear(3, 1), nn.Linear(3, 1)
        optimizer = torch.optim.Adam([*critic.parameters(), *value.parameters()], lr=0.01)
        trained = copy.deepcopy(critic)  # <-
        for x in torch.randn(3, 8, 3):
            target = value(x).detach()
            loss = F.mse_loss(trained(x), target) + F.mse_loss(value(x), x[:, :1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """).assert_blames("optimizer-mismatch")


def test_a_gradient_with_a_graph_is_not_taken_for_unseen_code(run):
    result = run(
        BODY_AND_HEAD,
        """
        weights = list(model.parameters())
        gradients = lambda: [each.grad for each in weights]
        import warnings
        with warnings.catch_warnings(action="ignore"):
            model(torch.randn(6, 4)).square().mean().backward(create_graph=True)
        torch.autograd.grad(gradients(), weights, [torch.ones_like(each) for each in weights])
        optimizer.step()
        """,
    )
    assert not result.trace.gaps


def test_an_optimizer_that_holds_clones(run):
    program = """
        model = nn.Linear(4, 2)
        held = [{} for p in model.parameters()]
        optimizer = torch.optim.SGD(held, lr=0.1)  # <-
        for x in torch.randn(4, 8, 4):
            for p, g in zip(held, torch.autograd.grad(model(x).square().mean(), [*model.parameters()])):
                p.grad = g
            optimizer.step()
            {}
    """
    run(program.format("p.detach().clone()", "")).assert_blames("optimizer-mismatch")
    run(program.format("p", "")).assert_quiet()
    back = "model.load_state_dict(dict(zip(['weight', 'bias'], held)))"
    run(program.format("p.detach().clone()", back)).assert_quiet()


CHANGED_MIDWAY = """
    def build():
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1){built}
    for step in range({steps}):
        if step == 8:
            {change}
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize("steps", [9, 14])
@pytest.mark.parametrize(
    ("change", "built"),
    [
        ("model = copy.deepcopy(model)  # <-", ""),
        ("best = copy.deepcopy(model); model = copy.deepcopy(best)  # <-", ""),
        ("model[2] = copy.deepcopy(model[2])  # <-", ""),
        ("model[2] = nn.Linear(4, 1)  # <-", ""),
        ("model.append(nn.Linear(1, 1))  # <-", ""),
        ("model = build()", "  # <-"),
    ],
)
def test_a_change_midway_counts_only_the_steps_after_it(run, change, built, steps):
    broken = run(CHANGED_MIDWAY.format(change=change, built=built, steps=steps))
    assert broken.assert_blames("optimizer-mismatch").count == steps - 8
    fixed = f"{change[:-6] if not built else change}; optimizer = sgd(model.parameters(), lr=0.1)"
    run(
        "sgd = torch.optim.SGD", CHANGED_MIDWAY.format(change=fixed, built="", steps=steps)
    ).assert_quiet()


def test_the_count_includes_the_steps_that_every_leaves_out(run):
    program = CHANGED_MIDWAY.format(change="model[2] = nn.Linear(4, 1)  # <-", built="", steps=60)
    assert run(program, every=25).assert_blames("optimizer-mismatch").count == 52


def test_a_copy_that_is_differentiated_beside_the_original_is_quiet(run):
    change = "copy.deepcopy(model)(torch.randn(8, 4)).sum().backward()"
    run(CHANGED_MIDWAY.format(change=change, built="", steps=14)).assert_quiet()


@pytest.mark.parametrize("last", [2, 12])
def test_the_optimizer_of_the_next_model_is_not_a_rebuilt_one(run, last):
    program = f"""
        def train(last):
            model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for step in range(12):
                optimizer.zero_grad()
                model(torch.randn(8, 4)).square().mean().backward()
                if step < last:
                    optimizer.step()
        train({last}), train(12)
    """
    assert [finding.kind for finding in run(program).alarms] == ["step-order"] * (last < 12)


def test_a_copy_that_hands_its_gradients_to_the_original_from_some_step_on_is_quiet(run):
    run("""
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(14):
            optimizer.zero_grad()
            fast = copy.deepcopy(model) if step >= 6 else model
            fast(torch.randn(8, 4)).square().mean().backward()
            for original, copied in zip(model.parameters(), fast.parameters()):
                original.grad = copied.grad
            optimizer.step()
    """).assert_quiet()
