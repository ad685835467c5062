"""A fault inside a reentrant checkpoint has the same line as without the checkpoint."""

import traceback

import pytest
import torch

STACK = """
class Block(nn.Module):
    def __init__(self, odd):
        super().__init__()
        self.odd, self.up, self.down = odd, nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x, step):
        h = self.up(x).tanh()
        if self.odd and step >= {onset}:
            {line}
        return x + self.down(h)

stem, blocks = nn.Linear(3, 4), nn.ModuleList(Block(i == 1) for i in range(3))
optimizer = torch.optim.Adam([*stem.parameters(), *blocks.parameters()], lr=0.01)
for step in range({onset} + 5):
    h = stem(torch.randn(6, 3))
    for block in blocks:
        h = {call}
    optimizer.zero_grad()
    h.square().mean().backward()
    optimizer.step()
"""
CALLS = {
    "plain": "block(h, step)",
    "reentrant": "checkpoint(block, h, step, use_reentrant=True)",
    "nested": "checkpoint(lambda t, b: checkpoint(b, t, step, use_reentrant=True), h, block, "
    "use_reentrant=True)",
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("onset", [0, 9])
@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("h = h.detach()", "graph-cut"),
        ("h = (h > 0).float()", "graph-cut"),
        ("h += 1", "inplace-conflict"),
        ("h.data.mul_(2)", "hidden-write"),
        ("h = h * torch.zeros(8)", "zero-gradient"),
        ("h = (h * (h > 0)).sqrt()", "non-finite-gradient"),
        ("h = h.log()", "non-finite-gradient"),
    ],
)
def test_a_fault_inside_has_its_own_line(run, call, onset, line, kind):
    run(STACK.format(onset=onset, line=f"{line}  # <-", call=CALLS[call])).assert_blames(kind)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "line",
    [
        "h = h + (h.sign() - h).detach()",
        "h = h * h.max(1, keepdim=True).values",
        "h = h * 1; h.data.mul_(2); h = h.tanh()",
        "self.mean = h.mean().item()",
        "h = F.dropout(torch.cat(h.chunk(2, 1), 1), 0.5)",
    ],
)
def test_a_correct_block_is_clean_and_unchanged(run, call, line):
    program = STACK.format(onset=0, line=line, call=CALLS[call])
    result, bare = run(program), run(program, traced=False)
    assert result.trace.verdict == "clean"
    assert not result.trace.gaps
    assert torch.equal(result.names["stem"].weight, bare.names["stem"].weight)


def test_the_graph_has_one_copy_of_each_operation_with_its_gradient(run):
    def tanhs(call):
        trace = run(STACK.format(onset=0, line="pass", call=CALLS[call]), values=True).trace
        return [node for node in trace.graph if node.name == "tanh"]

    plain, checkpointed = tanhs("plain"), tanhs("reentrant")
    assert [node.grad.norm for node in checkpointed] == pytest.approx(
        [node.grad.norm for node in plain], rel=1e-4
    )


def test_a_traceback_through_a_checkpoint_is_as_untraced(run):
    program = "checkpoint(lambda x: 1 / 0, torch.ones(1, requires_grad=True), use_reentrant=True)"
    traced, bare = (
        [
            frame.name
            for frame in traceback.extract_tb(run(program, traced=flag).error.__traceback__)
        ]
        for flag in (True, False)
    )
    assert traced == bare
