import io
import json
import zlib

import cv2
import fsspec
import numpy as np
import pytest
from documents import document, random_document, rectangle
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pycocotools.coco import COCO
from tool_exports import labelme, shape, square

from workflow import ConfigError, StoreError, WorkflowError
from workflow.exporters import export_tasks
from workflow.exporters.export import export
from workflow.exporters.png_encoding import encode_pngs, palette_chunk
from workflow.exporters.png_names import png_names
from workflow.kernels.codecs.deflate import deflate_images
from workflow.tasks.cluster import client as cluster
from workflow.tools.preview import preview
from workflow.viz.class_colours import class_colour

pytestmark = pytest.mark.slow


@pytest.fixture(params=["dask", "threads"])
def write(request, client, tmp_path):
    def run(dataset, format, name="out", **options):
        given = client if request.param == "dask" else None
        return export(dataset.path, tmp_path / name, format, client=given, **options)

    return run


@pytest.fixture
def named(build):
    """A store whose image n has n + 1 pixels of class 1."""

    def run(*names, **options):
        source = document(*[((2, 40), [rectangle(0, 0, n + 1, 1)]) for n in range(len(names))])
        for image, name in zip(source["images"], names, strict=True):
            image["file_name"] = name
        return build(source, {"store.partition_size": 4}, **options)

    return run


def files_in(folder):
    return sorted(
        file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()
    )


def test_zlib_reads_every_stream():
    random = np.random.default_rng(0)
    cases = [np.full((2, width), value, np.uint8) for width in range(1, 530) for value in (0, 200)]
    for _ in range(300):
        height, width = random.choice([1, 2, 7, 8, 9, 70, 600], 2)
        runs = random.geometric(random.choice([1, 0.3, 0.002]), height * width)[
            : 1 + height * width
        ]
        runs = runs[: np.searchsorted(runs.cumsum(), height * width) + 1]
        values = random.integers(0, random.choice([2, 256]), len(runs), np.uint8)
        cases.append(values.repeat(runs)[: height * width].reshape(height, width))
    cases.append((np.arange(1, 301)[:, None] * (np.arange(131_070) % 2 + 127)).astype(np.uint8)[:9])
    for rows, stream in zip(cases, deflate_images(cases), strict=True):
        filtered = np.insert(np.diff(rows, axis=0, prepend=np.uint8(0)), 0, 2, axis=1)
        assert zlib.decompress(stream) == filtered.tobytes()
        assert deflate_images([rows]) == [stream]


@pytest.mark.parametrize("first_label", [0, 1])
def test_every_trainers_reader_gets_every_label(first_label):
    labels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    [content] = encode_pngs([labels[..., None]], palette_chunk(first_label, bright=False))
    picture = Image.open(io.BytesIO(content))
    assert picture.mode == "P"
    assert_array_equal(picture, labels)  # MMSegmentation
    assert_array_equal(picture.convert("L"), labels)  # Detectron2
    assert_array_equal(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_GRAYSCALE), labels)


@pytest.mark.parametrize(
    ("config", "masks", "mode"),
    [
        ({"masks.overlap": "ignore"}, "semantic", "P"),
        ({}, "instance", "P"),
        ({"masks.labels": "id", "masks.unlabelled": "ignore"}, "semantic", "I;16"),
    ],
)
def test_pngs_are_the_masks(build, write, tmp_path, config, masks, mode):
    source = random_document(1, images=25, categories=(2, 255, 4000))
    source["images"].append({"id": 99, "file_name": "99.png", "height": 1100, "width": 1500})
    source["annotations"].append(rectangle(5, 9, 1400, 1100, id=0, image_id=99, category_id=2))
    dataset = build(source, {"store.partition_size": 7, **config})
    assert ("16-bit" in str(write(dataset, "png", masks=masks))) == (mode != "P")
    assert files_in(tmp_path / "out") == sorted(dataset.file_names)
    for sample in dataset:
        with Image.open(tmp_path / "out" / sample.file_name) as picture:
            assert picture.mode == mode
            assert_array_equal(picture, getattr(sample, masks)[..., 0])


def test_the_command(named, cli, tmp_path):
    dataset = named("a.jpg", "b.jpg")
    result = cli("export", dataset.path, "-o", tmp_path / "a" / "b", "--format", "png", "--bright")
    assert (result.exit_code, result.stdout) == (0, "")
    assert "Exporting: 2/2 images" in result.stderr
    assert Image.open(tmp_path / "a/b/a.png").convert("RGB").getpixel((0, 0)) == class_colour(0)
    assert cli("export", dataset.path, "-o", tmp_path / "c").exit_code == 2


