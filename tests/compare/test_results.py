"""The verdict of `diff`: every kind of result, with a run that differs in it and one that does not."""

import pytest

import graphscope

INFERENCE = """
    torch.manual_seed(1)
    body = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16, eps=1e-5), nn.LeakyReLU(0.2))
    boxes, scores = nn.Linear(16, 4), nn.Linear(16, 10)
    nn.init.constant_(scores.bias, -80)
    x = torch.randn(6, 8)
    with torch.no_grad():
        h = body(x)
        where = boxes(h).sigmoid()
        logits = scores(h)
        chances = logits.softmax(-1)
"""
TRAINING = """
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 4))
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    batches = [(torch.randn(8, 8), torch.randint(4, (8,))) for _ in range(4)]
    for x, y in batches:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=False):
            logits = model(x)
        loss = F.cross_entropy(logits.float(), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        with torch.no_grad():
            for kept, weight in zip(average.parameters(), model.parameters()):
                kept.lerp_(weight, 0.1)
        pass
"""
HALF = ("enabled=False", "enabled=True")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("boxes(h).sigmoid()", "boxes(h).exp()", "the reference applies `sigmoid`"),
        ("eps=1e-5", "eps=1e-2", "`LayerNorm` has eps=0.01, and 1e-05 in the reference"),
        ("eps=1e-5", "eps=1.1e-5", "`LayerNorm` has eps=1.1e-05, and 1e-05 in the reference"),
        ("LeakyReLU(0.2)", "LeakyReLU(0.02)", "negative_slope=0.02, and 0.2 in the reference"),
        ("softmax(-1)", "softmax(0)", "0 as argument 2, and -1 in the reference"),
    ],
)
def test_any_output_of_an_inference_may_differ(edited, old, new, words):
    diagnosis = edited(INFERENCE, old, new)
    diagnosis.assert_blamed()
    assert words.lower() in diagnosis.findings[0].message.lower()


def test_a_missing_softmax(edited):
    diagnosis = edited(INFERENCE, "chances = logits.softmax(-1)", "pass")
    diagnosis.assert_blamed("puts it through `softmax`", line="logits = scores(h)")


def test_an_output_that_only_the_other_run_has(edited):
    edited(INFERENCE, "logits.softmax(-1)", "logits.softmax(-1); best = h.amax(1)").assert_blamed()


def test_an_inference_that_is_spelt_otherwise_agrees(edited):
    spelt = "(logits - logits.logsumexp(-1, keepdim=True)).exp(); assert h.isfinite().all()"
    edited(INFERENCE, "logits.softmax(-1)", spelt).assert_clean()


@pytest.mark.parametrize("precision", [(), HALF])
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("lr=2e-5", "lr=3e-5", "AdamW has lr=3e-05, and 2e-05 in the reference"),
        (
            "AdamW(model.parameters()",
            "AdamW(model[3].parameters()",
            "only the reference updates `0.",
        ),
        ("0.5)", "0.05)", "clipped with max_norm=0.05, and 0.5 in the reference"),
        ("weight, 0.1)", "weight, 0.9)", "`lerp_` has 0.9 as argument 3, and 0.1"),
        ("Dropout(0.1)", "Dropout(0.3)", "`Dropout` has p=0.3, and 0.1 in the reference"),
        ("Dropout(0.1)", "Dropout(0.0)", "has p=0.0, and 0.1 in the reference"),
        ("float(), y)", "float(), y, reduction='sum')", "reduction='sum', and 'mean'"),
        ("float(), y)", "float(), y, label_smoothing=0.1)", "label_smoothing=0.1, and 0.0"),
        ("float(), y)", "float(), y.roll(1))", "in the data"),
        ("pass", "model[0].weight.data.clamp_(-0.3, 0.3)", "`0.weight`"),
    ],
)
def test_any_result_of_a_training_step_may_differ(edited, precision, old, new, words):
    edited(TRAINING, old, new, before=precision).assert_blamed(words)


def test_a_change_to_grad_is_blamed_on_its_line(edited):
    halved = "loss.backward()\n    model[0].weight.grad.mul_(0.5)"
    diagnosis = edited(TRAINING, "loss.backward()", halved)
    diagnosis.assert_blamed("agree after backward", line="grad.mul_(0.5)")


def test_an_error_that_only_one_run_has_comes_first(edited):
    (finding,) = edited(TRAINING, "optimizer.zero_grad()", "pass").findings
    assert "only this run has the warning [step-order]" in finding.message
    assert "zero_grad" in finding.fix


