"""A finding names the cause and not its symptom, and advises only what its evidence supports."""

import pytest
import torch.distributed as dist

MODEL = """
body, head = nn.Linear(4, 8), nn.Linear(8, 1)
model = nn.Sequential(body, nn.Tanh(), head)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("onset", [0, 3])
def test_a_cut_under_ddp_is_no_unused_layer(run, process_group, onset):
    result = run(f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 1)

            def forward(self, x, step):
                h = self.body(x)
                if step >= {onset}:
                    h = h.detach()  # <-
                return self.head(h)

        model = nn.parallel.DistributedDataParallel(Net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(8):
            optimizer.zero_grad()
            model(torch.randn(6, 4), step).sum().backward()
            optimizer.step()
    """)
    found = result.assert_blames("graph-cut")
    assert "DistributedDataParallel" in found.message
    assert "find_unused" not in found.fix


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


def test_a_write_to_a_view_drops_the_hook_that_a_backward_needs(run):
    program = """
        layer = nn.Linear(4, 6)
        h = layer(torch.randn(8, 4, requires_grad=True)).view(8, 2, 3)
        size = layer.weight.untyped_storage().nbytes()
        layer.weight.untyped_storage().resize_(0)
        h.register_hook(lambda gradient: layer.weight.untyped_storage().resize_(size) and None)
        {}  # <-
        try:
            h.sum().backward()
        finally:
            layer.weight.untyped_storage().resize_(size)
            layer.reset_parameters()
    """
    assert "hook" in run(program.format("h += 1")).assert_blames("graph-cut").message
    assert run(program.format("h = h + 1")).error is None


@pytest.mark.parametrize("onset", [0, 9])
def test_an_error_that_no_rule_knows_gets_its_forward_line_and_no_advice(run, onset):
    result = run(
        MODEL,
        f"""
        scale = torch.ones(8)
        for step in range(12):
            h = body(torch.randn(6, 4))
            h = h * scale  # <-
            loss = head(h.tanh()).sum()
            if step == {onset}:
                scale.data = torch.ones(3)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        """,
    )
    found = result.assert_blames("graph-cut")
    assert "must match the size" in found.message
    assert "not known" in found.fix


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


@pytest.mark.parametrize(
    "cut",
    ["h = h.detach() if frozen else h  # <-", "if frozen:\n    h = h.detach()  # <-"],
)
def test_a_cut_that_a_condition_switches_on_gets_no_edit(run, cut):
    step = "head(h).sum().backward()\noptimizer.step()"
    result = run(MODEL, "frozen = True\nh = body(torch.randn(6, 4))", cut, step)
    assert "`frozen`" in result.assert_blames("graph-cut").fix
    assert "suggested edit" not in str(result.trace)


def test_a_loop_that_calls_zero_grad_is_not_told_to_call_it(run):
    result = run(
        MODEL,
        """
        optimizer.zero_grad()
        for step in range(4):
            model(torch.randn(6, 4)).sum().backward()  # <-
            optimizer.step()
        """,
    )
    assert "does call zero_grad()" in result.assert_blames("step-order").fix


def test_a_gradient_with_a_graph_is_not_taken_for_unseen_code(run):
    result = run(
        MODEL,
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


def test_a_division_by_a_number_only_passes_a_nan_on(run):
    run(
        MODEL,
        """
        errors = model(torch.randn(6, 4)) * 0
        loss = errors.sum() / torch.zeros(())  # <-
        loss = loss / 2
        loss.backward()
        """,
    ).assert_blames("non-finite-gradient")


def test_the_advice_for_softmin_keeps_the_model_as_it_is(run):
    program = """
        distances, labels = nn.Linear(4, 3)(torch.randn(8, 4)), torch.randint(3, (8,))
        output = {}  # <-
        F.nll_loss(output, labels).backward()
    """
    broken = run(program.format("F.softmin(distances, 1)"))
    assert "log_softmax(-x)" in broken.assert_blames("loss-input").fix
    advised = run(program.format("F.log_softmax(-distances, 1)"))
    advised.assert_quiet()
    assert advised.names["output"].exp().allclose(broken.names["output"])
