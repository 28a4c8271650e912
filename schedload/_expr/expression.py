"""A compiled expression, and its clauses for explanations."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from schedload._expr.check import CONSTANTS, checked_tree
from schedload._expr.generate import ORDERING, exact_function_for, function_for
from schedload._expr.runtime import EVALUATION_ERRORS, as_amount

_NUMBERS = (int, float)


def _split(node: ast.expr, joint: type[ast.boolop]) -> Iterator[ast.expr]:
    if isinstance(node, ast.BoolOp) and isinstance(node.op, joint):
        for value in node.values:
            yield from _split(value, joint)
    else:
        yield node


def _field_names(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Name(id=name) if name not in CONSTANTS:
            yield name
        case ast.Call(
            func=ast.Name(id="defined"), args=[ast.Name(id=name) | ast.Constant(str(name))]
        ):
            yield name
        case _:
            for child in node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
                yield from _field_names(child)


def _call_cost(node: ast.AST) -> int:
    match node:
        case ast.Call(func=ast.Name(id="glob"), args=[_, ast.Constant(value=pattern)]):
            return 2 + len(str(pattern)) // 8
        case ast.Call(func=ast.Name(id="glob")):
            return 200  # A pattern that comes from a field may have to be compiled for each host.
        case ast.Call(func=ast.Name(id="version")):
            return 4
    return 0


def _pairs(tree: ast.expr) -> Iterator[tuple[ast.expr, type[ast.cmpop], ast.expr]]:
    """The sides of each comparison. `In` is for a part of a text, and an item of a list is `Eq`."""
    for node in ast.walk(tree):
        match node:
            case ast.Compare(comparators=[ast.List(items) | ast.Tuple(items) | ast.Set(items)]):
                yield from ((node.left, ast.Eq, item) for item in items)
            case ast.Compare():
                sides = pairwise([node.left, *node.comparators])
                for (left, right), sign in zip(sides, node.ops, strict=True):
                    yield left, ast.In if isinstance(sign, ast.NotIn) else type(sign), right
            case ast.Call(func=ast.Name(id="glob"), args=[text, pattern]):
                yield text, ast.Eq, pattern


class Comparison(NamedTuple):
    """A field, and what it is compared with, on whichever side."""

    field: str
    other: Expression
    sign: type[ast.cmpop]

    @property
    def is_part(self) -> bool:
        return self.sign is ast.In


class Expression:
    def __init__(self, line: str, tree: ast.expr) -> None:
        self._line = line
        self._tree = tree

    @cached_property
    def evaluate(self) -> Callable[[Any], Any]:
        """Gives the value for anything with `.fields`, or None on a fault."""
        return function_for(self._tree)

    @cached_property
    def rate(self) -> Callable[[Any], float]:
        """Gives the value if that is a finite number, and otherwise infinity."""
        return function_for(self._tree, as_rating=True)

    @cached_property
    def evaluate_values(self) -> Callable[..., Any]:
        """Like `evaluate`, but it takes the values of `names`."""
        return function_for(self._tree, self.names)

    @cached_property
    def rate_values(self) -> Callable[..., float]:
        return function_for(self._tree, self.names, as_rating=True)

    @cached_property
    def text(self) -> str:
        return self._line.encode()[self._tree.col_offset : self._tree.end_col_offset].decode()

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The fields that it reads, in order."""
        return tuple(dict.fromkeys(_field_names(self._tree)))

    @cached_property
    def comparisons(self) -> list[Comparison]:
        return [
            Comparison(field.id, Expression(self._line, other), sign)
            for left, sign, right in _pairs(self._tree)
            for field, other in ((left, right), (right, left))
            if isinstance(field, ast.Name)
        ]

    @cached_property
    def optional_names(self) -> set[str]:
        """The fields that it expects may be missing: those in `defined()` or compared with None."""
        names = {one.field for one in self.comparisons if one.other.text == "None"}
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "defined":
                names.update(_field_names(node))
        return names

    @cached_property
    def ordered_as_text(self) -> list[tuple[str, str]]:
        """Each field that is ordered against text that is no number or size, with its source."""
        return [
            (field, other.text)
            for field, other, sign in self.comparisons
            if sign in ORDERING
            and isinstance(other._tree, ast.Constant)
            and isinstance(as_amount(other._tree.value), str)
        ]

    @cached_property
    def cost(self) -> int:
        """Roughly how long one evaluation takes, in quarters of a microsecond."""
        nodes = list(ast.walk(self._tree))
        return 1 + len(nodes) // 8 + sum(map(_call_cost, nodes))

    @cached_property
    def clauses(self) -> list[Expression]:
        """The parts that must all be true."""
        return [Expression(self._line, node) for node in _split(self._tree, ast.And)]

    @cached_property
    def alternatives(self) -> list[Expression]:
        """The parts of which one must be true."""
        return [Expression(self._line, node) for node in _split(self._tree, ast.Or)]

    @cached_property
    def needs_every_field(self) -> bool:
        """Whether any missing field makes it false, whatever the other fields are."""
        forgiving = ast.BoolOp | ast.IfExp | ast.Not | ast.NotEq | ast.NotIn | ast.Is | ast.List
        return not any(isinstance(node, forgiving) for node in ast.walk(self._tree))

    @cached_property
    def _sides(self) -> list[Callable[[Any], Any]]:
        tree = self._tree
        if isinstance(tree, ast.Compare) and not isinstance(tree.ops[0], ast.In | ast.NotIn):
            return [function_for(tree.left), function_for(tree.comparators[0])]
        return []

    def gap(self, host: object) -> float:
        """How far apart, from 0 to 1, the two sides of a comparison of numbers are."""
        if not self._sides:
            return 1
        left, right = self._sides[0](host), self._sides[1](host)
        if type(left) is str or type(right) is str:
            left, right = as_amount(left), as_amount(right)
        if isinstance(left, _NUMBERS) and isinstance(right, _NUMBERS):
            return min(1.0, abs(left - right) / (abs(left) + abs(right) or 1))
        return 1

    @cached_property
    def _evaluate_or_raise(self) -> Callable[[Any], Any]:
        return exact_function_for(self._tree)

    def fault(self, host: object) -> str | None:
        """Why it cannot be evaluated for this host, if it cannot."""
        try:
            self._evaluate_or_raise(host)
        except ZeroDivisionError:
            return "division by zero"
        except TypeError:
            return "type mismatch between text and a number"
        except EVALUATION_ERRORS:
            return "a value is out of range"
        return None


@lru_cache(maxsize=512)
def compile_expression(text: str) -> Expression:
    return Expression(*checked_tree(text))
