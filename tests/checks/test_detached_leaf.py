import pytest
from templates import BACKWARD_AND_STEP, ENCODER_AND_HEAD


@pytest.mark.parametrize(
    "rewrap",
    [
        "torch.tensor(loss.item(), requires_grad=True)",
        "loss.detach().requires_grad_()",
        "torch.autograd.Variable(loss, requires_grad=True)",
        "nn.Parameter(loss)",
    ],
)
def test_a_new_leaf_takes_the_gradient(run, rewrap):
    loss = "loss = head(encoder(x)).mean()"
    run(ENCODER_AND_HEAD, loss, f"loss = {rewrap}  # <-", BACKWARD_AND_STEP).assert_blames(
        "detached-leaf"
    )


def test_a_new_leaf_whose_gradient_is_handed_on_is_quiet(run):
    run(
        ENCODER_AND_HEAD,
        """
        h = encoder(x)
        leaf = h.detach().requires_grad_()
        head(leaf).mean().backward()
        h.backward(leaf.grad)
        optimizer.step()
        """,
    ).assert_quiet()


def test_a_cut_that_begins_in_the_middle_of_a_run(run):
    program = """
        for step in range(8):
            loss = head(encoder(x)).mean()
            if step > 5:
                loss = {}  # <-
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """
    run(ENCODER_AND_HEAD, program.format("loss.detach().requires_grad_()")).assert_blames(
        "detached-leaf"
    )
    run(ENCODER_AND_HEAD, program.format("torch.zeros((), requires_grad=True)")).assert_quiet()
    run(ENCODER_AND_HEAD, program.format("head(encoder(x).detach()).mean()")).assert_quiet()


def test_a_held_tensor_that_is_rebound_after_each_step(run):
    program = """
        image = torch.rand(4, requires_grad=True)
        optimizer = torch.optim.Adam([image])
        for _ in range(3):
            optimizer.zero_grad()
            image.square().sum().backward()
            optimizer.step()
            {}  # <-
    """
    run(program.format("image = image.detach().clamp(0, 1).requires_grad_()")).assert_blames(
        "detached-leaf"
    )
    run(program.format("image.data.clamp_(0, 1)")).assert_quiet()
