import textwrap

import pytest
from templates import CROSS_ENTROPY, LINEAR_AND_DATA, scheduled_loop, wide_and_narrow_net

KIND = "discarded-result"
TRAIN = """
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(2, 6, 4):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        {after_backward}
        optimizer.step()
        {after_step}
"""
PARTS = """
    class Snap(nn.Module):
        def forward(self, h):
            soft = 2 * h.tanh()
            return soft + (soft.round() - soft).detach(), soft.round().long()

    class Attend(nn.Module):
        def forward(self, h):
            weights = (h @ h.T).softmax(-1)
            shown = weights * 100
            return weights @ h, shown

    class Observer(nn.Module):
        def forward(self, h):
            self.calls = 1
            return h * 1

    def rotate(h):
        turned = h.roll(1, -1) * 0.5
        return turned
"""


def net(forward="pass", build="pass"):
    def block(text):
        return textwrap.indent(textwrap.dedent(text).strip("\n"), " " * 8)

    return (
        "class Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        "        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 1)\n"
        f"{block(build)}\n    def forward(self, x):\n        h = self.first(x)\n"
        f"{block(forward)}\n        return self.last(h)\nmodel = Net()"
    )


def train(after_backward="pass", after_step="pass"):
    return TRAIN.format(after_backward=after_backward, after_step=after_step)


@pytest.mark.parametrize(
    ("forward", "build"),
    [
        ("h.masked_fill(x > 0, 0)  # <-", "pass"),
        ("F.relu(h)  # <-", "pass"),
        ("F.dropout(h, 0.5, self.training)  # <-", "pass"),
        ("torch.tanh(h)  # <-", "pass"),
        ("h.detach()  # <-", "pass"),
        ("h.to(torch.float64)  # <-", "pass"),
        ("h + x  # <-", "pass"),
        ("F.max_pool1d(h, 2)  # <-", "pass"),
        ("h.abs().sqrt()  # <-", "pass"),
        ("if self.training: h.softmax(-1)  # <-", "pass"),
        ("mask = torch.ones(6, 4)\nmask.masked_fill(x > 0, 0)  # <-\nh = h * mask", "pass"),
        ("self.drop(h)  # <-", "self.drop = nn.Dropout()"),
        ("self.drop(x)  # <-\nh = h + x", "self.drop = nn.Dropout()"),
        ("self.acts(h)  # <-", "self.acts = nn.Sequential(nn.Tanh(), nn.Dropout())"),
        ("out = self.act(h)  # <-", "self.act = nn.ReLU()"),
        ("out = F.relu(h)  # <-", "pass"),
        ("out = h.relu()  # <-\nout = h * 2\nh = out", "pass"),
        ("h = self.norm(h)\nout = self.norm(h)  # <-", "self.norm = nn.LayerNorm(4)"),
        ("snapped, codes = self.snap(h)  # <-\nself.codes = codes", "self.snap = Snap()"),
        ("rotated = rotate(h)  # <-", "pass"),
        ("rotate(h)  # <-", "pass"),
        ("s = h * 2\nh = s.relu()\ns = s.masked_fill(x > 0, 0)  # <-", "pass"),
        ("unit = F.normalize(self.last.weight)  # <-", "pass"),
        ("for _ in range(2):\n    out = h + h.tanh()  # <-", "pass"),
    ],
)
def test_a_result_that_is_lost_in_forward(run, forward, build):
    result = run(PARTS, net(forward, build), train())
    result.assert_blames(KIND)
    assert f"{KIND}" in result.trace.to_dot().source


@pytest.mark.parametrize(
    "where",
    [
        {"after_step": "for p in model.parameters(): p.data.clamp(-0.01, 0.01)  # <-"},
        {"after_backward": "for p in model.parameters(): p.grad.data.clamp(-1, 1)  # <-"},
    ],
)
def test_a_clamp_that_is_lost_around_the_step(run, where):
    assert "`clamp_`" in run(net(), train(**where)).assert_blames(KIND).fix


def test_a_layer_that_is_starved_by_it_stays_one_unreachable_parameter(run):
    program = net("out = self.norm(h)  # <-", "self.norm = nn.LayerNorm(4)")
    run(program, train()).assert_blames("unreachable-parameter")


