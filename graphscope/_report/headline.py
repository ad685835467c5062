"""What happened to the model, in one line; what the loss did; and what to try next."""

from __future__ import annotations

import itertools
import math
import statistics

from graphscope._facts.history import ParameterState, is_reduced
from graphscope._report.finding import Severity
from graphscope._report.names import counted
from graphscope._report.report import History, Report, Verdict

_MOST_LOSSES = 4
_FALL = 0.01  # of its size: a loss that sank by less has not fallen
_ENOUGH_STEPS = 5  # to tell whether a loss falls


def headline(report: Report) -> str:
    if report.comparison and report.verdict is not Verdict.INCONCLUSIVE:
        return report.comparison
    if report.alarms:
        severities = [finding.severity for finding in report.alarms]
        tally = (counted(severities.count(s), s.value) for s in Severity if s in severities)
        if harm := _divergence(report) or _harm(report) or _ending(report):
            return f"{' and '.join(tally)}. {harm[:1].upper()}{harm[1:]}."
        return f"{' and '.join(tally)}, although {coverage(report)}."
    if _is_too_early(report):
        steps = "the only step" if report.steps == 1 else f"all {report.steps:,} steps"
        return f"too early to tell: the learning rate was 0 in {steps}"
    if report.verdict is Verdict.INCONCLUSIVE:
        doubt = "graphscope itself failed" if report.faulty else report.doubt or "no backward ran"
        return f"inconclusive: {doubt}"
    return f"gradients flow: {coverage(report)}"


def coverage(report: Report) -> str:
    """`12 of 12 parameters were updated in 3 steps`."""
    counts = report.counts
    done = counts.training
    if done is None:  # the report was saved by a release that kept no states
        done = counts.nonzero if counts.moved is None else counts.moved
    elif not report.alarms:
        done += _idle_at_the_end(report)
    verb = "was updated" if done == 1 else "were updated"
    noun = "parameter" if counts.trained == len(report.parameters) else "trainable parameter"
    subject = f"{done:,} of {counted(counts.trained, noun)}"
    text = f"{subject} {verb if counts.moved is not None else 'got a gradient'}"
    return text + f" in {counted(report.steps, report.unit)}" * bool(report.steps)


# What a parameter in each state does: for one parameter, and for several.
_VERBS = {
    ParameterState.FROZEN: ("is frozen", "are frozen"),
    ParameterState.NO_GRADIENT: ("gets no gradient", "get no gradient"),
    ParameterState.ZERO_GRADIENT: ("gets only zeros", "get only zeros"),
    ParameterState.NON_FINITE: ("has a NaN or an infinity", "have a NaN or an infinity"),
    ParameterState.NOT_OPTIMIZED: ("is not optimized", "are not optimized"),
    ParameterState.NOT_MOVING: ("does not move", "do not move"),
    None: ("does not train", "do not train"),
}


def _harm(report: Report) -> str:
    """What has become of the parameters that the errors and warnings are about."""
    accused = {name for each in report.alarms for name in each.parameters}
    if not report.steps:
        return _ending(report) or "no backward ran in the block"
    duplicates = set(report.counts.duplicates)
    rows = [row for row in report.parameters if row.name not in duplicates]
    broken = [r for r in rows if r.name in accused and r.state is not ParameterState.TRAINING]
    if not broken:
        return ""
    subject = f"{len(broken):,} of {counted(len(rows), 'parameter')}"
    since = min(row.since or 1 for row in broken)
    if since > 1 and all(row.history and row.history[0][0] < since for row in broken):
        if not any(row.state is ParameterState.TRAINING for row in report.parameters):
            return f"no parameter has trained since step {since:,}"
        return f"{subject} stopped training at step {since:,}"
    states = {row.state for row in broken}
    return f"{subject} {_VERBS[states.pop() if len(states) == 1 else None][len(broken) > 1]}"


def _ending(report: Report) -> str:
    """Only the type of an exception, because a finding or a remark below has the rest."""
    if report.counts.failed_backwards:
        return "the backward pass raised an error"
    return report.doubt.partition(": ")[0]


def _divergence(report: Report) -> str:
    for loss in report.losses:
        name = f"`{loss.name}`" if len(report.losses) > 1 else "the loss"
        latest = reversed(loss.history)
        if broken := list(itertools.takewhile(lambda point: not math.isfinite(point[1]), latest)):
            step, before = broken[-1][0], loss.history[: -len(broken)]
            if not before:
                return f"{name} was inf or NaN from the start"
            # A long curve is a sample of the steps, and the history may have the one before.
            finite = {row.step for row in report.history if math.isfinite(row.loss or 0)}
            when = "at" if step - 1 in {before[-1][0], *finite} else "by"
            return f"training diverged {when} step {step:,}, and {name} has been inf or NaN since"
    return ""


def _is_too_early(report: Report) -> bool:
    is_still = report.counts.moved == 0 and report.counts.peak_lr == 0
    return is_still and report.verdict is Verdict.INCONCLUSIVE and not report.faulty


