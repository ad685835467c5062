"""`graphscope fix`: edits that have been tried."""

from __future__ import annotations

import os
import sys
import time
from argparse import Namespace
from typing import TYPE_CHECKING

from graphscope._cli.mending import Mender, Result, identity
from graphscope._cli.misuse import MisuseError
from graphscope._cli.outputs import say
from graphscope._cli.program import program_of
from graphscope._cli.trial import Trial, TrialError
from graphscope._fixes.workspace import Workspace, WorkspaceError
from graphscope._render.wording import printable
from graphscope._report.names import counted

if TYPE_CHECKING:
    pass


def main(options: Namespace) -> int:
    program, workspace = program_of(options), Workspace(started=time.time())
    say(
        f"graphscope will run {program.target} several times, each for up to "
        f"{counted(options.steps, 'step')}. Whatever the program writes, it will write each time."
    )
    try:
        result = Mender(Trial(program, options.steps, options.timeout), workspace, say).mend()
    except TrialError as error:
        raise MisuseError(f"cannot try anything on {program.target}: {error}") from None
    _report_fixes(result)
    sys.stdout.flush()
    sys.stdout.buffer.write(workspace.diff(result.texts))
    sys.stdout.flush()
    if result.texts and options.write:
        try:
            workspace.write(result.texts)
        except (WorkspaceError, OSError) as error:
            raise MisuseError(f"the edits were not written: {error}") from None
        say(f"wrote {', '.join(map(os.path.relpath, result.texts))}")
    elif result.texts:
        say("No file was changed. Pass --write, or pipe this to `git apply`.")
    return int(bool(result.after.alarms or result.after.error))


def _report_fixes(result: Result) -> None:
    """On stdout ahead of the diff, where `git apply` and `patch` pass over it."""
    before, after = result.before, result.after
    lines = [f"mended: {finding}" for finding in result.mended]
    if result.mended:
        had, has = (each.coverage.partition(" parameter")[0] for each in (before, after))
        lines.append(f"before: {had} parameters got a gradient; after: {has}")
        lines.append(f"the first loss is unchanged: {before.losses[0]:.6g}")
        if after.stopped:
            lines.append("the runs ended at the step limit: what comes after it was not tried")
        if before.error and not after.error:
            lines.append(f"it no longer raises {before.error.partition(':')[0]}")
    for finding, _ in after.alarms:
        lines += [
            f"not mended: {finding}",
            f"  {result.refusals[identity(finding)]}",
            f"  advice: {finding.fix}",
        ]
    if not before.alarms:
        failed = f"the program raised {before.error}, for a reason that graphscope has no check for"
        lines.append(f"Nothing to fix: {failed if before.error else before.coverage}.")
    for line in lines:
        print(printable(line))
