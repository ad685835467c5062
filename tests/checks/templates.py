"""Pieces of programs that the tests of several kinds share."""

import textwrap

from facts import Training

ENCODER_AND_HEAD = """
    encoder, head = nn.Linear(4, 6), nn.Linear(6, 1)
    optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
    x = torch.randn(8, 4)
"""
BACKWARD_AND_STEP = """
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""

SMALL_NET = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.out = nn.Linear(4, 1)
            {init}
        def forward(self, x):
            {forward}
            return self.out(x)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
TWO_STEPS = """
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
"""


def small_net(init="pass", forward="pass"):
    return SMALL_NET.format(init=init, forward=forward)


MLP_AND_SCALER = """
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    total, kept, x = 0, [], torch.randn(8, 4)
"""
CALLS = {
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


def loop_of_calls(order, *extra):
    """Four rounds of these words. A star marks the one to blame."""
    lines = [CALLS[word.strip("*")] + "  # <-" * word.endswith("*") for word in order.split()]
    return "for _ in range(4):\n" + textwrap.indent("\n".join([*lines, *extra]), "    ")


OPERATION_BETWEEN_LAYERS = """
    first, last = nn.Linear(4, {width}), nn.Linear({width}, 1)
    optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], lr=0.01)
    {setup}
    for step in range(3):
        x = torch.randn(8, 4)
        h = first(x)
        h = {middle}  # <-
        optimizer.zero_grad()
        (last(h) - 1).square().mean().backward()
        {then}
"""


def between_layers(middle, width=3, setup="pass", then="optimizer.step()"):
    return OPERATION_BETWEEN_LAYERS.format(middle=middle, width=width, setup=setup, then=then)


LINEAR_AND_INPUT = "model, x = nn.Linear(4, 4), torch.randn(3, 4)"
SAVED_RESULT = "y = model(x).exp()"

MODEL_AND_CONTAINERS = """
    import collections, dataclasses, functools, types
    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    total, kept, table = 0, [], {}
    log = types.SimpleNamespace(outputs=[])
"""
ACTIVATION_BYTES = 8 * 64 * 4  # bytes


def indented(lines):
    return textwrap.indent("\n".join(textwrap.dedent(line).strip("\n") for line in lines), "    ")


def training_loop(*after, steps=8):
    step = """
        logits = model(torch.randn(8, 4))
        loss = logits.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    """
    return f"for step in range({steps}):\n" + indented([step, *after])


def evaluation_loop(*body, batches=6):
    return f"for batch in range({batches}):\n" + indented(body)


def growth_findings(result):
    assert result.error is None
    return [each for each in result.trace.findings if each.kind in ("graph-leak", "memory-growth")]


TWO_LAYER_LOOP = """
first, last = nn.Linear(4, 8), nn.Linear(8, 1)
parameters = [*first.parameters(), *last.parameters()]
{setup}
for step in range(1, {steps} + 1):
    x = torch.randn(32, 4)
    h = first(x).tanh()
{forward}
    optimizer.zero_grad()
    loss = (last(h) - x[:, :1]).square().mean()
    loss.backward()
{update}
"""
PLAIN_SGD = "optimizer = torch.optim.SGD(parameters, lr=0.05)"

LINEAR_AND_DATA = "model, x, y = nn.Linear(4, 1), torch.randn(16, 4), torch.randn(16, 1)"

BODY_AND_HEAD = """
body, head = nn.Linear(4, 8), nn.Linear(8, 1)
model = nn.Sequential(body, nn.Tanh(), head)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""

REGRESSION_DATA = "x, y = torch.randn(16, 4), torch.randn(16, 1)"

CLASSIFIER_LOOP = """
encoder, head = nn.Linear(6, 8), nn.Linear(8, 5)
parameters = [*encoder.parameters(), *head.parameters()]
optimizer = torch.optim.SGD(parameters, lr=0.05)
{setup}
for step in range({steps}):
    x, y = torch.randn(12, 6), torch.randint(5, (12,))
    h = encoder(x).tanh()
    {body}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
CROSS_ENTROPY = "F.cross_entropy(head(h), y)"

SCHEDULED_LOOP = """
    optimizer = torch.optim.{optimizer}(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / {warm_up}))
    for x in torch.randn(6, 16, 8):
        optimizer.zero_grad()
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
        schedule.step()
"""


def scheduled_loop(optimizer="Adam", warm_up=1):
    return SCHEDULED_LOOP.format(optimizer=optimizer, warm_up=warm_up)


def wide_and_narrow_net(forward, more="pass"):
    return f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.wide, self.narrow = nn.Linear(8, 64), nn.Linear(8, 2)
                {more}
            def forward(self, x, extra=None):
                {forward}
        model = Net()
    """


def assert_noted(result, kind):
    result.assert_quiet()
    assert kind in [note.kind for note in result.notes]


def alarms_of(training):
    findings = training.diagnosis().findings
    return [(f.kind, f.location.line, f.parameters) for f in findings if f.severity != "note"]


def healthy_training(steps=5):
    return Training("a", "b").steps(steps, a=1, b=1)


LATE_BESIDE_A_PENALTY = """
    body, head = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
    for step in range(1, 41):
        x = torch.randn(8, 4)
        {forward}  # <-
        penalty = sum(weight.square().sum() for weight in body.parameters())
        optimizer.zero_grad()
        (1e-3 * penalty + head(h).square().mean()).backward()
        optimizer.step()
"""
