"""Installed away from the checkout, with no `dot` on PATH, it diagnoses and draws."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


def call(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False, **options)
    assert done.returncode == status, done.stderr
    return done


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_works(route, tmp_path):
    pytest.importorskip("pip")
    pip, source, site = (
        [sys.executable, "-m", "pip"],
        tmp_path / "source",
        tmp_path / "site-packages",
    )
    shutil.copytree(
        ROOT / "graphscope", source / "graphscope", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        call(*pip, "wheel", "--no-deps", "-w", tmp_path, source)
        (target,) = tmp_path.glob("torch_graphscope-*.whl")
    else:
        for words in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            call(
                "git",
                "-c",
                "user.name=test",
                "-c",
                "user.email=test@example.com",
                *words,
                cwd=source,
            )
        target = f"git+{source.as_uri()}"
    call(*pip, "install", "--no-deps", "--target", site, target)
    shutil.copy(ROOT / "examples" / "frozen_encoder.py", tmp_path)

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "PATH": ""}}
    where = call(sys.executable, "-c", "import graphscope; print(graphscope.__file__)", **options)
    assert where.stdout.startswith(str(site))
    assert (site / "graphscope" / "py.typed").exists()
    words = ["run", "--html", "page.html", "frozen_encoder.py"]
    done = call(site / "bin" / "graphscope", *words, status=1, **options)
    assert "frozen_encoder.py:19 in Classifier.forward" in done.stdout
    assert "cut by .detach()" in (tmp_path / "graph.svg").read_text(encoding="utf-8")
    looking = (ROOT / "README.md").read_text(encoding="utf-8").split("```python\n")[2]
    setup = "from frozen_encoder import *; criterion = nn.CrossEntropyLoss()\n"
    done = call(sys.executable, "-c", setup + looking.partition("```")[0], **options)
    assert "output of" in done.stdout
    programs = ["frozen_encoder.py"] * 2
    assert (
        "the runs agree" in call(site / "bin" / "graphscope", "diff", *programs, **options).stdout
    )
    assert "function drawBox" in (tmp_path / "page.html").read_text(encoding="utf-8")
