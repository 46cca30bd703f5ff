"""A process's mutable state is in the job, and nowhere else."""

import ast
import re

from shoal.job import Job
from tests.support import ROOT

EMPTY = re.compile(r"\{\}|\[\]|[\w.]*(set|dict|list|deque|count|Dictionary|Set|local)\(\)")


def test_no_module_has_a_container_to_fill():
    """Ruff refuses `global`, which is the other way to keep state."""
    found = [
        f"{path.name}:{node.lineno}"
        for path in (ROOT / "src").rglob("*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.Assign | ast.AnnAssign)
        and node.value
        and EMPTY.fullmatch(ast.unparse(node.value))
    ]
    assert found == []


def test_each_job_has_one_instance_of_a_kind():
    first, second = Job(), Job()
    assert first.state(list) is first.state(list) is not second.state(list)
