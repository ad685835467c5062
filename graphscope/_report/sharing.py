"""A report as it goes into a file, which may be attached to a bug report or a CI run."""

from __future__ import annotations

import functools
import linecache
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from graphscope._facts.masking import MASK, blanked, masked, masked_alone, without_addresses
from graphscope._report.finding import NOT_CODE, Location
from graphscope._report.report import Report, TermRow
from graphscope._report.rewriting import Rewriter

# Source that a sentence quotes. A backtick inside one of its strings does not end it.
_CODE = re.compile(r"""`((?:"[^"]*"|'[^']*'|[^`])*)(`|\Z)""")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
# A report may have been written by another user, or on another system.
_ANY_HOME = re.compile(
    r"(?<![\w.~/])(?:/root|/home/[^/\s]+|(?:[A-Za-z]:)?[/\\]Users[/\\][^/\\]+)(?=[/\\])"
)
_QUOTED_ERROR = re.compile(
    r"(?:ended with |raise[sd]:? |itself failed while [^(]*\()(?P<text>(?P<kind>\w+): .*?)"
    r"(?:, which no finding explains\.|\)\. Your program was not affected.*)?\Z",
    re.DOTALL,
)


def shareable(report: Report) -> Report:
    """The report without absolute paths, and with the text that may hold a secret masked."""
    cleaner = _Cleaner(report.foreign_errors)
    # The report keeps the graphs that it has built, so several files need them built only once.
    built = replace(report, draw=lambda: report.graph, record=lambda: report.first_steps)
    cleaned: Report = cleaner.rewrite(
        replace(built, edits={}, hints={}, kinds={}, foreign_errors={})
    )
    # An edit with masked text could not be applied, so it is left out.
    edits = {
        number: diff
        for number, diff in report.edits.items()
        if cleaner.hides_nothing_in(report.findings[number].location, diff)
    }
    return replace(cleaned, edits=edits, kinds=report.kinds)


def quoted_errors(sentences: Iterable[str]) -> dict[str, str]:
    """`Report.foreign_errors` for a file that does not say whose exceptions it quotes."""
    quotes = filter(None, map(_QUOTED_ERROR.search, sentences))
    return {each["text"]: each["kind"] for each in quotes}


def portable_path(file: str) -> str:
    """Relative to `site-packages`, to the working folder or to `~`; or else only the name."""
    path = Path(file)
    if not (PureWindowsPath(file).root or path.is_absolute()):
        return file
    if _INSTALLED.match(file):
        return "site-packages/" + _INSTALLED.sub("", file).replace("\\", "/")
    here, home = Path.cwd(), Path.home().resolve()
    # From `/` or `/home`, a relative path would still spell the user's name.
    if path.is_relative_to(here) and here not in home.parents:
        return path.relative_to(here).as_posix()
    if (from_home := _without_homes(file, _homes())).startswith("~"):
        return from_home.replace("\\", "/")
    if path.anchor == here.anchor:
        return Path(os.path.relpath(path)).as_posix()
    return PureWindowsPath(file).name


def _homes() -> list[str]:
    return [f"{home}{os.sep}" for home in (Path.home(), Path.home().resolve()) if home.name]


def _without_homes(text: str, homes: list[str]) -> str:
    for home in homes:
        text = text.replace(home, f"~{os.sep}")
    return _ANY_HOME.sub("~", text)


class _Cleaner(Rewriter):
    """Masks the text in all the parts of one report."""

    def __init__(self, foreign_errors: dict[str, str]) -> None:
        self._errors = sorted(foreign_errors.items(), reverse=True)  # one may begin with another
        self._cleaned_sentences = functools.cache(self._clean_sentence)
        self._path = functools.cache(portable_path)
        self._homes = _homes()
        self._lines = functools.cache(_masked_lines)

    def fields(self, part: object) -> dict[str, Any]:
        """The fields that are source code or paths, and not sentences, cleaned."""
        if isinstance(part, Location):
            # A configuration file needs no quotes around a secret, so none of its text stays.
            is_code = part.function != NOT_CODE
            source = self._line(part, part.source) if is_code else blanked(part.source)
            return {"file": self._path(part.file), "source": source}
        if isinstance(part, TermRow):
            return {"name": masked(part.name)}
        variable = getattr(part, "variable", None)
        return {"variable": masked(variable)} if variable else {}

    def hides_nothing_in(self, blamed: Location | None, diff: str) -> bool:
        """Each line of `diff` is one character and then source."""
        lines = (line[1:] for line in diff.split("\n"))
        return all(self._line(blamed, line) == line == masked_alone(line) for line in lines)

    def text(self, text: str) -> str:
        cleaned = self._cleaned_sentences(text)
        return text if cleaned == text else cleaned

    def _clean_sentence(self, text: str) -> str:
        for quoted, kind in self._errors:
            text = text.replace(quoted, kind)
        text = without_addresses(_without_homes(text, self._homes))
        return _CODE.sub(lambda code: f"`{masked(code[1])}{code[2]}", text)

    def _line(self, place: Location | None, text: str) -> str:
        hidden = self._lines(place.file).get(text.strip()) if place else None
        return text.replace(text.strip(), hidden, 1) if hidden else masked_alone(text)


def _masked_lines(file: str) -> dict[str, str]:
    """Only the whole file shows that a line is inside a long string, or inside a call of torch."""
    # A loaded report may name anything, such as a pipe.
    is_source = file in linecache.cache or (file.endswith(".py") and os.path.isfile(file))
    whole = "".join(linecache.getlines(file)) if is_source else ""
    pairs = zip(whole.split("\n"), masked(whole).split("\n"), strict=True)
    # Of equal lines, the one that is masked most comes last, and stays.
    return {a.strip(): b.strip() for a, b in sorted(pairs, key=lambda pair: pair[1].count(MASK))}
