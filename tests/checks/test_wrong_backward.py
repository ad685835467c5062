import pytest

PROGRAM = """
class {name}(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, alpha):
        ctx.save_for_backward(x, w)
        ctx.alpha = alpha
        return {forward}

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return {backward}  # <-

layer, w = nn.Linear(4, 6), {w}
y = {name}.apply(layer(torch.randn(8, 4)), w, 0.3)
({loss}).backward()
"""


@pytest.fixture
def train(run):
    def train_(forward, backward, name="Unit", w="torch.rand(8, 6)", loss="y.mean()"):
        backward += ", None" * (2 - w.endswith("_()"))
        program = PROGRAM.format(name=name, forward=forward, backward=backward, w=w, loss=loss)
        return run(program, probe=True)

    return train_


def wrong(result):
    assert result.error is None
    assert not [gap for gap in result.trace.gaps if "backward" in gap]
    return [each for each in result.trace.findings if each.kind == "wrong-backward"]


@pytest.mark.parametrize(
    ("forward", "broken", "fixed", "words"),
    [
        ("x.sin()", "x.cos()", "g * x.cos()", "ignores the incoming"),
        ("x.sign()", "(x.abs() < 1).float()", "g * (x.abs() < 1)", "ignores the incoming"),
        ("x @ torch.ones(6, 6).tril()", "g @ torch.ones(6, 6).tril()", "g @ torch.ones(6, 6).triu()", "disagrees"),
        ("x.cos()", "g * x.sin()", "-g * x.sin()", "returns -1 times"),
        ("x**2", "g * x", "2 * g * x", "returns 0.5 times"),
        ("x * x.sigmoid()", "g * x.sigmoid()", "g * x.sigmoid() * (1 + x * (-x).sigmoid())", "disagrees"),
        ("x.clamp(min=0)", "g * (x < 0)", "g * (x > 0)", "disagrees"),
        ("x.softmax(1)", "g * x.softmax(1) * (1 - x.softmax(1))", "x.softmax(1) * (g - (g * x.softmax(1)).sum(1, True))", "disagrees"),
        ("torch.from_numpy(np.exp(x.detach().numpy()))", "g * x", "g * x.exp()", "disagrees"),
        ("x.mul(alpha).exp()", "g * x.mul(ctx.alpha).exp()", "g * x.mul(ctx.alpha).exp() * ctx.alpha", "returns 3.33 times"),
    ],
)  # fmt: skip
def test_a_wrong_formula(train, forward, broken, fixed, words):
    result = train(forward, broken)
    finding = result.assert_blames("wrong-backward")
    assert words in finding.message
    assert set(finding.parameters) == {"weight", "bias"}
    assert "wrong-backward" in result.trace.to_dot().source
    assert not wrong(train(forward, fixed))


def test_gradients_in_the_wrong_order(train):
    w = "torch.rand(8, 6).requires_grad_()"
    train("x * w", "g * x, g * w", w=w).assert_blames("wrong-backward")
    assert not wrong(train("x * w", "g * w, g * x", w=w))


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        ("x.sign()", "g * (x.abs() < 1)"),
        ("(x > 0).float()", "g / (1 + x.abs()) ** 2"),
        ("x.sign() * x.abs().mean()", "g * (x.abs() < 1)"),
        ("(x * 255).round() / 255", "g"),
        ("x.view_as(x)", "-ctx.alpha * g"),
        ("x.clone()", "g.clamp(-0.1, 0.1)"),
        ("x.clamp(-0.5, 0.5)", "g"),
        ("x.clamp(min=0)", "g * torch.where(x > 0, 1, 0.1)"),
        ("x.tanh()", "g * ctx.alpha * (1 - x.tanh() ** 2)"),
        ("x * alpha", "g"),
    ],
)
def test_a_gradient_that_is_made_up_on_purpose(train, forward, backward):
    assert not wrong(train(forward, backward))


def test_a_backward_that_filters_the_gradient_gets_a_note(train):
    (note,) = wrong(train("x.relu()", "g.relu() * (x > 0)"))
    assert note.severity == "note"


