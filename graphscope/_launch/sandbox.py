"""Starting processes that see the user's files, and whose own writes go to a scratch folder."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from graphscope._launch import caches, confine, usage
from graphscope._launch.overlay import Overlay
from graphscope._launch.startup import sitecustomize

# A tracker would record a run that exists only to be compared. Without the network it would retry
# for minutes, or end the program.
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",  # for `comet_ml.start()`
    "COMET_AUTO_LOG_DISABLE": "1",  # for `comet_ml.Experiment()`
}
# With these, a model loads from the cache without asking the hub first.
_HUB_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}


class Sandbox:
    """A scratch folder and the processes that write to it. `sandbox()` makes one.

    Two layers keep the user's files safe. In each Python process, `redirect` sends writes to the
    scratch folder. If the sandbox is `confined`, Linux also refuses every other write.
    """

    def __init__(self, scratch: Path, shared: caches.Caches, confined: bool, network: bool) -> None:
        self.scratch = scratch
        self.run_folder = scratch / "run"  # emptied before each run
        # A short name, because torch makes sockets here, and a socket's path holds only 104 bytes.
        self._temporary = scratch / "t"
        self.watched: list[str] = []  # real paths, of the files whose use is to be recorded
        self._caches = shared
        self._confined = confined
        self._network = network or not confined
        self._writable = [str(scratch), *shared.writable]

    def reset(self) -> Overlay:
        """Forget what the last run wrote. The result is the next run's view of the files."""
        for folder in (self.run_folder, self._temporary):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(exist_ok=True)
        return Overlay(str(self.run_folder), self._writable)

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        """Start a Python process. `options` are those of `subprocess.Popen`."""
        settings = self.scratch / "settings.json"
        content = {
            "folder": str(self.run_folder),
            "writable": self._writable,
            "watched": self.watched,
            "confined": self._confined,
            "network": self._network,
        }
        settings.write_text(json.dumps(content), encoding="utf-8")
        if self._confined:
            options["preexec_fn"] = functools.partial(
                confine.confine, self._writable, network=self._network
            )
        variables = self._variables() | {sitecustomize.SETTINGS_VARIABLE: str(settings)}
        return subprocess.Popen(command, env=variables, **options)

    def usage(self) -> usage.Usage:
        """What the last run did with the watched files."""
        return usage.read(str(self.run_folder), self.watched)

    def _variables(self) -> dict[str, str]:
        startup = os.path.dirname(sitecustomize.__file__)
        search_path = filter(None, [startup, os.environ.get("PYTHONPATH")])
        return {
            **os.environ,
            **self._caches.variables,
            **_TRACKERS_OFF,
            **({} if self._network else _HUB_OFFLINE),
            "MLFLOW_TRACKING_URI": f"sqlite:///{self.run_folder / 'mlflow.db'}",
            "TMPDIR": str(self._temporary),
            "PYTHONPATH": os.pathsep.join(search_path),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONHASHSEED": "0",
            "PYTHONIOENCODING": "utf-8",
        }


@contextlib.contextmanager
def sandbox(*, confined: bool, network: bool) -> Iterator[Sandbox]:
    """Only a confined sandbox can refuse the network."""
    with (
        _unwinding_on_signals(),
        tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True) as name,
    ):
        scratch = Path(name).resolve()
        with caches.prepared(scratch / "caches") as shared:
            yield Sandbox(scratch, shared, confined, network)


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Otherwise SIGTERM would leave the scratch folder behind, and the run going."""
    with contextlib.ExitStack() as undo:
        for number in (
            signal.Signals if threading.current_thread() is threading.main_thread() else ()
        ):
            if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                undo.callback(signal.signal, number, signal.SIG_DFL)
        yield
