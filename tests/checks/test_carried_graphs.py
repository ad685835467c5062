"""A graph that is carried into the next step is blamed on the line that stores it."""

import pytest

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
