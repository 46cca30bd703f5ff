"""Linear layers with one input, such as those of queries, keys and values, run as one."""

import ast
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from shoal.hf.fusion.linear import project_together
from shoal.hf.fusion.rewriting import Rewriter, RewrittenForward, child_call

# Nothing inside these is sure to run, or to run just once.
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Compare, ast.Lambda, ast.NamedExpr, ast.GeneratorExp)
_CONDITIONAL += (ast.ListComp, ast.SetComp, ast.DictComp)  # type: ignore[assignment]


class ProjectionRewriter(Rewriter):
    """Calls like `self.child(x)`, in consecutive statements that make no other use of `x`."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self.generic_visit(node)
        runs = groupby(list(node.body), _shared_input)
        for name, run in [(name, list(run)) for name, run in runs if name]:
            calls = [call for statement in run for call in _calls_in(statement)]
            if len(calls) < 2:
                continue
            stand_ins = [f"_shoal_projection{i}" for i in range(len(calls))]
            targets: list[ast.expr] = [ast.Name(each, ast.Store()) for each in stand_ins]
            together = self.call("project", ast.Name(name, ast.Load()), *(c.func for c in calls))
            statement = ast.Assign([ast.Tuple(targets, ast.Store())], together)
            node.body.insert(node.body.index(run[0]), ast.copy_location(statement, run[0]))
            for call, stand_in in zip(calls, stand_ins, strict=True):
                call.func = ast.Name(stand_in, ast.Load())
        return node


class ProjectingForward(RewrittenForward):
    def project(self, x: Any, *modules: Any) -> Any:
        return project_together(x, modules)


def _shared_input(statement: ast.stmt) -> str | None:
    """The one variable that the statement passes to children, if it has no other use of it."""
    if not isinstance(statement, ast.Assign | ast.Return):
        return None
    inputs: list[Any] = [call.args[0] for call in _calls_in(statement)]
    if len({each.id for each in inputs}) != 1:
        return None
    uses = [each for each in ast.walk(statement) if getattr(each, "id", None) == inputs[0].id]
    return inputs[0].id if len(uses) == len(inputs) else None


def _calls_in(node: ast.AST) -> Iterator[ast.Call]:
    if isinstance(node, ast.Call) and (call := child_call(node)) and isinstance(call[1], ast.Name):
        yield node
    elif not isinstance(node, _CONDITIONAL):
        for child in ast.iter_child_nodes(node):
            yield from _calls_in(child)
