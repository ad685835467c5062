import pytest
from templates import (
    CROSS_ENTROPY,
    LATE_BESIDE_A_PENALTY,
    TWO_STEPS,
    assert_noted,
    scheduled_loop,
    small_net,
    wide_and_narrow_net,
)

TRAIN = """
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for x in torch.randn(3, 8, 4):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
"""
JOIN = """
    class Join(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.normalises = nn.LayerNorm(4), False  # <-
        def forward(self, x, y):
            return {}
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.join, self.norm = nn.Linear(4, 4), Join(), None
        def forward(self, x):
            x = self.join(x, self.inner(x))
            return self.norm(x) if self.norm is not None else x
    model = Net()
"""


@pytest.mark.parametrize("result", ["x + y", "x + y if self.norm is not None else y"])
def test_a_layer_that_its_own_module_never_uses_is_an_error(run, result):
    finding = run(JOIN.format(result), TRAIN).assert_blames("unreachable-parameter")
    assert finding.message.startswith("`join.norm` (LayerNorm) is never called")


def test_a_layer_on_a_branch_that_was_not_taken_is_a_note(run):
    result = run(JOIN.format("self.norm(x + y) if self.normalises else x + y"), TRAIN)
    assert (result.trace.verdict, len(result.notes)) == ("clean", 1)
    assert "its branch was not taken" in " ".join(str(result.trace).split())
    assert not run(JOIN.format("self.norm(x + y)"), TRAIN).trace.findings


ADAPTED = """
    class LowRank(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.is_merged = nn.Linear(4, 4).requires_grad_(False), False
            self.down, self.up = nn.Linear(4, 2), nn.Linear(2, 4)
        def forward(self, x):
            return self.base(x) if self.is_merged else self.base(x) + self.up(self.down(x))
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.project, self.head = LowRank(), nn.Linear(4, 1)
        def forward(self, x):
            return self.head({})  # <-
    model = Net()
"""


def test_reading_a_weight_bypasses_its_adapter(run):
    bypass = "F.linear(x, self.project.base.weight)"
    finding = run(ADAPTED.format(bypass), TRAIN).assert_blames("unreachable-parameter")
    assert "reads one of its weights directly" in finding.message
    run(ADAPTED.format("self.project(x)"), TRAIN).assert_quiet()
    run(ADAPTED.format(f"self.project(x) + {bypass}"), TRAIN).assert_quiet()


def test_a_layer_that_is_never_called_points_at_its_definition(run):
    result = run(small_net("self.spare = nn.Linear(4, 4)  # <-"), TWO_STEPS)
    assert result.assert_blames("unreachable-parameter").parameters == (
        "spare.weight",
        "spare.bias",
    )


def test_a_layer_defined_before_the_block_is_found_in_the_source(run):
    (finding,) = run(TWO_STEPS, before=small_net("self.spare = nn.Linear(4, 4)")).alarms
    assert finding.location.source.strip() == "self.spare = nn.Linear(4, 4)"


def test_logging_a_layers_weights_is_no_call(run):
    result = run(
        small_net("self.spare = nn.Linear(4, 4)  # <-"),
        "size = model.spare.weight.norm()",
        TWO_STEPS,
    )
    assert "never called" in result.assert_blames("unreachable-parameter").message


def test_a_dropped_result_points_at_the_call(run):
    program = small_net("self.norm = nn.Sequential(nn.LayerNorm(4))", "self.norm(x)  # <-")
    assert "never reaches" in run(program, TWO_STEPS).assert_blames("unreachable-parameter").message


def test_a_dropped_term_points_at_its_last_line(run):
    forward = "h = self.aux(x)\n            extra = h.square().mean()  # <-"
    run(small_net("self.aux = nn.Linear(4, 1)", forward), TWO_STEPS).assert_blames(
        "unreachable-parameter"
    )


def test_a_layer_that_only_some_steps_use_is_quiet(run):
    forward = "self.calls += 1; x = self.rare(x) if self.calls == 2 else x"
    run(small_net("self.rare, self.calls = nn.Linear(4, 4), 0", forward), TWO_STEPS).assert_quiet()


@pytest.mark.parametrize(
    ("init", "forward"),
    [
        ("self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in 'ab')", "x = self.experts[0](x)"),
        ("self.fixed = nn.Linear(4, 4).requires_grad_(False)", "x = self.fixed(x)"),
    ],
)
def test_an_idle_expert_and_a_frozen_layer_are_notes(run, init, forward):
    result = run(small_net(init, forward), TWO_STEPS)
    result.assert_quiet()
    assert [note.kind for note in result.notes] == ["unreachable-parameter"]


def test_an_assigned_gradient_counts_as_reached(run):
    assign = "model(torch.randn(8, 4)).sum().backward(); model.spare.grad = torch.ones(2)"
    run(
        small_net("self.spare = nn.Parameter(torch.ones(2))"), assign, "optimizer.step()"
    ).assert_quiet()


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


