"""`export --format yolo`, against pycocotools, our own reader and Ultralytics."""

import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import yaml
from documents import compressed_rle, document, random_document, rectangle
from numpy.testing import assert_allclose, assert_array_equal
from oracles import object_mask
from PIL import Image, ImageOps

import workflow
from workflow import ConfigError, InputError, WorkflowError


@pytest.fixture
def with_images(build, tmp_path):
    """Build a document's store, with a grey image for each entry."""

    def run(source, config=None):
        folder = tmp_path / f"pictures{len(list(tmp_path.iterdir()))}"
        for image in source["images"]:
            (path := folder / image["file_name"]).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (image["width"], image["height"]), (90, 90, 90)).save(path)
        return build(source, config, images=folder)

    return run


def lines_of(path):
    return [(int(c), np.array(rest, float)) for c, *rest in map(str.split, path.open())]


def distinct_objects(sample):
    """Readers of YOLO drop a repeated line."""
    pairs = zip(sample.labels[~sample.is_crowd], sample.masks[~sample.is_crowd], strict=True)
    return list(dict.fromkeys((label, mask.tobytes()) for label, mask in pairs if mask.any()))


def ring_and_island():
    mask = np.zeros((96, 128), bool)
    mask[8:72, 8:72], mask[24:56, 24:56], mask[64:88, 96:120] = True, False, True
    return mask


def test_labels_give_the_same_pixels(with_images, build, tmp_path):
    dataset = with_images(random_document(1, images=60), {"store.partition_size": 7})
    exported = workflow.export(dataset.path, out := tmp_path / "yolo", "yolo", progress=False)
    assert yaml.safe_load((out / "data.yaml").read_bytes()) == {
        "train": "images/train",
        "val": "images/train",
        "names": dict(enumerate(dataset.classes[1:])),
    }
    again = {
        sample.file_name.rpartition("/")[2]: sample
        for sample in build(out, {"objects.unusual": "allow"})
    }
    for sample in dataset:
        size = sample.height, sample.width
        is_kept = sample.masks.any(axis=(1, 2)) & ~sample.is_crowd
        lines = lines_of(out / "labels/train" / sample.file_name.replace(".png", ".txt"))
        masks = [object_mask([(p.reshape(-1, 2) * size[::-1]).ravel()], *size) for _, p in lines]
        assert_array_equal(np.reshape(masks, (-1, *size)), sample.masks[is_kept])
        assert [index + 1 for index, _ in lines] == sample.labels[is_kept].tolist()
        assert distinct_objects(again[sample.file_name]) == distinct_objects(sample)
        link = out / "images/train" / sample.file_name
        assert link.is_symlink() and link.samefile(f"{dataset.image_folders[0]}/{link.name}")
    empty = sum(int((~s.masks.any(axis=(1, 2)) & ~s.is_crowd).sum()) for s in dataset)
    crowds = sum(int(sample.is_crowd.sum()) for sample in dataset)
    for words in ("on the training images", f"Left out: {empty} objects", f"out: {crowds} crowds"):
        assert words in str(exported)


@pytest.mark.parametrize("entry", [rectangle(1, 2, 9, 8), {"bbox": [1, 2, 8, 6]}])
@pytest.mark.parametrize(("crowd", "lines"), [("keep", 1), ("ignore", 1), ("object", 2)])
def test_a_crowd_is_no_object_to_learn(with_images, tmp_path, entry, crowd, lines):
    source = document(((20, 30), [entry | {"iscrowd": 1}, entry]))
    dataset = with_images(source, {"objects.crowd": crowd})
    notes = str(workflow.export(dataset.path, tmp_path / "y", "yolo"))
    assert len(lines_of(tmp_path / "y/labels/train/1.txt")) == lines
    assert ("Left out: 1 crowd" in notes) == (lines == 1) and "1 object" not in notes


