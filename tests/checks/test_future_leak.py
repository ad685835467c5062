import pytest
import torch.nn.functional as F

# Each case is the middle of a language model, from `x` [4, 12, 8] to `x`.
PROGRAM = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places, self.head = nn.Embedding(40, 8), nn.Embedding(13, 8), nn.Linear(8, 40)
        self.layer = {layer}

    def forward(self, ids):
        T = ids.shape[1]
        ones = torch.ones(T, T, dtype=torch.bool)
        x = self.embed(ids) + self.places(torch.arange(T))
        {body}
        return self.head(x)

model, text = Model(), torch.randint(1, 40, (4, 13))
({loss}).backward()
"""
SHIFTED = "F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())"
ATTEND = "x = F.scaled_dot_product_attention(x, x, x, {})  # <-"
WRITTEN_OUT = ["s = (x @ x.mT / 8).masked_fill(~ones.{}, -1e9)", "x = x + s.softmax(-1) @ x  # <-"]


@pytest.fixture
def train(run):
    def train_(layer, *body, loss=SHIFTED):
        return run(PROGRAM.format(layer=layer, body="\n        ".join(body), loss=loss), probe=True)

    return train_


def leaks(result):
    assert result.error is None
    return [each for each in result.trace.findings if each.kind == "future-leak"]


@pytest.mark.parametrize(
    ("layer", "body", "wrong", "right", "advice"),
    [
        ("None", [ATTEND], "", "is_causal=True", "causal mask"),
        ("None", [ATTEND], "ones.tril(1)", "ones.tril()", "off by one"),
        ("None", [ATTEND], "ones.triu()", "ones.tril()", "causal mask"),
        ("None", [ATTEND], "ones.tril().float()", "ones.tril()", "causal mask"),
        ("None", WRITTEN_OUT, "tril(1)", "tril()", "off by one"),
        ("None", WRITTEN_OUT, "triu()", "tril()", "causal mask"),
        ("None", ["s = (x @ x.mT / 8).masked_fill(~ones.tril(), -1e9)", "s = s.softmax({})  # <-", "x = s @ x"], "1", "2", "keys"),
        ("nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)", ["x = self.layer(x, {})  # <-"], "None", "ones.triu(1)", "causal mask"),
        ("nn.Conv1d(8, 8, 3, padding={})", ["x = self.layer(x.mT)[..., :T].mT  # <-"], "1", "2", "pad on the left"),
        ("nn.Conv1d(8, 8, 3)", ["x = F.pad(x.mT, {})  # <-", "x = self.layer(x).mT"], "(1, 1)", "(2, 0)", "pad on the left"),
        ("nn.Conv1d(8, 8, 3, padding=2)", ["x = self.layer(x.mT)", "x = x[..., {}].mT  # <-"], "2:", ":-2", "only itself"),
        ("nn.LSTM(8, {}, batch_first=True)", ["x, _ = self.layer(x)  # <-"], "4, bidirectional=True", "8", "bidirectional=False"),
        ("None", ["mean = x.mean({}, keepdim=True)  # <-", "x = x - mean"], "1", "2", "only itself"),
        ("None", ["x = x.{}  # <-", "x = F.scaled_dot_product_attention(x, x, x, is_causal=True).transpose(1, 2).flatten(2)"], "view(4, 2, T, 4)", "view(4, T, 2, 4).transpose(1, 2)", "permute"),
    ],
)  # fmt: skip
def test_a_leak(train, layer, body, wrong, right, advice):
    broken, fixed = ([line.format(each) for line in (layer, *body)] for each in (wrong, right))
    assert advice in train(*broken).assert_blames("future-leak").fix
    assert not leaks(train(*fixed))


@pytest.mark.parametrize(
    "loss",
    [
        "F.cross_entropy(model(text)[:, :-1].reshape(-1, 40), text[:, 1:].reshape(-1))",
        "F.cross_entropy(model(text).view(-1, 40), F.pad(text, (0, 1), value=-100)[:, 1:].reshape(-1))",
        "F.cross_entropy(model(text[:, :-1]).mT, text[:, 1:])",
        "F.cross_entropy(model(text)[:, 4:-1].mT, text[:, 5:])",
        "F.nll_loss(model(text[:, :-1]).log_softmax(-1).transpose(0, 1).flatten(0, 1), text.T[1:].flatten())",
        "-model(text[:, :-1]).log_softmax(-1).gather(2, text[:, 1:, None]).mean()",
    ],
)  # fmt: skip
def test_each_way_to_shift_the_targets(train, loss):
    train("None", ATTEND.format(""), loss=loss).assert_blames("future-leak")
    assert not leaks(train("None", ATTEND.format("is_causal=True"), loss=loss))


@pytest.mark.parametrize(
    ("layer", "call", "wrong", "right"),
    [
        ("nn.Conv1d(1, 2, 3, padding={})", "layer(x.mT)[..., :15].mT", "1", "2"),
        ("nn.GRU(1, {}, batch_first=True)", "layer(x)[0]", "1, bidirectional=True", "2"),
    ],
)
def test_a_forecaster_whose_first_layer_leaks(run, layer, call, wrong, right):
    program = f"""
        layer, series = {layer}, torch.randn(4, 16, 1)
        x = series[:, :-1]
        hidden = {call}  # <-
        F.mse_loss(nn.Linear(2, 1)(hidden), series[:, 1:]).backward()
    """
    run(program.format(wrong), probe=True).assert_blames("future-leak")
    assert not leaks(run(program.format(right), probe=True))


@pytest.mark.parametrize(
    ("mask", "loss"),
    [
        ("", "F.cross_entropy(model(text).mT, text)"),
        ("", "F.cross_entropy(model(text * (torch.rand(4, 13) > 0.2)).mT, text)"),
        ("", "F.cross_entropy(model(text).mT, text.flip(1))"),
        ("", "F.cross_entropy(model(text).mean(1), text[:, 2])"),
        ("ones.tril() | (torch.arange(T) < 9)", "F.cross_entropy(model(text[:, :-1]).mT, text[:, 1:].masked_fill(torch.arange(12) < 8, -100))"),
        ("ones.tril() | (torch.arange(T) < 9)", "(F.cross_entropy(model(text[:, :-1]).mT, text[:, 1:], reduction='none') * (torch.arange(12) >= 8)).sum()"),
    ],
)  # fmt: skip
def test_models_that_may_look_ahead(train, mask, loss):
    assert not leaks(train("None", ATTEND.format(mask), loss=loss))


def test_a_causal_convolution_by_fft(train):
    product = "torch.fft.rfft(x, 2 * T, 1) * torch.fft.rfft(self.layer, 2 * T, 0)"
    body = f"x = torch.fft.irfft({product}, dim=1)[:, :T]"
    assert not leaks(train("nn.Parameter(torch.randn(12, 8))", body))


def test_an_encoder_with_its_own_input(train):
    body = "x, _ = self.layer(x, self.layer(self.embed(text))[1])"
    assert not leaks(train("nn.GRU(8, 8, batch_first=True)", body))


@pytest.mark.parametrize(
    ("body", "doubt"),
    [
        ("x, _ = self.layer(x, self.layer(x)[1])", "encoder"),
        ("x = x + self.layer(x)[0][:, -1:]", "encoder"),
        (ATTEND.format("ones.tril() | (torch.arange(T) < 9)"), "prefix"),
    ],
)
def test_a_summary_or_a_scored_prefix_gets_a_note(train, body, doubt):
    (note,) = leaks(train("nn.GRU(8, 8, batch_first=True)", body))
    assert note.severity == "note"
    assert doubt in note.message


JOINED = """
    prompts, answers, head = nn.Embedding(9, 8), nn.Embedding(30, 8), nn.Linear(8, 39)
    prompt, answer = torch.randint(9, (4, 3)), torch.randint(30, (4, 10))
    x = torch.cat([prompts(prompt), answers(answer)], 1)[:, :-1]
    y = F.scaled_dot_product_attention(x, x, x, is_causal={})  # <-
    F.cross_entropy(head(y).mT, torch.cat([prompt, answer + 9], 1)[:, {}]).backward()
"""


def test_a_sequence_that_is_joined_from_two_embeddings(run):
    run(JOINED.format(False, "1:"), probe=True).assert_blames("future-leak")
    run(JOINED.format(True, "1:"), probe=True).assert_quiet()
    run(JOINED.format(False, ":-1"), probe=True).assert_quiet()  # it returns what it is given


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="an older torch")
def test_a_loss_that_includes_the_last_layer(run):
    run(
        """
        embed, head = nn.Embedding(50, 8), nn.Linear(8, 50, bias=False)
        rnn, ids = nn.GRU(8, 4, batch_first=True, bidirectional=True), torch.randint(50, (4, 17))
        hidden = rnn(embed(ids[:, :-1]))[0].flatten(0, 1)  # <-
        F.linear_cross_entropy(hidden, head.weight, ids[:, 1:].flatten()).backward()
        """,
        probe=True,
    ).assert_blames("future-leak")
