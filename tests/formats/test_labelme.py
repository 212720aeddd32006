"""LabelMe's JSON and XML. The oracle draws each shape on the whole image, as its converter does."""

import base64
import io
import json
import math
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import object_mask
from PIL import Image, ImageDraw
from tool_exports import (
    encoded,
    fields,
    filled,
    kinds_of,
    labelme,
    names_of,
    shape,
    square,
    write,
)

import workflow

PILLOW = {"masks.rasteriser": "pillow"}
CAT = shape("cat", square(2, 3, 12, 13))


def drawn(entry, height, width):
    image, points = Image.new("L", (width, height)), np.array(entry["points"], float)
    draw, kind = ImageDraw.Draw(image), entry["shape_type"]
    if kind == "mask":
        image.paste(
            Image.open(io.BytesIO(base64.b64decode(entry["mask"]))), tuple(map(round, points[0]))
        )
    elif kind == "circle":
        radius = math.dist(*points)
        draw.ellipse([*(points[0] - radius), *(points[0] + radius)], outline=1, fill=1)
    elif kind == "rectangle":
        draw.rectangle([*points.min(axis=0), *points.max(axis=0)], outline=1, fill=1)
    else:
        draw.polygon(points.ravel().tolist(), outline=1, fill=1)
    return np.array(image) > 0


def random_shape(random, height, width):
    kind = random.choice(
        ["polygon", "polygon", "rectangle", "circle", "mask", "oriented_rectangle"]
    )
    count = {"polygon": random.integers(3, 9), "oriented_rectangle": 4}.get(kind, 2)
    points = random.uniform(0, 1, 2) * (width, height) + random.normal(0, 9, (count, 2))
    label = random.choice(["cat", "cat", "dog", "dog", "__ignore__", "_background_"])
    entry = shape(str(label), points.tolist(), str(kind), [None, 0, 1][random.integers(3)])
    if kind == "mask":
        entry["mask"] = encoded(bitmap := random.random(random.integers(1, 20, 2)) < 0.7)
        entry["points"][1] = (points[0] + bitmap.shape[::-1] - 1).tolist()
    return entry


def test_with_pillow_every_pixel_is_that_of_painting_the_shapes_in_order(tmp_path, build):
    random, files = np.random.default_rng(0), {}
    for number in range(60):
        shapes = [random_shape(random, 30, 40) for _ in range(random.integers(12))]
        files[f"{number}"] = shapes
        write(tmp_path / "in" / f"{number}.json", labelme(*shapes, imagePath=f"{number}.png"))
    dataset = build(tmp_path / "in", PILLOW | {"objects.unusual": "allow"})
    assert dataset.classes == ["background", "cat", "dog"]
    values = {"_background_": 0, "cat": 1, "dog": 2, "__ignore__": dataset.ignore_index}
    for sample in dataset:
        semantic, instance, masks = np.zeros((30, 40), int), np.zeros((30, 40), int), {}
        for position, entry in enumerate(files[sample.image_id]):
            label, group, mask = entry["label"], entry["group_id"], drawn(entry, 30, 40)
            semantic[mask], instance[mask] = values[label], 0
            if label == "_background_":
                masks = {key: each & ~mask for key, each in masks.items()}
            elif label != "__ignore__":
                key = label, f"shape {position}" if group is None else group
                masks[key] = masks.get(key, False) | mask
                instance[mask] = list(masks).index(key) + 1
        assert_array_equal(sample.masks, np.reshape(list(masks.values()), (-1, 30, 40)))
        assert_array_equal(sample.semantic[..., 0], semantic)
        is_valid = semantic != dataset.ignore_index
        assert_array_equal(sample.instance[is_valid, 0], instance[is_valid])


def test_the_examples_equal_labelmes_own_conversion(real_data, build):
    dataset = build(real_data / "formats/labelme/instances", PILLOW)
    converted = real_data / "formats/masks/labelme_converted"
    names = [name.strip("_") for name in (converted / "class_names.txt").read_text().splitlines()]
    labels = np.full(256, 255)
    labels[: len(dataset.classes)] = [names.index(name) for name in dataset.classes]
    for sample in dataset:
        due = np.array(Image.open(converted / "SegmentationClass" / f"{sample.image_id}.png"))
        assert (labels[sample.semantic[..., 0]] != due).sum() < 5  # An older Pillow drew these.
        assert sample.image.shape == (*due.shape, 3)
    primitives = build(real_data / "formats/labelme/primitives")
    assert names_of(primitives) == ["rectangle", "circle", "rectangle", "polygon", "octagon"]
    assert kinds_of(primitives) == ["no_area"] * 3


