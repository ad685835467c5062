"""The state of each parameter, the step since which it has held, and the table that shows both."""

import contextlib
import json
import platform

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import graphscope

LAYERS = ("a", "b", "c")
EVENTS = ("freeze", "thaw", "cut", "mend", "skip", "use", "zero", "stall", "resume", "replace")
schedules = st.lists(
    st.tuples(st.integers(1, 14), st.sampled_from(EVENTS), st.sampled_from(LAYERS)), max_size=6
)


def train(schedule, steps, context, observe=None):
    """Three branches and a head. `observe` is given the state of each parameter in each step."""
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(3, 2) for name in (*LAYERS, "head")})
    groups = {name: {"params": list(layer.parameters())} for name, layer in model.items()}
    optimizer = torch.optim.SGD(groups.values(), lr=0.05)
    held = [p for group in groups.values() for p in group["params"]]
    ways = dict.fromkeys(LAYERS, "use")
    with context:
        for step in range(1, steps + 1):
            for _, event, name in (each for each in schedule if each[0] == step):
                if event in ("freeze", "thaw"):
                    model[name].requires_grad_(event == "thaw")
                elif event in ("stall", "resume"):
                    groups[name]["lr"] = 0.05 * (event == "resume")
                elif event != "replace":
                    ways[name] = event
                elif model[name].weight is groups[name]["params"][0]:
                    model[name].weight = nn.Parameter(model[name].weight.detach().clone())
            model.zero_grad()
            optimizer.zero_grad()
            x = torch.randn(8, 3)
            y = model["head"](x)
            for name in (name for name in LAYERS if ways[name] != "skip"):
                h = model[name](x)
                y = y + (h.detach() if ways[name] == "cut" else h * float(ways[name] != "zero"))
            (y - 3).square().mean().backward()
            before = (
                {name: p.detach().clone() for name, p in model.named_parameters()}
                if observe
                else {}
            )
            optimizer.step()
            for name, p in model.named_parameters() if observe else ():
                observe(name, p, step, state_of(p, before[name], any(p is each for each in held)))


def state_of(parameter, before, is_held):
    if not parameter.requires_grad:
        return "frozen"
    parameter.was_reached = getattr(parameter, "was_reached", False) or parameter.grad is not None
    if not is_held and parameter.was_reached:
        return "not optimized"
    if parameter.grad is None:
        return "no gradient"
    if not parameter.grad.any():
        return "zero gradient"
    return "not moving" if torch.equal(parameter, before) else "training"


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(schedules, st.integers(1, 14), st.sampled_from([None, None, 5]))
def test_state_and_since_are_what_plain_torch_shows(schedule, steps, every):
    truth, tensors = {}, {}

    def observe(name, parameter, step, state):
        if truth.get(name, (None,))[0] != state or tensors.get(name) is not parameter:
            truth[name], tensors[name] = (state, step), parameter

    train(schedule, steps, contextlib.nullcontext(), observe)
    trace = graphscope.trace(show=False, every=every)
    train(schedule, steps, trace)
    found = {row.name: (row.state, row.since) for row in trace.parameters if row.name in truth}
    assert found == truth
    if trace.verdict == "clean":  # then nothing that stopped for good is passed over in silence
        noted = {name for finding in trace.findings for name in finding.parameters}
        stuck = (n for n, (state, since) in truth.items() if state not in ("training", "frozen"))
        assert all(name in noted or truth[name][1] > 1 for name in stuck)


NET = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head, self.is_cut = nn.Linear(4, 4), nn.Linear(4, 1), False
        def forward(self, x):
            h = self.body(x).tanh()
            if self.is_cut:
                h = h.detach()  {}
            return self.head(h)
    def train(steps, change=lambda model, step: None):
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(1, steps + 1):
            change(model, step)
            optimizer.zero_grad()
            model(torch.randn(8, 4).requires_grad_()).square().mean().backward()
            optimizer.step()
    def cut(first, last=math.inf):
        return lambda model, step: setattr(model, "is_cut", first <= step <= last)
