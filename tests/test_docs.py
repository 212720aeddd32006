"""The README's and the manual's examples run, and their links lead somewhere.

A page's `python` and `toml` blocks, and the `mask-workflow` commands of its `sh` blocks, run in
order, in one namespace and in a folder of the demo's data. A block fenced `python NAME` is saved as
that file. A block fenced `py` is only parsed here: `NOT_RUN_HERE` says why.
"""

import ast
import os
import re
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import manual_inputs
import numpy as np
import PIL.Image
import psutil
import pytest
from markdown_it import MarkdownIt
from rig import Rig, wait_until

import workflow
from workflow.cli import main
from workflow.config import load_config
from workflow.tools.demo import write_demo_data
from workflow.training import load_recipe

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = {
    page: MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
}
# Text that identifies each `py` block, and the test that runs it or what it would need.
NOT_RUN_HERE = {
    "class Outlines": "test_extending.py",
    "Column(": "test_extending.py",
    "integrations.rfdetr": "integrations/test_rfdetr.py",
    "integrations.lightning": "integrations/test_data_module.py",
    "integrations.huggingface": "integrations/test_huggingface.py",
    "integrations.torchvision": "integrations/test_torchvision.py",
    'device="cuda"': "a GPU",
    "SLURMCluster": "Slurm",
    "KubeCluster": "Kubernetes",
}
NEEDS_A_GPU = re.compile(r"--device[ =]cuda")
# The optional packages, and the words that show that a block needs one.
OPTIONAL = {
    "albumentations": r"\balbumentations\b",
    "torch": r"\btorch\b|DetectionCollation|TvTensorCollation",
    "ultralytics": r"\bultralytics\b",
}


