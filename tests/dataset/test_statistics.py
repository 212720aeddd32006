import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from documents import document, random_document, rectangle
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pycocotools.coco import COCO

import workflow
from workflow.exporters.export import export
from workflow.store.manifest import Counts
from workflow.store.stored_counts import Statistics, sum_by_label


def recount(dataset):
    """The same figures, from every pixel."""
    sizes = ["small", "medium", "large"]
    names = ["objects", "crowds", "images", "rois", "pixels", "image_pixels", *sizes]
    due = {name: np.zeros(dataset.num_classes, int) for name in names}
    ignored = 0
    for sample in dataset:
        for label, count in zip(*np.unique(sample.semantic, return_counts=True), strict=True):
            if label == dataset.ignore_index:
                ignored += count
                continue
            due["pixels"][label] += count
            due["image_pixels"][label] += sample.semantic.size
            due["images"][label] += dataset.classes[label] == "background"
        due["images"][np.unique(sample.labels)] += 1
        for label, mask, crowd in zip(sample.labels, sample.masks, sample.is_crowd, strict=True):
            due["objects"][label] += 1
            due["crowds"][label] += crowd
            due[sizes[np.digitize(mask.sum(), [32**2, 96**2])]][label] += 1
        np.add.at(due["rois"], sample.rois.labels[sample.rois.matches >= 0], 1)
    return due, ignored


def assert_counted_right(dataset):
    due, ignored = recount(dataset)
    for name, values in due.items():
        assert_array_equal(getattr(dataset.statistics, name), values, err_msg=name)
    assert dataset.statistics.ignored_pixels == ignored
    assert dataset.statistics.total_pixels == ignored + due["pixels"].sum()


def with_tiles_and_many_objects():
    source = random_document(3, images=20, sides=(1, 17, 90, 130), categories=(7, 2, 300))
    source["images"].append({"id": 99, "file_name": "big.png", "height": 1100, "width": 1300})
    source["annotations"] += [
        rectangle(n * 15, n * 9, n * 15 + 300, n * 9 + 700, id=-n, image_id=99, category_id=7)
        for n in range(70)
    ]
    return source


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"masks.overlap": "ignore", "objects.crowd": "ignore", "targets.rois": "jitter"},
        {"masks.unlabelled": "ignore", "masks.labels": "id", "masks.overlap": "last"},
    ],
    ids=str,
)
def test_figures_equal_a_recount(build, config):
    assert_counted_right(
        build(with_tiles_and_many_objects(), {"store.partition_size": 6, **config})
    )


def test_a_gpu_counts_the_same(build, any_gpu):
    config = {"masks.overlap": "ignore", "store.partition_size": 8}
    dataset = build(with_tiles_and_many_objects(), config, device="cuda")
    assert list(dataset.summary.devices) == [any_gpu.name]
    assert_counted_right(dataset)


@pytest.mark.parametrize("path", ["voc/with_masks", "panoptic/panoptic_examples.json"])
def test_void_and_stuff(build, real_data, path):
    assert_counted_right(build(real_data / "formats" / path, {"objects.missing_mask": "box"}))


@pytest.fixture
def two_scenes(build):
    """Of 200 pixels, class 1 has 40 and class 2 has 10; class 3 has none."""
    first = [rectangle(0, 0, 10, 2), rectangle(0, 5, 10, 6, category_id=2)]
    source = document(((10, 10), first), ((10, 10), [rectangle(0, 0, 2, 10)]))
    source["categories"][1]["name"] = "[b]猫 <i>é</i> \\ قطة"
    source["categories"][2]["name"] = "\x1b[2J"
    return build(source)


def test_class_weights(two_scenes):
    weights, shares = two_scenes.class_weights, np.array([0.75, 0.2, 0.05])
    assert weights().dtype == np.float32
    assert_allclose(weights(), [0.2 / 0.75, 1, 0.2 / 0.1, 0], rtol=1e-6)
    assert_allclose(weights("inverse"), [*(1 / (3 * shares)), 0], rtol=1e-6)
    assert_allclose(weights("inverse-sqrt")[:3], shares**-0.5 / np.sqrt(shares).sum(), rtol=1e-6)
    assert_allclose(weights("inverse-log")[:3], 1 / np.log(1.02 + shares), rtol=1e-6)
    assert_allclose(weights("inverse", by="objects"), [0, 0.75, 1.5, 0])
    assert_allclose(two_scenes.statistics.pixel_share, [*shares, 0])
    with pytest.raises(ValueError, match="median-frequency"):
        weights("median")


