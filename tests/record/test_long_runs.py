"""`every=`, and errors that are told while the program still runs."""

import pytest
import torch

LOOP = """
    first, last = nn.Linear(4, 8), nn.Linear(8, 1)
    optimizer = torch.optim.Adam([*first.parameters(), *last.parameters()])
    seen = []
    for step in range(1, 201):
        seen += [step] * torch._C._len_torch_function_stack()
        h = first(torch.randn(16, 4)).tanh()
        if step >= 130: {}  # <-
        optimizer.zero_grad()
        last(h).square().mean().backward()
        optimizer.step()
    result = [p.tolist() for p in first.parameters()], torch.get_rng_state().tolist()
"""


def test_only_the_samples_are_intercepted_and_nothing_changes(run):
    backward = torch.autograd.backward
    result = run(LOOP.format("pass"), every=50)
    assert result.trace.verdict == "clean"
    assert result.names["seen"] == [*range(1, 11), 50, 100, 150, 200]
    assert result.names["result"] == run(LOOP.format("pass"), traced=False).names["result"]
    assert "in 200 steps" in repr(result.trace)
    assert "186 of the 200 updates, which every= left out" in result.trace.gaps[0]
    assert result.trace.parameters[0].steps == 200
    assert torch.autograd.backward is backward and not torch._C._len_torch_function_stack()


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("h = h.detach()", "graph-cut"),
        ("h = h.clamp(min=5)", "zero-gradient"),
        ("h = h + (h * 0).sqrt()", "non-finite-gradient"),
        ("optimizer.param_groups[0]['lr'] = 0.0", "stalled-update"),
        ("h.data.mul_(0.5)", "hidden-write"),
    ],
)
def test_a_fault_that_begins_between_two_samples(run, fault, kind):
    finding = run(LOOP.format(fault), every=50).assert_blames(kind)
    assert "step 130" in finding.message or kind in ("stalled-update", "hidden-write")


def test_updates_that_stop_between_two_samples(run):
    program = LOOP.replace("optimizer.step()", "if step < 130: optimizer.step()").format("pass")
    assert [finding.kind for finding in run(program, every=1000).alarms] == ["step-order"]


def test_a_layer_whose_turn_no_sample_holds(run):
    program = LOOP.replace("step >= 130", "step % 2 == 0").format("h = h.detach()")
    run(program, every=10).assert_quiet()


def test_a_gan_is_sampled_in_whole_iterations(run):
    result = run(
        """
        maker, judge = nn.Linear(4, 4), nn.Linear(4, 1)
        makes, judges = (torch.optim.Adam(net.parameters()) for net in (maker, judge))
        for x in torch.randn(100, 8, 4):
            fake = maker(x)
            judges.zero_grad()
            (F.softplus(judge(fake.detach())) + F.softplus(-judge(x))).mean().backward()
            judges.step()
            makes.zero_grad()
            F.softplus(-judge(fake)).mean().backward()
            makes.step()
        """,
        every=7,
    )
    assert result.trace.findings == ()
    assert len(result.trace.gaps) == 1


@pytest.mark.parametrize("fused", [False, True])
def test_overflows_between_two_samples(run, fused):
    run(
        f"""
        model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.Adam(model.parameters(), fused={fused})
        for step in range(1, 61):
            optimizer.zero_grad()
            loss = model(torch.randn(8, 4)).square().mean() * (1e37 if step % 17 == 0 else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        """,
        every=25,
    ).assert_quiet()


def test_the_step_limit_holds_between_two_samples(run):
    assert "in 33 steps" in repr(run(LOOP.format("pass"), every=50, steps=33).trace)


@pytest.mark.parametrize("every", [None, 50])
def test_an_error_is_told_once_and_early(run, capsys, every):
    run(LOOP.format("h = h.detach()"), every=every, show=True)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("graphscope: step 135: error[graph-cut] train.py:8:")


def test_nothing_is_told_of_a_trace_that_shows_nothing(run, capsys):
    run(LOOP.format("h = h.detach()"))
    assert capsys.readouterr().err == ""


def test_until_error_ends_the_program(script, cli):
    done = cli("run", "--until-error", script(LOOP.format("h = h / 0"), "print('finished')"))
    assert done.returncode == 1
    assert "step 130: error[non-finite-gradient]" in done.stderr
    assert "at step 130" in done.stdout and "finished" not in done.stdout


