import textwrap

import pytest
from templates import CROSS_ENTROPY, TWO_STEPS, small_net

KIND = "tied-by-accident"
TRAIN = """
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for x in torch.randn(4, 16, 4):
        optimizer.zero_grad()
        F.cross_entropy(model(x), (x[:, 0] > 0).long()).backward()
        optimizer.step()
"""
STACK = """
def block():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())

class Net(nn.Module):
    def __init__(self):
        super().__init__()
{}

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

model = Net()
"""
REPEATS = [
    "self.layers = nn.ModuleList([nn.Linear(4, 4)] * 3)  # <-",
    "self.layers = nn.Sequential(*3 * [nn.Linear(4, 4), nn.Tanh()])  # <-",
    "self.layers = nn.ModuleList([block()] * 3)  # <-",
    "self.layers = nn.ModuleList([copy.deepcopy(block())] * 3)  # <-",
    "layers = [nn.Linear(4, 4)]\nlayers += [nn.Linear(4, 4)] * 2  # <-\nself.layers = nn.ModuleList(layers)",
    "self.layers = nn.ModuleList()\nself.layers.extend((nn.Linear(4, 4),) * 2)  # <-",
    "self.layers = nn.ModuleList(__import__('itertools').repeat(nn.Linear(4, 4), 2))  # <-",
]


def stack(build):
    return STACK.format(textwrap.indent(build, " " * 8))


@pytest.mark.parametrize("build", REPEATS)
def test_a_layer_that_is_built_once_and_repeated(run, build):
    result = run(stack(build), TRAIN)
    result.assert_blames(KIND)
    assert KIND in result.trace.to_dot().source


@pytest.mark.parametrize("build", REPEATS)
def test_a_layer_that_was_repeated_before_the_block(run, build):
    (finding,) = run(TRAIN, before=stack(build)).alarms
    assert finding.kind == KIND
    assert finding.location.source.endswith("# <-")


@pytest.mark.parametrize(
    ("build", "notes"),
    [
        ("self.layers = nn.ModuleList([block() for _ in range(3)])", 0),
        ("self.layers = nn.ModuleList([block()] + [nn.Tanh()] * 3)", 0),
        ("shared = block()\nself.layers = nn.ModuleList([shared] * 3)", 1),
        ("layer = block()\nself.layers = nn.ModuleList([layer] * 3)", 1),
        ("layer = block()\nself.layers = nn.ModuleList([layer] * 3 + [nn.Tanh()] * 2)", 1),
    ],
)
def test_separate_layers_and_one_that_is_built_on_its_own_line(run, build, notes):
    for result in (run(stack(build), TRAIN), run(TRAIN, before=stack(build))):
        result.assert_quiet()
        assert [note.kind for note in result.notes] == [KIND] * notes


def test_a_parameter_that_is_repeated(run):
    program = "gains = nn.ParameterList([nn.Parameter(torch.ones(2))] * 3)  # <-"
    run(program, "(gains[0] * gains[1] * gains[2]).sum().backward()").assert_blames(KIND)


MLP = "model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 5))\n"
CONSTANT = "for p in model.parameters():\n    nn.init.constant_(p, 0.1)  # <-"
WIDENED = """
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
model[0].weight = nn.Parameter(model[0].weight.data.repeat(2, 1){})  # <-
model[0].bias = nn.Parameter(model[0].bias.data.repeat(2))
model[2].weight = nn.Parameter(model[2].weight.data.repeat(1, 2) / 2)
"""
CONVOLUTIONS = """
model = nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 6, 2), nn.Tanh(), nn.Flatten(), nn.Linear(6, 2))
for p in model.parameters():
    p.data.fill_(0.1)  # <-
"""
MATRICES = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1 = nn.Parameter(torch.full((4, 8), 0.1))  # <-
        self.w2 = nn.Parameter(torch.full((8, 2), 0.1))

    def forward(self, x):
        return (x @ self.w1).tanh() @ self.w2

model = Net()
"""
TWINS = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.one = nn.Linear(4, 2)
        self.two = copy.deepcopy(self.one)  # <-
        self.router = {}

    def forward(self, x):
        share = self.router(x).sigmoid() if self.router else 0.5
        return share * self.one(x) + (1 - share) * self.two(x)

model = Net()
"""
EQUAL = [MLP + CONSTANT, WIDENED.format(""), CONVOLUTIONS, MATRICES, TWINS.format(None)]


@pytest.mark.parametrize("model", EQUAL)
def test_units_that_stay_equal(run, model):
    run(model, TRAIN).assert_blames(KIND)
    assert [finding.kind for finding in run(TRAIN, before=model).alarms] == [KIND]


def test_twins_whose_rows_get_opposite_gradients(run):
    margin = """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(4, 1, 4):
            optimizer.zero_grad()
            good, bad = model(x)[0]
            F.softplus(bad - good).backward()
            optimizer.step()
    """
    run(TWINS.format(None), margin).assert_blames(KIND)


@pytest.mark.parametrize(
    "model",
    [
        MLP,
        MLP + "nn.init.zeros_(model[4].weight); nn.init.zeros_(model[4].bias)",
        MLP + "nn.init.constant_(model[0].weight, 0.1); nn.init.zeros_(model[0].bias)",
        WIDENED.format(" + 0.01 * torch.randn(8, 4)"),
        TWINS.format("nn.Linear(4, 1)"),
    ],
)
def test_units_that_start_equal_and_part_or_are_outputs(run, model):
    result = run(model, TRAIN)
    result.assert_quiet()
    assert KIND not in [note.kind for note in result.notes]


@pytest.mark.parametrize(
    "average",
    [
        "slow.copy_(0.9 * slow + 0.1 * quick)",
        "slow.data.mul_(0.9).add_(quick.data, alpha=0.1)",
        "slow.lerp_(quick, 0.1)",
    ],
)
def test_a_moving_average_of_a_weight_with_itself(train_classifier, average):
    body = f"""
with torch.no_grad():
    for slow, quick in zip(target.parameters(), encoder.parameters()):
        {average}  # <-
h = encoder(x)
loss = {CROSS_ENTROPY}
"""
    train_classifier(body, "target = encoder").assert_blames("tied-by-accident")
    train_classifier(body, "target = copy.deepcopy(encoder)").assert_quiet()


def test_weight_decay_by_hand_is_no_moving_average(train_classifier):
    decay = "with torch.no_grad():\n    for p in parameters:\n        p.add_(p, alpha=-1e-3)"
    train_classifier(f"{decay}\nh = encoder(x)\nloss = {CROSS_ENTROPY}").assert_quiet()


def test_a_repeated_parameter_in_a_list_that_a_module_holds(run):
    net = small_net(
        "self.gains = [nn.Parameter(torch.ones(4))] * 3  # <-\n            self.held = nn.ParameterList(self.gains[:1])",
        "for gain in self.gains: x = (x * gain).tanh()",
    )
    run(net, TWO_STEPS).assert_blames("tied-by-accident")
