"""Masking the text in which secrets are written: strings, comments and exceptions' messages."""

from __future__ import annotations

import keyword
import os
import re
import sys
import traceback
from collections.abc import Iterator

MASK = "*"

# `tokenize` would not do: the text may be one line of a longer statement, or a shortened
# expression.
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
# A key or an option is a few short words, such as "input_ids", "val/Loss", "fc1.weight" or
# "cuda:0". Tokens and addresses are longer, mix cases and digits, or have other punctuation.
_WORD = r"(?:(?:[A-Za-z][a-z]{0,19}|[A-Z]{2,10})\d{0,4}[a-z]{0,2}|\d{1,4})"
_PLAIN = re.compile(rf"(?:_{{0,2}}{_WORD}(?:[_./-]{_WORD}){{0,9}}_{{0,2}}(?::\d{{1,2}})?)?")
_MAX_PLAIN = 64  # characters
_MIN_SECRET = 6  # characters; a shorter string may be in a message by chance
_INDICES = r" *(?:[A-Za-z.] *){0,8}"
_EINSUM = re.compile(rf"{_INDICES}(?:,{_INDICES})*->{_INDICES}")
_ADDRESS = re.compile(r"(?<=\w://)[^\s\"'`]+")
# What torch quotes in a message, and any word of it that has the punctuation of an address.
_DATA_IN_MESSAGE = re.compile(r"""(?<!\w)(['"]).*?(?:\1|\Z)|(?<!\S)\S*\w[/\\@]\S+""")


def is_plain(text: str) -> bool:
    """Whether a string is an ordinary key or option, which a shared file may show."""
    return len(text) <= _MAX_PLAIN and bool(_PLAIN.fullmatch(text) or _EINSUM.fullmatch(text))


def masked(text: str) -> str:
    """Source code in the same columns, with `*` in its strings and comments.

    A plain string stays if it is a subscript or an argument of torch, because `batch["labels"]`
    and `F.mse_loss(..., reduction="sum")` are needed to understand a line.
    """
    keeps_strings = [False]  # for each open bracket

    def replacement(token: re.Match[str]) -> str:
        whole, owner = token[0], token["owner"] or ""
        if opening := token["opening"] or token["hash"]:
            if token["opening"] and keeps_strings[-1] and is_plain(token["string"]):
                return whole
            inner = token["comment"] or token["string"] or ""
            return opening + blanked(inner) + whole[len(opening + inner) :]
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
            return blanked(line.partition(quote)[0]) + masked(line[line.index(quote) :])
    return masked(line)


def without_addresses(sentence: str) -> str:
    """Mask each URL after its scheme, because a URL may hold a password or a token."""
    return _ADDRESS.sub(lambda address: blanked(address[0]), sentence)


def masked_message(error: BaseException) -> str:
    """The message of one of torch's exceptions, without the text that came from the program.

    torch repeats the strings that it is given: a path, a device's name, or the whole message of
    a failed check. Plain ones such as "cpu" stay, because they explain the error.
    """

    def hide_data(data: re.Match[str]) -> str:
        return data[0] if is_plain(data[0].strip("'\"")) else blanked(data[0])

    message = str(error)
    given = {*_strings_at_hand(error), *os.environ.values(), *sys.argv}
    for text in sorted((each for each in given if each in message), key=len, reverse=True):
        if len(text) >= _MIN_SECRET and not is_plain(text):
            message = message.replace(text, blanked(text))
    return _DATA_IN_MESSAGE.sub(hide_data, message)


def _strings_at_hand(error: BaseException) -> Iterator[str]:
    """The string variables and literals of the program, and the string variables of torch."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_torchs = str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"
        values = [*frame.f_locals.values(), *(() if is_torchs else frame.f_code.co_consts)]
        yield from (value for value in values if type(value) is str)


def blanked(text: str) -> str:
    return re.sub(r"\S", MASK, text)
