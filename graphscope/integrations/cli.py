"""The entry point of the `graphscope` command."""

from graphscope._cli.main import main

__all__ = ["main"]
