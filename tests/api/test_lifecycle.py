"""Entering, leaving and misusing a trace."""

import functools
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks
from torch.overrides import BaseTorchFunctionMode, _get_current_function_mode_stack

import graphscope


def state_of_torch():
    return [
        _get_current_function_mode_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        nn.modules.transformer.torch,
        nn.modules.activation.torch,
        vars(nn.Parameter)["__new__"],
        vars(torch.autograd.Variable).get("__new__"),
        threading.Thread._bootstrap_inner,
        dict(optimizer_hooks._global_optimizer_pre_hooks),
        dict(optimizer_hooks._global_optimizer_post_hooks),
        dict(module_hooks._global_module_registration_hooks),
        dict(module_hooks._global_parameter_registration_hooks),
        dict(module_hooks._global_forward_hooks),
        sys.getprofile(),
    ]


@pytest.fixture(autouse=True)
def torch_is_left_as_it_was():
    torch.optim.SGD([nn.Parameter(torch.ones(1))])  # imports Dynamo, which adds hooks of its own
    before = state_of_torch()
    yield
    assert state_of_torch() == before


def broken_step(model):
    model(torch.ones(2)).detach().requires_grad_().sum().backward()


def kinds(trace):
    return [finding.kind for finding in trace.findings]


@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt(), SystemExit(3)])
def test_an_exception_passes_through_and_the_diagnosis_is_shown(error, capsys, tmp_path):
    model = nn.Linear(2, 1)
    with pytest.raises(type(error)) as raised, graphscope.trace(svg=tmp_path / "graph.svg"):
        broken_step(model)
        raise error
    assert raised.value is error
    assert error.__context__ is None
    assert "detached-leaf" in capsys.readouterr().out
    assert "detached-leaf" in (tmp_path / "graph.svg").read_text(encoding="utf-8")
    assert model.weight._backward_hooks is None


def test_ctrl_c_inside_an_operation_with_hooks_pushed():
    def interrupt(tensor):
        raise KeyboardInterrupt

    hooks = torch.autograd.graph.saved_tensors_hooks(interrupt, interrupt)
    with pytest.raises(KeyboardInterrupt), graphscope.trace(show=False), hooks:
        torch.ones(2, requires_grad=True).exp()


def test_no_python_runs_in_a_finalizer_where_a_ctrl_c_would_be_lost():
    called = []
    with graphscope.trace(show=False):
        model, x = nn.Linear(2, 1), torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD(model.parameters())
        loss = model(x).relu_().sqrt().sum()
        loss.backward()
        optimizer.step()
        gc.collect()
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
        del model, x, optimizer, loss
        gc.collect()
        sys.setprofile(None)
    assert [code for code in called if code.co_filename.startswith(graphscope.__path__[0])] == []


def test_a_generator_dropped_inside_the_block():
    def steps():
        with graphscope.trace(show=False):
            yield

    generator = steps()
    next(generator)
    with BaseTorchFunctionMode() as users:
        del generator
        assert _get_current_function_mode_stack() == [users]


@pytest.mark.parametrize("mode", [BaseTorchFunctionMode, lambda: torch.device("cpu")])
def test_modes_closed_out_of_order(mode):
    with mode():
        trace = graphscope.trace(show=False).start()
    broken_step(nn.Linear(2, 1))
    with mode():
        trace.stop()
    assert kinds(trace) == ["detached-leaf"]


def test_the_default_device_may_change_inside_the_block():
    torch.set_default_device("cpu")
    with graphscope.trace(show=False) as trace:
        torch.set_default_device(None)
        broken_step(nn.Linear(2, 1))
    del torch._GLOBAL_DEVICE_CONTEXT.device_context  # or torch 2.9's get_default_device would raise
    assert kinds(trace) == ["detached-leaf"]


def test_a_block_with_no_backward_says_so():
    with graphscope.trace(show=False) as trace:
        nn.Linear(2, 1)(torch.ones(2)).item()
    assert trace.findings == ()
    assert "No backward ran" in trace.gaps[0]
    assert trace.verdict == "inconclusive"
    assert [row.reason for row in trace.parameters] == ["no backward ran"] * 2


