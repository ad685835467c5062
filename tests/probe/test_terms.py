"""The values, norms and cosines of `t.terms`, against plain torch."""

import pytest
import torch

HEADS = """
trunk, actor, critic = nn.Linear(4, 8), nn.Linear(8, 1), nn.Linear(8, 1)
parameters = [*trunk.parameters(), *actor.parameters(), *critic.parameters()]
optimizer = torch.optim.SGD(parameters, lr=0.01)

def losses():
    hidden = trunk(torch.randn(6, 4))
    return actor(hidden).square().mean(), critic(hidden).abs().mean(), critic.weight.norm()
"""


def test_the_cosine_is_taken_on_the_parameters_that_terms_share(run):
    program = "a, b, c = losses()\n(a - 0.5 * b + c).backward(retain_graph=True)"
    result = run(HEADS, program, probe=True)
    a, b, c, parameters = (result.names[name] for name in ("a", "b", "c", "parameters"))
    terms = [a, -0.5 * b, c]

    def gradients(term):
        return torch.autograd.grad(term, parameters, retain_graph=True, allow_unused=True)

    for row, term in zip(result.trace.terms, terms, strict=True):
        both = zip(gradients(term), gradients(sum(t for t in terms if t is not term)), strict=True)
        shared = [torch.stack(pair).flatten(1) for pair in both if None not in pair]
        expected = torch.cosine_similarity(*torch.cat(shared, 1), dim=0)
        assert row.cosine == pytest.approx(expected.item(), abs=1e-5)


def test_terms_that_share_nothing_have_no_cosine(run):
    result = run(HEADS, "a, b, c = losses()\n(a + c).backward()", probe=True)
    assert [row.cosine for row in result.trace.terms] == [None, None]


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_terms_add_up_to_the_loss_of_their_step(run, passes, is_scaled):
    program = f"""
        scaler = torch.amp.GradScaler("cpu", enabled={is_scaled})
        for step in range(6):
            optimizer.zero_grad()
            total = 0
            for _ in range({passes}):
                a, b, c = losses()
                loss = (a + 0.5 * b) / {passes}
                scaler.scale(loss).backward()
                total += loss.item()
            scaler.step(optimizer)
            scaler.update()
    """
    result = run(HEADS, program, probe=True)
    rows = result.trace.terms
    assert [(row.name, row.step, row.norm_step) for row in rows] == [("a", 6, 4), ("0.5 * b", 6, 4)]
    assert sum(row.value for row in rows) == pytest.approx(result.names["total"], rel=1e-5)
    assert result.trace.history[-1].loss == pytest.approx(result.names["total"], rel=1e-5)


def test_the_only_term_is_the_loss(run):
    program = "loss = losses()[0]\nloss = loss / torch.tensor(30)\nloss.backward()"
    result = run(HEADS, program)
    (row,) = result.trace.terms
    assert (row.name, row.value) == ("loss", result.names["loss"].item())
