import pytest
from templates import (
    BACKWARD_AND_STEP,
    BODY_AND_HEAD,
    CROSS_ENTROPY,
    ENCODER_AND_HEAD,
    LATE_BESIDE_A_PENALTY,
    LINEAR_AND_DATA,
    alarms_of,
    healthy_training,
    scheduled_loop,
    small_net,
    wide_and_narrow_net,
)


@pytest.mark.parametrize(
    "cut",
    [
        "h.detach()",
        "h.data",
        "torch.from_numpy(h.detach().numpy() * 2)",
        "torch.tensor(h.tolist())",
        "torch.Tensor(h.tolist())",
        "torch.tensor([[float(v) for v in row] for row in h])",
        "torch.tensor([[v for v in row] for row in h])",
        "torch.autograd.Variable(h)",
        "(h > 0).float()",
        "h.long().float()",
        "F.one_hot(h.argmax(1), 6).float()",
        "torch.distributions.Normal(h, 1.0).sample()",
        "h.clone().detach_()",
    ],
)
def test_each_way_off_the_graph_is_blamed(run, cut):
    result = run(
        ENCODER_AND_HEAD,
        "h = encoder(x)",
        f"h = {cut}  # <-",
        "loss = head(h).mean()",
        BACKWARD_AND_STEP,
    )
    finding = result.assert_blames("graph-cut")
    only_the_source_shows_it = "numpy() * 2" in cut or "torch.Tensor(" in cut
    assert finding.severity == "error"
    assert ("probably" in finding.message) == only_the_source_shows_it
    assert finding.parameters == ("encoder.weight", "encoder.bias")


def test_logging_is_never_blamed(run):
    result = run(
        ENCODER_AND_HEAD,
        """
        h = encoder(x)
        logged = h.mean().item(), h.detach().numpy().max(), h.argmax(1).tolist()
        loss = head(h).mean() + 1e-3
        print(loss.item())
        """,
        BACKWARD_AND_STEP,
    )
    result.assert_quiet()


def test_the_cut_is_found_among_logging(run):
    run(
        ENCODER_AND_HEAD,
        """
        loss = head(encoder(x)).square().mean()
        shown = loss.item()
        value = loss.item()  # <-
        also_shown = loss.item()
        loss = torch.tensor(value * 2, requires_grad=True)
        """,
        BACKWARD_AND_STEP,
    ).assert_blames("graph-cut")


def test_a_number_is_followed_through_functions_and_attributes(run):
    run(
        ENCODER_AND_HEAD,
        """
        class Tally:
            def __init__(self):
                self.parts = []
            def add(self, output):
                self.last = output.max().item()
                self.parts.append(output.mean().item())  # <-
            def mean(self):
                return sum(self.parts) / len(self.parts), self.last
        tally = Tally()
        for row in x:
            tally.add(head(encoder(row)))
        mean, _ = tally.mean()
        loss = torch.tensor(mean)
        """,
        BACKWARD_AND_STEP,
    ).assert_blames("graph-cut")


def test_a_link_that_cannot_be_followed_is_only_probable(run):
    result = run(
        ENCODER_AND_HEAD,
        """
        import io
        stream = io.StringIO()
        print(head(encoder(x)).mean().item() * 3, file=stream)  # <-
        loss = torch.tensor(float(stream.getvalue()), requires_grad=True)
        """,
        BACKWARD_AND_STEP,
    )
    assert "probably" in result.assert_blames("graph-cut").message


def test_one_cut_over_many_steps_is_one_finding(run):
    finding = run("""
        body = nn.Sequential(*(nn.Linear(2, 2) for _ in range(100)))
        head = nn.Linear(2, 1)
        optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            head(body(torch.ones(2)).detach()).sum().backward()  # <-
            optimizer.step()
    """).assert_blames("graph-cut")
    assert (len(finding.parameters), finding.count) == (200, 5)


@pytest.mark.parametrize("mode", ["torch.no_grad()", "torch.inference_mode()"])
def test_a_block_that_switches_gradients_off(run, mode):
    block = f"with {mode}:  # <-\n    h = encoder(x)"
    run(ENCODER_AND_HEAD, block, "loss = head(h.clone()).mean()", BACKWARD_AND_STEP).assert_blames(
        "graph-cut"
    )


def test_a_decorator_that_switches_gradients_off(run):
    decorated = "@torch.no_grad()  # <-\ndef embed(x):\n    return encoder(x)"
    run(
        ENCODER_AND_HEAD, decorated, "loss = head(embed(x)).mean()", BACKWARD_AND_STEP
    ).assert_blames("graph-cut")


