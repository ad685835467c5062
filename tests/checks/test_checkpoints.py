"""Tensors that leave a checkpoint by another way than its result, and recomputes that differ."""

import pytest

BOTH = pytest.mark.parametrize("reentrant", [False, True])

SHARED = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)

    def forward(self, x):
        self.gate = self.inner(x).sigmoid()
        return x * self.gate

stem, block, head = nn.Linear(3, 4), Block(), nn.Linear(4, 1)
optimizer = torch.optim.SGD(nn.ModuleList([stem, block, head]).parameters(), lr=0.1)
flag = {reentrant}
for step in range(3):
    h = checkpoint(block, stem(torch.randn(6, 3)), use_reentrant=flag)  # <-
    optimizer.zero_grad()
    head({use}).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    "use",
    ["h + block.gate", "h * block.gate.exp()", "checkpoint(block.gate.mul, h, use_reentrant=flag)"],
)
def test_a_tensor_that_leaves_by_another_way_than_the_result(run, use):
    found = run(SHARED.format(reentrant=True, use=use)).assert_blames("graph-cut")
    assert "self.gate = " in found.spans[0].source
    assert "block.inner.weight" in found.parameters
    run(SHARED.format(reentrant=False, use=use)).assert_quiet()


@pytest.mark.parametrize(
    "use", ["h + block.gate.detach()", "h * (block.gate > 0.5)", "(block.gate.mean().item(), h)[1]"]
)
def test_such_a_tensor_may_be_used_where_no_gradient_is_wanted(run, use):
    run(SHARED.format(reentrant=True, use=use)).assert_quiet()


CHANGES = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.calls, self.cache = nn.Linear(4, 4), 0, torch.zeros(0, 4)

    def forward(self, x):
        self.calls += 1
        h = self.inner(x).tanh()
        {lines}
        return h.sin().sum(0)

x = nn.Linear(3, 4)(torch.randn(6, 3))
checkpoint(Block(), x, use_reentrant={reentrant}).sum().backward()
"""


def changed(run, *lines, reentrant=False):
    return run(CHANGES.format(lines="\n        ".join(lines), reentrant=reentrant))


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (["if self.calls == 1:", "    h = h.exp()  # <-"], "only the forward pass"),
        (["if self.calls == 2:", "    h = h.exp()  # <-"], "only the recompute"),
        (["h = h[: self.calls]  # <-"], "returns a tensor of shape [2, 4] in the recompute"),
        (["h = h + torch.ones(1).repeat(self.calls, 1, 1)  # <-"], "shape [2, 1, 1]"),
    ],
)
def test_the_first_operation_that_differs_is_named(run, lines, said):
    result = changed(run, *lines)
    assert result.error is not None or "recompute" in said
    assert said in result.assert_blames("wrong-backward").message


@BOTH
def test_state_that_the_forward_pass_leaves_behind(run, reentrant):
    result = changed(
        run, "h = torch.cat([self.cache, h])", "self.cache = h  # <-", reentrant=reentrant
    )
    found = result.assert_blames("wrong-backward")
    assert ".cache` as the forward pass left it" in found.message


def test_a_mismatch_that_no_operation_shows_has_an_unknown_cause(run):
    result = run("""
        class Saves(torch.autograd.Function):
            calls = 0

            @staticmethod
            def forward(ctx, x):
                Saves.calls += 1
                ctx.save_for_backward(x, *[x] * (Saves.calls == 1))
                return x.clone()

            @staticmethod
            def backward(ctx, gradient):
                return gradient * ctx.saved_tensors[0]

        x = nn.Linear(3, 4)(torch.randn(6, 3))
        y = checkpoint(Saves.apply, x, use_reentrant=False)  # <-
        y.sum().backward()
    """)
    assert "unknown reason" in result.assert_blames("wrong-backward").message


@BOTH
def test_a_recompute_that_differs_only_in_one_late_step(run, reentrant):
    result = run(f"""
        block = nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.5), nn.Linear(32, 4), nn.Tanh())
        optimizer = torch.optim.SGD(block.parameters(), lr=0.01)
        for step in range(14):
            x = torch.randn(8, 4, requires_grad=True)
            options = dict(use_reentrant={reentrant}, preserve_rng_state=step != 10)
            y = checkpoint(block, x, **options)  # <-
            optimizer.zero_grad()
            y.square().mean().backward()
            optimizer.step()
    """)
    result.assert_blames("wrong-backward")


@BOTH
@pytest.mark.parametrize(
    "noisy", ["F.dropout(inner(x), 0.1)", "inner(x) * torch.empty(64, 1).bernoulli_(0.5)"]
)
def test_other_random_numbers_behind_a_residual_connection(run, reentrant, noisy):
    program = f"""
        inner, last = nn.Linear(4, 32), nn.Linear(32, 4)
        block = lambda x: x + 1e-4 * last({noisy})
        x = torch.randn(64, 4, requires_grad=True)
        y = checkpoint(block, x, use_reentrant={reentrant}, preserve_rng_state={{}})  # <-
        y.square().mean().backward()
    """
    run(program.format(False)).assert_blames("wrong-backward")
    run(program.format(True)).assert_quiet()
