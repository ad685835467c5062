import textwrap
import warnings

import pytest
import torch

KIND = "frozen-parameter"
MODEL = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Embedding(8, 4), nn.Tanh())
            self.head = nn.Linear(4, 1)

        def forward(self, x):
            return self.head(self.body(x))

    model = Net()
    table = model.body[0].weight
"""
SGD = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)"
MOMENTUM = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)"
DECAY = "optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)"


def loop(start="pass", clear="optimizer.zero_grad()", before_step="pass", after_step="pass"):
    return f"""
        for step in range(5):
            {start}
            {clear}
            model(torch.randint(8, (6,))).square().mean().backward()
            {before_step}
            optimizer.step()
            {after_step}
    """


FLAGS = [
    "model.body.requires_grad = False  # <-",
    "model.requires_grad = False  # <-",
    "model.body.trainable = False  # <-",
    "model.body.requires_grad_ = False  # <-",
    "for child in list(model.children())[:1]:\n    child.requires_grad = False  # <-",
    "for p in model.body.parameters():\n    p.require_grad = False  # <-",
    "table.requires_grad_ = False  # <-",
    "table.required_grad = False  # <-",
    "table.requries_grad = False  # <-",
    "table.trainable = False  # <-",
]
ON_ALIASES = [
    "table.data.requires_grad = False  # <-",
    "table.detach().requires_grad_(False)  # <-",
    "for name, value in model.body.state_dict().items():\n    value.requires_grad = False  # <-",
]


@pytest.mark.parametrize("flag", FLAGS + ON_ALIASES)
def test_a_flag_that_torch_does_not_read(run, flag):
    result = run(MODEL, flag, SGD, loop())
    assert "body.0.weight" in result.assert_blames(KIND).parameters
    assert KIND in result.trace.to_dot().source


@pytest.mark.parametrize("flag", FLAGS)
def test_a_flag_that_was_set_before_the_block(run, flag):
    (finding,) = run(SGD, loop(), before=textwrap.dedent(MODEL) + flag).alarms
    assert finding.kind == KIND
    assert finding.location.source.endswith("# <-")


def test_a_flag_that_is_set_late_or_before_a_step_by_hand(run):
    late = "if step == 3: model.head.requires_grad = False  # <-"
    run(MODEL, SGD, loop(late)).assert_blames(KIND)
    by_hand = """
        model.head.requires_grad = False  # <-
        model(torch.arange(8)).sum().backward()
        with torch.no_grad():
            for p in model.parameters():
                p -= 0.1 * p.grad
    """
    run(MODEL, by_hand).assert_blames(KIND)


def test_a_flag_whose_line_is_not_in_the_source(run):
    (finding,) = run(MODEL, "setattr(model.head, 'requires_grad', False)", SGD, loop()).alarms
    assert "self.head" in finding.location.source


@pytest.mark.parametrize(
    "parts",
    [
        ("model.body.requires_grad_(False)", SGD),
        ("model.body.requires_grad = False\nmodel.body.requires_grad_(False)", SGD),
        ("model.body.requires_grad = True", SGD),
        ("table.data.requires_grad = False\ntable.data.requires_grad = True", SGD),
        ("model.body.trainable = False\nprint(model.body.trainable)", SGD),
        ("model.body.requires_bias = False", SGD),
        (
            "model.body.requires_grad = False",
            "optimizer = torch.optim.SGD([{'params': [table], 'lr': 0}, {'params': model.head.parameters()}], 0.1)",
        ),
    ],
)
def test_a_flag_that_does_no_harm(run, parts):
    assert KIND not in [finding.kind for finding in run(MODEL, *parts, loop()).trace.findings]


def test_a_flag_that_is_only_off_between_steps(run):
    flips = loop("model.head.requires_grad = True", after_step="model.head.requires_grad = False")
    run(MODEL, SGD, flips).assert_quiet()


FREEZE = "if step == 2: table.requires_grad = False  # <-"


def test_a_zeroed_gradient_lets_momentum_go_on(run):
    zeroing = loop(FREEZE, "optimizer.zero_grad(set_to_none=False)")
    assert "is zero" in run(MODEL, MOMENTUM, zeroing).assert_blames(KIND).message
    run(MODEL, SGD, zeroing).assert_quiet()
    run(MODEL, MOMENTUM, loop(FREEZE)).assert_quiet()


def test_a_stale_gradient_is_applied_again(run):
    clear = "[setattr(p, 'grad', None) for p in model.parameters() if p.requires_grad]"
    assert "applied again" in run(MODEL, SGD, loop(FREEZE, clear)).assert_blames(KIND).message


def test_a_moving_average_is_frozen_and_moves(run):
    average = "average = copy.deepcopy(model).requires_grad_(False)"
    follow = "for a, p in zip(average.parameters(), model.parameters()): a.data.lerp_(p.data, 0.1)"
    run(MODEL, average, DECAY, loop(after_step=follow)).assert_quiet()


HOOK = "keep = (torch.arange(8) >= 6)[:, None]\ntable.register_hook(lambda grad: grad * keep)"


def test_weight_decay_moves_masked_rows(run):
    blamed = f"{DECAY}  # <-"
    finding = run(MODEL, HOOK, blamed, loop()).assert_blames(KIND)
    assert "register_hook" in finding.spans[0].source
    run(MODEL, blamed, loop(before_step="table.grad[:6] = 0")).assert_blames(KIND)
    run(MODEL, blamed, loop(before_step="table.grad.data[:, :2] *= 0")).assert_blames(KIND)


def test_momentum_moves_rows_that_are_masked_late(run):
    late = loop(before_step="if step > 1: table.grad[:6] = 0  # <-")
    assert "momentum" in run(MODEL, MOMENTUM, late).assert_blames(KIND).message


@pytest.mark.parametrize(
    "parts",
    [
        (HOOK, MOMENTUM, loop()),
        (HOOK, DECAY, "rows = table.data[:6].clone()", loop(after_step="table.data[:6] = rows")),
        (HOOK, DECAY, "table.data[:6] = 0", loop()),
        ("table.register_hook(lambda grad: grad.clamp(-1, 1))", DECAY, loop()),
        ("table.register_hook(lambda grad: F.dropout(grad))", DECAY, loop()),
    ],
)
def test_rows_that_stay_or_were_not_meant_to(run, parts):
    run(MODEL, *parts).assert_quiet()


def test_watching_a_masked_parameter_changes_nothing(run):
    traced, bare = (run(MODEL, HOOK, DECAY, loop(), traced=each) for each in (True, False))
    assert torch.equal(traced.names["table"], bare.names["table"])
    assert len(traced.names["table"]._backward_hooks) == 1
    with warnings.catch_warnings(action="error"):
        pickled = loop(
            before_step="table.grad[:6] = 0", after_step="__import__('pickle').dumps(table)"
        )
        assert run(MODEL, DECAY, pickled).error is None


def test_freezing_a_model_whose_phase_has_ended_is_quiet(run):
    run("""
        for phase in range(2):
            model = nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(4):
                optimizer.zero_grad()
                model(torch.randn(8, 4)).square().mean().backward()
                optimizer.step()
            if phase == 0:
                first = model.requires_grad_(False)
    """).assert_quiet()