@pytest.mark.parametrize("name", ["Cube", "CubeWithGrad", "SurrogateCube"])
def test_the_name_of_the_class_excuses_nothing(train, name):
    train("x**3", "-3 * g * x**2", name=name).assert_blames("wrong-backward")


def test_a_loss_may_ignore_a_gradient_of_one(train):
    (note,) = wrong(train("x.square().sum()", "2 * x", loss="y"))
    assert note.severity == "note"
    train("x.square().sum()", "2 * x", loss="0.1 * y").assert_blames("wrong-backward")
    train("x.square().sum()", "x", loss="y").assert_blames("wrong-backward")


def test_setup_context_helpers_and_several_results(run):
    program = """
        def slope(x):
            return x.{}()

        class Pair(torch.autograd.Function):
            @staticmethod
            def forward(x):
                return x.sin(), x.argsort()

            @staticmethod
            def setup_context(ctx, inputs, output):
                ctx.save_for_backward(inputs[0])

            @staticmethod
            @torch.autograd.function.once_differentiable
            def backward(ctx, g, _):
                return g * slope(ctx.saved_tensors[0])

        Pair.apply(nn.Linear(4, 4)(torch.randn(8, 4)))[0].sum().backward()
    """
    assert not wrong(run(program.format("cos"), probe=True))
    (finding,) = wrong(run(program.replace("x.argsort()", "x.int()").format("sin"), probe=True))
    assert finding.severity == "warning"


@pytest.mark.parametrize(
    ("forward", "why"),
    [
        ("x * torch.rand_like(x)", "it draws random numbers"),
        ("x * np.random.rand()", "it uses `random`"),
        ("x * layer.bias", "it uses `layer`, which cannot be copied"),
    ],
)
def test_what_cannot_be_copied_is_a_gap(train, forward, why):
    result = train(forward, "g * 7")
    result.assert_quiet()
    assert f"probe=True did not test Unit.backward: {why}." in result.trace.gaps


@pytest.mark.parametrize("slope", ["2 * x", "x.cos()"])
def test_a_function_of_class_methods(run, slope):
    result = run(
        f"""
        class Sine(torch.autograd.Function):
            @classmethod
            def forward(cls, ctx, x):
                ctx.save_for_backward(x)
                return x.sin()
            @classmethod
            def backward(cls, ctx, gradient):
                (x,) = ctx.saved_tensors
                return gradient * {slope}  # <-
        Sine.apply(nn.Linear(4, 4)(torch.randn(8, 4))).square().mean().backward()
        """,
        probe=True,
    )
    result.assert_blames("wrong-backward") if slope == "2 * x" else result.assert_quiet()


def test_a_forward_that_rounds_in_a_helper(run):
    run(
        """
        def coarse(t):
            unit = t.abs().max() / 3
            return (t / unit).round() * unit
        class Product(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, w):
                ctx.save_for_backward(x)
                return x @ coarse(w)
            @staticmethod
            def backward(ctx, gradient):
                return None, ctx.saved_tensors[0].T @ gradient
        Product.apply(torch.randn(8, 3), nn.Parameter(torch.randn(3, 2))).square().mean().backward()
        """,
        probe=True,
    ).assert_quiet()


BOTH = pytest.mark.parametrize("reentrant", [False, True])

CHANGES = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.calls, self.cache = nn.Linear(4, 4), 0, torch.zeros(0, 4)

    def forward(self, x):
        self.calls += 1
        h = self.inner(x).tanh()
        {lines}
        return h.sin().sum(0)

