"""Hand-built reports, with which the renderers are tested without torch."""

from dataclasses import replace

from graphscope._api.diagnosis import Loaded
from graphscope._report.finding import Finding, Location, Severity
from graphscope._report.report import (
    FROZEN,
    LayerRow,
    LossCurve,
    MemoryRow,
    ParameterRow,
    Report,
    TermRow,
)


def place(line, source="loss = criterion(model(x), y)"):
    return Location("train.py", line, source=source, end_column=4, label="here")


def finding(kind="graph-cut", parameters=(), severity=Severity.ERROR):
    return Finding(kind, severity, "`h` is detached", place(7), (), tuple(parameters), "remove it")


def fed(name, norm=1.0, update=1e-3, shape=(8, 8), steps=30):
    history = tuple((step, norm * (2 - step / steps)) for step in range(1, steps + 1))
    return ParameterRow(name, shape, steps, norm, None, update, history)


def missing_grad(name, reason=FROZEN):
    return ParameterRow(name, (8, 8), 0, None, reason)


def curve(values, name="loss"):
    return (LossCurve(name, tuple(enumerate(values, 1))),)


def diagnosis(**fields):
    defaults = {"findings": (), "parameters": (), "gaps": (), "steps": 30, "stepped": True}
    return Loaded(Report(**defaults | fields))


def stack(norms, **fields):
    """A model with a block for each norm, and a row in every table."""
    blocks = {f"blocks.{number}": norm for number, norm in enumerate(norms)}
    parameters = [
        fed(f"{block}.{part}.weight", norm, norm / 1000)
        for block, norm in blocks.items()
        for part in ("attn", "mlp")
    ]
    layers = [LayerRow("blocks", max(norms), max(norms) / 1000, 4096 * len(blocks))]
    for block, norm in blocks.items():
        layers += [
            LayerRow(block + part, norm, norm / 1000, saved)
            for part, saved in (("", 4096), (".attn", 3072), (".mlp", 1024))
        ]
    tables = {
        "parameters": tuple(parameters),
        "layers": tuple(layers),
        "terms": (TermRow("loss", place(9), 0.69, tuple(row.name for row in parameters)),),
        "memory": tuple(MemoryRow(place(4, "x = self.attn(x)"), name, 4096) for name in blocks),
        "losses": curve(1 / step for step in range(1, 31)),
        "program": "train.py",
    }
    return diagnosis(**tables | fields)


def half_dead():
    """Twelve blocks, of which the first six are cut off."""
    report = stack([1.0] * 12)._report

    def is_dead(row):
        return row.name != "blocks" and int(row.name.split(".")[1]) < 6

    parameters = (missing_grad(r.name, "cut off") if is_dead(r) else r for r in report.parameters)
    layers = (replace(r, norm=None, update=None) if is_dead(r) else r for r in report.layers)
    return stack([1.0] * 12, parameters=tuple(parameters), layers=tuple(layers))