def test_only_a_large_store_or_workers_start_a_cluster(named, tmp_path, monkeypatch):
    started, store = [], named(*"abcdefghi").path
    monkeypatch.setattr(
        cluster,
        "thread_cluster",
        lambda threads, original=cluster.thread_cluster: (
            started.append(threads) or original(threads)
        ),
    )
    export(store, tmp_path / "small", "coco")
    assert started == []
    export(store, tmp_path / "asked", "coco", workers=1)
    monkeypatch.setattr(export_tasks, "_LARGEST_WITHOUT_DASK", 100)
    export(store, tmp_path / "large", "coco")
    assert len(started) == 2 and started[0] == 1
    assert len({(tmp_path / name).read_bytes() for name in ("small", "asked", "large")}) == 1


def test_names_stay_as_typed_and_inside(named, write, tmp_path):
    expected = {
        "[b]猫 <i>crêpe $x.jpg": "[b]猫 <i>crêpe $x.png",
        "val\\قطة.JPEG": "val/قطة.png",
        "./deep/er/v1.2.tiff": "deep/er/v1.2.png",
        "frame.0001": "frame.0001.png",
        "../../up.jpg": "up.png",
        "a/../../../over.jpg": "over.png",
        f"{tmp_path}/absolute.jpg": "absolute.png",
        "C:\\data\\drive.jpg": "drive.png",
        "https://example.invalid/x/url.jpg": "url.png",
        "..": "10.png",
        "nul\0.jpg": "nul_.png",
        "é" * 300 + ".jpg": "é" * 125 + ".png",
    }
    dataset = named(*expected)
    before = files_in(tmp_path)
    write(dataset, "png")
    added = set(files_in(tmp_path)) - set(before)
    assert added == {f"out/{name}" for name in [*expected.values(), "renamed.json"]}
    for pixels, name in enumerate(expected.values(), 1):
        assert np.sum(Image.open(tmp_path / "out" / name)) == pixels


def test_images_never_share_a_file(named, write, tmp_path):
    clashing = ["a.jpg", "a.png", "A.jpg", "é.jpg", "e\u0301.jpg", "d.jpg"]
    result = write(named(*clashing, "d.png/e.jpg", "a~0.jpg"), "png")
    assert "Renamed: 6 images" in str(result)
    renamed = json.loads((tmp_path / "out" / "renamed.json").read_text(encoding="utf-8"))
    assert [entry["file_name"] for entry in renamed] == clashing
    paths = [*(entry["png"] for entry in renamed), "d.png/e.png", "a~0.png"]
    assert [np.sum(Image.open(tmp_path / "out" / path)) for path in paths] == list(range(1, 9))
    assert not (tmp_path / "out" / "a.png").exists()


@pytest.mark.parametrize("folder", ["renamed.json", "Renamed.JSON"])
def test_a_folder_gives_way_to_the_list_of_renamed_images(named, write, tmp_path, folder):
    for _ in range(2):
        write(named(f"{folder}/a.jpg", "b.jpg"), "png", "alone", overwrite=True)
    assert set(files_in(tmp_path / "alone")) == {f"{folder}/a.png", "b.png"}
    write(named(f"{folder}/a.jpg", f"{folder}/b.jpg", f"{folder}_/b.jpg", "\0.jpg"), "png")
    renamed = json.loads((tmp_path / "out" / "renamed.json").read_text())
    paths = [entry["png"] for entry in renamed]
    assert paths == [f"{folder}_/{name}.png" for name in ("a", "b~1", "b~2")] + ["_.png"]
    assert [np.sum(Image.open(tmp_path / "out" / path)) for path in paths] == [1, 2, 3, 4]


def test_overwriting_leaves_no_old_list_of_renamed_images(named, write, tmp_path):
    write(named("a.jpg", "a.png"), "png")
    write(named("b.jpg"), "png")
    assert files_in(tmp_path / "out") == ["a~0.png", "a~1.png", "b.png", "renamed.json"]
    write(named("a~0.jpg", "a~1.jpg"), "png", overwrite=True)
    assert files_in(tmp_path / "out") == ["a~0.png", "a~1.png", "b.png"]


def test_random_names_give_distinct_paths_inside():
    random = np.random.default_rng(0)
    pieces = ["a", "A", "/", "\\", "..", ".", ".png", ".jpg", "~1", "~2", "C:", "\0", "x" * 250]
    for _ in range(200):
        names = ["".join(random.choice(pieces, random.integers(5))) for _ in range(30)]
        paths, _ = png_names(names, names[::-1])
        folded = {path.lower() for path in paths}
        assert len(folded) == len(names)
        for path in folded:
            assert all(0 < len(part) < 256 and part not in (".", "..") for part in path.split("/"))
            assert not any(other.startswith(f"{path}/") for other in folded)