def test_a_moving_average_that_only_one_run_keeps(edited):
    (finding,) = edited(TRAINING, "kept.lerp_(weight, 0.1)", "pass").findings
    assert "only the reference writes to a parameter that no layer uses" in finding.message


def test_a_run_that_stops_early(edited):
    diagnosis = edited(TRAINING, "    pass", "    break")
    diagnosis.assert_blamed("ends after 1 step", line="optimizer.step()")


def test_a_run_with_a_lower_limit_on_steps_is_inconclusive(run):
    whole, limited = (run(TRAINING, values=True, steps=steps).trace for steps in (None, 2))
    diagnosis = graphscope.diff(whole, limited)
    assert diagnosis.verdict == "inconclusive"
    assert "the runs agree in 2 steps, but the reference has a record of 4" in repr(diagnosis)


@pytest.mark.parametrize("precision", [(), HALF])
@pytest.mark.parametrize(
    "texts",
    [
        ("kept.lerp_(weight, 0.1)", "kept.data.mul_(0.9).add_(weight, alpha=0.1)"),
        ("pass", "right = (logits.argmax(1) == y).float().mean().item()"),
        ("pass", "model.eval(); model(x * 2); model.train()"),
        ("loss.backward()", "(4 * loss).backward(); [p.grad.div_(4) for p in model.parameters()]"),
        ("lr=2e-5", "lr=2e-5, foreach=True"),
        ("model(x)", "checkpoint(model, x.requires_grad_(), use_reentrant=True)"),
    ],
)
def test_a_harmless_change_to_a_training_step(edited, precision, texts):
    edited(TRAINING, *texts, before=precision).assert_clean()


def test_an_evaluation_that_both_runs_make_is_compared(edited):
    evaluates = ("pass", "model.eval(); seen = model(x * 2); model.train()")
    edited(TRAINING, "x * 2", "x * 3", before=evaluates).assert_blamed("in the data")


def test_a_target_that_is_computed_without_a_gradient(edited):
    taught = "with torch.no_grad():\n        y = (average.eval()(x) / 2).softmax(1)\n    loss ="
    edited(TRAINING, "/ 2", "/ 3", before=("loss =", taught)).assert_blamed("3 as argument 2")


