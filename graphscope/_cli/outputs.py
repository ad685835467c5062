"""Handing a diagnosis over: on the terminal, and in the files that were asked for."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from graphscope._api.diagnosis import Loaded, path_for_rank
from graphscope._cli.misuse import MISUSE, MisuseError
from graphscope._render import formats, streams
from graphscope._report.names import printable
from graphscope._report.report import Report
from graphscope._report.storage import write_atomically
from graphscope.integrations import _ci

_SUFFIXES = {"svg": formats.SUFFIXES, "html": (".html",)}
_SOURCE = (".py", ".pyw", ".ipynb")
_NO_REPORT = Report((), (), (), 0, False)


def say(words: str) -> None:
    print(printable(words), file=sys.stderr, flush=True)


def output_paths(
    options: Namespace, inputs: Iterable[str], report: Report = _NO_REPORT
) -> dict[str, Path]:
    """The paths are checked and made absolute now, as a run may be long, and change directory."""
    outputs = {}
    taken = {_identity(name): f"the input {name}" for name in inputs if os.path.isfile(name)}
    for flag in ("svg", "html", "json", "sarif"):
        if (given := getattr(options, flag)) is None:
            continue
        outputs[flag] = path = Path(given).absolute()
        if "{rank}" not in str(path.parent) and not path.parent.is_dir():
            raise MisuseError(f"cannot write {given}: there is no folder {path.parent}")
        if path.suffix.lower() not in _SUFFIXES.get(flag, (path.suffix.lower(),)):
            raise MisuseError(
                f"--{flag} needs a name that ends in {' or '.join(_SUFFIXES[flag])}, not {given!r}"
            )
        target = path_for_rank(path, report)
        if target.is_file() and target.resolve().suffix in _SOURCE:
            taken.setdefault(_identity(target), f"the source file {target.resolve().name}")
        if other := taken.get(_identity(target)):
            raise MisuseError(f"--{flag} {given} would overwrite {other}")
        taken[_identity(target)] = f"what --{flag} writes"
    return outputs


def _identity(path: str | Path) -> object:
    """The same for every name of one file, links included."""
    if not os.path.exists(path):
        return os.path.realpath(path)
    status = os.stat(path)
    return status.st_dev, status.st_ino


def deliver(report: Report, outputs: dict[str, Path], options: Namespace) -> int:
    report = replace(report, way_in="shell")
    diagnosis, status = Loaded(report), report.exit_status
    remarks = []
    for flag, path in outputs.items():
        try:
            remarks.append(f"graphscope: wrote {_write(report, flag, path, options)}")
        except OSError as error:
            remarks.append(f"graphscope: cannot write {path}: {error.strerror}")
            status = MISUSE
    diagnosis.show(notes=options.notes)
    if not _answer(diagnosis, options):
        status = status or MISUSE
    for line in _ci.github_annotations(report):
        streams.write(f"{line}\n")
    for remark in remarks:
        say(remark)
    return status


def _answer(diagnosis: Loaded, options: Namespace) -> bool:
    """Print what `--table` and `--why` ask for, and return whether every name was known."""
    are_known = True
    for table in options.table:
        streams.write(f"\n{getattr(diagnosis, table)}\n")
    for name in options.why:
        try:
            streams.write(f"\n{diagnosis.why(name)}\n")
        except ValueError as error:
            streams.write(f"graphscope: --why: {error}\n", errors=True)
            are_known = False
    return are_known


def _write(report: Report, flag: str, path: Path, options: Namespace) -> Path:
    if flag == "json":
        return Loaded(report).save(path)
    if flag != "sarif":
        return Loaded(report).render(path, options.view)
    target = path_for_rank(path, report)
    write_atomically(target, _ci.sarif(report, notes=options.notes).encode())
    return target
