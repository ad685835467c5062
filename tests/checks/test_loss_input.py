import pytest
from templates import CROSS_ENTROPY, LINEAR_AND_DATA

SETUP = """
from torch.distributions import Bernoulli, Categorical
model, x, y = nn.Linear(4, 3), torch.randn(8, 4), torch.arange(8) % 3
hot = F.one_hot(y).float()
scores = model(x)
"""
BCE = "F.binary_cross_entropy_with_logits"
KL = "nn.KLDivLoss(reduction='batchmean'"


@pytest.mark.parametrize(
    ("output", "loss"),
    [
        ("scores.softmax(1)", "F.cross_entropy(out, y)"),
        ("nn.Softmax(1)(scores)", "nn.CrossEntropyLoss()(F.dropout(out).view(-1, 3)[1:], y[1:])"),
        ("scores.softmax(1)", "F.cross_entropy(out[None].permute(0, 2, 1), y[None])"),
        ("scores.softmax(1)", "F.cross_entropy(0.3 * out + 0.7 * out.clone(), y)"),
        ("scores.softmax(1)", "F.cross_entropy(torch.zeros(8, 3).copy_(out), y)"),
        ("scores.softmax(1)", "F.cross_entropy(out[scores[:, 0].argsort()], y)"),
        ("scores.sigmoid()", "F.cross_entropy(out, y)"),
        ("torch.sigmoid(scores)", f"{BCE}(out.flatten(), hot.flatten())"),
        ("scores.log_softmax(1)", f"{BCE}(out, hot)"),
        ("scores.softmax(1)", "F.nll_loss(out.log_softmax(1), y)"),
        ("scores.softmax(1)", "-(hot * F.log_softmax(out, 1)).sum()"),
        ("scores.sigmoid()", "F.binary_cross_entropy(out.sigmoid(), hot)"),
        ("scores.softmax(1)", "-Categorical(logits=out).log_prob(y).mean()"),
        ("scores.log_softmax(1)", "-Categorical(out).log_prob(y).mean()"),
        ("scores.sigmoid()", "-Bernoulli(logits=out).log_prob(hot).mean()"),
        ("scores.softmax(1)", "nn.NLLLoss()(out, y)"),
        ("scores.log_softmax(0)", "F.nll_loss(out, y)"),
        ("scores.softmax(1)", f"{KL})(out, hot)"),
    ],
)
def test_the_activation_is_blamed(run, output, loss):
    result = run(SETUP, f"out = {output}  # <-\n({loss}).backward()")
    result.assert_blames("loss-input")
    assert any(node.marks for node in result.trace._report.graph.nodes)


@pytest.mark.parametrize(
    "loss",
    [
        "F.nll_loss(scores, y)",
        "F.nll_loss(scores.relu(), y, reduction='none').mean()",
        f"{KL})(scores, hot)",
        f"{KL}, log_target=True)(scores.log_softmax(1), hot)",
        "F.binary_cross_entropy(scores.log_softmax(1), hot)",
    ],
)
def test_with_no_activation_to_blame_the_loss_is(run, loss):
    run(SETUP, f"loss = {loss}  # <-\nloss.backward()").assert_blames("loss-input")


def test_a_target_of_logarithms_comes_before_the_nan_that_it_makes(run):
    result = run(SETUP, f"{KL})(scores.log_softmax(1), hot.log_softmax(1)).backward()")
    assert (
        "must be probabilities" in next(f for f in result.alarms if f.kind == "loss-input").message
    )


def test_a_last_layer_is_blamed_where_it_is_listed(run):
    run("""
        model = nn.Sequential(
            nn.Linear(4, 8),
            nn.Sigmoid(),
            nn.Linear(8, 1),
            nn.Sigmoid(),  # <-
        )
        nn.BCEWithLogitsLoss()(model(torch.randn(8, 4)).squeeze(1), torch.ones(8)).backward()
    """).assert_blames("loss-input")


@pytest.mark.parametrize(
    "loss",
    [
        "F.cross_entropy(scores, y)",
        "F.cross_entropy(scores.log_softmax(1), y)",
        "F.cross_entropy(scores.sigmoid() * scores, y)",
        "F.cross_entropy(30 * scores.sigmoid(), y)",
        "F.cross_entropy(scores.softmax(1).log(), y)",
        "F.cross_entropy(scores, scores.detach().mul(2).softmax(1))",
        "F.cross_entropy(x[:, :3], scores.softmax(1))",
        "F.cross_entropy(nn.Linear(3, 3)(scores.softmax(1)), y)",
        "F.nll_loss(scores.log_softmax(1).log_softmax(1), y)",
        "F.nll_loss(((scores.softmax(1) + (2 * scores).softmax(1)) / 2 + 1e-8).log(), y)",
        "F.nll_loss((1 - scores.softmax(1)) ** 2 * scores.log_softmax(1), y)",
        "F.nll_loss(scores, y) + scores.logsumexp(1).mean()",
        "(-F.nll_loss(scores.softmax(1), y, reduction='none')).pow(0.7).neg().mean()",
        "F.nll_loss((scores @ scores.T).log_softmax(0), torch.arange(8))",
        "F.binary_cross_entropy(scores.sigmoid(), hot)",
        f"{KL})(scores.log_softmax(1), hot)",
        f"{KL}, log_target=True)(scores.log_softmax(1), hot.log_softmax(1))",
        "-Categorical(scores.softmax(1)).log_prob(y).mean()",
        "-Categorical(logits=scores.log_softmax(1)).entropy().mean()",
        "-Bernoulli(scores.sigmoid()).log_prob(hot).mean()",
    ],
)
def test_look_alikes_are_quiet(run, loss):
    run(SETUP, f"({loss}).backward()").assert_quiet()


