"""YOLO data sets, against pycocotools on the pixels that their lines stand for."""

import json
import random
import shutil
from contextlib import suppress

import fsspec
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import object_mask
from PIL import Image, ImageOps

import workflow
from workflow import InputError, StoreError

HEIGHT, WIDTH = 40, 64
TRIANGLE, BOX = "1 0.125 0.1 0.875 0.25 0.5 0.9", "0 0.5 0.5 0.25 0.5"
MASK = object_mask([[8, 4, 56, 10, 32, 36]], HEIGHT, WIDTH)
NAMES = "names: [cat, dog]\n"


def write(root, files):
    """None stands for an image."""
    for name, text in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            Image.new("RGB", (WIDTH, HEIGHT), (9, 9, 9)).save(path)
        else:
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


@pytest.fixture
def one(tmp_path):
    """Makes a data set of one image with these lines."""

    def make(lines, more=""):
        files = {"data.yaml": f"train: images\n{NAMES}{more}", "labels/a.txt": lines}
        return write(tmp_path / "set", files | {"images/a.jpg": None})

    return make


@pytest.fixture
def splits(tmp_path):
    files = {"data.yaml": f"path: /gone/set\ntrain: images/train\nval: images/val\ntest:\n{NAMES}"}
    files |= dict.fromkeys(["images/train/a.jpg", "images/train/day/a.PNG", "images/val/c.jpg"])
    files |= {"labels/train/a.txt": f"{TRIANGLE}\n{BOX}\n", "labels/val/c.txt": TRIANGLE}
    return write(tmp_path / "set", files)


def test_boxes_polygons_and_images_without_labels(build, splits):
    dataset = build(splits / "data.yaml", split="train")
    labelled, blank = dataset
    assert dataset.classes == ["background", "cat", "dog"]
    assert (dataset.image_ids, dataset.file_names) == (["a", "day/a"], ["a.jpg", "day/a.PNG"])
    assert_array_equal(labelled.masks[0], MASK)
    assert_allclose(labelled.boxes, [[8, 4, 56, 36], [24, 10, 40, 30]])
    assert (labelled.labels.tolist(), labelled.has_mask.tolist()) == ([2, 1], [True, False])
    assert (len(blank.boxes), blank.image.shape) == (0, (HEIGHT, WIDTH, 3))
    assert [p.place for p in dataset.problems] == [f"{splits}/labels/train/a.txt: line 2"]


def test_splits_never_merge(build, splits, cli, tmp_path):
    for given in (splits, splits / "data.yaml", splits / "images", splits / "labels"):
        with pytest.raises(InputError, match=r"several splits.*train.*val.*--split"):
            build(given)
        dataset = build(given, split="Validation")
        assert (dataset.file_names, dataset.classes[2]) == (["c.jpg"], "dog")
    with pytest.raises(InputError, match=r"no split 'test'\. Choose from: train, val"):
        build(splits, split="test")
    assert "1 image, 1 object" in cli("check", splits, "--split", "val", "--format", "yolo").output
    assert cli("run", splits, "--split", "val", "-o", tmp_path / "out").exit_code == 0
    assert build(splits, subset="c.jpg").file_names == ["val/c.jpg"]


def test_splits_of_the_same_images_are_one(build, one):
    root = write(one(TRIANGLE, "val: ./list.txt\ntest: ../gone\n"), {"list.txt": "./images/a.jpg"})
    assert build(root).file_names == ["a.jpg"]


def test_a_missing_split_is_not_found_in_another(build, splits):
    write(splits, {"data.yaml": f"train: images/train\nval: /gone/valid/images\n{NAMES}"})
    with pytest.raises(InputError, match="no split 'val'"):
        build(splits, split="val")
    with pytest.raises(InputError, match="there is no such file"):
        build(splits / "images" / "gone", format="yolo")
    write(splits, {"some.txt": "./images/val/c.jpg"})
    assert build(splits / "some.txt", format="yolo").file_names == ["c.jpg"]


LAYOUTS = {
    "roboflow": {
        "data.yaml": f"train: ../train/images\nval: ../valid/images\nnc: 2\n{NAMES}",
        "train/images/a.jpg": None,
        "train/labels/a.txt": TRIANGLE,
    },
    "windows": {
        "Data.YML": "train: C:\\me\\set\\Images\r\nnames:\r\n  1: dog\r\n  0: cat".encode("utf-16"),
        "Images/A.JPG": None,
        "Labels/a.TXT": b"\xef\xbb\xbf\r\n1.0\t.125 1e-1  0.875 0.25 0.5 0.9 \r\n\r\n",
        "__MACOSX/Images/b.jpg": "",
        "Images/._A.JPG": "",
    },
    "darknet": {"obj.names": "cat\ndog\n", "obj/a.jpg": None, "obj/a.txt": TRIANGLE},
    "cvat": {
        "obj.names": "cat\ndog\n",
        "train.txt": "data/obj_train_data/a.jpg\n",
        "obj_train_data/a.jpg": None,
        "obj_train_data/unlisted.jpg": None,
        "obj_train_data/a.txt": TRIANGLE,
    },
    "label studio": {
        "classes.txt": "cat\ndog",
        "notes.json": "{}",
        "images/a.jpg": None,
        "labels/a.txt": TRIANGLE,
    },
}


