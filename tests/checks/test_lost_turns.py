"""A loss that is computed in every turn of a loop, and differentiated only in some."""

import pytest

MODEL = """
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def error(x):
    return F.mse_loss(model(x), x[:, :1])  # <-
"""
BROKEN = {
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
CORRECT = {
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


@pytest.mark.parametrize("name", BROKEN)
def test_turns_that_train_nothing(run, name):
    found = run(MODEL, BROKEN[name]).assert_blames("discarded-result")
    assert "only 1 of them" in found.message


@pytest.mark.parametrize("name", CORRECT)
def test_loops_that_need_no_backward_in_every_turn(run, name):
    run(MODEL, CORRECT[name]).assert_quiet()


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