def test_existing_files_stay_unless_asked(named, write, tmp_path):
    dataset, out = named("a.jpg", "b.jpg"), tmp_path / "out"
    out.mkdir()
    for file in (out / "b.png", out / "notes.txt", tmp_path / "elsewhere", tmp_path / "x.json"):
        file.write_text("mine")
    with pytest.raises(WorkflowError, match=r"1 file .* such as b\.png.*--overwrite"):
        write(dataset, "png")
    with pytest.raises(WorkflowError, match="--overwrite"):
        write(dataset, "coco", "x.json")
    with pytest.raises(WorkflowError, match="it is a file"):
        write(dataset, "png", "x.json", overwrite=True)
    assert files_in(out) == ["b.png", "notes.txt"]
    assert (out / "b.png").read_text() == (tmp_path / "x.json").read_text() == "mine"
    (out / "a.png").symlink_to(tmp_path / "elsewhere")
    write(dataset, "png", overwrite=True)
    write(dataset, "coco", "x.json", overwrite=True)
    assert sorted(file.name for file in out.iterdir()) == ["a.png", "b.png", "notes.txt"]
    assert np.sum(Image.open(out / "b.png")) == len(COCO(tmp_path / "x.json").anns) == 2
    assert (tmp_path / "elsewhere").read_text() == "mine"


def test_places_that_are_always_refused(named, write, tmp_path):
    for folder in ("photos", "out", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "photos" / "a.png").write_text("an image")
    (tmp_path / "out" / "sub").symlink_to(tmp_path / "elsewhere")
    dataset = named("a.png", "sub/b.jpg", images=tmp_path / "photos")
    causes = {
        "photos": "the image itself",
        "out": "leads out",
        dataset.path: "inside the store",
    }
    for name, cause in causes.items():
        with pytest.raises(WorkflowError, match=cause):
            write(dataset, "png", name, overwrite=True)
    with pytest.raises(WorkflowError, match="file system only"):
        export(dataset.path, "memory://out", "png")
    assert files_in(tmp_path / "elsewhere") == []


@pytest.mark.parametrize(("format", "array"), [("png", "masks/semantic"), ("coco", "objects/rle")])
def test_a_failure_leaves_nothing(named, write, tmp_path, format, array):
    dataset = named(*"abcdefghi")
    next((dataset.path / array).glob("c.2.*")).unlink()
    before = set(tmp_path.iterdir())
    with pytest.raises(StoreError, match="missing"):
        write(dataset, format)
    assert set(tmp_path.iterdir()) == before


def test_what_pngs_cannot_hold(build, write, tmp_path):
    source = document(((4, 4), [rectangle(0, 0, 2, 2)]), categories=[70_000])
    with pytest.raises(StoreError, match="16 bits"):
        write(build(source, {"masks.labels": "id"}), "png")
    boxes = build(document(((4, 4), [{"bbox": [0, 1, 2, 2]}])))
    with pytest.raises(StoreError, match="had no masks"):
        write(boxes, "png")
    with pytest.raises(ConfigError, match="png or coco"):
        write(boxes, "jpeg")
    write(boxes, "coco")
    assert COCO(tmp_path / "out").anns[1]["bbox"] == [0, 1, 2, 2]


def assert_same(dataset, again):
    assert (again.classes, again.file_names) == (dataset.classes, dataset.file_names)
    names = ["semantic", "boxes", "labels", "is_crowd", "is_stuff", "is_difficult"]
    for one, other in zip(dataset, again, strict=True):
        assert one.rles == other.rles
        of_box = ~one.has_mask & (one.areas == 0)
        assert_array_equal(other.areas[~of_box], one.areas[~of_box])
        assert_allclose(other.areas[of_box], one.boxes_as("xywh")[of_box, 2:].prod(1), rtol=1e-4)
        for name in [*names, "has_mask", *["instance"] * dataset.settings["masks.instance"]]:
            assert_array_equal(getattr(other, name), getattr(one, name), err_msg=name)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"masks.labels": "listed", "masks.overlap": "last", "objects.crowd": "ignore"},
        {"masks.labels": "id", "masks.overlap": "ignore", "masks.unlabelled": "ignore"},
        {"masks.labels": ["class 30", "猫 é"], "objects.missing_mask": "box"},
    ],
    ids=str,
)
def test_coco_runs_back_to_the_same_store(build, write, tmp_path, config):
    source = random_document(2)
    source["categories"][0]["name"] = "猫 é"
    source["annotations"][0] |= {"id": 9000, "difficult": 1, "segmentation": None}
    config = {"store.partition_size": 3, "objects.unusual": "allow", **config}
    dataset = build(source, config)
    assert write(dataset, "coco").notes == []
    assert_same(dataset, build(tmp_path / "out", config))
    assert (tmp_path / "out").read_bytes().isascii()
    coco = COCO(tmp_path / "out")
    for sample in dataset:
        entries = coco.imgToAnns[sample.image_id]
        assert [entry["id"] for entry in entries] == sample.annotation_ids
        for entry, mask in zip(entries, sample.masks, strict=True):
            assert_array_equal(coco.annToMask(entry) if entry["segmentation"] else 0, mask)


