"""Imports go one way, and the tree stays easy to read.

cli/test_cli.py and dataset/test_dataset.py hold what `--help` and reading may load.
"""

import ast
import graphlib
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import workflow

PACKAGE = Path(workflow.__file__).parent
MODULES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in sorted(PACKAGE.rglob("*.py"))
}
# A part may import itself, and the parts of earlier rows.
LAYERS = [
    ["errors", "fields", "ids", "limits", "memory", "windows", "wording"],
    ["problems", "io"],
    ["config", "kernels", "schema"],
    ["formats", "store", "gpu"],
    ["annotations", "images", "ops", "viz"],
    ["tasks", "dataset"],
    ["training", "exporters"],
    ["tools"],
    ["cli", "integrations"],
    ["__main__"],
]
RANKS = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}
# The same operation has the same name as a kernel, on a GPU, and as a public operator.
SHARED_NAMES = {"backend", "boxes", "matching", "targets"}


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


def modules_used(source, package):
    """Also within functions, and for type checking. package: the file's, as a list."""
    for node in ast.walk(ast.parse(source)):
        for name in dotted_names(node, package):
            if home := workflow._HOMES.get(name.removeprefix("workflow.")):
                name = f"workflow.{home}" if name.startswith("workflow.") else name
            while "." in name and name not in MODULES:
                name = name.rpartition(".")[0]
            if name in MODULES and name != "workflow":
                yield name


def imports():
    """For each module, those that it uses. The root only hands out the public names."""
    return {
        name: set(
            modules_used(file.read_bytes(), list(file.parent.relative_to(PACKAGE.parent).parts))
        )
        - {name}
        for name, file in MODULES.items()
        if name != "workflow"
    }


def test_imports_go_one_way():
    wrong = []
    for name, used in imports().items():
        own = name.split(".")[1]
        assert own in RANKS, f"Give {own} a place in LAYERS."
        parts = {each.split(".")[1] for each in used} - {own}
        wrong += [f"{name} uses {part}" for part in parts if RANKS[part] >= RANKS[own]]
    assert not wrong, "\n".join(wrong)


def test_no_modules_import_each_other():
    assert list(graphlib.TopologicalSorter(imports()).static_order())


def test_no_module_imports_a_private_name():
    found = [
        f"{name} imports {each}"
        for name, file in MODULES.items()
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.ImportFrom)
        for each in dotted_names(node, name.split(".")[:-1])
        if re.fullmatch(r"workflow\..*\b_[A-Za-z]\w*", each)
    ]
    assert not found


def test_no_folders_import_each_other():
    """A folder's own modules may lie on both sides of those in its subfolders."""
    used = defaultdict(set)
    for name, others in imports().items():
        ours = MODULES[name].parent
        folders = {MODULES[each].parent for each in others}
        used[ours] |= {each for each in folders if each.parent == ours.parent and each != ours}
    assert list(graphlib.TopologicalSorter(used).static_order())


def test_only_io_opens_files_and_urls():
    calls = {"open", "read_bytes", "read_text", "write_bytes", "write_text", "fromfile", "tofile"}
    exempt = {"workflow.tools.reference"}  # It shares no code, on purpose.
    found = []
    for name, file in MODULES.items():
        if name.startswith("workflow.io") or name in exempt:
            continue
        for node in ast.walk(ast.parse(file.read_bytes())):
            called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
            ours = called in ("workflow.open", "file.open", "local.read_text")
            uses_fsspec = any(each.startswith("fsspec") for each in dotted_names(node, []))
            if uses_fsspec or (called.rpartition(".")[2] in calls and not ours):
                found.append(f"{name}:{node.lineno}")
    assert not found


def test_no_folder_is_a_heap_and_no_name_means_two_things():
    files = [file for file in MODULES.values() if file.stem != "__init__"]
    assert max(Counter(file.parent for file in files).values()) <= 20
    assert {
        name for name, n in Counter(file.stem for file in files).items() if n > 1
    } <= SHARED_NAMES


@pytest.mark.parametrize(
    "source",
    [
        "import workflow.tasks.job",
        "from workflow import run",
        "from ..tasks import job",
        "def late():\n from workflow.tasks.job import run",
        "if TYPE_CHECKING:\n from workflow.tasks.job import run",
        "import workflow\nworkflow.run()",
    ],
)
def test_every_way_of_importing_is_seen(source):
    assert list(modules_used(source, ["workflow", "store"])) == ["workflow.tasks.job"]
