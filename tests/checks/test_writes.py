"""inplace-conflict and hidden-write."""

import pytest

MODEL = "model, x = nn.Linear(4, 4), torch.randn(3, 4)"
SAVED = "y = model(x).exp()"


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
    result = run(MODEL, SAVED, f"{write}  # <-", "y.sum().backward()")
    finding = result.assert_blames("inplace-conflict")
    assert [span.line for span in finding.spans if span.file == finding.location.file] == [3, 5]
    assert "at version 0" in finding.spans[0].label
    assert "now version 1" in finding.location.label


def test_a_write_to_what_nothing_saved_is_quiet(run):
    run(MODEL, "y = model(x); y += 1; y.relu_(); y.sum().backward(); y.zero_()").assert_quiet()


def test_every_write_is_listed(run):
    writes = "for _ in range(3):\n    y += 1  # <-\ny[0].neg_()"
    finding = run(MODEL, SAVED, writes, "y.sum().backward()").assert_blames("inplace-conflict")
    assert finding.location.label == "overwritten here, 3 times: now version 4"
    assert [(span.line, span.label) for span in finding.spans[1:]] == [
        (6, "overwritten again here"),
        (7, "needed here"),
    ]


def test_all_conflicts_are_reported_not_only_the_first(run):
    result = run(MODEL, SAVED, "y += 1", "z = y.tanh()", "z *= 2", "z.sum().backward()")
    assert sorted(finding.location.line for finding in result.alarms) == [4, 6]


