"""Turning a checked tree into a Python function of one host.

The source is written afresh from the tree. The user's names and text enter it only through
repr(), as keys and literals, and it runs with no built-ins.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from schedload._expr.check import CONSTANTS
from schedload._expr.runtime import EVALUATION_ERRORS, OPERATIONS, size_in
from schedload._model.units import as_number

_NEGATIVE = (ast.NotEq, ast.IsNot, ast.NotIn)
# Python's own operators will do for these: they cannot repeat text or make numbers huge.
_PLAIN_ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Div: "/"}
ORDERING = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}


class _Code(NamedTuple):
    source: str
    is_constant: bool = False
    value: Any = None
    # A variable that has the value once `source` has run.
    variable: str | None = None


def _constant(value: object) -> _Code:
    return _Code(repr(value), True, value)


def _cannot_be_number(code: _Code) -> bool:
    return code.is_constant and not isinstance(as_number(code.value), int | float)


def _as_size(code: _Code) -> _Code | None:
    """The number of bytes, if it is text that is written as a size."""
    return None if (size := size_in(code.value)) is None else _constant(size)


def _plainly_among(source: str, items: list[_Code]) -> str:
    if len(items) == 1:
        return f"{source} == {items[0].source}"
    return f"{source} in [{', '.join(item.source for item in items)}]"


def _call(name: str, arguments: list[_Code]) -> _Code:
    if all(argument.is_constant for argument in arguments):
        try:
            value = OPERATIONS[name](*(argument.value for argument in arguments))
        except EVALUATION_ERRORS:
            pass  # The call stays in the code, so that an explanation can show its fault.
        else:
            if not isinstance(value, float) or math.isfinite(value):
                return _constant(value)
    return _Code(f"{name}({', '.join(argument.source for argument in arguments)})")


class _Writer:
    """Writes a function of anything with `.fields`; or, given `names`, of those fields' values."""

    def __init__(self, names: tuple[str, ...] | None) -> None:
        self._temporaries = 0
        self._variables = {name: f"v{index}" for index, name in enumerate(names or ())}
        self.parameters = "host" if names is None else ", ".join(self._variables.values())
        self.preamble = "fields = host.fields" if names is None else "pass"

    def _field(self, name: str) -> str:
        return self._variables.get(name) or f"fields.get({name!r})"

    def write(self, node: ast.expr) -> _Code:
        match node:
            case ast.Constant(value=value):
                return _constant(value)
            case ast.Name(id=name):
                return _constant(CONSTANTS[name]) if name in CONSTANTS else _Code(self._field(name))
            case ast.BoolOp(op=operator, values=values):
                word = " and " if isinstance(operator, ast.And) else " or "
                return _Code(f"({word.join(self.write(value).source for value in values)})")
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return _Code(f"(not {self.write(operand).source})")
            case ast.UnaryOp(op=sign, operand=operand):
                return _call(type(sign).__name__, [self.write(operand)])
            case ast.BinOp(left=left, op=arithmetic, right=right):
                return _call(type(arithmetic).__name__, [self.write(left), self.write(right)])
            case ast.IfExp(test=test, body=body, orelse=orelse):
                yes, condition, no = (self.write(part).source for part in (body, test, orelse))
                return _Code(f"({yes} if {condition} else {no})")
            case ast.Call(
                func=ast.Name(id="defined"), args=[ast.Name(id=field) | ast.Constant(str(field))]
            ):
                return _Code(f"({self._field(field)} is not None)")
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=arguments):
                return _call(name, [_as_size(code) or code for code in map(self.write, arguments)])
            case ast.Call(func=ast.Name(id=name), args=arguments):
                return _call(name, [self.write(argument) for argument in arguments])
        assert isinstance(node, ast.Compare)
        return self._comparison(node)

    def _remembered(self, code: _Code) -> tuple[_Code, _Code]:
        """Code that evaluates `code`, and code that reuses the value without evaluating it."""
        if code.is_constant:
            return code, code
        source = name = code.source
        if not name.isidentifier():
            self._temporaries += 1
            name = f"t{self._temporaries}"
            source = f"({name} := {source})"
        return _Code(source, variable=name), _Code(name, variable=name)

    def _ordered(self, left: _Code, sign: type[ast.cmpop], right: _Code) -> str:
        if _as_size(left) or _as_size(right):
            return f"by_size({sign.__name__}, {left.source}, {right.source})"
        return f"{sign.__name__}({left.source}, {right.source})"

    def _equals_any(self, value: _Code, items: list[_Code]) -> str:
        """Text that is written as a size equals that text, and that number of bytes."""
        if _as_size(value) and len(items) == 1 and not items[0].is_constant:
            value, items = items[0], [value]
        return self._among(value, [*items, *filter(None, map(_as_size, items))])

    def _among(self, value: _Code, items: list[_Code]) -> str:
        """Source for whether the value equals any of the items. It evaluates each just once."""
        if _cannot_be_number(value) or all(map(_cannot_be_number, items)):
            return _plainly_among(value.source, items)
        return f"among({', '.join(code.source for code in (value, *items))})"

    def _comparison(self, node: ast.Compare) -> _Code:
        terms = []
        left_first, left = self._remembered(self.write(node.left))
        for operator, operand in zip(node.ops, node.comparators, strict=True):
            kind = type(operator)
            negation = "not " if kind in _NEGATIVE else ""
            if isinstance(operand, ast.List | ast.Tuple | ast.Set):
                items = [self.write(item) for item in operand.elts]
                return _Code(f"({negation}{self._equals_any(left_first, items)})")
            right_first, right = self._remembered(self.write(operand))
            if kind in ORDERING:
                for code in (left_first, right_first):
                    if not code.is_constant:
                        terms.append(f"{code.source} is not None")
                    elif code.value is None:
                        terms.append("False")
                terms.append(self._ordered(left, kind, right))
            elif kind in (ast.In, ast.NotIn):
                terms.append(f"{negation}contains({left_first.source}, {right_first.source})")
            else:
                terms.append(negation + self._equals_any(left_first, [right_first]))
            left_first = left = right
        return _Code(f"({' and '.join(terms)})")


