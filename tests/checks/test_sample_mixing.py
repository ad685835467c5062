import pytest
from templates import assert_noted

# Each case is the body of a forward, from `x` [12, 5, 6] or `ids` [12, 5] to logits [12, 3].
PROGRAM = """
class {name}(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project, self.head = nn.Embedding(30, 6), nn.Linear(6, 6), nn.LazyLinear(3)
        self.layer = {layer}

    def forward(self, x, ids):
        {body}

model = {name}()
with torch.no_grad():
    model(torch.randn(12, 5, 6), torch.randint(30, (12, 5)))
optimizer = torch.optim.SGD([p for p in model.parameters()], lr=0.1)
for rows in {sizes}:
    x, ids, y = torch.randn(rows, 5, 6), torch.randint(30, (rows, 5)), torch.randint(3, (rows,))
    logits = model(x, ids)
    loss = {loss}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
ENCODER = (
    "nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8{}), 2, enable_nested_tensor=False)"
)


@pytest.fixture
def train(run):
    def train_(layer, *body, name="Net", sizes=(12, 12, 12), loss="F.cross_entropy(logits, y)"):
        body = "\n        ".join(body)
        program = PROGRAM.format(name=name, layer=layer, body=body, sizes=sizes, loss=loss)
        return run(program, probe=True, ignore="unreachable-parameter")

    return train_


def mixing(result):
    assert result.error is None
    return [each for each in result.trace.findings if each.kind == "sample-mixing"]


@pytest.mark.parametrize("source", ["x", "self.embed(ids)", "self.project(x)"])
@pytest.mark.parametrize(
    ("layer", "call", "summary"),
    [
        ("nn.LSTM(6, 4, 2, dropout=0.1{})", "self.layer(h)[0]", "h[:, -1]"),
        ("nn.GRU(6, 4, bidirectional=True{})", "self.layer(h)[0]", "h.mean(1)"),
        ("nn.MultiheadAttention(6, 2{})", "self.layer(h, h, h)[0]", "h.flatten(1)"),
        (ENCODER, "self.layer(h)", "h[:, 0]"),
    ],
    ids=["lstm", "gru", "attention", "encoder"],
)
def test_a_missing_batch_first(train, source, layer, call, summary):
    body = f"h = {source}", f"h = {call}  # <-", f"return self.head({summary})"
    finding = train(layer.format(""), *body).assert_blames("sample-mixing")
    assert "batch_first=True" in finding.fix
    assert "`layer`" in finding.message
    assert not mixing(train(layer.format(", batch_first=True"), *body))


def test_batch_first_on_sequence_first_data(train):
    body = "h, _ = self.layer(x.transpose(0, 1))  # <-", "return self.head(h[-1])"
    finding = train("nn.GRU(6, 4, batch_first=True)", *body).assert_blames("sample-mixing")
    assert "drop that argument" in finding.fix
    assert not mixing(train("nn.GRU(6, 4)", *body))


@pytest.mark.parametrize(
    ("layer", "body", "wrong", "right"),
    [
        ("nn.LSTM(6, 4)", ["h = x.{}  # <-", "h = self.layer(h)[0][-1]"], "view(5, -1, 6)", "transpose(0, 1)"),
        ("nn.LSTM(6, 4)", ["h = self.embed(ids).{}  # <-", "h = self.layer(h)[1][0][0]"], "view(5, -1, 6)", "permute(1, 0, 2)"),
        ("nn.GRU(6, 4)", ["h = self.embed(ids.{})  # <-", "h = self.layer(h)[0][-1]"], "reshape(5, -1)", "t()"),
        ("nn.GRU(6, 4)", ["h = self.layer(x.transpose(0, 1))[0]", "h = h.{}[:, -1]  # <-"], "view(-1, 5, 4)", "transpose(0, 1)"),
        ("nn.GRU(6, 4, batch_first=True, bidirectional=True)", ["h = self.layer(x)[1]", "h = h.{}(len(x), -1)  # <-"], "view", "transpose(0, 1).reshape"),
        ("None", ["h = self.project(x).flatten(1)", "h = h.softmax({})  # <-"], "0", "1"),
        ("None", ["h = self.project(x).flatten(1)", "h = F.normalize(h, dim={})  # <-"], "0", "1"),
        ("None", ["h = self.project(x).flatten(1)", "mean = h.mean({}, keepdim=True)  # <-", "h = h - mean"], "0", "1"),
        ("None", ["h = self.project(x).flatten(1)", "size = h.norm({})  # <-", "h = h / (size + 1e-6)"], "", "dim=1, keepdim=True"),
        ("nn.Linear(6, 1)", ["w = self.layer(x).softmax({})  # <-", "h = (w * x).sum(1)"], "0", "1"),
    ],
)  # fmt: skip
def test_a_wrong_dimension(train, layer, body, wrong, right):
    broken, fixed = ([line.format(each) for line in body] for each in (wrong, right))
    train(layer, *broken, "return self.head(h)").assert_blames("sample-mixing")
    assert not mixing(train(layer, *fixed, "return self.head(h)"))


def test_a_dueling_head_that_takes_the_mean_of_the_whole_batch(train):
    body = "a = self.head(x.flatten(1))", "return self.layer(x[:, 0]) + a - a.mean({})  # <-"
    loss = "(logits.gather(1, y[:, None]) - torch.randn(rows, 1)).square().mean()"
    train("nn.Linear(6, 1)", body[0], body[1].format(""), loss=loss).assert_blames("sample-mixing")
    assert not mixing(train("nn.Linear(6, 1)", body[0], body[1].format("1, True"), loss=loss))


def test_a_batch_norm_does_not_hide_it(train):
    layer = "nn.ModuleList([nn.LSTM(6, 4), nn.BatchNorm1d(4)])"
    body = "h = self.layer[0](x)[0]  # <-", "return self.head(self.layer[1](h[:, -1]))"
    train(layer, *body).assert_blames("sample-mixing")


def test_a_branch_that_starts_at_zero_is_probed_again(train):
    layer = "nn.ModuleList([nn.LSTM(6, 6), nn.Linear(6, 6)]); nn.init.zeros_(self.layer[1].weight)"
    body = "h = self.project(x)", "h = h + self.layer[1](self.layer[0](h)[0])  # <-"
    train(layer, *body, "return self.head(h.mean(1))").assert_blames("sample-mixing")


TAGGER = """
    embed, lstm, head = nn.Embedding(30, 6), nn.LSTM(6, 6{}), nn.Linear(6, 30)
    text = torch.randint(30, (24, 8))
    for ids, tags in {}:
        states, _ = lstm(embed(ids))  # <-
        F.cross_entropy(head(states).reshape(-1, 30), tags.reshape(-1)).backward()
        break
