"""`t.terms` and `t.memory`, against plain torch."""

import messages
import pytest
import torch

from graphscope._analysis.analysis import Analysis
from graphscope._record.intercept import compat
from graphscope._report.builders import parameters

HEADS = """
trunk, actor, critic = nn.Linear(4, 8), nn.Linear(8, 1), nn.Linear(8, 1)
parameters = [*trunk.parameters(), *actor.parameters(), *critic.parameters()]
optimizer = torch.optim.SGD(parameters, lr=0.1)
def losses():
    hidden = trunk(torch.randn(6, 4))
    return actor(hidden).square().mean(), critic(hidden).abs().mean(), trunk.weight.norm()
"""


@pytest.fixture(autouse=True)
def whatever_is_found(monkeypatch):
    monkeypatch.setattr(messages, "compare", lambda finding, update: None)


def trained(row):
    return {name.partition(".")[0] for name in row.trains}


def terms(result):
    assert result.error is None
    return {row.name: row.value for row in result.trace.terms}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("(a + 0.5 * b - c).backward()", {"a": "a", "0.5 * b": "0.5 * b", "-c": "-c"}),
        ("sum([a, b, 2 * c]).backward()", {"a": "a", "b": "b", "2 * c": "2 * c"}),
        ("torch.stack([a, b, c]).sum().backward()", {"a": "a", "b": "b", "c": "c"}),
        ("((a + b) / 4).backward()", {"0.25 * a": "a / 4", "0.25 * b": "b / 4"}),
        ("(-(a - b)).backward()", {"-a": "-a", "b": "b"}),
        ("(a + 0.1 * (b + c)).backward()", {"a": "a", "0.1 * b": "b / 10", "0.1 * c": "c / 10"}),
        (
            "(a + torch.stack((b, c)).mean()).backward()",
            {"a": "a", "0.5 * b": "b / 2", "0.5 * c": "c / 2"},
        ),
        (
            "(torch.tensor([2.0, 3.0]) * torch.stack([a, b])).sum().backward()",
            {"2 * a": "2 * a", "3 * b": "3 * b"},
        ),
        ("(3 + a).backward()", {"a": "a", "3": "3"}),
        ("(1 - a).backward()", {"-a": "-a", "1": "1"}),
        ("(a + b.detach()).backward()", {"a": "a", "b.detach()": "b"}),
        ("(a + b.item()).backward()", {"a": "a", "b.item()": "b"}),
        ("(a * b + c).backward()", {"a * b": "a * b", "c": "c"}),
        ("torch.add(a, b, alpha=2).backward()", {"mean": "a", "2 * mean": "2 * b"}),
        (
            "loss = a.clone(); loss += b; loss /= 2; loss.backward()",
            {"0.5 * loss": "a / 2", "0.5 * b": "b / 2"},
        ),
        ("loss = torch.zeros(1); loss += a; loss += b; loss.backward()", {"a": "a", "b": "b"}),
        ("loss = a.exp(); (loss / 4).backward()", {"0.25 * loss": "a.exp() / 4"}),
        ("loss = a.sin(); loss += b; loss.backward()", {"loss": "a.sin()", "b": "b"}),
        ("torch.amp.GradScaler('cpu').scale(a + b).backward()", {"a": "a", "b": "b"}),
        ("loss = a.exp(); torch.amp.GradScaler('cpu').scale(loss).backward()", {"loss": "a.exp()"}),
        ("named = {'x': a, 'y': b}; sum(named.values()).backward()", {"x": "a", "y": "b"}),
        ("loss = a + b; torch.autograd.grad(loss, parameters)", {"a": "a", "b": "b"}),
    ],
)
def test_each_addend_has_its_name_and_its_latest_value(run, code, expected):
    result = run(HEADS, f"for _ in range(2):\n    a, b, c = losses()\n    {code}")
    values = [torch.as_tensor(eval(each, result.names)).item() for each in expected.values()]
    assert list(terms(result).values()) == pytest.approx(values, rel=1e-5)
    if "alpha" not in code:
        assert list(terms(result)) == list(expected)


