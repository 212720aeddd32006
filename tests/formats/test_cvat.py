"""CVAT's XML. It draws polygons with pycocotools, and ellipses with OpenCV."""

import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import object_mask
from PIL import Image
from tool_exports import (
    cvat,
    cvat_image,
    cvat_mask,
    cvat_polygon,
    fields,
    filled,
    kinds_of,
    names_of,
    square,
    tag,
    write,
)

import workflow

CAT = cvat_polygon(square(2, 3, 12, 13))
SIZE = fields(original_size=fields(width=40, height=30))


@pytest.fixture
def read(tmp_path, build):
    def run(content, config=None, **options):
        return build(write(tmp_path / "in/annotations.xml", content), config, **options)

    return run


def box(left, top, right, bottom, **attributes):
    return tag("box", xtl=left, ytl=top, xbr=right, ybr=bottom, **{"label": "dog"} | attributes)


def random_shape(random, **attributes):
    """Its element, and its mask."""
    kind, (x, y) = random.integers(3), random.uniform(-3, [43, 33]).round(2).tolist()
    if kind == 0:
        points = random.normal((x, y), 9, (5, 2)).round(2)
        return cvat_polygon(points, **attributes), object_mask([points.ravel().tolist()], 30, 40)
    if kind == 1:
        across, down, angle = random.uniform(0, [15, 15, 360]).round(2).tolist()
        mask, radii = np.zeros((30, 40), np.uint8), (round(across), round(down))
        cv2.ellipse(mask, (round(x), round(y)), radii, angle, 0, 360, 1, -1)
        own = {"cx": x, "cy": y, "rx": across, "ry": down, "rotation": angle}
        return tag("ellipse", label="cat", **own, **attributes), mask > 0
    bitmap, canvas = random.random(random.integers(1, 20, 2)) < 0.7, np.zeros((70, 70), bool)
    canvas[5 + int(y) :, 5 + int(x) :][: len(bitmap), : bitmap.shape[1]] = bitmap
    return cvat_mask(bitmap, int(x), int(y), **attributes), canvas[5:35, 5:45]


def test_masks_groups_and_z_order_equal_painting_each_shape(read):
    random, images, dues = np.random.default_rng(0), [], []
    for number in range(40):
        layers, groups = random.permutation(8) - 3, random.integers(0, 4, 8) * (number % 2)
        shapes = [
            random_shape(random, z_order=z, group_id=group)
            for z, group in zip(layers, groups, strict=True)
        ]
        images.append(cvat_image(*(text for text, _ in shapes), id=number, name=f"{number}.png"))
        owners = [group or -1 - row for row, group in enumerate(groups)]
        order = sorted(dict.fromkeys(owners), key=lambda owner: owner > 0)
        masks, instance = np.zeros((len(order), 30, 40), bool), np.zeros((30, 40), int)
        for row in layers.argsort():
            masks[order.index(owners[row])] |= shapes[row][1]
            instance[shapes[row][1]] = order.index(owners[row]) + 1
        dues.append((masks, instance))
    dataset = read(cvat(*images))
    assert dataset.classes[1:] == ["dog", "cat"]
    for sample, (masks, instance) in zip(dataset, dues, strict=True):
        assert_array_equal(sample.masks, masks)
        assert_array_equal(sample.instance[..., 0], instance)


def test_ties_in_z_order_go_by_the_usual_rule(read):
    large = cvat_polygon(square(0, 0, 20, 20), label="dog")
    assert read(cvat(cvat_image(CAT, large)))[0].semantic[5, 5, 0] == 2


def test_boxes_are_no_masks_and_a_rotated_one_has_its_corners(read):
    content = cvat(cvat_image(CAT, box(0, 1.5, 9, 8), box(10, 10, 30, 20, rotation=90)))
    sample = read(content)[0]
    assert sample.has_mask.tolist() == [True, False, False]
    assert_allclose(sample.boxes[1:], [[0, 1.5, 9, 8], [15, 5, 25, 25]], atol=1e-5)
    assert_allclose(sample.polygons[2][0], [[25, 5], [25, 25], [15, 25], [15, 5]], atol=1e-5)
    masks = read(content, {"objects.missing_mask": "box"})[0].masks
    assert_array_equal(masks[2], filled(30, 40, 15, 5, 25, 25))


