"""Runs a Jinja template that nobody vouches for.

Jinja's sandbox keeps it from Python. This one also stops it when it runs or grows without end.
"""

import time
from collections.abc import Sized
from typing import Any

from jinja2 import TemplateRuntimeError, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 5.0
MAX_LENGTH = 1 << 25
"""Of the output, and of any string or list on the way to it."""
_MAX_BITS = 1024


class _Checks(NodeTransformer):
    """Passes through `checked` each turn of a loop, and what a template joins or filters."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        turn = self._checked(nodes.Const(None, lineno=node.lineno), node.lineno)
        node.body.insert(0, nodes.ExprStmt(turn, lineno=node.lineno))
        node.test = node.test and self._checked(node.test, node.lineno)
        return node

    def visit_AssignBlock(self, node: nodes.AssignBlock) -> nodes.Node:
        self.generic_visit(node)
        if node.filter is None:  # A filter without an input takes the block's text.
            node.filter = self._checked(None, node.lineno)
        return node

    def visit_Concat(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        return self._checked(node, node.lineno)

    visit_Filter = visit_Concat

    @staticmethod
    def _checked(node: Any, line: int) -> nodes.Filter:
        return nodes.Filter(node, "checked", [], [], None, None, lineno=line)


class Sandbox(ImmutableSandboxedEnvironment):
    """Serves one call of `run`."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def run(self, source: str, **variables: object) -> str:
        self._deadline = time.thread_time() + MAX_SECONDS
        # A filter that takes the context is never evaluated ahead of time.
        self.filters["checked"] = pass_context(lambda _, value: self._checked(value))
        tree = _Checks().visit(self.parse(source)).set_environment(self)
        pieces, length = [], 0
        for piece in self.from_string(tree).generate(**variables):
            length += len(piece)
            self._check(length)
            pieces.append(piece)
        return "".join(pieces)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._checked(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        # These two can take all time or memory in one step.
        for value, times in ((left, right), (right, left)):
            if operator == "*" and isinstance(value, Sized) and isinstance(times, int):
                self._check(len(value) * times)
        if operator == "**" and isinstance(right, int) and right > _MAX_BITS:
            raise TemplateRuntimeError(f"it raises a number to a power of over {_MAX_BITS}")
        return self._checked(super().call_binop(context, operator, left, right))

    def _checked(self, value: Any) -> Any:
        if isinstance(value, int) and value.bit_length() > _MAX_BITS:
            raise TemplateRuntimeError(f"it makes a number of over {_MAX_BITS} bits")
        self._check(len(value) if isinstance(value, str | list | tuple) else 0)
        return value

    def _check(self, length: int) -> None:
        if length > MAX_LENGTH:
            raise TemplateRuntimeError(f"it makes a text or list of over {MAX_LENGTH} items")
        if time.thread_time() > self._deadline:
            raise TemplateRuntimeError(f"it ran for over {MAX_SECONDS:g} seconds")
