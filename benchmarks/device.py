"""What a trace adds on a device, counted on the stand-in that the tests use."""

import contextlib
import sys
from pathlib import Path

import torch
from torch import nn

import graphscope

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import stand_in

STEPS = 100


def counts(block, passes):
    """For each step, after the first twenty."""
    layers = (part for _ in range(8) for part in (nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)))
    model, x = nn.Sequential(*layers).to("fake"), torch.randn(4, 8).to("fake")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with block:
        for step in range(-20, STEPS):
            if step == 0:
                waits, launches = stand_in.syncs(), stand_in.launches()
            optimizer.zero_grad()
            for _ in range(passes):
                (model(x) - x).square().mean().backward()
            optimizer.step()
        return (stand_in.syncs() - waits) / STEPS, (stand_in.launches() - launches) / STEPS


def main():
    print("| A step, with 32 parameters | Waits added | Launches, bare | Launches added |")
    print("|---|---|---|---|")
    for title, passes, every in (
        ("One backward", 1, None),
        ("Four backward passes", 4, None),
        ("One backward, `every=100`", 1, 100),
    ):
        bare = counts(contextlib.nullcontext(), passes)
        traced = counts(graphscope.trace(show=False, every=every), passes)
        waits, launches = (ours - theirs for ours, theirs in zip(traced, bare, strict=True))
        print(f"| {title} | {waits:.2f} | {bare[1]:.0f} | {launches:.0f} |")


if __name__ == "__main__":
    main()
