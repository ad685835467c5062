"""A report as it goes into a file, which may be attached to a bug report or a CI run."""

from __future__ import annotations

import dataclasses
import functools
import keyword
import linecache
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from graphscope._facts.stats import Stats
from graphscope._report.finding import Location
from graphscope._report.report import Report, TermRow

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
    """Without source's strings and comments, absolute paths, or the text of foreign exceptions."""
    cleaner = _Cleaner(report.foreign_errors)
    cleaned: Report = cleaner.clean(
        replace(report, edits={}, hints={}, kinds={}, foreign_errors={})
    )
    edits = {
        number: hidden
        for number, diff in report.edits.items()
        if (hidden := cleaner.diff(report.findings[number].location, diff))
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
    if (from_home := _without_homes(file)).startswith("~"):
        return from_home.replace("\\", "/")
    if path.anchor == here.anchor:
        return Path(os.path.relpath(path)).as_posix()
    return PureWindowsPath(file).name


def _without_homes(text: str) -> str:
    for home in (Path.home(), Path.home().resolve()):
        if home.name:
            text = text.replace(f"{home}{os.sep}", f"~{os.sep}")
    return _ANY_HOME.sub("~", text)


class _Cleaner:
    """Cleans the parts of one report. It walks all of them, so that a new field cannot leak."""

    def __init__(self, foreign_errors: dict[str, str]) -> None:
        self._errors = sorted(foreign_errors.items(), reverse=True)  # one may begin with another
        self._sentence = functools.cache(self._clean_sentence)
        self._lines = functools.cache(_masked_lines)

    def clean(self, value: Any) -> Any:
        if type(value) is str:
            return self._sentence(value)
        if isinstance(value, Stats):  # it has only numbers, and there may be very many
            return value
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self.clean, value))
        if isinstance(value, dict):
            return {key: self.clean(each) for key, each in value.items()}
        if callable(value):  # a part that is built only if someone looks at it
            return lambda: self.clean(value())
        if not dataclasses.is_dataclass(value) or isinstance(value, type):
            return value
        parts = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        return replace(value, **self.clean(parts) | self._source_in(value))

    def _source_in(self, part: object) -> dict[str, str]:
        """The fields that are no sentences, cleaned."""
        if isinstance(part, Location):
            return {"file": portable_path(part.file), "source": self._line(part, part.source)}
        if isinstance(part, TermRow):
            return {"name": masked(part.name)}
        variable = getattr(part, "variable", None)
        return {"variable": masked(variable)} if variable else {}

    def diff(self, blamed: Location | None, diff: str) -> str:
        """Each of its lines is one character and then source. Empty, if it cannot be masked."""
        lines = []
        for line in diff.split("\n"):
            hidden, alone = self._line(blamed, line[1:]), masked_alone(line[1:])
            if any(a == MASK != b for a, b in zip(hidden, alone, strict=True)):
                return ""  # it begins inside a string; so does its new form, which is in no file
            lines.append(line[:1] + hidden)
        return "\n".join(lines)

    def _clean_sentence(self, text: str) -> str:
        for quoted, kind in self._errors:
            text = text.replace(quoted, kind)
        return _CODE.sub(lambda code: f"`{masked(code[1])}{code[2]}", _without_homes(text))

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


# Blanking out the string literals and comments of source text, where secrets are written.
#
# `tokenize` would not do: the text may be one line of a longer statement, or a shortened
# expression.

MASK = "*"
_TOKEN = re.compile(
    r"""(?P<hash>\#)(?P<comment>.*)
      | (?P<opening>(?P<formats>(?<!\w)(?i:r?[ft]r?))?(?P<quote>'{3}|"{3}|'|"))
        (?P<string>(?:
            \\[\s\S]?
            # Since Python 3.12, a field of an f-string may hold the string's own quote.
          | (?(formats)(?:\{\{|\{(?:[^{}]|\{[^{}]*\})*\})|(?!))
          | [^\\]
        )*?)
        (?:(?P=quote)|\Z)
      | (?P<owner>(?<![\w.])[\w.]+|[)\]])?(?P<bracket>[(\[{])
      | [)\]}]""",
    re.VERBOSE,
)
_TORCH_CALL = re.compile(r"(torch|F|nn)(\.\w+)+|.*\.(to|type|scatter_reduce_?|index_reduce_?)")
_TAKES_ADDRESS = re.compile(r"load|save|file|hub|distributed|tensorboard|onnx|package")


def masked(text: str) -> str:
    """The same columns, with `*` in strings and comments. Keys and torch's own arguments stay.

    `batch["labels"]` and `F.mse_loss(..., reduction="sum")` are needed to understand a line.
    """
    keeps_strings = [False]  # for each open bracket

    def replacement(token: re.Match[str]) -> str:
        whole, owner = token[0], token["owner"] or ""
        if opening := token["opening"] or token["hash"]:
            if token["opening"] and keeps_strings[-1]:
                return whole
            inner = token["comment"] or token["string"] or ""
            return opening + _blanked(inner) + whole[len(opening + inner) :]
        if whole[0] in ")]}" and len(keeps_strings) > 1:
            keeps_strings.pop()
        if token["bracket"] == "[":
            keeps_strings.append(bool(owner) and not keyword.iskeyword(owner))
        elif token["bracket"]:
            is_torchs = _TORCH_CALL.fullmatch(owner) and not _TAKES_ADDRESS.search(owner)
            keeps_strings.append(bool(is_torchs))
        return whole

    return _TOKEN.sub(replacement, text)


def masked_alone(line: str) -> str:
    """For a line whose file is not at hand: a lone triple quote may end a string, or begin one."""
    for quote in ('"""', "'''"):
        if line.count(quote) % 2:
            return _blanked(line.partition(quote)[0]) + masked(line[line.index(quote) :])
    return masked(line)


def _blanked(text: str) -> str:
    return re.sub(r"\S", MASK, text)
