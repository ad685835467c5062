"""The same measurement is an alarm or a note, by what came of it."""

import pytest

TRAIN = """
    optimizer = torch.optim.{optimizer}(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / {warm_up}))
    for x in torch.randn(6, 16, 8):
        optimizer.zero_grad()
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
        schedule.step()
"""


def train(optimizer="Adam", warm_up=1):
    return TRAIN.format(optimizer=optimizer, warm_up=warm_up)


def net(forward, more="pass"):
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


@pytest.mark.parametrize("warm_up", [1, 1000])
def test_a_small_gradient_is_a_fault_only_if_the_weights_lag(run, warm_up):
    model = "model = nn.Sequential(*(m for _ in range(7) for m in (nn.Linear(8, 8), nn.Sigmoid())), nn.Linear(8, 1))"
    assert [each.kind for each in run(model, train("SGD", warm_up)).alarms] == ["gradient-scale"]
    assert_noted(run(model, train("Adam", warm_up)), "gradient-scale")


def test_an_input_that_is_built_as_zeros(run):
    forward = "return self.wide(x)[:, :2] + self.narrow({})  # <-"
    assert_noted(run(net(forward.format("torch.zeros_like(x)")), train()), "zero-gradient")
    run(net(forward.format("x // 255 * (x > 0)")), train()).assert_blames("zero-gradient")


def test_a_part_of_a_cat_that_nothing_takes_may_only_be_small(run):
    forward = "return torch.cat([self.wide(x), self.narrow(x)], 1).tanh()[:, {}]  # <-"
    assert_noted(run(net(forward.format(":64")), train()), "zero-gradient")
    assert (
        "cat" not in run(net(forward.format("64:")), train()).assert_blames("zero-gradient").message
    )


def test_zeros_are_followed_through_a_cat_to_where_they_begin(run):
    forward = """raw = torch.cat([self.wide(x), self.narrow(x) - 9], 1)
                gate = raw[:, 64:65].relu()  # <-
                return gate * raw[:, :64].sigmoid()"""
    assert "`relu`" in run(net(forward), train()).assert_blames("zero-gradient").message


@pytest.mark.parametrize("folder", ["", "site-packages"])
def test_an_optional_branch_is_a_note_wherever_its_file_lies(run, tmp_path, folder):
    def library(forward):
        path = tmp_path / folder / f"lib{len(forward)}.py"
        path.parent.mkdir(exist_ok=True)
        lines = net(forward).replace("\n        ", "\n")
        path.write_text(f"from torch import nn\n{lines}")
        return f"import runpy; model = runpy.run_path({str(path)!r})['model']"

    optional = library("return self.wide(x) if extra is None else self.narrow(extra)")
    assert_noted(run(optional, train()), "unreachable-parameter")
    assert [f.kind for f in run(library("return self.wide(x)"), train()).alarms] == [
        "unreachable-parameter"
    ]


def test_a_teacher_gives_only_the_target(run):
    forward = """with torch.no_grad():  # <-
                    given = self.wide(x)
                return {}"""
    taught = run(net(forward.format("self.narrow(x) - given[:, :2]")), train())
    assert taught.trace.verdict == "clean"
    assert not taught.trace.findings
    run(net(forward.format("self.narrow(given[:, :8])")), train()).assert_blames("graph-cut")


def test_bernoulli_that_takes_only_a_shape(run):
    forward = "h = self.wide(x) + self.narrow(x)[:, :1]; return h * (torch.bernoulli(h{}) == 1)"
    run(net(forward.format(", p=0.8")), train()).assert_quiet()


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
    model = net(forward, "self.cell = Cell()")
    run(cell.format("self.state"), model, train()).assert_quiet()


STILL = """
    class Own(torch.optim.Optimizer):
        steps = 0
        @torch.no_grad()
        def step(self):
            self.steps += 1
            for p in self.param_groups[0]["params"]:
                {}
    model = nn.Linear(64, 64).to(torch.{})
    nn.init.uniform_(model.weight, 0.5, 1)
    optimizer = Own(model.parameters(), dict(lr=1e-4))
    for x in torch.randn({}, 8, 64).to(model.weight.dtype):
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
"""


def test_an_optimizer_that_waits(run):
    waits = "p -= 1e-4 * p.grad.sign() * (self.steps > {})"
    early = run(STILL.format(waits.format(4), "float32", 3))
    assert (early.alarms, early.trace.verdict) == ([], "inconclusive")
    assert run(STILL.format(waits.format(99), "float32", 8)).alarms


def test_an_optimizer_that_rounds_at_random(run):
    at_random = "p -= p.grad.sign() * 2**-8 * (torch.rand(p.shape) < 1e-4 * 2**8)"
    run(STILL.format(at_random, "bfloat16", 8)).assert_quiet()
    assert run(STILL.format("p -= 1e-4 * p.grad.sign()", "bfloat16", 8)).alarms


TWO_OUTPUTS = """
    import collections
    Outputs = collections.namedtuple("Outputs", "logits aux")
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head, self.side = nn.Linear(4, 8), nn.Linear(8, 1), nn.Linear(8, 1)
        def both(self, x):
            h = self.body(x).tanh()
            aux = self.side(h)  # <-
            return self.head(h), aux
        def forward(self, x):
            return Outputs(*self.both(x))
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(3, 8, 4):
        {}
        optimizer.zero_grad()
        y.square().mean().backward()
        optimizer.step()
"""


def test_an_output_that_the_caller_does_not_pick_is_a_note(run):
    result = run(TWO_OUTPUTS.format("y = model(x).logits"))
    result.assert_quiet()
    assert [note.parameters for note in result.notes] == [("side.weight", "side.bias")]


def test_one_that_it_names_and_forgets_is_an_alarm(run):
    run(TWO_OUTPUTS.format("y, aux = model(x)")).assert_blames("unreachable-parameter")


@pytest.mark.parametrize("update", ["old.data = 0.9 * old.data + 0.1 * new.data", "pass"])
def test_a_held_network_under_no_grad_is_a_teacher_if_the_program_moves_it(run, update):
    result = run(f"""
        online, target = nn.Linear(4, 4), nn.Linear(4, 4)
        optimizer = torch.optim.Adam([*online.parameters(), *target.parameters()])
        for x in torch.randn(4, 8, 4):
            with torch.no_grad():  # <-
                wanted = F.normalize(target(x))
            optimizer.zero_grad()
            (2 - 2 * (F.normalize(online(x)) * wanted).sum(1)).mean().backward()
            optimizer.step()
            for old, new in zip(target.parameters(), online.parameters()):
                {update}
    """)
    result.assert_blames("graph-cut") if update == "pass" else result.assert_quiet()


def test_a_table_whose_row_the_learner_picks_is_no_teacher(run):
    run("""
        encoder, levels = nn.Linear(4, 8), nn.Parameter(torch.linspace(-1, 1, 4))
        optimizer = torch.optim.Adam([*encoder.parameters(), levels])
        for x in torch.randn(3, 8, 4):
            h = encoder(x)
            nearest = levels[(h.detach().unsqueeze(-1) - levels.detach()).abs().argmin(-1)]
            optimizer.zero_grad()
            F.mse_loss(h, nearest.detach()).backward()  # <-
            optimizer.step()
    """).assert_blames("graph-cut")