def test_a_group_has_its_largest_shapes_label_and_its_skeletons_keypoints(read):
    labels = [
        fields(name="dog"),
        fields(name="pose"),
        *(fields(name=n, parent="pose") for n in "ab"),
    ]
    meta = fields(job=fields(labels="".join(fields(label=each) for each in labels)))
    points = tag("points", label="b", points="3,4", occluded=1) + tag(
        "points", label="a", points="1,2"
    )
    image = cvat_image(
        cvat_polygon(square(2, 3, 12, 13), group_id=1),
        box(1, 1, 13, 14, group_id=1),
        tag("skeleton", points, label="pose", group_id=1),
        CAT,
        tag("skeleton", points, label="pose"),
    )
    sample = (dataset := read(cvat(image, meta=meta)))[0]
    assert (dataset.classes[1:], names_of(dataset)) == (["dog", "pose", "cat"], ["cat", "dog"])
    assert_array_equal(sample.masks[1], filled(30, 40, 2, 3, 12, 13))
    assert sample.boxes[1].tolist() == [1, 1, 13, 14]
    assert sample.keypoints[1].tolist() == [[1, 2, 2], [3, 4, 1]]
    assert kinds_of(dataset) == ["no_area"]


def test_attributes_have_their_types_and_tags_are_metadata(read):
    kinds = {"old": "checkbox", "age": "number", "code": "text"}
    listed = "".join(fields(attribute=fields(name=n, input_type=t)) for n, t in kinds.items())
    meta = fields(task=fields(labels=fields(label=fields(name="cat", attributes=listed))))
    values = "".join(
        tag("attribute", v, name=n) for n, v in zip(kinds, ["true", "2.5", "007"], strict=True)
    )
    image = cvat_image(
        cvat_polygon(square(1, 1, 9, 9), values, occluded=1), tag("tag", label="night")
    )
    sample = read(cvat(image, meta=meta))[0]
    assert sample.attributes == [{"occluded": True, "old": True, "age": 2.5, "code": "007"}]
    assert sample.metadata == {"tags": {"night": {}}}


def test_a_mask_whose_box_is_one_short_is_read(read):
    bitmap = np.tri(4, 6, dtype=bool)
    sample = read(cvat(cvat_image(cvat_mask(bitmap, 0, 0, width=5, height=3))))[0]
    assert_array_equal(sample.masks[0, :4, :6], bitmap)


@pytest.mark.parametrize(
    ("element", "words"),
    [
        (cvat_mask(np.ones((4, 6), bool), 3, 4, width=9), "do not add up to its box of 4 x 9"),
        (tag("mask", label="cat", rle="2, -1", left=0, top=0, width=1, height=1), "run lengths"),
        (tag("polygon", label="cat", points="1,5,2;3,4;5,6"), r"line \d+: its points"),
        (cvat_polygon(square(1, 1, 9, 9), label=""), "no label"),
        (tag("ellipse", label="cat", cx=1, cy=1, rx="1e9", ry=1), "not within"),
        (tag("spline", label="cat"), "not one of CVAT's shapes"),
    ],
)
def test_invalid_shapes_are_named(read, element, words):
    with pytest.raises(workflow.InputError, match=f"annotations.xml: object 2: .*{words}"):
        read(cvat(cvat_image(CAT, element)))


def track(*frames, outside=None, **attributes):
    shapes = [cvat_polygon(square(f % 30, 0, f % 30 + 5, 5), frame=f, outside=0) for f in frames]
    shapes += [cvat_polygon(square(0, 0, 9, 9), frame=outside, outside=1)] * (outside is not None)
    return tag("track", "".join(shapes), **{"id": 0, "label": "cat"} | attributes)


def test_tracks_are_on_the_frames_from_the_start_by_the_step(read):
    task = fields(size=4, start_frame=10, stop_frame=19, frame_filter="step=3") + SIZE
    tracks = track(10, 13, outside=16, group_id=1), track(13, outside=16, id=1, group_id=1)
    dataset = read(cvat(*tracks, track(19, id=2, label="dog"), task=task))
    assert dataset.file_names == [f"frame_0000{number}" for number in (10, 13, 16, 19)]
    assert [names_of(dataset, k) for k in range(4)] == [["cat"], ["cat"], [], ["dog"]]
    assert_array_equal(dataset[3].masks[0], filled(30, 40, 19, 0, 24, 5))
    assert (dataset[3].attributes[0]["track_id"], dataset.problems) == (2, [])
    with pytest.raises(workflow.InputError, match="no shape from frame 13 until frame 19"):
        read(cvat(track(10, 19), task=task))
    with pytest.raises(workflow.InputError, match="its frame '11' is not one of its task's"):
        read(cvat(track(11), task=task))
    with pytest.raises(workflow.InputError, match="over 1,000,000 frames"):
        read(cvat(track(0), task=fields(stop_frame=10**11) + SIZE))