def details(report: Report) -> list[str]:
    """The sentences below the headline. An alarm speaks for itself."""
    if report.comparison or not report.steps or _is_too_early(report):
        return []
    if report.alarms:
        said = []
    elif report.verdict is Verdict.INCONCLUSIVE:
        said = [f"So far, {coverage(report)}.", *_lapses(report)]
    else:
        said = [*_lapses(report), *_losses(report), *clipping(report)]
    said += sharding(report)
    return [" ".join(said)] if said else []


def _losses(report: Report) -> list[str]:
    losses = [loss for loss in report.losses if loss.history]
    said = [] if report.stepped else ["optimizer.step() was not called."]
    if len(losses) > 1:  # they may pull against each other, so none need fall
        courses = [f"`{loss.name}` {_course(loss.history)}" for loss in losses[:_MOST_LOSSES]]
        said.append(f"Losses: {', '.join(courses)}{', ...' * (len(losses) > _MOST_LOSSES)}.")
    elif losses and report.stepped and (fell := _fell(losses[0].history)) is not None:
        said.append(
            f"The loss {'fell' if fell else 'did not fall'} ({_course(losses[0].history)})."
        )
        said += [] if fell else _learning_rate(report)
    elif losses and report.stepped and len(losses[0].history) > 1:
        said.append(f"The loss went from {_course(losses[0].history, ' to ')}.")
    return said


def _idle_at_the_end(report: Report) -> int:
    """How many parameters have moved, are not frozen, and did not train in their last step."""
    counts = report.counts
    frozen = sum(row.state is ParameterState.FROZEN and row.steps > 0 for row in report.parameters)
    return 0 if counts.training is None else max((counts.moved or 0) - frozen - counts.training, 0)


def _lapses(report: Report) -> list[str]:
    counts, said = report.counts, []
    if idle := _idle_at_the_end(report):
        said.append(f"{idle:,} of them did not train in the last step.")
    if counts.lapsed:
        said.append(f"{counted(counts.lapsed, 'parameter')} did not train in some earlier steps.")
    return said


def clipping(report: Report) -> list[str]:
    """The norms in the tables are those that the updates used, so they hide what was clipped."""
    rows = reversed(report.history)
    last = next((row for row in rows if is_reduced(row.grad_norm, row.clipped_norm)), None)
    if not (last and report.counts.clipped_steps):
        return []
    return [
        f"The gradients were clipped in {report.counts.clipped_steps:,} of "
        f"{counted(report.steps, 'step')}: in step {last.step:,}, from a norm of "
        f"{last.grad_norm:.3g} to {last.clipped_norm:.3g}."
    ]


def sharding(report: Report) -> list[str]:
    return ["Each norm is that of one rank's shard."] if report.is_sharded else []


def _fell(history: History) -> bool | None:
    """None if it is too short or too noisy to say: its ends and its thirds must agree."""
    values = [value for _, value in history]
    if len(values) < _ENOUGH_STEPS or not all(map(math.isfinite, values)):
        return None
    third = len(values) // 3
    means = statistics.fmean(values[:third]), statistics.fmean(values[-third:])
    pairs = (values[0], values[-1]), means
    if all(late < early - _FALL * abs(early) for early, late in pairs):
        return True
    return False if all(late >= early - abs(early) * _FALL / 10 for early, late in pairs) else None


def _course(history: History, between: str = " -> ") -> str:
    ends = (value for _, value in dict.fromkeys((history[0], history[-1])))
    return between.join(f"{v:.2f}" if 0.1 <= abs(v) < 1000 else f"{v:.3g}" for v in ends)


def _learning_rate(report: Report) -> list[str]:
    peak, wanted = report.counts.peak_lr, report.counts.set_lr
    if peak is None:
        return []
    if not wanted or peak >= wanted:
        return [f"The highest learning rate was {peak:.3g}."]
    why = ": the run ended during warm-up" * report.counts.warming_up
    share = f"{100 * peak / wanted:.2g}% of the {wanted:.3g} you set"
    return [f"The learning rate peaked at {peak:.3g}, {share}{why}."]


def advice(report: Report) -> str:
    """Spelt for the way in: a shell has no `t`, and Python no flags."""

    def option(name: str, value: object = True) -> str:
        if report.way_in == "python":
            return f"{name}={value}"
        return f"--{name}" if value is True else f"--{name} {value}"

    if report.comparison:
        return ""
    if report.alarms:
        return f"{option('pdb')} stops where it begins" if _divergence(report) else ""
    if _is_too_early(report):
        return f"run more steps ({option('steps', max(_ENOUGH_STEPS, 2 * report.steps))})"
    if report.verdict is not Verdict.CLEAN or len(report.losses) != 1:
        return ""
    if not report.stepped or _fell(report.losses[0].history) is not False:
        return ""
    table = f"{report.trace_variable}.layers"
    if report.way_in == "shell":
        table = "--table layers"
    elif not report.trace_variable:
        naming = "%%graphscope t" if report.way_in == "magic" else "trace() as t"
        table = f"t.layers (after `{naming}`)"
    ways = [f"{table} shows each layer's gradient"]
    if not report.probed:
        ways.append(f"{option('probe')} tests the model's structure")
    elif not any(row.output for row in report.layers):
        ways.append(f"{option('values')} adds its output")
    return f"to see why the loss does not fall, {', and '.join(ways)}"
