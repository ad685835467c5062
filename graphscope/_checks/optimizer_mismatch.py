"""The tensors in the optimizer are not the ones that get the gradients.

## What it finds

This check reports parameters that get gradients but are never updated, and points at the line that
caused the mismatch. These are the usual causes:

- The program trains a `deepcopy` of the model, from the start or from some step on, while the
  optimizer holds the original.
- A layer was replaced, added or unfrozen after the optimizer was built.
- Modules are kept in a plain list or dict, or a layer is built inside `forward`.
- The optimizer was given clones, another model, or a target network instead of the trained one.
- Two optimizers are swapped.
- The optimizer of a sharded model was built after a forward pass, so it holds the gathered copies.

The check also reports an optimizer that lists a parameter twice. In a notebook, the finding names
the cell that rebuilt the model, and the cell to run again.

Layers that are simply left out of the optimizer get a note, because that is a common way to
fine-tune. A single `nn.Parameter` that is left out, while the optimizer holds the layers around it,
gets a warning.

## Why it matters

Every `.grad` looks healthy, and the weights never move.

## Broken

```python
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model[1] = nn.Linear(8, 2)  # <-
model(torch.randn(16, 4)).square().mean().backward()
optimizer.step()
```

## Fixed

```python
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 10))
model[1] = nn.Linear(8, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.randn(16, 4)).square().mean().backward()
optimizer.step()
```

## When it can be wrong

A fixed network is sometimes kept in a plain list on purpose. Freeze that network, and it is no
longer reported. If a layer was replaced before the traced block, the finding points at the layer's
definition.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from graphscope._analysis import chain, naming, states
from graphscope._analysis.analysis import Analysis
from graphscope._analysis.mismatch import MismatchKind, built_at, mismatches
from graphscope._analysis.naming import optimizer_name, root_of
from graphscope._facts.flow import LeafSet
from graphscope._facts.training import Optimizer
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._report.hints import FixHint, Mistake

KIND = Kind("optimizer-mismatch", rank=40, symptom_of=("detached-leaf", "non-leaf-parameter"))
_BUILD_LATER = "build the optimizer after this line, or call optimizer.add_param_group"
_WORDS = {
    MismatchKind.COPY: (
        Severity.ERROR,
        "the gradients go to this copy, and {optimizer} holds the original",
        "copied here",
        "train the original, or copy the gradients over to it before each step",
    ),
    MismatchKind.REPLACED: (
        Severity.ERROR,
        "this layer replaced one that {optimizer} still holds, so it is never updated",
        "the new layer",
        "build the optimizer after replacing the layer",
    ),
    MismatchKind.UNREGISTERED: (
        Severity.ERROR,
        "`parameters()` does not include this attribute, so {optimizer} never updates its contents",
        "not registered with the module",
        "use nn.ModuleList, nn.ModuleDict, nn.ParameterList or nn.Parameter",
    ),
    MismatchKind.BUILT_IN_FORWARD: (
        Severity.WARNING,
        "this layer is built inside `forward`, so {optimizer} does not hold it",
        "built here",
        "build it in __init__",
    ),
    MismatchKind.ADDED_LATE: (
        Severity.WARNING,
        "this was added after {optimizer} was built, so it is never updated",
        "added here",
        _BUILD_LATER,
    ),
    MismatchKind.THAWED_LATE: (
        Severity.WARNING,
        "these were unfrozen after {optimizer} was built without them, so they are never updated",
        "unfrozen here",
        _BUILD_LATER,
    ),
    MismatchKind.OTHER_TENSORS: (
        Severity.ERROR,
        "{optimizer} holds tensors that get no gradient, and none of those that get one",
        "this optimizer",
        "build the optimizer from the parameters of the model that computes the loss",
    ),
    MismatchKind.OUTDATED: (
        Severity.ERROR,
        "{optimizer} holds older tensors or copies in place of {unheld}, which it never updates",
        "this optimizer",
        "build the optimizer last, from the model's own parameters()",
    ),
    MismatchKind.WORKING_COPIES: (
        Severity.ERROR,
        "{optimizer} holds working copies that are in the model only for forward and backward, "
        "and their gradients move to other tensors before it steps",
        "this optimizer",
        "build the optimizer before the model's first forward pass; under FSDP2, calling "
        "model.reshard() first also puts the right tensors back",
    ),
    MismatchKind.OVERLOOKED: (
        Severity.WARNING,
        "{optimizer} holds the layers around {unheld}, but leaves it out, so it is never updated",
        "this optimizer",
        "add it to the optimizer; if it is meant to stay fixed, call requires_grad_(False) on it",
    ),
    MismatchKind.TWIN: (
        Severity.ERROR,
        "{optimizer} holds {idle}, which gets no gradient, in place of {unheld}, which does",
        "this optimizer",
        "give it the parameters of the trained network, and not those of its target or copy",
    ),
    MismatchKind.CROSSED: (
        Severity.ERROR,
        "{optimizer} steps after a backward that fills only another optimizer's parameters",
        "this optimizer",
        "step each optimizer after the loss that trains its parameters: they may be swapped",
    ),
    MismatchKind.REBUILT: (
        Severity.WARNING,
        "{optimizer} is built again without {unheld}, whose gradients are no longer applied",
        "built again here",
        "check what it is given: if that is a generator or a filter, it is empty once it is used",
    ),
    MismatchKind.LEFT_OUT: (
        Severity.NOTE,
        "some parameters of the model get gradients, and no optimizer holds them",
        "this optimizer",
        "add them to the optimizer, or freeze them to save the work",
    ),
}
_CAUSES = {
    MismatchKind.COPY: "its optimizer holds the original",
    MismatchKind.REPLACED: "its optimizer holds what it replaced",
    MismatchKind.UNREGISTERED: "it is not registered with its module",
    MismatchKind.WORKING_COPIES: "its optimizer holds a working copy",
    MismatchKind.CROSSED: "its optimizer steps after another's backward",
}


def check(analysis: Analysis) -> Iterator[Claim]:
    yield from _listed_twice(analysis)
    for why, site, unheld, idle, optimizer in mismatches(analysis):
        severity, message, label, fix = _WORDS[why]
        others = (
            (optimizer.created, "the optimizer is built here"),
            (optimizer.stepped_at, "the optimizer steps here"),
        )
        if why is MismatchKind.THAWED_LATE and site is None:  # in a step that `every=` left out
            label = "built while they were frozen"
        site = site or built_at(optimizer)
        since, steps = _steps_without_update(analysis, unheld, optimizer)
        claim = Claim(
            KIND,
            severity,
            message.format(
                optimizer=optimizer_name(optimizer),
                unheld=chain.who(analysis, unheld)[0],
                idle=chain.who(analysis, idle)[0],
            ),
            site=site,
            label=label,
            fix=fix,
            spans=[(other, text) for other, text in others if other != site],
            parameters=analysis.parameter_names(unheld),
            count=steps,
            onset=since if since > 1 else None,
            cause=_CAUSES.get(why, "no optimizer holds it"),
            hint=FixHint(Mistake.UNREGISTERED, site.place)
            if site and why is MismatchKind.UNREGISTERED
            else None,
        )
        if severity is Severity.ERROR:
            _blame_cell(analysis, claim, unheld, optimizer)
        yield claim


def _steps_without_update(
    analysis: Analysis, unheld: LeafSet, optimizer: Optimizer
) -> tuple[int, int]:
    """The step in which the mismatch began, and the number of steps that it has affected."""
    statuses = states.statuses(analysis)
    leaves = analysis.leaves(unheld & analysis.parameters)
    since = min((statuses[leaf].since for leaf in leaves), default=1)
    # The held leaves have a turn in every step, even in one that `every=` does not record.
    courses = [chain.course_of(analysis, leaf) for leaf in analysis.leaves(optimizer.held)]
    steps = (min(course.last_turn - since + 1, course.turns) for course in courses)
    return since, max([1, *steps])


def _blame_cell(analysis: Analysis, claim: Claim, unheld: LeafSet, optimizer: Optimizer) -> None:
    """In a notebook the usual cause is a model's cell that was run again."""
    # Running the cell of a class again would not rebuild an object that holds the optimizer.
    holder = re.split(r"[.\[]", optimizer.name)[0]
    built = naming.assignment(holder, optimizer.named_in) or built_at(optimizer)
    earlier = naming.cell_number(built.place.file) if built else 0
    roots = (
        root_of(leaf.module) for leaf in analysis.leaves(unheld if earlier else 0) if leaf.module
    )
    for model in dict.fromkeys(roots):
        rebuilt = naming.assignment(model.name, model.named_in)
        if rebuilt and (later := naming.cell_number(rebuilt.place.file)) > earlier:
            claim.message = (
                f"`{model.name}` was rebuilt in In[{later}], after {optimizer_name(optimizer)} was "
                f"built in In[{earlier}], so it is never updated"
            )
            claim.site, claim.label = built, "this holds the old parameters"
            claim.fix, claim.spans = f"run In[{earlier}] again", [(rebuilt, "rebuilt here")]
            return


def _listed_twice(analysis: Analysis) -> Iterator[Claim]:
    for optimizer in analysis.facts.optimizers:
        if mask := optimizer.twice & analysis.reached:
            yield Claim(
                KIND,
                Severity.WARNING,
                f"{optimizer_name(optimizer)} lists {chain.who(analysis, mask)[0]} twice, "
                "so each step applies the gradient twice",
                site=built_at(optimizer),
                label="this optimizer",
                fix="list each parameter once: "
                "nn.ModuleList([a, b]).parameters() removes duplicates",
                parameters=analysis.parameter_names(mask),
                count=max(optimizer.steps, 1),
            )