def test_an_activation_under_another_name(run):
    run("""
        scores = torch.special.expit(nn.Linear(4, 1)(torch.randn(8, 4)))  # <-
        F.binary_cross_entropy_with_logits(scores, torch.ones(8, 1)).backward()
    """).assert_blames("loss-input")


@pytest.mark.parametrize(
    ("loss", "advice", "followed"),
    [
        ("F.nll_loss(out, y)", "log_softmax(-x)", "F.nll_loss(F.log_softmax(-scores, 1), y)"),
        ("F.cross_entropy(out, y)", "negated scores", "F.cross_entropy(-scores, y)"),
    ],
)
def test_the_advice_for_a_softmin_keeps_its_sign(run, loss, advice, followed):
    result = run(SETUP, f"out = F.softmin(scores, 1)  # <-\n({loss}).backward()")
    assert advice in result.assert_blames("loss-input").fix
    meant = eval("F.nll_loss(out.log(), y)", result.names)
    assert eval(followed, result.names).item() == pytest.approx(meant.item())


def test_the_advice_for_softmin_keeps_the_model_as_it_is(run):
    program = """
        distances, labels = nn.Linear(4, 3)(torch.randn(8, 4)), torch.randint(3, (8,))
        output = {}  # <-
        F.nll_loss(output, labels).backward()
    """
    broken = run(program.format("F.softmin(distances, 1)"))
    assert "log_softmax(-x)" in broken.assert_blames("loss-input").fix
    advised = run(program.format("F.log_softmax(-distances, 1)"))
    advised.assert_quiet()
    assert advised.names["output"].exp().allclose(broken.names["output"])


BINS = """
place = torch.where(x[:, :1] > 0.5, 2.0, 3.9 * torch.rand(12, 1))
below, above, target = place.floor(), {above}, torch.zeros(12, 5)
target.scatter_add_(1, below.long(), above - place)
target.scatter_add_(1, above.long(), place - below){mark}
loss = -(target * head(h).log_softmax(1)).sum(1).mean()
"""
SOFT = "target = torch.rand(12, 5).softmax(1)\n{}\nloss = F.cross_entropy(head(h), target)"

OBJECTIVES = {
    "every label is ignored": (
        "loss = F.cross_entropy(head(h), torch.full_like(y, -100))  # <-",
        f"loss = {CROSS_ENTROPY}",
        f"loss = {CROSS_ENTROPY} + F.nll_loss(h.log_softmax(1), y if step == 6 else y * 0 - 100, reduction='sum')",
    ),
    "a projection loses mass": (
        BINS.format(above="place.ceil()", mark="  # <-"),
        BINS.format(above="place.floor() + 1", mark=""),
        "loss = -(torch.randn(12, 5) * head(h).log_softmax(1)).mean()",
    ),
    "a soft target is cut short": (
        SOFT.format("target = target.clamp(max=0.25)  # <-"),
        SOFT.format(""),
        SOFT.format("target = target.masked_fill((y == 0)[:, None], 0)"),
    ),
}


@pytest.mark.parametrize(("broken", "fixed", "alike"), OBJECTIVES.values(), ids=OBJECTIVES)
def test_a_loss_that_does_not_do_what_it_says(train_classifier, broken, fixed, alike):
    train_classifier(broken).assert_blames("loss-input")
    train_classifier(fixed).assert_quiet()
    train_classifier(alike).assert_quiet()


def test_labels_that_are_shifted_twice(run):
    program = """
        embed, head, text = nn.Embedding(50, 8), nn.Linear(8, 50), torch.randint(50, (4, 14))
        logits = head(embed(text[:, :-1]))
        F.cross_entropy(logits[:, {}].flatten(0, 1), text[:, {}].flatten()).backward()  # <-
    """
    run(program.format(":-1", "2:"), probe=True).assert_blames("loss-input")
    run(program.format(":", "1:"), probe=True).assert_quiet()
    run(program.format("1:", "2:"), probe=True).assert_quiet()


def test_a_nan_that_binary_cross_entropy_refuses_is_blamed_on_its_origin(run):
    run(
        LINEAR_AND_DATA,
        """
        scores = (model(x) - 10).log()  # <-
        F.binary_cross_entropy(scores.sigmoid(), torch.ones(16, 1)).backward()
    """,
    ).assert_blames("non-finite-gradient")


@pytest.mark.parametrize(
    "model",
    [
        "probabilities = nn.Softmax(1)\nattention = nn.Softmax(2)\nmodel = nn.Sequential(nn.Linear(4, 3), copy.deepcopy(probabilities))",
        "exec('model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))')",
    ],
    ids=["one of two", "without source"],
)
def test_a_softmax_layer_whose_constructor_is_not_found_is_shown_at_its_call(run, model):
    step = "out = model(torch.randn(8, 4))\nF.cross_entropy(out, torch.randint(3, (8,))).backward()"
    (finding,) = run(model, step).alarms
    assert finding.kind == "loss-input"
    assert finding.location.source.startswith("out = model(")
