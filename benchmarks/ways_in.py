"""What each way of using graphscope costs, on a small model and on a deep one.

A command is compared with the same program without graphscope, start-up included. What is done with
a finished trace is compared with the traced steps that made it. All times are CPU times.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import graphscope

STEPS = 3
MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range({layers}))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh() / len(self.layers)
        return {{"loss": x.square().mean()}}

torch.manual_seed(0)
model, batches = Net(), torch.randn({steps}, 16, 32)
optimizer = torch.optim.Adam(model.parameters())

def test_training():
    for x in batches:
        optimizer.zero_grad()
        model(x)["loss"].backward()
        optimizer.step()
"""
LIGHTNING = """
import sys, lightning
from graphscope.integrations.lightning import GraphscopeCallback

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model

    def training_step(self, x):
        return self.model(x)

    def configure_optimizers(self):
        return optimizer

callbacks = [GraphscopeCallback() for _ in sys.argv[1:]]
trainer = lightning.Trainer(max_epochs=1, barebones=True, accelerator="cpu", callbacks=callbacks)
trainer.fit(Task(), torch.utils.data.DataLoader(batches, batch_size=None))
"""
TRANSFORMERS = """
import sys, transformers
from graphscope.integrations.transformers import GraphscopeCallback

callbacks = [GraphscopeCallback() for _ in sys.argv[1:]]
options = transformers.TrainingArguments(
    max_steps=len(batches), use_cpu=True, report_to=[], save_strategy="no"
)
rows = [{"x": x} for x in batches.flatten(0, 1)]
transformers.Trainer(model, options, train_dataset=rows, callbacks=callbacks).train()
"""
PYTEST = "-m pytest -q plain.py"
COMMANDS = {  # without graphscope, and with it
    "`graphscope run`": ("script.py", "-m graphscope run script.py"),
    "`pytest --graphscope`": (PYTEST, f"{PYTEST} --graphscope"),
    "The Lightning callback": ("fit.py", "fit.py traced"),
    "The transformers callback": ("train.py", "train.py traced"),
    "`graphscope diff`, which runs two programs": (
        "script.py",
        "-m graphscope diff script.py same.py",
    ),
}


def command_seconds(arguments, folder):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(
        [sys.executable, *arguments.split()], cwd=folder, check=True, capture_output=True
    )
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def timed(function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def traced(model, values=False):
    names = {}
    exec(compile(model.read_text(encoding="utf-8"), model, "exec"), names)
    start = time.process_time()
    with graphscope.trace(show=False, values=values) as trace:
        names["test_training"]()
    return time.process_time() - start, trace


def measure(layers, folder):
    """Yield each way's title, its seconds, and the seconds that it is compared with."""
    model = MODEL.format(layers=layers, steps=STEPS)
    endings = {"plain": "", "script": "test_training()", "same": "test_training()"}
    for name, ending in (endings | {"fit": LIGHTNING, "train": TRANSFORMERS}).items():
        (folder / f"{name}.py").write_text(model + ending, encoding="utf-8")
    for title, (bare, ours) in COMMANDS.items():
        yield title, command_seconds(ours, folder), command_seconds(bare, folder)

    _, warm = traced(folder / "plain.py")  # it pays for the imports
    graphscope.load(warm.save(folder / "report.json"))
    seconds, trace = traced(folder / "plain.py")
    yield "`t.save`", timed(trace.save, folder / "report.json")[0], seconds
    yield "`graphscope.load`", timed(graphscope.load, folder / "report.json")[0], seconds
    yield '`t.render("page.html")`', timed(trace.render, folder / "page.html")[0], seconds
    (seconds, first), (_, second) = (traced(folder / "plain.py", values=True) for _ in range(2))
    yield "`t.save`, with values", timed(first.save, folder / "report.json")[0], seconds
    yield "`load`, with values", timed(graphscope.load, folder / "report.json")[0], seconds
    yield "`graphscope.diff`", timed(graphscope.diff, first, second)[0], seconds


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        small, deep = (list(measure(layers, Path(folder))) for layers in (4, 1000))
    print("| Way in | 4 layers | 1,000 layers |\n|---|---|---|")
    for pair in zip(small, deep, strict=True):
        cells = (f"{seconds:.2f} s, {seconds / other:.2f}x |" for _, seconds, other in pair)
        print(f"| {pair[0][0]} |", *cells)


if __name__ == "__main__":
    main()