"""


@pytest.mark.parametrize(
    "batches",
    [
        "torch.utils.data.DataLoader(list(zip(text, text % 3)), batch_size=12)",
        "[(text[:, :-1], text[:, 1:])]",
    ],
    ids=["loader", "shift"],
)
def test_outputs_for_each_position_need_to_be_shown_the_batch(run, batches):
    run(TAGGER.format("", batches), probe=True).assert_blames("sample-mixing")
    run(TAGGER.format(", batch_first=True", batches), probe=True).assert_quiet()


@pytest.mark.parametrize("batches", ["[(text, text % 3)]", "[(text[:-1], text[1:])]"])
def test_a_sequence_first_model(run, batches):
    assert not mixing(run(TAGGER.format("", batches), probe=True))


@pytest.mark.parametrize(
    ("layer", "line"),
    [
        ("nn.BatchNorm1d(30)", "h = self.layer(h)"),
        ("None", "h = torch.rand(len(h), len(h)) @ h"),
        ("None", "h = (h @ h.T).softmax(0) @ h"),
        ("None", "h = 0.7 * h + 0.3 * h[torch.randperm(len(h))]"),
        ("None", "h = h.index_add(0, torch.randint(len(h), (len(h),)), h)"),
        ("nn.GRU(6, 4, batch_first=True)", "h = self.layer(nn.utils.rnn.pack_padded_sequence(self.embed(ids), torch.randint(1, 6, (len(x),)), True, False))[1][0]"),
    ],
)  # fmt: skip
def test_mixing_that_is_spelt_out(train, layer, line):
    assert not mixing(train(layer, "h = self.project(x).flatten(1)", line, "return self.head(h)"))


def test_running_statistics_lower_it_to_a_note(train):
    lines = "h = self.project(x).flatten(1)", "h = h - h.mean(0)", "return self.head(h)"
    assert [each.severity for each in mixing(train("None", *lines))] == ["warning"]
    kept = train("None; self.centre = torch.zeros(30)", *lines)
    assert [each.severity for each in mixing(kept)] == ["note"]


@pytest.mark.parametrize(
    "loss",
    [
        "F.cross_entropy(logits @ logits.flip(1).T, torch.arange(rows))",
        "F.nll_loss((logits @ logits.flip(1).T).log_softmax(0), torch.arange(rows))",
        "-((logits - logits.mean(0)) * torch.randn(rows, 3)).sum()",
        "F.mse_loss(logits / logits.std(0), torch.randn(rows, 3))",
    ],
)
def test_a_loss_may_use_the_batch(train, loss):
    assert not mixing(train("None", "return self.head(x.flatten(1))", loss=loss))


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("h = h - h.mean(0)", {"sizes": (12, 7, 9)}),
        ("h = (h - h.mean(0)) / h.std(0)", {}),
        ("h = h - h.amax(0)", {}),
        ("h = h + self.embed(ids).flatten(1).mean(0)", {}),
        ("h = self.layer(h)[0]", {}),
    ],
)
def test_rows_that_may_be_one_set_get_a_note(train, line, options):
    body = "h = self.project(x).flatten(1)", line, "return self.head(h)"
    (note,) = mixing(train("nn.GRU(30, 4)", *body, **options))
    assert note.severity == "note"
    assert "fine if the rows are one set" in note.message


@pytest.mark.parametrize("name", ["Net", "PointClassifier", "BatchLoss"])
def test_the_name_of_the_class_excuses_nothing(train, name):
    body = "h = self.project(x).flatten(1)", "h = h.softmax(0)", "return self.head(h)"
    (finding,) = mixing(train("None", *body, name=name))
    assert finding.severity == "warning"


def test_frames_that_were_flattened_with_their_clips(train):
    body = "h = self.project(x).view(3, 4, 30)", "h = self.layer(h)[0].reshape(12, 12)"
    assert not mixing(train("nn.GRU(30, 12, batch_first=True)", *body, "return self.head(h)"))


def test_windows_whose_targets_are_the_next_windows(run):
    program = """
        windows, gru = torch.randn(13, 5, 2), nn.GRU(2, 2, batch_first=True)
        F.mse_loss(gru(windows[:-1])[0], windows[1:]).backward()
    """
    run(program, probe=True).assert_quiet()


def test_it_is_marked_in_the_picture_and_needs_probe(run):
    program = (
        "F.mse_loss(nn.Linear(4, 3)(torch.randn(8, 4)).softmax(0), torch.zeros(8, 3)).backward()"
    )
    assert "sample-mixing" in run(program, probe=True).trace.to_dot().source
    assert not mixing(run(program))


@pytest.mark.parametrize("dim", [-2, -1])
def test_a_softmax_that_meets_no_target(run, dim):
    result = run(
        f"""
        class Mixture(nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn, self.means, self.shares = nn.GRU(2, 6), nn.Linear(6, 3), nn.Linear(6, 3)
            def forward(self, x):
                h, _ = self.rnn(x)
                return self.means(h), self.shares(h).log_softmax({dim})  # <-
        means, shares = Mixture()(torch.randn(20, 10, 2))
        (shares - (means - torch.randn(20, 10, 1)).square()).logsumexp(-1).mean().neg().backward()
        """,
        probe=True,
    )
    result.assert_quiet() if dim == -1 else result.assert_blames("sample-mixing")


@pytest.mark.parametrize("length", [5, 6])
def test_a_loss_that_is_taken_for_each_sample_in_turn(run, length):
    run(
        f"""
        rnn, head = nn.RNN(3, 8), nn.Linear(8, 4)
        x, targets = torch.randn(6, {length}, 3), torch.randint(4, (6, {length}))
        logits = head(rnn(x.transpose(0, 1))[0]).transpose(0, 1)
        sum(F.cross_entropy(logits[i], targets[i]) for i in range(6)).backward()
        """,
        probe=True,
    ).assert_quiet()


FROM_A_LOADER = """
    body, head = nn.Linear(6, 6), nn.Linear(6, 3)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
    data = list(zip(torch.randn(24, 6), torch.randint(3, (24,))))
    for x, y in torch.utils.data.DataLoader(data, batch_size=12):
        h = body(x)
        h = {}  # <-
        optimizer.zero_grad()
        F.cross_entropy(head(h), y).backward()
        optimizer.step()
"""


def test_a_softmax_across_the_batch_of_a_loader(run):
    run(FROM_A_LOADER.format("h.softmax(0)"), probe=True).assert_blames("sample-mixing")
    run(FROM_A_LOADER.format("h.softmax(1)"), probe=True).assert_quiet()


def test_an_operation_that_mixes_samples_in_a_way_of_its_own_is_a_note(run):
    assert_noted(
        run(FROM_A_LOADER.format("torch.fft.fft(h, dim=0).real"), probe=True), "sample-mixing"
    )


def test_attention_that_is_given_no_dimension_of_time(run):
    layer = "attention = nn.MultiheadAttention(6, 2, batch_first=True)"
    result = run(layer, FROM_A_LOADER.format("attention(h, h, h)[0]"), probe=True)
    assert "time dimension" in result.assert_blames("sample-mixing").fix
