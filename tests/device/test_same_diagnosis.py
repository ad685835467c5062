"""A program gets the diagnosis on a device that it gets on the CPU."""

import pytest
import stand_in

LOOP = """
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).to("fake")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        hidden = model[0](torch.ones(3, 2).to("fake")){}  # <-
        model[1](hidden).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize("cut", [".detach()", ""])
def test_a_cut(run, cut):
    launches = stand_in.launches()
    result = run(LOOP.format(cut))
    assert not result.names["hidden"].is_cpu
    assert stand_in.launches() > launches
    result.assert_blames("graph-cut") if cut else result.assert_quiet()
