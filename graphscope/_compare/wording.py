"""The phrases that all the searches use for values and for settings."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphscope._compare.tolerance import apart, factor
from graphscope._facts.stats import Stats
from graphscope._report.graph import Node, Role

_DIGITS = 1e-5  # Settings are recorded with six digits.


def name_of(node: Node) -> str:
    if node.role in (Role.PARAMETER, Role.LEAF) or (node.where is None and node.name != "data"):
        return f"`{node.name}`"
    if node.variable:
        return f"`{node.variable}`"
    return "an input" if node.name == "data" else f"the result of `{node.name}`"


def inside(node: Node) -> str:
    return f" of `{node.module}`" * bool(node.module)


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def difference(value: Stats | None, reference: Stats | None) -> str:
    """Completes a sentence whose subject is the other run's value."""
    if value is None or reference is None or value.size != reference.size:
        return "matches no value in the reference"
    if value.size == 1:
        return f"is {value.mean:.6g}, and {reference.mean:.6g} in the reference"
    if value.non_finite != reference.non_finite:
        shares = f"{value.non_finite:.0%} NaN or infinite, and {reference.non_finite:.0%}"
        return f"is {shares} in the reference"
    if not value.norm:
        return "is all zeros, unlike the reference's"
    return difference_of_sums(value.sketch, reference.sketch, apart(value, reference))


def difference_of_sums(sums: Sequence[float], reference: Sequence[float], distance: float) -> str:
    if times := factor(sums, reference):
        return f"is {times:.4g} times the reference's"
    if distance > 0.99:
        return "is unrelated to the reference's"
    return f"differs from the reference's by {100 * distance:.2g}%"


class Setting(NamedTuple):
    """A setting that the runs have different values for."""

    name: str
    ours: str
    theirs: str

    def __str__(self) -> str:
        if self.is_positional:
            return f"{self.ours} as argument {self.name}, and {self.theirs} in the reference"
        return f"{self.name}={self.ours}, and {self.theirs} in the reference"

    @property
    def fix(self) -> str:
        name = "this argument" if self.is_positional else self.name
        return f"give {name} the same value in both runs"

    @property
    def is_positional(self) -> bool:
        return self.name.isdecimal()

    @property
    def is_float(self) -> bool:
        """Unlike a shape or an axis, such a number means the same however the code is written."""
        texts = (self.ours, self.theirs)
        is_number = all(_number(text) is not None or text == "None" for text in texts)
        return is_number and not all(
            text.lstrip("-").isdecimal() or text == "None" for text in texts
        )


def other_settings(
    ours: Mapping[str, str] | None, theirs: Mapping[str, str] | None, *, with_defaults: bool = False
) -> list[Setting]:
    """`with_defaults` includes the keywords that only one of the runs gives."""
    ours, theirs = ours or {}, theirs or {}
    found = [
        Setting(k, v, theirs[k]) for k, v in ours.items() if k in theirs and _differ(v, theirs[k])
    ]
    # What one run gives by keyword, the other may give by position.
    if with_defaults and not any(name.isdecimal() for name in ours.keys() ^ theirs.keys()):
        for name in sorted(ours.keys() ^ theirs.keys()):
            if (ours.get(name) or theirs.get(name)) not in ("None", "False"):
                values = (each.get(name, "its default") for each in (ours, theirs))
                found.append(Setting(name, *values))
    return found


def _differ(one: str, other: str) -> bool:
    if one == other:
        return False
    if one.startswith("(") and other.startswith("("):
        ones, others = one.strip("()").split(", "), other.strip("()").split(", ")
        return len(ones) != len(others) or any(map(_differ, ones, others))
    first, second = _number(one), _number(other)
    return first is None or second is None or not math.isclose(first, second, rel_tol=_DIGITS)


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
