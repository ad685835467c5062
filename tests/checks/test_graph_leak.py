import textwrap

import pytest
from templates import (
    ACTIVATION_BYTES,
    CALLS,
    MLP_AND_SCALER,
    MODEL_AND_CONTAINERS,
    evaluation_loop,
    growth_findings,
    indented,
    loop_of_calls,
    training_loop,
)

import graphscope
from graphscope._record.detectors._census import Census
from graphscope._record.intercept import compat, holders


def test_a_sum_of_forward_passes_leaks_unless_it_is_differentiated(run):
    summed = loop_of_calls("forward", "total += loss  # <-")
    run(MLP_AND_SCALER, loop_of_calls("zero backward step"), summed).assert_blames("graph-leak")
    run(MLP_AND_SCALER, summed, "total.backward()", CALLS["step"]).assert_quiet()


def test_graphs_kept_for_a_later_backward_are_no_leak(run):
    actor = "actor = nn.Linear(4, 1); actors = torch.optim.SGD(actor.parameters(), lr=0.1)"
    episode = loop_of_calls("zero backward step", "kept.append(actor(x).mean()); total += kept[-1]")
    run(MLP_AND_SCALER, actor, episode, "total.backward(); actors.step()").assert_quiet()


@pytest.mark.parametrize(
    ("keep", "holder"),
    [
        ("total += loss", "total"),
        ("total = 0.9 * total + 0.1 * loss", "total"),
        ("kept.append(loss)", "kept"),
        ("kept = [*kept, loss]", "kept"),
        ("kept += [loss]", "kept"),
        ("table[step] = loss", "table"),
        ("table['loss'] = table.get('loss', 0) + loss", "table['loss']"),
        ("table.setdefault('loss', []).append(loss)", "table['loss']"),
        ("log.outputs.append({'loss': loss, 'step': step})", "log.outputs"),
        ("log.outputs.append(types.SimpleNamespace(loss=loss))", "log.outputs"),
        (
            "vars(model[0].bias).setdefault('past', []); model[0].bias.past.append(loss)",
            "model[0].bias.past",
        ),
        ("model[1].mean = 0.9 * getattr(model[1], 'mean', 0) + logits.mean()", "model[1].mean"),
    ],
)
def test_the_line_that_stores_a_graph_and_its_holder_are_named(run, keep, holder):
    finding = run(MODEL_AND_CONTAINERS, training_loop(f"{keep}  # <-", steps=4)).assert_blames(
        "graph-leak"
    )
    assert f"because `{holder}` " in finding.message


@pytest.mark.parametrize(
    "keep",
    [
        "total += loss.item()",
        "total += loss.detach()",
        "kept = [*kept[-4:], loss]",
        "table[step % 5] = loss",
        "table.setdefault(step % 5, loss)",
        "cycle = [loss]; cycle.append(cycle)",
        "table.setdefault(0, collections.deque(maxlen=100)).append(loss)",
    ],
)
def test_what_does_not_pile_up(run, keep):
    assert not growth_findings(run(MODEL_AND_CONTAINERS, training_loop(keep, steps=12)))


def test_a_helper_that_fills_its_argument_is_blamed_at_its_call(run):
    helper = "def record(history, value):\n    history.append(value)"
    run(MODEL_AND_CONTAINERS, helper, training_loop("record(kept, loss)  # <-")).assert_blames(
        "graph-leak"
    )


def test_a_cache_that_is_keyed_by_tensors(run):
    (finding,) = run(
        MODEL_AND_CONTAINERS,
        "number = functools.cache(torch.Tensor.item)",
        training_loop("number(loss)"),
    ).alarms
    assert "because `number` keeps `loss`" in finding.message


