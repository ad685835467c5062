"""Write the sample of the current format, from the example. A released format's is never redone."""

import contextlib
import runpy
import shutil
import tempfile
from pathlib import Path

import graphscope
from graphscope._report import migrations

HERE = Path(__file__).resolve().parent
EXAMPLE = HERE.parents[2] / "examples" / "frozen_encoder.py"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with graphscope.trace(show=False, values=True) as trace:
            runpy.run_path(shutil.copy(EXAMPLE, folder), run_name="__main__")
        trace.save(HERE / f"{migrations.FORMAT}.json")
