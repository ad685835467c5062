"""How a command refuses."""

MISUSE = 2


class MisuseError(Exception):
    """The command was asked for something that it cannot do. `main` prints it and exits."""
