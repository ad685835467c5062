"""The environment variables that a script sets before it imports torch.

torch reads some variables, such as `PYTORCH_ENABLE_MPS_FALLBACK`, only as it loads, and graphscope
imports torch before the script starts. So those assignments are made ahead of the script.
"""

from __future__ import annotations

import ast
import os
from pathlib import Path

_ENVIRON = ("os.environ", "environ")


def set_early_variables(script: str) -> None:
    """Only assignments of literals are followed, because making those twice changes nothing."""
    try:
        statements = ast.parse(Path(script).read_bytes()).body if os.path.isfile(script) else []
    except (OSError, SyntaxError, ValueError):  # Python reports it when the script is run
        return
    for statement in statements:
        match statement:
            case ast.Assign(
                [ast.Subscript(owner, ast.Constant(str(name)))], ast.Constant(str(value))
            ) if ast.unparse(owner) in _ENVIRON:
                os.environ[name] = value
            case ast.Expr(
                ast.Call(
                    ast.Attribute(owner, "setdefault"),
                    [ast.Constant(str(name)), ast.Constant(str(value))],
                )
            ) if ast.unparse(owner) in _ENVIRON:
                os.environ.setdefault(name, value)
            case _ if _ends_the_preamble(statement):
                return


def _ends_the_preamble(statement: ast.stmt) -> bool:
    """Whether it may import torch, or read a variable that a later line sets."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = (
                [node.module or ""]
                if isinstance(node, ast.ImportFrom)
                else [a.name for a in node.names]
            )
            if any(name.partition(".")[0] == "torch" for name in modules):
                return True
        elif isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node).endswith(
            ("environ", "getenv")
        ):
            return True
    return False