def test_the_validation_split_shares_the_classes(with_images, cli, tmp_path):
    train = with_images(document(((20, 30), [rectangle(1, 2, 9, 8)]), categories=(5, 7)))
    entries = [rectangle(1, 2, 9, 8, category_id=own) for own in (7, 3)]
    val = with_images(document(((20, 30), entries), categories=(3, 7)))
    result = cli("export", train.path, "-o", tmp_path / "y", "--format", "yolo", "--val", val.path)
    assert "(2 images)" in result.output and "training images" not in result.output
    described = yaml.safe_load((tmp_path / "y/data.yaml").read_bytes())
    assert described["val"] == "images/val"
    lines = lines_of(tmp_path / "y/labels/val/1.txt")
    assert [described["names"][index] for index, _ in lines] == ["class 7", "class 3"]
    assert described["names"][lines_of(tmp_path / "y/labels/train/1.txt")[0][0]] == "class 5"


def test_a_store_of_boxes(with_images, tmp_path):
    boxes = [[2, 4, 10, 8], [30, -4, 20, 10], [50, 5, 3, 3]]
    dataset = with_images(document(((20, 40), [{"bbox": box} for box in boxes])))
    assert "Left out: 1 object" in str(workflow.export(dataset.path, tmp_path / "y", "yolo"))
    found = [numbers for _, numbers in lines_of(tmp_path / "y/labels/train/1.txt")]
    assert_allclose(found, [[0.175, 0.4, 0.25, 0.4], [0.875, 0.15, 0.25, 0.3]])
    masked = with_images(document(((20, 30), [rectangle(1, 2, 9, 8)])))
    with pytest.raises(InputError, match="only one has masks"):
        workflow.export(dataset.path, tmp_path / "z", "yolo", val=masked.path)


def test_names_that_would_mislead_ultralytics(with_images, tmp_path):
    names = ["images/a.png", ".b.png", "c.png", "c.jpg", "d/e.gif"]
    source = document(*[((20, 30), [rectangle(1, 2, 9, 8)])] * len(names))
    for image, name in zip(source["images"], names, strict=True):
        image["file_name"] = name
    workflow.export(with_images(source).path, out := tmp_path / "y", "yolo")
    found = sorted(
        p.relative_to(out / "images/train").as_posix() for p in out.glob("images/**/*.*")
    )
    assert found == ["_.b.png", "_images/a.png", "c~2.png", "c~3.jpg", "d/e.png"]
    assert all((out / "labels/train" / name).with_suffix(".txt").is_file() for name in found)


@pytest.mark.parametrize(
    ("orientation", "size", "is_linked"),
    [(1, (20, 30), True), (6, (30, 20), True), (6, (20, 30), False), (3, (20, 30), False)],
)
def test_images_are_shown_as_they_were_annotated(build, tmp_path, orientation, size, is_linked):
    source, exif = document((size, [rectangle(1, 2, 9, 8)])), Image.Exif()
    exif[0x0112], source["images"][0]["file_name"] = orientation, "1.jpg"
    Image.linear_gradient("L").resize((30, 20)).save(tmp_path / "1.jpg", exif=exif)
    dataset = build(source, images=tmp_path)
    workflow.export(dataset.path, tmp_path / "y", "yolo")
    [path] = (tmp_path / "y/images/train").iterdir()
    assert path.is_symlink() == is_linked
    assert_array_equal(ImageOps.exif_transpose(Image.open(path)).convert("RGB"), dataset[0].image)


def test_only_an_earlier_export_is_replaced(with_images, build, tmp_path):
    scene, out = ((20, 30), [rectangle(1, 2, 9, 8)]), tmp_path / "y"
    one, two = (with_images(document(*[scene] * count)).path for count in (1, 2))
    workflow.export(two, out, "yolo")
    with pytest.raises(WorkflowError, match="--overwrite"):
        workflow.export(one, out, "yolo")
    (out / "notes.txt").touch()
    workflow.export(one, out, "yolo", overwrite=True)
    assert sorted(path.name for path in out.rglob("*.*")) == [
        "1.png",
        "1.txt",
        "data.yaml",
        "notes.txt",
    ]
    with pytest.raises(WorkflowError, match="own images are in here"):
        workflow.export(build(out / "data.yaml").path, out, "yolo", overwrite=True)
    (out / "data.yaml").write_text("names: [mine]")
    with pytest.raises(WorkflowError, match="not an earlier export"):
        workflow.export(one, out, "yolo", overwrite=True)