def test_a_step_that_a_scaler_skipped(edited):
    program = """
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler(model.weight.device.type, init_scale=4.0)
        for x in torch.randn(4, 8, 4):
            optimizer.zero_grad()
            scaler.scale((model(x) - 9).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    diagnosis = edited(program, "4.0", "2.0**125")
    diagnosis.assert_blamed("GradScaler of this run skipped", line="scaler.step(optimizer)")
    edited(program, "4.0", "64.0").assert_clean()


def test_the_phase_of_a_complex_gradient_counts(edited, request):
    if request.config.getoption("device") == "fake":
        pytest.skip("the stand-in crashes on a conjugate view, even without a trace")
    program = """
        weight = nn.Parameter(torch.randn(8, 8, dtype=torch.cfloat))
        weight.register_hook(lambda gradient: gradient.clone())
        (torch.randn(4, 8, dtype=torch.cfloat) @ weight).abs().mean().backward()
    """
    assert edited(program, "clone()", "conj().resolve_conj()").verdict == "problems"
    edited(program, "gradient.clone()", "gradient * 1").assert_clean()


def test_a_sparse_gradient_equals_the_dense_one(edited):
    program = """
        table = nn.Embedding(300, 8, sparse=False)
        optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            table(torch.tensor([1, 299, 299, 3])).square().mean().backward()
            optimizer.step()
    """
    edited(program, "sparse=False", "sparse=True").assert_clean()


def test_rtol_replaces_the_tolerance(edited):
    change = ("boxes(h).sigmoid()", "boxes(h).sigmoid() + 1e-4")
    assert edited(INFERENCE, *change).verdict == "problems"
    edited(INFERENCE, *change, rtol=1e-2).assert_clean()
    with pytest.raises(ValueError, match="rtol must be a positive number"):
        edited(INFERENCE, *change, rtol=0)


def test_the_table_of_distances_shows_where_the_runs_begin_to_differ(edited):
    rows = {row.name: row for row in edited(TRAINING, "nn.Tanh()", "nn.Softsign()").distances}
    assert list(rows) == ["0", "3"]
    assert rows["0"].output == 0
    assert all(0.01 < each < 1 for each in (rows["3"].output, rows["3"].gradient))
    assert rows["3"].update > 0.01


def test_two_files_with_one_base_name_are_told_apart(script, tmp_path):
    traces = []
    for folder, text in (("old", INFERENCE), ("new", INFERENCE.replace("sigmoid", "exp"))):
        (tmp_path / folder).mkdir()
        path = script(text, name=f"{folder}/model.py")
        with graphscope.trace(values=True, show=False) as trace:
            exec(compile(path.read_text(encoding="utf-8"), path, "exec"), {})
        traces.append(trace)
    (finding,) = graphscope.diff(*traces).findings
    assert (str(finding.location), str(finding.spans[0])) == ("new/model.py:9", "old/model.py:9")


def test_an_operation_that_has_no_effect_in_one_run_is_not_called_missing(edited):
    weighted = "w = (1 + x[:, :1].abs()).clamp(min=1)\n    logits = logits * w\n    loss ="
    diagnosis = edited(TRAINING, "clamp(min=1)", "clamp(max=1)", before=("loss =", weighted))
    diagnosis.assert_blamed("in the data")


STATEFUL = """
    torch.manual_seed(1)
    class Net(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("average", torch.zeros(4))
            pass  # more state
        def forward(self, x):
            self.average.lerp_(x.mean(0), 0.1)
            pass  # its update
            return super().forward(x)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(3, 8, 4):
        optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()
"""
MORE_STATE = ("pass  # more state", 'self.register_buffer("seen", torch.ones(3))')
ITS_UPDATE = ("pass  # its update", "self.seen += len(x)")


def test_a_buffer_that_only_this_run_changes_is_a_difference(edited):
    diagnosis = edited(STATEFUL, *MORE_STATE, *ITS_UPDATE)
    diagnosis.assert_blamed("only this run has a buffer like `seen`", line="model(x)")


def test_a_buffer_that_only_the_reference_changes_is_a_difference(edited):
    removed = (MORE_STATE[1], "pass", ITS_UPDATE[1], "pass")
    (finding,) = edited(STATEFUL, *removed, before=MORE_STATE + ITS_UPDATE).findings
    assert "only the reference has a buffer like `seen`" in finding.message


def test_a_norm_that_keeps_no_statistics_differs_although_another_one_does(edited):
    norms = ("nn.Tanh()", "nn.BatchNorm1d(16), nn.Tanh(), nn.BatchNorm1d(16)")
    last = ("Tanh(), nn.BatchNorm1d(16)", "Tanh(), nn.BatchNorm1d(16, track_running_stats=False)")
    (finding,) = edited(TRAINING, *last, before=norms).findings
    assert "only the reference has a buffer like `3.running_mean`" in finding.message


@pytest.mark.parametrize("edit", [MORE_STATE, ("average", "mean_so_far")])
def test_a_constant_or_renamed_buffer_is_no_difference(edited, edit):
    diagnosis = edited(STATEFUL, *edit)
    assert (diagnosis.verdict, diagnosis.gaps) == ("clean", ())


def test_a_cache_of_one_inference_run_is_listed_as_not_checked(edited):
    inference = (
        "optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()",
        "model(x)",
    )
    diagnosis = edited(STATEFUL, *MORE_STATE, *ITS_UPDATE, before=inference)
    assert diagnosis.verdict == "clean"
    assert "as it would a cache" in diagnosis.gaps[0]


NESTED = """
    torch.manual_seed(1)
    class Block(nn.Module):
        def __init__(self, slope=0.01):
            super().__init__()
            self.linear = nn.Linear(4, 4)
            self.activation = nn.LeakyReLU(slope)
        def forward(self, x):
            return self.activation(self.linear(x))
    SLOPE = 0.2
    model = nn.Sequential(Block(SLOPE), nn.Linear(4, 1))
    model(torch.randn(8, 4)).sum().backward()
"""


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("Block(SLOPE)", "Block()", "Block()"),
        ("LeakyReLU(slope)", "LeakyReLU()", "LeakyReLU()"),
        ("SLOPE = 0.2", "SLOPE = 0.3", "LeakyReLU(slope)"),
    ],
)
def test_a_setting_is_blamed_on_the_constructor_that_differs(edited, old, new, line):
    edited(NESTED, old, new).assert_blamed("negative_slope", line=line)
