"""A sketch depends on a tensor's elements alone, and saved reports rely on its weights."""

import math
from pathlib import Path

import pytest
import torch

import graphscope
from graphscope._record.intercept import summaries


def sketch(tensor):
    return summaries.stats_now(tensor).sketch


@pytest.mark.parametrize("shape", [(3, 4), (30, 20), (70, 50), (3, 700, 1100)])
def test_the_way_a_tensor_is_stored_makes_no_difference(shape):
    dense = torch.randn(shape) * (torch.rand(shape) < 0.3)
    copies = [dense.mT.contiguous().mT, dense.double()]
    if dense.is_cpu:
        copies += [dense.to_sparse(), dense.to_sparse(1)]
    for copy in copies:
        assert math.dist(sketch(copy), sketch(dense)) < 1e-5 * dense.norm()


def test_sketches_are_about_as_far_apart_as_their_tensors():
    one, other = torch.randn(2, 2_500_000)
    assert 0.5 < math.dist(sketch(one), sketch(other)) / (one - other).norm() < 1.5


def test_the_weights_are_those_of_the_released_format():
    ramp = torch.arange(2_500_000, dtype=torch.float64, device="cpu").sin()
    assert [sketch(ramp[:size])[0] for size in (100, 5000, len(ramp))] == pytest.approx(RELEASED)


def test_a_report_of_format_3_is_still_a_golden_file(run):
    golden = Path(__file__).with_name("golden_format_3.json")
    graphscope.diff(golden, run(GOLDEN, values=True).trace).assert_clean()
    spelt = GOLDEN.replace("F.silu(h)", "h * h.sigmoid()")
    graphscope.diff(golden, run(spelt, values=True).trace).assert_clean()
    for old, new in (
        ("F.silu(h)", "F.gelu(h)"),
        ("lr=1e-2", "lr=2e-2"),
        ("(h)", "(2 * h - h.data)"),
    ):
        (finding,) = graphscope.diff(
            golden, run(GOLDEN.replace(old, new), values=True).trace
        ).findings
        assert new in finding.location.source


RELEASED = [1.9025912, 3.1027982, -112.6860214]
# The release that wrote format 3 traced this with values=True, and saved golden_format_3.json.
GOLDEN = """
    first, last = nn.Linear(4, 6), nn.Linear(6, 2)
    optimizer = torch.optim.Adam([*first.parameters(), *last.parameters()], lr=1e-2)
    for n, weight in enumerate(optimizer.param_groups[0]["params"], 1):
        weight.data.copy_((n * torch.arange(weight.numel()) + 1).sin().view_as(weight))
    for step in range(2):
        optimizer.zero_grad()
        h = first((torch.arange(20.0).view(5, 4) + step).cos())
        h = F.silu(h)
        last(h).square().mean().backward()
        optimizer.step()
"""


def test_a_frozen_weight_is_summarised_again_only_after_a_write(run, monkeypatch):
    sizes, summarise = [], summaries.summarise

    def counted(tensor, **options):
        sizes.append(tensor.numel())
        return summarise(tensor, **options)

    monkeypatch.setattr(summaries, "summarise", counted)
    setup = """
        base, head = nn.Linear(13, 17, bias=False).requires_grad_(False), nn.Linear(17, 1)
        optimizer = torch.optim.SGD(head.parameters(), 0.1)
    """
    program = """
        for step in range(4):
            optimizer.zero_grad()
            head(base(torch.randn(2, 13))).mean().backward()
            optimizer.step()
    """
    run(program, before=setup, values=True)
    assert sizes.count(13 * 17) == 1
    written = program + "        if step == 1: base.weight.data.fill_(2)"
    assert run(written, before=setup, values=True).trace.graph["base.weight"].value.mean == 2
