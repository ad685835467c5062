import pytest
from facts import Training
from templates import (
    CROSS_ENTROPY,
    LINEAR_AND_DATA,
    alarms_of,
    assert_noted,
    between_layers,
    healthy_training,
    scheduled_loop,
    wide_and_narrow_net,
)


@pytest.mark.parametrize(
    ("middle", "width"),
    [
        ("h.round()", 3),
        ("torch.sign(h)", 3),
        ("h.softmax(-1)", 1),
        ("F.relu(h - 100)", 3),
        ("(h + 100).clamp(0, 1)", 3),
        ("torch.tanh(h + 100)", 3),
        ("torch.maximum(h, torch.tensor(100.0))", 3),
        ("h * 0", 3),
        ("h * torch.zeros(3)", 3),
        ("torch.where(h > 100, h, 1.0)", 3),
        ("F.dropout(h, 1.0)", 3),
        ("F.layer_norm(h, [1])", 1),
        ("F.threshold(h, 100, 1)", 3),
        ("h - h.mean(-1, keepdim=True)", 1),
    ],
)
def test_an_operation_that_passes_only_zeros(run, middle, width):
    finding = run(between_layers(middle, width)).assert_blames("zero-gradient")
    assert finding.parameters[:2] == ("first.weight", "first.bias")


@pytest.mark.parametrize(
    "middle",
    ["h + (h.round() - h).detach()", "h.softmax(-1)", "F.relu(h - 100 * (step == 0))"],
)
def test_zeros_that_do_not_last(run, middle):
    run(between_layers(middle)).assert_quiet()


def test_one_zero_factor_is_about_to_move_but_two_are_stuck(run):
    run(between_layers("h", setup="nn.init.zeros_(last.weight)")).assert_quiet()
    both = "[nn.init.zeros_(p) for p in (*first.parameters(), last.weight)]"
    (finding,) = run(between_layers("h", setup=both)).alarms
    assert (finding.kind, finding.location.source.strip()) == ("zero-gradient", both)


def test_a_relu_that_is_inactive_on_a_few_numbers_is_a_note(run):
    result = run("F.relu(nn.Linear(2, 2)(torch.ones(2)) - 9).sum().backward()")
    result.assert_quiet()
    assert [note.kind for note in result.notes] == ["zero-gradient"]


def test_a_gradient_too_small_to_square_is_not_zero(run):
    result = run(between_layers("F.relu(h) * 1e-30"))
    assert all(row.norm > 0 for row in result.trace.parameters)
    assert "zero-gradient" not in [finding.kind for finding in result.trace.findings]


@pytest.mark.parametrize(
    "spelling",
    ["h.clamp(2, 3)", "h.clip(2, 3)", "h.clone().clip_(2, 3)", "h.fix()", "torch.special.round(h)"],
)
def test_each_spelling_of_an_operation_is_that_operation(run, spelling):
    finding = run(f"""
        first, last = nn.Linear(4, 4), nn.Linear(4, 1)
        h = first(torch.randn(8, 4)).tanh()
        h = {spelling}  # <-
        (last(h + 1) - 1).square().mean().backward()
    """).assert_blames("zero-gradient")
    assert any(f"`{name}" in finding.message for name in ("clamp", "trunc", "round"))


@pytest.mark.parametrize(
    "gate",
    [
        "torch.maximum(h, torch.tensor(1.5))",
        "h.clamp(min=1.5)",
        "torch.where(h > 100, h, 1.0)",
        "F.threshold(h, 100, 1.0)",
        "torch.fmin(h, torch.tensor(-1.5))",
        "h.masked_fill(h < 100, 1.0)",
    ],
)
def test_a_gradient_dies_in_any_spelling(train_two_layers, gate):
    finding = train_two_layers(f"h = {gate}  # <-").assert_blames("zero-gradient")
    assert finding.parameters == ("first.weight", "first.bias")


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("h.detach()", "graph-cut"),
        ("h.round()", "zero-gradient"),
        ("h.clamp(min=1.5)", "zero-gradient"),
    ],
)
def test_a_layer_stops_learning_midway(train_two_layers, fault, kind):
    finding = train_two_layers(f"if step >= 6: h = {fault}  # <-").assert_blames(kind)
    assert "since step 6" in finding.message


@pytest.mark.parametrize(
    "forward",
    [
        "if step % 3: h = h.detach()",
        "if step < 6: h = h.detach()",
        "if step == 6: first.requires_grad_(False)",
        "h = h + (h.round() - h).detach() if step > 5 else h",
    ],
)
def test_a_layer_that_rests_on_purpose(train_two_layers, forward):
    train_two_layers(forward).assert_quiet()


def test_a_branch_behind_a_gain_of_zero_that_opens_slowly(train_two_layers):
    setup = "norm = nn.LayerNorm(8); nn.init.zeros_(norm.weight); parameters += norm.parameters()"
    adam = "optimizer = torch.optim.Adam(parameters, lr=1e-6)"
    train_two_layers("h = x.repeat(1, 2) + norm(h)", setup=f"{setup}\n{adam}").assert_quiet()


def test_a_deep_stack_whose_head_starts_at_zero_and_wakes_up(run):
    run("""
        body = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8)))
        head = nn.Linear(8, 1)
        nn.init.zeros_(head.weight)
        optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], lr=1e-4)
        for x in torch.randn(4, 16, 8):
            optimizer.zero_grad()
            (head(body(x)) - 1).square().mean().backward()
            optimizer.step()
    """).assert_quiet()


