"""Every gradient flows, and part of the objective does nothing. Each: broken, fixed, look-alike."""

import pytest

LOOP = """
encoder, head = nn.Linear(6, 8), nn.Linear(8, 5)
parameters = [*encoder.parameters(), *head.parameters()]
optimizer = torch.optim.SGD(parameters, lr=0.05)
{setup}
for step in range({steps}):
    x, y = torch.randn(12, 6), torch.randint(5, (12,))
    h = encoder(x).tanh()
    {body}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
FIT = "F.cross_entropy(head(h), y)"
L2 = "1e-4 * sum(p.square().sum() for p in parameters)"
BINS = """
place = torch.where(x[:, :1] > 0.5, 2.0, 3.9 * torch.rand(12, 1))
below, above, target = place.floor(), {above}, torch.zeros(12, 5)
target.scatter_add_(1, below.long(), above - place)
target.scatter_add_(1, above.long(), place - below){mark}
loss = -(target * head(h).log_softmax(1)).sum(1).mean()
"""
SOFT = "target = torch.rand(12, 5).softmax(1)\n{}\nloss = F.cross_entropy(head(h), target)"
FIELDS = "out = head(h)\nloss = out[:, {}].square().mean()  # <-\nloss = loss + out[:, 3:{}].exp().mean()"


@pytest.fixture
def train(run):
    def train_(body, setup="", steps=8, **options):
        body = body.strip().replace("\n", "\n    ")
        return run(LOOP.format(body=body, setup=setup, steps=steps), **options)

    return train_


CASES = {
    "a penalty hides a cut": (
        "graph-cut",
        f"h = h.detach()  # <-\nloss = {FIT} + {L2}",
        f"loss = {FIT} + {L2}",
        f"loss = F.cross_entropy(head(h.detach()), y) + h.square().mean() + {L2}",
    ),
    "a value minus itself": (
        "constant-loss-term",
        f"old = head.weight.detach()\ngap = head.weight - old  # <-\nloss = {FIT} + gap.square().sum()",
        f"gap = head.weight - 0.1\nloss = {FIT} + gap.square().sum()",
        f"loss = {FIT} + (h - h.detach()).sum() + (h.abs() - 1).relu().mean()",
    ),
    "a product that starts at zero": (
        "constant-loss-term",
        f"total = 0\nfor p in parameters:\n    total = total * p.norm()  # <-\nloss = {FIT} + total",
        f"total = 1\nfor p in parameters:\n    total = total * p.norm()\nloss = {FIT} + 0.01 * total",
        f"loss = {FIT} + 0 * sum(p.sum() for p in parameters)",
    ),
    "an empty selection": (
        "constant-loss-term",
        f"rare = h[y == 5]  # <-\nloss = {FIT} + rare.abs().sum()",
        f"loss = {FIT} + h[y == 4].abs().sum()",
        f"loss = {FIT} + h[y * (step == 6) > 0].abs().sum()",
    ),
    "columns between two fields": (
        "zero-gradient",
        FIELDS.format("0", ""),
        FIELDS.format(":3", ""),
        FIELDS.format(":3", "4"),
    ),
    "a mask after the mean": (
        "loss-broadcast",
        f"mask = (y >= 1).float()\neach = {FIT}  # <-\nloss = (each * mask).sum() / mask.sum().clamp(min=1)",
        'loss = (F.cross_entropy(head(h), y, reduction="none") * (y > 0)).mean()',
        f"loss = ({FIT} * (y > 0)).sum() / 100",
    ),
    "weights after the mean": (
        "loss-broadcast",
        "error = (head(h)[:, 0] - y).square().mean()  # <-\nloss = (torch.rand(12) * error).mean()",
        "loss = (torch.rand(12) * (head(h)[:, 0] - y).square()).mean()",
        "loss = (torch.rand(3) * (head(h)[:, 0] - y).square().mean()).sum()",
    ),
    "every label is ignored": (
        "loss-input",
        "loss = F.cross_entropy(head(h), torch.full_like(y, -100))  # <-",
        f"loss = {FIT}",
        f"loss = {FIT} + F.nll_loss(h.log_softmax(1), y if step == 6 else y * 0 - 100, reduction='sum')",
    ),
    "a projection loses mass": (
        "loss-input",
        BINS.format(above="place.ceil()", mark="  # <-"),
        BINS.format(above="place.floor() + 1", mark=""),
        "loss = -(torch.randn(12, 5) * head(h).log_softmax(1)).mean()",
    ),
    "a soft target is cut short": (
        "loss-input",
        SOFT.format("target = target.clamp(max=0.25)  # <-"),
        SOFT.format(""),
        SOFT.format("target = target.masked_fill((y == 0)[:, None], 0)"),
    ),
}


@pytest.mark.parametrize(("kind", "broken", "fixed", "alike"), CASES.values(), ids=CASES)
def test_a_loss_that_does_not_do_what_it_says(train, kind, broken, fixed, alike):
    train(broken).assert_blames(kind)
    train(fixed).assert_quiet()
    train(alike).assert_quiet()


def test_a_penalty_hides_a_layer_that_is_never_called(train):
    setup = (
        "spare = nn.Linear(8, 8)  # <-\noptimizer.add_param_group({'params': spare.parameters()})"
    )
    penalty = "spare.weight.square().sum() + spare.bias.square().sum()"
    train(f"loss = {FIT} + {penalty}", setup).assert_blames("unreachable-parameter")
    train(f"h = spare(h)\nloss = {FIT} + {penalty}", setup).assert_quiet()


def test_a_mask_that_hides_every_key_is_named(train):
    body = f"""
