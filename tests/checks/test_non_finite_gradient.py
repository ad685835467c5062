import pytest
from templates import BODY_AND_HEAD, LINEAR_AND_DATA, REGRESSION_DATA, between_layers


@pytest.mark.parametrize(
    "middle",
    [
        "(h - h).square().sqrt()",
        "torch.where(h > 0, h.sqrt(), 0)",
        "h.log()",
        "h / torch.zeros(3)",
        "(h * 0 + 1).acos()",
        "(h - math.inf).softmax(-1)",
        "(h * 1000).exp()",
    ],
)
def test_the_operation_that_makes_a_nan(run, middle):
    assert "step 1" in run(between_layers(middle)).assert_blames("non-finite-gradient").message


def test_a_nan_is_found_in_the_step_where_it_first_happens(run):
    finding = run(between_layers("(h.abs() * (step != 1)).sqrt()")).assert_blames(
        "non-finite-gradient"
    )
    assert "step 2" in finding.message


def test_a_nan_in_the_data(run):
    result = run("""
        model, x = nn.Linear(4, 3), torch.full((2, 4), math.nan)
        h = model(x)  # <-
        h.log_softmax(-1).mean().backward()
    """)
    assert "given data" in result.assert_blames("non-finite-gradient").message


@pytest.mark.parametrize(
    "middle",
    ["(h.square() + 1e-6).sqrt()", "h.masked_fill(torch.eye(8, 3) > 0, -math.inf).softmax(-1)"],
)
def test_risky_operations_that_stay_finite(run, middle):
    run(between_layers(middle)).assert_quiet()


@pytest.mark.parametrize(
    "handling",
    [
        "first.weight.grad.isfinite().all() and optimizer.step(); optimizer.zero_grad()",
        "[p.grad.nan_to_num_(0, 0, 0) for p in first.parameters()]; optimizer.step()",
    ],
)
def test_a_nan_that_the_program_handles(run, handling):
    run(between_layers("(h.abs() * (step != 1)).sqrt()", then=handling)).assert_quiet()


def test_a_scaler_may_overflow_but_not_for_ever(run):
    scaled = """
        model = nn.Linear(4, 1)
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
        for _ in range({}):
            optimizer.zero_grad()
            loss = (model(torch.ones(4)) * 0).sqrt().sum()  # <-
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    run(scaled.format(5)).assert_quiet()
    run(scaled.format(25)).assert_blames("non-finite-gradient")


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("first.weight.grad.zero_()", "step-order"),
        ("first.weight.grad.div_(0)", "non-finite-gradient"),
    ],
)
def test_the_gradient_is_that_which_the_update_uses(train_two_layers, line, kind):
    train_two_layers(update=f"{line}  # <-\noptimizer.step()").assert_blames(kind)


def test_an_update_that_makes_a_nan(run):
    run("""
        model = nn.Embedding(8, 4).half()
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.tensor([1])).sum().backward()
        optimizer.step()  # <-
    """).assert_blames("non-finite-gradient")


@pytest.mark.parametrize(
    ("code", "fix"),
    [
        ("loss = model(x)[x[:, 0] > 100].mean()  # <-", "its input is empty"),
        ("h = (model(x) + 10).half()\nh = h * 6e4  # <-\nloss = h.float().mean()", "the limit of float16"),
        ("h = model(x).masked_fill(x[:, :1] < 0, -math.inf)\nh = torch.cat([h, 2 * h], 1).softmax(1)  # <-\nloss = (h * y).sum()", "not masked"),
    ],
)  # fmt: skip
def test_a_loss_that_is_not_finite(run, code, fix):
    assert (
        fix
        in run(LINEAR_AND_DATA, code, "loss.backward()").assert_blames("non-finite-gradient").fix
    )


def test_a_division_by_a_number_only_passes_a_nan_on(run):
    run(
        BODY_AND_HEAD,
        """
        errors = model(torch.randn(6, 4)) * 0
        loss = errors.sum() / torch.zeros(())  # <-
        loss = loss / 2
        loss.backward()
        """,
    ).assert_blames("non-finite-gradient")


WRAPPED = """
class backend:
    def root(value):
        value = torch.as_tensor(value)
        return torch.sqrt(value)

def root(value, *, strict=False):
    if strict:
        raise ValueError
    return backend.root(value)

def chosen_root(value):
    return torch.pow(value, 0.5){inside}