def test_by_default_polygons_are_pycocotools_and_circles_have_their_area(tmp_path, build):
    triangle, patch = [[1.5, 2], [30.2, 4], [9, 27.7]], np.eye(3)
    content = labelme(
        shape("a", triangle, None),
        shape("b", [[12, 13], [2, 3]], "rectangle"),
        shape("c", square(2, 3, 12, 13), "rectangle"),
        shape("d", [[20, 15], [26, 23]], "circle"),
        shape("e", triangle, "rotation", group=0),
        shape("e", [[35.6, 0.4], [37.6, 2.4]], "mask", group=0, mask=encoded(patch)),
    )
    sample = (dataset := build(write(tmp_path / "a.json", content)))[0]
    due = object_mask([np.ravel(triangle).tolist()], 30, 40)
    assert_array_equal(sample.masks[:3], [due, *[filled(30, 40, 2, 3, 12, 13)] * 2])
    assert sample.masks[3].sum() == pytest.approx(math.pi * 100, rel=0.02)
    due[:3, 36:39] = patch
    assert_array_equal(sample.masks[4], due)
    assert_allclose(sample.boxes[[0, 3]], [[1.5, 2, 30.2, 27.7], [10, 5, 30, 25]], atol=1e-5)
    assert not dataset.problems


def test_a_class_that_is_left_out_hides_no_part_of_a_group(tmp_path, build):
    near, far = (shape("rider", square(x, 0, x + 10, 20), group=1) for x in (20, 0))
    path = write(tmp_path / "a.json", labelme(far, shape("horse", square(5, 5, 25, 15)), near))
    assert build(path)[0].semantic[10, [2, 7, 22], 0].tolist() == [2, 1, 2]
    assert build(path, {"masks.labels": ["rider"]})[0].semantic[10, 7, 0] == 1
    assert build(path, {"masks.overlap": "smallest"})[0].semantic[10, 22, 0] == 1


def test_labels_that_look_alike_are_one_class(tmp_path, build):
    shapes = [CAT | {"label": label} for label in ("caf\u00e9", " cafe\u0301 ")]
    assert build(write(tmp_path / "a.json", labelme(*shapes))).classes[1:] == ["caf\u00e9"]


def test_fields_are_kept(tmp_path, build):
    own = {"score": 0.5, "difficult": True, "description": "x", "attributes": {"k": 1}, "flags": {}}
    content = labelme(CAT | own | {"group_id": 0}, flags={"night": True})
    sample = build(write(tmp_path / "a.json", content))[0]
    assert sample.attributes == [{"description": "x", "group_id": 0, "k": 1}]
    assert (sample.scores.tolist(), sample.is_difficult.tolist()) == ([0.5], [True])
    assert sample.metadata == {"flags": {"night": True}}


@pytest.mark.parametrize(
    ("version", "own", "names"),
    [
        ("3.16.7", {}, ["person", "person", "t-shirt"]),
        ("4.0.0", {}, ["person-1", "person-2", "person-1", "t-shirt"]),
        ("3.2.0", {"difficult": False}, ["person-1", "person-2", "person-1", "t-shirt"]),
    ],
)
def test_numbered_labels_are_instances_only_in_old_files(tmp_path, build, version, own, names):
    labels = ["person-1", "person-2", "person-1", "t-shirt"]
    shapes = [{"label": x, "points": square(5 * k, 0, 5 * k + 4, 4)} for k, x in enumerate(labels)]
    content = labelme(*(each | own for each in shapes), version=version)
    assert names_of(build(write(tmp_path / "a.json", content))) == names


def test_shapes_without_an_area_are_counted_and_stop_a_run_if_they_are_most(tmp_path, build):
    crack, unfinished = (
        shape("crack", square(1, 1, 9, 9), "linestrip"),
        shape("cat", [[1, 1], [5, 5]]),
    )
    dataset = build(write(tmp_path / "a.json", labelme(CAT, CAT, crack, unfinished)))
    assert (dataset.classes[1:], kinds_of(dataset)) == (["cat"], ["no_area"] * 2)
    with pytest.raises(workflow.InputError, match=r"\(3 of 4\) would be lost: they have no area"):
        build(write(tmp_path / "a.json", labelme(CAT, *[crack] * 3)))
    with pytest.raises(workflow.InputError, match="have no area"):
        build(write(tmp_path / "a.json", labelme(crack)))


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (shape("cat", [[1, 1], [9, 9]], "ellipse"), "its shape_type is 'ellipse'"),
        (shape("cat", [[1, 2, 3], [4, 5, 6]]), "are not pairs"),
        (shape("cat", [[1, 2], [4, 5], [1e9, 0]]), "not within"),
        (shape("", square(1, 1, 9, 9)), "no label"),
        (shape("cat", [[1, 1], [9, 9]], "mask", mask="AAAA"), "not a whole PNG"),
        (shape("cat", [[1, 1], [9, 9]], "mask", mask=encoded(np.ones((99, 99)))), "is 99 x 99"),
    ],
)
def test_invalid_shapes_are_named(tmp_path, build, entry, words):
    path = write(tmp_path / "a.json", labelme(CAT, entry))
    with pytest.raises(workflow.InputError, match=rf"a\.json: \w+\[1\]: .*{words}"):
        build(path)
    assert kinds_of(build(path, {"objects.invalid": "skip"})) == ["invalid"]


