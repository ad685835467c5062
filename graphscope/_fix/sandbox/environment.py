"""The environment variables of a trial, and the caches that it may write to."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

# A tracker that cannot connect would retry for minutes, or end the program.
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",  # for `comet_ml.start()`
    "COMET_AUTO_LOG_DISABLE": "1",  # for `comet_ml.Experiment()`
}


def variables(scratch: Path, confined: bool) -> dict[str, str]:
    search_path = filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")])
    offline = {
        "PYTHONPATH": os.pathsep.join(search_path),  # for sitecustomize.py
        "HF_HUB_OFFLINE": "1",  # so that a model loads from the cache without asking the hub first
        "HF_DATASETS_OFFLINE": "1",
    }
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),  # TMPDIR is emptied for each trial
        **os.environ,
        **_TRACKERS_OFF,
        **(offline if confined else {}),
        "MLFLOW_TRACKING_URI": f"sqlite:///{scratch / 'run' / 'mlflow.db'}",
        "TMPDIR": str(scratch / "run" / "tmp"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONIOENCODING": "utf-8",
    }


@contextlib.contextmanager
def caches(project: list[Path]) -> Iterator[list[str]]:
    """The caches of torch, Triton and Hugging Face, other than any that holds the user's files.

    Their libraries write a file from Python and read it from compiled code, so they cannot be
    redirected. Landlock needs each folder to exist: one that was made for it goes again if unused.
    """
    own = [*project, Path.home().resolve(), Path(tempfile.gettempdir()).resolve()]
    folders = [each for each in _cache_folders() if not any(p.is_relative_to(each) for p in own)]
    missing = sorted({p for each in folders for p in (each, *each.parents) if not p.exists()})
    for folder in missing:
        with contextlib.suppress(OSError):
            folder.mkdir()
    try:
        yield list(map(str, folders))
    finally:
        for folder in reversed(missing):
            with contextlib.suppress(OSError):
                folder.rmdir()


def _cache_folders() -> list[Path]:
    base = _folder("XDG_CACHE_HOME", Path.home() / ".cache")
    torch, hub = _folder("TORCH_HOME", base / "torch"), _folder("HF_HOME", base / "huggingface")
    inductor = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    return [
        (torch / "hub").resolve(),
        *([Path(inductor).resolve()] if inductor else []),
        _folder("TORCH_EXTENSIONS_DIR", base / "torch_extensions"),
        _folder("TRITON_CACHE_DIR", _folder("TRITON_HOME", Path.home()) / ".triton" / "cache"),
        *(
            _folder(f"HF_{part.upper()}_CACHE", hub / part)
            for part in ("hub", "datasets", "modules")
        ),
    ]


def _folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().resolve()