def test_info_reads_no_array(two_scenes, cli):
    for group in ("masks", "objects", "rois", "images"):
        shutil.rmtree(two_scenes.path / group)
    text = cli("info", two_scenes.path).stdout
    assert "Sizes: 10 high, 10 wide, 200 pixels" in text
    assert "RoIs: 3 positive, 0 background" in text
    rows = [" ".join(line.split()) for line in text.splitlines()[-5:]]
    assert rows == [
        "label objects crowds small medium large images RoIs pixels name",
        "0 0 0 0 0 0 2 0 75.00% background",
        "1 2 0 2 0 0 2 2 20.00% class 1",
        "2 1 0 1 0 0 1 1 5.00% [b]猫 <i>é</i> \\ قطة",
        "3 0 0 0 0 0 0 0 0.00% \\x1b[2J",
    ]
    described = json.loads(cli("info", two_scenes.path, "--json").stdout)["statistics"]
    assert [row["pixels"] for row in described["by_label"]] == [150, 40, 10, 0]


def test_info_through_a_pipe_that_takes_few_scripts(two_scenes, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    command = [sys.executable, "-m", "workflow", "info", two_scenes.path]
    assert "\\u732b <i>é" in subprocess.check_output(command).decode("cp1252")


def test_a_notebook_gets_a_short_table(two_scenes, build):
    page = two_scenes._repr_html_()
    assert "[b]猫 &lt;i&gt;é&lt;/i&gt;" in page and "20.00%" in page and "2 images" in page
    many = build(document(((4, 4), [rectangle(0, 0, 2, 2)]), categories=range(1, 500)))
    assert many._repr_html_().count("<tr>") == 11


def test_a_store_of_boxes(build, cli):
    dataset = build(document(((200, 200), [{"bbox": [0, 0, 100, 100]}])))
    assert dataset.statistics.large.tolist() == [0, 1, 0, 0]
    assert "%" not in cli("info", dataset.path).stdout
    with pytest.raises(ValueError, match="No class has any pixels"):
        dataset.class_weights()


def test_records_stay_small_with_many_classes(build):
    random = np.random.default_rng(0)
    sides = random.integers(1, 200, (1203, 2)).tolist()
    scenes = [
        ((h + 9, w + 9), [rectangle(0, 0, w, h, category_id=n)])
        for n, (h, w) in enumerate(sides, 1)
    ]
    dataset = build(document(*scenes, categories=range(1, 1204)), {"store.partition_size": 1203})
    assert (dataset.path / "_workflow" / "records" / "0.json").stat().st_size < 12_000
    assert dataset.statistics.pixels[1:].tolist() == [h * w for h, w in sides]


def test_totals_are_exact_or_absent():
    by_label = sum_by_label({"pixels": (np.array([2**24]), 2**55 + 1)})
    new = Counts(1, 0, 0, 0, {}, Statistics((1, 1), (1, 1), 1, 0, 0, by_label))
    columns = Counts.total([new] * 3).statistics.columns()
    assert (columns["label"].tolist(), columns["pixels"].tolist()) == ([2**24], [3 * 2**55 + 3])
    assert Counts.total([new, Counts(1, 0, 0, 0, {})]).statistics is None


def test_a_store_from_before_statistics(cli, client, tmp_path):
    shutil.unpack_archive(
        Path(__file__).parents[1] / "golden" / "store_format_1.zip", tmp_path / "old"
    )
    first_format = next((tmp_path / "old").rglob("_workflow")).parent
    text = cli("info", first_format).stdout
    assert "gathered no class statistics" in text and "crêpe" in text
    assert json.loads(cli("info", first_format, "--json").stdout)["statistics"] is None
    dataset = workflow.open(first_format)
    assert "gathered no class statistics" in dataset._repr_html_()
    with pytest.raises(workflow.StoreError, match="Rebuild it"):
        dataset.class_weights()
    assert cli("preview", first_format, "-o", tmp_path / "sheet.png").exit_code == 0
    for format in ("png", "coco"):
        export(first_format, tmp_path / format, format, client=client)
    assert_array_equal(
        Image.open(tmp_path / "png" / Path(dataset[0].file_name).with_suffix(".png")),
        dataset[0].semantic[..., 0],
    )
    assert len(COCO(tmp_path / "coco").anns) == 4
