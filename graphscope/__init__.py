"""graphscope names the line that broke your PyTorch gradient.

with graphscope.trace():
    loss = criterion(model(x), y)
    loss.backward()
    optimizer.step()
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphscope._api.diagnosis import load
    from graphscope._api.diff import diff
    from graphscope._api.make_dot import make_dot
    from graphscope._api.trace import Trace, trace
    from graphscope._report.finding import Finding, Location, Severity
    from graphscope._report.graph import Graph, Node

__version__ = "0.3.0"
__all__ = [
    "Finding",
    "Graph",
    "Location",
    "Node",
    "Severity",
    "Trace",
    "__version__",
    "diff",
    "load",
    "make_dot",
    "trace",
]

# Imported on first use: the pytest plugin and `--help` cost nothing, and `load` needs no torch.
_HOMES = {
    "Finding": "_report.finding",
    "Graph": "_report.graph",
    "Node": "_report.graph",
    "Location": "_report.finding",
    "Severity": "_report.finding",
    "Trace": "_api.trace",
    "diff": "_api.diff",
    "load": "_api.diagnosis",
    "make_dot": "_api.make_dot",
    "trace": "_api.trace",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext graphscope` calls."""
    importlib.import_module(f"{__name__}.integrations.ipython").register(shell)
