"""`graphscope run` on programs that train in other processes."""

import os

import pytest

import graphscope

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="signals and fork")]

WORK = """
    import multiprocessing, os, signal, time
    from concurrent.futures import ProcessPoolExecutor
    fork = multiprocessing.get_context("fork")
    def work(cut, steps=2):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(steps):
            optimizer.zero_grad()
            hidden = model[0](torch.ones(2))
            model[1](hidden.detach() if cut else hidden).sum().backward()
            optimizer.step()
    class Worker(fork.Process):
        def run(self):
            fork.Process(target=work, args=[True]).start()
"""
PROGRAMS = {
    "forkserver": "multiprocessing.get_context('forkserver').Process(target=work, args=[1]).start()",
    "after children that were terminated at once": (
        "[(p := fork.Process(target=time.sleep, args=[999]), p.start(), p.terminate(), p.join()) "
        "for _ in range(20)]; work(True)"
    ),
    "a spawned pool that ignores Ctrl-C": (
        "with multiprocessing.get_context('spawn').Pool(1, signal.signal, (2, signal.SIG_IGN)) "
        "as pool: pool.map(work, [True])"
    ),
    "a grandchild of a subclass": "Worker().start()",
    "a pool that is terminated": "with fork.Pool(2) as pool: pool.map(work, [True])",
    "a pool that is left open": "pool = fork.Pool(2); pool.map(work, [True])",
    "an executor that is left open": "ProcessPoolExecutor(2, fork).submit(work, True)",
}


@pytest.fixture
def diagnose(script, cli, tmp_path):
    def diagnose_(lines, *flags, more=""):
        path = script(WORK, f"if __name__ == '__main__':\n    {lines}", more)
        done = cli("run", "--json", "r.json", *flags, path, timeout=200)
        assert done.stderr == f"graphscope: wrote {tmp_path / 'r.json'}\n"
        return done, graphscope.load(tmp_path / "r.json")

    return diagnose_


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_child_is_diagnosed(diagnose, name):
    done, report = diagnose(PROGRAMS[name])
    (finding,) = report.findings
    assert (done.returncode, finding.kind, finding.count, report.gaps) == (1, "graph-cut", 2, ())
    assert "only" not in finding.message


def test_spawned_ranks_are_merged(diagnose):
    _, report = diagnose(
        "os.environ['WORLD_SIZE'] = '2'; torch.multiprocessing.spawn(work, nprocs=2)"
    )
    (finding,) = report.findings
    assert finding.message.endswith("(rank 1 only)")


@pytest.mark.parametrize(
    "lines",
    [
        "[fork.Process(target=work, args=[0, 10**9]).start() for _ in 'ab']; fork.Queue().get()",
        "with fork.Pool(1) as pool: pool.apply(work, [0, 10**9])",
        "fork.Process(target=time.sleep, args=[999]).start(); work(0, 10**9)",
    ],
)
def test_the_step_limit_ends_every_process(diagnose, lines):
    done, report = diagnose(lines, "--steps", 3)
    assert (done.returncode, {row.steps for row in report.parameters}) == (0, {3})


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("trainer", ["child", "parent"])
def test_at_the_limit_no_process_saves(diagnose, tmp_path, method, trainer):
    lines = f"""
    def guarded(action, *arguments):
        signal.signal(signal.SIGTERM, lambda *_: open("saved", "w"))
        try:
            action(*arguments)
        finally:
            open("saved", "w")
    def train():
        loader = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
        work(False, 10**9)
    def idle(ready):
        ready.set()
        time.sleep(999)
    if __name__ == "__main__":
        context = multiprocessing.get_context("{method}")
        ready = context.Event()
        context.Process(target=guarded, args=[idle, ready]).start()
        ready.wait()
        child = context.Process(target=guarded, args=[train])
        guarded(train if "{trainer}" == "parent" else lambda: (child.start(), child.join()))
    """
    done, report = diagnose("pass", "--steps", 3, more=lines)
    assert (done.returncode, {row.steps for row in report.parameters}) == (0, {3})
    assert (report.gaps, (tmp_path / "saved").exists()) == ((), False)


def test_data_workers_stay_untraced(diagnose):
    loader = (
        "torch.utils.data.DataLoader([0], num_workers=1, multiprocessing_context=fork, "
        "collate_fn=lambda _: (torch._C._len_torch_function_stack(), work(True)))"
    )
    done, report = diagnose(f"work(False); print(*{loader})")
    assert (done.returncode, done.stdout.splitlines()[0], report.gaps) == (0, "(0, None)", ())


def test_a_killed_child_is_a_gap(diagnose):
    _, report = diagnose("work(0); fork.Process(target=lambda: os.kill(os.getpid(), 9)).start()")
    assert report.gaps == ("No report came from 1 child process: killed, or still running.",)


def test_sigterm_for_the_parent_brings_in_its_childrens_reports(diagnose):
    child = "lambda: (work(True), os.kill(os.getppid(), 15), time.sleep(60))"
    done, report = diagnose(f"fork.Process(target={child}).start(); time.sleep(60)")
    assert (done.returncode, [each.kind for each in report.findings]) == (-15, ["graph-cut"])
