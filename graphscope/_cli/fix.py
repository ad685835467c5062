"""`graphscope fix`: edits that have been tried."""

from __future__ import annotations

import sys
import time
from argparse import Namespace

from graphscope._cli.misuse import MisuseError
from graphscope._cli.outputs import say
from graphscope._cli.program import join_command, program_of
from graphscope._fix import verify
from graphscope._fix.launch import Launcher, TrialError
from graphscope._fix.verify import PatchVerifier
from graphscope._fix.workspace import Workspace, WorkspaceError, relative_name
from graphscope._launch.confine import find_obstacle
from graphscope._launch.program import Program
from graphscope._report.names import counted, printable


def main(options: Namespace) -> int:
    program = program_of(options.program, options.is_module)
    workspace = Workspace(started=time.time())
    confined = not options.allow_side_effects
    _check_can_try(program, confined)
    effects = "side effects: see --help" if confined else "side effects are allowed"
    say(f"Running {program.target} a few times, {counted(options.steps, 'step')} each ({effects}).")
    launcher = Launcher(program, options.steps, options.timeout, confined)
    try:
        with launcher.started():
            result = PatchVerifier(launcher, workspace, say).run()
    except TrialError as error:
        reason, stderr = error.args
        _show_stderr(stderr)
        raise MisuseError(f"cannot try anything on {program.target}: {reason}") from None

    # The text is on stdout ahead of the diff, where `git apply` and `patch` pass over it.
    text = "".join(f"{printable(line)}\n" for line in verify.describe(result, options.steps))
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.write(workspace.diff(result.texts))
    sys.stdout.flush()
    if result.after.error or not result.after.steps:
        _show_stderr(result.after.stderr)
    if result.texts and options.write:
        try:
            workspace.write(result.texts)
        except (WorkspaceError, OSError) as error:
            raise MisuseError(f"the edits were not written: {error}") from None
        say(f"Wrote {', '.join(map(relative_name, result.texts))}.")
    elif result.texts:
        say(f"To apply it: graphscope fix --write {join_command(options.words[1:])}")
    return verify.exit_status(result.after)


def _check_can_try(program: Program, confined: bool) -> None:
    if program.target.lower().endswith(".ipynb"):
        raise MisuseError(
            "fix edits scripts, not notebooks. Export this one with `jupyter nbconvert --to "
            "script`, or make the edit that its finding suggests by hand."
        )
    if confined and (obstacle := find_obstacle(program.folders())):
        raise MisuseError(
            f"fix runs {program.target} several times, and cannot keep those runs away from your "
            f"files here: {obstacle}. Nothing was run. To go ahead all the same, run fix on a copy "
            "of your files, with --allow-side-effects."
        )


def _show_stderr(stderr: str) -> None:
    if stderr:
        say("The program's standard error ends:")
        for line in stderr.splitlines():
            say(f"  {line}")