@pytest.mark.parametrize("packing", [None, "zip", "gztar"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(build, tmp_path, layout, packing):
    root = write(tmp_path / "set", LAYOUTS[layout])
    if packing:
        inner = (tmp_path, "set") if layout in ("roboflow", "cvat") else (root, ".")
        root = shutil.make_archive(tmp_path / "packed", packing, *inner)
    dataset = build(root)
    [sample] = dataset
    assert (dataset.classes, sample.class_names) == (["background", "cat", "dog"], ["dog"])
    assert_array_equal(sample.masks, [MASK])
    assert sample.image.shape == (HEIGHT, WIDTH, 3)


def test_a_data_set_at_a_url(build, splits):
    memory, url = fsspec.filesystem("memory"), f"memory://{splits.parent.name}"
    memory.put(str(splits), url, recursive=True)
    try:
        [sample] = build(f"{url}/data.yaml", split="val")
        assert_array_equal(sample.masks, [MASK])
        assert sample.image.shape == (HEIGHT, WIDTH, 3)
    finally:
        memory.rm(url, recursive=True)


def test_labels_apart_from_their_images(build, tmp_path):
    write(tmp_path, {"out/a.txt": TRIANGLE, "photos/a.jpg": None, "photos/b.jpg": None})
    dataset = build(tmp_path / "out", images=tmp_path / "photos")
    assert (dataset.classes, dataset.file_names) == (["background", "0", "1"], ["a.jpg", "b.jpg"])
    assert_array_equal(dataset[0].masks, [MASK])
    write(tmp_path, {"labels/x/a.txt": BOX, "labels/y/b.txt": BOX})
    with pytest.raises(InputError, match=r"0 images with a label file.*labels/[ab]\.txt"):
        build(tmp_path / "labels", images=tmp_path / "photos", format="yolo")


def test_labels_without_images(build, one):
    root = write(one(TRIANGLE), {"labels/b.txt": BOX})
    assert "Left out: 1 file of labels or masks without an image" in str(build(root).summary)
    (root / "labels" / "a.txt").rename(root / "labels" / "a.jpg.txt")
    with pytest.raises(InputError, match=r"2 label files without an image.*labels/a\.txt"):
        build(root)


@pytest.mark.parametrize("orientation", [2, 3, 6, 7])
@pytest.mark.parametrize("size", [(WIDTH, HEIGHT), (HEIGHT, HEIGHT)])
def test_images_are_as_shown(build, one, orientation, size):
    root = one(TRIANGLE)
    pixels = np.random.default_rng(0).integers(0, 255, (size[1], size[0], 3), np.uint8)
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(pixels).save(path := root / "images" / "a.jpg", exif=exif)
    shown = ImageOps.exif_transpose(Image.open(path))
    [sample] = build(root)
    assert_allclose(sample.image, np.asarray(shown), atol=2)
    polygon = np.array(TRIANGLE.split()[1:], float) * np.tile(shown.size, 3)
    assert_array_equal(sample.masks[0], object_mask([polygon.tolist()], *shown.size[::-1]))


def test_rotated_boxes_are_no_masks(build, one):
    corners = np.array([[32, 4], [48, 20], [40, 28], [24, 12]])
    line = "0 " + " ".join(map(str, (corners / [WIDTH, HEIGHT]).ravel()))
    [sample] = build(one(line))
    assert (sample.boxes.tolist(), sample.has_mask.tolist()) == ([[24, 4, 48, 28]], [False])
    assert_allclose(np.reshape(sample.polygons[0][0], (4, 2)), corners)
    due = [object_mask([corners.ravel().tolist()], HEIGHT, WIDTH)]
    assert_array_equal(build(one(line), {"objects.missing_mask": "box"})[0].masks, due)
    assert_array_equal(build(one(line, "task: segment"))[0].masks, due)
    upright = "0 0.25 0.25 0.5 0.25 0.5 0.5 0.25 0.5"
    assert build(one(upright))[0].masks.sum() == 160
    assert not build(one(upright, "task: obb"))[0].has_mask.any()


@pytest.mark.parametrize(
    ("points", "values", "due"),
    [
        ("0.5 0.25 1 0 0 0", 3, [[32, 10, 1], [0, 0, 0]]),
        ("-1 -1 0.5 1", 2, [[0, 0, 0], [32, 40, 2]]),
    ],
)
def test_keypoints(build, one, points, values, due):
    dataset = build(one(f"{BOX} {points}", f"kpt_shape: [2, {values}]\nflip_idx: [1, 0]"))
    assert (dataset[0].keypoints.tolist(), dataset[0].has_mask.tolist()) == ([due], [False])
    assert dataset.categories[1]["flip_idx"] == [1, 0]


def test_predictions(build, one):
    [sample] = build(one(f"{BOX} 0.75 1\n{BOX} 0.5 12\n{BOX} 0.25"))
    assert (sample.scores.tolist(), sample.has_mask.any()) == ([0.75, 0.5, 0.25], False)
    assert sample.attributes == [{"track_id": 1}, {"track_id": 12}, {}]
    [sample] = build(one(f"{TRIANGLE} 0.5"))
    assert_array_equal(sample.masks, [MASK])
    assert sample.scores.tolist() == [0.5]
    with pytest.raises(InputError, match="triangles, or boxes with a score and a track id"):
        build(one(f"{BOX} 0.75 1"))
    assert build(one(f"{BOX} 0.75 1", "task: segment"))[0].has_mask.all()
    assert build(one(f"{BOX} 0.75 1", "task: detect"))[0].scores.tolist() == [0.75]


def test_repeated_lines_and_names(build, one):
    dataset = build(one(f"{TRIANGLE}\n{TRIANGLE}\n0 0.5 0.5 1.005 1"))
    assert (len(dataset[0].boxes), dataset.summary.problems["repeated_line"]) == (2, 1)
    write(root := one(TRIANGLE), {"data.yaml": "train: images\nnames: [no, 007, no]"})
    write(root, {"images/b.jpg": None, "labels/b.txt": "2" + BOX[1:]})
    dataset = build(root)
    assert (dataset.classes[1:], dataset[1].labels.tolist()) == (["no", "007", "no"], [3])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2 0.5 0.5 0.1 0.1", "class 2 is not one of the 2 classes"),
        ("0.5 0.5 0.5 0.1 0.1", "class 0.5 is not"),
        ("cat 0.5 0.5 0.1 0.1", "'cat' where a finite number belongs"),
        ("0 0,5 0,5 0,1 0,1", "'0,5' where"),
        ("0 nan 0.5 0.1 0.1", "'nan' where"),
        ("0 32 20 10 10", "32 is not a fraction"),
        ("0 0.1 0.1 0.5 0.1 0.5 0.5 0.2", "7 numbers after its class"),
    ],
)
def test_invalid_lines(build, one, line, cause):
    root = one(f"{TRIANGLE}\n\n{line}\n")
    with pytest.raises(InputError, match=rf"a\.txt: line 3: it.* {cause}"):
        build(root)
    assert_array_equal(build(root, {"objects.invalid": "skip"})[0].masks, [MASK])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"train: images\nmasks_dir: masks\n{NAMES}", "masks_dir.*semantic-masks"),
        (f"train: images\nnc: 3\n{NAMES}", "2 names, and nc is 3"),
        (f"train: gone\n{NAMES}", "no images at 'gone'"),
        (f"train: [images, gone]\n{NAMES}", "nothing at 'gone'"),
        ("train: images\nnc: 999999", "up to 65,534"),
        ("names: " + "[" * 5000, "not valid YAML"),
        ("a: &a [x, x]\nb: &b [*a, *a]\nnames: [*b, *b]", "must be text"),
        ("#" * 5_000_000, "the limit for YAML"),
    ],
    ids=range(8),
)
def test_bad_descriptions(build, one, text, cause):
    with pytest.raises(InputError, match=rf"data\.yaml: .*{cause}"):
        build(write(one(BOX), {"data.yaml": text}) / "data.yaml")


