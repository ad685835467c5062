"""`t.terms`, against plain torch."""

import pytest
import torch

HEADS = """
trunk, actor, critic = nn.Linear(4, 8), nn.Linear(8, 1), nn.Linear(8, 1)
parameters = [*trunk.parameters(), *actor.parameters(), *critic.parameters()]
optimizer = torch.optim.SGD(parameters, lr=0.1)
def losses():
    hidden = trunk(torch.randn(6, 4))
    return actor(hidden).square().mean(), critic(hidden).abs().mean(), trunk.weight.norm()
"""


def trained(row):
    return {name.partition(".")[0] for name in row.trains}


def terms(result):
    assert result.error is None
    return {row.name: row.value for row in result.trace.terms}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("(a + 0.5 * b - c).backward()", {"a": "a", "0.5 * b": "0.5 * b", "-c": "-c"}),
        ("sum([a, b, 2 * c]).backward()", {"a": "a", "b": "b", "2 * c": "2 * c"}),
        ("torch.stack([a, b, c]).sum().backward()", {"a": "a", "b": "b", "c": "c"}),
        ("((a + b) / 4).backward()", {"0.25 * a": "a / 4", "0.25 * b": "b / 4"}),
        ("(-(a - b)).backward()", {"-a": "-a", "b": "b"}),
        ("(a + 0.1 * (b + c)).backward()", {"a": "a", "0.1 * b": "b / 10", "0.1 * c": "c / 10"}),
        (
            "(a + torch.stack((b, c)).mean()).backward()",
            {"a": "a", "0.5 * b": "b / 2", "0.5 * c": "c / 2"},
        ),
        (
            "(torch.tensor([2.0, 3.0]) * torch.stack([a, b])).sum().backward()",
            {"2 * a": "2 * a", "3 * b": "3 * b"},
        ),
        ("(3 + a).backward()", {"a": "a", "3": "3"}),
        ("(1 - a).backward()", {"-a": "-a", "1": "1"}),
        ("(a + b.detach()).backward()", {"a": "a", "b.detach()": "b"}),
        ("(a + b.item()).backward()", {"a": "a", "b.item()": "b"}),
        ("(a * b + c).backward()", {"a * b": "a * b", "c": "c"}),
        ("torch.add(a, b, alpha=2).backward()", {"mean": "a", "2 * mean": "2 * b"}),
        (
            "loss = a.clone(); loss += b; loss /= 2; loss.backward()",
            {"0.5 * loss": "a / 2", "0.5 * b": "b / 2"},
        ),
        ("loss = torch.zeros(1); loss += a; loss += b; loss.backward()", {"a": "a", "b": "b"}),
        ("loss = a.exp(); (loss / 4).backward()", {"0.25 * loss": "a.exp() / 4"}),
        ("loss = a.sin(); loss += b; loss.backward()", {"loss": "a.sin()", "b": "b"}),
        ("torch.amp.GradScaler('cpu').scale(a + b).backward()", {"a": "a", "b": "b"}),
        ("loss = a.exp(); torch.amp.GradScaler('cpu').scale(loss).backward()", {"loss": "a.exp()"}),
        ("named = {'x': a, 'y': b}; sum(named.values()).backward()", {"x": "a", "y": "b"}),
        ("loss = a + b; torch.autograd.grad(loss, parameters)", {"a": "a", "b": "b"}),
    ],
)
def test_each_addend_has_its_name_and_its_latest_value(run, code, expected):
    result = run(HEADS, f"for _ in range(2):\n    a, b, c = losses()\n    {code}")
    values = [torch.as_tensor(eval(each, result.names)).item() for each in expected.values()]
    assert list(terms(result).values()) == pytest.approx(values, rel=1e-5)
    if "alpha" not in code:
        assert list(terms(result)) == list(expected)


