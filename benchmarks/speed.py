"""Whole training steps, findings included: bare, in anomaly mode, and under graphscope.

The contenders take turns in one process, on one thread, in a new order in each round. Each ratio
is the median over the rounds. `--beside COMMIT` adds graphscope as it was at that commit.
`--device NAME` puts the models and the data on that device.
"""

import argparse
import contextlib
import functools
import importlib
import io
import random
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import warnings
from pathlib import Path

import torch
import workloads

import graphscope

SGD, ADAM = torch.optim.SGD, torch.optim.Adam
ROWS = {  # the title, the optimizer, the steps and the rounds
    "mlp": ("3-layer MLP, width 64, batch 32", ADAM, 100, 21),
    "gpt2": ("GPT-2, 4 layers of width 32, 4 x 16 tokens", ADAM, 30, 11),
    "tiny_operations": ("1,000 operations on 4-element tensors", SGD, 20, 15),
    "gru": ("`GRUCell(32, 64)`, 200 steps, batch 8", SGD, 3, 31),
    "transformer": ("4-layer transformer, width 256, 8 x 128 tokens", SGD, 3, 15),
    "resnet": ("4 residual blocks, 32 channels, 16 x 3 x 32 x 32", SGD, 3, 31),
    "distilgpt2": ("Pretrained distilgpt2, 2 x 64 tokens", SGD, 3, 5),
    "filled_data": ("Filling 20,000 elements one by one", SGD, 1, 3),
}
DEVICE_ROUNDS = 3  # at most, because time on a device is scarce
LONG_ROWS = {
    "mlp": ("3-layer MLP, width 64, batch 32", 2000, 9),
}


@contextlib.contextmanager
def anomaly():
    with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
        yield


@contextlib.contextmanager
def traced(**options):
    with graphscope.trace(show=False, **options) as trace:
        yield
    trace.assert_clean()


def swap_in(modules):
    """Return graphscope's modules as they were, with these in their place."""
    names = [name for name in sys.modules if name.partition(".")[0] == "graphscope"]
    taken = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(modules)
    return taken


def as_of(commit, folder):
    archive = subprocess.check_output(
        ["git", "archive", commit, "graphscope"], cwd=Path(__file__).parents[1]
    )
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    ours = swap_in({})
    sys.path.insert(0, folder)
    importlib.import_module("graphscope").trace  # noqa: B018
    sys.path.remove(folder)
    theirs = swap_in(ours)

    @contextlib.contextmanager
    def traced_then():
        ours = swap_in(theirs)
        try:
            with theirs["graphscope"].trace(show=False) as trace:
                yield
            trace.assert_clean()
        finally:
            theirs.update(swap_in(ours))

    return traced_then


def row(title, train, contenders, rounds):
    ways, results = [contextlib.nullcontext, *contenders], []
    if workloads.DEVICE.type != "cpu":
        rounds = min(rounds, DEVICE_ROUNDS)
    for _ in range(rounds + 1):
        seconds = {}
        for way in random.sample(ways, len(ways)):
            with contextlib.ExitStack() as block:
                start = time.perf_counter()
                block.enter_context(way())
                train()
            workloads.wait_for_device()
            seconds[way] = time.perf_counter() - start
        results.append([seconds[way] for way in ways])
    del results[0]  # it pays for imports
    bare = statistics.median(times[0] for times in results)
    ratios = (statistics.median(each[i] / each[0] for each in results) for i in range(1, len(ways)))
    print(f"| {title} | {bare * 1000:,.0f} ms |", *(f"{r:.2f}x |" for r in ratios), flush=True)


def main(names, beside, values, device, folder):
    if device == "fake":
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        importlib.import_module("stand_in")
    workloads.DEVICE = torch.device(device)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    contenders = {"Anomaly mode": anomaly, "graphscope": traced}
    contenders |= {"`values=True`": functools.partial(traced, values=True)} if values else {}
    contenders |= {beside: as_of(beside, folder)} if beside else {}
    print("| Workload | Bare |", *(f"{name} |" for name in contenders))
    print("|---" * (2 + len(contenders)) + "|")
    for name, (title, optimizer, steps, rounds) in ROWS.items():
        if not names or name in names:
            train = functools.partial(workloads.train, workloads.build(name), steps, optimizer)
            row(
                f"{title}, {steps} step{'s' * (steps > 1)} of {optimizer.__name__}",
                train,
                contenders.values(),
                rounds,
            )
    print("\n| A long run of Adam | Bare | `every=100` |\n|---|---|---|")
    for name, (title, steps, rounds) in LONG_ROWS.items():
        if not names or f"long-{name}" in names:
            workload = workloads.build(name)
            train = functools.partial(workloads.train, workload, steps, ADAM)
            row(f"{title}, {steps:,} steps", train, [functools.partial(traced, every=100)], rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of workloads, such as gru or long-mlp")
    parser.add_argument("--beside", metavar="COMMIT")
    parser.add_argument("--values", action="store_true", help="add a column for values=True")
    parser.add_argument("--device", default="cpu", help="such as cuda, or fake for the stand-in")
    with tempfile.TemporaryDirectory() as folder:
        main(**vars(parser.parse_args()), folder=folder)
