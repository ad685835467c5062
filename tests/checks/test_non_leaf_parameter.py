import pytest
from templates import TWO_STEPS, small_net


@pytest.mark.parametrize(
    "gain",
    [
        "nn.Parameter(torch.ones(4).double()).float()",
        "nn.Parameter(torch.ones(4)) + 0.01",
        "torch.ones(4, requires_grad=True) + 0.01",
    ],
)
def test_a_module_holds_what_was_computed_from_the_leaf(run, gain):
    program = small_net(f"self.gain = {gain}  # <-", "x = x * self.gain")
    run(program, TWO_STEPS).assert_blames("non-leaf-parameter")


def test_an_optimizer_refuses_a_non_leaf(run):
    program = "w = torch.randn(3, requires_grad=True) * 0.1  # <-\ntorch.optim.SGD([w], lr=0.1)"
    run(program).assert_blames("non-leaf-parameter")


def test_an_update_that_rebinds_the_leaf(run):
    run("""
        w = torch.randn(3, requires_grad=True)
        for _ in range(2):
            (w + 1).sum().backward()
            w = w - 0.1 * w.grad  # <-
    """).assert_blames("non-leaf-parameter")


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_computed_attributes_with_registered_leaves_are_quiet(run):
    init = "self.mid = nn.utils.weight_norm(nn.Linear(4, 4))"
    run(small_net(init, "x = self.last = self.mid(x)"), TWO_STEPS).assert_quiet()
