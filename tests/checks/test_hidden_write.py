import pytest
from templates import LINEAR_AND_INPUT, SAVED_RESULT


@pytest.mark.parametrize("write", ["y.data.mul_(2)", "y.data[0] = 5", "y.data += 1"])
def test_a_write_through_data(run, write):
    run(LINEAR_AND_INPUT, SAVED_RESULT, f"{write}  # <-", "y.sum().backward()").assert_blames(
        "hidden-write"
    )


def test_new_data_under_a_saved_parameter(run):
    swap = "y = model(x) @ model.weight\nmodel.weight.data = model.weight.data * 2  # <-"
    run(LINEAR_AND_INPUT, swap, "y.sum().backward()").assert_blames("hidden-write")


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
    run(LINEAR_AND_INPUT, program, "y.sum().backward()").assert_quiet()


def test_gradcheck_puts_back_what_it_changes(run):
    x = "x = torch.randn(3, dtype=torch.double, requires_grad=True)"
    run(x, "assert torch.autograd.gradcheck(lambda x: x.exp() * x, [x])").assert_quiet()


@pytest.mark.parametrize("rows", [3, 30_000])
def test_a_write_through_numpy_points_at_the_save(run, rows):
    shared = f"a = np.ones(({rows}, 4), 'f')\ny = model(torch.from_numpy(a))  # <-\na += 1"
    run(LINEAR_AND_INPUT, shared, "y.sum().backward()").assert_blames("hidden-write")


def test_a_write_through_an_exported_array(run):
    export = "a = y.detach().numpy()\na[0] = 0"
    run(LINEAR_AND_INPUT, f"{SAVED_RESULT}  # <-", export, "y.sum().backward()").assert_blames(
        "hidden-write"
    )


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
    run(LINEAR_AND_INPUT, FUNCTION.format("return x.square_()")).assert_blames("hidden-write")
    run(LINEAR_AND_INPUT, FUNCTION.format("return x.clone().square_()")).assert_quiet()
    run(LINEAR_AND_INPUT, FUNCTION.format("ctx.mark_dirty(x); return x.relu_()")).assert_quiet()


CHECKPOINTED = """
    def block(x):
        y = model(x).exp()
        y += 1  # <-
        return {}
    checkpoint(block, x, use_reentrant=False).sum().backward()
"""


def test_a_write_under_checkpointing_counts_if_the_recompute_repeats_it(run):
    run(LINEAR_AND_INPUT, CHECKPOINTED.format("y.sin()")).assert_blames("hidden-write")
    run(LINEAR_AND_INPUT, CHECKPOINTED.format("y")).assert_quiet()


def test_a_write_under_offloading_counts_unless_the_hook_copies(run):
    program = "with {}:\n    y = model(x).exp()\ny += 1  # <-\ny.sum().backward()"
    run(LINEAR_AND_INPUT, program.format("torch.autograd.graph.save_on_cpu()")).assert_blames(
        "hidden-write"
    )
    copying = "torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t)"
    run(LINEAR_AND_INPUT, program.format(copying)).assert_quiet()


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
