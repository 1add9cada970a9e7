"""Other libraries' functions: whether one is as anybit knows it, and giving it other helpers."""

import ast
import functools
import hashlib
import inspect
import textwrap
import types
from collections.abc import Callable
from typing import Any


def _statements(code: types.CodeType) -> list[ast.stmt]:
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return []
    if not isinstance(definition, ast.FunctionDef):
        return []
    return definition.body[ast.get_docstring(definition) is not None :]


@functools.cache
def _essence(code: types.CodeType, about: str | None) -> str:
    parts = []
    for statement in _statements(code):
        nodes = list(ast.walk(statement))
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        if about is None or (about in names and not isinstance(statement, ast.Return)):
            # Python versions differ in the brackets that they put around tuples.
            parts.append(ast.unparse(statement).replace("(", "").replace(")", ""))
            parts.append(str([type(node).__name__ for node in nodes]))
    return "".join(parts)


def fingerprint(*functions: object, about: str | None = None) -> str:
    """A digest of what the functions do, whatever their comments, annotations and spacing.

    With `about`, it is only of the statements that name this variable, but for `return`. A function
    that wraps another does not pass for it.
    """
    parts = [_essence(f.__code__, about) if inspect.isfunction(f) else "" for f in functions]
    return hashlib.sha256("".join(f"{part}\0" for part in parts).encode()).hexdigest()[:12]


def with_globals(function: Any, **names: object) -> Callable[..., Any]:
    """A copy of the function, inside copies of its decorators, that sees these global names."""
    cells, scope = function.__closure__, function.__globals__
    if inner := getattr(function, "__wrapped__", None):
        own = types.CellType(with_globals(inner, **names))
        cells = tuple(own if cell.cell_contents is inner else cell for cell in cells)
    else:
        scope = scope | names
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)
