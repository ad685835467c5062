"""A loss function gets the wrong kind of input, such as probabilities instead of logits.

## What it finds

| The function | Takes | Was given |
|---|---|---|
| `cross_entropy`, `log_softmax`, `Categorical(logits=...)` | logits | a softmax or a sigmoid |
| `binary_cross_entropy_with_logits` | logits | probabilities or log-probabilities |
| A final `softmax` or `sigmoid` | logits | the result of another softmax or sigmoid |
| `nll_loss`, `ctc_loss`, `kl_div` | log-probabilities | probabilities, or raw scores |
| `nll_loss` | log-probabilities | a `log_softmax` over an axis other than the classes |
| The target of `kl_div` | the form that `log_target` selects | the other form, or raw scores |
| `binary_cross_entropy`, `Categorical(probs)` | probabilities | logarithms, or raw scores |

The check sees through views, slices, permutes, dropout and averages between the activation and the
loss.

The check also examines the targets. It reports class indices that all equal `ignore_index`, and
soft targets whose rows do not sum to 1. With `probe=True`, it also reports next-token labels that
are shifted twice.

## Why it matters

Every parameter gets a gradient, and the loss falls a little. But a model whose logits lie between 0
and 1 can never be confident. With ten classes, for example, the loss stays above 1.46. The
`nll_loss` of raw scores has no lower bound, so the scores just keep growing.

## Broken

```python
model = nn.Linear(4, 3)
scores = model(torch.randn(8, 4))
output = scores.softmax(dim=1)  # <-
F.cross_entropy(output, torch.randint(3, (8,))).backward()
```

## Fixed

```python
model = nn.Linear(4, 3)
scores = model(torch.randn(8, 4))
F.cross_entropy(scores, torch.randint(3, (8,))).backward()
```

## When it can be wrong

Logits that you bound on purpose with a plain sigmoid are reported too. A `log_softmax` before
`cross_entropy` is not reported, because it does not change the result. Nor is an `nll_loss` that
only picks out the target's entry for use in another formula.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Set

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.chain import gradient_of
from graphscope._analysis.naming import definition
from graphscope._facts import operations
from graphscope._facts.flow import Op
from graphscope._facts.graph import OpGraph
from graphscope._facts.losses import (
    IgnoredTargets,
    LossCall,
    LossFacts,
    NotProbabilities,
    TargetFacts,
    TargetRows,
)
from graphscope._facts.non_finite import NonFiniteFacts
from graphscope._facts.places import Site
from graphscope._facts.probing import SkippedToken
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._source import bindings, files

KIND = Kind("loss-input", rank=62)

_PROBABILITIES, _LOGS = operations.GIVES_PROBABILITIES, operations.GIVES_LOG_PROBABILITIES
_SIGMOID = operations.named("sigmoid")
_SLACK = 1e-3  # above zero, as the logarithm of `p + eps` may be
_OFF_ONE = 0.05  # in a sum of probabilities, which half precision blurs

# For each function, the activations whose result it must not be given.
_APPLIES_ITSELF: dict[str, Set[str]] = {
    "cross_entropy": _PROBABILITIES,
    "log_softmax": _PROBABILITIES,
    "Categorical(logits=...)": _PROBABILITIES,
    "binary_cross_entropy_with_logits": _PROBABILITIES | _LOGS,
    "multilabel_soft_margin_loss": _PROBABILITIES | _LOGS,
    "softmax": {"softmax"},
    "sigmoid": _SIGMOID,
    "log_sigmoid": _SIGMOID,
}
_WITH_LOGARITHM = {"softmax": "log_softmax", "softmin": "log_softmax(-x)", "sigmoid": "logsigmoid"}
_IN_CATEGORICAL = {"logsumexp": "Categorical(logits=...)", "sum": "Categorical(probs=...)"}


def check(analysis: Analysis) -> Iterator[Claim]:
    yield from _targets(analysis)
    calls = analysis.section(LossFacts).calls
    for graph in analysis.graphs:
        for op in graph.tail:
            name, parents = _function(op), graph.inputs(op)
            if not (op.leaves and parents):
                continue
            call = calls.get((op.site, parents[0].site))
            if name in operations.TAKES_LOGITS and not (call and parents[0].leaves):
                continue  # only its target is trained
            if name in _APPLIES_ITSELF:
                yield from _squashed_twice(analysis, graph, op, call)
            elif name in operations.TAKES_LOG_PROBABILITIES and call and not _only_picks(graph, op):
                yield from _not_logs(analysis, graph, op, call)
            elif name == "Categorical(probs=...)" and (made := _made_by(graph, op, _LOGS)):
                fix = "pass them as `logits=`"
                yield _claim(analysis, op, "probabilities", "log-probabilities", fix, made)
            if name == "kl_div" and call:
                yield from _wrong_target(op, call)
    non_finite = analysis.section(NonFiniteFacts)
    if any(each and each.crashed for each in (non_finite.kept, non_finite.left)):
        return  # a NaN is outside 0 to 1 too, and its own origin is the cause
    for refusal, _ in analysis.incidents(NotProbabilities):
        source = refusal.source
        yield Claim(
            KIND,
            Severity.ERROR,
            "`binary_cross_entropy` takes probabilities, and "
            f"{analysis.names.value(source, 'its input')} has values that are not between 0 and 1",
            site=refusal.site,
            label="takes probabilities",
            fix="give raw scores to binary_cross_entropy_with_logits; if they are probabilities, "
            "look for a NaN",
            spans=[(source.site, "made here")] if source else [],
            certain=True,
            marks=[(source, "not probabilities")],
        )


def _function(op: Op) -> str:
    if op.site and op.site.via == "Categorical.__init__":
        return _IN_CATEGORICAL.get(op.name, op.name)
    return op.name


def _made_by(
    graph: OpGraph, op: Op, names: Set[str], through: Set[str] = operations.SELECTS
) -> Op | None:
    """The activation behind an operation's input, if all of that input comes from such a one."""
    origins = [each for each in graph.origins(graph.inputs(op)[0], through) if each.leaves]
    return origins[0] if origins and all(each.name in names for each in origins) else None