def test_an_evaluation_between_the_steps_does_not_take_over_their_leak(run):
    validate = evaluation_loop("with torch.no_grad(): log.outputs.append(model(torch.randn(8, 4)))")
    between = "if step % 4 == 3:\n" + indented([validate, "log.outputs.clear()"])
    finding = run(
        MODEL_AND_CONTAINERS, training_loop("kept.append(loss)  # <-", between, steps=16)
    ).assert_blames("graph-leak")
    assert "grows by 4 B and 7 graph nodes in each step" in finding.message


def test_an_evaluation_of_a_model_that_has_no_modules(run):
    loop = evaluation_loop("total += (model[0].weight @ torch.randn(4)).square().sum()  # <-")
    assert (
        "forward pass"
        in run(MODEL_AND_CONTAINERS, training_loop(), loop).assert_blames("graph-leak").message
    )


def test_a_running_statistic_beside_the_loss(run):
    program = """
        class Norm(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("running_mean", torch.zeros(64))
            def forward(self, x):
                mean = x.mean(0)
                updated = 0.9 * self.running_mean + 0.1 * mean{}
                self.running_mean = updated  # <-
                return x - mean
        model.insert(1, Norm())
    """
    finding = run(MODEL_AND_CONTAINERS, program.format(""), training_loop()).assert_blames(
        "graph-leak"
    )
    assert "`model[1].running_mean` holds the graph of every step" in finding.message
    assert [span.label for span in finding.spans] == ["computed here"]
    assert not growth_findings(
        run(MODEL_AND_CONTAINERS, program.format(".detach()"), training_loop())
    )


def test_only_the_total_is_blamed_and_not_the_mean_that_is_made_of_it(run):
    meter = """
        class Meter:
            __slots__ = ("latest", "sum", "mean")
            def update(self, value, count):
                self.latest = value
                self.sum = getattr(self, "sum", 0) + value  # <-
                self.mean = self.sum / count
        meter = Meter()
    """
    run(MODEL_AND_CONTAINERS, meter, training_loop("meter.update(loss, step + 1)")).assert_blames(
        "graph-leak"
    )


@pytest.mark.parametrize("options", [{}, {"every": 20}])
@pytest.mark.parametrize("keep", ["kept.append(loss)", "total += loss"])
def test_a_leak_is_found_whichever_step_it_begins_at(run, keep, options):
    late = f"if step >= 45:\n    {keep}  # <-"
    steps = 100 if options else 52
    run(MODEL_AND_CONTAINERS, training_loop(late, steps=steps), **options).assert_blames(
        "graph-leak"
    )


def test_a_leak_is_found_beside_an_ordinary_list_and_inside_a_function(run):
    body = [
        "losses, outputs = [], []",
        training_loop(
            "losses.append(loss.detach())",
            "if step > 20:\n    outputs.append(logits)  # <-",
            steps=28,
        ),
    ]
    result = run(MODEL_AND_CONTAINERS, "def main():\n" + indented(body), "main()")
    assert "`outputs` keeps `logits`" in result.assert_blames("graph-leak").message
    assert [note.kind for note in result.notes] == ["memory-growth"]


def test_a_leak_in_only_some_steps(run):
    rare = "if step % 7 == 0:\n    kept.append(loss)  # <-"
    run(MODEL_AND_CONTAINERS, training_loop(rare, steps=40)).assert_blames("graph-leak")


def test_a_healthy_model_does_not_excuse_an_earlier_one(run):
    program = f"""
        def fit(leaks):
            model = nn.Linear(4, 2)
            model.outputs = []
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
{textwrap.indent(training_loop("if leaks: model.outputs.append(loss)  # <-"), " " * 12)}
            return model
        models = fit(True), fit(False)
    """
    run(program).assert_blames("graph-leak")


@pytest.mark.parametrize("keep", ["kept.append(logits)", "total += logits.sum()"])
@pytest.mark.parametrize(
    "before", ["model.eval()", training_loop(steps=2)], ids=["alone", "after steps"]
)
def test_an_evaluation_with_grad_mode_on(run, before, keep):
    loop = evaluation_loop("logits = model(torch.randn(8, 4))", f"{keep}  # <-")
    finding = run(MODEL_AND_CONTAINERS, before, loop).assert_blames("graph-leak")
    assert "in each forward pass" in finding.message
    assert "torch.no_grad()" in finding.fix


