"""Memory and scaling. Each measurement has a process of its own, so that peaks do not mix."""

import contextlib
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import workloads
from torch import nn

import graphscope


def layers(count):
    return (
        f"m, x = nn.ModuleList(nn.Linear(2, 2) for _ in range({count} + 1)), torch.ones(2)\n"
        "o, y = torch.optim.SGD(m.parameters(), lr=0.1), m[-1](x).sum()\n"
    )


def lines(text, count):
    return "".join(text.format(number) + "\n" for number in range(count))


STEP = "y.backward()\no.step()\n"
# Each with its usual size, and its text.
PROGRAMS = {
    "operations in a chain": (20_000, "workloads.train(workloads.tiny_operations({}), 1)".format),
    "parameters": (1_000, "workloads.train(workloads.many_parameters({}), 1)".format),
    "idle layers": (500, lambda n: layers(n) + STEP),
    "findings": (30, lambda n: layers(n) + lines("y = y * m[{}](x).sum().detach()", n) + STEP),
    "`.item()` lines": (100, lambda n: layers(0) + lines("v{} = y.item(); z = x * 0.5", n) + STEP),
    "functions that never run": (
        300,
        lambda n: (
            lines("def f{}(a): return a.item() + 1", n)
            + layers(0)
            + "y = y + torch.tensor(y.item() * 2)\n"
            + STEP
        ),
    ),
    "optimizers": (
        200,
        lambda n: (
            f"m = nn.ModuleList(nn.Linear(2, 2) for _ in range({n}))\n"
            "os = [torch.optim.SGD(each.parameters(), lr=0.1) for each in m]\n"
            "torch.stack([each(torch.ones(2)) for each in m]).sum().backward()\n"
            "for o in os: o.step()\n"
        ),
    ),
}


def resident():
    """MiB in use now. Linux only."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def peak(workload, options=None):
    with contextlib.nullcontext() if options is None else graphscope.trace(show=False, **options):
        workloads.train(workload(), 3)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def long_run(fault, values=False):
    """Growth from step 500 to step 5,000, and what was found."""
    encoder, head = nn.Linear(8, 8), nn.Linear(8, 1)
    optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()])
    with graphscope.trace(show=False, values=values) as trace:
        for step in range(1, 5001):
            hidden = encoder(torch.randn(4, 8, requires_grad=True)).tanh()
            if fault == "from the start":
                hidden = hidden.detach()
            if fault == "at step 4,000" and step >= 4000:
                hidden.data.mul_(2)
            optimizer.zero_grad()
            loss = head(hidden).square().mean()
            loss.backward()
            optimizer.step()
            loss.item()
            if step == 500:
                before = resident()
        growth = resident() - before
    return growth, [finding.kind for finding in trace.findings]


def evaluation():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    with graphscope.trace(show=False), torch.no_grad():
        for batch in range(1, 100_001):
            model(torch.randn(4, 8)).argmax(1).sum().item()
            if batch == 10_000:
                before = resident()
        return resident() - before


def varying(what):
    """Growth from step 500 to step 5,000, when no two steps are alike."""
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with graphscope.trace(show=False):
        for step in range(1, 5001):
            rows = step if what == "input shapes" else 4
            y = model(torch.ones(rows, 4, requires_grad=True))
            optimizer.zero_grad()
            (eval("(y * y).mean()") if what == "`eval`" else (y * y).mean()).backward()
            optimizer.step()
            if step == 500:
                before = resident()
        return resident() - before


def traced_seconds(noun, size):
    """One program: traced, analysed and freed."""
    with tempfile.TemporaryDirectory() as folder:
        for name, count in (("first.py", 4), ("timed.py", size)):  # the first pays for imports
            path = Path(folder, name)
            path.write_text(PROGRAMS[noun][1](count), encoding="utf-8")
            code = compile(path.read_text(encoding="utf-8"), path, "exec")
            start = time.process_time()
            with graphscope.trace(show=False):
                exec(code, {"torch": torch, "nn": nn, "workloads": workloads})
        return time.process_time() - start


def diff_seconds(operations):
    """Two chains whose results are all different, and which part at their end."""

    def traced(factor):
        torch.manual_seed(0)
        weight, data = nn.Parameter(torch.rand(32)), torch.randn(operations // 4, 32)
        with graphscope.trace(show=False, values=True) as trace:
            x = weight
            for row in data:
                x = torch.tanh(x * weight + row)
            (x * factor).square().sum().backward()
        return trace

    runs, start = (traced(1), traced(2)), time.process_time()
    assert graphscope.diff(*runs).verdict == "problems"
    return time.process_time() - start


def refusal_seconds(megabytes):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        path.write_text('{"findings": [' + "[0], " * (megabytes * 200_000), encoding="utf-8")
        load, start = graphscope.load, time.process_time()
        with contextlib.suppress(ValueError):
            load(path)
        return time.process_time() - start


def apart(function, *arguments):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    # Without this, glibc's moving threshold makes peaks differ by a tenth from run to run.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"
    print("| Measure | Result |\n|---|---|")
    for title, workload, options in (
        ("on the transformer", workloads.transformer, {}),
        ("on the transformer, `values=True`", workloads.transformer, {"values": True}),
        ("with 400 MB of logits, `probe=True`", workloads.large_logits, {"probe": True}),
    ):
        ratio = apart(peak, workload, options) / apart(peak, workload)
        print(f"| Peak memory {title} | {ratio:.2f}x bare |")
    for fault in (None, "from the start", "at step 4,000"):
        growth, kinds = apart(long_run, fault)
        state = f"broken {fault}" if fault else "healthy"
        found = ", ".join(kinds) or "nothing"
        print(f"| Growth from step 500 to 5,000, {state} | {growth:.1f} MiB; found {found} |")
    growth, _ = apart(long_run, None, True)
    print(f"| Growth from step 500 to 5,000, `values=True` | {growth:.1f} MiB |")
    print(f"| Growth from batch 10,000 to 100,000, no backward | {apart(evaluation):.1f} MiB |")
    for what in ("`eval`", "input shapes"):
        print(
            f"| Growth from step 500 to 5,000, with new {what} | {apart(varying, what):.1f} MiB |"
        )
    for noun, (size, _) in PROGRAMS.items():
        small, large = (apart(traced_seconds, noun, n) for n in (size, 10 * size))
        print(
            f"| {10 * size:,} {noun} | {large:.1f} s, {large / small:.0f}x the time of {size:,} |"
        )
    small, large = (apart(diff_seconds, n) for n in (2_000, 20_000))
    print(
        f"| `diff` of 20,000 operations | {large:.1f} s, {large / small:.0f}x the time of 2,000 |"
    )
    small, large = (apart(refusal_seconds, n) for n in (6, 60))
    print(
        f"| Refusing a malformed 60 MB report | {large:.1f} s, {large / small:.0f}x that of 6 MB |"
    )


if __name__ == "__main__":
    main()