def test_a_write_before_the_save_is_not_blamed(run):
    run(
        MODEL,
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
    result = run(MODEL, "w = torch.rand(4)", save, "w += 1  # <-", "y.sum().backward()")
    result.assert_blames("inplace-conflict")


def test_a_result_saved_through_a_view(run):
    program = "y = model(x)\ny[0].relu_()\ny.mul_(2)  # <-\ny.sum().backward()"
    assert run(MODEL, program).assert_blames("inplace-conflict").spans[0].line == 4


STALE = """
    deep = nn.Sequential(model, nn.Linear(4, 1))
    optimizer = torch.optim.Adam(deep.parameters(), {})
    first, second = deep(x).sum(), deep(x).sum()
    first.backward()
    optimizer.step()  # <-
    second.backward()
"""


def test_an_optimizer_step_between_forward_and_backward(run):
    finding = run(MODEL, STALE.format("")).assert_blames("inplace-conflict")
    assert finding.parameters == ("1.weight",)
    assert "retain_graph" not in finding.fix


def test_a_fused_optimizer_step_between_forward_and_backward(run):
    result = run(MODEL, STALE.format("fused=True"))
    result.assert_blames("inplace-conflict" if result.error else "hidden-write")


def test_an_unseen_write_points_at_the_save(run):
    unseen = "with torch.no_grad(), torch._C.DisableTorchFunction():\n    y += 1"
    run(MODEL, f"{SAVED}  # <-", unseen, "y.sum().backward()").assert_blames("inplace-conflict")


@pytest.mark.parametrize(
    "write", ["model.bias += 1", "model.bias[0] = 1", "model(x).chunk(2)[0].add_(1)"]
)
def test_a_write_that_torch_refuses(run, write):
    run(MODEL, f"{write}  # <-").assert_blames("inplace-conflict")


@pytest.mark.parametrize("write", ["y.data.mul_(2)", "y.data[0] = 5", "y.data += 1"])
def test_a_write_through_data(run, write):
    run(MODEL, SAVED, f"{write}  # <-", "y.sum().backward()").assert_blames("hidden-write")


def test_new_data_under_a_saved_parameter(run):
    swap = "y = model(x) @ model.weight\nmodel.weight.data = model.weight.data * 2  # <-"
    run(MODEL, swap, "y.sum().backward()").assert_blames("hidden-write")


@pytest.mark.parametrize(
    "program",
    [
        "y = model(x).exp(); y.data.clamp_(min=0)",
        "y = model(x); y.data.mul_(2)",
        "y = model(x[0]); x.data[1] = 0",
        "y = model(x).exp(); y.data.neg_(); y.data.neg_()",
        "y = nn.BatchNorm1d(4)(model(x))",
        "a = np.ones((3, 4), 'f'); y = model(torch.from_numpy(a)[0]); a[1] = 2",
        "a = np.ones((3, 4), 'f'); y = model(torch.tensor(a)); a += 1",
    ],
)
def test_writes_that_leave_what_was_saved_alone(run, program):
    run(MODEL, program, "y.sum().backward()").assert_quiet()


def test_gradcheck_puts_back_what_it_changes(run):
    x = "x = torch.randn(3, dtype=torch.double, requires_grad=True)"
    run(x, "assert torch.autograd.gradcheck(lambda x: x.exp() * x, [x])").assert_quiet()


@pytest.mark.parametrize("rows", [3, 30_000])
def test_a_write_through_numpy_points_at_the_save(run, rows):
    shared = f"a = np.ones(({rows}, 4), 'f')\ny = model(torch.from_numpy(a))  # <-\na += 1"
    run(MODEL, shared, "y.sum().backward()").assert_blames("hidden-write")


def test_a_write_through_an_exported_array(run):
    export = "a = y.detach().numpy()\na[0] = 0"
    run(MODEL, f"{SAVED}  # <-", export, "y.sum().backward()").assert_blames("hidden-write")


FUNCTION = """
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            {}  # <-
        @staticmethod
        def backward(ctx, gradient):
            return 2 * ctx.saved_tensors[0] * gradient
    Square.apply(model(x)).sum().backward()
"""


def test_a_function_that_overwrites_what_it_saved(run):
    run(MODEL, FUNCTION.format("return x.square_()")).assert_blames("hidden-write")
    run(MODEL, FUNCTION.format("return x.clone().square_()")).assert_quiet()
    run(MODEL, FUNCTION.format("ctx.mark_dirty(x); return x.relu_()")).assert_quiet()


CHECKPOINTED = """
    def block(x):
        y = model(x).exp()
        y += 1  # <-
        return {}
    checkpoint(block, x, use_reentrant=False).sum().backward()
"""


def test_a_write_under_checkpointing_counts_if_the_recompute_repeats_it(run):
    run(MODEL, CHECKPOINTED.format("y.sin()")).assert_blames("hidden-write")
    run(MODEL, CHECKPOINTED.format("y")).assert_quiet()


def test_a_write_under_offloading_counts_unless_the_hook_copies(run):
    program = "with {}:\n    y = model(x).exp()\ny += 1  # <-\ny.sum().backward()"
    run(MODEL, program.format("torch.autograd.graph.save_on_cpu()")).assert_blames("hidden-write")
    copying = "torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t)"
    run(MODEL, program.format(copying)).assert_quiet()


def test_a_write_through_numpy_to_one_element_of_a_large_tensor(run):
    (finding,) = run("""
        x = torch.from_numpy(array := np.ones((512, 256), "float32"))
        loss = nn.Linear(256, 1)(x).square().mean()
        array[77, 201] = 9
        loss.backward()
    """).alarms
    assert finding.kind == "hidden-write"


@pytest.mark.parametrize("step", [1, 13])
@pytest.mark.parametrize("batch", ["data[64:72]", "data[64:72, :4]", "data[::500, :4]"])
@pytest.mark.parametrize(("row", "is_saved"), [("{}", True), ("{} + 9", False)])
def test_a_write_through_numpy_to_a_small_batch_of_a_data_set(run, step, batch, row, is_saved):
    result = run(f"""
        data = torch.from_numpy(array := np.ones((4000, 8), "float32"))
        layer = nn.Linear({batch}.size(1), 1)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        for step in range(1, 15):
            array[:] = step  # between two steps, as a replay buffer is filled
            loss = layer({batch}).sum()  {"# <-" * is_saved}
            array[{row.format(500 if "::" in batch else 65)}, 3] += step == {step}
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """)
    result.assert_blames("hidden-write") if is_saved else result.assert_quiet()
