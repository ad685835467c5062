"""A fault inside graphscope never reaches the program, and the report says that there was one."""

import importlib

import pytest
import torch

PROGRAM = """
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2
        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2
    model = nn.Sequential(nn.Linear(3, 3), nn.Softmax(-1))
    model.requires_grad_(True)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model[0].bias.grad = model[0].weight.grad
        with torch.autograd.graph.save_on_cpu():
            y = Twice.apply(model(torch.randn(2, 3)))
        y[0].mul_(y[1].clone())
        with torch.no_grad():
            model[0].bias.data = model[0].bias * 0.9
        loss = y.square().sum()
        loss.item()
        loss.backward()
        optimizer.step()
    result = [p.tolist() for p in model.parameters()], torch.get_rng_state().tolist()
"""
HOOKS = """
    intercept.mode:trampoline intercept.frames:Frames.call observers.operations:Operations._record
    state.flow:Flow.source state.pack_hooks:PackHooks.scope state.pack_hooks:PackHooks._note_save
    state.writes:Writes.log state.escapes:Escapes.escaped state.cuts:Cuts.observe_grad_mode
    state.leaves:Leaves._arrive state.modules:Modules.current_call state.modules:Modules.module_assigned
    state.modules:Modules.parameter_assigned observers.attributes:Attributes.wrapped
    observers.attributes:Attributes.observe_get_grad observers.attributes:Attributes.observe_set_grad
    observers.attributes:Attributes.observe_set_data observers.updates:Updates.before_step
    observers.attributes:Attributes.observe_requires_grad observers.updates:Updates.after_step
    observers.updates:Updates.zeroing observers.updates:Updates.observe_is_leaf
    observers.backwards:Backwards._begin
    observers.backwards:Backwards._succeed recorder:scan_variables recorder:Recorder._catch_up
    detector:Detector.hook
"""
HIDE_FINDINGS = [
    *(f"_record.{hook}" for hook in HOOKS.split()),
    "_checks.step_order:check",
    "_report.builders.parameters:parameters",
]
HIDE_NOTHING = [
    "_record.state.modules:Modules.release",
    "_fix.edits.suggest:previews",
    "_render.terminal:show",
]
CUT = """
    a, b = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizer = torch.optim.SGD([*a.parameters(), *b.parameters()], lr=0.1)
    kept = []
    for _ in range(4):
        optimizer.zero_grad()
        loss = b(a(torch.ones(2)).detach()).sum()
        loss.backward()
        optimizer.step()
        kept.append(loss)
"""


def fail(*args, **kwargs):
    raise ZeroDivisionError("planted")


def plant(monkeypatch, hook):
    module, name = f"graphscope.{hook}".split(":")
    importlib.import_module(module)
    monkeypatch.setattr(f"{module}.{name}", fail)


@pytest.mark.parametrize("hook", HIDE_FINDINGS + HIDE_NOTHING)
def test_each_hook_may_fail(run, monkeypatch, hook):
    expected = run(PROGRAM, traced=False).names["result"]
    plant(monkeypatch, hook)
    monkeypatch.delenv("GRAPHSCOPE_STRICT")
    result = run(PROGRAM, show=True)
    assert (result.error, result.alarms, result.names["result"]) == (None, [], expected)
    assert any("planted" in gap for gap in result.trace.gaps)
    assert result.trace._report.exit_status == (3 if hook in HIDE_FINDINGS else 0)
    assert torch._C._len_torch_function_stack() == 0
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def test_a_detector_that_fails_puts_only_its_own_kinds_in_doubt(run, monkeypatch):
    assert [finding.kind for finding in run(CUT).alarms] == ["graph-cut", "graph-leak"]
    plant(monkeypatch, "_record.detectors._piles:FollowedPile.follow")
    monkeypatch.delenv("GRAPHSCOPE_STRICT")
    result = run(CUT, "    kept[0] + kept[1]")
    assert [finding.kind for finding in result.alarms] == ["graph-cut"]
    assert [finding.kind for finding in result.notes] == ["graph-leak"]
    (gap,) = result.trace.gaps
    assert "GRAPHSCOPE_STRICT=1" in gap and "report it" in gap


def test_in_strict_mode_a_fault_raises(run, monkeypatch):
    plant(monkeypatch, "_record.state.flow:Flow.source")
    assert isinstance(run(PROGRAM).error, ZeroDivisionError)
