"""graph-cut, detached-leaf and constant-loss-term."""

import pytest

MODEL = """
    encoder, head = nn.Linear(4, 6), nn.Linear(6, 1)
    optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
    x = torch.randn(8, 4)
"""
STEP = """
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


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
    result = run(MODEL, "h = encoder(x)", f"h = {cut}  # <-", "loss = head(h).mean()", STEP)
    finding = result.assert_blames("graph-cut")
    only_the_source_shows_it = "numpy() * 2" in cut or "torch.Tensor(" in cut
    assert finding.severity == "error"
    assert ("probably" in finding.message) == only_the_source_shows_it
    assert finding.parameters == ("encoder.weight", "encoder.bias")


def test_logging_is_never_blamed(run):
    result = run(
        MODEL,
        """
        h = encoder(x)
        logged = h.mean().item(), h.detach().numpy().max(), h.argmax(1).tolist()
        loss = head(h).mean() + 1e-3
        print(loss.item())
        """,
        STEP,
    )
    result.assert_quiet()


def test_the_cut_is_found_among_logging(run):
    run(
        MODEL,
        """
        loss = head(encoder(x)).square().mean()
        shown = loss.item()
        value = loss.item()  # <-
        also_shown = loss.item()
        loss = torch.tensor(value * 2, requires_grad=True)
        """,
        STEP,
    ).assert_blames("graph-cut")


def test_a_number_is_followed_through_functions_and_attributes(run):
    run(
        MODEL,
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
        STEP,
    ).assert_blames("graph-cut")


def test_a_link_that_cannot_be_followed_is_only_probable(run):
    result = run(
        MODEL,
        """
        import io
        stream = io.StringIO()
        print(head(encoder(x)).mean().item() * 3, file=stream)  # <-
        loss = torch.tensor(float(stream.getvalue()), requires_grad=True)
        """,
        STEP,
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
    run(MODEL, block, "loss = head(h.clone()).mean()", STEP).assert_blames("graph-cut")


def test_a_decorator_that_switches_gradients_off(run):
    decorated = "@torch.no_grad()  # <-\ndef embed(x):\n    return encoder(x)"
    run(MODEL, decorated, "loss = head(embed(x)).mean()", STEP).assert_blames("graph-cut")


def test_grad_mode_left_off_blames_the_line_that_turned_it_off(run):
    run(
        MODEL,
        """
        torch.set_grad_enabled(False)  # <-
        with torch.enable_grad(), torch.no_grad():
            pass
        with torch.no_grad():
            pass
        loss = head(encoder(x)).mean()
        """,
        STEP,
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
        MODEL,
        """
        h = encoder(x)
        kept = h.detach()  # <-
        nearest = h.argmin(1)
        loss = head(kept + F.one_hot(nearest, 6)).mean()
        """,
        STEP,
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
    run(MODEL, "h = encoder(x)", f"loss = head({use}).square().mean()", STEP).assert_quiet()


def test_a_backbone_outside_the_optimizer_may_be_cut_off(run):
    only_head = "optimizer = torch.optim.SGD(head.parameters(), lr=0.1)"
    loss = "loss = head(encoder(x).detach()).mean()"
    run(only_head, loss, STEP, before=MODEL.replace("optimizer =", "#")).assert_quiet()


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
    run(MODEL, freeze, "loss.backward()").assert_blames("graph-cut")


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
    run(MODEL, FUNCTION.format("None, None  # <-"), STEP).assert_blames("graph-cut")
    run(MODEL, FUNCTION.format("gradient * 2, None"), STEP).assert_quiet()


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpointing_with_frozen_inputs(run):
    call = "loss = head(checkpoint(encoder, {}, use_reentrant=True)).mean()  # <-"
    run(MODEL, call.format("x"), STEP).assert_blames("graph-cut")
    run(MODEL, call.format("x.requires_grad_()"), STEP).assert_quiet()


SAMPLED = """
    h = encoder(x)
    posterior = torch.distributions.Normal(h, 1.0)
    z = {}  # <-
    loss = {}
