"""`assert_fixed` and `assert_trains`."""

import contextlib

import pytest
import torch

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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("size", [(4, 4), (300, 257)])
@pytest.mark.parametrize(
    "change",
    [
        "pass",
        "w.copy_(w.clone())",
        "w.mul_(0.5)",
        "w.neg_()",
        "w.copy_(w.flip(0))",
        "w[[0, 1]] = w[[1, 0]]",
        "w[0, :2] *= -1",
        "w[-1, -1] += 1",
        "w.data = w.data * 2",
    ],
)
@pytest.mark.parametrize("when", ["before its first call", "at the end"])
def test_assert_fixed_fails_exactly_when_torch_equal_does(run, dtype, size, change, when):
    step = f"head(layer(torch.randn(2, {size[0]}, dtype=torch.{dtype}))).sum().backward()"
    result = run(
        *((change, step) if when == "before its first call" else (step, change)),
        before=f"""
            layer = nn.Linear(*{size}, dtype=torch.{dtype}).requires_grad_(False)
            head = nn.Linear({size[1]}, 1, dtype=torch.{dtype})
            w, start = layer.weight, layer.weight.clone()
        """,
    )
    assert result.error is None
    is_equal = torch.equal(result.names["w"], result.names["start"])
    assert is_equal == (change in ("pass", "w.copy_(w.clone())"))
    with contextlib.nullcontext() if is_equal else pytest.raises(AssertionError, match="weight"):
        result.trace.assert_fixed(result.names["layer"])


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("layer", ["nn.Linear(4, 4)", "nn.BatchNorm1d(4, affine=False)"])
def test_a_checkpoint_that_is_loaded_before_the_first_call(run, layer, assign):
    build = f"backbone, head = {layer}.eval().requires_grad_(False), nn.Linear(4, 1)"
    block = f"""
        state = {{name: value + 1 for name, value in {layer}.state_dict().items()}}
        backbone.load_state_dict(state, assign={assign})
        head(backbone(torch.randn(8, 4))).sum().backward()
    """
    result = run(block, before=build)
    with pytest.raises(AssertionError):
        result.trace.assert_fixed(result.names["backbone"])
    # A model that the block builds and loads has no earlier state to keep.
    result = run(build, block)
    result.trace.assert_fixed(result.names["backbone"])


@pytest.mark.parametrize(
    ("fault", "state"),
    [
        ("pass", None),
        ("optimizer.param_groups[0]['lr'] = 0.0", "is 'not moving'"),
        ("critic.zero_grad()", "does not train critic"),
        ("critic.weight.grad.mul_(torch.zeros(()))", "is 'zero gradient'"),
    ],
)
def test_a_path_is_not_enough_to_train(run, fault, state):
    program = ACTOR_CRITIC.format("action.detach()")
    trace = run(program.replace("optimizer.step()", f"{fault}; optimizer.step()")).trace
    with pytest.raises(AssertionError, match=state) if state else contextlib.nullcontext():
        trace.assert_trains("critic_loss", "critic")


@pytest.mark.parametrize("value", ["3", "array[0, 0]"])
def test_a_write_through_numpy_before_the_first_call(run, value):
    result = run(
        f"""
        array = backbone.weight.numpy()
        array[0, 0] = {value}
        head(backbone(torch.randn(8, 4))).sum().backward()
        """,
        before="backbone, head = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1)",
    )
    with pytest.raises(AssertionError) if value == "3" else contextlib.nullcontext():
        result.trace.assert_fixed(result.names["backbone"])
