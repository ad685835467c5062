"""The first line of a diagnosis."""

from __future__ import annotations

from graphscope._report.finding import Severity
from graphscope._report.names import counted
from graphscope._report.report import Report, Verdict


def coverage(report: Report) -> str:
    """`5 of 7 trained parameters got a gradient and moved in 3 steps`."""
    counts = report.counts
    text = f"{counts.nonzero:,} of {counted(counts.trained, 'trained parameter')} got a gradient"
    if counts.moved is not None and counts.nonzero:
        text += " and moved" if counts.moved == counts.nonzero else f" and {counts.moved:,} moved"
    if report.steps:
        text += f" in {counted(report.steps, report.unit)}"
    asides = {
        "{:,} got only zeros": counts.reached - counts.nonzero,
        "notes cover {:,}": counts.noted,
        "{:,} more frozen": counts.frozen,
        "{:,} more not trained": counts.apart,
    }
    aside = "; ".join(words.format(count) for words, count in asides.items() if count)
    return f"{text} ({aside})" if aside else text


def headline(report: Report) -> str:
    if report.alarms:
        severities = [finding.severity for finding in report.alarms]
        tally = (counted(severities.count(s), s.value) for s in Severity if s in severities)
        return f"{' and '.join(tally)}: {coverage(report)}"
    if report.verdict is Verdict.INCONCLUSIVE:
        doubt = "graphscope itself failed" if report.faulty else report.doubt or "no backward ran"
        return f"inconclusive: {doubt}" + (f"; {coverage(report)}" if report.steps else "")
    text = f"gradients flow{' in what could be seen' if report.gaps else ''}: {coverage(report)}"
    if report.losses:
        ends = dict.fromkeys((report.losses[0].history[0], report.losses[0].history[-1]))
        text += f"; loss {' -> '.join(_loss_text(value) for _, value in ends)}"
    return text if report.stepped else f"{text}; the block holds no update"


def _loss_text(value: float) -> str:
    return f"{value:.2f}" if 0.1 <= abs(value) < 1000 else f"{value:.3g}"
