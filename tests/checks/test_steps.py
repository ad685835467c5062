"""step-order, freed-graph and graph-leak."""

import textwrap

import pytest

MODEL = """
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    total, kept, x = 0, [], torch.randn(8, 4)
"""
WORDS = {
    "forward": "loss = model(x).square().mean()",
    "backward": "model(x).square().mean().backward()",
    "spend": "loss.backward()",
    "scaled": "scaler.scale(model(x).square().mean()).backward()",
    "zero": "optimizer.zero_grad()",
    "zeros": "optimizer.zero_grad(set_to_none=False)",
    "step": "optimizer.step()",
    "clip": "nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
    "unscale": "scaler.unscale_(optimizer)",
    "scaler": "scaler.step(optimizer); scaler.update()",
    "read": "sizes = [p.grad.norm() for p in model.parameters()]",
    "rebuild": "optimizer = torch.optim.Adam(model.parameters())",
    "plain": "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)",
    "reload": "model.load_state_dict(model.state_dict())",
}


def loop(order, *extra):
    """Four rounds of these words. A star marks the one to blame."""
    lines = [WORDS[word.strip("*")] + "  # <-" * word.endswith("*") for word in order.split()]
    return "for _ in range(4):\n" + textwrap.indent("\n".join([*lines, *extra]), "    ")


@pytest.mark.parametrize(
    "order",
    [
        "backward zero* step",
        "backward zeros* step",
        "zero step* backward",
        "backward* step",
        "zero backward*",
        "zero forward step*",
        "zero clip* backward step",
        "zero backward step clip*",
        "zero scaled clip* scaler",
        "zero scaled step*",
        "rebuild* zero backward step",
    ],
)
def test_a_wrong_order(run, order):
    run(MODEL, loop(order)).assert_blames("step-order")


def test_clearing_between_micro_batches(run):
    inner = textwrap.indent(loop("zero* backward"), "    ")
    run(MODEL, f"for _ in range(3):\n{inner}\n    optimizer.step()").assert_blames("step-order")


@pytest.mark.parametrize(
    "order",
    [
        "zero backward step",
        "backward step zeros",
        "zero backward backward clip step",
        "step zero backward",  # each step applies the round before
        "zero backward read zero backward step",
        "zero scaled unscale clip scaler",
        "plain zero backward step",
        "reload rebuild zero backward step",
    ],
)
def test_a_right_order(run, order):
    run(MODEL, loop(order)).assert_quiet()


def test_a_warm_up_pass_is_a_note(run):
    result = run(MODEL, WORDS["backward"], loop("zero backward step"))
    result.assert_quiet()
    assert [note.kind for note in result.notes] == ["step-order"]


def test_a_second_optimizer_that_never_steps(run):
    split = """
        del optimizer
        other = torch.optim.Adam(model[0].parameters())  # <-
        optimizer = torch.optim.Adam(model[2].parameters())
    """
    run(split, loop("zero backward step", "other.zero_grad()"), before=MODEL).assert_blames(
        "step-order"
    )
    both = loop("zero backward step", "other.step(); other.zero_grad()")
    run(split, both, before=MODEL).assert_quiet()


def test_descent_by_hand_must_clear_too(run):
    program = """
        w = torch.randn(3, requires_grad=True)
        for _ in range(3):
            w.square().sum().backward()  # <-
            w.data -= 0.1 * w.grad
            {}
    """
    run(program.format("pass")).assert_blames("step-order")
    run(program.format("w.grad.zero_()")).assert_quiet()
    run(program.format("w.grad.mul_(0.9)")).assert_quiet()


def test_a_subclass_that_calls_super_steps_once(run):
    subclass = """
        class Logged(torch.optim.Adam):
            def step(self):
                return super().step()
        optimizer = Logged(model.parameters())
    """
    result = run(subclass, loop("zero backward step"), before=MODEL)
    result.assert_quiet()
    assert "in 4 steps" in str(result.trace)


def test_a_value_computed_once_and_used_in_every_step(run):
    used = loop("zero", "(model[2](shared)).sum().backward()", WORDS["step"])
    finding = run(MODEL, "shared = model[:2](x)  # <-", used).assert_blames("freed-graph")
    assert "`shared`" in finding.message
    assert "retain_graph" not in finding.fix
    assert [span.label for span in finding.spans] == [
        "used again here",
        "freed here, and needed here again",
    ]


def test_two_losses_that_share_a_forward(run):
    two = "out = model(x).exp()\na, b = out.sum(), out.mean()\na.backward({})  # <-\nb.backward()"
    run(MODEL, two.format("")).assert_blames("freed-graph")
    run(MODEL, two.format("retain_graph=True")).assert_quiet()


def test_a_sum_of_forward_passes_leaks_unless_it_is_differentiated(run):
    summed = loop("forward", "total += loss  # <-")
    run(MODEL, loop("zero backward step"), summed).assert_blames("graph-leak")
    run(MODEL, summed, "total.backward()", WORDS["step"]).assert_quiet()


def test_graphs_kept_for_a_later_backward_are_no_leak(run):
    actor = "actor = nn.Linear(4, 1); actors = torch.optim.SGD(actor.parameters(), lr=0.1)"
    episode = loop("zero backward step", "kept.append(actor(x).mean()); total += kept[-1]")
    run(MODEL, actor, episode, "total.backward(); actors.step()").assert_quiet()
