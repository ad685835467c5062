"""`t.memory`, against plain torch."""

import pytest
import torch

from graphscope._analysis.analysis import Analysis
from graphscope._record.intercept import compat
from graphscope._report.builders import parameters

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