mask = torch.{{}}(12, 12, dtype=torch.bool)
h = x[:, :1] + F.scaled_dot_product_attention(*[h[None]] * 3, mask)[0]  # <-
loss = {FIT}
"""
    assert "mask hides" in train(body.format("zeros")).assert_blames("zero-gradient").message
    train(body.format("ones")).assert_quiet()


def test_labels_that_are_shifted_twice(run):
    program = """
        embed, head, text = nn.Embedding(50, 8), nn.Linear(8, 50), torch.randint(50, (4, 14))
        logits = head(embed(text[:, :-1]))
        F.cross_entropy(logits[:, {}].flatten(0, 1), text[:, {}].flatten()).backward()  # <-
    """
    run(program.format(":-1", "2:"), probe=True).assert_blames("loss-input")
    run(program.format(":", "1:"), probe=True).assert_quiet()
    run(program.format("1:", "2:"), probe=True).assert_quiet()


@pytest.mark.parametrize(
    "average",
    [
        "slow.copy_(0.9 * slow + 0.1 * quick)",
        "slow.data.mul_(0.9).add_(quick.data, alpha=0.1)",
        "slow.lerp_(quick, 0.1)",
    ],
)
def test_a_moving_average_of_a_weight_with_itself(train, average):
    body = f"""
with torch.no_grad():
    for slow, quick in zip(target.parameters(), encoder.parameters()):
        {average}  # <-
h = encoder(x)
loss = {FIT}
"""
    train(body, "target = encoder").assert_blames("tied-by-accident")
    train(body, "target = copy.deepcopy(encoder)").assert_quiet()


def test_weight_decay_by_hand_is_no_moving_average(train):
    decay = "with torch.no_grad():\n    for p in parameters:\n        p.add_(p, alpha=-1e-3)"
    train(f"{decay}\nh = encoder(x)\nloss = {FIT}").assert_quiet()


EVALUATED = """
    class Net(nn.Linear):
        p = 0.0
        def forward(self, x):
            {}
            return F.dropout(super().forward(x), {}, self.training)  # <-
    model = Net(4, 4)
    optimizer, model.p = torch.optim.SGD(model.parameters(), lr=0.1), 0.2
    for step in range(4):
        {}
        optimizer.zero_grad()
        model.train()(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            model.eval().forward(torch.randn(8, 4)), model(torch.randn(8, 4))
"""


def test_dropout_that_stays_off_after_an_evaluation(run):
    rate = "self.p if self.training else 0.0"
    run(EVALUATED.format(f"self.p = {rate}", "self.p", "")).assert_blames("train-eval-mode")
    run(EVALUATED.format("", rate, "")).assert_quiet()
    run(EVALUATED.format("", rate, "model.p = 0.2 * (step < 2)")).assert_quiet()


def test_dropout_that_is_built_in_a_method_which_is_called_directly(run):
    program = EVALUATED.format("x = nn.Dropout(0.1)(x)  # <-", "0.0", "").replace(
        "training)  # <-", "training)"
    )
    run(program.replace(", model(torch.randn(8, 4))", "")).assert_blames("train-eval-mode")


def test_statistics_that_drift_in_a_frozen_backbone_are_a_note(train):
    setup = "backbone = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).requires_grad_(False){}"
    body = f"h = backbone(h)\nloss = {FIT}"
    assert [f.kind for f in train(body, setup.format("")).trace.findings] == ["train-eval-mode"]
    assert not train(body, setup.format(".eval()")).trace.findings


def test_an_optimizer_that_holds_clones(run):
    program = """
        model = nn.Linear(4, 2)
        held = [{} for p in model.parameters()]
        optimizer = torch.optim.SGD(held, lr=0.1)  # <-
        for x in torch.randn(4, 8, 4):
            for p, g in zip(held, torch.autograd.grad(model(x).square().mean(), [*model.parameters()])):
                p.grad = g
            optimizer.step()
            {}
    """
    run(program.format("p.detach().clone()", "")).assert_blames("optimizer-mismatch")
    run(program.format("p", "")).assert_quiet()
    back = "model.load_state_dict(dict(zip(['weight', 'bias'], held)))"
    run(program.format("p.detach().clone()", back)).assert_quiet()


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


def test_an_unread_output_that_also_feeds_a_metric(train):
    setup = """
class Snap(nn.Module):
    def forward(self, h):
        hard = h + (h.round() - h).detach()
        return hard, hard.round().long()
snap = Snap()
"""
    body = f"{{}}, codes = snap(h)  # <-\nloss = {FIT}\nused = codes.unique()"
    train(body.format("snapped"), setup).assert_blames("discarded-result")
    train(body.format("h"), setup).assert_quiet()
    train(body.format("_"), setup).assert_quiet()


def test_a_codebook_is_not_blamed_on_its_argmax(train):
    setup = "book = nn.Parameter(torch.randn(9, 8))\noptimizer.add_param_group({'params': [book]})"
    body = """
nearest = book[torch.cdist(h, book).argmin(1)]
passed = h + (nearest - h).detach()
anchor = {}  # <-
loss = F.cross_entropy(head(passed), y) + F.mse_loss(anchor, h)
"""
    train(body.format("passed.detach()"), setup).assert_blames("unreachable-parameter")
    train(body.format("nearest"), setup).assert_quiet()
