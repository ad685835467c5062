"""A NaN is followed back to where the run first left its range."""

import pytest

LOOP = """
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    data = torch.randn(60, 16, 4)
    data[32, 3, 1] = {value}
    for step in range(60):
        x = data[step]  # <-
        loss = F.mse_loss(model(x), torch.ones(16, 1))
        optimizer.zero_grad()
        loss.backward()
        {guard}
        optimizer.step()
"""


@pytest.mark.parametrize("values", [False, True])
def test_one_bad_batch_is_named_with_its_step_and_its_worst_element(run, values):
    result = run(LOOP.format(value=-9999, guard="pass"), values=values)
    finding = result.assert_blames("non-finite-gradient")
    assert "step 33" in finding.message
    assert "-9999" in str(result.trace).replace(",", "")


def test_under_every_the_step_of_the_jump_is_still_known(run):
    (finding,) = run(LOOP.format(value=-9999, guard="pass"), every=25).alarms
    assert "step 33" in finding.message


def test_a_spike_that_passes_is_a_note(run):
    result = run(LOOP.format(value=-9999, guard="nn.utils.clip_grad_norm_(model.parameters(), 1)"))
    result.assert_quiet()
    assert any("step 33" in note.message for note in result.notes)


def test_a_run_that_keeps_to_its_range_has_no_note(run):
    assert not run(LOOP.format(value=3, guard="pass")).trace.findings


@pytest.mark.parametrize(("value", "word"), [("math.nan", "NaN"), ("math.inf", "inf")])
def test_nan_is_told_from_infinity(run, value, word):
    (finding,) = run(LOOP.format(value=value, guard="pass")).alarms
    assert [each for each in ("NaN", "inf") if each in finding.message.split(",")[0]] == [word]
