"""Blanking out the string literals and comments of source text, where secrets are written.

`tokenize` would not do: the text may be one line of a longer statement, or a shortened expression.
"""

from __future__ import annotations

import keyword
import re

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
