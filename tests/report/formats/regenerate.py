"""Write the sample of the current format, from the example. A released format's is never redone."""

import runpy
from pathlib import Path

import graphscope
from graphscope._report import migrations

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[2] / "examples"

if __name__ == "__main__":
    with graphscope.trace(show=False) as trace:
        runpy.run_path(str(EXAMPLES / "frozen_encoder.py"), run_name="__main__")
    path = trace.save(HERE / f"{migrations.FORMAT}.json")
    path.write_text(path.read_text(encoding="utf-8").replace(f"{EXAMPLES}/", ""), encoding="utf-8")
