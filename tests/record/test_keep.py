"""`keep=` copies what a name in `t.graph` means. The program's own hooks are the oracle."""

import gc
import weakref

import pytest
import torch

import graphscope

PROGRAM = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.norm, self.act = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True)
        def forward(self, x):
            h = self.norm(self.fc(x)).tanh()
            return x + self.act(h * 2)
    model = nn.Sequential()
    model.blocks, model.head = nn.Sequential(Block(), Block(), Block()), nn.Linear(4, 1)
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), {}
    def watch(module, inputs, output):
        seen[module] = output
        output.retain_grad()
    for each in (model, model.blocks[1]):
        each.register_forward_hook(watch)
    for batch in list(torch.randn(3, 8, 4).numpy()):
        batch = torch.from_numpy(batch)
        optimizer.zero_grad()
        before = model.head.weight.detach().clone()
        objective = model(batch).square().mean()
        objective.backward()
        optimizer.step()
"""


@pytest.mark.parametrize("name", ["blocks.1", "model.blocks[1]", "model"])
def test_a_module_keeps_its_output_and_its_gradient(run, name):
    done = run(PROGRAM, keep=[name])
    model = done.names["model"]
    output = done.names["seen"][model if name == "model" else model.blocks[1]]
    node = done.trace.graph[name]
    assert node.tensor.equal(output)
    assert node.tensor_grad.equal(output.grad)
    assert not node.tensor.requires_grad
    assert done.trace.gaps == ()


def test_a_parameter_a_batch_and_the_loss(run):
    done = run(PROGRAM, keep=["head.weight", "batch", "loss", "blocks.0.norm.running_mean"])
    graph, names = done.trace.graph, done.names
    assert graph["head.weight"].tensor.equal(names["before"])
    assert graph["head.weight"].tensor_grad.equal(names["model"].head.weight.grad)
    assert graph["batch"].tensor.equal(names["batch"])
    assert graph["batch"].tensor_grad is None
    assert graph["loss"].tensor.equal(names["objective"])
    assert graph["blocks.0.norm.running_mean"].tensor.shape == (4,)
    assert graph["h"].tensor is None


def test_it_changes_no_number(run):
    plain, kept = run(PROGRAM, traced=False), run(PROGRAM, keep=["h", "blocks.1", "head.weight"])
    pairs = zip(*(each.names["model"].parameters() for each in (plain, kept)), strict=True)
    assert all(one.equal(other) for one, other in pairs)


def test_the_gradient_has_no_factor_of_a_scaler(run):
    program = """
        w, scaler = nn.Parameter(torch.ones(3)), torch.amp.GradScaler("cpu", init_scale=64.0)
        optimizer = torch.optim.SGD([w], lr=0.1)
        h = w * 2
        scaler.scale((h * 3).sum()).backward()
        scaler.step(optimizer)
    """
    assert run(program, keep="h").trace.graph["h"].tensor_grad.tolist() == [3, 3, 3]


def test_a_long_run_holds_only_a_few_copies(run):
    done = run(PROGRAM.replace("randn(3, 8", "randn(40, 8"), keep="h")
    facts = done.trace._session.recorder.facts
    graphs = {*facts.graphs, facts.latest_graph}
    assert 0 < sum(len(each.kept) for each in graphs) <= 9


def test_the_programs_own_tensor_is_not_held():
    weight = torch.nn.Parameter(torch.ones(3))
    with graphscope.trace(show=False, keep="h") as t:
        h = weight * 2
        h.sum().backward()
        alive = weakref.ref(h)
        del h
        gc.collect()
        assert alive() is None
    assert t.graph["h"].tensor.tolist() == [2, 2, 2]


def test_copies_are_never_saved(run, tmp_path):
    path = run(PROGRAM, keep="h").trace.save(tmp_path / "report.json")
    assert graphscope.load(path).graph["h"].tensor is None
    assert '"copies"' not in path.read_text(encoding="utf-8")


def test_a_name_that_matches_nothing_is_reported(run):
    (gap,) = run(PROGRAM, keep="blocks.1.fcc").trace.gaps
    assert "Nothing was kept for 'blocks.1.fcc'" in gap
    assert "Did you mean 'blocks.1.fc'" in gap
    with pytest.raises(TypeError, match="keep= takes the names"):
        graphscope.trace(keep=[torch.nn.ReLU()])


def test_the_target_of_a_loop_and_the_last_of_two_losses(run):
    program = """
        nets = [nn.Linear(2, 1), nn.Linear(2, 1)]
        optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in nets]
        for batch in map(torch.randn, [(4, 2)] * 2):
            errors = [net(batch).sum() for net in nets]
            for error, optimizer in zip(errors, optimizers):
                optimizer.zero_grad()
                error.backward()
                optimizer.step()
    """
    done = run(program, keep=["batch", "loss"])
    assert done.trace.graph["batch"].tensor.equal(done.names["batch"])
    assert done.trace.graph["loss"].tensor.equal(done.names["error"])