@pytest.mark.parametrize(
    ("loss", "reduce"),
    [
        ("(fit - 2 * kl).mean()", "mean"),
        ("(-(2 * kl - fit)).mean()", "mean"),
        ("(fit - 2 * kl).sum()", "sum"),
    ],
)
def test_terms_may_be_added_for_each_sample(run, loss, reduce):
    code = "hidden = trunk(torch.randn(6, 4))\nfit, kl = actor(hidden), critic(hidden)"
    result = run(HEADS, code, f"{loss}.backward(retain_graph=True)", probe=True)
    slopes = torch.autograd.grad(
        eval(f"fit.{reduce}()", result.names), result.names["parameters"][:4]
    )
    norm = torch.nn.utils.get_total_norm(slopes).item()
    assert next(row.norm for row in result.trace.terms if row.name == "fit") == pytest.approx(norm)
    fit, kl = (getattr(result.names[name], reduce)().item() for name in ("fit", "kl"))
    assert terms(result) == pytest.approx({"fit": fit, "-2 * kl": -2 * kl})


def test_a_term_lists_what_it_has_a_path_to(run):
    result = run(
        HEADS,
        """
        hidden = trunk(torch.randn(6, 4))
        value = critic(hidden.detach())
        policy_loss = (actor(hidden) * value).mean()
        value_loss = value.square().mean()
        (policy_loss + 0.5 * value_loss + 1).backward()
        """,
    )
    policy, value, constant = result.trace.terms
    assert trained(policy) == {"trunk", "actor", "critic"}
    assert (trained(value), constant.trains) == ({"critic"}, ())
    assert value.location.source.startswith("value_loss =")


def test_each_loss_of_a_gan_is_listed_once(run):
    result = run("""
        maker, judge = nn.Linear(2, 2), nn.Linear(2, 1)
        for _ in range(3):
            fake = maker(torch.randn(4, 2))
            real_loss = F.softplus(-judge(torch.randn(4, 2))).mean()
            fake_loss = F.softplus(judge(fake.detach())).mean()
            maker_loss = F.softplus(-judge(fake)).mean()
            for loss in (real_loss + fake_loss, maker_loss):
                loss.backward()
    """)
    names = ["real_loss", "fake_loss", "maker_loss"]
    assert terms(result) == {name: result.names[name].item() for name in names}
    assert [len(trained(row)) for row in result.trace.terms] == [1, 1, 2]


def test_what_a_loop_adds_is_one_term(run):
    result = run(
        HEADS,
        """
        loss, steps = 0, []
        for x in torch.randn(30, 6, 4):
            error = actor(trunk(x)).square().mean()
            loss = loss + error
            steps.append(error.item())
        l2 = sum(p.square().sum() for p in parameters)
        (loss + 0.01 * l2).backward()
        """,
    )
    expected = [sum(result.names["steps"]), 0.01 * result.names["l2"].item()]
    assert list(terms(result)) == ["sum of error", "0.01 * l2"]
    assert list(terms(result).values()) == pytest.approx(expected, rel=1e-5)


def test_a_loop_over_scalars_does_not_crowd_out_the_terms(run):
    result = run("""
        rate = nn.Parameter(torch.tensor(0.5))
        for _ in range(2):
            state = rate
            for _ in range(1100):
                state = torch.sin(0.9 * state + 0.1)
            fit = state.square()
            (fit + rate.abs()).backward()
    """)
    assert terms(result)["fit"] == result.names["fit"].item()
    assert terms(result)["rate.abs()"] == 0.5


def test_a_derivative_by_the_input_is_no_loss(run):
    result = run("""
        model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.randn(4, 2, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        penalty = slope.square().mean()
        penalty.backward()
    """)
    assert list(terms(result)) == ["penalty"]


def test_a_nan_does_not_spread_to_the_term_that_was_overwritten(run):
    result = run(HEADS, "a, b, c = losses()\na += b * math.nan\na.backward()")
    first, second = terms(result).values()
    assert first is None
    assert second != second


