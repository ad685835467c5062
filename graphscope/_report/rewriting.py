"""Copying a report with some of its text changed, wherever in the report that text is."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

from graphscope._facts.stats import Stats
from graphscope._report.encoding import field_defaults

_NUMBERS = frozenset({int, float, bool, type(None), Stats})  # these hold no text


class Rewriter:
    """Walks every field, so that a new one is not missed. Subclasses say what to change."""

    def text(self, text: str) -> str:
        """What a string becomes. To leave it as it is, return the same object."""
        return text

    def fields(self, part: object) -> dict[str, Any]:
        """New values for some fields of a dataclass. The walk does not enter those."""
        return {}

    def rewrite(self, value: Any) -> Any:
        """The very same object if nothing in it changes, because copying every node is slow."""
        if type(value) is str:
            return self.text(value)
        if type(value) in _NUMBERS:
            return value
        if isinstance(value, tuple):
            if _NUMBERS.issuperset(map(type, value)):
                return value
            items = list(map(self.rewrite, value))
            is_same = all(map(operator.is_, items, value))
            return value if is_same else getattr(value, "_make", tuple)(items)
        if isinstance(value, dict):
            return {key: self.rewrite(each) for key, each in value.items()}
        if callable(value):  # a part that is built only if someone looks at it
            return lambda: self.rewrite(value())
        changes = self.fields(value)
        for name in field_defaults(value.__class__) or ():
            part = getattr(value, name)
            is_settled = type(part) in _NUMBERS or name in changes
            if not is_settled and (rewritten := self.rewrite(part)) is not part:
                changes[name] = rewritten
        return replace(value, **changes) if changes else value
