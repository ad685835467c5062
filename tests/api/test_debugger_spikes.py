"""`pdb=True` stops at a loss that jumps, and not at a line that computes several losses."""

import pytest

TASKS = """
    torch.manual_seed(0)
    model, x = nn.Linear(4, 1), torch.randn(24, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for step in range(24):
        optimizer.zero_grad()
        for scale in {scales}:
            y = x[:, :1] * scale * (1000 if step == {bad} else 1)
            (model(x) - y).square().mean().backward()
        {update}
"""


@pytest.fixture
def stops(run, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")  # the reason for a stop is only printed

    def jumps(scales, bad=None, update="optimizer.step()"):
        assert run(TASKS.format(scales=scales, bad=bad, update=update), pdb=True).error is None
        return [line for line in capsys.readouterr().out.splitlines() if "loss jumped" in line]

    return jumps


@pytest.mark.parametrize("scales", [(1,), (0.1, 50), (0.1, 0.1, 0.1, 0.1, 50)])
def test_tasks_of_different_scales_are_no_spike(stops, scales):
    assert stops(scales) == []


@pytest.mark.parametrize("scales", [(1,), (0.1, 50)])
def test_a_bad_batch_is_one(stops, scales):
    (line,) = stops(scales, bad=20)
    assert line.endswith("in step 21")


def test_a_loop_with_no_update_stops_at_its_bad_batch(stops):
    assert len(stops((1,), bad=20, update="pass")) == 1