def test_a_penalty_hides_a_layer_that_is_never_called(train_classifier):
    setup = (
        "spare = nn.Linear(8, 8)  # <-\noptimizer.add_param_group({'params': spare.parameters()})"
    )
    penalty = "spare.weight.square().sum() + spare.bias.square().sum()"
    train_classifier(f"loss = {CROSS_ENTROPY} + {penalty}", setup).assert_blames(
        "unreachable-parameter"
    )
    train_classifier(f"h = spare(h)\nloss = {CROSS_ENTROPY} + {penalty}", setup).assert_quiet()


def test_a_codebook_is_not_blamed_on_its_argmax(train_classifier):
    setup = "book = nn.Parameter(torch.randn(9, 8))\noptimizer.add_param_group({'params': [book]})"
    body = """
nearest = book[torch.cdist(h, book).argmin(1)]
passed = h + (nearest - h).detach()
anchor = {}  # <-
loss = F.cross_entropy(head(passed), y) + F.mse_loss(anchor, h)
"""
    train_classifier(body.format("passed.detach()"), setup).assert_blames("unreachable-parameter")
    train_classifier(body.format("nearest"), setup).assert_quiet()


@pytest.mark.parametrize("folder", ["", "site-packages"])
def test_an_optional_branch_is_a_note_wherever_its_file_lies(run, tmp_path, folder):
    def library(forward):
        path = tmp_path / folder / f"lib{len(forward)}.py"
        path.parent.mkdir(exist_ok=True)
        lines = wide_and_narrow_net(forward).replace("\n        ", "\n")
        path.write_text(f"from torch import nn\n{lines}")
        return f"import runpy; model = runpy.run_path({str(path)!r})['model']"

    optional = library("return self.wide(x) if extra is None else self.narrow(extra)")
    assert_noted(run(optional, scheduled_loop()), "unreachable-parameter")
    assert [f.kind for f in run(library("return self.wide(x)"), scheduled_loop()).alarms] == [
        "unreachable-parameter"
    ]


TWO_OUTPUTS = """
    import collections
    Outputs = collections.namedtuple("Outputs", "logits aux")
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head, self.side = nn.Linear(4, 8), nn.Linear(8, 1), nn.Linear(8, 1)
        def both(self, x):
            h = self.body(x).tanh()
            aux = self.side(h)  # <-
            return self.head(h), aux
        def forward(self, x):
            return Outputs(*self.both(x))
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(3, 8, 4):
        {}
        optimizer.zero_grad()
        y.square().mean().backward()
        optimizer.step()
"""


def test_an_output_that_the_caller_does_not_pick_is_a_note(run):
    result = run(TWO_OUTPUTS.format("y = model(x).logits"))
    result.assert_quiet()
    assert [note.parameters for note in result.notes] == [("side.weight", "side.bias")]


def test_one_that_it_names_and_forgets_is_an_alarm(run):
    run(TWO_OUTPUTS.format("y, aux = model(x)")).assert_blames("unreachable-parameter")


def test_an_optional_branch_is_an_alarm_if_its_missing_gradient_crashes_the_program(run):
    forward = "return self.wide(x).mean(1, True) + (0 if extra is None else self.narrow(extra))"
    net = wide_and_narrow_net(forward)
    assert_noted(run(net, scheduled_loop()), "unreachable-parameter")
    result = run(net, scheduled_loop(), "norms = [p.grad.norm() for p in model.parameters()]")
    assert result.alarms[0].kind == "unreachable-parameter"
    assert result.alarms[0].parameters == ("narrow.weight", "narrow.bias")


def test_a_bare_parameter_that_is_never_used(run):
    result = run(small_net("self.gain = nn.Parameter(torch.ones(4, 4))  # <-"), TWO_STEPS)
    assert "never used" in result.assert_blames("unreachable-parameter").message


def test_a_layer_that_keeps_ddp_from_finishing_its_reduction(run, process_group):
    net = small_net("self.spare = nn.Linear(4, 4)  # <-")
    result = run(net, "model = nn.parallel.DistributedDataParallel(model)", TWO_STEPS)
    assert "find_unused_parameters=True" in result.assert_blames("unreachable-parameter").fix


def test_an_output_that_is_returned_as_a_field_is_a_note(run):
    result = run(
        """
        import types
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.wide, self.pooler = nn.Linear(8, 64), nn.Linear(8, 2)
            def forward(self, x):
                pooled = self.pooler(x)
                return types.SimpleNamespace(hidden=self.wide(x), pooled=pooled)
        model = Net()
    """,
        scheduled_loop().replace("model(x)", "model(x).hidden"),
    )
    assert_noted(result, "unreachable-parameter")


def test_a_bare_parameter_that_is_only_used_under_no_grad(run):
    net = small_net(
        "self.gain = nn.Parameter(torch.ones(4, 4))  # <-",
        "with torch.no_grad(): self.size = (x @ self.gain).norm()",
    )
    assert run(net, TWO_STEPS).assert_blames("unreachable-parameter").parameters == ("gain",)


def test_a_layer_that_drops_out_while_a_penalty_still_reaches_it(run):
    def train(condition):
        return run(LATE_BESIDE_A_PENALTY.format(forward=f"h = x if {condition} else body(x)"))

    assert train("step >= 21").assert_blames("unreachable-parameter").count == 20
    train("False").assert_quiet()
    train("step % 10 not in (1, 2)").assert_quiet()
