"""What a step that repeats the one before costs, in each of its phases.

The last column has no graphscope in it. It makes only the calls into torch that an exact row of the
history needs, so it is the least that `every=` could cost.
"""

import contextlib
import functools
import itertools
import statistics
import time

import torch
import workloads
from torch.optim import optimizer as hooks

import graphscope
from graphscope._record.intercept import norms, samples

PHASES = ("`zero_grad`", "Forward", "Backward", "The optimizer's step")
STEPS, ROUNDS = 400, 7


@contextlib.contextmanager
def only_the_row(parameters):
    taken = []

    def before(*_):
        norms.norms([each.grad for each in parameters], are_plain=True)
        views = samples.views_of(parameters)
        taken[:] = views, samples.copies(views)

    def after(*_):
        views, befores = taken
        changes = samples.copies(views)
        torch._foreach_sub_(changes, befores)
        norms.norms([*befores, *changes], are_plain=True)

    with (
        hooks.register_optimizer_step_pre_hook(before),
        hooks.register_optimizer_step_post_hook(after),
    ):
        yield


def phases(workload):
    """Yield the microseconds that each phase takes, step by step."""
    parameters, compute_loss = workload
    optimizer = torch.optim.Adam(parameters, lr=1e-4)
    for _ in range(STEPS):
        times = [time.perf_counter()]
        optimizer.zero_grad()
        times.append(time.perf_counter())
        loss = compute_loss()
        times.append(time.perf_counter())
        loss.backward()
        times.append(time.perf_counter())
        optimizer.step()
        times.append(time.perf_counter())
        yield [(end - start) * 1e6 for start, end in itertools.pairwise(times)]


def main():
    torch.set_num_threads(1)
    workload = workloads.build("mlp")
    ways = {
        "Bare": contextlib.nullcontext,
        "graphscope": functools.partial(graphscope.trace, show=False),
        "`every=100`": functools.partial(graphscope.trace, show=False, every=100),
        "Only the row": functools.partial(only_the_row, workload[0]),
    }
    steps = {name: [] for name in ways}
    for _, (name, way) in itertools.product(range(ROUNDS), ways.items()):
        with way():
            steps[name] += phases(workload)
    bare, *others = ([*map(statistics.median, zip(*each, strict=True))] for each in steps.values())
    print("| Phase |", *(f"{name} |" for name in ways))
    print("|---" * (1 + len(ways)) + "|")
    for at, phase in enumerate(PHASES):
        added = (f"{round(each[at] - bare[at]):+} µs |" for each in others)
        print(f"| {phase} | {bare[at]:.0f} µs |", *added)
    ratios = (f"{sum(each) / sum(bare):.2f}x |" for each in others)
    print(f"| The whole step | {sum(bare):.0f} µs |", *ratios)


if __name__ == "__main__":
    main()