def test_grad_mode_left_off_blames_the_line_that_turned_it_off(run):
    run(
        ENCODER_AND_HEAD,
        """
        torch.set_grad_enabled(False)  # <-
        with torch.enable_grad(), torch.no_grad():
            pass
        with torch.no_grad():
            pass
        loss = head(encoder(x)).mean()
        """,
        BACKWARD_AND_STEP,
    ).assert_blames("graph-cut")


def test_a_deliberate_cut_upstream_does_not_hide_the_slip(run):
    run("""
        cell, head = nn.GRUCell(3, 4), nn.Linear(4, 2)
        optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], lr=0.1)
        state = cell(torch.randn(5, 3)).detach()
        guess = head(cell(torch.randn(5, 3), state)).argmax(1)  # <-
        guess.float().mean().backward()
    """).assert_blames("graph-cut")


def test_an_explicit_cut_ranks_before_a_discrete_one(run):
    run(
        ENCODER_AND_HEAD,
        """
        h = encoder(x)
        kept = h.detach()  # <-
        nearest = h.argmin(1)
        loss = head(kept + F.one_hot(nearest, 6)).mean()
        """,
        BACKWARD_AND_STEP,
    ).assert_blames("graph-cut")


@pytest.mark.parametrize(
    "use",
    [
        "h + (h.round() - h).detach()",
        "h * h.detach().abs().max()",
        "h - h.mean().item()",
        "h * (h > 0)",
    ],
)
def test_a_cut_beside_another_path_is_quiet(run, use):
    run(
        ENCODER_AND_HEAD, "h = encoder(x)", f"loss = head({use}).square().mean()", BACKWARD_AND_STEP
    ).assert_quiet()


def test_a_backbone_outside_the_optimizer_may_be_cut_off(run):
    only_head = "optimizer = torch.optim.SGD(head.parameters(), lr=0.1)"
    loss = "loss = head(encoder(x).detach()).mean()"
    run(
        only_head, loss, BACKWARD_AND_STEP, before=ENCODER_AND_HEAD.replace("optimizer =", "#")
    ).assert_quiet()


def test_with_no_optimizer_a_teacher_under_no_grad_is_a_note(run):
    result = run("""
        student, teacher, x = nn.Linear(4, 2), nn.Linear(4, 2), torch.randn(8, 4)
        with torch.no_grad():
            target = teacher(x)
        F.mse_loss(student(x), target).backward()
    """)
    result.assert_quiet()
    assert [note.parameters for note in result.notes] == [("teacher.weight", "teacher.bias")]


def test_half_of_a_gans_step_is_quiet(run):
    setup = """
        maker, judge = nn.Linear(2, 3), nn.Linear(3, 1)
        makers, judges = (torch.optim.Adam(net.parameters()) for net in (maker, judge))
    """
    half = "judge.zero_grad(); judge(maker(torch.randn(4, 2)).detach()).mean().backward()"
    run(half, before=setup).assert_quiet()
    run(half, "judges.step()", before=setup).assert_quiet()


def test_a_model_that_is_all_frozen(run):
    freeze = "encoder.requires_grad_(False); loss = encoder(x).mean()  # <-"
    run(ENCODER_AND_HEAD, freeze, "loss.backward()").assert_blames("graph-cut")


FUNCTION = """
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            return x * factor
        @staticmethod
        def backward(ctx, gradient):
            return {}
    loss = head(Scale.apply(encoder(x), 2.0)).mean()
"""


def test_a_custom_backward_that_returns_none(run):
    run(ENCODER_AND_HEAD, FUNCTION.format("None, None  # <-"), BACKWARD_AND_STEP).assert_blames(
        "graph-cut"
    )
    run(ENCODER_AND_HEAD, FUNCTION.format("gradient * 2, None"), BACKWARD_AND_STEP).assert_quiet()


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpointing_with_frozen_inputs(run):
    call = "loss = head(checkpoint(encoder, {}, use_reentrant=True)).mean()  # <-"
    run(ENCODER_AND_HEAD, call.format("x"), BACKWARD_AND_STEP).assert_blames("graph-cut")
    run(ENCODER_AND_HEAD, call.format("x.requires_grad_()"), BACKWARD_AND_STEP).assert_quiet()