def test_the_rate_counts_what_the_graphs_have_saved(run):
    loop = evaluation_loop("kept.append(model(torch.randn(8, 4)))  # <-")
    finding = run(MODEL_AND_CONTAINERS, loop).assert_blames("graph-leak")
    batch, result = 8 * 4 * 4, 8 * 2 * 4
    assert (
        f"grows by {(batch + ACTIVATION_BYTES + result) / 1024:.3g} KiB and 5 graph"
        in finding.message
    )
    assert f"will still add {result} B" in finding.fix


def test_graphs_that_a_later_backward_uses_are_no_leak(run):
    episode = evaluation_loop("kept.append(model(torch.randn(8, 4)).mean())")
    learn = "torch.stack(kept).sum().backward(); optimizer.step(); optimizer.zero_grad()"
    assert not growth_findings(
        run(MODEL_AND_CONTAINERS, "for _ in range(3):\n" + indented(["kept = []", episode, learn]))
    )
    interrupted = run(MODEL_AND_CONTAINERS, episode, "raise ValueError")
    assert [(f.kind, f.severity) for f in interrupted.trace.findings] == [("graph-leak", "note")]


def test_passes_that_a_comprehension_collects_for_a_backward_are_no_leak(run):
    program = """
        scale = nn.Linear(4, 1)
        for _ in range(3):
            terms = [scale(x).exp().item() * model(x).tanh() for x in torch.randn(8, 4)]
            optimizer.zero_grad()
            torch.stack(terms).sum().backward()
            optimizer.step()
    """
    assert not growth_findings(run(MODEL_AND_CONTAINERS, program))


def test_episodes_that_get_longer_are_no_leak(run, censuses):
    episode = evaluation_loop("kept.append(model(torch.randn(8, 4)).mean())", batches="4 + number")
    learn = "sum(kept).backward(); optimizer.step(); optimizer.zero_grad(); kept.clear()"
    assert not growth_findings(
        run(MODEL_AND_CONTAINERS, "for number in range(12):\n" + indented([episode, learn]))
    )
    assert len(censuses) < 12


def test_the_losses_of_one_steps_micro_batches_are_no_leak(run):
    accumulate = evaluation_loop(
        "loss = model(torch.randn(8, 4)).mean()", "loss.backward()", "total += loss"
    )
    step = ["total = 0", "optimizer.zero_grad()", accumulate, "optimizer.step()"]
    assert not growth_findings(run(MODEL_AND_CONTAINERS, "for _ in range(3):\n" + indented(step)))


def test_a_cycle_through_a_saved_tensor_hook(run):
    if not compat.SLOTS_SHOW_HOOKS:
        pytest.skip("this torch does not show a slot's hooks")
    program = """
        def block(x):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: t{}, lambda t: t):  # <-
                h = layers[1](layers[0](x))
            return layers[2](h)
        layers, model = model, functools.partial(checkpoint, block, use_reentrant=False)
    """
    finding = run(MODEL_AND_CONTAINERS, program.format(""), training_loop()).assert_blames(
        "graph-leak"
    )
    assert "cycle" in finding.message
    assert not growth_findings(
        run(MODEL_AND_CONTAINERS, program.format(".detach()"), training_loop())
    )


def test_nodes_that_a_tool_of_torchs_keeps_are_not_the_programs(run):
    counter = "from torch.utils.flop_counter import FlopCounterMode"
    loop = "with FlopCounterMode(display=False):\n" + indented([training_loop(steps=10)])
    assert not growth_findings(run(MODEL_AND_CONTAINERS, counter, loop))


