"""What `graphscope fix` says about its result."""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._fix.launch import Outcome
from graphscope._fix.verify import Result, identity
from graphscope._report.names import counted


def describe(result: Result, step_limit: int) -> Iterator[str]:
    after = result.after
    if result.fixed:
        yield _headline(result)
        yield from (f"  was: {finding}" for finding in result.fixed)
        yield from (f"  not compared: {each}" for each in dict.fromkeys(result.not_compared))
        if after.steps >= step_limit and not after.error:
            yield f"  not tried: whatever the program does after step {step_limit}"
    for finding, *_ in after.alarms:
        yield f"Not fixed: {finding}"
        yield f"  {result.rejections[identity(finding)]}"
        yield f"  advice: {finding.fix}"
    if after.refusal:
        yield from f"The program stopped at {after.refusal}".splitlines()
        yield "A trial may not write there or use the network, so nothing was touched."
        yield "To let it, run fix on a copy of your files, with --allow-side-effects."
    elif after.alarms:
        if after.error:
            yield f"The program fails with {after.error}"
    elif shortfall := _shortfall(after):
        yield f"{'But' if result.fixed else 'Nothing was tried:'} {shortfall.rstrip('.')}."
    elif not result.fixed:
        yield f"Nothing to fix: {after.coverage}."


def exit_status(outcome: Outcome) -> int:
    return 1 if outcome.alarms else 3 if _shortfall(outcome) else 0


def _headline(result: Result) -> str:
    before, after = result.before, result.after
    gains = []
    if before.error and not after.error:
        gains.append(f"the {before.error.partition(':')[0]} is gone")
    if after.with_grad == after.trainable > 1:
        gains.append(f"all {after.trainable:,} parameters get a gradient")
    else:
        verb = "gets" if after.trainable == 1 else "get"
        gains.append(
            f"{after.with_grad:,} of {counted(after.trainable, 'parameter')} {verb} a gradient"
        )
    if before.with_grad < after.with_grad and not before.error:
        gains[-1] += f" ({before.with_grad:,} did before)"
    verdict = "Partly fixed" if after.alarms or after.error else "Fixed"
    return f"{verdict}: {', '.join(gains)}, and the loss is unchanged."


def _shortfall(outcome: Outcome) -> str:
    """Why a run with no finding is still no success."""
    if outcome.error:
        return f"the program failed with {outcome.error}, which no finding explains"
    if not outcome.steps:
        return "no backward ran"
    if outcome.faulty:
        return "a fault of graphscope's own may have hidden findings; `graphscope run` shows it"
    return outcome.refusal or outcome.doubt
