"""What the probe did not test is listed, and a structure that begins late is tested too."""

import pytest

TRAIN = """
model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def step(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def unprobed(result):
    assert result.error is None
    return " ".join(gap for gap in result.trace.gaps if gap.startswith("probe=True"))


@pytest.mark.parametrize("batch_size", [4, None])
def test_an_iterable_dataset(run, batch_size):
    program = f"""
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(torch.randn(12, *([] if {batch_size} else [4]), 6))

        for x in torch.utils.data.DataLoader(Stream(), batch_size={batch_size}):
            step(F.mse_loss(model(x), x[:, :1]))
    """
    result = run(TRAIN, program, probe=True)
    assert (result.trace.verdict, unprobed(result)) == ("clean", "")


@pytest.mark.parametrize(
    ("prepared", "name"),
    [
        ("x.T.reshape(4, 6)", "reshape"),
        ("x.T.flatten().view(4, 6)", "view"),
        ("x - x.mean(0)", "mean"),
        ("frozen(x)[0]", "gru"),
        ("x.view(4, 2, 3).transpose(1, 2).flatten(1)", None),
        ("x - x.mean(1, keepdim=True)", None),
        ("torch.stack([row.view(2, 3).T.flatten() - row.mean() for row in x])", None),
    ],
)
def test_what_may_mix_samples_before_the_first_trained_layer(run, prepared, name):
    program = f"""
        frozen, x = nn.GRU(6, 6).requires_grad_(False), torch.randn(4, 6)
        step(F.mse_loss(model({prepared}), torch.randn(4, 1)))
    """
    said = unprobed(run(TRAIN, program, probe=True))
    assert f"whether `{name}` at train.py" in said if name else not said


def test_a_loss_without_targets_is_listed_beside_one_that_was_probed(run):
    program = """
        x = torch.randn(4, 6)
        F.mse_loss(model(x), x[:, :1]).backward()
        model(x).mean().backward()
    """
    assert "behind train.py:11: it found no output" in unprobed(run(TRAIN, program, probe=True))


def test_a_batch_of_one_sample_shows_no_mixing(run):
    result = run(TRAIN, "step(F.mse_loss(model(torch.randn(1, 6)), torch.ones(1, 1)))", probe=True)
    assert "whether samples mix" in unprobed(result)


LATE = """
for number, x in enumerate(torch.randn(14, 4, 6)):
    h = model[0](x)
    if number >= {}:
        h = h.softmax(0)  # <-
    step(F.mse_loss(model[2](h), x[:, :1]))
"""


def test_a_structure_that_begins_late_is_probed(run):
    run(TRAIN, LATE.format(9), probe=True).assert_blames("sample-mixing")


def test_one_that_begins_in_the_last_step_is_listed(run):
    assert "changed in a late step" in unprobed(run(TRAIN, LATE.format(13), probe=True))
