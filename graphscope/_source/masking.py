"""Blanking out the string literals and comments of source text, where secrets are written."""

from __future__ import annotations

import keyword
import re

MASK = "*"

# A quote that never closes runs to the end: the text may be one line of a longer statement.
_TOKEN = re.compile(
    r"""(?P<opening>\#|'{3}|"{3}|'|")
        (?:(?<=\#)(?P<comment>.*)|(?P<string>(?:\\[\s\S]|[^\\])*?)(?:(?P=opening)|\Z))
      | (?P<owner>(?<![\w.])[\w.]+|[)\]])?(?P<bracket>[(\[{])
      | [)\]}]""",
    re.VERBOSE,
)
_TORCH_CALL = re.compile(r"(torch|F|nn)(\.\w+)+|.*\.(to|type|scatter_reduce_?|index_reduce_?)")
_TAKES_ADDRESS = re.compile(r"load|save|hub|distributed|tensorboard|onnx")


def masked(text: str) -> str:
    """The same columns, with `*` in strings and comments. Keys and torch's own arguments stay.

    `batch["labels"]` and `F.mse_loss(..., reduction="sum")` are needed to understand a line.
    """
    keeps_strings = [False]  # for each open bracket

    def replacement(token: re.Match[str]) -> str:
        whole, owner = token[0], token["owner"] or ""
        if token["opening"]:
            if token["string"] is not None and keeps_strings[-1]:
                return whole
            start, inner = len(token["opening"]), token["comment"] or token["string"] or ""
            return whole[:start] + re.sub(r"\S", MASK, inner) + whole[start + len(inner) :]
        if whole[0] in ")]}" and len(keeps_strings) > 1:
            keeps_strings.pop()
        if token["bracket"] == "[":
            keeps_strings.append(bool(owner) and not keyword.iskeyword(owner))
        elif token["bracket"]:
            is_torchs = _TORCH_CALL.fullmatch(owner) and not _TAKES_ADDRESS.search(owner)
            keeps_strings.append(bool(is_torchs))
        return whole

    return _TOKEN.sub(replacement, text)
