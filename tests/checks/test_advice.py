"""One symptom has several causes, and the words and the line must fit the one at hand."""

import pytest

MODEL = "model, x, y = nn.Linear(4, 1), torch.randn(16, 4), torch.randn(16, 1)"


@pytest.mark.parametrize(
    ("code", "fix"),
    [
        ("loss = model(x)[x[:, 0] > 100].mean()  # <-", "its input is empty"),
        ("h = (model(x) + 10).half()\nh = h * 6e4  # <-\nloss = h.float().mean()", "the limit of float16"),
        ("h = model(x).masked_fill(x[:, :1] < 0, -math.inf)\nh = torch.cat([h, 2 * h], 1).softmax(1)  # <-\nloss = (h * y).sum()", "not masked"),
    ],
)  # fmt: skip
def test_a_loss_that_is_not_finite(run, code, fix):
    assert fix in run(MODEL, code, "loss.backward()").assert_blames("non-finite-gradient").fix


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("model.weight.grad.norm()  # <-", "no backward has run yet"),
        ("model(x).sum().backward()\nmodel.zero_grad()  # <-\nmodel.weight.grad.norm()", "cleared"),
        ("model.bias.requires_grad_(False)  # <-\nmodel(x).sum().backward()\nmodel.bias.grad.norm()", "frozen"),
        ("torch.autograd.grad(model(x).sum(), x)  # <-", "does not require grad"),
        ("h = model(x)\ng = h.detach()  # <-\ntorch.autograd.grad(h.sum(), g)", "does not require grad"),
    ],
)  # fmt: skip
def test_a_gradient_that_is_not_there(run, code, said):
    result = run(MODEL, code)
    assert result.error is not None
    assert said in result.assert_blames("none-gradient").message


def test_a_loss_that_never_had_a_graph(run):
    result = run(MODEL, "F.mse_loss(x[:, :1], y).backward()  # <-")
    assert result.assert_blames("graph-cut").severity == "error"


def test_a_tensor_from_inference_mode(run):
    program = """
        with torch.{}():  # <-
            features = model(x)
        nn.Linear(1, 1)(features).sum().backward()
    """
    assert "no_grad" in run(MODEL, program.format("inference_mode")).assert_blames("graph-cut").fix
    run(MODEL, "model.requires_grad_(False)", program.format("no_grad")).assert_quiet()


def test_a_hook_that_raises(run):
    program = """
        def hook(gradient):
            return gradient.view(7)  # <-
        h = model(x)
        h.register_hook(hook)
        h.sum().backward()
    """
    assert "a hook" in run(MODEL, program).assert_blames("graph-cut").message


LOOP = """
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    {}
    for _ in range(5):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        {}
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("before", "between", "said"),
    [
        ("model.weight.register_hook(lambda g: g * 0)  # <-", "", "this hook"),
        ("", "nn.utils.clip_grad_norm_(model.parameters(), 0)  # <-", "by the time of the update"),
        ("", "model.weight.grad.clamp_(0, 0)  # <-", "by the time of the update"),
    ],
)
def test_zeros_that_the_program_makes(run, before, between, said):
    assert said in run(MODEL, LOOP.format(before, between)).assert_blames("zero-gradient").message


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
    assert "stored here" in run(MODEL, program).assert_blames("freed-graph").location.label
    run(MODEL, program.replace("= h ", "= h.detach() ")).assert_quiet()


def test_a_loss_that_reaches_the_other_network(run):
    program = """
        class Net(nn.Sequential):
            pass
        actor, critic = Net(nn.Linear(4, 1)), Net(nn.Linear(4, 1))
        of_actor = torch.optim.SGD(actor.parameters(), lr=0.1)
        of_critic = torch.optim.SGD(critic.parameters(), lr=0.1)
        for _ in range(5):
            x = torch.randn(8, 4)
            value = critic(x){}
            advantage = 1 - value  # <-
            (actor(x) * advantage).mean().backward()
            of_actor.step(); of_actor.zero_grad()
            F.mse_loss(critic(x), torch.ones(8, 1)).backward()
            of_critic.step(); of_critic.zero_grad()
    """
    assert "detach `value` here" in run(program.format("")).assert_blames("step-order").fix
    run(program.format(".detach()")).assert_quiet()
