"""In `t.graph` a name means the tensor that the variable holds. Untraced torch is the oracle."""

import pytest

SETUP = """
    w, x = nn.Parameter(torch.randn(4, 6)), torch.randn(2, 4, 6)
    lstm, attention = nn.LSTM(6, 6), nn.MultiheadAttention(6, 2, batch_first=True)
    def pair(h):
        first = h.sin()
        return first, h.cos() * 2
    class Block(nn.Linear):
        def forward(self, h):
            out = super().forward(h)
            self.penalty = out.square().mean()
            return out
    block = Block(6, 3)
"""
ASSIGNMENTS = {
    "a, b = w.max(1)": "ab",
    "a, b = w.topk(2)": "ab",
    "for k in (1, 2, 3):\n    a, b = w.topk(k)": "ab",
    "a, _ = w.sort(); b = w.min(0).indices; c = w.min(1)[0]": "abc",
    "b, a = torch.linalg.slogdet(w[:, :4])": "ab",
    "a, *_, b = w.chunk(4)": "ab",
    "a, b = w * 2, w.exp()": "ab",
    "a = w.tanh() if len(w) else w": "a",
    "a, (b, c) = lstm(x)": "abc",
    "a, b = attention(x, x, x)": "ab",
    "a = w * 3; a.relu_()": "a",
    "a = w * 3; F.relu(a, inplace=True)": "a",
    "a = w * 3; a[0] = 7": "a",
    "a = w * 3; b = a.add_(1); b.mul_(2)": "ab",
    "a = w * 3; b = a; a = w * 5; b.relu_()": "a",
    "a = w * 3; a, b = pair(a)": "ab",
    "a = block(w)": "a",
    "for _ in range(3):\n    a = (a if _ else w) * 2": "a",
}


@pytest.mark.parametrize("statement", ASSIGNMENTS)
def test_a_name_has_the_values_of_its_variable(run, statement):
    names = ASSIGNMENTS[statement]
    loss = " + ".join(f"{name}.float().sum()" for name in names)
    done = run(statement, f"({loss}).backward()", before=SETUP, values=True, keep=list(names))
    assert done.error is None
    for name in names:
        node, tensor = done.trace.graph[name], done.names[name]
        assert node.value.norm == pytest.approx(tensor.float().norm().item(), rel=1e-4), name
        assert node.tensor.equal(tensor), name


def test_a_default_trace_knows_the_variable_that_a_module_returned_to(run):
    graph = run("a = block(w)\n(a.sum() + block.penalty).backward()", before=SETUP).trace.graph
    assert graph["a"] is graph["out"]


def test_only_the_result_of_autograd_grad_has_its_name(run):
    graph = run("""
        net, x = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)), torch.rand(8, 1)
        (slope,) = torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)
        slope.square().mean().backward()
    """).trace.graph
    assert [node.shape for node in graph if node.variable == "slope"] == [(8, 1)]
    assert all(node.shape is not None for node in graph)


def test_the_gradient_is_the_sum_over_the_backward_passes(run):
    program = """
        shared = w.sin()
        shared.retain_grad()
        (100 * shared).sum().backward(retain_graph=True)
        shared.square().sum().backward()
    """
    done = run(program, before=SETUP, values=True, keep="shared")
    node, gradient = done.trace.graph["shared"], done.names["shared"].grad
    assert node.grad.norm == pytest.approx(gradient.norm().item(), rel=1e-4)
    assert node.tensor_grad.equal(gradient)


def test_a_sum_through_a_freed_graph_is_unknown_and_not_wrong(run):
    program = "shared = w + 1\nshared.sum().backward()\nshared.mean().backward()"
    assert run(program, before=SETUP, values=True).trace.graph["shared"].grad is None


def test_a_logged_number_does_not_feed_data_that_was_recorded(run):
    graph = run("""
        model, state = nn.Linear(2, 1), {}
        def batch(state):
            return state.get("loader", torch.randn)(4, 2)
        for _ in range(3):
            x = batch(state)
            model(x.abs()).sum().backward()
            state["logged"] = (model.weight * 2).sum().item()
    """).trace.graph
    assert [node.name for node in graph["x"].users[0].inputs] == ["randn"]


def test_a_path_prints_one_node_on_each_line(run):
    path = run("w.exp().sum().backward()", before=SETUP).trace.graph.path("w", "loss")
    assert len(str(path).splitlines()) == len(path) == 3