def test_a_circle_too_large_for_pillow_is_refused(tmp_path, build):
    path = write(tmp_path / "a.json", labelme(shape("cat", [[0, 0], [0, 1e7]], "circle")))
    with pytest.raises(workflow.InputError, match="its radius is over 65,535 pixels"):
        build(path, PILLOW)


def test_a_file_in_a_code_page_is_refused_by_name(tmp_path, build):
    text = json.dumps(labelme(CAT | {"label": "狗"}), ensure_ascii=False)
    (tmp_path / "a.json").write_bytes(text.encode("gbk"))
    with pytest.raises(workflow.InputError, match="Save the file as UTF-8"):
        build(tmp_path / "a.json")


def save_image(path, grey, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.broadcast_to(np.uint8(grey), (30, 40)).copy()).save(path, **options)


@pytest.mark.parametrize("is_zipped", [False, True])
def test_an_embedded_image_needs_no_file_and_wins_over_one(tmp_path, build, is_zipped):
    noise = np.random.default_rng(0).integers(0, 256, (3, 30, 400, 3))  # longer than `head`
    for name, pixels in zip(["a", "b", "clip/b"], noise, strict=True):
        content = labelme(CAT, imageData=encoded(pixels), imagePath=f"..\\x\\{name}.png", width=400)
        content |= {"imageHeight": None} if name == "b" else {}
        write(tmp_path / "in" / f"{name}.json", json.dumps(content, sort_keys=True))
    write(tmp_path / "in/d.json", labelme(CAT, imagePath="d.png"))
    for name in "ad":
        save_image(tmp_path / f"in/{name}.png", 7)
    given = (
        shutil.make_archive(tmp_path / "z", "zip", tmp_path / "in")
        if is_zipped
        else tmp_path / "in"
    )
    dataset = build(given)
    assert dataset.file_names == ["a.png", "b.png", "clip/b.png", "d.png"]
    assert_array_equal([dataset[k].image for k in range(3)], noise)
    assert dataset[3].image.mean() == 7
    assert not workflow.check(given, tmp_path / "in").problems


@pytest.mark.parametrize(
    ("named", "place", "images"),
    [
        ("a.png", "labels/a.png", None),
        ("..\\pictures\\a.png", "pictures/a.png", None),
        ("../pictures/a.png", "pictures/a.png", "."),
        ("../pictures/a.png", "moved/a.png", "moved"),
        ("C:\\Users\\x\\a.png", "labels/a.png", None),
        ("../gone/a.png", "labels/a.png", None),
        ("before_renaming.png", "labels/a.png", None),
    ],
)
def test_images_are_found(tmp_path, build, named, place, images):
    write(tmp_path / "labels/a.json", labelme(CAT, imagePath=named))
    save_image(tmp_path / place, 7)
    assert build(tmp_path / "labels", images=images and tmp_path / images)[0].image.mean() == 7


def test_the_image_is_as_it_is_shown_after_a_half_turn(tmp_path, build):
    (exif := Image.Exif())[0x0112] = 3
    save_image(tmp_path / "a.jpg", 255 * filled(30, 40, 0, 0, 16, 16), exif=exif)
    image = build(write(tmp_path / "a.json", labelme(CAT, imagePath="a.jpg")))[0].image
    assert image[-4, -4, 0] > 200 > 50 > image[4, 4, 0]


def web_object(name, points=(), **more):
    outline = "".join(fields(pt=fields(x=x, y=y)) for x, y in points)
    return fields(object=fields(name=name, **{"polygon": outline} if points else {}, **more))


def test_the_web_tools_xml_has_polygons_boxes_masks_and_deleted_objects(tmp_path, build):
    mask = np.random.default_rng(0).random((30, 40)) < 0.5
    (tmp_path / "Masks/street").mkdir(parents=True)
    Image.fromarray(np.uint8(mask[..., None] * [0, 0, 200])).save(tmp_path / "Masks/street/m.png")
    content = (
        fields(filename="a.jpg", folder="street")
        + web_object("\ncat\n", square(2, 3, 12, 13), deleted=0, occluded="yes", id=4)
        + web_object("bird", square(4, 18, 14, 28), deleted=1)
        + web_object("dog", square(20, 10, 36, 26), type="bounding_box")
        + web_object("tree", segm=fields(mask="m.png"))
        + fields(imagesize=fields(nrows=30, ncols=40))
    )
    dataset = build(write(tmp_path / "Annotations/street/a.xml", fields(annotation=content)))
    sample = dataset[0]
    assert dataset.classes[1:] == names_of(dataset) == ["cat", "dog", "tree"]
    assert_array_equal(sample.masks, [filled(30, 40, 2, 3, 12, 13), mask & False, mask])
    assert sample.boxes[1].tolist() == [20, 10, 36, 26]
    assert (sample.attributes[0], kinds_of(dataset)) == ({"occluded": True}, ["deleted", "no_mask"])
    (tmp_path / "Masks/street/m.png").unlink()
    with pytest.raises(workflow.InputError, match=r"object 4: its mask 'm\.png' is neither"):
        build(tmp_path / "Annotations")
