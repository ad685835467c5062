"""Handing a diagnosis over: on the terminal, and in the files that were asked for."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from graphscope._api.diagnosis import Diagnosis
from graphscope._cli.misuse import MISUSE, MisuseError
from graphscope._render import formats
from graphscope._render.wording import printable
from graphscope._report.finding import is_alarm

if TYPE_CHECKING:
    pass


_SUFFIXES = {"svg": formats.SUFFIXES, "html": (".html",)}


def say(words: str) -> None:
    print(printable(words), file=sys.stderr, flush=True)


def output_paths(options: Namespace) -> dict[str, Path]:
    """Checked and made absolute now: the run may be long, and may change directory."""
    outputs = {}
    for flag in ("svg", "html", "json"):
        if (given := getattr(options, flag)) is None:
            continue
        outputs[flag] = path = Path(given).absolute()
        if "{rank}" not in str(path.parent) and not path.parent.is_dir():
            raise MisuseError(f"cannot write {given}: there is no folder {path.parent}")
        if path.suffix.lower() not in _SUFFIXES.get(flag, (path.suffix.lower(),)):
            raise MisuseError(
                f"--{flag} needs a name that ends in {' or '.join(_SUFFIXES[flag])}, not {given!r}"
            )
    return outputs


def deliver(diagnosis: Diagnosis, outputs: dict[str, Path], options: Namespace) -> int:
    status = int(any(map(is_alarm, diagnosis.findings)))
    remarks = []
    for flag, path in outputs.items():
        try:
            done = diagnosis.save(path) if flag == "json" else diagnosis.render(path, options.view)
            remarks.append(f"graphscope: wrote {done}")
        except OSError as error:
            remarks.append(f"graphscope: cannot write {path}: {error.strerror}")
            status = MISUSE
    diagnosis.show(notes=options.notes)
    for remark in remarks:
        say(remark)
    return status
