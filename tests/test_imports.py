"""Imports go one way. test_cli.py and test_dataset.py hold what `--help` and reading may load."""

import ast
from pathlib import Path

import pytest

import workflow

PACKAGE = Path(workflow.__file__).parent
# A part may import itself, and the parts of earlier rows.
LAYERS = [
    ["errors", "ids", "limits", "wording"],
    ["problems", "io"],
    ["config", "kernels"],
    ["annotations", "store", "gpu"],
    ["ops"],
    ["tasks", "dataset"],
    ["training", "tools"],
    ["cli_options"],
    ["cli"],
    ["__init__", "__main__"],
]
RANKS = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}


def dotted_names(node, package):
    """What one node imports, or reaches as `workflow.NAME`, which imports it too."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        base = package[: len(package) + 1 - node.level] if node.level else []
        return [".".join(filter(None, [*base, node.module, each.name])) for each in node.names]
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return [f"{node.value.id}.{node.attr}"]
    return []


def parts_used(source, package):
    """Each a line's number and a part, within functions too. package: the file's, as a list."""
    for node in ast.walk(ast.parse(source)):
        for name in dotted_names(node, package):
            root, part, *_ = [*name.split("."), ""]
            part = workflow._HOMES.get(part, part).partition(".")[0]
            if root == "workflow" and part in RANKS:
                yield node.lineno, part


def test_imports_go_one_way():
    wrong = []
    for file in sorted(PACKAGE.rglob("*.py")):
        *package, _ = steps = file.relative_to(PACKAGE.parent).with_suffix("").parts
        own, name = steps[1], "/".join(steps)
        assert own in RANKS, f"Give {own} a place in LAYERS."
        wrong += [
            f"{name}.py:{line} uses {part}"
            for line, part in parts_used(file.read_bytes(), package)
            if part != own and RANKS[part] >= RANKS[own]
        ]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    "source",
    [
        "import workflow.tasks.job",
        "from workflow import tasks",
        "from workflow import run",
        "from ..tasks import job",
        "from .. import tasks",
        "def late():\n from workflow.tasks.job import run",
        "import workflow\nworkflow.run()",
    ],
)
def test_every_way_of_importing_is_seen(source):
    assert [part for _, part in parts_used(source, ["workflow", "store"])] == ["tasks"]