@pytest.mark.parametrize(
    ("forward", "build"),
    [
        ("h = h.masked_fill(x > 0, 0)", "pass"),
        ("h.masked_fill_(x > 0, 0)", "pass"),
        ("F.relu(h, inplace=True)", "pass"),
        ("self.act(h)", "self.act = nn.ReLU(inplace=True)"),
        ("torch.clamp(x, 0, 1, out=torch.empty_like(x))", "pass"),
        ("_ = h.tanh()", "pass"),
        ("torch.zeros(6, 4).copy_(h)", "pass"),
        ("best, index = h.max(1)\nself.index = index", "pass"),
        ("h, shown = self.attend(h)", "self.attend = Attend()"),
        ("self.kept = h.tanh()", "pass"),
        ("out = h.tanh()\nif not self.training:\n    return out", "pass"),
        ("out = h.tanh()\nself.show = lambda: out", "pass"),
        ("out = h.tanh()\nself.names = list(locals())", "pass"),
        ("out = h\nfor i in range(2):\n    h = h + out\n    out = h.tanh()", "pass"),
        ("try:\n    h.view(-1)\nexcept RuntimeError:\n    pass", "pass"),
        ("self.stats(h)", "self.stats = nn.BatchNorm1d(4, affine=False)"),
        ("self.observe(h)", "self.observe = Observer()"),
        ("self.tap(h)", "self.tap = nn.Tanh()\nself.tap.register_forward_hook(lambda *a: None)"),
        ("self.act(h)\nh = self.act(h)", "self.act = nn.Tanh()"),
    ],
)
def test_a_result_that_is_used_or_meant_to_be_left(run, forward, build):
    result = run(PARTS, net(forward, build), train())
    result.assert_quiet()
    assert KIND not in [note.kind for note in result.notes]


@pytest.mark.parametrize("line", ["h.to('cpu')", "h.view(6, 4)", "size = h.norm()"])
def test_a_line_that_is_only_left_over_is_a_note(run, line):
    result = run(net(line), train())
    result.assert_quiet()
    assert [note.kind for note in result.notes] == [KIND]


def test_a_dry_run_and_unread_probabilities_are_quiet(run):
    program = """
        model = nn.Sequential(nn.Dropout(), nn.LazyLinear(4), nn.Tanh(), nn.Linear(4, 4))
        x = torch.randn(4, 4)
        model(x)
        shape_test = model(x)
        logits = model(x)
        probabilities = logits.softmax(1)
        F.cross_entropy(logits, torch.arange(4)).backward()
    """
    run(program).assert_quiet()


@pytest.mark.parametrize("product", ["hvp", "vhp", "jvp", "vjp"])
def test_what_torch_leaves_unused_inside_a_derivative_is_quiet(run, product):
    program = f"""
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        x = torch.randn(4, 4)
        def energy(v):
            return model(v).pow(2).sum()
        product = torch.autograd.functional.{product}
        v = torch.tensor(1.0) if "{product}" == "vjp" else torch.ones_like(x)
        energy(x).backward()
        _, unread = product(energy, x, v)
    """
    run(program).assert_quiet()


LOST_LAYERS = [
    "self.mid = nn.Linear(4, 8)\nself.mid = nn.Linear(4, 4)  # <-",
    "norm = nn.LayerNorm(4)  # <-\nself.mid = nn.Tanh()",
    "nn.LayerNorm(4).to('cpu')  # <-\nself.mid = nn.Tanh()",
    "self.mid = Gate(nn.Linear(4, 4))  # <-",
    "self.mid = Gate(inner=nn.Sequential(nn.Linear(4, 4)))  # <-",
]
GATE = """
    class Gate(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.amount = nn.Parameter(torch.ones(()))

        def forward(self, h):
            return h * self.amount
"""


@pytest.mark.parametrize(
    "build",
    [
        *LOST_LAYERS,
        "inner = nn.Linear(4, 4)  # <-\nself.mid = Gate(inner)",
        "for _ in range(3):\n    self.mid = nn.Linear(4, 4)  # <-",
        "self.add_module('mid', nn.Linear(4, 8))\nself.add_module('mid', nn.Linear(4, 4))  # <-",
    ],
)
def test_a_layer_that_is_built_and_lost(run, build):
    run(GATE, net("h = self.mid(h)", build), train()).assert_blames(KIND)


def test_a_line_that_is_written_twice_matters_if_the_layer_is_called_twice(run):
    twice = "self.mid = nn.Linear(4, 4)\nself.mid = nn.Linear(4, 4)  # <-"
    run(net("h = self.mid(self.mid(h))", twice), train()).assert_blames(KIND)
    run(net("h = self.mid(h)", twice), train()).assert_quiet()


@pytest.mark.parametrize(
    "build",
    [
        "self.mid = nn.Linear(4, 8)\nif self.training:\n    self.mid = nn.Linear(4, 4)",
        "self.mid = nn.Linear(4, 4)\nself.mid = nn.Sequential(self.mid, nn.Tanh())",
        "self.mid = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 9))[:1]",
        "self.mid = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 9))\nself.mid[1] = nn.Tanh()",
        "self.mid = {'a': nn.Linear(4, 4), 'b': nn.Linear(4, 4)}['a']",
        "template = nn.Linear(4, 4)\nself.mid = copy.deepcopy(template)",
        "count = nn.Linear(4, 4).weight.numel()\nself.mid = nn.Tanh()",
    ],
)
def test_a_layer_that_is_swapped_cut_off_or_copied(run, build):
    run(net("h = self.mid(h)", build), train()).assert_quiet()