h = nn.Linear(4, 4)(torch.randn(8, 4))
fine = root(h.exp())
singular = {call}(h.relu() * 0){outside}
(fine + singular).sum().backward()
"""


@pytest.mark.parametrize("call", ["backend.root", "root"])
def test_the_caller_of_a_wrapper_is_blamed(run, call):
    result = run(WRAPPED.format(call=call, inside="", outside="  # <-"))
    found = result.assert_blames("non-finite-gradient")
    assert "torch.sqrt" in found.spans[0].source


def test_a_function_that_makes_a_choice_of_its_own_is_blamed_itself(run):
    result = run(WRAPPED.format(call="chosen_root", inside="  # <-", outside=""))
    result.assert_blames("non-finite-gradient")


GUARDED = """
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(40):
        optimizer.zero_grad()
        shift = -100 if {bad} else 100
        loss = (model(x) + shift).log().mean()  # <-
        if not torch.isfinite(loss):
            continue
        loss.backward()
        optimizer.step()
"""


def test_a_guard_that_skips_every_step_from_some_step_on(run):
    run(REGRESSION_DATA, GUARDED.format(bad="step >= 3")).assert_blames("non-finite-gradient")


@pytest.mark.parametrize("bad", ["False", "step % 10 == 5"])
def test_a_guard_that_skips_a_batch_now_and_then(run, bad):
    run(REGRESSION_DATA, GUARDED.format(bad=bad)).assert_quiet()


def test_a_nan_in_a_list_of_losses(run):
    program = """
        model = nn.Linear(4, 1)
        good = model(x).square().mean()
        bad = (model(x) - 100).sqrt().mean()  # <-
        torch.autograd.backward([good, bad])
    """
    run(REGRESSION_DATA, program).assert_blames("non-finite-gradient")
    run(REGRESSION_DATA, program.replace("- 100", "+ 100")).assert_quiet()


@pytest.mark.parametrize(("eps", "kinds"), [(0, ["non-finite-gradient"]), (1e-8, [])])
def test_an_embedding_whose_unused_rows_become_nan(run, eps, kinds):
    program = f"""
        table = nn.Embedding(5000, 16)
        optimizer = torch.optim.Adam(table.parameters(), eps={eps})
        for _ in range(3):
            optimizer.zero_grad()
            table(torch.tensor([0, 1])).square().sum().backward()
            optimizer.step()
    """
    result = run(program)
    assert [finding.kind for finding in result.alarms] == kinds
    assert result.names["table"].weight.isnan().any() == bool(kinds)


SPIKING_LOOP = """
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
    result = run(SPIKING_LOOP.format(value=-9999, guard="pass"), values=values)
    finding = result.assert_blames("non-finite-gradient")
    assert "step 33" in finding.message
    assert "-9999" in str(result.trace).replace(",", "")


def test_under_every_the_step_of_the_jump_is_still_known(run):
    (finding,) = run(SPIKING_LOOP.format(value=-9999, guard="pass"), every=25).alarms
    assert "step 33" in finding.message


def test_a_spike_that_passes_is_a_note(run):
    result = run(
        SPIKING_LOOP.format(value=-9999, guard="nn.utils.clip_grad_norm_(model.parameters(), 1)")
    )
    result.assert_quiet()
    assert any("step 33" in note.message for note in result.notes)


def test_a_run_that_keeps_to_its_range_has_no_note(run):
    assert not run(SPIKING_LOOP.format(value=3, guard="pass")).trace.findings


@pytest.mark.parametrize(("value", "word"), [("math.nan", "NaN"), ("math.inf", "inf")])
def test_nan_is_told_from_infinity(run, value, word):
    (finding,) = run(SPIKING_LOOP.format(value=value, guard="pass")).alarms
    assert [each for each in ("NaN", "inf") if each in finding.message.split(",")[0]] == [word]


def test_the_zero_that_makes_a_nan_is_not_reported_again_for_the_next_layer(run):
    run("""
        first, last = nn.Linear(4, 4), nn.Linear(4, 1)
        h = first(torch.randn(8, 4))
        distance = (h - h.detach()).square().sqrt()  # <-
        (last(distance) - 1).square().mean().backward()
    """).assert_blames("non-finite-gradient")


def test_a_nan_from_a_custom_backward(run):
    result = run(
        LINEAR_AND_DATA,
        """
        class Root(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone()
            @staticmethod
            def backward(ctx, grad):
                return (-grad.abs()).sqrt()
        h = Root.apply(model(x))  # <-
        h.sum().backward()
    """,
    )
    assert "custom" in result.assert_blames("non-finite-gradient").fix


