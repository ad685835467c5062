"""`values=True`. Each figure is checked against plain torch."""

import contextlib
import gc
import math
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import graphscope

OPERATIONS = {
    "tanh": lambda a, b: a.tanh(),
    "relu": lambda a, b: a.relu(),
    "mul": lambda a, b: a * b,
    "sub": lambda a, b: a - b,
    "matmul": lambda a, b: a @ b,
    "t": lambda a, b: a.t(),
    "softmax": lambda a, b: a.softmax(-1),
    "log": lambda a, b: a.log(),
    "div": lambda a, b: a / b,
    "add": lambda a, b: a + 1000,
    "detach": lambda a, b: a.detach(),
}
plans = st.lists(
    st.tuples(st.sampled_from(list(OPERATIONS)), st.integers(0, 9), st.integers(0, 9)),
    min_size=1,
    max_size=7,
)


def assert_summarises(stats, tensor):
    whole = tensor.detach().to_dense().double()
    finite = whole[whole.isfinite()]
    assert stats.zeros == pytest.approx((whole == 0).double().mean().item())
    assert stats.non_finite == pytest.approx(1 - len(finite) / whole.numel())
    if len(finite):
        deviation = finite.std() if len(finite) > 1 else 0
        expected = [finite.min(), finite.max(), finite.mean(), deviation, finite.norm()]
        found = [stats.min, stats.max, stats.mean, stats.std, stats.norm]
        round_off = 1e-6 * finite.abs().max().item()
        assert found == pytest.approx(list(map(float, expected)), rel=1e-4, abs=round_off)


def compute(plan, dtype, context):
    torch.manual_seed(0)
    values = [nn.Parameter(torch.randn(5, 5).to(dtype))]
    with context:
        for name, a, b in plan:
            values.append(OPERATIONS[name](values[a % len(values)], values[b % len(values)]))
            if values[-1].requires_grad and isinstance(context, contextlib.nullcontext):
                values[-1].retain_grad()
        (-torch.stack(values).mean()).backward()
    return values


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(plans, st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]))
def test_each_result_and_its_gradient_in_a_random_graph(plan, dtype):
    trace = graphscope.trace(show=False, values=True)
    bare, traced = compute(plan, dtype, contextlib.nullcontext()), compute(plan, dtype, trace)
    torch.testing.assert_close(traced[0].grad, bare[0].grad, rtol=0, atol=0, equal_nan=True)
    stack = next(node for node in trace.graph if node.name == "stack")
    assert [node.name for node in stack.inputs[1:]] == [name for name, _, _ in plan]
    for node, tensor in zip(stack.inputs, bare, strict=True):
        assert (node.shape, node.dtype) == ((5, 5), str(dtype).removeprefix("torch."))
        assert_summarises(node.value, tensor)
        if tensor.requires_grad:
            assert node.grad_fn == (tensor.grad_fn and type(tensor.grad_fn).__name__)
            assert_summarises(node.grad, tensor.grad)
        else:
            assert (node.grad, node.grad_fn) == (None, None)


@pytest.mark.slow
def test_each_module_of_a_transformers_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=40,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model, ids, outputs = transformers.LlamaForCausalLM(config), torch.randint(40, (2, 7)), {}
    with graphscope.trace(show=False, values=True) as trace:
        model(ids, labels=ids).loss.backward()

    def keep(module, args, output):
        if isinstance(output, torch.Tensor):
            outputs[module] = output
            output.retain_grad()

    model.zero_grad()
    with nn.modules.module.register_module_forward_hook(keep):
        model(ids, labels=ids).loss.backward()
    rows = {row.name: row for row in trace.layers}
    assert len(outputs) > 25
    for name, module in model.named_modules():
        if module in outputs:
            assert_summarises(rows[name].output, outputs[module])
            assert_summarises(trace.graph[name].grad, outputs[module].grad)
    for name, parameter in model.named_parameters():
        assert_summarises(trace.graph[name].value, parameter)
        assert_summarises(trace.graph[name].grad, parameter.grad)


def test_frozen_layers_and_those_that_share_a_line(run):
    result = run(
        """
        first, second, last = nn.Linear(4, 6).requires_grad_(False), nn.Linear(6, 3), nn.Linear(3, 1)
        x = torch.randn(8, 4)
        loss = -last(second(first(x))).abs().mean()
        loss.backward()
        """,
        values=True,
    )
    value, rows = result.names["x"], {row.name: row for row in result.trace.layers}
    for name in ("first", "second", "last"):
        assert_summarises(rows[name].output, value := result.names[name](value))
    assert str(result.trace.graph["loss"].value) == f"{result.names['loss'].item():.4g}"


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(1_100_003),  # more than one chunk
        lambda: torch.tensor([1e30, -1e30, 3e30]),
        lambda: torch.tensor([1e-30, 0, 3e-30]),
        lambda: torch.tensor([math.inf, math.nan, 2.0]),
        lambda: torch.eye(4).to_sparse(),
    ],
)
def test_awkward_values(make):
    weight = nn.Parameter(make())
    with graphscope.trace(show=False, values=True) as trace:
        copy = weight.clone()
        copy.sum().backward()
    assert_summarises(trace.graph["copy"].value, copy)


def test_a_scaler_is_taken_out_of_the_gradients():
    layer, scaler = nn.Linear(3, 2), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    with graphscope.trace(show=False, values=True) as trace:
        y = layer(torch.ones(3))
        scaler.scale(y.sum()).backward()
        scaler.step(optimizer)
    assert_summarises(trace.graph["y"].grad, torch.ones(2))


def test_no_tensor_is_kept():
    layer = nn.Linear(3, 2)
    with graphscope.trace(show=False, values=True):
        hidden = layer(torch.ones(3)).tanh()
        hidden.sum().backward()
        storage = weakref.ref(hidden.untyped_storage())
        del hidden
        gc.collect(0)
        assert storage() is None
