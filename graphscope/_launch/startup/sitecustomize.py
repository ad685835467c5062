"""Joining the sandbox, in a sandboxed run and in every Python that it starts.

Python imports this file as it starts, because the sandbox puts this folder on `PYTHONPATH`. So a
spawned DataLoader worker, or a rank of `torchrun`, sees the same files as the process that started
it. That Python may be another installation, which lacks graphscope or is too old to run it.
"""

import errno
import json
import os
import sys

SETTINGS_VARIABLE = "GRAPHSCOPE_SANDBOX"
_HERE = os.path.dirname(__file__)


def _refuse_connections(event: str, arguments: "tuple[object, ...]") -> None:
    # Only a network address is a tuple. DataLoader's workers talk through sockets that have paths.
    sends = event in ("socket.connect", "socket.sendto", "socket.sendmsg")
    if sends and isinstance(arguments[1], tuple):
        host, port = arguments[1][:2]
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), f"{host}:{port}")


def _join_sandbox() -> None:
    if SETTINGS_VARIABLE not in os.environ:  # the program has given this process other variables
        return
    with open(os.environ[SETTINGS_VARIABLE], encoding="utf-8") as file:
        settings = json.load(file)
    if not settings["network"]:
        sys.addaudithook(_refuse_connections)
    if sys.hexversion < 0x030B0000:
        return
    sys.path.append(os.path.abspath(os.path.join(_HERE, "..", "..", "..")))
    try:
        from graphscope._launch import overlay, redirect, usage
    finally:
        sys.path.pop()
    files = overlay.Overlay(settings["folder"], settings["writable"])
    redirect.install(files, settings["confined"])
    if settings["watched"]:
        usage.record(settings["folder"], settings["watched"], files.unmapped)


if __name__ == "sitecustomize":
    # Make way for the installation's own file of this name. Python ignores it if there is none.
    sys.path.remove(_HERE)
    del sys.modules[__name__]
    try:
        __import__(__name__)
    finally:
        sys.path.insert(0, _HERE)  # Inductor makes its workers' PYTHONPATH from `sys.path`
        try:
            _join_sandbox()
        except Exception as error:  # Python would print this one and go on, without the redirect
            raise SystemExit(f"graphscope cannot redirect this run's files: {error}") from error
