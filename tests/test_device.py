"""Runs the tests in device/, in a process of their own.

Registering the stand-in device changes torch for good: `torch.accelerator`, `pin_memory`, and a
fork after its backward thread has started. `pytest tests/device` runs them directly.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not shutil.which("g++"), reason="the stand-in device is built with g++")
def test_on_a_device_that_is_not_the_cpu():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("device")]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stdout + done.stderr
