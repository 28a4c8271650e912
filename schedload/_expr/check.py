"""Parsing an expression, and refusing everything that is not known to be cheap and harmless."""

from __future__ import annotations

import ast
import warnings
from typing import TypeGuard

from schedload._expr.runtime import version
from schedload._model import units
from schedload._model.errors import ExpressionError, suggestion

# With no loops and no growing values, length bounds the cost of an evaluation.
MAX_LENGTH = 4096
# Python's own compiler gives up at 200 brackets, and each level of ours may use three.
MAX_DEPTH = 60

CONSTANTS = {"KB": units.KB, "MB": units.MB, "GB": units.GB, "TB": units.TB}
# The least and most arguments of each function.
FUNCTIONS = {
    "min": (2, 100),
    "max": (2, 100),
    "abs": (1, 1),
    "log": (1, 1),
    "defined": (1, 1),
    "glob": (2, 2),
    "version": (1, 1),
}

_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod)
_LISTS = (ast.List, ast.Tuple, ast.Set)
_REFUSED = {
    ast.Attribute: "attributes are not allowed; name a field directly",
    ast.Subscript: "subscripts are not allowed",
    ast.Lambda: "lambdas are not allowed",
    ast.BinOp: "the only arithmetic is + - * / // %; for logic use `and` and `or`",
    **dict.fromkeys(_LISTS, "a list is allowed only after `in`"),
    **dict.fromkeys(
        (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp), "loops are not allowed"
    ),
}
_SYNTAX_HINTS = (
    (("&&", "||"), "write `and` and `or`"),
    (("=~",), 'use glob(field, "pattern")'),
    (("0G", "1G", "2G", "4G", "6G", "8G", "0M", "2M", "6M"), "write a size as 8*GB"),
    ((" = ",), "compare with =="),
    (("version(", "osvers"), 'put a version in quotes, as in version(osvers) >= "5.10.1"'),
)


def _fault(text: str, column: int, problem: str) -> ExpressionError:
    start = max(0, column - 60)
    pointer = " " * (column - start) + "^"
    return ExpressionError(
        f"bad expression at column {column + 1}: {problem}\n"
        f"  {text[start : start + 120]}\n  {pointer}"
    )


def _parse(text: str) -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, mode="eval").body
    except SyntaxError as error:
        hints = (hint for signs, hint in _SYNTAX_HINTS if any(sign in text for sign in signs))
        column = min(len(text), error.offset - 1 if error.offset else len(text))
        raise _fault(text, max(0, column), next(hints, error.msg)) from None
    except (RecursionError, MemoryError):
        raise ExpressionError("the expression is nested too deeply") from None
    except ValueError as error:
        raise ExpressionError(f"bad expression: {error}") from None


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _is_version(node: ast.expr) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == "version"


