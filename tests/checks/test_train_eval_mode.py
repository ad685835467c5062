import pytest
from templates import CROSS_ENTROPY, TWO_STEPS, small_net
from torch import nn

LOOP = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def loss():
    return F.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 4))
def train():
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()
"""
NORM = "model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 4))"
DROP = "model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 4))"
ENCODER = """
layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
model = nn.Sequential(nn.Unflatten(0, (2, 4)), layer, nn.Flatten(0, 1))
"""
VALIDATE = """
def validate():
    model.eval()  # <-
    with torch.no_grad():
        return loss().item()
"""


@pytest.mark.parametrize("model", [NORM, DROP, ENCODER])
@pytest.mark.parametrize("turn", ["train(); validate()", "validate(); train()"])
def test_training_goes_on_in_eval(run, model, turn):
    result = run(model, LOOP, VALIDATE, f"for _ in range(3): {turn}")
    assert result.assert_blames("train-eval-mode").count == 2 + turn.startswith("validate")
    assert any(node.marks for node in result.trace._report.graph.nodes)


def test_a_validation_that_builds_a_graph_counts_too(run):
    code = "for _ in range(2):\n    train()\n    model.train(False)  # <-\n    loss().item()"
    run(DROP, LOOP, code).assert_blames("train-eval-mode")


@pytest.mark.parametrize(
    ("switch", "score"),
    [
        ("no_grad", "loss()"),
        ("inference_mode", "loss()"),
        ("no_grad", "(model(torch.randn(8, 4)).argmax(1) == 1).sum()"),
        ("no_grad", "(model(torch.randn(8, 4)) - 1).pow(2).mean()"),
    ],
)
def test_a_validation_updates_batch_norm(run, switch, score):
    code = f"train()\nwith torch.{switch}():  # <-\n    {score}.item()"
    assert "probably" not in run(NORM, LOOP, code).assert_blames("train-eval-mode").message


def test_the_name_of_a_function_does_not_make_a_pass_a_validation(run):
    code = """
        def evaluate():
            with torch.no_grad():
                return model(torch.randn(8, 4))
        train(), evaluate()
    """
    run(NORM, LOOP, code).assert_quiet()


def test_a_validation_with_dropout_alone_is_a_note(run):
    result = run(DROP, LOOP, "train()\nwith torch.no_grad(): loss().item()")
    result.assert_quiet()
    assert [note.kind for note in result.notes] == ["train-eval-mode"]


@pytest.mark.parametrize(
    "code",
    [
        "for _ in range(3): model.train(); train(); validate()",
        "model.eval()\nfor _ in range(3): validate(); train()",
        "model.eval()\nwith torch.no_grad(): loss()\ntrain(); train()",
        "train(); validate(); model.eval(); train()",
        "for _ in range(3): model.train(); model[1].eval(); train(); validate()",
        "for _ in range(3): train(); model.eval(); loss().item(); model.train()",
        "for _ in range(2): train(); validate(); loss().backward(); model.train()",
        "train(); torch.optim.swa_utils.update_bn([torch.randn(8, 4)] * 2, model)",
        "train()\nwith torch.no_grad(): sample = model(torch.randn(8, 4)).numpy()",
        """
        teacher = copy.deepcopy(model)
        train()
        with torch.no_grad():
            F.mse_loss(teacher(torch.randn(8, 4)), torch.randn(8, 4))
        """,
        """
        for x in torch.randn(3, 8, 4):
            with torch.no_grad():
                guess = model(x).argmax(1)
                agreed = (guess == 0).sum()
            optimizer.zero_grad()
            F.cross_entropy(model(x + 1), guess).backward()
            optimizer.step()
        """,
    ],
)
def test_look_alikes_are_quiet(run, code):
    run(NORM, LOOP, VALIDATE, code).assert_quiet()


def dropping(run, expression):
    model = f"""
        class Net(nn.Linear):
            def __init__(self):
                super().__init__(4, 4)
                self.drop, self.plain = nn.Dropout(), [nn.Dropout()]
            def forward(self, x):
                x = super().forward(x)
                return {expression}  # <-
        model = Net()
    """
    return run(model, LOOP, "train()\nmodel.eval()\nwith torch.no_grad(): loss(), loss()")


@pytest.mark.parametrize(
    "expression",
    [
        "F.dropout(x)",
        "F.dropout1d(x, 0.2)",
        "nn.Dropout(0.2)(x)",
        "self.plain[0](x)",
        "F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)",
    ],
)
def test_dropout_stays_on_in_eval(run, expression):
    assert dropping(run, expression).assert_blames("train-eval-mode").count == 2


@pytest.mark.parametrize(
    "expression",
    [
        "F.dropout(x, training=self.training)",
        "F.dropout(x, 0.2, True)",
        "F.dropout(x, training=True)",
        "F.dropout(x, 0.0)",
        "F.dropout(x) if self.training else x",
        "self.drop.train()(x)",
        "F.scaled_dot_product_attention(x, x, x, dropout_p=0.1 * self.training)",
    ],
)
def test_dropout_that_is_off_or_meant_is_quiet(run, expression):
    assert not dropping(run, expression).trace.findings


def test_train_is_torchs_own_again_afterwards(run):
    before = nn.Module.train
    assert isinstance(run("nn.Linear(1, 1).train('yes')").error, ValueError)
    assert nn.Module.train is before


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


def test_statistics_that_drift_in_a_frozen_backbone_are_a_note(train_classifier, request):
    if request.config.getoption("device") == "fake":
        pytest.skip("the stand-in device does not update running statistics")
    setup = "backbone = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).requires_grad_(False){}"
    body = f"h = backbone(h)\nloss = {CROSS_ENTROPY}"
    assert [f.kind for f in train_classifier(body, setup.format("")).trace.findings] == [
        "train-eval-mode"
    ]
    assert not train_classifier(body, setup.format(".eval()")).trace.findings


def evaluated(run, kept, call):
    net = small_net(f"self.drop = {kept}", f"x = {call}  # <-")
    evaluation = "model.eval()\nwith torch.no_grad(): model(torch.randn(8, 4))"
    imports = "from functools import partial; from torch.nn.functional import dropout as noise"
    return run(imports, net, TWO_STEPS, evaluation)


@pytest.mark.parametrize(
    ("kept", "call"),
    [
        ("F.dropout", "self.drop(x, 0.2)"),
        ("partial(F.dropout, p=0.2)", "self.drop(x)"),
        ("{'hidden': F.dropout1d}", "self.drop['hidden'](x)"),
        ("None", "noise(x)"),
    ],
)
def test_dropout_under_another_name(run, kept, call):
    evaluated(run, kept, call).assert_blames("train-eval-mode")
    evaluated(run, kept, f"{call[:-1]}, training=self.training)").assert_quiet()


@pytest.mark.parametrize(
    ("kept", "call"),
    [
        ("partial(F.dropout, training=True)", "self.drop(x)"),
        ("F.dropout", "self.drop(x, 0.2, True)"),
        ("None", "partial(F.dropout, training=True)(x)"),
        ("None", "(dropout := partial(F.dropout, training=True)) and dropout(x)"),
    ],
)
def test_dropout_that_is_asked_for_under_another_name_is_meant(run, kept, call):
    evaluated(run, kept, call).assert_quiet()
