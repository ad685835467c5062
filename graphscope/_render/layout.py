"""Running Graphviz: always in a child process, because a runaway layout ignores Ctrl-C."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import graphviz

SECONDS = 30

_BUNDLED = """
import sys, pygraphviz
for source in sys.stdin.buffer.read().decode().split("\\n// next\\n"):
    sys.stdout.buffer.write(pygraphviz.AGraph(string=source).draw(format=sys.argv[1], prog="dot"))
"""
_INSTALL = (
    "Install it with `apt install graphviz`, `brew install graphviz`, `winget install graphviz` "
    "or `conda install graphviz`."
)


_NAME_BEFORE_TOOLTIP = re.compile(
    rb'<title>[^<]*</title>(\s*<g id="a_[^"]*"><a [^>]*?)xlink:title="([^"]*)"'
)


class LayoutError(Exception):
    """No Graphviz gave a result. Its message says why, and is shown in the picture's place."""


class Digraph(graphviz.Digraph):  # type: ignore[misc]
    """What `to_dot` and `make_dot` return: it shows in a notebook with no `dot` installed."""

    @classmethod
    def of(cls, dot: graphviz.Digraph) -> Digraph:
        looks = {name: getattr(dot, name) for name in ("graph_attr", "node_attr", "edge_attr")}
        return cls(dot.name, body=dot.body, **looks)

    def _repr_mimebundle_(
        self, include: Iterable[str] | None = None, exclude: Iterable[str] | None = None
    ) -> dict[str, str | bytes]:
        if include is not None or exclude is not None:
            return dict(super()._repr_mimebundle_(include, exclude))
        return {"image/svg+xml": run(self.source, "svg").decode()}


class LayoutRequest(NamedTuple):
    """Boxes to be placed, by their sizes in pixels, and the edges between them."""

    sizes: tuple[tuple[int, int], ...]
    edges: tuple[tuple[int, int], ...]
    backward: frozenset[tuple[int, int]] = frozenset()  # those that lead to the next turn of a loop

    def source(self) -> str:
        boxes = (f"{n}[width={w / 72} height={h / 72}]" for n, (w, h) in enumerate(self.sizes))
        edges = (
            f"{tail}->{head}" + "[constraint=false]" * ((tail, head) in self.backward)
            for tail, head in self.edges
        )
        looks = 'ranksep=.32 nodesep=.25 node[shape=box fixedsize=true label=""] edge[dir=none]'
        return f"digraph {{ {looks} {' '.join([*boxes, *edges])} }}"


def arrange(plans: Collection[LayoutRequest]) -> list[dict[str, Any]]:
    """For each plan its `size`, its `boxes` as rectangles, and its `edges` as SVG paths."""
    sources = "\n// next\n".join(plan.source() for plan in plans)
    layouts: list[dict[str, Any]] = []
    # Graphviz's "plain" format measures in inches, and from the bottom.
    for line in run(sources, "plain").decode().splitlines() if plans else ():
        match line.split():
            case ["graph", _, *size]:
                across, down = (round(float(each) * 72) for each in size)
                layouts.append({"size": [across, down], "boxes": {}, "edges": {}})
            case ["node", name, *numbers]:
                x, y, w, h = (round(float(each) * 72) for each in numbers[:4])
                layouts[-1]["boxes"][name] = [x - w / 2, down - y - h / 2, w, h]
            case ["edge", tail, head, count, *numbers]:
                xy = [round(float(each) * 72) for each in numbers[: 2 * int(count)]]
                start, *rest = (f"{x} {down - y}" for x, y in zip(xy[::2], xy[1::2], strict=True))
                layouts[-1]["edges"][f"{tail} {head}"] = f"M{start}C{' '.join(rest)}"
    return layouts


def _commands(form: str) -> list[list[str]]:
    system = shutil.which("dot")
    bundled = [sys.executable, "-P", "-c", _BUNDLED, form]
    return [bundled, [system, f"-T{form}"]] if system else [bundled]


def run(source: str, form: str) -> bytes:
    """Lay a graph out with the bundled Graphviz, which is the same everywhere, or else `dot`."""
    complaint = ""
    # The bundled one can crash on an empty line in a label, as torchviz gives an unnamed tensor.
    source = re.sub(r'(?<=["\n])\n', " \n", source)
    for command in _commands(form):
        try:
            done = subprocess.run(
                command, input=source.encode(), capture_output=True, timeout=SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            raise LayoutError(
                f"Graphviz did not finish the layout in {SECONDS} s. The focus view is far smaller."
            ) from None
        except OSError as error:
            complaint = str(error)
            continue
        if done.returncode == 0 and done.stdout:
            return _tidied(done.stdout) if form == "svg" else done.stdout
        complaint = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
    raise LayoutError(f"Graphviz could not be run ({complaint}). {_INSTALL}")


def _tidied(svg: bytes) -> bytes:
    """Tooltips replace titles like `n0->n8`, and hyphens can be searched for."""
    return _NAME_BEFORE_TOOLTIP.sub(rb"<title>\2</title>\1", svg).replace(b"&#45;", b"-")
