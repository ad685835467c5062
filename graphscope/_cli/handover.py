"""What `graphscope diff` and the processes that it runs hand to each other, through a folder."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from graphscope._api.diagnosis import read_report
from graphscope._report import storage
from graphscope._report.report import Report

_GRACE_SECONDS = 30


@dataclass(frozen=True)
class Handover:
    """One run of one side. `diff` describes it to `run` with `flags`."""

    folder: Path
    is_perturbed: bool  # whether the weights are to be changed by one rounding

    def flags(self) -> list[str]:
        return ["--for-diff", str(self.folder), *["--perturbed"] * self.is_perturbed]

    def leave(self, reports: Sequence[Report]) -> None:
        """The reports are not masked, because `diff` shows their source lines in the terminal."""
        for number, report in enumerate(reports):
            path = self.folder / f"{os.getpid()}-{number}.json"
            storage.write_atomically(path, storage.dumps(report).encode())

    def wait_for_other_ranks(self) -> None:
        """A rank that is still in the last step's collective would fail if this one left."""
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        deadline = time.monotonic() + _GRACE_SECONDS
        while len(list(self.folder.glob("*.json"))) < ranks and time.monotonic() < deadline:
            time.sleep(0.05)

    def reports(self) -> list[Report]:
        return list(map(read_report, self.folder.glob("*.json")))