SAMPLED = """
    h = encoder(x)
    posterior = torch.distributions.Normal(h, 1.0)
    z = {}  # <-
    loss = {}
"""
ELBO = "head(z).square().mean() + h.square().mean()"


def test_a_sample_where_the_encoder_keeps_another_path(run):
    run(
        ENCODER_AND_HEAD, SAMPLED.format("posterior.sample()", ELBO), BACKWARD_AND_STEP
    ).assert_blames("graph-cut")
    run(
        ENCODER_AND_HEAD, SAMPLED.format("torch.normal(h, 1.0)", ELBO), BACKWARD_AND_STEP
    ).assert_blames("zero-gradient")
    run(
        ENCODER_AND_HEAD, SAMPLED.format("posterior.rsample()", ELBO), BACKWARD_AND_STEP
    ).assert_quiet()


@pytest.mark.parametrize("draw", ["posterior.sample()", "torch.normal(h, 1.0)"])
@pytest.mark.parametrize("score", ["posterior.log_prob(z)", "-(z - h).square()"])
def test_a_sample_that_is_scored_is_reinforce(run, draw, score):
    loss = f"({score} * torch.randn(8, 1)).mean() + head(z).mean()"
    run(ENCODER_AND_HEAD, SAMPLED.format(draw, loss), BACKWARD_AND_STEP).assert_quiet()


def test_numpy_refusing_a_tensor_counts_only_if_it_is_not_handled(run):
    run(ENCODER_AND_HEAD, "np.mean(encoder(x).numpy())  # <-").assert_blames("graph-cut")
    run(
        ENCODER_AND_HEAD, "try:\n    encoder(x).numpy()\nexcept RuntimeError:\n    pass"
    ).assert_quiet()


def test_a_cut_between_an_input_and_the_output_is_the_only_finding(run):
    program = """
        x = torch.ones(2, 4, requires_grad=True)
        y = model(x.detach()).sum()  # <-
        torch.autograd.grad(y, x)
    """
    run(small_net(), program).assert_blames("graph-cut")


def test_a_node_that_raises_is_blamed_on_its_forward_line(train_two_layers):
    result = train_two_layers("h = torch.special.zeta(h + 3, 2.0)  # <-")
    assert isinstance(result.error, RuntimeError)
    result.assert_blames("graph-cut")


def test_a_loss_that_never_had_a_graph(run):
    result = run(LINEAR_AND_DATA, "F.mse_loss(x[:, :1], y).backward()  # <-")
    assert result.assert_blames("graph-cut").severity == "error"


def test_a_tensor_from_inference_mode(run):
    program = """
        with torch.{}():  # <-
            features = model(x)
        nn.Linear(1, 1)(features).sum().backward()
    """
    assert (
        "no_grad"
        in run(LINEAR_AND_DATA, program.format("inference_mode")).assert_blames("graph-cut").fix
    )
    run(LINEAR_AND_DATA, "model.requires_grad_(False)", program.format("no_grad")).assert_quiet()


def test_a_hook_that_raises(run):
    program = """
        def hook(gradient):
            return gradient.view(7)  # <-
        h = model(x)
        h.register_hook(hook)
        h.sum().backward()
    """
    assert "a hook" in run(LINEAR_AND_DATA, program).assert_blames("graph-cut").message


