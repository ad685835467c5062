import pytest
from templates import CROSS_ENTROPY

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")

SETUP = """
from torch.distributions import Bernoulli, Categorical, Normal
model, x, y = nn.Linear(4, 1), torch.randn(8, 4), torch.rand(8)
column, labels = y[:, None], (y[:, None] > 0.5).long()
out = model(x)
flat = out.squeeze(1)
assert flat.isfinite().all()
"""


@pytest.mark.parametrize(
    ("crossing", "loss"),
    [
        ("F.mse_loss(out, y)", "z"),
        ("nn.L1Loss()(flat.unsqueeze(1), y)", "z"),
        ("F.smooth_l1_loss(out, y, reduction='none')", "(z * y).mean()"),
        ("out - y", "z.pow(2).mean()"),
        ("out - y", "(1 - z.cos() + F.silu(z) + z.sinh().reciprocal()).mean()"),
        ("column - out.squeeze()", "z.abs().sum(1).mean()"),
        ("(flat - y) ** 2 * column", "z.mean()"),
        ("out - y", "-torch.min(z.exp() * y, z.exp().clamp(0.8, 1.2) * y).mean()"),
        ("Normal(out, 1.0).log_prob(y)", "-z.mean()"),
        ("Normal(out, y + 1)", "-z.log_prob(column).mean()"),
        ("Bernoulli(logits=out).log_prob(y.round())", "-z.mean()"),
        ("Categorical(logits=torch.cat([out, -out], 1)).log_prob(labels)", "-(z * y).mean()"),
        ("y + 0.9 * model(x + 1).detach()", "F.mse_loss(out, z)"),
    ],
)
def test_the_line_that_broadcasts_is_blamed(run, crossing, loss):
    result = run(SETUP, f"z = {crossing}  # <-\n({loss}).backward()")
    assert "[8, 1] and [8] broadcast to [8, 8]" in result.assert_blames("loss-broadcast").message
    assert any(node.marks for node in result.trace._report.graph.nodes)


def test_a_target_with_no_channel_axis(run):
    run("""
        model, image = nn.Conv2d(3, 1, 1), torch.randn(5, 3, 6, 6)
        F.l1_loss(model(image), image[:, 0]).backward()  # <-
    """).assert_blames("loss-broadcast")


@pytest.mark.parametrize(
    "loss",
    [
        "F.mse_loss(flat, y) + (out - column).square().mean()",
        "(out[:1] - y[:1]).square().mean()",
        "(out - y[:5]).abs().mean()",
        "(flat[:, None] - y).abs().mean()",
        "(flat - y.view(-1, 1)).abs().mean()",
        "(out - y[None]).abs().mean()",
        "(out * flat).mean()",
        "(0.5 * (out.square() + (flat - y).abs())).mean()",
        "((out - y).relu() * (column > y)).mean()",
        "(out - y).abs().min(1).values.mean()",
        "(out - y).square().neg().logsumexp(1).mean()",
        "(out - y).exp().sum(1).log().mean()",
        "(out.square() + y.square() - 2 * out @ column.T).mean()",
        "F.cross_entropy(out * y, torch.arange(8))",
        "Normal(out, 1.0).log_prob(y).logsumexp(0).mean()",
        "Bernoulli(logits=flat).log_prob(torch.rand(8, 8).round()).mean()",
        "nn.Linear(8, 1)((out * y).sin()).mean()",
    ],
)
def test_look_alikes_are_quiet(run, loss):
    run(SETUP, f"({loss}).backward()").assert_quiet()


def test_two_outputs_that_the_loss_itself_pairs_are_quiet(run):
    run(
        SETUP, "wins = model(x + 1)[:, 0].unsqueeze(1)\n(wins - flat).square().mean().backward()"
    ).assert_quiet()


@pytest.mark.parametrize(
    "loss",
    [
        "torch.linalg.vector_norm(p - y)",
        "torch.dist(p, y)",
        "F.gaussian_nll_loss(p, y, torch.ones_like(p))",
        "F.poisson_nll_loss(p, y)",
        "-torch.xlogy(y, p.sigmoid()).mean()",
        "(p - y).absolute().ravel().mean()",
    ],
)
def test_each_spelling_of_a_distance(run, loss):
    program = "y, p = torch.rand(8), nn.Linear(4, 1)(torch.randn(8, 4)){}\n({}).backward()  # <-"
    run(program.format("", loss)).assert_blames("loss-broadcast")
    run(program.format(".squeeze(1)", loss)).assert_quiet()


OBJECTIVES = {
    "a mask after the mean": (
        f"mask = (y >= 1).float()\neach = {CROSS_ENTROPY}  # <-\nloss = (each * mask).sum() / mask.sum().clamp(min=1)",
        'loss = (F.cross_entropy(head(h), y, reduction="none") * (y > 0)).mean()',
        f"loss = ({CROSS_ENTROPY} * (y > 0)).sum() / 100",
    ),
    "weights after the mean": (
        "error = (head(h)[:, 0] - y).square().mean()  # <-\nloss = (torch.rand(12) * error).mean()",
        "loss = (torch.rand(12) * (head(h)[:, 0] - y).square()).mean()",
        "loss = (torch.rand(3) * (head(h)[:, 0] - y).square().mean()).sum()",
    ),
}


@pytest.mark.parametrize(("broken", "fixed", "alike"), OBJECTIVES.values(), ids=OBJECTIVES)
def test_a_loss_that_does_not_do_what_it_says(train_classifier, broken, fixed, alike):
    train_classifier(broken).assert_blames("loss-broadcast")
    train_classifier(fixed).assert_quiet()
    train_classifier(alike).assert_quiet()


@pytest.mark.parametrize(
    ("target", "loss"),
    [
        ("y = x.sum(1, keepdim=not is_odd)", "loss = (model(x) - y).square().mean()  # <-"),
        ("y = x.sum(1, keepdim=not is_odd)", "loss = F.l1_loss(model(x), y)  # <-"),
        (
            "with torch.no_grad(): y = x[:, 0] + model(x).sum(1, keepdim=is_odd)  # <-",
            "loss = (model(x)[:, 0] - y).square().mean()",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_broadcast_in_a_single_late_step(run, target, loss):
    program = f"""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(1, 31):
            is_odd, x = step == {{}}, torch.randn(1 + step % 7 * 3, 4)
            {target}
            {loss}
            optimizer.zero_grad(), loss.backward(), optimizer.step()
    """
    run(program.format(23)).assert_blames("loss-broadcast")
    run(program.format(0)).assert_quiet()