def test_images_must_be_found(with_images, build, client, tmp_path):
    source, out = document(((20, 30), [rectangle(1, 2, 9, 8)])), tmp_path / "y"
    store, [folder] = build(source).path, with_images(source).image_folders
    with pytest.raises(InputError, match="--images"):
        workflow.export(store, out, "yolo")
    with pytest.raises(InputError, match=r"1\.png.*no such file"):
        workflow.export(store, out, "yolo", images=tmp_path)
    with pytest.raises(ConfigError, match="for YOLO"):
        workflow.export(store, out, "png", val=store)
    assert not out.exists()
    workflow.export(store, out, "yolo", images=folder, val=store, val_images=folder, client=client)
    assert (out / "images/val/1.png").samefile(f"{folder}/1.png")


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("ultralytics"), reason="Ultralytics is not installed")
def test_ultralytics_loads_holes_and_parts(with_images, tmp_path):
    mask = ring_and_island()
    dataset = with_images(document((mask.shape, [{"segmentation": compressed_rle(mask)}])))
    workflow.export(dataset.path, tmp_path / "y", "yolo")
    program = """
import numpy as np
from ultralytics.cfg import get_cfg
from ultralytics.data import YOLODataset
from ultralytics.data.utils import check_det_dataset
data = check_det_dataset("y/data.yaml", autodownload=False)
options = dict(imgsz=128, augment=False, hyp=get_cfg(overrides={"mask_ratio": 1}))
np.save("mask.npy", YOLODataset(data["val"], data=data, task="segment", **options)[0]["masks"][0])
"""
    (tmp_path / "Ultralytics").mkdir()
    (tmp_path / "Ultralytics" / "Arial.ttf").touch()  # Or it is fetched, even when offline.
    offline = {
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(tmp_path),
    }
    subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | offline, check=True
    )
    loaded = np.load(tmp_path / "mask.npy")[16:112] > 0
    assert loaded[mask].all() and not loaded[26:55, 26:55].any()
    assert loaded.sum() < 1.1 * mask.sum()  # OpenCV paints the outline and the seam too.


def rotated(*box, degrees=90):
    return {"bbox": box, "attributes": {"rotation": degrees}}


def test_rotated_boxes_are_oriented_boxes(with_images, build, tmp_path):
    images = ((50, 100), [rotated(40, 20, 20, 10, degrees=30)]), ((50, 100), [])
    dataset = with_images(document(*images, ((50, 100), [rotated(40, 0, 20, 10)])))
    notes = workflow.export(dataset.path, out := tmp_path / "yolo", "yolo", progress=False).notes
    assert notes[1:] == ["Corners were moved into the image for 1 oriented object"]
    first, _, cut = build(out)
    cos, sin = 0.75**0.5, 0.5
    corners = np.array([[-10, -5], [10, -5], [10, 5], [-10, 5]]) @ [[cos, sin], [-sin, cos]]
    assert_allclose(np.reshape(first.polygons[0][0], (4, 2)) - [50, 25], corners, atol=0.001)
    assert_allclose(cut.boxes, [[45, 0, 55, 15]], atol=0.001)
    assert not first.has_mask.any()


def test_rotated_boxes_among_others_are_counted(with_images, tmp_path):
    dataset = with_images(document(((50, 100), [rotated(40, 20, 20, 10), {"bbox": [0, 0, 9, 9]}])))
    notes = workflow.export(dataset.path, out := tmp_path / "yolo", "yolo", progress=False).notes
    assert notes[1].startswith("Made upright: 1 rotated object,")
    [path] = (out / "labels/train").iterdir()
    assert_allclose(lines_of(path)[0][1], [0.5, 0.5, 0.1, 0.4])
