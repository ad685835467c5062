"""Having Linux refuse every write that a run makes outside a few folders.

Landlock covers creating, writing, deleting and renaming. It does not cover a file's mode, owner,
times or extended attributes, so a seccomp filter turns those calls into no-ops. Neither needs a
privilege, and both bind every process that the run starts. The numbers are those of the kernel's
headers: linux/landlock.h, linux/seccomp.h, linux/filter.h and asm/unistd.h.
"""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _REMOVE_OR_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_CONNECT_TCP, _SCOPE_SIGNAL = 1 << 1, 1 << 1
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 22, 38
_SHARED_MEMORY = "/dev/shm"  # a DataLoader's workers create and delete files here


class _SystemCalls(NamedTuple):
    """One architecture's numbers."""

    architecture: int
    truncate: int
    set_attribute: tuple[int, ...]  # every form of chmod, chown, utime, setxattr and removexattr


_NEWER = (452, 463, 466, 469)  # these have the same number everywhere
_SYSTEM_CALLS = {
    "x86_64": _SystemCalls(
        0xC000003E,
        76,
        (90, 91, 92, 93, 94, 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280, *_NEWER),
    ),
    "aarch64": _SystemCalls(0xC00000B7, 45, (5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88, *_NEWER)),
}


def find_obstacle(project: Iterable[Path]) -> str | None:
    """Why runs of a program in these folders cannot be confined, if they cannot."""
    if sys.platform != "linux" or platform.machine() not in _SYSTEM_CALLS:
        return "that takes Linux on x86-64 or ARM64"
    if any(folder.is_relative_to(_SHARED_MEMORY) for folder in project):
        return f"the program is in {_SHARED_MEMORY}, which torch must be able to write to"
    try:
        _landlock_version()
    except OSError as error:
        return f"Landlock, a part of Linux since 5.13, is not available ({error.strerror})"
    return None


def confine(writable: list[str], *, network: bool) -> None:
    """This binds only the calling thread and what it starts, so call it between fork and exec."""
    version = _landlock_version()
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _restrict_writes(writable, network, version)
    calls = _SYSTEM_CALLS[platform.machine()]
    # To fail instead would break `tar` and `cp -p` in the scratch folder too.
    results = dict.fromkeys(calls.set_attribute, 0)
    if version < 3:  # which is when Landlock began to cover it
        results[calls.truncate] = errno.EACCES
    _skip_system_calls(calls.architecture, results)


def _landlock_version() -> int:
    return _call("syscall", _CREATE_RULESET, 0, 0, 1)


def _restrict_writes(writable: list[str], network: bool, version: int) -> None:
    overwrite = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    change = overwrite | _REMOVE_OR_MAKE | (_REFER if version >= 2 else 0)
    connect = _CONNECT_TCP if version >= 4 and not network else 0
    scope = _SCOPE_SIGNAL if version >= 6 else 0
    handled = struct.pack("=QQQ", change, connect, scope)
    ruleset = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    # CUDA names its threads through /proc, and does not start if it may not.
    rights = {"/dev": overwrite, "/proc": overwrite}
    for folder, allowed in (rights | dict.fromkeys([_SHARED_MEMORY, *writable], change)).items():
        if os.path.isdir(folder):
            descriptor = os.open(folder, os.O_PATH)
            _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, descriptor), 0)
            os.close(descriptor)
    # Landlock knows ports and not hosts, and a process group connects to itself on a high port.
    # Closing the low ones still stops `curl`, `ssh` and compiled clients of web services.
    for port in range(1024, 2**16) if connect else ():
        _call("syscall", _ADD_RULE, ruleset, 2, struct.pack("=QQ", connect, port), 0)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _skip_system_calls(architecture: int, results: dict[int, int]) -> None:
    """Have each of these calls do nothing, and return the given errno, which is 0 for success."""
    load, jump_if_equal, give = 0x20, 0x15, 0x06
    skip, allow = 0x0005_0000, 0x7FFF_0000
    # An instruction is (operation, jump if true, jump if false, operand). A 32-bit program has
    # other numbers, so it may make no call at all.
    program = [(load, 0, 0, 4), (jump_if_equal, 1, 0, architecture)]
    program += [(give, 0, 0, skip | errno.ENOSYS), (load, 0, 0, 0)]
    for number, result in results.items():
        program += [(jump_if_equal, 0, 1, number), (give, 0, 0, skip | result)]
    program.append((give, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *each) for each in program))
    _call("prctl", _PR_SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(code)))


_LIBC = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def _call(function: str, *arguments: int | bytes) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = getattr(_LIBC, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