PUT_BACK = """
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, 61):
        kept = model.weight.detach().clone()
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        if step > 30:
            model.weight.data.copy_({value})  # <-
"""


def test_updates_that_are_put_back_between_two_full_steps_are_found(run):
    run(PUT_BACK.format(value="kept"), every=100).assert_blames("stalled-update")


@pytest.mark.parametrize("value", ["model.weight.data", "-kept"])
def test_a_write_that_does_not_put_the_weight_back_is_no_alarm(run, value):
    run(PUT_BACK.format(value=value), every=100).assert_quiet()


TWO_PARTS = """
    first, last = nn.Linear(4, 8), nn.Linear(8, 1)
    early, late = torch.optim.AdamW(first.parameters()), torch.optim.AdamW(last.parameters())
    for step in range(1, 61):
        is_late = step >= 37
        {before}
        if {clears}:
            early.zero_grad(set_to_none=False)
        late.zero_grad()
        for _ in range(2):
            {inside}
            with torch.set_grad_enabled({tracks}):
                h = first(torch.randn(16, 4)).tanh()
            last(h).square().mean().backward()
        if {steps}:
            early.step()
        late.step()
"""
HEALTHY = {"before": "pass", "inside": "pass", "clears": True, "tracks": True, "steps": True}


@pytest.mark.parametrize(
    "fault",
    [
        {},
        {"clears": "not is_late"},
        {"steps": "not is_late"},
        {"tracks": "not is_late"},
        {"inside": "if is_late: early.zero_grad(), late.zero_grad()"},
        {"inside": "if is_late: nn.Sequential(first, last).zero_grad()"},
        {"before": "if step == 37: first.requires_grad_(False)"},
        {"before": "if step == 37: last = nn.Linear(8, 1)"},
        {"before": "if step == 37: last = copy.deepcopy(last)"},
        {"before": "if step == 37: early = late"},
        {"before": "if is_late: late = torch.optim.AdamW(last.parameters())"},
    ],
    ids=str,
)
def test_a_lasting_change_of_the_loop_is_judged_as_without_every(run, fault):
    def outcome(**options):
        result = run(TWO_PARTS.format(**HEALTHY | fault), **options)
        alarms = [(each.kind, each.severity, each.location.line) for each in result.alarms]
        states = [(row.state, row.since) for row in result.trace.parameters]
        return alarms, (states, len(result.trace.history))

    alarms, states = outcome()
    assert bool(alarms) == bool(fault)
    assert outcome(every=1000) == (alarms, states)


def test_a_warm_up_is_weighed_against_the_steps_that_are_left_out_too(run):
    warm_up = "for _ in range(8): last(torch.randn(4, 8)).sum().backward(), last.zero_grad()"
    run(
        LOOP.replace("seen = []", f"seen = []\n    {warm_up}").format("pass"), every=100
    ).assert_quiet()


def test_a_delayed_update_through_a_shared_helper_keeps_its_step(run):
    program = """
        actor, critic = nn.Linear(4, 4), nn.Linear(4, 1)
        acts, judges = (torch.optim.Adam(net.parameters()) for net in (actor, critic))
        def update(optimizer, loss):
            optimizer.zero_grad(), loss.backward(), optimizer.step()
        for step in range(1, 41):
            update(judges, critic(torch.randn(8, 4)).square().mean())
            if step > 12 and step % 3 == 0:
                update(acts, -critic(actor(torch.randn(8, 4))).mean())
    """
    assert list(run(program, every=100).trace.history) == list(run(program).trace.history)


def test_a_layer_that_is_unfrozen_unseen_and_not_optimized(run):
    program = """
        model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model[1].parameters())  # <-
        for step in range(1, 41):
            model[0].weight.requires_grad = step >= 24
            optimizer.zero_grad(), model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    """
    assert "unfrozen" in run(program, every=100).assert_blames("optimizer-mismatch").message


@pytest.mark.parametrize("every", [None, 100])
def test_a_nan_under_a_scaler_is_dated_from_the_first_skipped_step(run, every):
    program = """
        model = nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler("cpu", init_scale=8)
        for step in range(1, 51):
            loss = (model(torch.randn(8, 4)).square() * (step < 26)).sqrt().mean()  # <-
            optimizer.zero_grad(), scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update()
    """
    assert (
        "first in step 26" in run(program, every=every).assert_blames("non-finite-gradient").message
    )
