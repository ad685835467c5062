"""The sentences on what could not be seen."""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.naming import root_of
from graphscope._facts.flow import Module
from graphscope._facts.gaps import TRANSFORMED, UNSEEN_NODES, CompiledRegion
from graphscope._report.claims import locate


def sentences(analysis: Analysis) -> Iterator[str]:
    facts = analysis.facts
    if not facts.clock.backwards and not facts.grads.ever_assigned:
        advice = "Put loss.backward() inside it, with the forward pass."
        reason = "An exception ended it first." if facts.ending.cut_short else advice
        yield f"No backward ran in the block, so no gradient was checked. {reason}"
    gaps = list(facts.gaps)
    yield from (gap.sentence for gap in gaps if gap.sentence and gap is not UNSEEN_NODES)
    compiled = _regions(analysis, [module for module in analysis.under if module.compiled])
    sites = [gap.site for gap in gaps if isinstance(gap, CompiledRegion) and gap.site]
    if sites and not compiled:
        lines = sorted({str(locate(site.place)) for site in sites})
        compiled = f"the code whose result is used at {', '.join(lines[:3])}"
    if compiled:
        yield (
            f"torch.compile ran {compiled}, where cuts and writes cannot "
            "be seen. To look inside, run it eagerly: set TORCH_COMPILE_DISABLE=1, or call "
            'torch.compiler.set_stance("force_eager").'
        )
    scripted = _regions(analysis, [module for module in analysis.under if module.scripted])
    if scripted:
        yield (
            f"TorchScript ran {scripted}, where cuts and writes cannot be seen. "
            "To look inside, run it eagerly: set PYTORCH_JIT=0."
        )
    if UNSEEN_NODES in gaps and not (compiled or scripted or TRANSFORMED in gaps):
        yield UNSEEN_NODES.sentence


def _regions(analysis: Analysis, modules: list[Module]) -> str:
    ran = [m for m in modules if analysis.under[root_of(m)] & analysis.parameters]
    outermost = [m for m in ran if not any(up in ran for up in list(m.lineage())[1:])]
    listed = ", ".join(map(analysis.names.module, outermost[:4]))
    return listed + (f" and {len(outermost) - 4} more" if len(outermost) > 4 else "")
