"""torch.compile and TorchScript stay unchanged, and what they hide is stated."""

import pytest
import torch

import graphscope

pytestmark = pytest.mark.filterwarnings("ignore")

TRAIN = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 1)
        def forward(self, x):
            h = F.dropout(self.first(x)).tanh()
            {middle}
            return self.last(h)
    net = Net()
    optimizer = torch.optim.Adam(net.parameters())
    model, step = {wrap}, {step}
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        step()
    result = [p.tolist() for p in net.parameters()]
"""


def both(run, program):
    torch.compiler.reset()
    bare = run(program, traced=False)
    torch.compiler.reset()
    traced = run(program)
    assert (repr(traced.error), traced.names.get("result")) == (
        repr(bare.error),
        bare.names["result"],
    )
    return traced


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize(
    ("options", "middle"),
    [("fullgraph=True", "pass"), ("fullgraph=False", "torch._dynamo.graph_break()")],
)
def test_a_compiled_model(run, backend, options, middle):
    wrap = f"torch.compile(net, backend={backend!r}, {options})"
    result = both(run, TRAIN.format(middle=middle, wrap=wrap, step="optimizer.step"))
    result.assert_quiet()
    assert any(
        "torch.compile ran `net` (Net)" in gap and "eager=True" in gap for gap in result.trace.gaps
    )
    assert result.trace.parameters[0].name == "first.weight"


def test_a_compiled_function_and_a_compiled_step(run):
    wrap = "torch.compile(lambda x: net(x), backend='aot_eager', fullgraph=True)"
    step = "torch.compile(lambda: (optimizer.step(), optimizer.zero_grad()), backend='eager')"
    result = both(run, TRAIN.format(middle="pass", wrap=wrap, step=step))
    result.assert_quiet()
    assert any("the code whose result is used at train1.py:" in gap for gap in result.trace.gaps)


def test_a_cut_inside_compiled_code_is_noticed_and_not_guessed_at(run):
    wrap = "torch.compile(net, backend='aot_eager')"
    result = both(run, TRAIN.format(middle="h = h.detach()", wrap=wrap, step="optimizer.step"))
    (finding,) = result.alarms
    assert (finding.severity, finding.parameters) == ("warning", ("first.weight", "first.bias")), (
        finding
    )
    assert "never called" not in finding.message


def test_a_compiled_transformer_in_eval(run):
    both(run, """
        layer = nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()
        with torch.no_grad():
            result = torch.compile(layer, backend="eager", fullgraph=True)(torch.randn(2, 5, 16)).tolist()
    """).assert_quiet()  # fmt: skip


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model(run):
    wrap = "torch.jit.trace(net, torch.randn(8, 4), check_trace=False)"
    for each in (wrap, "nn.Sequential(torch.jit.script(net.first), net.last)"):
        result = both(run, TRAIN.format(middle="pass", wrap=each, step="optimizer.step"))
        result.assert_quiet()
        assert any("PYTORCH_JIT=0" in gap for gap in result.trace.gaps)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripting_and_tracing_inside_the_block_give_the_same_graphs(run):
    program = """
        scripted = torch.jit.script(nn.TransformerEncoderLayer(8, 2, 8))
        traced = torch.jit.trace(nn.Sequential(nn.Linear(2, 2), nn.Softmax(-1)), torch.ones(2))
        result = [[node.kind() for node in m.inlined_graph.nodes()] for m in (scripted, traced)]
    """
    both(run, program).assert_quiet()


@pytest.mark.parametrize("middle", ["h = h.detach()  # <-", "pass"])
def test_eager_sees_inside_and_compiles_again_afterwards(run, middle):
    wrap = "torch.compile(net, backend='aot_eager')"
    result = run(TRAIN.format(middle=middle, wrap=wrap, step="optimizer.step"), eager=True)
    result.assert_quiet() if middle == "pass" else result.assert_blames("graph-cut")
    assert result.trace.gaps == ()
    assert "Compiled" in result.names["model"](torch.ones(1, 4)).grad_fn.name()


def test_a_new_trace_does_not_compile_again():
    torch.compiler.reset()
    graphs = []
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    for _ in range(12):  # torch gives up at 8
        with graphscope.trace(show=False):
            compiled(torch.ones(2)).sum().backward()
    assert len(graphs) == 1
