"""A function that only forwards to torch is shared by its callers, so the caller is blamed."""

import pytest

PROGRAM = """
class backend:
    def root(value):
        value = torch.as_tensor(value)
        return torch.sqrt(value)

def root(value, *, strict=False):
    if strict:
        raise ValueError
    return backend.root(value)

def chosen_root(value):
    return torch.pow(value, 0.5){inside}

h = nn.Linear(4, 4)(torch.randn(8, 4))
fine = root(h.exp())
singular = {call}(h.relu() * 0){outside}
(fine + singular).sum().backward()
"""


@pytest.mark.parametrize("call", ["backend.root", "root"])
def test_the_caller_of_a_wrapper_is_blamed(run, call):
    result = run(PROGRAM.format(call=call, inside="", outside="  # <-"))
    found = result.assert_blames("non-finite-gradient")
    assert "torch.sqrt" in found.spans[0].source


def test_a_function_that_makes_a_choice_of_its_own_is_blamed_itself(run):
    result = run(PROGRAM.format(call="chosen_root", inside="  # <-", outside=""))
    result.assert_blames("non-finite-gradient")


def test_no_edit_is_suggested_for_a_wrapper_that_others_may_need(run):
    result = run("""
        def stop_gradient(x):
            return x.detach()

        encoder, head = nn.Linear(4, 8), nn.Linear(8, 1)
        optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
        features = stop_gradient(encoder(torch.randn(16, 4)))  # <-
        head(features).square().mean().backward()
        optimizer.step()
    """)
    result.assert_blames("graph-cut")
    assert "suggested edit" not in str(result.trace)


def test_a_function_that_draws_a_sample_is_mended_in_its_own_line(run):
    run("""
        def draw(distribution):
            return distribution.sample()  # <-

        encoder, head = nn.Linear(4, 8), nn.Linear(8, 1)
        optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
        head(draw(torch.distributions.Normal(encoder(torch.randn(16, 4)), 1))).sum().backward()
        optimizer.step()
    """).assert_blames("graph-cut")
