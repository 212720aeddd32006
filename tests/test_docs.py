"""The README's and the manual's examples run, and their links lead somewhere.

A page's `python` blocks, and the `mask-workflow` commands of its `sh` blocks, run in order, in one
namespace and in a folder of the demo's data. An example that needs more is fenced `py` or `shell`,
or has an option of `NEEDS_MORE`. Those are only parsed.
"""

import ast
import re
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

import PIL.Image
import pytest
from markdown_it import MarkdownIt

import workflow
from workflow.cli import main
from workflow.tools.demo import write_demo_data

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = {
    page: MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}
NEEDS_MORE = re.compile(r"--scheduler|--device[ =]cuda|://")
NEEDS_TORCH = re.compile(r"\btorch\b|DetectionCollation|TvTensorCollation|ultralytics")


def examples(page):
    """Each its fence's language, its first line's number, and a block of Python or a command."""
    for block in (token for token in PAGES[page] if token.type == "fence"):
        line = block.map[0] + 2
        if block.info in ("python", "py"):
            yield block.info, line, block.content
        elif block.info in ("sh", "shell"):
            commands = block.content.replace("\\\n", " ").splitlines()
            yield from ((block.info, line, c) for c in commands if c.startswith("mask-workflow "))


def anchors(page):
    """As GitHub makes them from headings."""
    tokens = PAGES[page]
    headings = (tokens[at + 1] for at, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", each.content.lower()).replace(" ", "-") for each in headings}


@pytest.fixture(scope="module")
def demo(tmp_path_factory, client):
    folder = tmp_path_factory.mktemp("demo")
    annotations, images = write_demo_data(folder)
    workflow.run(annotations, folder / "demo.zarr", images, client=client, progress=False)
    return folder


@pytest.fixture
def workplace(page, demo, tmp_path, monkeypatch):
    """The demo's data under the examples' names, but for a store that the page itself writes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(PIL.Image, "open", PIL.Image.open)  # Importing Ultralytics replaces it.
    shutil.copytree(demo, "demo")
    shutil.copytree(demo / "images", "train2017")
    Path("annotations").mkdir()
    for name in ("instances.json", "annotations/instances_train2017.json"):
        shutil.copy(demo / "instances.json", name)
    for store in ("train.zarr", "val.zarr"):
        writing = re.compile(rf'-o {store}|\brun\([^)]*"{store}')
        if not any(writing.search(text) for *_, text in examples(page)):
            shutil.copytree(demo / "demo.zarr", store)


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.name)
def test_examples_run(page, cli):
    namespace, without_torch = {"__name__": "__main__"}, []
    for language, line, text in examples(page):
        if language in ("sh", "shell"):
            _, command, *arguments = shlex.split(text, comments=True)
            if language == "shell" or NEEDS_MORE.search(text):
                main.commands[command].make_context(command, arguments)
            else:
                result = cli(command, *arguments)
                assert result.exit_code == 0, f"{page.name}:{line}: {text}\n{result.output}"
            continue
        tree = ast.increment_lineno(ast.parse(text, page), line - 1)
        if language == "python":
            assert "://" not in text, f"{page.name}:{line} has a URL, so fence it `py`."
            if NEEDS_TORCH.search(text) and not find_spec("torch"):
                without_torch.append(line)
            else:
                exec(compile(tree, page, "exec"), namespace)
    if without_torch:
        pytest.skip(f"the blocks at lines {without_torch} need torch; the others ran")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    inline = [child for token in PAGES[page] for child in token.children or ()]
    links = [each.attrs.get("href") or each.attrs.get("src") for each in inline]
    broken = []
    for link in (link for link in links if link and "://" not in link):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_each_promise_names_a_test_that_exists():
    promises = (ROOT / "docs" / "reliability.md").read_text(encoding="utf-8")
    sources = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("tests/**/test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", promises))
    assert named
    assert not named - set(re.findall(r"^def (test_\w+)", sources, re.MULTILINE))