def test_an_input_that_makes_a_nan_in_the_step_in_which_it_leaves_its_range(run):
    result = run("""
        model, data = nn.Linear(4, 8), torch.randn(40, 16, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        data[32, 3, 1] = 9999
        for step in range(40):
            x = data[step]  # <-
            loss = model(x).exp().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """)
    finding = result.assert_blames("non-finite-gradient")
    assert "step 33" in finding.message
    assert any(".exp()" in span.source for span in finding.spans)


def test_a_run_that_diverges_names_the_first_result_that_grew(run):
    result = run(
        LINEAR_AND_DATA,
        """
        model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(50):
            if step == 35: optimizer.param_groups[0]["lr"] = 1e4
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    """,
    )
    (finding,) = result.alarms
    assert finding.kind == "non-finite-gradient"
    assert "`model.0`" in finding.message


def test_a_row_that_is_all_masked_makes_a_nan_only_in_backward(run):
    result = run("""
        scores, keep = nn.Linear(4, 4)(torch.randn(3, 4)), torch.tensor([True, True, False])
        weights = (scores + keep.float().log()[:, None]).softmax(1)  # <-
        weights[keep, 0].sum().backward()
    """)
    assert "masked" in result.assert_blames("non-finite-gradient").fix


def test_a_nan_of_unknown_origin_in_a_step_that_every_leaves_out(run):
    program = """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        data = torch.randn(30, 16, 4)
        data[20, 0, 0] = math.nan
        for x in data:
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    """
    (finding,) = run(LINEAR_AND_DATA, program, every=50).alarms
    assert finding.kind == "non-finite-gradient"
    assert "`every`" in finding.fix


def test_a_gradient_that_overflows_float16(run):
    result = run("""
        layer, x = nn.Linear(4, 4).half(), torch.randn(8, 4).half()
        out = layer(x) / torch.full((4,), 0.01).half()  # <-
        (1000 * out.float()).sum().backward()
    """)
    assert "bfloat16" in result.assert_blames("non-finite-gradient").fix


HALF = """
    first, second = nn.Linear(4, 8), nn.Linear(8, 1)
    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()])
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0, enabled={scaled})
    for step in range({onset} + 4):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.{dtype}):
            hidden = first(torch.rand(16, 4) * 100)
            output = second(hidden){marks[0]}
        loss = output.float().sum(){marks[1]}
        scaler.scale(loss * ({weight} if step == {onset} else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
"""


@pytest.mark.parametrize("onset", [0, 21])
@pytest.mark.parametrize(("weight", "marks"), [(2e3, ("  # <-", "")), (1e5, ("", "  # <-"))])
def test_a_gradient_that_overflows_float16_in_a_layer_or_a_cast(run, onset, weight, marks):
    def train(dtype, scaled):
        return run(HALF.format(onset=onset, weight=weight, marks=marks, dtype=dtype, scaled=scaled))

    broken = train("float16", scaled=False)
    assert "overflows float16" in broken.assert_blames("non-finite-gradient").fix
    assert "not known" not in str(broken.trace)
    train("bfloat16", scaled=False).assert_quiet()
    train("float16", scaled=True).assert_quiet()


def test_a_masked_row_inside_an_attention_layer_is_no_overflow(run):
    finding = run("""
        attend, x = nn.MultiheadAttention(4, 1, batch_first=True), torch.randn(2, 3, 4)
        padding = torch.tensor([[False] * 3, [True] * 3])
        output, _ = attend(x, x, x, key_padding_mask=padding)  # <-
        output[0].sum().backward()
    """).assert_blames("non-finite-gradient")
    assert "not masked" in finding.fix


@pytest.mark.parametrize("is_singular", [False, True])
def test_the_micro_batches_of_a_skipped_step_count_as_one_step(run, is_singular):
    result = run(f"""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        for _ in range(24):
            for x in torch.rand(8, 16, 4):
                with torch.autocast("cpu", dtype=torch.float16):
                    output = model(x).float()
                loss = (output * {int(not is_singular)}).square().sum().sqrt()  # <-
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    """)
    if is_singular:
        assert result.assert_blames("non-finite-gradient").count == 24
    else:
        assert result.names["scaler"].get_scale() <= 2.0**16
        result.assert_quiet()