def test_a_holder_that_the_variables_do_not_lead_to(run):
    hidden = "import json; json.encoder.kept = []"
    keep = "json.encoder.kept.append(loss)"
    result = run(MODEL_AND_CONTAINERS, hidden, training_loop(keep))
    del result.names["json"].encoder.kept
    (finding,) = result.alarms
    assert "could not find" in finding.message
    assert (finding.location.label, finding.location.source.strip()[:4]) == (
        "computed here",
        "loss",
    )


def test_lines_that_are_equally_likely_are_not_chosen_between(run):
    program = """
        def in_training(value):
            kept.append(value)
        def in_validation(value):
            kept.append(value)
    """
    (finding,) = run(MODEL_AND_CONTAINERS, program, training_loop("in_training(loss)")).alarms
    assert finding.location.label == "computed here"
    assert [span.label for span in finding.spans] == ["may be stored here"] * 2


@pytest.fixture
def censuses(monkeypatch):
    taken, take = [], Census.take
    monkeypatch.setattr(Census, "take", lambda *args: taken.append(None) or take(*args))
    return taken


def test_a_healthy_loop_takes_no_census(run, censuses):
    recurrent = """
        cell, state = nn.GRUCell(4, 4), torch.zeros(8, 4)
        for x in torch.randn(20, 8, 4):
            state = cell(x, state)
        state.sum().backward()
    """
    run(
        MODEL_AND_CONTAINERS, training_loop("total += loss.item()", steps=30), recurrent
    ).assert_quiet()
    assert not censuses


def test_garbage_that_waits_for_the_collector_is_seldom_searched(run, censuses):
    run(
        MODEL_AND_CONTAINERS, training_loop("cycle = [loss]; cycle.append(cycle)", steps=200)
    ).assert_quiet()
    assert len(censuses) <= 16


def test_a_pile_that_is_known_is_not_searched_for_again(run, censuses):
    assert growth_findings(
        run(MODEL_AND_CONTAINERS, training_loop("kept.append(loss.detach())", steps=100))
    )
    assert len(censuses) <= 3


def test_a_container_that_is_too_long_to_search_whole(run, monkeypatch):
    monkeypatch.setattr(holders, "MAX_ITEMS", 10)
    filled = "kept += [torch.zeros(1) for _ in range(50)]"
    (note,) = growth_findings(
        run(MODEL_AND_CONTAINERS, filled, training_loop("kept.append(loss.detach())"))
    )
    assert "grows by 4 B in each step" in note.message


def test_the_search_runs_none_of_the_programs_code_and_keeps_nothing(run):
    program = """
        import weakref
        calls = []
        class Touchy(list):
            def note(self, *args):
                calls.append(args)
                raise TypeError
            __iter__ = __len__ = __getitem__ = __eq__ = __hash__ = __bool__ = __getattr__ = note
        class Owner:
            __eq__ = __hash__ = __bool__ = __getattr__ = Touchy.note
        owner = Owner()
        owner.outputs = Touchy()
    """
    dropped = "alive = weakref.ref(owner.outputs); del owner; is_freed = alive() is None"
    result = run(
        MODEL_AND_CONTAINERS, program, training_loop("owner.outputs.append(loss)  # <-"), dropped
    )
    result.assert_blames("graph-leak")
    assert (result.names["calls"], result.names["is_freed"]) == ([], True)


def test_the_variables_of_a_program_that_is_run_with_exec_are_no_pile(script):
    path = script("""
        layer, rows = nn.Linear(4, 1), []
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for step, x in enumerate(torch.randn(3, 8, 4)):
            rows.append(x.clone())
            loss = layer(x).square().mean()
            first, second = (loss, None) if step == 0 else (first, loss if step == 1 else second)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """)
    namespace = {}
    with graphscope.trace(show=False) as trace:
        exec(compile(path.read_text(encoding="utf-8"), path, "exec"), namespace)
    assert trace.verdict == "clean"
