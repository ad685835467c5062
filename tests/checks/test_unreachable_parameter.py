"""A layer that gets no gradient is only a note if a reason for that was observed."""

import pytest

TRAIN = """
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for x in torch.randn(3, 8, 4):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
"""
JOIN = """
    class Join(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.normalises = nn.LayerNorm(4), False  # <-
        def forward(self, x, y):
            return {}
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.join, self.norm = nn.Linear(4, 4), Join(), None
        def forward(self, x):
            x = self.join(x, self.inner(x))
            return self.norm(x) if self.norm is not None else x
    model = Net()
"""


@pytest.mark.parametrize("result", ["x + y", "x + y if self.norm is not None else y"])
def test_a_layer_that_its_own_module_never_uses_is_an_error(run, result):
    finding = run(JOIN.format(result), TRAIN).assert_blames("unreachable-parameter")
    assert finding.message.startswith("`join.norm` (LayerNorm) is never called")


def test_a_layer_on_a_branch_that_was_not_taken_is_a_note(run):
    result = run(JOIN.format("self.norm(x + y) if self.normalises else x + y"), TRAIN)
    assert (result.trace.verdict, len(result.notes)) == ("clean", 1)
    assert "its branch was not taken" in " ".join(str(result.trace).split())
    assert not run(JOIN.format("self.norm(x + y)"), TRAIN).trace.findings


ADAPTED = """
    class LowRank(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.is_merged = nn.Linear(4, 4).requires_grad_(False), False
            self.down, self.up = nn.Linear(4, 2), nn.Linear(2, 4)
        def forward(self, x):
            return self.base(x) if self.is_merged else self.base(x) + self.up(self.down(x))
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.project, self.head = LowRank(), nn.Linear(4, 1)
        def forward(self, x):
            return self.head({})  # <-
    model = Net()
"""


def test_reading_a_weight_bypasses_its_adapter(run):
    bypass = "F.linear(x, self.project.base.weight)"
    finding = run(ADAPTED.format(bypass), TRAIN).assert_blames("unreachable-parameter")
    assert "reads one of its weights directly" in finding.message
    run(ADAPTED.format("self.project(x)"), TRAIN).assert_quiet()
    run(ADAPTED.format(f"self.project(x) + {bypass}"), TRAIN).assert_quiet()