"""
BLAMED, PLAIN = NET.format("# <-"), NET.format("")


def test_the_table_accounts_for_every_parameter(run):
    trace = run(BLAMED, "train(8, cut(3))").trace
    lines = [line.split() for line in str(trace).splitlines()]
    assert (
        " ".join(lines[0]) == "graphscope: 1 error. 2 of 4 parameters stopped training at step 3."
    )
    assert lines[2] == ["parameters", "state", "since", "why"]
    assert lines[4][:5] == ["head", "(2)", "training", "gradient", "norms"]
    assert " ".join(lines[5]) == "body (2) no gradient step 3 .detach(), train.py:9"
    assert [row.location and row.location.line for row in trace.parameters] == [9, 9, None, None]
    assert "<td" in trace._repr_html_().partition("no gradient")[0]


def test_if_all_parameters_train_there_is_no_table(run):
    assert str(run(PLAIN, "train(1)").trace) == (
        "graphscope: gradients flow: 4 of 4 parameters were updated in 1 step"
    )


@pytest.mark.parametrize("steps", [2, 12])
@pytest.mark.parametrize(
    "runs", ["train({0}, cut(1)), train({0})", "train({0}), train({0}, cut(1)), train({0})"]
)
def test_a_healthy_model_does_not_excuse_another_from_the_same_line(run, steps, runs):
    result = run(BLAMED, runs.format(steps))
    assert len(result.assert_blames("graph-cut").parameters) == 2
    assert sum(row.state == "no gradient" for row in result.trace.parameters) == 2


def test_a_cut_model_among_models_that_live_for_one_step_is_no_pass(run):
    trace = run(PLAIN, "train(1), train(1, cut(1)), train(1)").trace
    assert trace.verdict != "clean"
    assert ".detach(), train.py:9" in str(trace)


def test_a_freed_model_that_was_never_stepped_keeps_its_rows(run):
    trace = run("""
        def train(steps):
            model = nn.Linear(4, 1)
            optimizer = torch.optim.AdamW(model.parameters())
            for _ in range(12):
                optimizer.zero_grad()
                model(torch.randn(16, 4)).square().mean().backward()
                if steps:
                    optimizer.step()
        train(steps=False), train(steps=True)
    """).trace
    assert [row.state for row in trace.parameters] == ["not optimized"] * 2 + ["training"] * 2
    assert trace.verdict == "problems"


def test_a_sweep_over_many_models_keeps_few_rows(run):
    result = run(PLAIN, "for _ in range(40): train(2)")
    result.assert_quiet()
    assert len(result.trace.parameters) <= 4 * 10


@pytest.mark.parametrize("show", [False, True])
def test_an_error_that_was_announced_stays_in_the_diagnosis(run, capsys, show):
    finding = run(BLAMED, "train(30, cut(3, 20))", show=show).assert_blames("graph-cut")
    assert "did not last to the end" in finding.message
    assert ("error[graph-cut]" in capsys.readouterr().err) == show


def test_a_cut_that_is_too_new_to_judge_is_no_pass(run):
    trace = run(PLAIN, "train(5, cut(5))").trace
    assert trace.verdict == "inconclusive"
    assert ".detach(), train.py:9" in str(trace)


def test_a_layer_that_is_skipped_now_and_then_is_clean(run):
    trace = run(PLAIN, "train(8, lambda model, step: cut(0)(model, 0 - step % 2))").trace
    assert (trace.verdict, trace.findings) == ("clean", ())
    assert trace.parameters[0].state == "no gradient"


FREEZE = """
    def freeze(model, step):
        if step == 3:
            {}.requires_grad_(False)  # <-
    train(6, freeze)
"""


@pytest.mark.parametrize("afterwards", ["pass", "train(3)"])
def test_freezing_everything_is_an_error(run, afterwards):
    result = run(PLAIN, FREEZE.format("model"), afterwards)
    assert "frozen at step 3" in result.assert_blames("frozen-parameter").message


def test_freezing_a_part_is_a_note_with_its_step_and_line(run):
    result = run(PLAIN, FREEZE.format("model.body"))
    (note,) = result.trace.findings
    assert (result.trace.verdict, note.location.line) == ("clean", 23)
    assert "note: train.py:23: `body` (Linear) was frozen at step 3" in str(result.trace)


def test_freezing_after_the_last_step_changes_no_state(run):
    trace = run(
        PLAIN, "kept = []; train(3, lambda m, _: kept.append(m)); kept[0].requires_grad_(False)"
    ).trace
    assert {row.state for row in trace.parameters} == {"training"}


def test_a_generator_whose_turn_has_not_come_is_still_training(run):
    trace = run("""
        maker, judge = nn.Linear(4, 4), nn.Linear(4, 1)
        makes, judges = (torch.optim.Adam(net.parameters()) for net in (maker, judge))
        for step, x in enumerate(torch.randn(11, 8, 4), 1):
            judges.zero_grad()
            (F.softplus(judge(maker(x))) + F.softplus(-judge(x))).mean().backward()
            judges.step()
            if step % 3 == 0:
                makes.zero_grad()
                F.softplus(-judge(maker(x))).mean().backward()
                makes.step()
    """).trace
    assert trace.verdict == "clean"
    assert {row.state for row in trace.parameters} == {"training"}


def test_an_optimizer_that_stops_stepping(run):
    trace = run("""
        body, head = nn.Linear(4, 4), nn.Linear(4, 1)
        first, second = (torch.optim.SGD(net.parameters(), lr=0.1) for net in (head, body))
        for step, x in enumerate(torch.randn(9, 8, 4), 1):
            first.zero_grad(), second.zero_grad()
            head(body(x)).square().mean().backward()
            first.step()
            if step < 4:
                second.step()
    """).trace
    assert [(row.state, row.since) for row in trace.parameters[:2]] == [("not optimized", 4)] * 2


def test_a_report_keeps_the_states(run, tmp_path):
    trace = run(BLAMED, "train(8, cut(3))").trace
    loaded = graphscope.load(trace.save(tmp_path / "report.json"))
    assert [(r.state, r.since) for r in loaded.parameters] == [
        (r.state, r.since) for r in trace.parameters
    ]
    assert (loaded.history, str(loaded).splitlines()[:6]) == (
        trace.history,
        str(trace).splitlines()[:6],
    )


def test_a_report_and_its_page_state_the_environment(run, tmp_path):
    trace = run("nn.Linear(2, 2).double()(torch.ones(2).double()).sum().backward()").trace
    stated = json.loads(trace.save(tmp_path / "report.json").read_text())["environment"]
    assert stated == {
        "graphscope": graphscope.__version__,
        "torch": torch.__version__,
        "Python": platform.python_version(),
        "device": str(torch.ones(1).device),
        "dtype": "float64",
    }
    page = graphscope.load(tmp_path / "report.json").render(tmp_path / "report.html").read_text()
    assert f"torch {torch.__version__}" in page


def test_a_weight_that_moves_only_outside_its_sample_trains_in_its_first_step(run):
    trace = run("""
        weight = nn.Parameter(torch.ones(20_000))
        optimizer = torch.optim.SGD([weight], lr=0.1)
        (weight * (torch.arange(20_000) == 1)).sum().backward()
        optimizer.step()
    """).trace
    assert trace.verdict == "clean"


LATE = """
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model[2].parameters(), lr=0.01)
    start = {{name: value.clone() for name, value in model.state_dict().items()}}
    for step in range(1, 71):
        is_late = step >= 15
        if not ({forgets} and is_late):
            optimizer.zero_grad()
        (model(torch.randn(8, 4)) - 3).square().mean().backward()
        if is_late:
            {before}
        optimizer.step()
        if is_late:
            {after}
