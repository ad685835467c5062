"""The search of `diff` for a line, where no value is simply wrong: a route, a layer or a phase."""

import pytest

PROGRAM = """
    torch.manual_seed(1)
    first, second, head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)
    extra, gain = nn.Linear(8, 8, bias=False), nn.Parameter(torch.ones(8))
    nn.init.zeros_(extra.weight)
    model = nn.ModuleList([first, second, head, extra])
    optimizer = torch.optim.SGD([*model.parameters(), gain], lr=0.1)
    for x in torch.randn(3, 6, 8):
        a = first(x).tanh()
        b = second(a)
        c = b.relu()
        out = head(c)
        loss = out.square().mean() + c.mean() + b.mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
INFERENCE = """
    torch.manual_seed(1)
    body, boxes, scores = nn.Linear(8, 8), nn.Linear(8, 4), nn.Linear(8, 3)
    with torch.no_grad():
        h = body(torch.randn(6, 8))
        where = boxes(h)
        logits = scores(h)
        chances = logits.softmax(-1)
"""
EXTRA = ("b = second(a)", "b = second(a) + extra(a)")
HALVED = ("optimizer.step()", "head.bias.grad.mul_(0.5); optimizer.step()")
UNCLEARED = ("optimizer.zero_grad()", "pass")
SEEDED = ("loss.backward()", "out.backward(torch.ones_like(out))")
FROZEN = ("nn.init.zeros_(extra.weight)", "head.bias.requires_grad_(False)")


@pytest.mark.parametrize(
    ("edit", "before", "words", "line"),
    [
        (("head(c)", "head(a)"), (), "is given `a`, and `c` in the reference", "head(a)"),
        (("c = b.relu()", "c = b"), (), "then puts it through `relu`", "b = second(a)"),
        (EXTRA, (), "trains `3.weight`, which has no counterpart", "extra(a)"),
        (FROZEN, (), "`2.bias` gets a gradient only in the reference", "head(c)"),
        (("optim.SGD", "optim.Adam"), (), "is Adam, and SGD in the reference", "optim.Adam"),
        (UNCLEARED, (), "In this run, the gradient of `2.bias` still holds", "backward"),
        (UNCLEARED[::-1], UNCLEARED, "In the reference, the gradient of", "backward"),
        (HALVED[::-1], HALVED, "Only the reference changes them", "optimizer.step()"),
        (("first(x)", "first(x[:4])"), (), "values that this run does not give it", "x[:4]"),
        (("(torch.ones_like", "(2 * torch.ones_like"), SEEDED, "`out` is 2 times", "head(c)"),
    ],
)
def test_the_line_of_a_training_run(edited, edit, before, words, line):
    edited(PROGRAM, *edit, before=before).assert_blamed(words, line=line)


def test_a_detour_that_changes_nothing_is_no_difference(edited):
    edited(PROGRAM, "head(c)", "head(c.neg().neg())").assert_clean()


def test_a_layer_that_only_the_reference_trains(edited):
    (finding,) = edited(PROGRAM, *EXTRA[::-1], before=EXTRA).findings
    assert finding.message == "the reference trains `3.weight`, and this run uses no such weights"


def test_a_run_without_backward_is_not_accused_of_a_hidden_write(edited):
    (finding,) = edited(PROGRAM, "loss.backward()", "pass").findings
    assert finding.message.endswith("only the reference called backward in step 1")


def test_a_run_without_an_update_is_inconclusive(edited):
    diagnosis = edited(PROGRAM, "optimizer.step()", "pass")
    assert diagnosis.verdict == "inconclusive"
    assert "only one of the runs has an update" in str(diagnosis)


def test_an_output_that_the_other_run_lacks(edited):
    diagnosis = edited(INFERENCE, "chances = logits.softmax(-1)", "pass")
    diagnosis.assert_blamed("then puts it through `softmax`", line="scores(h)")


def test_another_layer_with_the_same_number_is_not_blamed_for_its_settings(edited):
    (finding,) = edited(INFERENCE, "where = boxes(h)", "pass").findings
    assert finding.message.endswith("`h` agrees, but the reference then puts it through `linear`")


def test_the_graph_shows_where_the_runs_diverge(edited):
    graph = edited(PROGRAM, "b.relu()", "b.sigmoid()").graph
    assert [graph[name].agrees for name in ("b", "c", "out")] == [True, False, False]
    assert [node.variable for node in graph if node.marks] == ["c"]
