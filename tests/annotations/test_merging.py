"""Files whose image ids are only names or positions, and that name one image's file."""

import numpy as np
import pytest
from documents import document, rectangle
from PIL import Image
from tool_exports import (
    cvat,
    cvat_image,
    cvat_polygon,
    encoded,
    fields,
    labelme,
    shape,
    square,
    write,
)

from workflow import InputError
from workflow.annotations import merging

SQUARE, LAST = square(2, 2, 12, 12), {"objects.conflict": "last"}


@pytest.fixture
def pictures(tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    for name in "abcdez":
        Image.new("RGB", (40, 30)).save(folder / f"{name}.png")
    return folder


def as_labelme(folder, label, names, **more):
    for name in names:
        content = labelme(shape(label, SQUARE), imagePath=f"{name}.png") | more
        write(folder / f"{name}.json", content)
    return folder


def as_voc(folder, label, names):
    box = fields(name=label, bndbox=fields(xmin=3, ymin=3, xmax=12, ymax=12))
    for name in names:
        text = fields(filename=f"{name}.png", size=fields(width=40, height=30), object=box)
        write(folder / f"{name}.xml", fields(annotation=text))
    return folder


def as_cvat(folder, label, names):
    polygon = cvat_polygon(SQUARE, label=label)
    images = (cvat_image(polygon, id=k, name=f"{name}.png") for k, name in enumerate(names))
    return write(folder / "annotations.xml", cvat(*images))


def classes_of(dataset):
    return sorted((sample.file_name[0], *sample.class_names) for sample in dataset)


@pytest.mark.parametrize(
    ("earlier", "later"),
    [(as_labelme, as_labelme), (as_voc, as_voc), (as_cvat, as_cvat), (as_cvat, as_labelme)],
)
def test_a_later_file_corrects_some_images(build, tmp_path, pictures, monkeypatch, earlier, later):
    monkeypatch.setattr(merging, "_AT_ONCE", 2)
    paths = [earlier(tmp_path / "v1", "cat", "abcd"), later(tmp_path / "v2", "dog", "bde")]
    with pytest.raises(InputError, match=r"disagree about an object.*objects\.conflict"):
        build(paths, images=pictures)
    assert classes_of(build(paths, LAST, images=pictures)) == [
        ("a", "cat"), ("b", "dog"), ("c", "cat"), ("d", "dog"), ("e", "dog"),
    ]  # fmt: skip
    both = build(paths, {"objects.conflict": "both"}, images=pictures)
    assert classes_of(both)[:2] == [("a", "cat"), ("b", "cat", "dog")]


def test_a_third_file_with_the_second_s_positions(build, tmp_path, pictures):
    versions = ("cat", "za"), ("cat", "a"), ("dog", "a")
    paths = [as_cvat(tmp_path / f"v{k}", *each) for k, each in enumerate(versions)]
    dataset = build(paths, LAST, images=pictures)
    assert (classes_of(dataset), dataset.image_ids) == ([("a", "dog"), ("z", "cat")], [0, 1])


def test_without_a_folder_of_images_they_stay_apart(build, tmp_path):
    paths = [as_voc(tmp_path / "v1", "cat", "a"), as_voc(tmp_path / "v2", "dog", "a")]
    assert classes_of(build(paths)) == [("a", "cat"), ("a", "dog")]


def test_what_may_be_two_images_is_refused(build, save, tmp_path, pictures):
    paths = [as_labelme(tmp_path / f"v{h}", "cat", "a", imageHeight=h) for h in (30, 31)]
    with pytest.raises(InputError, match=r"30 x 40.*31 x 40.*give it one size"):
        build(paths, LAST, images=pictures)
    sources = [document(((30, 40), [rectangle(2, 2, 12, 12)])) for _ in range(2)]
    for id, source in enumerate(sources):
        source["images"][0] |= {"id": id, "file_name": "a.png"}
        source["annotations"][0]["image_id"] = id
    with pytest.raises(InputError, match="give it one id"):
        build(list(map(save, sources)), LAST, images=pictures)


def test_embedded_images_of_one_stale_name_are_never_one(build, tmp_path):
    for grey, name in enumerate("ab"):
        data = encoded(np.full((30, 40, 3), grey))
        as_labelme(tmp_path / "v", "cat", name, imagePath="old.png", imageData=data)
    with pytest.raises(InputError, match="each holds an image of its own"):
        build(tmp_path / "v")