def test_a_subclass_may_replace_its_parents_head(run):
    subclass = """
        class Tuned(Net):
            def __init__(self):
                super().__init__()
                self.last = nn.Linear(4, 2)
        model = Tuned()
    """
    run(net(), subclass, train()).assert_quiet()


def test_a_dry_run_of_generated_code(run):
    run("""
        class Net(nn.Linear):
            def forward(self, x):
                return torch.add(F.linear(x, self.weight, self.bias), x)
        model, x = torch.fx.symbolic_trace(Net(4, 4)), torch.randn(8, 4)
        with torch.no_grad():
            model(x)
        model(x).square().mean().backward()
    """).assert_quiet()


TURNS_MODEL = """
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def error(x):
    return F.mse_loss(model(x), x[:, :1])  # <-
"""
LOST_TURNS = {
    "backward after the loop": """
        for batches in torch.randn(3, 4, 6, 4):
            optimizer.zero_grad()
            for x in batches:
                loss = error(x)
                loss.item()
            loss.backward()
            optimizer.step()
    """,
    "backward only in the turn that steps": """
        for turn, x in enumerate(torch.randn(12, 6, 4), 1):
            loss = error(x)
            if turn % 3 == 0:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    """,
    "from a late step on": """
        for step, batches in enumerate(torch.randn(24, 3, 6, 4)):
            optimizer.zero_grad()
            for turn, x in enumerate(batches):
                loss = error(x)
                if step < 12 or turn == 2:
                    loss.backward()
            optimizer.step()
    """,
}
HARMLESS_TURNS = {
    "accumulation": """
        for batches in torch.randn(3, 4, 6, 4):
            optimizer.zero_grad()
            for x in batches:
                (error(x) / 4).backward()
            optimizer.step()
    """,
    "a sum": """
        for batches in torch.randn(3, 4, 6, 4):
            optimizer.zero_grad()
            sum(error(x) for x in batches).backward()
            optimizer.step()
    """,
    "the best of several": """
        for batches in torch.randn(3, 4, 6, 4):
            optimizer.zero_grad()
            min(error(x) for x in batches).backward()
            optimizer.step()
    """,
    "the worst of several, by their numbers": """
        for batches in torch.randn(3, 4, 6, 4):
            optimizer.zero_grad()
            max([error(x) for x in batches], key=lambda loss: loss.item()).backward()
            optimizer.step()
    """,
    "a held-out loss from the same function": """
        for x, held_out in torch.randn(3, 2, 6, 4):
            error(held_out).item()
            optimizer.zero_grad()
            error(x).backward()
            optimizer.step()
    """,
    "two phases of one loop": """
        for x in torch.randn(4, 6, 4):
            for is_training in (False, True):
                loss = error(x) if model.train(is_training) else None
                if is_training:
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
    """,
}


@pytest.mark.parametrize("name", LOST_TURNS)
def test_turns_that_train_nothing(run, name):
    found = run(TURNS_MODEL, LOST_TURNS[name]).assert_blames("discarded-result")
    assert "only 1 of them" in found.message


@pytest.mark.parametrize("name", HARMLESS_TURNS)
def test_loops_that_need_no_backward_in_every_turn(run, name):
    run(TURNS_MODEL, HARMLESS_TURNS[name]).assert_quiet()


def test_a_loss_may_wait_for_its_own_optimizer(run):
    result = run("""
        nets = [nn.Linear(4, 1), nn.Linear(4, 1)]
        optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in nets]
        for x in torch.randn(3, 6, 4):
            for loss, optimizer in zip([net(x).sum() for net in nets], optimizers):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    """)
    assert not result.trace.findings


def test_an_unread_output_that_also_feeds_a_metric(train_classifier):
    setup = """
class Snap(nn.Module):
    def forward(self, h):
        hard = h + (h.round() - h).detach()
        return hard, hard.round().long()
snap = Snap()
"""
    body = f"{{}}, codes = snap(h)  # <-\nloss = {CROSS_ENTROPY}\nused = codes.unique()"
    train_classifier(body.format("snapped"), setup).assert_blames("discarded-result")
    train_classifier(body.format("h"), setup).assert_quiet()
    train_classifier(body.format("_"), setup).assert_quiet()


def test_a_result_that_its_module_keeps_is_not_lost(run):
    cell = """
        class Cell(nn.Module):
            def forward(self, h):
                {} = fired = h.sigmoid()
                return fired
    """
    forward = """h = self.wide(x) + self.narrow(x)[:, :1]
                out = self.cell(h)  # <-
                return h"""
    model = wide_and_narrow_net(forward, "self.cell = Cell()")
    run(cell.format("self.state"), model, scheduled_loop()).assert_quiet()


def test_a_loss_of_several_lines_that_is_lost_is_one_finding(run):
    run(
        LINEAR_AND_DATA,
        """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            for rows, targets in zip(x.chunk(4), y.chunk(4)):
                error = F.mse_loss(model(rows), targets)
                loss = error / 4  # <-
            loss.backward()
            optimizer.step()
    """,
    ).assert_blames("discarded-result")
