"""Steps that run in the right order, and still leave no mark on the model."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from graphscope._analysis import chain
from graphscope._analysis.analysis import Analysis
from graphscope._facts.flow import LeafSet, union
from graphscope._facts.places import Site
from graphscope._facts.training import StepFacts
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._source import files, lookup


def claims(analysis: Analysis, kind: Kind) -> Iterator[Claim]:
    yield from _discarded_models(analysis, kind)
    yield from _left_out_of_inputs(analysis, kind)
    yield from _rebinding_updates(analysis, kind)


def _discarded_models(analysis: Analysis, kind: Kind) -> Iterator[Claim]:
    for built, tally in analysis.section(StepFacts).discarded.items():
        if tally.count >= chain.MANY:
            made = analysis.leaves(tally.leaves)[0].defined
            yield Claim(
                kind,
                Severity.WARNING,
                "the model is built again in every step, so no update is ever used",
                site=made or built,
                label=f"built {tally.count + 1} times",
                fix="build the model and its optimizer once, before the loop",
                spans=[(built, "its optimizer is built again here")],
                count=tally.count + 1,
            )


def _left_out_of_inputs(analysis: Analysis, kind: Kind) -> Iterator[Claim]:
    stepping = union(optimizer.held for optimizer in analysis.facts.optimizers if optimizer.steps)
    for site, left_out in analysis.facts.paths.left_out.items():
        if leaves := left_out & stepping & analysis.expected_to_train & ~analysis.reached:
            who, many = chain.who(analysis, leaves)
            yield Claim(
                kind,
                Severity.WARNING,
                f"`inputs=` leaves out {who}, which an optimizer holds, and which never "
                f"{'get' if many else 'gets'} a gradient",
                site=site,
                label="only `inputs` get gradients here",
                fix="pass all its parameters as `inputs`, or remove the rest from the optimizer",
                cause="`inputs=` leaves it out",
                parameters=analysis.parameter_names(leaves),
            )


def _rebinding_updates(analysis: Analysis, kind: Kind) -> Iterator[Claim]:
    """Find `p = p - lr * p.grad`, where the result only replaces the variable `p`."""
    still = (
        analysis.reached & analysis.parameters & ~analysis.facts.grads.ever_stepped & ~analysis.held
    )
    found: defaultdict[Site, LeafSet] = defaultdict(int)
    for graph in analysis.graphs if still else ():
        gradients = (op for op in graph.by_id.values() if op.name == "grad" and op.is_data)
        for op in graph.descendants(gradients, lambda each: each.is_data):
            if op.name in ("add", "sub") and op.site and not graph.users(op):
                first = graph.inputs(op)[0]
                name = lookup.result_name(op.site.place)
                if (
                    first.leaf is not None
                    and name
                    and re.search(rf"=\s*{re.escape(name)}\b", files.line(*op.site.place[:2]))
                ):
                    found[op.site] |= 1 << first.leaf & still
    for site, leaves in found.items():
        name = lookup.result_name(site.place)
        if leaves:
            yield Claim(
                kind,
                Severity.ERROR,
                f"this makes a new tensor and calls it `{name}`, so the parameter never moves",
                site=site,
                label="updates nothing",
                fix=f"update it in place, under torch.no_grad(): {name} -= lr * {name}.grad",
                cause="the update makes a new tensor",
                parameters=analysis.parameter_names(leaves),
            )
