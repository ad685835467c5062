"""`%load_ext graphscope`, and the `%%graphscope` cell magic."""

from __future__ import annotations

import argparse
import ast
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError

import graphscope
from graphscope._api.options import add_flags, keywords

_USAGE = "%%graphscope [name] [--steps N] [--svg F] [--ignore X]"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nusage: {_USAGE}")


def register(shell: Any) -> None:
    parser = _Parser(add_help=False)
    parser.add_argument("name", nargs="?", help="a variable to keep the trace in")
    parser.add_argument("--svg")
    add_flags(parser)

    def magic(line: str, cell: str) -> Any:
        """Trace the cell: `%%graphscope [name] [--steps N] [--svg F] [--ignore X]`."""
        options = parser.parse_args(shlex.split(line))
        trace = graphscope.trace(**keywords(options))
        if options.name:
            shell.user_ns[options.name] = trace
        # The comment takes the magic's line, so that the numbers are those that the user sees.
        source = shell.transform_cell(f"# %%graphscope\n{cell}")
        file = shell.compile.cache(source, _cell_number(shell), raw_code=source)
        tree = shell.transform_ast(shell.compile.ast_parse(source, file))
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        with trace:
            exec(shell.compile(tree, file, "exec"), shell.user_global_ns, shell.user_ns)
            if last is None:
                return None
            value = shell.compile(ast.Expression(last.value), file, "eval")
            return eval(value, shell.user_global_ns, shell.user_ns)

    shell.register_magic_function(magic, magic_kind="cell", magic_name="graphscope")


def _cell_number(shell: Any) -> int:
    """Some versions of IPython count a cell before running it, and some after."""
    stored = len(shell.history_manager.input_hist_raw) - 1 if shell.history_manager else 0
    return int(stored or shell.execution_count)
