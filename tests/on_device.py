"""`pytest --device NAME` runs the tests that compute with that device as torch's default.

The name "fake" stands for the device in `stand_in`. The tests that start a command, a browser or a
download are left out, because the default device does not reach them.
"""

import contextlib
import importlib
import re
import traceback
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent
PACKAGE = TESTS.parent / "graphscope"
CHOSEN = (
    "test_programs.py",
    "checks",
    "compare",
    "probe",
    "record/test_devices.py",
    "record/test_history.py",
    "record/test_keep.py",
    "record/test_stats.py",
    "report/test_graph.py",
    "report/test_intent.py",
    "report/test_names.py",
    "report/test_states.py",
)
_CPU_ONLY = re.compile(r"""["']cpu["']|save_on_cpu|from_numpy|\.numpy\(""")
_DEVICE_SIDE_ASSERT = re.compile(r"between 0 and|out of (bounds|range)|probability tensor")


class Plugin:
    def __init__(self, name):
        if name == "fake":
            importlib.import_module("stand_in")
        try:
            torch.zeros(1, device=name)
        except (AssertionError, RuntimeError) as error:
            raise pytest.UsageError(f"--device {name}: {error}") from None
        self.name = name

    def pytest_ignore_collect(self, collection_path):
        chosen = [TESTS / name for name in CHOSEN]
        if not any(
            collection_path.is_relative_to(p) or p.is_relative_to(collection_path) for p in chosen
        ):
            return True
        return None

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if "cli" not in item.fixturenames]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        """Skip a test whose own code needs a kernel that the stand-in lacks."""
        try:
            return (yield)
        except NotImplementedError as error:
            files = (Path(each.filename) for each in traceback.extract_tb(error.__traceback__))
            if self.name != "fake" or any(each.is_relative_to(PACKAGE) for each in files):
                raise
            pytest.skip(str(error).partition(". ")[0])

    @pytest.fixture(autouse=True)
    def default_device(self):
        torch.set_default_device(self.name)
        yield
        torch.set_default_device(None)


def skip_if_it_needs_the_cpu(*paths):
    """Skip a program that is written for the CPU, or that torch itself cannot run on the device."""
    sources = [path.read_text(encoding="utf-8") for path in paths]
    if named := _CPU_ONLY.search("".join(source.partition("\n")[2] for source in sources)):
        pytest.skip(f"the program needs the CPU ({named[0]})")

    def ending(device):
        namespace = {"__name__": "program", "__file__": str(paths[-1])}
        torch.manual_seed(0)
        try:
            with torch.device(device), torch.enable_grad(), contextlib.redirect_stdout(None):
                for path, source in zip(paths, sources):
                    exec(compile(source, path, "exec"), namespace)
        except Exception as error:
            return f"{type(error).__name__}: {error}"[:60]
        return None

    on_cpu = ending("cpu")
    if on_cpu and _DEVICE_SIDE_ASSERT.search(on_cpu):
        pytest.skip("on a device, this error ends every later call in the process")
    if (there := ending(torch.ones(1).device)) != on_cpu:
        pytest.skip(f"the program needs the CPU ({there})")
