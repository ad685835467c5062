"""unreachable-parameter, non-leaf-parameter, optimizer-mismatch and none-gradient."""

import pytest

NET = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.out = nn.Linear(4, 1)
            {init}
        def forward(self, x):
            {forward}
            return self.out(x)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
TRAIN = """
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
"""


def net(init="pass", forward="pass"):
    return NET.format(init=init, forward=forward)


def test_a_layer_that_is_never_called_points_at_its_definition(run):
    result = run(net("self.spare = nn.Linear(4, 4)  # <-"), TRAIN)
    assert result.assert_blames("unreachable-parameter").parameters == (
        "spare.weight",
        "spare.bias",
    )


def test_a_layer_defined_before_the_block_is_found_in_the_source(run):
    (finding,) = run(TRAIN, before=net("self.spare = nn.Linear(4, 4)")).alarms
    assert finding.location.source.strip() == "self.spare = nn.Linear(4, 4)"


def test_logging_a_layers_weights_is_no_call(run):
    result = run(
        net("self.spare = nn.Linear(4, 4)  # <-"), "size = model.spare.weight.norm()", TRAIN
    )
    assert "never called" in result.assert_blames("unreachable-parameter").message


def test_a_dropped_result_points_at_the_call(run):
    program = net("self.norm = nn.Sequential(nn.LayerNorm(4))", "self.norm(x)  # <-")
    assert "never reaches" in run(program, TRAIN).assert_blames("unreachable-parameter").message


def test_a_dropped_term_points_at_its_last_line(run):
    forward = "h = self.aux(x)\n            extra = h.square().mean()  # <-"
    run(net("self.aux = nn.Linear(4, 1)", forward), TRAIN).assert_blames("unreachable-parameter")


def test_a_layer_that_only_some_steps_use_is_quiet(run):
    forward = "self.calls += 1; x = self.rare(x) if self.calls == 2 else x"
    run(net("self.rare, self.calls = nn.Linear(4, 4), 0", forward), TRAIN).assert_quiet()


@pytest.mark.parametrize(
    ("init", "forward"),
    [
        ("self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in 'ab')", "x = self.experts[0](x)"),
        ("self.fixed = nn.Linear(4, 4).requires_grad_(False)", "x = self.fixed(x)"),
    ],
)
def test_an_idle_expert_and_a_frozen_layer_are_notes(run, init, forward):
    result = run(net(init, forward), TRAIN)
    result.assert_quiet()
    assert [note.kind for note in result.notes] == ["unreachable-parameter"]


def test_an_assigned_gradient_counts_as_reached(run):
    assign = "model(torch.randn(8, 4)).sum().backward(); model.spare.grad = torch.ones(2)"
    run(net("self.spare = nn.Parameter(torch.ones(2))"), assign, "optimizer.step()").assert_quiet()


@pytest.mark.parametrize(
    "gain",
    [
        "nn.Parameter(torch.ones(4).double()).float()",
        "nn.Parameter(torch.ones(4)) + 0.01",
        "torch.ones(4, requires_grad=True) + 0.01",
    ],
)
def test_a_module_holds_what_was_computed_from_the_leaf(run, gain):
    program = net(f"self.gain = {gain}  # <-", "x = x * self.gain")
    run(program, TRAIN).assert_blames("non-leaf-parameter")


def test_an_optimizer_refuses_a_non_leaf(run):
    program = "w = torch.randn(3, requires_grad=True) * 0.1  # <-\ntorch.optim.SGD([w], lr=0.1)"
    run(program).assert_blames("non-leaf-parameter")


def test_an_update_that_rebinds_the_leaf(run):
    run("""
        w = torch.randn(3, requires_grad=True)
        for _ in range(2):
            (w + 1).sum().backward()
            w = w - 0.1 * w.grad  # <-
    """).assert_blames("non-leaf-parameter")


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_computed_attributes_with_registered_leaves_are_quiet(run):
    init = "self.mid = nn.utils.weight_norm(nn.Linear(4, 4))"
    run(net(init, "x = self.last = self.mid(x)"), TRAIN).assert_quiet()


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
    run(net(init, forward), TRAIN).assert_blames("optimizer-mismatch")