"""


@pytest.mark.parametrize("every", [None, 30])
@pytest.mark.parametrize(
    ("change", "kind", "states"),
    [
        ({}, None, {"frozen", "training"}),
        ({"after": "model[2].weight.data.clamp_(-9, 9)"}, None, {"frozen", "training"}),
        ({"after": "model.load_state_dict(start)"}, "stalled-update", {"frozen", "not moving"}),
        ({"before": "optimizer.zero_grad()"}, "step-order", {"frozen", "no gradient"}),
        ({"forgets": True}, "step-order", {"frozen", "training"}),
    ],
)
def test_a_fault_that_begins_between_two_full_steps(run, every, change, kind, states):
    lines = {"forgets": False, "before": "pass", "after": "pass"} | change
    result = run(LATE.format(**lines), every=every)
    assert [finding.kind for finding in result.alarms] == ([kind] if kind else [])
    assert {row.state for row in result.trace.parameters} == states


@pytest.mark.parametrize("every", [None, 100])
def test_a_layer_that_is_unfrozen_outside_the_optimizer(run, every):
    late = LATE.format(forgets=False, before="pass", after="model[0].requires_grad_(True)")
    first = run(late, every=every).trace.parameters[0]
    assert (first.state, first.since) == ("not optimized", 16)


def test_a_learning_rate_that_ends_at_zero_has_updated_the_weights(run):
    trace = run("""
        layer = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for rate in (0.1, 0.05, 0.0):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            layer(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    """).trace
    assert str(trace).startswith("graphscope: gradients flow: 2 of 2 parameters were updated")
    assert "2 of them did not train in the last step." in str(trace)


def test_the_norm_before_a_clip_has_no_scaler_s_factor_in_a_step_that_is_left_out(run):
    program = """
        layer, scaler = nn.Linear(4, 1), torch.amp.GradScaler(torch.ones(1).device.type)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for x in torch.randn(30, 8, 4):
            optimizer.zero_grad()
            scaler.scale(layer(x).square().mean()).backward()
            {}
            nn.utils.clip_grad_norm_(layer.parameters(), 0.3)
            scaler.step(optimizer)
            scaler.update()
    """
    for line in ("pass", "scaler.unscale_(optimizer)"):
        full, sampled = (run(program.format(line), every=n).trace.history for n in (None, 20))
        assert [r.grad_norm for r in sampled] == pytest.approx([r.grad_norm for r in full])


def test_the_first_line_does_not_count_the_tensors_of_a_stale_optimizer(run):
    trace = run("""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters())
        model = nn.Linear(4, 1)
        for x in torch.randn(3, 8, 4):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    """).trace
    assert "2 of 2 parameters are not optimized" in str(trace).splitlines()[0]


def test_a_write_that_is_not_seen_before_the_first_use_is_no_update(run):
    run("""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with torch._C.DisableTorchFunction(), torch.no_grad():
            model.weight.mul_(2), model.bias.mul_(2)
        for x in torch.randn(3, 8, 4):
            model(x).square().mean().backward()
            model.zero_grad()  # <-
            optimizer.step()
    """).assert_blames("step-order")
