"""Refusing network connections, in a confined trial and in every Python that it starts.

Python imports this file as it starts, because the launcher puts this folder on `PYTHONPATH`. That
may be another installation of Python, so the file imports nothing of graphscope.
"""

import errno
import os
import sys


def _refuse_connections(event: str, arguments: "tuple[object, ...]") -> None:
    # Only a network address is a tuple. DataLoader's workers talk through sockets that have paths.
    sends = event in ("socket.connect", "socket.sendto", "socket.sendmsg")
    if sends and isinstance(arguments[1], tuple):
        host, port = arguments[1][:2]
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), f"{host}:{port}")


if __name__ == "sitecustomize":
    sys.addaudithook(_refuse_connections)
    # Make way for the installation's own file of this name. Python ignores it if there is none.
    sys.path.remove(os.path.dirname(__file__))
    del sys.modules[__name__]
    __import__(__name__)