@pytest.mark.parametrize(
    ("path", "config"),
    [
        ("coco/instances_with_images.json", None),
        ("coco/instances_with_images.json", "voc21"),
        ("formats/stuff/stuff_examples.json", "stuff171"),
    ],
)
def test_real_files_run_back(build, write, real_data, tmp_path, path, config):
    dataset = build(real_data / path, config)
    write(dataset, "coco")
    assert_same(dataset, build(tmp_path / "out", config))


def test_a_panoptic_file_runs_back_but_for_its_void(build, write, real_data, tmp_path):
    dataset = build(real_data / "formats/panoptic/panoptic_examples.json")
    assert "void of 2 images" in str(write(dataset, "coco"))
    for one, other in zip(dataset, build(tmp_path / "out"), strict=True):
        assert one.rles == other.rles
        assert_array_equal(other.labels, one.labels)
        void = ~one.masks.any(axis=0)[..., None]
        assert_array_equal(np.where(void, dataset.ignore_index, other.semantic), one.semantic)


def test_ids_that_repeat_are_replaced(build, save, write, tmp_path):
    sources = [document(((4, 4 + n), [rectangle(0, 0, 2, 2 + n)]), categories=[1]) for n in (0, 1)]
    sources[1]["categories"][0]["name"] = "another"
    dataset = build(list(map(save, sources)))
    assert len(write(dataset, "coco").notes) == 3
    coco = COCO(tmp_path / "out")
    assert list(coco.imgs) == list(coco.anns) == list(coco.cats) == [1, 2]
    assert coco.imgs[2]["original_id"] == 1
    assert_same(dataset, build(tmp_path / "out"))


def test_vocs_void_is_not_lost_silently(build, write, real_data):
    assert "void of 1 image" in str(write(build(real_data / "formats/voc/with_masks"), "coco"))


def test_a_store_at_a_url(build, client, tmp_path):
    dataset, url = build(random_document(4), {"store.partition_size": 9}), f"memory://{tmp_path}"
    fsspec.filesystem("memory").put(str(dataset.path), url, recursive=True)
    written = []
    for name, store in (("here", dataset.path), ("there", url)):
        export(store, tmp_path / name / "pngs", "png", client=client)
        export(store, tmp_path / name / "coco.json", "coco", client=client)
        preview(store, tmp_path / name / "sheet.png", classes=["class 2"], size=160)
        folder = tmp_path / name
        written.append([(folder / file).read_bytes() for file in files_in(folder)])
    assert written[0] == written[1] and len(written[0]) == len(dataset) + 2


def test_a_changed_byte_is_not_exported(named, write):
    dataset = named(*"abc")
    shard = next((dataset.path / "masks" / "semantic").glob("c.0.*"))
    content = bytearray(shard.read_bytes())
    content[20] ^= 1
    shard.write_bytes(content)
    with pytest.raises(StoreError, match="checksum"):
        write(dataset, "png")


def test_an_object_with_only_a_box_has_its_area(build, write, tmp_path):
    boxes = [{"bbox": [1, 2, 40.5, 50]}, {"bbox": [1, 2, 40, 50], "area": 7}]
    source = document(((60, 60), [*boxes, rectangle(0, 0, 3, 3)]))
    for entry in source["annotations"][::2]:
        entry.pop("area", None)
    write(dataset := build(source), "coco")
    for result in (dataset.to_coco(), json.loads((tmp_path / "out").read_text())):
        assert [entry["area"] for entry in result["annotations"]] == [2025, 7, 9]


def test_a_lost_stacking_order_is_counted(build, write, tmp_path):
    (folder := tmp_path / "labelled").mkdir()
    for name, left in (("over", 0), ("apart", 15)):
        shapes = shape("cat", square(5, 5, 9, 9)), shape("dog", square(left, 0, 30, 20))
        (folder / f"{name}.json").write_text(json.dumps(labelme(*shapes, imagePath=f"{name}.png")))
    assert "which object is on top in 1 image," in write(build(folder), "coco").notes[-1]
    assert "on top" not in str(write(build(folder, {"masks.z_order": False}), "coco", "other"))