@pytest.mark.parametrize("onset", [0, 3])
def test_a_cut_under_ddp_is_no_unused_layer(run, process_group, onset):
    result = run(f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 1)

            def forward(self, x, step):
                h = self.body(x)
                if step >= {onset}:
                    h = h.detach()  # <-
                return self.head(h)

        model = nn.parallel.DistributedDataParallel(Net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(8):
            optimizer.zero_grad()
            model(torch.randn(6, 4), step).sum().backward()
            optimizer.step()
    """)
    found = result.assert_blames("graph-cut")
    assert "DistributedDataParallel" in found.message
    assert "find_unused" not in found.fix


def test_a_write_to_a_view_drops_the_hook_that_a_backward_needs(run):
    program = """
        layer = nn.Linear(4, 6)
        h = layer(torch.randn(8, 4, requires_grad=True)).view(8, 2, 3)
        size = layer.weight.untyped_storage().nbytes()
        layer.weight.untyped_storage().resize_(0)
        def restore(gradient):
            layer.weight.untyped_storage().resize_(size).fill_(0)  # new memory may hold a NaN
        h.register_hook(restore)
        {}  # <-
        try:
            h.sum().backward()
        finally:
            layer.weight.untyped_storage().resize_(size)
            layer.reset_parameters()
    """
    assert "hook" in run(program.format("h += 1")).assert_blames("graph-cut").message
    assert run(program.format("h = h + 1")).error is None


@pytest.mark.parametrize("onset", [0, 9])
def test_an_error_that_no_rule_knows_gets_its_forward_line_and_no_advice(run, onset):
    result = run(
        BODY_AND_HEAD,
        f"""
        scale = torch.ones(8)
        for step in range(12):
            h = body(torch.randn(6, 4))
            h = h * scale  # <-
            loss = head(h.tanh()).sum()
            if step == {onset}:
                scale.data = torch.ones(3)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        """,
    )
    found = result.assert_blames("graph-cut")
    assert "must match the size" in found.message
    assert "not known" in found.fix


@pytest.mark.parametrize(
    "cut",
    ["h = h.detach() if frozen else h  # <-", "if frozen:\n    h = h.detach()  # <-"],
)
def test_a_cut_that_a_condition_switches_on_gets_no_edit(run, cut):
    step = "head(h).sum().backward()\noptimizer.step()"
    result = run(BODY_AND_HEAD, "frozen = True\nh = body(torch.randn(6, 4))", cut, step)
    assert "`frozen`" in result.assert_blames("graph-cut").fix
    assert "suggested edit" not in str(result.trace)


SHARED = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)

    def forward(self, x):
        self.gate = self.inner(x).sigmoid()
        return x * self.gate

stem, block, head = nn.Linear(3, 4), Block(), nn.Linear(4, 1)
optimizer = torch.optim.SGD(nn.ModuleList([stem, block, head]).parameters(), lr=0.1)
flag = {reentrant}
for step in range(3):
    h = checkpoint(block, stem(torch.randn(6, 3)), use_reentrant=flag)  # <-
    optimizer.zero_grad()
    head({use}).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    "use",
    ["h + block.gate", "h * block.gate.exp()", "checkpoint(block.gate.mul, h, use_reentrant=flag)"],
)
def test_a_tensor_that_leaves_by_another_way_than_the_result(run, use):
    found = run(SHARED.format(reentrant=True, use=use)).assert_blames("graph-cut")
    assert "self.gate = " in found.spans[0].source
    assert "block.inner.weight" in found.parameters
    run(SHARED.format(reentrant=False, use=use)).assert_quiet()


@pytest.mark.parametrize(
    "use", ["h + block.gate.detach()", "h * (block.gate > 0.5)", "(block.gate.mean().item(), h)[1]"]
)
def test_such_a_tensor_may_be_used_where_no_gradient_is_wanted(run, use):
    run(SHARED.format(reentrant=True, use=use)).assert_quiet()


def test_no_edit_is_suggested_for_a_wrapper_that_others_may_need(run):
    result = run("""
        def stop_gradient(x):
            return x.detach()

        encoder, head = nn.Linear(4, 8), nn.Linear(8, 1)
        optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
        features = stop_gradient(encoder(torch.randn(16, 4)))  # <-
        head(features).square().mean().backward()
        optimizer.step()
    """)
    result.assert_blames("graph-cut")
    assert "suggested edit" not in str(result.trace)


def test_a_function_that_draws_a_sample_is_mended_in_its_own_line(run):
    run("""
        def draw(distribution):
            return distribution.sample()  # <-

        encoder, head = nn.Linear(4, 8), nn.Linear(8, 1)
        optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
        head(draw(torch.distributions.Normal(encoder(torch.randn(16, 4)), 1))).sum().backward()
        optimizer.step()
    """).assert_blames("graph-cut")


WEIGHT_PENALTY = "1e-4 * sum(p.square().sum() for p in parameters)"

OBJECTIVES = {
    "a penalty hides a cut": (
        f"h = h.detach()  # <-\nloss = {CROSS_ENTROPY} + {WEIGHT_PENALTY}",
        f"loss = {CROSS_ENTROPY} + {WEIGHT_PENALTY}",
        f"loss = F.cross_entropy(head(h.detach()), y) + h.square().mean() + {WEIGHT_PENALTY}",
    ),
}


@pytest.mark.parametrize(("broken", "fixed", "alike"), OBJECTIVES.values(), ids=OBJECTIVES)
def test_a_loss_that_does_not_do_what_it_says(train_classifier, broken, fixed, alike):
    train_classifier(broken).assert_blames("graph-cut")
    train_classifier(fixed).assert_quiet()
    train_classifier(alike).assert_quiet()


def test_a_teacher_gives_only_the_target(run):
    forward = """with torch.no_grad():  # <-
                    given = self.wide(x)
                return {}"""
    taught = run(
        wide_and_narrow_net(forward.format("self.narrow(x) - given[:, :2]")), scheduled_loop()
    )
    assert taught.trace.verdict == "clean"
    assert not taught.trace.findings
    run(
        wide_and_narrow_net(forward.format("self.narrow(given[:, :8])")), scheduled_loop()
    ).assert_blames("graph-cut")


def test_bernoulli_that_takes_only_a_shape(run):
    forward = "h = self.wide(x) + self.narrow(x)[:, :1]; return h * (torch.bernoulli(h{}) == 1)"
    run(wide_and_narrow_net(forward.format(", p=0.8")), scheduled_loop()).assert_quiet()


@pytest.mark.parametrize("update", ["old.data = 0.9 * old.data + 0.1 * new.data", "pass"])
def test_a_held_network_under_no_grad_is_a_teacher_if_the_program_moves_it(run, update):
    result = run(f"""
        online, target = nn.Linear(4, 4), nn.Linear(4, 4)
        optimizer = torch.optim.Adam([*online.parameters(), *target.parameters()])
        for x in torch.randn(4, 8, 4):
            with torch.no_grad():  # <-
                wanted = F.normalize(target(x))
            optimizer.zero_grad()
            (2 - 2 * (F.normalize(online(x)) * wanted).sum(1)).mean().backward()
            optimizer.step()
            for old, new in zip(target.parameters(), online.parameters()):
                {update}
    """)
    result.assert_blames("graph-cut") if update == "pass" else result.assert_quiet()


def test_a_table_whose_row_the_learner_picks_is_no_teacher(run):
    run("""
        encoder, levels = nn.Linear(4, 8), nn.Parameter(torch.linspace(-1, 1, 4))
        optimizer = torch.optim.Adam([*encoder.parameters(), levels])
        for x in torch.randn(3, 8, 4):
            h = encoder(x)
            nearest = levels[(h.detach().unsqueeze(-1) - levels.detach()).abs().argmin(-1)]
            optimizer.zero_grad()
            F.mse_loss(h, nearest.detach()).backward()  # <-
            optimizer.step()
    """).assert_blames("graph-cut")


@pytest.mark.parametrize(("steps", "expected"), [(2, []), (3, [("graph-cut", 4, ("a",))])])
def test_a_cut_that_begins_midway_must_last(steps, expected):
    assert alarms_of(healthy_training().cut("a", 4).steps(steps, b=1)) == expected


@pytest.mark.parametrize("last", ["return grad[0]", "raise ValueError('no derivative')"])
def test_a_custom_backward_that_fails_is_blamed_on_its_own_line(run, last):
    result = run(f"""
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return 2 * x
            @staticmethod
            def backward(ctx, grad):
                grad = 2 * grad
                {last}  # <-
        Double.apply(nn.Linear(4, 4)(torch.randn(8, 4))).sum().backward()
    """)
    finding = result.assert_blames("graph-cut")
    assert "Double.apply" in finding.spans[0].source


@pytest.mark.parametrize("onset", [2, 21])
def test_a_late_cut_that_leaves_only_a_penalty(run, onset):
    def train(condition):
        forward = f"h = body(x).detach() if {condition} else body(x)"
        return run(LATE_BESIDE_A_PENALTY.format(forward=forward))

    assert f"since step {onset}," in train(f"step >= {onset}").assert_blames("graph-cut").message
    train("False").assert_quiet()
    train("step % 10 not in (1, 2)").assert_quiet()


@pytest.mark.parametrize("onset", [0, 6, 12])
def test_a_cut_that_leaves_a_scaler_with_no_gradient(run, onset):
    result = run(f"""
        make, judge = nn.Linear(4, 4), nn.Linear(4, 1)
        first, second = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (judge, make))
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        for step in range(12):
            fake = make(torch.randn(8, 4))
            first.zero_grad()
            scaler.scale(judge(fake.detach()).square().mean()).backward()
            scaler.step(first)
            if step >= {onset}:
                fake = fake.detach()  # <-
            second.zero_grad()
            scaler.scale(judge(fake).sin().mean()).backward()
            scaler.step(second)
            scaler.update()
    """)
    if onset < 12:
        result.assert_blames("graph-cut")
    else:
        result.assert_quiet()