class _Checker:
    """Checks a tree, and wraps in `version()` each value that is compared with a version."""

    def __init__(self, text: str) -> None:
        self._text = text

    def _refuse(self, node: ast.expr, problem: str) -> ExpressionError:
        column = len(self._text.encode()[: node.col_offset].decode(errors="ignore"))
        return _fault(self._text, column, problem)

    def check(self, node: ast.expr, depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise self._refuse(node, f"nested more than {MAX_DEPTH} deep")
        for child in self._children(node):
            self.check(child, depth + 1)

    def _children(self, node: ast.expr) -> list[ast.expr]:
        match node:
            case ast.Name() | ast.Constant(value=str() | None):
                return []
            case ast.Constant(value=int(number) | float(number)):
                if abs(number) > units.MAX_NUMBER:
                    raise self._refuse(node, "this number is too large")
                return []
            case ast.BoolOp(values=values):
                return values
            case ast.UnaryOp(op=ast.Not() | ast.USub() | ast.UAdd(), operand=operand):
                return [operand]
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _ARITHMETIC:
                if _is_text(left) or _is_text(right):
                    raise self._refuse(node, "arithmetic is for numbers, not text")
                return [left, right]
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return [test, body, orelse]
            case ast.Compare():
                return self._compared(node)
            case ast.Call() if _is_version(node):
                raise self._refuse(
                    node, 'version() is only for comparisons, such as version(osvers) >= "5.10"'
                )
            case ast.Call():
                return self._arguments(node)
        raise self._refuse(node, _REFUSED.get(type(node), "this is not allowed"))

    def _compared(self, node: ast.Compare) -> list[ast.expr]:
        children = [node.left]
        for operator, right in zip(node.ops, node.comparators, strict=True):
            is_none = isinstance(right, ast.Constant) and right.value is None
            if isinstance(operator, ast.Is | ast.IsNot) and not is_none:
                raise self._refuse(right, "`is` is only for None; compare with ==")
            if isinstance(operator, ast.In | ast.NotIn) and isinstance(right, _LISTS):
                if len(node.ops) > 1:
                    raise self._refuse(right, "`in` a list cannot be chained")
                children += right.elts
            else:
                children.append(right)
        is_in_text = any(isinstance(operator, ast.In | ast.NotIn) for operator in node.ops)
        is_in_text &= not isinstance(node.comparators[0], _LISTS)
        if is_in_text or not any(map(_is_version, children)):
            return children
        calls = [self._as_version(child) for child in children]
        node.left, *others = calls
        if isinstance(node.comparators[0], _LISTS) and isinstance(node.ops[0], ast.In | ast.NotIn):
            node.comparators[0].elts[:] = others
        else:
            node.comparators[:] = others
        return [call.args[0] for call in calls]

    def _as_version(self, node: ast.expr) -> ast.Call:
        call = node if _is_version(node) else ast.Call(ast.Name("version"), [node], [])
        pending = list(self._arguments(ast.copy_location(call, node)))
        while pending:
            match given := pending.pop():
                case ast.BoolOp(values=values):
                    pending += values
                case ast.IfExp(body=body, orelse=orelse):
                    pending += body, orelse
                case ast.Constant(value=float()):  # As a number, 5.10 would be 5.1.
                    given.value = ast.get_source_segment(self._text, given)
                case ast.Constant(value=str(text)) if version(text) is None:
                    raise self._refuse(given, f"{units.brief(text)} is not a version")
        return call

    def _arguments(self, node: ast.Call) -> list[ast.expr]:
        if not isinstance(node.func, ast.Name):
            raise self._refuse(node, f"the only functions are {', '.join(FUNCTIONS)}")
        name = node.func.id
        if name not in FUNCTIONS:
            hint = suggestion(name, FUNCTIONS) or f"; the functions are {', '.join(FUNCTIONS)}"
            raise self._refuse(node, f"unknown function {name}{hint}")
        least, most = FUNCTIONS[name]
        if node.keywords or not least <= len(node.args) <= most:
            wanted = str(least) if least == most else f"{least} to {most}"
            raise self._refuse(node, f"{name} takes {wanted} plain arguments")
        if name == "defined" and not (isinstance(node.args[0], ast.Name) or _is_text(node.args[0])):
            raise self._refuse(node, "defined takes the name of a field")
        return node.args


def checked_tree(text: str) -> tuple[str, ast.expr]:
    """Return the expression on one line, and its tree, or raise ExpressionError."""
    if len(text) > MAX_LENGTH:
        raise ExpressionError(
            f"the expression has {len(text)} characters; the limit is {MAX_LENGTH}"
        )
    line = " ".join(text.splitlines()).strip()
    if not line:
        raise ExpressionError("the expression is empty")
    if line.replace(" ", "").startswith("sub{"):
        raise ExpressionError(
            "this is Perl; write a Python-style expression over field names, such as"
            ' cpus >= 4 and osname == "linux"'
        )
    tree = _parse(line)
    _Checker(line).check(tree)
    return line, tree
