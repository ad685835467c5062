"""What happened to the model, in one line; what the loss did; and what to try next."""

from __future__ import annotations

import itertools
import math
import statistics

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
        return f"{' and '.join(tally)}: {_divergence(report) or _harm(report)}"
    if _is_too_early(report):
        steps = "the only step" if report.steps == 1 else f"all {report.steps:,} steps"
        return f"too early to tell: the learning rate was 0 in {steps}"
    if report.verdict is Verdict.INCONCLUSIVE:
        doubt = "graphscope itself failed" if report.faulty else report.doubt or "no backward ran"
        return f"inconclusive: {doubt}"
    return f"gradients flow{' in what could be seen' * bool(report.gaps)}: {coverage(report)}"


def coverage(report: Report) -> str:
    """`12 of 12 trainable parameters were updated in 3 steps (76 more are frozen)`."""
    counts = report.counts
    done = counts.nonzero if counts.moved is None or not counts.nonzero else counts.moved
    verb = "was updated" if done == 1 else "were updated"
    # With notes to account for the rest, "46 of 76" would read as a failure.
    is_explained = 0 < done < counts.trained <= done + counts.noted
    subject = counted(done, "trainable parameter") if is_explained else _of(done, counts.trained)
    text = f"{subject} {verb if counts.moved is not None else 'got a gradient'}"
    if report.steps:
        text += f" in {counted(report.steps, report.unit)}"
    asides = {
        "{:,} got only zeros": 0 if is_explained else counts.reached - counts.nonzero,
        "{:,} got a gradient but did not move": 0 if is_explained else counts.nonzero - done,
        "{:,} more idle, as a note explains": counts.noted,
        "{:,} more frozen": counts.frozen,
        "{:,} more not trained": counts.apart,
    }
    aside = "; ".join(words.format(count) for words, count in asides.items() if count)
    return f"{text} ({aside})" if aside else text


def _of(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} trainable parameter{'s' * (whole != 1)}"


def _harm(report: Report) -> str:
    """The first link of the training step that is broken."""
    counts, accused = report.counts, {name for each in report.alarms for name in each.parameters}
    stopped = sum(
        bool(r.history) and r.norm is None for r in report.parameters if r.name in accused
    )
    if not report.steps or not counts.trained:
        return report.doubt or "no trainable parameter was seen"
    if not counts.nonzero:
        cause = "every gradient is zero" if counts.reached else "no parameter gets a gradient"
        return f"your model is not learning: {cause}"
    if lacking := counts.trained - counts.nonzero:
        zeros = counts.reached - counts.nonzero
        what = "only zeros" if zeros == lacking else "no gradient" + ", or only zeros" * bool(zeros)
        return f"{_of(lacking, counts.trained)} got {what}"
    if counts.moved == 0:
        return "your model is not learning: gradients arrive, but no weight moves"
    if counts.moved is not None and counts.moved < counts.trained:
        return f"{_of(counts.trained - counts.moved, counts.trained)} did not move"
    if stopped:
        return f"{_of(stopped, counts.trained)} stopped getting a gradient"
    return report.doubt or "gradients arrive, but training may not do what you meant"


def _divergence(report: Report) -> str:
    for loss in report.losses:
        name = f"`{loss.name}`" if len(report.losses) > 1 else "the loss"
        latest = reversed(loss.history)
        if broken := list(itertools.takewhile(lambda point: not math.isfinite(point[1]), latest)):
            step, before = broken[-1][0], loss.history[: -len(broken)]
            if not before:
                return f"{name} was inf or NaN from the start"
            when = "at" if before[-1][0] == step - 1 else "by"  # a long history is a sample
            return f"training diverged {when} step {step:,}, and {name} has been inf or NaN since"
    return ""


def _is_too_early(report: Report) -> bool:
    is_still = report.counts.moved == 0 and report.counts.peak_lr == 0
    return is_still and report.verdict is Verdict.INCONCLUSIVE and not report.faulty


def details(report: Report) -> list[str]:
    """The sentences below the headline. An alarm speaks for itself."""
    if report.alarms or report.comparison or not report.steps or _is_too_early(report):
        return []
    if report.verdict is Verdict.INCONCLUSIVE:
        return [f"So far, {coverage(report)}."]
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
    elif losses:
        said.append(f"The loss: {_course(losses[0].history)}.")
    return [" ".join(said)] if said else []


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


def _course(history: History) -> str:
    ends = (value for _, value in dict.fromkeys((history[0], history[-1])))
    return " -> ".join(f"{v:.2f}" if 0.1 <= abs(v) < 1000 else f"{v:.3g}" for v in ends)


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
    if report.verdict is not Verdict.CLEAN:
        return ""
    table = "--table layers" if report.way_in == "shell" else "t.layers"
    ways = [f"{table} shows each layer's gradient"]
    if not report.probed:
        ways.append(f"{option('probe')} tests the model's structure")
    elif not any(row.output for row in report.layers):
        ways.append(f"{option('values')} adds its output")
    return f"if it still does not learn, {', and '.join(ways)}"