@pytest.mark.parametrize(
    "change", [{"data.yaml": "train: images\nnames: [cat, fox]"}, {"labels/b.txt": BOX}, {}]
)
def test_a_rerun_notices_what_has_changed(client, one, tmp_path, change):
    root, store = write(one(TRIANGLE), {"images/b.jpg": None}), tmp_path / "store"
    for _ in range(2):
        workflow.run(root, store, client=client)
    write(root, change)
    if not change:
        Image.new("RGB", (30, 30)).save(root / "images" / "a.jpg")
    with pytest.raises(StoreError, match="other input files"):
        workflow.run(root, store, client=client)


def test_mutated_files_give_only_our_error(build, one):
    rng, read = random.Random(0), 0
    words = [b" ", b"\n", b"-", b"1", b"e999", b"\0", b"\xff", b":", b"[", b"*", b"../", b"9" * 400]
    for number in range(50):
        more = "kpt_shape: [1, 2]\nflip_idx: [0]\nkpt_names: {0: [a]}\n" * (number % 3 == 0)
        root = one(f"{TRIANGLE}\n{BOX}\n", f"path: .\n{more}")
        text = (path := root / rng.choice(["data.yaml", "labels/a.txt"])).read_bytes()
        at = rng.randrange(len(text))
        path.write_bytes(text[:at] + rng.choice(words) + text[at + rng.randrange(4) :])
        with suppress(InputError):
            build(root, progress=False)
            read += 1
    assert 5 < read < 45


