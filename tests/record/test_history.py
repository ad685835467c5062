"""`t.history`: each step's figures against plain torch, its spikes, and how it is thinned."""

import pytest
import torch

from graphscope._facts import history
from graphscope._facts.history import History, Row, WeightChange

LOOP = """
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    scaler = torch.amp.GradScaler(torch.ones(1).device.type, init_scale=8, enabled={scaled})
    def norm():
        return math.hypot(*(p.grad.norm().item() for p in model.parameters()))
    truth = []
    for step in range(1, {steps} + 1):
        model.zero_grad()
        total = 0
        for x in torch.randn({passes}, 16, 4):
            y = x[:, :1] * 3
            if step in {spikes}:
                y[7] = 999.0
            loss = F.mse_loss(model(x), y)
            scaler.scale(loss).backward()
            total += loss.item()
        scaler.unscale_(optimizer)
        before = norm()
        {clip}
        truth.append((step, total, schedule.get_last_lr()[0], before, norm()))
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
"""
BY_NORM = "nn.utils.clip_grad_norm_(model.parameters(), 0.1)"
BY_VALUE = "nn.utils.clip_grad_value_(model.parameters(), 0.01)"
ONLY_READS = "nn.utils.clip_grad_norm_(model.parameters(), math.inf)"


def loop(steps=25, passes=1, clip="pass", spikes=(), scaled=False):
    return LOOP.format(steps=steps, passes=passes, clip=clip, spikes=spikes, scaled=scaled)


@pytest.mark.parametrize("every", [None, 20])
@pytest.mark.parametrize("clip", ["pass", ONLY_READS, BY_NORM, BY_VALUE])
@pytest.mark.parametrize(("passes", "scaled"), [(1, False), (3, True)])
def test_each_row_is_what_plain_torch_measures(run, passes, scaled, clip, every):
    program = loop(passes=passes, clip=clip, scaled=scaled)
    truth, trace = run(program, traced=False).names["truth"], run(program, every=every).trace
    clips = clip in (BY_NORM, BY_VALUE)
    assert len(trace.history) == len(truth)
    for row, (*figures, after) in zip(trace.history, truth):
        assert [row.step, row.loss, row.lr, row.grad_norm] == pytest.approx(figures, rel=1e-4)
        assert row.clipped_norm == (pytest.approx(after, rel=1e-4) if clips else None)
        assert not row.spike
    for text in (trace, trace.layers, trace.parameters):
        assert ("clipped in 25 of 25 steps" in " ".join(str(text).split())) == clips


@pytest.mark.parametrize("every", [None, 50])
@pytest.mark.parametrize("clip", ["pass", BY_NORM])
def test_every_spike_is_reported(run, every, clip):
    trace = run(loop(steps=120, clip=clip, spikes=(37, 41, 93)), every=every).trace
    assert [row.step for row in trace.history if row.spike] == [37, 41, 93]
    (note,) = trace.findings
    assert (note.kind, note.severity, trace.verdict) == ("gradient-scale", "note", "clean")
    assert "spikes at steps 37, 41, 93" in str(trace)
    assert ("before clipping" in note.message) == (clip != "pass")
    # The position is only looked up on the CPU, because a device would have to be waited for.
    assert every or ("held 999" + " at [7, 0]" * torch.ones(1).is_cpu) in note.message
    assert {37, 41, 93} <= {step for step, _ in trace.parameters[0].history}


OVERFLOWS = """
    models = [nn.Linear(4, 1) for _ in range({models})]
    optimizers = [torch.optim.Adam(m.parameters(), fused={fused}) for m in models]
    scaler = torch.amp.GradScaler(torch.ones(1).device.type, init_scale=8)
    truth = []
    for step in range(1, 41):
        truth.append(0)
        for model, optimizer in zip(models, optimizers):
            optimizer.zero_grad()
            loss = (model(torch.randn(64, 4)) - 3).square().mean()
            scaler.scale(loss).backward()
            if step in {skipped} and model is models[{which}]:
                model.bias.grad.fill_(math.inf)
            truth[-1] += loss.item()
            scaler.step(optimizer)
        scaler.update()
"""


@pytest.mark.parametrize("every", [None, 16])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("models", "which"), [(1, 0), (2, 0), (2, 1)])
@pytest.mark.parametrize("skipped", [(1, 2, 3, 4, 5), (7, 31, 40)])
def test_a_step_that_a_scaler_skips_keeps_its_number(run, skipped, models, which, fused, every):
    program = OVERFLOWS.format(skipped=skipped, models=models, which=which, fused=fused)
    done = run(program, every=every)
    rows = done.trace.history
    assert [row.step for row in rows] == list(range(1, 41))
    assert [row.loss for row in rows] == pytest.approx(done.names["truth"], rel=1e-5)
    unmeasured = tuple(row.step for row in rows if row.grad_norm is None)
    assert unmeasured == (skipped if models == 1 else ())
    assert done.trace.verdict == "clean", str(done.trace)