def _squashed_twice(
    analysis: Analysis, graph: OpGraph, op: Op, call: LossCall | None
) -> Iterator[Claim]:
    made = _made_by(graph, op, _APPLIES_ITSELF[_function(op)]) or _mixture(graph, op, call)
    if made:
        given = "log-probabilities" if made.name in _LOGS else "probabilities"
        scores = "negated scores" if made.name == "softmin" else "scores"
        fix = f"give it the {scores} from before the {_plain(made)}"
        fix += ", and apply that only to make predictions"
        yield _claim(analysis, op, "logits", given, fix, made)


def _mixture(graph: OpGraph, op: Op, call: LossCall | None) -> Op | None:
    """Recognise a weighted sum of softmaxes that was measured to still be a distribution."""
    values = call.input if call else None
    if values and values.low >= 0 and abs(values.total - 1) < _OFF_ONE:
        return _made_by(graph, op, {"softmax"}, operations.SELECTS | operations.ARITHMETIC)
    return None


def _only_picks(graph: OpGraph, op: Op) -> bool:
    """Whether the loss only selects the target's entry, as in a focal loss or a log-sum-exp."""
    if op.name != "nll_loss":
        return False
    linear = operations.ARITHMETIC | operations.SELECTS | {"outputs"}
    is_added = op in graph.ancestors(graph.roots, lambda each: each.name in linear)
    beside = [each for each in graph.users(graph.inputs(op)[0]) if each in graph.upstream]
    return not is_added or any(each.name in ("logsumexp", "exp") for each in beside)


def _not_logs(analysis: Analysis, graph: OpGraph, op: Op, call: LossCall) -> Iterator[Claim]:
    source, values, takes = graph.inputs(op)[0], call.input, "log-probabilities"
    if made := _made_by(graph, op, _PROBABILITIES) or _mixture(graph, op, call):
        fix = f"use {_WITH_LOGARITHM[_plain(made)]} in place of {_plain(made)}"
        yield _claim(analysis, op, takes, "probabilities", fix, made)
    elif values and values.high > _SLACK:
        if not any(
            each.name in operations.LOGARITHMS
            for each in graph.ancestors([source], lambda each: not graph.is_layer(each))
        ):
            fix = "apply log_softmax first" + (", or use cross_entropy" * (op.name == "nll_loss"))
            claim = _claim(analysis, op, takes, f"raw scores, up to {values.high:.2g}", fix)
            claim.spans.append((source.site, "this is passed on without a log_softmax"))
            yield claim
    elif values and op.name == "nll_loss" and abs(values.total_of_exps - 1) > _OFF_ONE:
        made = _made_by(graph, op, {"log_softmax"}, operations.SAME_NUMBERS)
        shape = source.shape or ()
        # In a square of similarities, the diagonal is right whichever way it is normalised.
        if made and not (len(shape) == 2 and shape[0] == shape[1]):
            given = "ones that are normalised over another axis"
            fix = "set `dim` to the axis of the classes"
            yield _claim(analysis, op, f"{takes} over the classes", given, fix, made)


def _wrong_target(op: Op, call: LossCall) -> Iterator[Claim]:
    target = call.target
    if target and call.log_target and target.high > _SLACK:
        wrong = f"log-probabilities under `log_target=True`, and it reaches {target.high:.2g}"
        fix = "take the target's log_softmax, or drop log_target=True if it holds probabilities"
    elif target and not call.log_target and target.low < -_SLACK:
        wrong = f"probabilities, and it goes down to {target.low:.2g}"
        fix = "take the target's softmax, or pass log_target=True if it holds log-probabilities"
    else:
        return
    message = f"the target of `kl_div` must be {wrong}"
    marks: list[tuple[Op, str]] = [(op, "wrong target")]
    yield Claim(
        KIND, Severity.WARNING, message, site=op.site, label="given here", fix=fix, marks=[*marks]
    )