class _FastWriter(_Writer):
    """Writes code that runs as fast as plain Python, but raises where a value is missing, or
    where text meets a number."""

    def _ordered(self, left: _Code, sign: type[ast.cmpop], right: _Code) -> str:
        left, right = _as_size(left) or left, _as_size(right) or right
        return f"{left.source} {ORDERING[sign]} {right.source}"

    def _among(self, value: _Code, items: list[_Code]) -> str:
        if value.is_constant and len(items) == 1:
            value, items = items[0], [value]
        # `==` alone would find text unequal to a number, but a sign or `<=` raises.
        mine, theirs = value.variable, items[0].variable if items else None
        if mine and all(isinstance(item.value, int | float) for item in items):
            return f"({value.source} is not None and {_plainly_among('+' + mine, items)})"
        if mine and theirs:
            tried = f"{mine} is not None and {theirs} is not None and {mine} <= {theirs} <= {mine}"
            return f"({_plainly_among(value.source, items)} or {tried})"
        return super()._among(value, items)

    def write(self, node: ast.expr) -> _Code:
        match node:
            case ast.Name(id=name) if name not in CONSTANTS:
                return _Code(self._variables.get(name) or f"fields[{name!r}]")
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _PLAIN_ARITHMETIC:
                first, second = self.write(left), self.write(right)
                if first.is_constant and second.is_constant:
                    return _call(type(sign).__name__, [first, second])
                # A unary plus refuses text, which `+` alone would join.
                return _Code(f"(+{first.source} {_PLAIN_ARITHMETIC[type(sign)]} {second.source})")
            case ast.Compare(left=left, ops=[sign], comparators=[right]) if type(sign) in ORDERING:
                return _Code(f"({self._ordered(self.write(left), type(sign), self.write(right))})")
        return super().write(node)


def _define(writer: _Writer, lines: list[str], **names: object) -> Callable[..., Any]:
    scope: dict[str, Any] = {"__builtins__": {}, **OPERATIONS, **names}
    exec("\n    ".join([f"def evaluate({writer.parameters}):", writer.preamble, *lines]), scope)
    function: Callable[..., Any] = scope.pop("evaluate")
    return function


def exact_function_for(tree: ast.expr, names: tuple[str, ...] | None = None) -> Callable[..., Any]:
    """A fault raises one of EVALUATION_ERRORS."""
    writer = _Writer(names)
    return _define(writer, [f"return {writer.write(tree).source}"])


def function_for(
    tree: ast.expr, names: tuple[str, ...] | None = None, *, as_rating: bool = False
) -> Callable[..., Any]:
    """The same, but quicker, and a fault gives None. As a rating, it gives infinity for that
    and for anything else that is not a finite number."""
    exact = cache(lambda: exact_function_for(tree, names))

    def carefully(*arguments: object) -> Any:
        try:
            value = exact()(*arguments)
            if not as_rating:
                return value
            value = as_number(value)
            return value if value - value == 0 else math.inf
        except EVALUATION_ERRORS:
            return math.inf if as_rating else None

    writer = _FastWriter(names)
    source = writer.write(tree).source
    if as_rating:
        source = f"value if (value := {source}) - value == 0 else inf"
    return _define(
        writer,
        [f"try: return {source}", f"except caught: return carefully({writer.parameters})"],
        caught=(KeyError, *EVALUATION_ERRORS),
        carefully=carefully,
        inf=math.inf,
    )