def test_a_graph_built_before_the_block_is_a_gap():
    model = nn.Linear(2, 1)
    loss = model(torch.ones(2)).exp().sum()
    with graphscope.trace(show=False) as trace:
        loss.backward()
    assert "gradients flow: 2 of 2" in str(trace)
    assert "before the block" in trace.gaps[0]


def test_findings_so_far_inside_the_block():
    model = nn.Linear(2, 1)
    with graphscope.trace(show=False) as trace:
        broken_step(model)
        assert kinds(trace) == ["detached-leaf"]
        model(torch.ones(2)).sum().backward()
        assert kinds(trace) == []


def test_a_nested_trace_has_a_record_of_its_own():
    with graphscope.trace(show=False) as outer:
        with graphscope.trace(show=False) as inner:
            broken_step(nn.Linear(2, 1))
        assert _get_current_function_mode_stack()
    assert kinds(inner) == kinds(outer) == ["detached-leaf"]
    assert inner.findings == outer.findings
    assert not inner.gaps


def test_nested_traces_follow_their_own_options_and_report_on_their_own_blocks():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train():
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(2)).backward()
            optimizer.step()

    with graphscope.trace(show=False) as outer:
        nn.Linear(2, 1)(torch.ones(2)).backward()
        with graphscope.trace(show=False, steps=2) as inner:
            train()
        train()
    assert (inner.verdict, {row.steps for row in inner.parameters}) == ("clean", {2})
    assert {row.steps for row in outer.parameters} == {1, 6}


def test_an_inner_trace_outlasts_the_outer_ones_limit():
    model = nn.Linear(2, 1)
    with graphscope.trace(show=False, steps=1) as outer, graphscope.trace(show=False) as inner:
        model(torch.ones(2)).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()
        model(torch.ones(2)).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert [{row.steps for row in each.parameters} for each in (outer, inner)] == [{1}, {2}]


def test_entering_again_is_refused_and_loses_nothing():
    with graphscope.trace(show=False) as trace:
        with pytest.raises(RuntimeError, match="already running"), trace:
            pass
        broken_step(nn.Linear(2, 1))
    with pytest.raises(RuntimeError, match="has ended"):
        trace.start()
    assert kinds(trace) == ["detached-leaf"]


def test_start_ends_a_trace_that_an_earlier_start_left_running():
    first = graphscope.trace(show=False).start()
    broken_step(nn.Linear(2, 1))
    second = graphscope.trace(show=False).start()
    second.stop()
    first.stop()
    assert (kinds(first), kinds(second)) == (["detached-leaf"], [])
    with pytest.raises(RuntimeError, match="not been started"):
        graphscope.trace().stop()


def test_as_a_decorator(capsys):
    @graphscope.trace()
    def step(model):
        """Docs."""
        broken_step(model)
        return 7

    assert [step(nn.Linear(2, 1)), step(nn.Linear(2, 1)), step.__doc__] == [7, 7, "Docs."]
    assert capsys.readouterr().out.count("1 error") == 2
    with pytest.raises(TypeError, match="returns before its body runs"):
        graphscope.trace()(lambda: (yield))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((nn.Linear(1, 1).parameters(),), {}, TypeError, "not a generator.*Pass the module"),
        (("model",), {}, TypeError, "not a str"),
        ((broken_step,), {}, TypeError, "with the parentheses"),
        ((), {"steps": 0}, ValueError, "positive"),
        ((), {"ignore": [3]}, TypeError, "as strings"),
        ((), {"svg": "graph.jpg"}, ValueError, r"must be one of \.svg"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, options, error, words):
    with pytest.raises(error, match=words):
        graphscope.trace(*arguments, **options)


def test_an_unwritable_picture_loses_nothing(tmp_path, capsys):
    with graphscope.trace(svg=tmp_path / "missing" / "graph.svg") as trace:
        broken_step(nn.Linear(2, 1))
    output = capsys.readouterr()
    assert "detached-leaf" in output.out
    assert "could not write" in output.err
    assert "No such file" in trace.gaps[-1]


def test_source_that_cannot_be_read():
    code = "value = model(torch.ones(2)).item()\ntorch.tensor(value, requires_grad=True).backward()"
    with graphscope.trace(show=False) as trace:
        exec(compile(code, "<typed>", "exec"), {"torch": torch, "model": nn.Linear(2, 1)})
    assert [(each.location.line, each.location.source) for each in trace.findings] == [(1, "")]
    assert "source not available" in str(trace)


