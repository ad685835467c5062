import pytest
from templates import LINEAR_AND_INPUT, SAVED_RESULT


@pytest.mark.parametrize(
    "write",
    [
        "y += 1",
        "y.mul_(2)",
        "y[0] = 0",
        "y.view(-1)[2:].add_(1)",
        "F.dropout(y, inplace=True)",
        "nn.ReLU(inplace=True)(y)",
        "y.detach().zero_()",
        "torch.add(x, x, out=y.detach())",
        "torch._foreach_add_([y], 1)",
    ],
)
def test_each_way_to_write_is_blamed(run, write):
    result = run(LINEAR_AND_INPUT, SAVED_RESULT, f"{write}  # <-", "y.sum().backward()")
    finding = result.assert_blames("inplace-conflict")
    assert [span.line for span in finding.spans if span.file == finding.location.file] == [3, 5]
    assert "at version 0" in finding.spans[0].label
    assert "now version 1" in finding.location.label


def test_a_write_to_what_nothing_saved_is_quiet(run):
    run(
        LINEAR_AND_INPUT, "y = model(x); y += 1; y.relu_(); y.sum().backward(); y.zero_()"
    ).assert_quiet()


def test_every_write_is_listed(run):
    writes = "for _ in range(3):\n    y += 1  # <-\ny[0].neg_()"
    finding = run(LINEAR_AND_INPUT, SAVED_RESULT, writes, "y.sum().backward()").assert_blames(
        "inplace-conflict"
    )
    assert finding.location.label == "overwritten here, 3 times: now version 4"
    assert [(span.line, span.label) for span in finding.spans[1:]] == [
        (6, "overwritten again here"),
        (7, "needed here"),
    ]


def test_all_conflicts_are_reported_not_only_the_first(run):
    result = run(
        LINEAR_AND_INPUT, SAVED_RESULT, "y += 1", "z = y.tanh()", "z *= 2", "z.sum().backward()"
    )
    assert sorted(finding.location.line for finding in result.alarms) == [4, 6]


def test_a_write_before_the_save_is_not_blamed(run):
    run(
        LINEAR_AND_INPUT,
        "a = torch.rand(3, 4).add_(1); b = model(x)",
        "y = a * b.sin() * b",
        "b.add_(1)  # <-",
        "y.sum().backward()",
    ).assert_blames("inplace-conflict")


@pytest.mark.parametrize(
    "save",
    ["y = model(x); y[0].mul_(w)", "(y,) = torch._foreach_mul([model(x)], [w.expand(3, 4)])"],
)
def test_a_save_that_its_node_does_not_show(run, save):
    result = run(LINEAR_AND_INPUT, "w = torch.rand(4)", save, "w += 1  # <-", "y.sum().backward()")
    result.assert_blames("inplace-conflict")


def test_a_result_saved_through_a_view(run):
    program = "y = model(x)\ny[0].relu_()\ny.mul_(2)  # <-\ny.sum().backward()"
    assert run(LINEAR_AND_INPUT, program).assert_blames("inplace-conflict").spans[0].line == 4


STALE = """
    deep = nn.Sequential(model, nn.Linear(4, 1))
    optimizer = torch.optim.Adam(deep.parameters(), {})
    first, second = deep(x).sum(), deep(x).sum()
    first.backward()
    optimizer.step()  # <-
    second.backward()
"""


def test_an_optimizer_step_between_forward_and_backward(run):
    finding = run(LINEAR_AND_INPUT, STALE.format("")).assert_blames("inplace-conflict")
    assert finding.parameters == ("1.weight",)
    assert "retain_graph" not in finding.fix


def test_a_fused_optimizer_step_between_forward_and_backward(run):
    result = run(LINEAR_AND_INPUT, STALE.format("fused=True"))
    result.assert_blames("inplace-conflict" if result.error else "hidden-write")


def test_an_unseen_write_points_at_the_save(run):
    unseen = "with torch.no_grad(), torch._C.DisableTorchFunction():\n    y += 1"
    run(LINEAR_AND_INPUT, f"{SAVED_RESULT}  # <-", unseen, "y.sum().backward()").assert_blames(
        "inplace-conflict"
    )


@pytest.mark.parametrize(
    "write", ["model.bias += 1", "model.bias[0] = 1", "model(x).chunk(2)[0].add_(1)"]
)
def test_a_write_that_torch_refuses(run, write):
    run(LINEAR_AND_INPUT, f"{write}  # <-").assert_blames("inplace-conflict")


def test_an_embedding_that_renormalises_a_saved_weight(run):
    result = run("""
        table = nn.Embedding(5, 4, max_norm=1.0)
        scores = torch.randn(3, 4, requires_grad=True) @ table.weight.t()
        rows = table(torch.tensor([1, 2]))  # <-
        (scores.sum() + rows.sum()).backward()
    """)
    assert "max_norm" in result.assert_blames("inplace-conflict").fix


def test_a_carried_value_whose_holder_is_not_found(run):
    result = run("""
        import contextvars
        cell = nn.Linear(4, 4)
        carried = contextvars.ContextVar("carried", default=torch.zeros(4, requires_grad=True))
        optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
        def forward():
            state = cell(carried.get()).tanh()
            carried.set(state)
            return state.sum()
        for _ in range(3):
            optimizer.zero_grad()
            forward().backward(retain_graph=True)
            optimizer.step()
    """)
    (finding,) = result.alarms
    assert finding.kind == "inplace-conflict"
    assert "detach `state`" in finding.fix