ORACLE = """
storages = {}
def pack(tensor):
    storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
    return tensor.detach()
with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
    loss = forward()
own = {id(p.untyped_storage()) for p in model.parameters()}
expected = sum(storage.nbytes() for key, storage in storages.items() if key not in own)
"""
MLP = "model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 16), nn.Tanh())\n"
MODELS = {
    "mlp": MLP + "forward = lambda: (model(torch.randn(5, 8)) * 0.5).square().sum()",
    "frozen": MLP + "model[2].requires_grad_(False); forward = lambda: model(torch.ones(8)).sum()",
    "convolution": """
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2))
        forward = lambda: model(torch.randn(2, 3, 8, 8)).mean()
    """,
    "transformer": """
        model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        forward = lambda: F.cross_entropy(model(torch.randn(3, 5, 16))[:, 0], torch.arange(3))
    """,
    "recurrence": """
        model = nn.GRUCell(4, 8)
        def forward():
            state = torch.zeros(2, 8)
            for x in torch.randn(70, 2, 4):
                state = model(x, state)
            return state.square().sum()
    """,
    "two loops": """
        model = nn.ModuleList([nn.RNNCell(4, 8), nn.Linear(8, 2)])
        def forward():
            states = [torch.zeros(2, 8)]
            for x in torch.randn(60, 2, 4):
                states.append(model[0](x, states[-1]))
            return sum(model[1](state).exp().sum() for state in reversed(states))
    """,
    "growing memory": """
        model = nn.Linear(4, 4)
        def forward():
            states = [torch.ones(4)]
            for _ in range(40):
                past = torch.stack(states)
                states.append((past @ model(states[-1])).softmax(0) @ past)
            return states[-1].sum()
    """,
    "write to a view": MLP + "def forward():\n    y = model[0](torch.ones(5, 8))\n"
    "    y[:2].mul_(torch.rand(2, 64))\n    return y.sum()",
    "checkpoint": MLP + "forward = lambda: checkpoint(model[1:], model[0](torch.ones(5, 8)), "
    "use_reentrant=False).square().sum()",
    "reentrant": MLP + "forward = lambda: checkpoint(model[1:], model[0](torch.ones(5, 8)), "
    "use_reentrant=True).square().sum()",
    "double scalars": MLP + "forward = lambda: (model(torch.ones(8)).sum().double().exp() * 2)",
    "autocast": MLP + "forward = torch.autocast('cpu')(lambda: model(torch.ones(5, 8)).sum())",
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_the_rows_add_up_to_what_torch_saves(run, model):
    if not compat.CAN_PACK and model in (MODELS["write to a view"], MODELS["checkpoint"]):
        pytest.skip("this torch does not show what these save")
    expected = run(model, ORACLE, traced=False).names["expected"]
    rows = run(model, "for _ in range(2): forward().backward()").trace.memory
    sizes = [row.bytes for row in rows]
    assert sum(sizes) == expected > 0
    assert sizes == sorted(sizes, reverse=True)


def test_a_storage_goes_to_the_first_line_and_module_that_saved_it(run):
    result = run(MLP, "y = model(torch.randn(5, 8))\n(y.exp() + y.sigmoid()).sum().backward()")
    found = [(row.location.line, row.module, row.bytes) for row in result.trace.memory]
    assert found == [(3, "1", 5 * 64 * 4), (4, "", 640), (3, "3", 320), (3, "0", 160)]
    saved = parameters.saved_by_module(Analysis(result.trace._session.recorder.facts))
    assert {module.name: size for module, size in saved.items()} == {"0": 160, "1": 1280, "3": 320}


def test_a_trained_tensor_counts_as_a_parameter(run):
    result = run("""
        weight = torch.randn(100, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        (weight[:10] * weight[10:20]).exp().sum().backward()
        optimizer.step()
    """)
    assert [row.bytes for row in result.trace.memory] == [40]


def test_a_forward_that_runs_out_of_memory_is_measured(run):
    result = run(
        MLP,
        """
        def forward(x):
            kept = [model(x) for _ in range(3)]
            return torch.empty(2**60, dtype=torch.uint8)
        model(torch.randn(1, 8)).sum().backward()
        forward(torch.randn(50, 8))
        """,
    )
    assert "allocate" in str(result.error)
    assert (result.trace.memory[0].module, result.trace.memory[0].bytes) == ("1", 3 * 50 * 64 * 4)


def test_a_backward_that_runs_out_of_memory_is_measured(run):
    result = run(
        MLP,
        """
        def fail(gradient):
            raise torch.OutOfMemoryError("out of memory")
        for rows in (1, 50):
            y = model(torch.randn(rows, 8))
            if rows > 1:
                y.register_hook(fail)
            y.sum().backward()
        """,
    )
    assert isinstance(result.error, torch.OutOfMemoryError)
    assert (result.trace.memory[0].module, result.trace.memory[0].bytes) == ("1", 50 * 64 * 4)


def test_a_tied_weight_has_torchs_name_and_counts_in_both_layers(run):
    result = run("""
        model = nn.Sequential(nn.Sequential(nn.Embedding(5, 4)), nn.Linear(4, 5, bias=False))
        model[1].weight = model[0][0].weight
        model(torch.arange(5)).square().mean().backward()
    """)
    ((name, weight),) = result.names["model"].named_parameters()
    assert [row.name.removeprefix("model.") for row in result.trace.parameters] == [name]
    assert [row.norm for row in result.trace.layers] == pytest.approx(
        [weight.grad.norm().item()] * 3
    )
