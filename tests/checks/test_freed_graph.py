import pytest
from templates import CALLS, LINEAR_AND_DATA, MLP_AND_SCALER, loop_of_calls


def test_a_value_computed_once_and_used_in_every_step(run):
    used = loop_of_calls("zero", "(model[2](shared)).sum().backward()", CALLS["step"])
    finding = run(MLP_AND_SCALER, "shared = model[:2](x)  # <-", used).assert_blames("freed-graph")
    assert "`shared`" in finding.message
    assert "retain_graph" not in finding.fix
    assert [span.label for span in finding.spans] == [
        "used again here",
        "freed here, and needed here again",
    ]


def test_two_losses_that_share_a_forward(run):
    two = "out = model(x).exp()\na, b = out.sum(), out.mean()\na.backward({})  # <-\nb.backward()"
    run(MLP_AND_SCALER, two.format("")).assert_blames("freed-graph")
    run(MLP_AND_SCALER, two.format("retain_graph=True")).assert_quiet()


GAN = """
    generator, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    of_generator = torch.optim.SGD(generator.parameters(), lr=0.1)
    of_critic = torch.optim.SGD(critic.parameters(), lr=0.1)
    for _ in range(4):
        fake = generator(torch.randn(8, 4)).tanh()
        of_critic.zero_grad()
        critic(fake{}).mean().backward()  # <-
        of_critic.step()
        of_generator.zero_grad()
        (-critic(fake)).mean().backward()
        of_generator.step()
"""


def test_a_graph_that_the_other_optimizers_loss_has_freed(run):
    assert "detach `fake` here" in run(GAN.format("")).assert_blames("freed-graph").fix
    run(GAN.format(".detach()")).assert_quiet()


def test_a_value_that_is_stored_with_its_graph(run):
    program = """
        optimizer, cache = torch.optim.SGD(model.parameters(), lr=0.1), {}
        for _ in range(2):
            if not cache:
                h = model(x).tanh()
                cache["h"] = h  # <-
            optimizer.zero_grad()
            (cache["h"] * model(x)).sum().backward()
            optimizer.step()
    """
    assert (
        "stored here" in run(LINEAR_AND_DATA, program).assert_blames("freed-graph").location.label
    )
    run(LINEAR_AND_DATA, program.replace("= h ", "= h.detach() ")).assert_quiet()


MIXER = """
    def scan(drives, state):
        state = torch.zeros(4) if state is None else state
        for drive in drives:
            state = (state + drive).tanh()
        return state
    class Other:
        def forward(self, value):
            self.carry = value
    class Mixer(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.carry = None
        def forward(self, x):
            last = scan(super().forward(x) @ self.weight, self.carry)
            self.carry = last{}  # <-
            return last
    model = nn.Sequential(Mixer(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(5, 4)).sum().backward(retain_graph={})
        optimizer.step()
"""
CELL = """
    cell = nn.LSTM(4, 4)
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
    def learn(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


@pytest.mark.parametrize(("retain", "kind"), [(False, "freed-graph"), (True, "inplace-conflict")])
def test_a_state_that_is_parked_on_a_module(run, retain, kind):
    finding = run(MIXER.format("", retain)).assert_blames(kind)
    assert "`model[0].carry`" in finding.message
    assert finding.location.label == "stored here, with its graph"
    assert any(".tanh()" in span.source for span in finding.spans)
    run(MIXER.format(".detach()", retain)).assert_quiet()


def test_of_several_names_the_one_that_the_next_step_reads_is_chosen(run):
    program = """
        memory = None
        for _ in range(3):
            output, latest = cell(torch.randn(5, 4), memory)
            shown = output
            memory = latest  # <-
            learn(output.sum())
    """
    assert run(CELL, program).assert_blames("freed-graph").message.startswith("`memory` ")


def test_a_list_that_is_never_emptied(run):
    program = """
        terms = []
        for _ in range(3):
            term = cell(torch.randn(5, 4))[0].sum()
            terms.append(term)  # <-
            learn(sum(terms))
    """
    assert run(CELL, program).assert_blames("freed-graph").fix.startswith("empty `terms`")


def test_a_value_that_is_computed_once_is_not_simply_told_to_be_detached(run):
    program = """
        cache, value = {}, cell(torch.randn(5, 4))[0]
        cache["value"] = value  # <-
        del value
        for _ in range(3):
            learn(cache["value"].square().sum())
    """
    finding = run(CELL, program).assert_blames("freed-graph")
    assert finding.fix.startswith("compute `cache['value']` again in each step")


def test_lines_that_may_equally_have_stored_the_state_are_all_shown(run):
    result = run(
        CELL,
        """
        store = {"state": None}
        def in_training(value):
            store["state"] = value
        def in_validation(value):
            store["state"] = value
        for _ in range(3):
            output, latest = cell(torch.randn(5, 4), store["state"])
            in_training(latest)
            del latest
            learn(output.sum())
    """,
    )
    (finding,) = result.alarms
    assert finding.kind == "freed-graph"
    assert [span.label for span in finding.spans].count("may be stored here") == 2
