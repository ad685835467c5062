"""`graphscope fix`: edits that have been tried."""

from __future__ import annotations

import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator

from graphscope._cli.misuse import MisuseError
from graphscope._cli.outputs import say
from graphscope._cli.program import program_of
from graphscope._fix.launch import FilesChangedError, Launcher, Outcome, TrialError
from graphscope._fix.sandbox.tree import MAX_FILES
from graphscope._fix.verify import PatchVerifier, Result, identity
from graphscope._fix.workspace import Workspace, WorkspaceError
from graphscope._render.wording import printable
from graphscope._report.names import counted

_NOTICE = (
    "graphscope will run {target} several times, each for up to {steps}.",
    "What it writes from Python goes to a scratch folder. What a subprocess or compiled code",
    "(h5py, pyarrow) writes does not: fix stops if this folder or the script's changes, but cannot",
    "see writes elsewhere, or what is sent over the network.",
)
_MAX_NAMED = 20


def main(options: Namespace) -> int:
    program, workspace = program_of(options), Workspace(started=time.time())
    if program.target.lower().endswith(".ipynb"):
        raise MisuseError(
            "fix edits scripts, not notebooks. Export this one with `jupyter nbconvert --to "
            "script`, or make the edit that its finding suggests by hand."
        )
    launcher = Launcher(program, options.steps, options.timeout)
    for line in _NOTICE:
        say(line.format(target=program.target, steps=counted(options.steps, "step")))
    try:
        result = PatchVerifier(launcher, workspace, say).run()
    except TrialError as error:
        reason, stderr = error.args
        _show_stderr(stderr)
        raise MisuseError(f"cannot try anything on {program.target}: {reason}") from None
    except FilesChangedError as error:
        names = [os.path.relpath(path) for path in error.args]
        more = f" and {len(names) - _MAX_NAMED} more" * (len(names) > _MAX_NAMED)
        raise MisuseError(
            f"stopped, with no edit made: {', '.join(names[:_MAX_NAMED])}{more} changed during a "
            "run. If the program did that, it writes in a way that cannot be redirected."
        ) from None

    # The report is on stdout ahead of the diff, where `git apply` and `patch` pass over it.
    report = "".join(f"{printable(line)}\n" for line in _report(result, options.steps))
    sys.stdout.flush()
    sys.stdout.buffer.write(report.encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.write(workspace.diff(result.texts))
    sys.stdout.flush()
    after = result.after
    if after.error or not after.steps:
        _show_stderr(after.stderr)
    if result.texts and options.write:
        try:
            workspace.write(result.texts)
        except (WorkspaceError, OSError) as error:
            raise MisuseError(f"the edits were not written: {error}") from None
        say(f"wrote {', '.join(map(os.path.relpath, result.texts))}")
    elif result.texts:
        checked = "files" if launcher.checked_all else f"first {MAX_FILES:,} files"
        say(f"The {checked} in this folder are as they were. Pass --write, or pipe to `git apply`.")
    return 1 if after.alarms else 3 if after.faulty else int(_shortfall(after) is not None)


def _show_stderr(stderr: str) -> None:
    if stderr:
        say("The program's standard error ends:")
        for line in stderr.splitlines():
            say(f"  {line}")


def _shortfall(outcome: Outcome) -> str | None:
    """Why a run with no finding is still no success."""
    if outcome.error:
        return f"the program failed with {outcome.error}, which no finding explains"
    if not outcome.steps:
        return "no backward ran"
    if outcome.faulty:
        return "a fault of graphscope's own may have hidden findings; `graphscope run` shows it"
    return outcome.doubt or None


def _report(result: Result, limit: int) -> Iterator[str]:
    before, after = result.before, result.after
    for mend in result.fixes:
        yield from (f"mended: {finding}" for finding in mend.findings)
        yield from (f"  {line}" for line in mend.evidence)
    if result.fixes:
        had, has = (each.has_grad for each in (before, after))
        yield f"before: {had} parameters got a gradient; after: {has}"
        if before.error and not after.error:
            yield f"it no longer raises {before.error.partition(':')[0]}"
        if after.steps >= limit and not after.error:
            yield "the runs ended at the step limit: what comes after it was not tried"
    for finding, *_ in after.alarms:
        yield f"not mended: {finding}"
        yield f"  {result.refusals[identity(finding)]}"
        yield f"  advice: {finding.fix}"
    if after.alarms:
        if after.error:
            yield f"the program fails with {after.error}"
    elif shortfall := _shortfall(after):
        yield f"{'But' if result.fixes else 'Nothing was tried:'} {shortfall.rstrip('.')}."
    elif not result.fixes:
        yield f"Nothing to fix: {after.coverage}."
