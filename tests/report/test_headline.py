"""The first lines of a diagnosis say what happened to the model, and the last what to try."""

import math
from dataclasses import replace

import pytest
import reports

from graphscope._facts.history import ParameterState
from graphscope._report.report import Summary

FLAT = [7.59, 7.7, 7.6, 7.65, 7.62, 7.77]
HEALTHY = Summary(12, 12, 12, 12, frozen=76, peak_lr=1e-3)


def said(summary=HEALTHY, losses=FLAT, **fields):
    fields = {"steps": len(losses), "losses": reports.curve(losses)} | fields
    return " ".join(str(reports.diagnosis(summary=summary, **fields)).split())


def test_a_clean_run_in_warm_up():
    summary = Summary(12, 12, 12, 12, frozen=76, peak_lr=5.5e-6, set_lr=1e-3, warming_up=True)
    assert said(summary).startswith(
        "graphscope: gradients flow: 12 of 12 trainable parameters were updated in 6 steps "
        "The loss did not fall (7.59 -> 7.77). The learning rate peaked at 5.5e-06, 0.55% "
        "of the 0.001 you set: the run ended during warm-up. next: "
    )


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        (FLAT, "The loss did not fall (7.59 -> 7.77). The highest learning rate was 0.001."),
        ([4, 3, 3.2, 2, 2.1, 1], "The loss fell (4.00 -> 1.00)."),
        ([-1, -2, -3, -4, -5, -6], "The loss fell (-1.00 -> -6.00)."),
        ([1, 9, 9, 2, 1, 2], "The loss went from 1.00 to 2.00."),  # an easy first batch
        ([1, 2], "The loss went from 1.00 to 2.00."),
    ],
)
def test_a_loss_is_judged_only_if_its_course_is_plain(losses, words):
    text = said(losses=losses)
    assert words in text
    assert ("next:" in text) == ("did not fall" in words)


def test_several_losses_are_named_and_not_judged():
    losses = reports.curve(FLAT, "d_loss") + reports.curve(FLAT[::-1], "g_loss")
    text = str(reports.diagnosis(losses=losses))
    assert "Losses: `d_loss` 7.59 -> 7.77, `g_loss` 7.77 -> 7.59." in text


@pytest.mark.parametrize(
    ("way_in", "spelt", "never"),
    [
        ("python", ["t.layers", "probe=True"], "--"),
        ("shell", ["--table layers", "--probe"], "t.layers"),
        ("magic", ["t.layers", "--probe"], "probe="),
    ],
)
def test_advice_is_spelt_for_the_way_in(way_in, spelt, never):
    advice = said(way_in=way_in).partition("next:")[2]
    assert all(each in advice for each in spelt)
    assert never not in advice
    assert "probe" not in said(way_in=way_in, probed=True)


def test_a_rate_of_zero_is_too_early_to_tell():
    summary = Summary(12, 12, 6, 0, peak_lr=0.0)
    assert said(summary, [1.0], doubt="no weight moved", way_in="shell") == (
        "graphscope: too early to tell: the learning rate was 0 in the only step "
        "next: run more steps (--steps 5)"
    )


def with_states(*states):
    """Each is a state and the step from which it holds. The finding names those that do not train."""
    rows = [
        replace(reports.fed(f"w{n}"), state=ParameterState(state), since=since)
        for n, (state, since) in enumerate(states)
    ]
    accused = [row.name for row in rows if row.state != "training"]
    return {"parameters": tuple(rows), "findings": (reports.finding(parameters=accused),)}


TRAINS = ("training", 1)


@pytest.mark.parametrize(
    ("states", "words"),
    [
        ([TRAINS, ("no gradient", 1)], "1 of 2 parameters gets no gradient."),
        ([("zero gradient", 1)] * 2, "2 of 2 parameters get only zeros."),
        ([("not moving", 1), ("not optimized", 1)], "2 of 2 parameters do not train."),
        ([TRAINS, ("no gradient", 3)], "1 of 2 parameters stopped training at step 3."),
        ([("frozen", 3)] * 2, "No parameter has trained since step 3."),
    ],
)
def test_an_alarms_headline_says_what_became_of_the_parameters(states, words):
    assert said(**with_states(*states)).startswith(f"graphscope: 1 error. {words}")


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        ([1, 9, math.inf, math.nan], ". Training diverged at step 3, and the loss has been"),
        ([math.nan] * 2, ". The loss was inf or NaN from the start."),
        ([1, math.nan, 1], ", although 12 of 12 trainable parameters were updated in 3 steps."),
    ],
)
def test_an_alarms_headline_says_what_became_of_the_loss(losses, words):
    text = said(losses=losses, findings=(reports.finding(),))
    assert text.startswith(f"graphscope: 1 error{words}")