def _claim(
    analysis: Analysis, op: Op, takes: str, given: str, fix: str, made: Op | None = None
) -> Claim:
    """Build a claim that points at the activation if there is one, and otherwise at the loss."""
    message = f"`{_function(op)}` takes {takes}, and is given {given}"
    claim = Claim(KIND, Severity.WARNING, message, site=op.site, label=f"takes {takes}", fix=fix)
    claim.parameters = analysis.parameter_names(op.leaves)
    claim.marks.append((made or op, f"not {takes}"))
    if made:
        claim.message += f", by {analysis.names.actor(made)}"
        claim.spans.append((op.site, claim.label))
        claim.site, claim.label = _written(made), f"the {_plain(made)} is taken here"
    return claim


def _plain(op: Op) -> str:
    return op.name.rstrip("_")


def _written(activation: Op) -> Site | None:
    """The activation's line. For a layer in a `Sequential`, that is its constructor's line."""
    layer, site = activation.module, activation.site
    parent = layer.parent if layer and not layer.classes else None
    if not (layer and parent and parent.class_name == "Sequential"):
        return site
    built, _ = definition(layer)
    source = files.read(built.place.file) if built else None
    if built is None or source is None:
        return site
    calls = (each.node for each in bindings.of(source).calls.get(layer.class_name, ()))
    lines = range(built.place.line, (built.place.end_line or built.place.line) + 1)
    found = [node for node in calls if isinstance(node, ast.Call)]
    near = [node for node in found if node.lineno in lines]
    if not near and len(found) != 1:
        return site
    last = max(near or found, key=lambda node: (node.lineno, node.col_offset))
    return Site(source.place(last), None, site.caller if site else None)


# What `loss-input` says about a loss's targets.

_UNLABELLED_FOR = 8  # batches: a side task may have labels in only a few
# If this share of the rows sums to 1, then all the rows were meant to.
_MOST = 0.3
_MASKS = operations.MASKS | operations.named("setitem index_fill")
_SHARES_OUT = operations.named("scatter_add index_add")


def _targets(analysis: Analysis) -> Iterator[Claim]:
    facts = analysis.section(TargetFacts)
    for ignored in facts.ignored.values():
        if ignored.times and not ignored.ended:
            yield _all_ignored(analysis, ignored)
    for rows in facts.rows.values():
        if rows.whole > _MOST or rows.op.name != "mul":  # a product may weigh by anything
            yield _lost_mass(analysis, rows)
    for skip, count in analysis.incidents(SkippedToken):
        yield Claim(
            KIND,
            Severity.WARNING,
            "the labels are shifted twice: an output that has seen the inputs up to position "
            f"{skip.position} is scored against the one at {skip.position + 2}",
            site=skip.site,
            label="scored against the token after next",
            fix="shift only once: if the model shifts the labels itself, pass it a copy of its "
            "input",
            parameters=analysis.parameter_names(skip.loss.leaves),
            count=count,
            marks=[(skip.loss, "the token after next")],
        )


def _all_ignored(analysis: Analysis, ignored: IgnoredTargets) -> Claim:
    op, times = ignored.op, ignored.times
    others = analysis.leaves(op.leaves & analysis.parameters)
    is_all = not any(gradient_of(analysis, leaf).peak > 0 for leaf in others)
    batches = f"all {times:,} batches" if times > 1 else "the only batch"
    otherwise = Severity.WARNING if times >= _UNLABELLED_FOR else Severity.NOTE
    return Claim(
        KIND,
        Severity.ERROR if is_all else otherwise,
        f"every label is {ignored.index} (ignore_index) in {batches}, so this loss trains nothing",
        site=op.site,
        label="every label is ignored here",
        fix="check how the labels are masked, and whether truncation cuts off the answer",
        parameters=analysis.parameter_names(op.leaves),
        count=times,
        marks=[(op, "every label is ignored")],
        cause="every label is ignored",
        explains=("non-finite-gradient", "zero-gradient"),
    )


def _lost_mass(analysis: Analysis, rows: TargetRows) -> Claim:
    op, made, whole, empty, short = rows
    maker = made.name if made else ""
    # An empty row is padding, unless the rows were built by distributing mass among bins.
    is_lost = maker not in _MASKS and (short or (empty and maker in _SHARES_OUT))
    return Claim(
        KIND,
        Severity.WARNING if is_lost and whole > _MOST else Severity.NOTE,
        f"{1 - whole:.0%} of the target's rows do not sum to 1, so they are not distributions",
        site=(made and made.site) or op.site,
        label="the target is made here" if made and made.site else "given here",
        fix="make each row sum to 1; a row of zeros is right only for padding",
        spans=[(op.site, "scored against it here")] if made and made.site else [],
        parameters=analysis.parameter_names(op.leaves),
        marks=[(op, "its target is not a distribution")],
    )
