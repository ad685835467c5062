import pytest

PROGRAM = """
embed, gru, head = nn.Embedding(9, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 2)
optimizer = torch.optim.Adam(nn.ModuleList([embed, gru, head]).parameters(), 0.01)
{setup}
for step, ids in enumerate(torch.randint(1, 9, ({steps}, 16, 5))):
    ids[:, 0] = 0
    {data}
    states, _ = gru(embed(ids))
    {body}
    optimizer.zero_grad()
    F.cross_entropy(head(h), torch.randint(2, (16,))).backward()
    optimizer.step()
"""


@pytest.fixture
def train(run):
    def train_(*body, setup="", data="", steps=4):
        program = PROGRAM.format(body="\n    ".join(body), setup=setup, data=data, steps=steps)
        return run(program, probe=True)

    return train_


def constants(result):
    assert result.error is None
    return [each for each in result.trace.findings if each.kind == "constant-output"]


@pytest.mark.parametrize(
    "body",
    [
        ["h = states[:, 0]  # <-"],
        ["h = states[:, 0]  # <-", "h = F.dropout(h, 0.2).tanh()"],
        ["h = states.transpose(0, 1)", "h = h[0]  # <-"],
        ["h = states[-1, -1]  # <-", "h = h.tanh().expand(16, 8)"],
    ],
)
def test_samples_that_become_equal(train, body):
    result = train(*body)
    assert "each of the 4 steps" in result.assert_blames("constant-output").message
    assert "constant-output" in result.trace.to_dot().source


def test_dropout_before_the_position_is_read(train):
    noisy = "states, _ = gru(F.dropout(embed(ids), 0.2))"
    train(noisy, "h = states[:, 0]  # <-").assert_blames("constant-output")
    assert not constants(train(noisy, "h = states[:, 1]"))


def test_a_norm_over_one_value_is_one_finding(train):
    result = train("h = F.layer_norm(states[:, -1, :, None], [1]).squeeze(2)  # <-")
    assert len(result.alarms) == 1
    assert result.alarms[0].location.source.endswith("# <-")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"setup": "nn.init.zeros_(head.weight)"},
        {"setup": "nn.init.zeros_(head.weight)", "steps": 1},
        {"setup": "nn.init.zeros_(head.weight)", "data": "optimizer.param_groups[0]['lr'] = 0.01 * (step > 2)", "steps": 6},
        {"data": "ids[:] = ids[:1].clone()"},
    ],
)  # fmt: skip
def test_a_zero_start_and_equal_inputs(train, options):
    assert not constants(train("h = states[:, -1]", **options))


def test_a_learned_constant(train):
    assert not constants(train("h = embed.weight[0].expand(16, 8)"))


def test_one_step_is_a_note(train):
    (note,) = constants(train("h = states[:, 0]", steps=1))
    assert note.severity == "note"


def test_weights_that_stay_at_zero_are_a_note(train):
    setup = "nn.init.zeros_(head.weight); optimizer.param_groups[0]['lr'] = 0"
    (note,) = constants(train("h = states[:, -1]", setup=setup))
    assert note.severity == "note"
    assert "start at zero" in note.fix
