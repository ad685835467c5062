"""The libraries' caches, which a sandboxed run may write to.

A library writes its cache from Python and reads it from compiled code, or the other way round, so
those writes cannot be redirected. But a cache variable often names a whole work disk, which also
holds the user's checkpoints. The run then gets a private cache of links to the real one's entries,
and may write only to the entries that have the library's own layout.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

# Compiled code writes to these, and they are quick to fill again, so each sandbox has its own.
_PRIVATE = (
    "TORCHINDUCTOR_CACHE_DIR",
    "HF_XET_CACHE",
    "MIOPEN_USER_DB_PATH",
    "MIOPEN_CUSTOM_CACHE_DIR",
)


@dataclass
class Caches:
    """What a sandbox needs to know about the caches."""

    writable: list[str] = field(default_factory=list)  # real folders
    variables: dict[str, str] = field(default_factory=dict)  # which name the private caches


class _Cache(NamedTuple):
    """One library's cache."""

    variables: tuple[str, ...]  # that name its folder; the first one that is set counts
    default: Path
    is_own: Callable[[Path], object]  # whether the library made this subfolder


@contextlib.contextmanager
def prepared(private: Path) -> Iterator[Caches]:
    """Make the private caches in the given folder, and find the real ones that are writable."""
    result = Caches(variables={name: str(private / name.lower()) for name in _PRIVATE})
    base = _folder("XDG_CACHE_HOME", Path.home() / ".cache")
    whole = [(_folder("TORCH_HOME", base / "torch") / "hub" / "checkpoints").resolve()]
    for cache in _caches(base):
        named = next(filter(None, map(os.environ.get, cache.variables)), None)
        folder = Path(named or cache.default).expanduser().resolve()
        entries = _entries(folder)
        # The entries that are links may lead anywhere, so they never count as the library's.
        subfolders = [each for each in entries if os.path.isdir(each) and not os.path.islink(each)]
        own = list(filter(cache.is_own, subfolders))
        if not named and own == subfolders and all(map(_is_marker, set(entries) - set(own))):
            whole.append(folder)
            continue
        result.writable += map(str, own)
        links = private / cache.variables[0].lower()
        with contextlib.suppress(OSError):  # Windows may not allow links; the redirect remains
            links.mkdir(parents=True)
            for entry in entries:
                (links / entry.name).symlink_to(entry)
            result.variables[cache.variables[0]] = str(links)
    result.writable += map(str, whole)
    here = Path.cwd().resolve()
    result.writable = [folder for folder in result.writable if not here.is_relative_to(folder)]
    with _existing(whole):
        yield result


def _caches(base: Path) -> list[_Cache]:
    hub = _folder("HF_HOME", base / "huggingface")
    triton = _folder("TRITON_HOME", Path.home()) / ".triton" / "cache"
    return [
        _Cache(
            ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"),
            hub / "hub",
            lambda entry: re.match(r"(models|datasets|spaces|kernels)--|\.locks$", entry.name),
        ),
        _Cache(("HF_DATASETS_CACHE",), hub / "datasets", _is_prepared_dataset),
        _Cache(("TORCH_EXTENSIONS_DIR",), base / "torch_extensions", _is_extension),
        _Cache(  # each subfolder is named after a hash
            ("TRITON_CACHE_DIR",),
            triton,
            lambda entry: re.fullmatch(r"[A-Z2-7]{52}|[0-9a-f]{32,64}", entry.name),
        ),
    ]


def _is_prepared_dataset(entry: Path) -> bool:
    """`datasets` writes NAME/CONFIG/VERSION, and names its downloads after their hashes.

    Only the folder's first entry is looked at, because a user's folder may be huge.
    """
    with contextlib.suppress(OSError, StopIteration), os.scandir(entry) as listing:
        first = Path(next(listing).path)
        if entry.name == "downloads":
            return bool(re.fullmatch(r"extracted|[0-9a-f]{64}(\.\w+)?", first.name))
        patterns = ("[0-9]*.*.*/dataset_info.json", "[0-9]*.*.*/*/dataset_info.json")
        return any(any(first.glob(pattern)) for pattern in patterns)
    return False


def _is_extension(entry: Path) -> bool:
    """In its default folder, torch has a subfolder for each version of Python and CUDA."""
    is_built = os.path.exists(entry / "build.ninja") and not os.path.exists(entry / "CMakeFiles")
    return is_built or bool(re.fullmatch(r"py\d+t?_(cpu|cu\d+|rocm\w+)", entry.name))


def _is_marker(file: Path) -> bool:
    return bool(re.fullmatch(r".*\.lock|version\w*\.txt|CACHEDIR\.TAG", file.name))


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []


@contextlib.contextmanager
def _existing(folders: list[Path]) -> Iterator[None]:
    """Landlock needs each folder to exist. One that was made for it is removed again if unused."""
    missing = sorted(
        {p for each in folders for p in (each, *each.parents) if not os.path.exists(p)}
    )
    for folder in missing:
        with contextlib.suppress(OSError):
            folder.mkdir()
    try:
        yield
    finally:
        for folder in reversed(missing):
            with contextlib.suppress(OSError):
                folder.rmdir()


def _folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()
