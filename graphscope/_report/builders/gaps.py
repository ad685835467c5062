"""The sentences on what could not be seen."""

from __future__ import annotations

import os
from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.naming import root_of
from graphscope._facts.chain import GradientFacts
from graphscope._facts.flow import Module
from graphscope._facts.gaps import TRANSFORMED, UNSEEN_NODES, CompiledRegion
from graphscope._report.claims import locate
from graphscope._report.names import numbered
from graphscope._source import files


def sentences(analysis: Analysis) -> Iterator[str]:
    facts = analysis.facts
    if not facts.clock.backwards and not facts.grads.ever_assigned:
        yield f"No backward ran in the block, so no gradient was checked. {_why_none(analysis)}"
    if unmeasured := analysis.parameter_names(analysis.section(GradientFacts).unmeasured):
        yield (
            f"The gradient of {numbered(unmeasured)} could not be measured: it is of a tensor "
            "subclass, or the device had no memory left. It may be zero, or not finite."
        )
    if facts.clock.unrecorded:
        yield (
            f"Of {facts.clock.updates:,} steps, every= left out {facts.clock.unrecorded:,}: "
            "in those, only the gradients' norms and a sample of the weights were measured."
        )

    yield from _outdated(analysis)
    gaps = list(facts.gaps)
    yield from (gap.sentence for gap in gaps if gap.sentence and gap is not UNSEEN_NODES)
    wrapped = [
        module for module in analysis.leaves_by_module if module.compiled and not facts.ending.eager
    ]
    compiled = _regions(analysis, wrapped)
    sites = [gap.site for gap in gaps if isinstance(gap, CompiledRegion) and gap.site]
    if sites and not compiled:
        lines = sorted({str(locate(site.place)) for site in sites})
        compiled = f"the code whose result is used at {', '.join(lines[:3])}"
    if compiled:
        yield (
            f"torch.compile ran {compiled}, where cuts and writes cannot "
            "be seen. To look inside, pass eager=True or --eager."
        )
    scripted = _regions(
        analysis, [module for module in analysis.leaves_by_module if module.scripted]
    )
    if scripted:
        yield (
            f"TorchScript ran {scripted}, where cuts and writes cannot be seen. "
            "To look inside, run it eagerly: set PYTORCH_JIT=0."
        )
    if UNSEEN_NODES in gaps and not (compiled or scripted or TRANSFORMED in gaps):
        yield UNSEEN_NODES.sentence


def _outdated(analysis: Analysis) -> Iterator[str]:
    """Code that has changed since the program took it in."""
    for file in files.edited():
        yield (
            f"{os.path.basename(file)} was edited after it was loaded. Its line numbers are those "
            "of the code that ran, and its source is not shown: reload it, and trace again."
        )
    ran = (module for module in analysis.leaves_by_module if module.called and module.newer_class)
    for newer, module in {module.newer_class: module for module in ran}.items():
        cell = files.cell_name(newer.file) if newer else None
        where = f" in {cell.removeprefix('Cell ')}" if cell else ""
        yield (
            f"{analysis.names.module(module)} is older than the definition of its class{where}, "
            "and still runs the old code: build it again, and then its optimizer."
        )


def _why_none(analysis: Analysis) -> str:
    ending = analysis.facts.ending
    if ending.cut_short:
        return f"An {'interrupt' if ending.interrupted else 'exception'} ended it first."
    if ending.started_processes:
        return (
            "It started other processes, which a trace does not follow: "
            "trace inside them, or use `graphscope run`, which does."
        )
    return "Put loss.backward() inside it, with the forward pass."


def _regions(analysis: Analysis, modules: list[Module]) -> str:
    ran = [m for m in modules if analysis.leaves_by_module[root_of(m)] & analysis.parameters]
    outermost = [m for m in ran if not any(up in ran for up in list(m.lineage())[1:])]
    listed = ", ".join(map(analysis.names.module, outermost[:4]))
    return listed + (f" and {len(outermost) - 4} more" if len(outermost) > 4 else "")