def project(*subsets):
    tasks = [
        fields(id=k, subset=each, size=2, stop_frame=1) + SIZE for k, each in enumerate(subsets)
    ]
    return fields(project=fields(tasks="".join(fields(task=each) for each in tasks)))


def test_a_projects_frames_are_offset_by_task_within_a_subset(read):
    tracks = [track(3, task_id=1, subset="Train"), track(0, task_id=2, subset="Validation")]
    content = cvat(*tracks, meta=project("Train", "Train", "Validation"))
    assert [len(s.labels) for s in read(content, split="train")] == [0, 0, 0, 1]
    assert [len(s.labels) for s in read(content, split="val")] == [1, 0]


def test_subsets_never_merge_and_tasks_keep_their_images_apart(read):
    images = [
        cvat_image(*[CAT] * (k + 1), task_id=k, subset=subset)
        for k, subset in enumerate(["Train", "Train", "Test", "test"])
    ]
    content = cvat(*images, meta=project("Train", "Train", "Test", "test"))
    with pytest.raises(workflow.InputError, match=r"Test, Train, test\. Choose one with --split"):
        read(content)
    dataset = read(content, split="train")
    assert dataset.file_names == ["task_0/a.png", "task_1/a.png"]
    assert [len(s.labels) for s in dataset] == [1, 2]
    assert [len(s.labels) for s in read(content, split="test")] == [4]


def test_exports_of_different_subsets_in_one_folder_never_merge(tmp_path, build):
    for number, subset in enumerate(["Train", "Validation"]):
        image = cvat_image(CAT, name=f"{number}.png")
        write(tmp_path / f"in/{number}/annotations.xml", cvat(image, task=fields(subset=subset)))
    with pytest.raises(workflow.InputError, match="Choose one with --split"):
        build(tmp_path / "in")
    assert build(tmp_path / "in", split="val").file_names == ["1.png"]


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize(
    ("attributes", "place"),
    [
        ({}, "images/a.png"),
        ({"subset": "Train"}, "images/Train/a.png"),
        ({"name": "frame_000000"}, "images/frame_000000.PNG"),
    ],
)
def test_an_exports_images_are_found(tmp_path, build, attributes, place, is_zipped):
    write(tmp_path / "in/annotations.xml", cvat(cvat_image(CAT, **attributes)))
    (tmp_path / "in" / place).parent.mkdir(parents=True)
    Image.new("L", (40, 30), 7).save(tmp_path / "in" / place, "PNG")
    given = (
        shutil.make_archive(tmp_path / "z", "zip", tmp_path / "in")
        if is_zipped
        else tmp_path / "in"
    )
    assert build(given)[0].image.mean() == 7
    assert build(given, images=tmp_path / "in/images")[0].image.mean() == 7
    assert not workflow.check(given).errors


def test_datumaros_test_files(real_data, build):
    dataset = build(real_data / "formats/cvat/project.xml", split="val")
    assert dataset.file_names == ["img0.jpg", "img1.jpg"]
    assert dataset[0].attributes == [
        {"occluded": True, "a1": True, "a2": "v3", "a3": "0003", "a4": 2.4}
    ]
    assert_array_equal(dataset[1].masks[0], object_mask([[1, 2, 3, 4, 6, 5]], 10, 10))
    video = build(real_data / "formats/cvat/video.xml")
    assert [s.boxes.tolist() for s in video] == [[[3, 4, 10, 5]], [], [], []]


@pytest.mark.slow
def test_a_large_file_takes_little_more_memory_than_its_size(tmp_path):
    shapes = [cvat_polygon(np.arange(50).reshape(25, 2) + 100.25, source="manual", z_order=0)] * 8
    images = (cvat_image(*shapes, id=k, name=f"{k}.png") for k in range(12_000))
    path = write(tmp_path / "a.xml", cvat(*images))
    script = f"""
import psutil
from workflow.formats.registry import format_of
from workflow.formats.source import Source
from workflow.io.files import InputFile
source = Source(InputFile.at({str(path)!r}))
before = psutil.Process().memory_info().rss
document = format_of(source).cut(source)
print(psutil.Process().memory_info().rss - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 2 * path.stat().st_size
