"""`%load_ext graphscope`, and the `%%graphscope` cell magic."""

from __future__ import annotations

import argparse
import ast
import inspect
import shlex
from types import CodeType
from typing import TYPE_CHECKING, Any, NoReturn

from IPython.core.displayhook import DisplayHook
from IPython.core.error import UsageError

from graphscope._api.options import add_flags, options_of
from graphscope._render import formats

if TYPE_CHECKING:
    from graphscope._api.trace import Trace

_CALL = "get_ipython().run_cell_magic('graphscope', "  # what IPython turns the magic into


class _Parser(argparse.ArgumentParser):
    """The magic's flags. argparse would end the kernel on a bad one."""

    def __init__(self) -> None:
        super().__init__("%%graphscope", description="Trace the cell.", add_help=False)
        self.add_argument("name", nargs="?", help="a variable to keep the trace in")
        self.add_argument("-h", "--help", action="store_true", help="show this, and run nothing")
        self.add_argument("--svg", metavar="F", help="write the picture to this file")
        add_flags(self)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see %%graphscope --help)")


def register(shell: Any) -> None:
    def magic(line: str, cell: str) -> Any:
        return (_run_async if _awaits(shell, cell) else _run)(shell, line, cell)

    def line_magic(line: str) -> None:
        """IPython refuses a cell magic with no body, so a lone `--help` is sent here."""
        if {"-h", "--help"}.isdisjoint(line.split()):
            raise UsageError("%%graphscope traces a cell: put the code on the lines below it")
        _Parser().print_help()

    def adapt(lines: list[str]) -> list[str]:
        """A magic cannot await, so the cell awaits the magic."""
        if len(lines) != 1 or not lines[0].startswith(_CALL):
            return lines
        line, cell = ast.literal_eval("(" + lines[0].removeprefix(_CALL))
        if not cell.strip():
            return [f"get_ipython().run_line_magic('graphscope', {line!r})\n"]
        return [f"await {lines[0]}"] if _awaits(shell, cell) else lines

    magic.__doc__ = _Parser().format_help()
    shell.register_magic_function(magic, magic_kind="cell", magic_name="graphscope")
    shell.register_magic_function(line_magic, magic_kind="line", magic_name="graphscope")
    others = [
        each
        for each in shell.input_transformers_post
        if inspect.getmodule(each) is not inspect.getmodule(adapt)
    ]
    shell.input_transformers_post[:] = [adapt, *others]


def _awaits(shell: Any, cell: str) -> bool:
    return bool(shell.should_run_async(cell, transformed_cell=shell.transform_cell(cell)))


def _run(shell: Any, line: str, cell: str) -> Any:
    value = None
    if flags := _flags(line):
        codes = _compiled(shell, cell)  # first: a syntax error must leave the earlier trace alone
        with _trace_for(shell, flags):
            for code in codes:
                value = eval(code, shell.user_global_ns, shell.user_ns)
    return value


async def _run_async(shell: Any, line: str, cell: str) -> Any:
    value = None
    if flags := _flags(line):
        codes = _compiled(shell, cell)  # first: a syntax error must leave the earlier trace alone
        with _trace_for(shell, flags):
            for code in codes:
                value = eval(code, shell.user_global_ns, shell.user_ns)
                if code.co_flags & inspect.CO_COROUTINE:
                    value = await value
    return value


def _flags(line: str) -> argparse.Namespace | None:
    """What the magic's line asks for; None, if it asks for help."""
    parser, words = _Parser(), shlex.shlex(line, posix=True)
    words.whitespace_split, words.escape = True, ""  # a Windows path keeps its backslashes
    try:
        flags = parser.parse_args(list(words))
        if flags.help:
            parser.print_help()
            return None
        if flags.name and not flags.name.isidentifier():
            parser.error(f"{flags.name!r} cannot be the name of a variable")
        if flags.svg is not None:
            formats.suffix_of(flags.svg)
    except ValueError as error:
        parser.error(str(error))
    return flags


def _trace_for(shell: Any, flags: argparse.Namespace) -> Trace:
    from graphscope._api.session import Session  # not earlier: it imports torch
    from graphscope._api.trace import Trace

    trace = Trace(Session(options_of(flags, way_in="magic")))
    if flags.name:
        shell.user_ns[flags.name] = trace
    return trace


def _compiled(shell: Any, cell: str) -> list[CodeType]:
    """The cell's statements, and then the expression whose value it shows, if it has one."""
    # The lines that IPython drops are put back, so that the numbers are those that the user sees.
    blank = cell[: len(cell) - len(cell.lstrip())].count("\n")
    source = "# %%graphscope\n" + "\n" * blank + shell.transform_cell(cell)
    file = shell.compile.cache(source, _cell_number(shell), raw_code=source)
    tree = shell.transform_ast(shell.compile.ast_parse(source, file))
    parts = [(tree, "exec")]
    is_quiet = DisplayHook.semicolon_at_end_of_expression(source)
    if tree.body and isinstance(tree.body[-1], ast.Expr) and not is_quiet:
        parts.append((ast.Expression(tree.body.pop().value), "eval"))
    with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if shell.autoawait else 0):
        return [shell.compile(part, file, mode) for part, mode in parts]


def _cell_number(shell: Any) -> int:
    """Some versions of IPython count a cell before running it, and some after."""
    stored = len(shell.history_manager.input_hist_raw) - 1 if shell.history_manager else 0
    return int(stored or shell.execution_count)
