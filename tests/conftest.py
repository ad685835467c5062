import contextlib
import os
import subprocess
import sys
import textwrap
import types
from dataclasses import dataclass
from pathlib import Path

import messages
import on_device
import pytest
import torch

import graphscope
from graphscope._record.intercept import compat

os.environ["GRAPHSCOPE_STRICT"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

IMPORTS = (
    "import copy, math, threading, numpy as np, torch, torch.nn.functional as F; "
    "from torch import nn; from torch.utils.checkpoint import checkpoint"
)


@dataclass
class Run:
    """A program that has run. Lines that end in `# <-` are the ones to blame."""

    trace: object
    error: BaseException | None
    names: dict
    path: Path

    @property
    def alarms(self):
        return [finding for finding in self.trace.findings if finding.severity != "note"]

    @property
    def notes(self):
        return [finding for finding in self.trace.findings if finding.severity == "note"]

    def assert_quiet(self):
        assert self.error is None
        assert not self.alarms, str(self.trace)

    def assert_blames(self, *kinds):
        lines = self.path.read_text(encoding="utf-8").splitlines()
        marked = [number for number, line in enumerate(lines, 1) if line.endswith("# <-")]
        found = [(finding.kind, finding.location.line) for finding in self.alarms]
        assert found == list(zip(kinds, marked, strict=True)), f"{self.error!r}\n{self.trace}"
        assert Path(self.alarms[0].location.file) == self.path
        return self.alarms[0]


def pytest_addoption(parser):
    parser.addoption("--all-messages", action="store_true", help="fail on a stale snapshot")
    parser.addoption("--update-messages", action="store_true", help="write the snapshots afresh")
    parser.addoption("--device", help="run the tests that compute on this device, such as cuda")


def pytest_configure(config):
    is_whole = config.getoption("all_messages") or config.getoption("update_messages")
    if is_whole and not hasattr(config, "workerinput"):
        config.pluginmanager.register(messages.Tally())
    if name := config.getoption("device"):
        config.pluginmanager.register(on_device.Plugin(name))


def pytest_itemcollected(item):
    if "cli" in item.fixturenames:
        item.add_marker("slow")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    yield
    torch.set_grad_enabled(True)


@pytest.fixture
def script(tmp_path):
    """Write a program to a file, under the usual imports."""
    written = []

    def write(*parts, name=None):
        path = tmp_path / (name or ("train.py" if not written else f"train{len(written)}.py"))
        written.append(path)
        body = "\n".join(textwrap.dedent(part).strip("\n") for part in parts)
        path.write_text(f"{IMPORTS}\n{body}\n", encoding="utf-8")
        return path

    return write


@pytest.fixture
def run(script, monkeypatch, request):
    """Run a program under a trace. `before` is run first, outside it."""

    def run_(*parts, before=None, traced=True, **options):
        module = types.ModuleType("program")
        monkeypatch.setitem(sys.modules, "program", module)
        paths = [script(before, name="setup.py")] if before else []
        paths.append(path := script(*parts))
        if device := request.config.getoption("device"):
            on_device.skip_if_it_needs_the_cpu(*paths)
        *setup, code = (compile(each.read_text(encoding="utf-8"), each, "exec") for each in paths)
        torch.manual_seed(0)
        for each in setup:
            exec(each, vars(module))
        module.__file__ = str(path)
        trace, error = graphscope.trace(**{"show": False, **options}), None
        try:
            with trace if traced else contextlib.nullcontext():
                exec(code, vars(module))
        except Exception as raised:
            error = raised
        is_of_a_check = request.path.parent.name == "checks" or request.path.name == "test_docs.py"
        # An older torch shows less, and a device has other kernels, so the words differ.
        if is_of_a_check and compat.CAN_PACK and not device:
            for finding in trace.findings:
                messages.compare(finding, request)
        return Run(trace, error, vars(module), path)

    return run_


@pytest.fixture
def cli(tmp_path):
    """Run the real command in the test's folder."""

    def run_(*words, flags=(), **options):
        command = [sys.executable, *flags, "-m", "graphscope", *map(str, words)]
        settings = {"cwd": tmp_path, "capture_output": True, "encoding": "utf-8", **options}
        return subprocess.run(command, check=False, **settings)

    return run_
