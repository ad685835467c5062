"""A repository's tracked files as they were at a commit.

Only git's plumbing is used, with an index of our own, so the repository is never written to.
"""

from __future__ import annotations

import filecmp
import functools
import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from graphscope._launch.overlay import Overlay
from graphscope._launch.program import Program

_SUBMODULE = "160000"  # git's mode for one
_NO_SIDE_EFFECTS = ("core.hooksPath=" + os.devnull, "core.fsmonitor=false", "core.splitIndex=false")
# Python trusts cached bytecode if its source has the same size and time, so an old file gets a
# time that no file of the working tree has: the first second of the year 2000.
_LONG_AGO = 946_684_801


class GitError(ValueError):
    """Why the files of a revision cannot be had, in one line."""


@dataclass
class Revision:
    """How the working tree differs from a commit. All paths are absolute and real."""

    name: str  # the abbreviated hash
    tracked: set[Path] = field(default_factory=set)  # at the commit
    # Each file that differs, with a copy of it as it was, or None if it has been added since.
    changed: dict[Path, Path | None] = field(default_factory=dict)

    def show_in(self, overlay: Overlay) -> None:
        """Make a run see the old files in place of the working tree's."""
        if any(overlay.is_writable(str(path)) for path in self.changed):
            raise GitError("the repository lies in a library's cache, which cannot be redirected")
        for path in self.changed:
            if os.path.lexists(overlay.reading(str(path), follow=False)):
                overlay.remove(str(path))
        for folder in self._new_folders():
            if os.path.lexists(overlay.reading(str(folder))):
                overlay.remove(str(folder))
        for path, old in self.changed.items():
            if old:
                for folder in reversed(path.parents):
                    if not os.path.isdir(overlay.reading(str(folder))):
                        os.makedirs(overlay.writing(str(folder)), exist_ok=True)
                twin = overlay.writing(str(path), keep=False, follow=False)
                shutil.copy(old, twin, follow_symlinks=False)
                if not old.is_symlink():
                    os.utime(twin, (_LONG_AGO, _LONG_AGO))

    def _new_folders(self) -> list[Path]:
        """Those that hold only added files. Python would import an empty one as a package."""

        @functools.cache
        def is_new(path: Path) -> bool:
            if path in self.changed or path.name == "__pycache__":
                return True
            return path in folders and path.is_dir() and all(map(is_new, path.iterdir()))

        folders = {folder for path in self.changed for folder in path.parents}
        folders -= {Path.cwd().resolve(), *(each for path in self.tracked for each in path.parents)}
        return sorted(filter(is_new, folders))

    def lacks(self, program: Program) -> bool:
        """Whether the program's own file has been added since."""
        if not program.is_module:
            target = Path(program.target).resolve()
            return any(
                each in self.changed and not self.changed[each]
                for each in (target, target / "__main__.py")
            )
        module = program.target.replace(".", "/")
        patterns = (f"{module}.py", f"{module}/__main__.py")
        matches = [p for p in (*self.tracked, *self.changed) if any(map(p.match, patterns))]
        return bool(matches) and self.tracked.isdisjoint(matches)


def find_revision(name: str, program: Program, scratch: Path) -> Revision:
    """Look it up in the program's repository, and copy the files that differ into `scratch`."""
    if shutil.which("git") is None:
        raise GitError("--git needs git, which is not on the PATH")
    here, beside = program.folders()
    root = _root(here if program.is_module else beside, here)
    try:
        commit = _git(
            root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"
        ).strip()
    except GitError:
        raise GitError(f"the repository {root} has no commit called {name!r}") from None
    revision = Revision(_git(root, "rev-parse", "--short", commit).strip())
    _add_repository(revision, root, commit, scratch)
    if revision.lacks(program):
        raise GitError(f"{program.target} did not exist at {name} ({revision.name})")
    return revision


def _root(*folders: Path) -> Path:
    for folder in folders:
        try:
            return Path(_git(folder, "rev-parse", "--show-toplevel").rstrip("\n")).resolve()
        except GitError as error:
            reason = str(error)
    raise GitError(f"--git needs a repository, and git finds none for {folders[0]}: {reason}")


def _add_repository(revision: Revision, root: Path, commit: str, scratch: Path) -> None:
    names = _git(root, "ls-tree", "-r", "-z", "--name-only", commit).split("\0")[:-1]
    revision.tracked.update(root / name for name in names)
    scratch.mkdir(parents=True)
    to_copy = []
    for number, (name, mode, blob) in enumerate(_differences(root, commit)):
        if root / name not in revision.tracked:
            revision.changed[root / name] = None
        elif mode != _SUBMODULE:
            to_copy.append(name)
        elif (root / name / ".git").exists():
            try:
                _add_repository(revision, root / name, blob, scratch / f"submodule{number}")
            except GitError as error:
                raise GitError(f"cannot read the submodule {name} as it was: {error}") from None
        else:
            raise GitError(f"the submodule {name} has changed, and is not checked out")
    # A checkout applies the repository's filters, such as those of line endings and of Git LFS.
    index, copies = str(scratch / "index"), scratch / "files"
    _git(root, "read-tree", commit, index=index)
    listing = "".join(f"{name}\0" for name in to_copy)
    _git(root, "checkout-index", f"--prefix={copies}/", "-z", "--stdin", index=index, text=listing)
    for name in to_copy:
        if not _is_same(root / name, copies / name):
            revision.changed[root / name] = copies / name


def _differences(root: Path, commit: str) -> Iterator[tuple[str, str, str]]:
    """The name, the old mode and the old hash of each file that may differ.

    `git diff` would rewrite the index. This command lists a file that was merely touched instead.
    """
    parts = _git(root, "diff-index", "--raw", "-z", "--ignore-submodules=untracked", commit, "--")
    *fields, _ = parts.split("\0")
    for line, name in zip(fields[::2], fields[1::2], strict=True):
        mode, _, blob, *_ = line.removeprefix(":").split()
        yield name, mode, blob


def _is_same(path: Path, old: Path) -> bool:
    if path.is_symlink() or old.is_symlink():
        return path.is_symlink() and old.is_symlink() and path.readlink() == old.readlink()
    return path.is_file() and filecmp.cmp(path, old, shallow=False)


def _git(folder: Path, *words: str, index: str | None = None, text: str = "") -> str:
    options = [word for setting in _NO_SIDE_EFFECTS for word in ("-c", setting)]
    variables = (
        os.environ | {"GIT_OPTIONAL_LOCKS": "0"} | ({"GIT_INDEX_FILE": index} if index else {})
    )
    done = subprocess.run(
        ["git", *options, *words],
        cwd=folder,
        env=variables,
        input=os.fsencode(text),
        capture_output=True,
        check=False,
    )
    if done.returncode:
        raise GitError(os.fsdecode(done.stderr).strip().partition("\n")[0].removeprefix("fatal: "))
    return os.fsdecode(done.stdout)