def test_real_sets(build, real_data):
    root = real_data / "formats" / "yolo"
    for given in (root / "donut" / "donut.yaml", root / "coco_pair"):
        for sample in build(given):
            folder = given if given.is_dir() else given.parent
            lines = (folder / "labels" / f"{sample.image_id}.txt").read_text().splitlines()
            size = sample.image.shape[:2]
            rings = [
                np.array(line.split()[1:], float).reshape(-1, 2) * size[::-1] for line in lines
            ]
            assert_array_equal(
                sample.masks, [object_mask([r.ravel().tolist()], *size) for r in rings]
            )
    coco = json.loads((root / "coco_pair_as_coco.json").read_text())
    assert build(root / "coco_pair").summary.objects == len(coco["annotations"])


def test_the_lists_of_sub_folders(build, tmp_path):
    files = {"a/a.jpg": None, "a/a.txt": BOX, "b/b.jpg": None, "b/b.txt": BOX, "c/c.jpg": None}
    root = write(tmp_path / "set", files | {"a/classes.txt": "cat\ndog", "b/x.names": "cat\ndog\n"})
    assert [each.class_names for each in build(root)] == [["cat"], ["cat"], []]
    write(root, {"b/x.names": "dog\ncat"})
    with pytest.raises(InputError, match=r"a/classes\.txt and .*b/x\.names .*Name each folder"):
        build(root)
    assert [each.class_names for each in build([root / "a", root / "b"])] == [["cat"], ["dog"]]


def test_labels_beside_another_format(build, one):
    shape = {"label": "fox", "points": [[8, 4], [56, 10], [32, 36]]}
    other = {"shapes": [shape], "imagePath": "a.jpg", "imageHeight": HEIGHT, "imageWidth": WIDTH}
    root = write(one(TRIANGLE), {"images/a.json": json.dumps(other)})
    with pytest.raises(InputError, match=r"labels/a\.txt.*images/a\.json.*--format yolo"):
        build(root)
    assert build(root, format="yolo")[0].class_names == ["dog"]
    assert build(root, format="labelme")[0].class_names == ["fox"]
    write(root, {"labels/a.txt": "1 8 4 56 36", "README.txt": "Foxes", "train.txt": "a 1"})
    assert build(root)[0].class_names == ["fox"]


@pytest.mark.parametrize(
    ("images", "labels", "wrong"),
    [
        ("images/{}", "labels/{}", "labels/b_"),
        ("images/train_{}", "labels/train_{}", "labels/train_c"),
        ("{}/images", "{}/labels", "b/label"),
    ],
)
def test_a_misnamed_folder_of_labels(build, tmp_path, images, labels, wrong):
    files = {"data.yaml": f"train: [{images.format('a')}, {images.format('b')}]\n{NAMES}"}
    files |= {f"{images.format(name[0])}/{name}.jpg": None for name in ("a1", "a2", "b1")}
    files |= {f"{labels.format('a')}/{name}.txt": BOX for name in ("a1", "a2")}
    root = write(tmp_path / "set", files)
    assert [len(each.boxes) for each in build(root)] == [1, 1, 0]
    write(root, {f"{wrong}/b1.txt": BOX})
    with pytest.raises(InputError, match=rf"such as .*{wrong}/b1\.txt.*{images.format('b')} has"):
        build(root / "data.yaml")


def test_folders_of_labels_without_images(build, splits):
    write(splits, {"labels/val/night/d.txt": BOX, "labels/test/e.txt": BOX})
    assert build(splits, split="val").summary.problems == {"no_image": 1}
    assert "no_image" not in build(splits, split="train").summary.problems
    write(splits, {"labels/val/night/f.txt": BOX})
    with pytest.raises(InputError, match=r"2 label files without an image, such as .*night/d"):
        build(splits, split="val")


def test_roboflows_path_with_two_meanings(build, tmp_path):
    root = write(tmp_path / "set", LAYOUTS["roboflow"])
    write(tmp_path, {"train/images/other.jpg": None, "train/labels/other.txt": BOX})
    for given in root, root / "data.yaml":
        with pytest.raises(InputError, match=r"could be .*train/images or.*set/train/images"):
            build(given)
    shutil.rmtree(root / "train")
    assert build(root / "data.yaml").file_names == ["other.jpg"]
