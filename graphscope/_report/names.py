"""Names as users read and write them: many in few words, and the ways to spell one."""

from __future__ import annotations

import difflib
import fnmatch
import functools
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

_INDEX = re.compile(r"(?<![^.\[])\d{1,9}(?![^.\]])")
_NUMBERS = re.compile(r"\{([0-9.,]+)\}")  # as in `layers.{0..11,13}`
_SUBSCRIPT = re.compile(r"""\[['"]?(\w+)['"]?\]""")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Control characters would drive a terminal, and are not allowed in XML."""
    return _UNPRINTABLE.sub("?", text.replace("\t", " "))


def counted(number: int, noun: str) -> str:
    """`1 step`, `3 steps`, `2 backward passes`."""
    plural = noun + ("es" if noun.endswith(("s", "x")) else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def listed(names: Iterable[str], limit: int = 4) -> str:
    """`a, b and c`. Past the limit, it ends with `and 5 more`."""
    distinct = list(dict.fromkeys(names))
    if len(distinct) > limit:
        distinct[limit - 1 :] = [f"{len(distinct) - limit + 1:,} more"]
    return " and ".join(filter(None, (", ".join(distinct[:-1]), *distinct[-1:])))


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with the near misses, to go after another. It is empty if there are none."""
    known = list(dict.fromkeys(known))
    longer = [each for each in known if each.endswith(f".{name}")][:3]
    near = longer or difflib.get_close_matches(name, known, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def spellings(name: str) -> list[str]:
    """`self.layers[0]` is also `layers[0]` and `layers.0`."""
    bare = name.removeprefix("self.")
    return list(dict.fromkeys([name, bare, _SUBSCRIPT.sub(r".\1", bare)]))


def matching(pattern: str, known: Mapping[str, str]) -> list[str]:
    """What a name, a module's name, a glob or a list of these stands for. `known` has aliases."""
    for spelling in spellings(pattern):
        globs = {spelling, *spelling.split(", ")}
        found = [actual for each, actual in known.items() if any(_fits(each, g) for g in globs)]
        if found:
            return list(dict.fromkeys(found))
    return []


def _fits(parameter: str, glob: str) -> bool:
    if f"{parameter}.".startswith(f"{glob}."):
        return True
    if not (numbers := _NUMBERS.search(glob)):
        return fnmatch.fnmatchcase(parameter, glob)
    spans = list(filter(None, (re.findall(r"\d+", span) for span in numbers[1].split(","))))
    return any(
        _fits(parameter, _NUMBERS.sub(index, glob, count=1))
        for index in re.findall(r"\d+", parameter)
        if any(int(span[0]) <= int(index) <= int(span[-1]) for span in spans)
    )


def ranks_text(ranks: Collection[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def shape_text(shape: Iterable[int]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def size_text(size: float) -> str:
    """`512 B`, `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1000 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.3g} {unit}"


def shortened(name: str, width: int) -> str:
    """`...attn.c_proj`: the end of a long name tells more than its start."""
    return name if len(name) <= width else "..." + name[3 - width :].split(".", 1)[-1]


def prefixes(name: str) -> Iterator[str]:
    """`a` and `a.b`, for `a.b.c`."""
    return (name[: match.start()] for match in re.finditer(r"\.", name))


def _module_sizes(parameters: Iterable[str]) -> Counter[str]:
    """How many of these parameters each module holds."""
    return Counter(prefix for name in parameters for prefix in prefixes(name))


# Each row of a table names a few of the same parameters, so all of those are counted only once.
_all_module_sizes = functools.lru_cache(maxsize=2)(_module_sizes)


def summarise(names: Collection[str], among: Iterable[str], limit: int = 4) -> str:
    """`layers.{0..11}.attn.*, head.bias`: whole modules and runs of layers are folded."""
    chosen, total = _module_sizes(names), _all_module_sizes(frozenset((*among, *names)))
    folded = dict.fromkeys(
        next((f"{p}.*" for p in prefixes(name) if chosen[p] == total[p] > 1), name)
        for name in names
    )
    return numbered(folded, limit)


def numbered(names: Iterable[str], limit: int = 4) -> str:
    """`layers.{0..11}.attn, head`: only runs of layers are folded."""
    runs: dict[tuple[str, str], list[int]] = {}
    for name in dict.fromkeys(names):
        index = _INDEX.search(name)
        around = (name[: index.start()], name[index.end() :]) if index else (name, "")
        runs.setdefault(around, []).extend([int(index[0])] if index else [])
    parts = [before + _numbers(numbers) + after for (before, after), numbers in runs.items()]
    return ", ".join(parts[:limit]) + (", ..." if len(parts) > limit else "")


def compact(names: Collection[str], among: Iterable[str]) -> list[str]:
    """`blocks.{0..3}.{norm,up}`: the modules that hold just these parameters, in few words."""
    chosen, total = _module_sizes(names), _all_module_sizes(frozenset((*among, *names)))

    def whole(name: str) -> str:
        """The largest module with no other parameter, by the longest name that means the same."""
        own = [prefix for prefix in prefixes(name) if chosen[prefix] == total[prefix]]
        return next((each for each in reversed(own) if total[each] == total[own[0]]), name)

    paths = [tuple(each.split(".")) for each in dict.fromkeys(map(whole, names))]
    for at in reversed(range(max(map(len, paths), default=0))):
        alike: dict[tuple[tuple[str, ...], ...], list[str]] = {}
        for path in paths:
            # Names that share nothing are clearer in a plain list.
            key = (path[:at], path[at + 1 :]) if at < len(path) > 1 else (path,)
            alike.setdefault(key, []).append(path[at] if len(key) > 1 else "")
        paths = [
            (*key[0], _alternatives(parts), *key[1]) if len(key) > 1 else key[0]
            for key, parts in alike.items()
        ]
    return [".".join(path) for path in paths]


def _alternatives(parts: list[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    if all(_INDEX.fullmatch(part) for part in parts):
        return _numbers(list(map(int, parts)))
    return "{" + ",".join(parts) + "}"


def _numbers(numbers: list[int]) -> str:
    if len(numbers) < 2:
        return "".join(map(str, numbers))
    spans = [f"{a}..{b}" if b > a else str(a) for a, b in ranges(numbers)]
    return "{" + ",".join(spans if len(spans) < 6 else [*spans[:2], "...", spans[-1]]) + "}"


def ranges(numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
    """The first and last of each run of consecutive numbers."""
    for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        values = [number for _, number in run]
        yield values[0], values[-1]