def examples(page):
    """Each its fence's language, its first line's number, and a block or a command."""
    for block in (token for token in PAGES[page] if token.type == "fence"):
        line = block.map[0] + 2
        if block.info.startswith(("py", "toml")):
            yield block.info, line, block.content
        elif block.info in ("sh", "shell"):
            commands = block.content.replace("\\\n", " ").splitlines()
            ours = ("mask-workflow ", "python train.py")
            yield from (("sh", line, c) for c in commands if c.startswith(ours))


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
def follow(demo, tmp_path, monkeypatch, cli):
    """Returns a function that runs a page's examples, and returns their variables.

    Its `changes` replace text in the examples, to make them small or keep them on loopback.
    Its `commands` are run in place of the commands that start with their keys.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(PIL.Image, "open", PIL.Image.open)  # Importing Ultralytics replaces it.
    shutil.copytree(demo, "demo")
    shutil.copytree(demo / "images", "train2017")
    Path("annotations").mkdir()
    for name in ("instances.json", "annotations/instances_train2017.json"):
        shutil.copy(demo / "instances.json", name)

    def run_page(name, changes=None, commands=None):
        [page] = [page for page in PAGES if page.name == name]
        for store in ("train.zarr", "val.zarr"):
            writing = re.compile(rf'-o {store}|\brun\([^)]*"{store}')
            if not any(writing.search(text) for *_, text in examples(page)):
                shutil.copytree(demo / "demo.zarr", store)
        namespace, skipped = {"__name__": "__main__"}, []
        for language, line, text in examples(page):
            for old, new in (changes or {}).items():
                text = text.replace(old, new)
            needed = [package for package, words in OPTIONAL.items() if re.search(words, text)]
            own = [run for start, run in (commands or {}).items() if text.startswith(start)]
            if own:
                own[0](shlex.split(text))
            elif all(map(find_spec, needed)):
                run_example(page, language, line, text, namespace, cli)
            else:
                skipped.append(line)
        if skipped:
            pytest.skip(f"the blocks at lines {skipped} need an optional package; the others ran")
        return namespace

    with np.printoptions():  # Ultralytics changes these too.
        yield run_page


def run_example(page, language, line, text, namespace, cli):
    if language == "py":
        ast.parse(text, page)
        assert any(words in text for words in NOT_RUN_HERE), f"Nothing runs {page.name}:{line}."
        return
    has_s3 = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://127.0.0.1:")
    for url in re.findall(r"\w+://\S*", text):
        is_local = url.startswith("http://127.0.0.1:") or (has_s3 and url.startswith("s3://"))
        assert is_local, f"{page.name}:{line}: {url} needs a server on loopback."
    if language == "sh":
        _, command, *arguments = shlex.split(text, comments=True)
        if NEEDS_A_GPU.search(text):
            main.commands[command].make_context(command, arguments)
        else:
            result = cli(command, *arguments)
            assert result.exit_code == 0, f"{page.name}:{line}: {text}\n{result.output}"
    elif language == "toml":
        (file := Path("example.toml")).write_text(text)
        (load_recipe if "[[train]]" in text else load_config)(file)
    elif language == "python":
        tree = ast.increment_lineno(ast.parse(text, page), line - 1)
        exec(compile(tree, page, "exec"), namespace)
    else:
        Path(language.removeprefix("python ")).write_text(text)


# These need more than the demo's data, or have results to check, so each has a test below.
OWN_TESTS = {
    "README.md", "clusters.md", "cvat-to-ultralytics.md", "formats.md", "large-images.md",
    "million-images.md", "settings.md", "tutorial.md",
}  # fmt: skip


@pytest.mark.parametrize(
    "name", [page.name for page in PAGES if any(examples(page)) and page.name not in OWN_TESTS]
)
def test_examples_run(name, follow):
    follow(name)


def test_the_readme_goes_from_an_export_to_a_trained_model(follow):
    manual_inputs.write_cvat_zip()
    small = 'epochs=1, imgsz=64, plots=False, save_dir="run"'
    follow("README.md", {"epochs=10": small})
    assert Path("run/weights/best.pt").is_file()


def test_the_tutorials_model_learns(follow):
    shutil.rmtree("demo")
    names = follow("tutorial.md")
    assert names["ds"].classes == ["background", "triangle", "square", "star", "disc"]
    assert names["correct"].float().mean() > 0.9


def test_each_formats_command_reads_its_files(follow):
    manual_inputs.write_yolo(Path())
    manual_inputs.write_masks(Path())
    manual_inputs.write_masks(Path("nuclei"))
    manual_inputs.write_labelme(Path("labelled"))
    manual_inputs.write_cvat_zip()
    manual_inputs.write_label_studio(Path("export.json"))
    follow("formats.md")
    for name in ("yolo", "scenes", "nuclei", "labelme", "cvat", "label-studio"):
        sample = workflow.open(f"{name}.zarr")[0]
        assert sample.masks.any(axis=0).shape == sample.image.shape[:2]
        assert sample.masks.any()


def test_the_settings_examples_run(follow):
    manual_inputs.write_things_and_stuff()
    follow("settings.md")
    assert np.unique(workflow.open("stuff.zarr")[0].semantic).tolist() == [0, 80]


@pytest.fixture
def bucket(s3, demo):
    s3.mkdir("bucket")
    s3.put(str(demo / "instances.json"), "bucket/instances.json")
    s3.put(str(demo / "images"), "bucket/images", recursive=True)
    yield s3
    s3.rm("bucket", recursive=True)


@pytest.mark.usefixtures("bucket")
def test_the_clusters_examples_run(follow, client, web):
    client.write_scheduler_file("scheduler.json")
    follow("clusters.md", {"https://example.org": web.url, '"https"': '"http"'})
    assert web.headers[0]["Authorization"] == "Bearer TOKEN"
    assert len(workflow.open("s3://bucket/web.zarr")) == 48


def test_an_export_is_merged_split_trained_on_and_evaluated(follow):
    manual_inputs.write_cvat_zip()
    manual_inputs.write_yolo(Path("roboflow"))
    shutil.make_archive("roboflow", "zip", "roboflow")
    small = {"imgsz=640": "imgsz=64", "save_dir=": "plots=False, save_dir="}  # Plots need a font.
    names = follow("cvat-to-ultralytics.md", small)
    assert names["best"].names == {0: "car", 1: "person"}
    assert 0 <= names["metrics"].seg.map <= 1
    for store in ("train.zarr", "val.zarr"):
        assert workflow.open(store).classes == ["background", "car", "person"]


def test_tiffs_are_trained_on_through_a_kill_and_predicted_whole(follow, tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    torch = pytest.importorskip("torch")
    manual_inputs.write_slides(side=150)
    monkeypatch.syspath_prepend(tmp_path)
    environment = {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MASTER_ADDR": "127.0.0.1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }

    def kill_and_resume(command):
        with Rig(tmp_path, environment) as rig:
            first = rig.start(sys.executable, *command[1:])
            wait_until(lambda: Path("checkpoints/last.ckpt").exists() or first.poll() is not None)
            assert first.poll() is None, first.log.read_text()
            for process in [*psutil.Process(first.pid).children(), first]:
                process.kill()
            assert not Path("cells.ckpt").exists()
            second = rig.start(sys.executable, *command[1:])
            assert second.wait(300) == 0, second.log.read_text()
            assert "Restored all states" in second.log.read_text()

    small = {
        "torchvision.models.detection": "train_mask_rcnn",
        "maskrcnn_resnet50_fpn": "small_mask_rcnn",
        ", weights_backbone=None, min_size=512": "",
        '"ddp"': '"ddp_fork"',  # It imports the packages once, and not in each process.
        "tiles(512": "tiles(96",
        "steps=100": "steps=1",
        "max_epochs=20": "max_epochs=3",
    }
    names = follow("large-images.md", small, {"python train.py": kill_and_resume})
    del sys.modules["train"]
    assert names["evaluation"].params.maxDets[-1] == 10_000
    steps = -(-len(workflow.open("train.json")) // 4)
    assert torch.load("checkpoints/last.ckpt")["global_step"] == 3 * steps
    for results in (names["results"], names["new_results"]):
        assert {tuple(each["segmentation"]["size"]) for each in results} == {(150, 150)}


def test_a_job_on_s3_outlives_a_worker_and_feeds_training(follow, bucket, demo, tmp_path, cli):
    def run_and_kill_a_worker(command):
        with Rig(tmp_path) as rig, ThreadPoolExecutor(1) as pool:
            rig.scheduler()
            victim = rig.worker()
            job = pool.submit(cli, *command[1:])
            wait_until(lambda: bucket.exists("bucket/train.zarr/_workflow/job.json") or job.done())
            victim.kill()
            assert not job.done()
            rig.worker()
            assert job.result().exit_code == 0, job.result().output

    names = follow("million-images.md", commands={"mask-workflow run": run_and_kill_a_worker})
    for ours, due in zip(names["ds"], workflow.open(demo / "demo.zarr"), strict=True):
        np.testing.assert_array_equal(ours.instance, due.instance)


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


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert set(listed) == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_each_promise_names_a_test_that_exists():
    promises = (ROOT / "docs" / "reliability.md").read_text(encoding="utf-8")
    sources = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("tests/**/test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", promises))
    assert named
    assert not named - set(re.findall(r"^def (test_\w+)", sources, re.MULTILINE))