@pytest.mark.parametrize("every", [None, 20])
@pytest.mark.parametrize(
    "update",
    [
        "(adam if step < 25 else sgd).step()",
        "(adam if step // 10 % 2 else sgd).step()",
        "adam.step() if step < 25 else adam.step()",
        "adam.step(), step < 25 or sgd.step()",  # the look-alike: both step after one backward
    ],
)
def test_a_step_keeps_its_number_when_the_update_moves(run, update, every):
    done = run(
        f"""
        model = nn.Linear(4, 1)
        adam, sgd = torch.optim.Adam(model.parameters()), torch.optim.SGD(model.parameters())
        truth = []
        for step in range(1, 41):
            model.zero_grad()
            loss = model(torch.randn(16, 4)).square().mean()
            loss.backward()
            truth.append(loss.item())
            {update}
        """,
        every=every,
    )
    assert [row.loss for row in done.trace.history] == pytest.approx(done.names["truth"])


def test_backward_passes_with_no_update_are_the_steps(run):
    result = run("""
        w, losses = nn.Parameter(torch.ones(3)), []
        for n in (1, 2, 3):
            w.grad = None
            (w * n).sum().backward()
    """)
    found = [(row.step, row.loss, row.grad_norm, row.lr) for row in result.trace.history]
    assert found == [(n, 3 * n, pytest.approx(n * 3**0.5), None) for n in (1, 2, 3)]


def test_a_long_history_is_thinned_at_the_same_steps_and_keeps_what_happened(monkeypatch):
    monkeypatch.setattr(history, "MAX_STEPS", 256)
    record = History()
    for step in range(1, 5001):
        norms = {0: 500.0 if step == 1237 else 1.0} | ({1: 1.0} if step < 3333 else {})
        changes = dict.fromkeys(norms, WeightChange(1.0, 0.1, True, False))
        record.add(Row(None, step, step, norms=norms, changes=changes, missing=2 * (step >= 3333)))
    points, steps = record.points(), record.steps()
    assert 32 <= len(points) <= 68 and 128 <= len(steps) <= 260 and len(record._steps) < 600
    for kept in (points, steps):
        assert {1, 1237, 3333, 5000} <= {step.number for step in kept}
    assert all(set(step.norms) == ({0, 1} if step.number < 3333 else {0}) for step in points)
    assert [step.number for step in steps if step.is_spike] == [1237]


@pytest.mark.parametrize("every", [None, 20])
def test_two_updates_of_one_model_are_one_step(run, every):
    trace = run(
        """
        maker, judge = nn.Linear(4, 4), nn.Linear(4, 1)
        makes, judges = (torch.optim.Adam(net.parameters()) for net in (maker, judge))
        for x in torch.randn(25, 8, 4):
            judges.zero_grad(), F.softplus(-judge(x)).mean().backward(), judges.step()
            judges.zero_grad(), F.softplus(judge(maker(x).detach())).mean().backward(), judges.step()
            makes.zero_grad(), F.softplus(-judge(maker(x))).mean().backward(), makes.step()
        """,
        every=every,
    ).trace
    assert {len(trace.history), *(row.steps for row in trace.parameters)} == {25}


@pytest.mark.parametrize("restores_last", [True, False])
def test_an_update_that_is_put_back_is_found_behind_a_perturbation(run, restores_last):
    """SAM must restore the weights before its update, and not after it."""
    restore, update = "model.load_state_dict(kept)  # <-", "optimizer.step()"
    result = run(f"""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for x in torch.randn(20, 8, 4):
            optimizer.zero_grad(), model(x).square().mean().backward()
            kept = copy.deepcopy(model.state_dict())
            for weight in model.parameters():
                weight.data.add_(0.01 * weight.grad)
            optimizer.zero_grad(), model(x).square().mean().backward()
            {update if restores_last else restore}
            {restore if restores_last else update}
    """)
    if restores_last:
        result.assert_blames("stalled-update")
    else:
        result.assert_quiet()


def test_a_last_update_that_the_loop_skips_by_its_clipped_norm_is_no_alarm(run):
    run("""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(1, 11):
            optimizer.zero_grad()
            model(torch.randn(8, 4) * (math.nan if step == 10 else 1)).mean().backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
                optimizer.step()
    """).assert_quiet()