@pytest.mark.parametrize(
    ("loss", "reduce"),
    [
        ("(fit - 2 * kl).mean()", "mean"),
        ("(-(2 * kl - fit)).mean()", "mean"),
        ("(fit - 2 * kl).sum()", "sum"),
    ],
)
def test_terms_may_be_added_for_each_sample(run, loss, reduce):
    code = "hidden = trunk(torch.randn(6, 4))\nfit, kl = actor(hidden), critic(hidden)"
    result = run(HEADS, code, f"{loss}.backward(retain_graph=True)", probe=True)
    slopes = torch.autograd.grad(
        eval(f"fit.{reduce}()", result.names), result.names["parameters"][:4]
    )
    norm = torch.nn.utils.get_total_norm(slopes).item()
    assert next(row.norm for row in result.trace.terms if row.name == "fit") == pytest.approx(norm)
    fit, kl = (getattr(result.names[name], reduce)().item() for name in ("fit", "kl"))
    assert terms(result) == pytest.approx({"fit": fit, "-2 * kl": -2 * kl})


def test_a_term_lists_what_it_has_a_path_to(run):
    result = run(
        HEADS,
        """
        hidden = trunk(torch.randn(6, 4))
        value = critic(hidden.detach())
        policy_loss = (actor(hidden) * value).mean()
        value_loss = value.square().mean()
        (policy_loss + 0.5 * value_loss + 1).backward()
        """,
    )
    policy, value, constant = result.trace.terms
    assert trained(policy) == {"trunk", "actor", "critic"}
    assert (trained(value), constant.trains) == ({"critic"}, ())
    assert value.location.source.startswith("value_loss =")


def test_each_loss_of_a_gan_is_listed_once(run):
    result = run("""
        maker, judge = nn.Linear(2, 2), nn.Linear(2, 1)
        for _ in range(3):
            fake = maker(torch.randn(4, 2))
            real_loss = F.softplus(-judge(torch.randn(4, 2))).mean()
            fake_loss = F.softplus(judge(fake.detach())).mean()
            maker_loss = F.softplus(-judge(fake)).mean()
            for loss in (real_loss + fake_loss, maker_loss):
                loss.backward()
    """)
    names = ["real_loss", "fake_loss", "maker_loss"]
    assert terms(result) == {name: result.names[name].item() for name in names}
    assert [len(trained(row)) for row in result.trace.terms] == [1, 1, 2]


def test_what_a_loop_adds_is_one_term(run):
    result = run(
        HEADS,
        """
        loss, steps = 0, []
        for x in torch.randn(30, 6, 4):
            error = actor(trunk(x)).square().mean()
            loss = loss + error
            steps.append(error.item())
        l2 = sum(p.square().sum() for p in parameters)
        (loss + 0.01 * l2).backward()
        """,
    )
    expected = [sum(result.names["steps"]), 0.01 * result.names["l2"].item()]
    assert list(terms(result)) == ["sum of error", "0.01 * l2"]
    assert list(terms(result).values()) == pytest.approx(expected, rel=1e-5)


def test_a_loop_over_scalars_does_not_crowd_out_the_terms(run):
    result = run("""
        rate = nn.Parameter(torch.tensor(0.5))
        for _ in range(2):
            state = rate
            for _ in range(1100):
                state = torch.sin(0.9 * state + 0.1)
            fit = state.square()
            (fit + rate.abs()).backward()
    """)
    assert terms(result)["fit"] == result.names["fit"].item()
    assert terms(result)["rate.abs()"] == 0.5


def test_a_derivative_by_the_input_is_no_loss(run):
    result = run("""
        model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.randn(4, 2, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        penalty = slope.square().mean()
        penalty.backward()
    """)
    assert list(terms(result)) == ["penalty"]


def test_a_nan_does_not_spread_to_the_term_that_was_overwritten(run):
    result = run(HEADS, "a, b, c = losses()\na += b * math.nan\na.backward()")
    first, second = terms(result).values()
    assert first is None
    assert second != second
