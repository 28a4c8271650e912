"""A compiled expression, and its clauses for explanations."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import Any

from schedload._expr.check import CONSTANTS, checked_tree
from schedload._expr.generate import exact_function_for, function_for
from schedload._expr.runtime import EVALUATION_ERRORS
from schedload._model.units import as_number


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
        match [as_number(side(host)) for side in self._sides]:
            case [int(left) | float(left), int(right) | float(right)]:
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