def test_a_watched_module_counts_though_it_never_ran():
    used, spare = nn.Linear(2, 1), nn.Linear(2, 1)
    with graphscope.trace(spare, show=False) as trace:
        used(torch.ones(2)).sum().backward()
    assert [each.parameters for each in trace.findings] == [("spare.weight", "spare.bias")]


def test_recording_stops_at_the_step_limit():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with graphscope.trace(show=False, steps=2) as trace:
        for step in range(5):
            assert bool(_get_current_function_mode_stack()) == (step < 2)
            optimizer.zero_grad()
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    assert [row.steps for row in trace.parameters] == [2, 2]


@pytest.mark.parametrize(("threads", "expected"), [(True, ["detached-leaf"]), (False, [])])
def test_threads_started_in_the_block(threads, expected):
    with graphscope.trace(show=False, threads=threads) as trace:
        worker = threading.Thread(target=broken_step, args=[nn.Linear(2, 1)])
        worker.start()
        worker.join()
    assert kinds(trace) == expected


def test_a_thread_that_outlives_the_block_is_let_go():
    def modes_after_an_operation():
        torch.ones(1)
        return _get_current_function_mode_stack(), sys.getprofile()

    with ThreadPoolExecutor(1) as pool:
        with graphscope.trace(show=False):
            assert pool.submit(modes_after_an_operation).result()[0]
        assert pool.submit(modes_after_an_operation).result() == ([], None)


def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()


def test_a_thread_from_before_the_block_is_a_gap_and_no_alarm():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with graphscope.trace(show=False) as trace:
            pool.submit(train, nn.Linear(2, 1)).result()
    trace.assert_clean()
    assert any("out of sight" in gap for gap in trace.gaps)


def test_threads_that_train_side_by_side_are_quiet(request):
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(2e-5)  # so that they interrupt each other everywhere
    for _ in range(10):
        with graphscope.trace(show=False) as trace, ThreadPoolExecutor(4) as pool:
            list(pool.map(train, [nn.Linear(2, 1) for _ in range(4)], [12] * 4))
        trace.assert_clean()
        assert len(trace.parameters) == 8


def test_ignoring_by_kind_by_name_and_by_comment(run):
    program = "a, b = nn.Linear(2, 2), nn.Linear(2, 1)\nb(a(torch.ones(2)).detach()).backward(){}"
    assert run(program.format("")).alarms[0].parameters == ("a.weight", "a.bias")
    assert run(program.format(""), ignore=["*.bias"]).alarms[0].parameters == ("a.weight",)
    run(program.format(""), ignore="graph-cut").assert_quiet()
    run(program.format(""), ignore=["a.*"]).assert_quiet()
    run(program.format("  # graphscope: ignore[step-order, graph-cut]")).assert_quiet()
    assert run(program.format("  # graphscope: ignore[step-order]")).alarms
    assert "'c.*' matched nothing" in run(program.format(""), ignore=["c.*"]).trace.gaps[-1]


@pytest.mark.parametrize(
    ("version", "gaps"), [("2.9.0a0+git", 0), ("2.100.0.dev20300101+cu140", 1)]
)
def test_a_torch_that_is_newer_than_those_tested_is_a_gap(monkeypatch, version, gaps):
    monkeypatch.setattr(torch, "__version__", version)
    with graphscope.trace(show=False) as trace:
        nn.Linear(2, 1)(torch.ones(2)).backward()
    assert (trace.verdict, sum(version in gap for gap in trace.gaps)) == ("clean", gaps)


def test_recording_goes_on_after_a_step_that_raised(run):
    run("""
        first, last = nn.Linear(2, 2), nn.Linear(2, 1)
        optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], lr=0.1)
        last(torch.ones(2)).backward()
        optimizer.param_groups[0]["lr"] = None
        try:
            optimizer.step()
        except TypeError:
            optimizer.param_groups[0]["lr"] = 0.1
        optimizer.zero_grad()
        last(first(torch.ones(2)).detach()).backward()  # <-
        optimizer.step()
    """).assert_blames("graph-cut")