ZEROS_LOOP = """
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    {}
    for _ in range(5):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        {}
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("before", "between", "said"),
    [
        ("model.weight.register_hook(lambda g: g * 0)  # <-", "", "this hook"),
        ("", "nn.utils.clip_grad_norm_(model.parameters(), 0)  # <-", "by the time of the update"),
        ("", "model.weight.grad.clamp_(0, 0)  # <-", "by the time of the update"),
    ],
)
def test_zeros_that_the_program_makes(run, before, between, said):
    assert (
        said
        in run(LINEAR_AND_DATA, ZEROS_LOOP.format(before, between))
        .assert_blames("zero-gradient")
        .message
    )


FIELDS = "out = head(h)\nloss = out[:, {}].square().mean()  # <-\nloss = loss + out[:, 3:{}].exp().mean()"

OBJECTIVES = {
    "columns between two fields": (
        FIELDS.format("0", ""),
        FIELDS.format(":3", ""),
        FIELDS.format(":3", "4"),
    ),
}


@pytest.mark.parametrize(("broken", "fixed", "alike"), OBJECTIVES.values(), ids=OBJECTIVES)
def test_a_loss_that_does_not_do_what_it_says(train_classifier, broken, fixed, alike):
    train_classifier(broken).assert_blames("zero-gradient")
    train_classifier(fixed).assert_quiet()
    train_classifier(alike).assert_quiet()


def test_a_mask_that_hides_every_key_is_named(train_classifier):
    body = f"""
mask = torch.{{}}(12, 12, dtype=torch.bool)
h = x[:, :1] + F.scaled_dot_product_attention(*[h[None]] * 3, mask)[0]  # <-
loss = {CROSS_ENTROPY}
"""
    assert (
        "mask hides"
        in train_classifier(body.format("zeros")).assert_blames("zero-gradient").message
    )
    train_classifier(body.format("ones")).assert_quiet()


def test_an_input_that_is_built_as_zeros(run):
    forward = "return self.wide(x)[:, :2] + self.narrow({})  # <-"
    assert_noted(
        run(wide_and_narrow_net(forward.format("torch.zeros_like(x)")), scheduled_loop()),
        "zero-gradient",
    )
    run(wide_and_narrow_net(forward.format("x // 255 * (x > 0)")), scheduled_loop()).assert_blames(
        "zero-gradient"
    )


def test_a_part_of_a_cat_that_nothing_takes_may_only_be_small(run):
    forward = "return torch.cat([self.wide(x), self.narrow(x)], 1).tanh()[:, {}]  # <-"
    assert_noted(run(wide_and_narrow_net(forward.format(":64")), scheduled_loop()), "zero-gradient")
    result = run(wide_and_narrow_net(forward.format("64:")), scheduled_loop())
    assert "`cat`" not in result.assert_blames("zero-gradient").message


def test_zeros_are_followed_through_a_cat_to_where_they_begin(run):
    forward = """raw = torch.cat([self.wide(x), self.narrow(x) - 9], 1)
                gate = raw[:, 64:65].relu()  # <-
                return gate * raw[:, :64].sigmoid()"""
    assert (
        "`relu`"
        in run(wide_and_narrow_net(forward), scheduled_loop())
        .assert_blames("zero-gradient")
        .message
    )


@pytest.mark.parametrize(("steps", "expected"), [(8, []), (9, [("zero-gradient", 8, ("a",))])])
def test_zeros_must_outlast_twice_what_was_usual(steps, expected):
    training = healthy_training().steps(4, a=0, b=1).steps(1, a=1, b=1)
    assert alarms_of(training.steps(steps, a=0, b=1)) == expected


def test_zeros_with_no_profile_say_that_their_origin_was_not_found():
    (finding,) = Training("a", "b").steps(5, a=0, b=1).diagnosis().findings
    assert "for an unknown reason" in finding.message


def test_a_hinge_that_every_sample_satisfies_is_a_note(train_classifier):
    hinge = "F.margin_ranking_loss(score + 100, -score, torch.ones(12))"
    body = f"score = ranker(x)[:, 0]\nloss = {CROSS_ENTROPY} + {hinge}"
    setup = "ranker = nn.Linear(6, 1)\noptimizer.add_param_group({'params': ranker.parameters()})"
    assert_noted(train_classifier(body, setup), "zero-gradient")


def test_a_policy_that_has_reached_the_edge_of_its_trust_region_is_a_note(run):
    result = run("""
        policy, states = nn.Linear(4, 1), torch.randn(32, 4) + 3
        optimizer = torch.optim.SGD(policy.parameters(), lr=0.005)
        old = policy(states).detach()
        for epoch in range(20):
            ratio = (policy(states) - old).exp()
            optimizer.zero_grad()
            (-ratio.clamp(0.8, 1.2).mean()).backward()
            optimizer.step()
    """)
    assert_noted(result, "zero-gradient")


def test_round_off_after_exact_zeros_is_still_no_gradient(run):
    result = run("""
        first, last = nn.Linear(4, 1), nn.Linear(1, 1)
        optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], lr=0.01)
        for step in range(6):
            x = torch.randn(8, 4)
            h = first(x)
            out = last(h.softmax(1))  # <-
            # This stands for a kernel that leaves round-off where another gives exact zeros.
            out = out + 1e-9 * h if step else out
            optimizer.zero_grad()
            (out - 3).square().mean().backward()
            optimizer.step()
    """)
    assert result.assert_blames("zero-gradient").parameters == ("first.weight", "first.bias")