"""
ELBO = "head(z).square().mean() + h.square().mean()"


def test_a_sample_where_the_encoder_keeps_another_path(run):
    run(MODEL, SAMPLED.format("posterior.sample()", ELBO), STEP).assert_blames("graph-cut")
    run(MODEL, SAMPLED.format("torch.normal(h, 1.0)", ELBO), STEP).assert_blames("zero-gradient")
    run(MODEL, SAMPLED.format("posterior.rsample()", ELBO), STEP).assert_quiet()


@pytest.mark.parametrize("draw", ["posterior.sample()", "torch.normal(h, 1.0)"])
@pytest.mark.parametrize("score", ["posterior.log_prob(z)", "-(z - h).square()"])
def test_a_sample_that_is_scored_is_reinforce(run, draw, score):
    loss = f"({score} * torch.randn(8, 1)).mean() + head(z).mean()"
    run(MODEL, SAMPLED.format(draw, loss), STEP).assert_quiet()


def test_numpy_refusing_a_tensor_counts_only_if_it_is_not_handled(run):
    run(MODEL, "np.mean(encoder(x).numpy())  # <-").assert_blames("graph-cut")
    run(MODEL, "try:\n    encoder(x).numpy()\nexcept RuntimeError:\n    pass").assert_quiet()


@pytest.mark.parametrize(
    "rewrap",
    [
        "torch.tensor(loss.item(), requires_grad=True)",
        "loss.detach().requires_grad_()",
        "torch.autograd.Variable(loss, requires_grad=True)",
        "nn.Parameter(loss)",
    ],
)
def test_a_new_leaf_takes_the_gradient(run, rewrap):
    loss = "loss = head(encoder(x)).mean()"
    run(MODEL, loss, f"loss = {rewrap}  # <-", STEP).assert_blames("detached-leaf")


def test_a_new_leaf_whose_gradient_is_handed_on_is_quiet(run):
    run(
        MODEL,
        """
        h = encoder(x)
        leaf = h.detach().requires_grad_()
        head(leaf).mean().backward()
        h.backward(leaf.grad)
        optimizer.step()
        """,
    ).assert_quiet()


FIT = "out = head(encoder(x)); fit = out.square().mean()"


@pytest.mark.parametrize(
    "term",
    [
        "out.abs().mean().item()",
        "math.sqrt(out.abs().mean())",
        "torch.tensor(np.abs(out.detach().numpy()).mean())",
        "(out > 0).float().mean()",
        "sum(w.square().sum() for w in encoder.state_dict().values())",
        "torch.autograd.grad(out.sum(), encoder.weight, retain_graph=True)[0].norm()",
        "torch.tensor(out.abs().mean().item(), requires_grad=True)",
    ],
)
def test_a_constant_term(run, term):
    result = run(MODEL, FIT, f"term = {term}  # <-", "loss = (fit + 0.1 * term) / 2", STEP)
    result.assert_blames("constant-loss-term")


def test_a_hook_that_detaches_makes_a_constant_term(run):
    hook = "taps = []\nencoder.register_forward_hook(lambda m, i, o: taps.append(o.detach()))  # <-"
    total = "loss = torch.stack([fit, taps[0].abs().mean()]).sum()"
    run(MODEL, hook, FIT, total, STEP).assert_blames("constant-loss-term")


def test_a_term_that_only_trains_what_is_never_stepped(run):
    program = """
        maker, judge = nn.Linear(2, 3), nn.Linear(3, 1)
        optimizer = torch.optim.SGD(maker.parameters(), lr=0.1)
        fake = maker(torch.randn(4, 2))
        loss = fake.abs().mean() + judge({}).mean()  # <-
    """
    run(program.format("fake.detach()"), STEP).assert_blames("constant-loss-term")
    run(program.format("fake"), STEP).assert_quiet()


@pytest.mark.parametrize(
    "loss",
    [
        "fit + 0.1 * out.abs().mean()",
        "fit + 0.5",
        "fit / fit.item()",
        "(fit - fit.item() * 0.9).square()",
        "fit + (out.abs().mean() - fit).detach()",
        "fit - fit.detach() + out.abs().mean().detach()",
        "fit + out.new_zeros(())",
        "(top := out.max()).detach() + (out - top.detach()).exp().sum().log()",
        "(top := out.max().item()) + (out - top).exp().sum().log()",
        "fit + nn.Linear(4, 1).requires_grad_(False)(x).mean()",
    ],
)
def test_constants_that_are_meant(run, loss):
    run(MODEL, FIT, f"loss = {loss}", STEP).assert_quiet()


def test_a_second_order_result_copied_into_the_parameters(run):
    program = """
        (slope,) = torch.autograd.grad(fit, head.weight, create_graph={})
        head.load_state_dict({{"weight": head.weight - slope, "bias": head.bias}})  # <-
        loss = head(encoder(x)).mean()
    """
    run(MODEL, FIT, program.format(True), STEP).assert_blames("constant-loss-term")
    run(MODEL, FIT, program.format(False), STEP).assert_quiet()


def test_a_sum_that_is_never_differentiated_is_a_note(run):
    result = run(MODEL, FIT, "total = fit + out.abs().mean(); loss = fit", STEP)
    result.assert_quiet()
    assert [note.kind for note in result.notes] == ["constant-loss-term"]


def test_a_cut_that_begins_in_the_middle_of_a_run(run):
    program = """
        for step in range(8):
            loss = head(encoder(x)).mean()
            if step > 5:
                loss = {}  # <-
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """
    run(MODEL, program.format("loss.detach().requires_grad_()")).assert_blames("detached-leaf")
    run(MODEL, program.format("torch.zeros((), requires_grad=True)")).assert_quiet()
    run(MODEL, program.format("head(encoder(x).detach()).mean()")).assert_quiet()


def test_a_held_tensor_that_is_rebound_after_each_step(run):
    program = """
        image = torch.rand(4, requires_grad=True)
        optimizer = torch.optim.Adam([image])
        for _ in range(3):
            optimizer.zero_grad()
            image.square().sum().backward()
            optimizer.step()
            {}  # <-
    """
    run(program.format("image = image.detach().clamp(0, 1).requires_grad_()")).assert_blames(
        "detached-leaf"
    )
    run(program.format("image.data.clamp_(0, 1)")).assert_quiet()
