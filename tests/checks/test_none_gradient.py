import pytest
from templates import LINEAR_AND_DATA, small_net

BACKWARD = "model(torch.randn(8, 4)).sum().backward()"


def test_the_reason_for_a_none_ranks_above_the_crash(run):
    crash = "for p in model.parameters():\n    p.grad.clamp_(-1, 1)  # <-"
    result = run(small_net("self.spare = nn.Linear(4, 4)  # <-"), BACKWARD, crash)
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
    assert reason in run(small_net(), program).assert_blames("none-gradient").message


def test_a_guarded_none_and_an_unrelated_crash_are_quiet(run):
    guarded = "ready = model.out.bias.grad is not None" + "\npass" * 9
    result = run(small_net(), guarded, "None.missing")
    assert isinstance(result.error, AttributeError)
    assert not result.alarms


def test_an_input_that_is_not_in_the_graph(run):
    program = "x = torch.ones(2, 4, requires_grad=True)\ny = model(x).sum()\npart = {}  # <-"
    ask = "torch.autograd.grad(y, part)"
    run(small_net(), program.format("x[:, 0]"), ask).assert_blames("none-gradient")
    run(small_net(), program.format("x"), ask).assert_quiet()


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("model.weight.grad.norm()  # <-", "no backward has run yet"),
        ("model(x).sum().backward()\nmodel.zero_grad()  # <-\nmodel.weight.grad.norm()", "cleared"),
        ("model.bias.requires_grad_(False)  # <-\nmodel(x).sum().backward()\nmodel.bias.grad.norm()", "frozen"),
        ("torch.autograd.grad(model(x).sum(), x)  # <-", "does not require grad"),
        ("h = model(x)\ng = h.detach()  # <-\ntorch.autograd.grad(h.sum(), g)", "does not require grad"),
    ],
)  # fmt: skip
def test_a_gradient_that_is_not_there(run, code, said):
    result = run(LINEAR_AND_DATA, code)
    assert result.error is not None
    assert said in result.assert_blames("none-gradient").message


def test_two_results_of_one_compiled_region(run):
    result = run("""
        first, second = nn.Linear(4, 3), nn.Linear(3, 4)

        @torch.compile(backend="aot_eager")
        def both(x):
            code = first(x).tanh()
            return code, second(code)

        code, rebuilt = both(torch.randn(6, 4))  # <-
        torch.autograd.grad(rebuilt.sum(), code)
    """)
    found = result.assert_blames("none-gradient")
    assert "`code`" in found.message
    assert "compile" in found.fix


def test_a_none_that_fails_on_a_later_line(run):
    result = run(
        LINEAR_AND_DATA,
        """
        model(x).sum().backward()
        gradient = x.grad  # <-
        gradient.norm()
    """,
    )
    assert "gradient.norm()" in result.assert_blames("none-gradient").spans[-1].source


def test_a_none_of_a_layer_that_only_an_earlier_step_used(run):
    result = run("""
        heads = nn.ModuleList(nn.Linear(4, 1) for _ in range(2))
        optimizer = torch.optim.SGD(heads.parameters(), lr=0.1)
        for step in range(4):
            optimizer.zero_grad()
            heads[step % 2](torch.randn(8, 4)).sum().backward()
            if step == 3: heads[0].weight.grad.norm()  # <-
            optimizer.step()
    """)
    assert "this step" in result.assert_blames("none-gradient").message
