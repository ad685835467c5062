"""`pytest --device NAME` runs the tests that compute with that device as torch's default.

The name "fake" stands for the device in `stand_in`. The tests that start a command, a browser or a
download are left out, because the default device does not reach them.
"""

import importlib
import sys
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent
CHOSEN = (
    "test_programs.py",
    "checks",
    "comparing",
    "looking",
    "probing",
    "recorder/test_devices.py",
)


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

    @pytest.fixture(autouse=True)
    def default_device(self):
        torch.set_default_device(self.name)
        yield
        torch.set_default_device(None)


def skip_if_it_needs_the_cpu(*codes):
    """Skip a program that ends in another way on the device than on the CPU, even untraced.

    Such a program calls `.numpy()`, for example, or needs a kernel that the device lacks.
    """

    def ending(device):
        namespace = {"__name__": "program", "__file__": sys.modules["program"].__file__}
        torch.manual_seed(0)
        try:
            with torch.device(device), torch.enable_grad():
                for code in codes:
                    exec(code, namespace)
        except Exception as error:
            return f"{type(error).__name__}: {error}"[:60]
        return None

    if (there := ending(torch.get_default_device())) != ending("cpu"):
        pytest.skip(f"the program needs the CPU ({there})")
