"""`assert_fixed` and `assert_trains`."""

import pytest

import graphscope

FINE_TUNING = """
    backbone, head = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 1)
    backbone.requires_grad_(False).train({})
    optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
    for x in torch.randn(3, 8, 4):
        optimizer.zero_grad()
        head(backbone(x)).square().mean().backward()
        optimizer.step()
"""
ACTOR_CRITIC = """
    actor, critic = nn.Linear(4, 2), nn.Linear(6, 1)
    optimizer = torch.optim.SGD([*actor.parameters(), *critic.parameters()], lr=0.1)
    for state in torch.randn(3, 8, 4):
        action = actor(state).tanh()
        value = critic(torch.cat([state, {}], -1))
        critic_loss = (value - 1).square().mean()
        actor_loss = action.square().mean()
        optimizer.zero_grad()
        (actor_loss + 0.5 * critic_loss).backward()
        optimizer.step()
"""


def test_a_backbone_whose_statistics_drift_is_not_fixed(run):
    result = run(FINE_TUNING.format(True))
    with pytest.raises(AssertionError, match=r"buffers changed: .*backbone\.1\.running_mean"):
        result.trace.assert_fixed(result.names["backbone"])
    result.trace.assert_fixed(result.names["backbone"][0], "backbone.1.weight")


def test_one_in_eval_is_and_its_head_is_not(run, tmp_path):
    trace = run(FINE_TUNING.format(False)).trace
    trace.save(tmp_path / "report.json")
    for diagnosis in (trace, graphscope.load(tmp_path / "report.json")):
        diagnosis.assert_fixed("backbone.*")
        with pytest.raises(AssertionError, match=r"parameters changed: head\.bias, head\.weight"):
            diagnosis.assert_fixed("backbone", "head")


def test_a_loss_that_also_reaches_the_actor_fails_with_the_path(run):
    result = run(ACTOR_CRITIC.format("action"))
    with pytest.raises(AssertionError, match="`critic_loss` also trains actor") as failure:
        result.trace.assert_trains("critic_loss", result.names["critic"])
    lines = [line.split()[0] for line in str(failure.value).splitlines()[2:]]
    assert lines == ["train.py:5", "train.py:6", "train.py:7"]


def test_a_loss_that_trains_just_what_was_meant_passes(run):
    trace = run(ACTOR_CRITIC.format("action.detach()")).trace
    trace.assert_trains("critic_loss", "critic")
    with pytest.raises(AssertionError, match="`actor_loss` does not train critic"):
        trace.assert_trains("actor_loss", "actor", "critic")


def test_an_unknown_name_is_never_a_pass(run):
    trace = run(ACTOR_CRITIC.format("action")).trace
    with pytest.raises(ValueError, match="Did you mean 'critic_loss'"):
        trace.assert_trains("critc_loss", "critic")
    with pytest.raises(ValueError, match="Did you mean 'critic'"):
        trace.assert_fixed("critc")
    with pytest.raises(TypeError, match="at least one"):
        trace.assert_fixed()