def test_a_frozen_network_may_hide_in_a_list(run):
    hidden = "self.parts = [nn.Linear(4, 4).requires_grad_(False)]"
    run(net(hidden, "x = self.parts[0](x)"), TRAIN).assert_quiet()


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
    run(net(), f"{change}  # <-", TRAIN).assert_blames("optimizer-mismatch")
    rebuilt = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)"
    run(change, "del optimizer", rebuilt, TRAIN, before=net()).assert_quiet()


def test_a_layer_replaced_before_the_block(run):
    (finding,) = run(
        TRAIN, before=net() + "    model.out.bias = nn.Parameter(torch.ones(1))"
    ).alarms
    assert (finding.kind, finding.parameters) == ("optimizer-mismatch", ("out.bias",))


def test_an_optimizer_for_another_model(run):
    other = "optimizer = torch.optim.SGD(Net().parameters(), lr=0.1)  # <-"
    run("del optimizer", other, TRAIN, before=net()).assert_blames("optimizer-mismatch")


TWO_LAYERS = "model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))"
HEAD_ONLY = "optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)"


def test_a_layer_unfrozen_after_the_optimizer_was_built(run):
    freeze, thaw = "model[0].requires_grad_(False)", "model[0].requires_grad_(True)  # <-"
    run(TWO_LAYERS, freeze, HEAD_ONLY, thaw, TRAIN).assert_blames("optimizer-mismatch")
    add = "optimizer.add_param_group({'params': model[0].parameters()})"
    run(TWO_LAYERS, freeze, HEAD_ONLY, thaw, add, TRAIN).assert_quiet()


def test_a_layer_merely_left_out_is_a_note(run):
    result = run(TWO_LAYERS, HEAD_ONLY, TRAIN)
    result.assert_quiet()
    assert [note.parameters for note in result.notes] == [("0.weight", "0.bias")]


BACKWARD = "model(torch.randn(8, 4)).sum().backward()"


def test_the_reason_for_a_none_ranks_above_the_crash(run):
    crash = "for p in model.parameters():\n    p.grad.clamp_(-1, 1)  # <-"
    result = run(net("self.spare = nn.Linear(4, 4)  # <-"), BACKWARD, crash)
    result.assert_blames("unreachable-parameter", "none-gradient")
    assert result.alarms[1].parameters == ("spare.weight",)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("model.out.bias.grad.norm()  # <-", "no backward has run yet"),
        (f"{BACKWARD}\noptimizer.zero_grad()  # <-\nmodel.out.bias.grad.norm()", "cleared"),
        (f"x = torch.ones(4)\n{BACKWARD}\nx.grad * 2  # <-", "does not require grad"),
        ("y = model.out(torch.ones(4))  # <-\ny.sum().backward()\ny.grad.sum()", "only leaves"),
    ],
)
def test_each_reason_for_a_none(run, program, reason):
    assert reason in run(net(), program).assert_blames("none-gradient").message


def test_a_guarded_none_and_an_unrelated_crash_are_quiet(run):
    guarded = "ready = model.out.bias.grad is not None" + "\npass" * 9
    result = run(net(), guarded, "None.missing")
    assert isinstance(result.error, AttributeError)
    assert not result.alarms


def test_an_input_that_is_not_in_the_graph(run):
    program = "x = torch.ones(2, 4, requires_grad=True)\ny = model(x).sum()\npart = {}  # <-"
    ask = "torch.autograd.grad(y, part)"
    run(net(), program.format("x[:, 0]"), ask).assert_blames("none-gradient")
    run(net(), program.format("x"), ask).assert_quiet()


def test_a_cut_between_an_input_and_the_output_is_the_only_finding(run):
    program = """
        x = torch.ones(2, 4, requires_grad=True)
        y = model(x.detach()).sum()  # <-
        torch.autograd.grad(y, x)
    """
    run(net(), program).assert_blames("graph-cut")
