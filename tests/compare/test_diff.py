"""`diff`: one reference, and runs that differ from it in a way that matters, or in none."""

import pytest

import graphscope

REFERENCE = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        def forward(self, x):
            q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
            y = (q @ k.transpose(1, 2) / math.sqrt(8)).softmax(-1) @ v
            y = F.gelu(self.out(y))
            return x + y
    torch.manual_seed(1)
    model = nn.Sequential(Block(), Block(), nn.Flatten(), nn.BatchNorm1d(40), nn.Linear(40, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(4):
        x = torch.randn(6, 5, 8)
        labels = torch.randint(3, (6,))
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        pass
"""
ATTENTION = "(q @ k.transpose(1, 2) / math.sqrt(8)).softmax(-1) @ v"


@pytest.fixture
def compare(run):
    """Return the diagnosis, and the number of the first line that was edited."""

    def compare_(old, new, reference=REFERENCE):
        assert old in reference
        runs = [run(text, values=True).trace for text in (reference, reference.replace(old, new))]
        return graphscope.diff(*runs), reference.partition(old)[0].count("\n") + 1

    return compare_


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("pass", "model.state_dict()"),
        ("qkv", "projection"),
        (ATTENTION, "F.scaled_dot_product_attention(q, k, v)"),
        ("self.out(y)", "(self.out.weight @ y.mT).mT + self.out.bias"),
        ("F.cross_entropy(model(x), labels)", "-model(x).log_softmax(1)[range(6), labels].mean()"),
        ("self.out(y)", "checkpoint(self.out, y, use_reentrant=False)"),
        ("momentum=0.9", "momentum=0.9, foreach=True"),
    ],
)
def test_a_harmless_difference(compare, old, new):
    diagnosis, _ = compare(old, new)
    diagnosis.assert_clean()
    assert "the runs agree in 4 steps: all " in str(diagnosis)


def test_micro_batches_against_one_batch(compare):
    whole = "loss = F.cross_entropy(model(x), labels)\n        loss.backward()"
    parts = "for a, b in zip(x.chunk(2), labels.chunk(2)): (F.cross_entropy(model(a), b) / {}).backward()"
    reference = REFERENCE.replace("nn.BatchNorm1d(40), ", "")
    compare(whole, parts.format(2), reference)[0].assert_clean()
    assert "is 2 times" in str(compare(whole, parts.format(1), reference)[0]).replace("\n", " ")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (ATTENTION, "F.scaled_dot_product_attention(q, k, v, scale=1)", "forward pass of `0`"),
        ("F.gelu(self.out(y))", "F.gelu(self.out(y)) * 4", "4 times the reference's"),
        ("F.gelu(self.out(y))", "F.gelu(self.out(y)).flip(1)", "in another order"),
        ("(y))\n            return x + y", "(y))\n            return y", "through `add`"),
        ("return x + y", "return x.detach() + y", "backward pass"),
        ("torch.randn(6, 5, 8)", "torch.randn(6, 5, 8) * (1 + (step == 2))", "the data"),
        ("momentum=0.9", "momentum=0.5", "momentum=0.5, and 0.9"),
        ("pass", "torch.rand(1)", "random draws"),
        ("pass", "list(torch.utils.data.DataLoader(range(2)))", "random draws"),
    ],
)
def test_the_line_at_which_they_part(compare, old, new, words):
    diagnosis, line = compare(old, new)
    (finding,) = diagnosis.findings
    assert (finding.kind, diagnosis.verdict) == ("divergence", "problems")
    assert (finding.location.file[-9:], finding.location.line) == ("train1.py", line)
    assert words in finding.message


def test_a_buffer(compare):
    (finding,) = compare("BatchNorm1d(40)", "BatchNorm1d(40, momentum=0.5)")[0].findings
    assert "`3.running_mean` is 5 times the reference's" in finding.message


def test_runs_that_never_agreed_get_no_line_of_the_model(compare):
    (finding,) = compare("manual_seed(1)", "manual_seed(2)")[0].findings
    assert (finding.message, finding.location) == ("the initial weights differ", None)


def test_a_run_that_crashed_is_compared_up_to_the_crash(compare):
    diagnosis, _ = compare("pass", "1 / (step - 2)")
    assert diagnosis.verdict == "inconclusive"
    assert "ZeroDivisionError" in str(diagnosis)


@pytest.mark.slow
def test_compiled_code_is_compared_at_its_edges(compare):
    compiled = "torch.compile(model, backend='aot_eager')(x)"
    (diagnosis := compare("model(x)", compiled)[0]).assert_clean()
    assert any(gap.startswith("The buffers of compiled modules") for gap in diagnosis.gaps)
    assert compare("model(x)", f"{compiled} * 2")[0].verdict == "problems"


def test_a_saved_report_is_a_golden_file(run, tmp_path):
    run(REFERENCE, values=True).trace.save(golden := tmp_path / "golden.json")
    graphscope.diff(golden, run(REFERENCE, values=True).trace).assert_clean()
    other = run(REFERENCE.replace("F.gelu", "F.relu"), values=True).trace
    assert graphscope.diff(str(golden), other).verdict == "problems"


def test_what_cannot_be_compared_is_refused(run):
    good = run(REFERENCE, values=True).trace
    with pytest.raises(ValueError, match="the other run has no values"):
        graphscope.diff(good, run(REFERENCE).trace)
    with pytest.raises(ValueError, match="the reference run has nothing to compare"):
        graphscope.diff(run("torch.ones(2) + 1", values=True).trace, good)
    with pytest.raises(TypeError, match="not a int"):
        graphscope.diff(good, 3)


@pytest.mark.slow
def test_the_command_seeds_both_programs_and_has_the_outputs_of_run(script, cli, tmp_path):
    unseeded = REFERENCE.replace("torch.manual_seed(1)", "import sys")
    script(unseeded.replace("x + y", "x + y * len(sys.argv)"))
    same = cli("diff", "--steps", 2, "train.py", "train.py")
    assert (same.returncode, "the runs agree in 2 steps" in same.stdout) == (0, True)
    other = cli("diff", "--html", "page.html", "train.py", "train.py --twice")
    assert (other.returncode, "train.py:10" in other.stdout) == (1, True)
    assert "Running train.py --twice for 5 steps" in other.stderr
    assert "divergence" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert cli("diff", "train.py", "missing.py").returncode == 2


SMALL = """
    torch.manual_seed(1)
    x = torch.randn(8, 4)
    first, last = nn.Linear(4, 6, bias=False), nn.Linear(6, 1)
    weights = [first.weight, *last.parameters()]
    forward = first
    for step in range(4):
        h = forward(x).tanh()
        h = F.dropout(h, 0.5)
        loss = last(h).square().mean()
        loss.backward()
        with torch.no_grad():
            for p in weights:
                p.mul_(0.99)
                p.sub_(0.1 * p.grad)
                p.grad = None
"""


def test_one_projection_against_three(compare):
    split = (
        "parts = [nn.Parameter(w.clone()) for w in first.weight.detach().chunk(3)]; "
        "weights[:1] = parts; forward = lambda x: torch.cat([x @ w.T for w in parts], 1)"
    )
    compare("forward = first", split, SMALL)[0].assert_clean()


def test_an_update_by_hand_that_differs_in_one_write(compare):
    (finding,) = compare("p.mul_(0.99)", "p.mul_(0.9)", SMALL)[0].findings
    assert finding.location.source.strip() == "p.mul_(0.9)"


def test_a_draw_that_only_the_reference_makes(compare):
    reference = SMALL.replace("h = forward(x)", "torch.rand(3); h = forward(x)")
    (finding,) = compare("torch.rand(3); ", "", reference)[0].findings
    assert "the reference draws random numbers where this run does not" in finding.message


def test_a_loss_that_is_nan_in_one_run(compare):
    (finding,) = compare("forward(x).tanh()", "forward(x).sqrt()", SMALL)[0].findings
    assert "sqrt" in finding.location.source


def test_two_runs_that_become_nan_alike(compare):
    reference = SMALL.replace("forward(x).tanh()", "forward(x).sqrt()")
    assert not compare("p.grad = None", "p.grad.zero_()", reference)[0].findings