x = nn.Linear(3, 4)(torch.randn(6, 3))
checkpoint(Block(), x, use_reentrant={reentrant}).sum().backward()
"""


def changed(run, *lines, reentrant=False):
    return run(CHANGES.format(lines="\n        ".join(lines), reentrant=reentrant))


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (["if self.calls == 1:", "    h = h.exp()  # <-"], "only the forward pass"),
        (["if self.calls == 2:", "    h = h.exp()  # <-"], "only the recompute"),
        (["h = h[: self.calls]  # <-"], "returns a tensor of shape [2, 4] in the recompute"),
        (["h = h + torch.ones(1).repeat(self.calls, 1, 1)  # <-"], "shape [2, 1, 1]"),
    ],
)
def test_the_first_operation_that_differs_is_named(run, lines, said):
    result = changed(run, *lines)
    assert result.error is not None or "recompute" in said
    assert said in result.assert_blames("wrong-backward").message


@BOTH
def test_state_that_the_forward_pass_leaves_behind(run, reentrant):
    result = changed(
        run, "h = torch.cat([self.cache, h])", "self.cache = h  # <-", reentrant=reentrant
    )
    found = result.assert_blames("wrong-backward")
    assert ".cache` as the forward pass left it" in found.message


def test_a_mismatch_that_no_operation_shows_has_an_unknown_cause(run):
    result = run("""
        class Saves(torch.autograd.Function):
            calls = 0

            @staticmethod
            def forward(ctx, x):
                Saves.calls += 1
                ctx.save_for_backward(x, *[x] * (Saves.calls == 1))
                return x.clone()

            @staticmethod
            def backward(ctx, gradient):
                return gradient * ctx.saved_tensors[0]

        x = nn.Linear(3, 4)(torch.randn(6, 3))
        y = checkpoint(Saves.apply, x, use_reentrant=False)  # <-
        y.sum().backward()
    """)
    assert "unknown reason" in result.assert_blames("wrong-backward").message


@BOTH
def test_a_recompute_that_differs_only_in_one_late_step(run, reentrant):
    result = run(f"""
        block = nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.5), nn.Linear(32, 4), nn.Tanh())
        optimizer = torch.optim.SGD(block.parameters(), lr=0.01)
        for step in range(14):
            x = torch.randn(8, 4, requires_grad=True)
            options = dict(use_reentrant={reentrant}, preserve_rng_state=step != 10)
            y = checkpoint(block, x, **options)  # <-
            optimizer.zero_grad()
            y.square().mean().backward()
            optimizer.step()
    """)
    result.assert_blames("wrong-backward")


@BOTH
@pytest.mark.parametrize(
    "noisy", ["F.dropout(inner(x), 0.1)", "inner(x) * torch.empty(64, 1).bernoulli_(0.5)"]
)
def test_other_random_numbers_behind_a_residual_connection(run, reentrant, noisy):
    program = f"""
        inner, last = nn.Linear(4, 32), nn.Linear(32, 4)
        block = lambda x: x + 1e-4 * last({noisy})
        x = torch.randn(64, 4, requires_grad=True)
        y = checkpoint(block, x, use_reentrant={reentrant}, preserve_rng_state={{}})  # <-
        y.square().mean().backward()
    """
    run(program.format(False)).assert_blames("wrong-backward")
    run(program.format(True)).assert_quiet()


RECOMPUTED = """
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Dropout({p}), nn.Tanh()) for _ in "ab")
    h = nn.Linear(4, 4)(torch.randn(16, 4))
    for block in blocks:
        h = checkpoint({call}, h, use_reentrant={reentrant}, preserve_rng_state={keeps})  # <-
    h.square().mean().backward()
"""


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recompute_that_is_not_its_forward(run, reentrant):
    def recomputed(call="block", p=0.0, keeps=True):
        return run(RECOMPUTED.format(call=call, p=p, keeps=keeps, reentrant=reentrant))

    recomputed("lambda t: block(t)").assert_blames("wrong-backward")
    recomputed(p=0.5, keeps=False).assert_blames("wrong-backward")
    recomputed(p=0.5).assert_quiet()
    recomputed("lambda t, b=block: b(t)", keeps=False).assert_quiet()


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("h.double()", "float64"),
        ("h.detach()", "does not require grad"),
    ],
)
def test_a_recompute_whose_operand_differs_in_more_than_its_shape(run, value, said):
    result = run(f"""
        layer, x = nn.Linear(4, 4), torch.randn(6, 4, requires_grad=True)
        h = torch.randn(6, 4, requires_grad=True)
        gains = iter([h, {value}])
        def block(x):
            return (layer(x) * next(gains)).sin()  # <-
        checkpoint(block, x, use_reentrant=False).sum().backward()
    """)
    assert said in result.assert_blames("wrong-backward").message
