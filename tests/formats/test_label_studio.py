"""Label Studio's exports."""

import json
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import object_mask
from PIL import Image
from tool_exports import (
    annotation,
    brush_stream,
    encoded,
    filled,
    kinds_of,
    names_of,
    result,
    square,
    task,
    write,
)

import workflow

CAT, DOG = (result("polygon", name, name, points=square(10, 20, 30, 60)) for name in ("cat", "dog"))
CAT_MASK = filled(50, 200, 20, 10, 60, 30)
# From label-studio-sdk's mask2rle(255 * np.tri(3, 5, dtype=np.uint8)).
SDK_STREAM = [0, 0, 0, 60, 57, 27, 252, 127, 247, 192, 39, 255, 182, 1, 111, 254, 112, 0]


@pytest.fixture
def read(tmp_path, build):
    def run(*tasks, config=None, **options):
        return build(write(tmp_path / "in/export.json", list(tasks)), config, **options)

    return run


def test_shapes_are_in_per_cent_and_turn_clockwise_in_pixels(read):
    points = [[1.5, 2], [70.2, 14], [9, 97.7]]
    results = [
        result("polygon", points=points) | {"image_rotation": 90},
        result("rectangle", x=10, y=20, width=20, height=40, rotation=0),
        result("rectangle", x=50, y=10, width=20, height=20, rotation=90),
        result("ellipse", x=50, y=50, radiusX=10, radiusY=20, rotation=30),
        result("vector", closed=True, vertices=[{"x": x, "y": y} for x, y in points]),
        result("keypoint", x=1, y=1, width=0.3),
    ]
    sample = (dataset := read(task(annotation(*results))))[0]
    due = object_mask([(np.multiply(points, (200, 50)) / 100).ravel().tolist()], 50, 200)
    assert_array_equal(sample.masks[[0, 4]], [due, due])
    assert sample.has_mask.tolist() == [True, False, False, True, True]
    assert_allclose(sample.boxes[1:3], [[20, 10, 60, 30], [90, 5, 100, 45]], atol=1e-5)
    assert_allclose(sample.polygons[2][0], [[100, 5], [100, 45], [90, 45], [90, 5]], atol=1e-5)
    y, x = np.indices((50, 200)) + 0.5
    turned = (x - 100 + 1j * (y - 25)) * np.exp(-1j * math.radians(30))
    reach = np.hypot(turned.real / 20, turned.imag / 10)
    assert sample.masks[3][reach < 0.97].all()
    assert not sample.masks[3][reach > 1.03].any()
    assert kinds_of(dataset) == ["no_area", "no_mask", "no_mask"]


@pytest.mark.parametrize("sizes", [(3, 4, 8, 16), (1, 1, 2, 5)])
def test_brushes_and_bitmasks_are_their_alpha(read, sizes):
    random = np.random.default_rng(0)
    masks = [random.random((50, 200)) < 0.5, CAT_MASK, ~CAT_MASK, np.ones((50, 200), bool)]
    colours = [[9, 0, 200, 1], [255] * 4, [0, 0, 0, 153], [255] * 4]
    images = [np.where(m[..., None], c, [5, 5, 5, 0]) for m, c in zip(masks, colours, strict=True)]
    results = [result("brush", format="rle", rle=brush_stream(each, sizes)) for each in images]
    results.append(result("bitmask", imageDataURL=f"data:image/png;base64,{encoded(images[2])}"))
    assert_array_equal(read(task(annotation(*results)))[0].masks, [*masks, masks[2]])


def test_a_stream_from_label_studios_own_encoder(read):
    brush = result("brush", size=(3, 5), format="rle", rle=SDK_STREAM)
    assert_array_equal(read(task(annotation(brush)))[0].masks[0], np.tri(3, 5))


@pytest.mark.parametrize(
    ("region", "words"),
    [
        (result("brush", rle=SDK_STREAM), "its brush has 15 pixels"),
        (result("brush", rle=[255] * 99), "its brush has 1,073,741,823 pixels"),
        (result("brush", rle=brush_stream(CAT_MASK.repeat(4))[:-3]), "ends early"),
        (result("brush", rle=[256]), "not a list of bytes"),
        (result("bitmask", imageDataURL=encoded(CAT_MASK)), "no transparency"),
        (result("polygon", None, points=square(1, 1, 9, 9)), "no label"),
        (result("rectangle", x=1, y="a", width=1, height=1), "its y has 'a'"),
        (result("videorectangle", sequence=[]), "a track in a video"),
    ],
)
def test_invalid_regions_are_named(read, region, words):
    with pytest.raises(workflow.InputError, match=f"annotation 'x' .*{words}"):
        read(task(annotation(CAT, region | {"id": "x"})))


def test_one_annotation_of_each_task_is_taken_and_the_summary_says_so(read):
    early = annotation(CAT, created_at="2024-05-01T12:00:00+02:00")
    late = annotation(DOG, created_at="2024-05-01T11:00:00.5Z")
    dataset = read(
        task(late, early, id=1),
        task(early | {"ground_truth": True}, late, id=2),
        task(early, late | {"was_cancelled": True}, id=3, predictions=[annotation(DOG), 7]),
        task(early | {"updated_at": "2024-06-01T00:00:00Z"}, late, id=4),
        {"id": 5, "data": {"image": "e"}, "completions": [early, late | {"skipped": True}]},
        task(annotation(), id=6, predictions=[annotation(DOG)]),
        task(late | {"was_cancelled": True}, id=7),
        task(id=8),
    )
    assert [names_of(dataset, k) for k in range(len(dataset))] == [["dog"], *[["cat"]] * 4, []]
    for words in [
        "3 objects of cancelled annotations",
        "3 objects of a task's other annotations: the ground truth, or else the latest, is used",
        "2 objects of a model's predictions",
        "2 tasks without a submitted annotation",
    ]:
        assert words in str(dataset.summary)
    with pytest.raises(workflow.InputError, match="none of its tasks has been annotated"):
        read(task(predictions=[annotation(DOG)]))


def test_the_results_of_one_id_are_one_region(read):
    outline = result("polygon", None, "r", points=square(10, 20, 30, 60)) | {"score": 0.5}
    results = [
        outline,
        outline | {"type": "labels", "value": outline["value"] | {"labels": ["cat"]}},
        outline | {"from_name": "age", "value": outline["value"] | {"choices": ["old"]}},
        {"id": "w", "from_name": "weather", "type": "choices", "value": {"choices": ["rain"]}},
        {"type": "relation", "from_id": "r", "to_id": "s"},
        result("polygon", None, "s", points=square(1, 1, 9, 9)),
        {"id": "s", "type": "labels", "value": {"labels": ["dog", "pet"]}},
    ]
    sample = (dataset := read(task(annotation(*results), data={"image": "a.png", "site": 4})))[0]
    assert (names_of(dataset), sample.annotation_ids) == (["cat", "dog"], ["r", "s"])
    assert_array_equal(sample.masks[0], CAT_MASK)
    assert sample.attributes == [{"age": ["old"]}, {"labels": ["dog", "pet"]}]
    assert (sample.scores[0], sample.metadata) == (0.5, {"site": 4, "weather": ["rain"]})
    assert kinds_of(dataset) == ["several_labels"]


def test_a_task_may_hold_several_images(read):
    listed = task(annotation(DOG | {"item_index": 1}, CAT | {"item_index": 0}), image=["a", "b"])
    named = annotation(CAT | {"to_name": "left"}, DOG | {"to_name": "right"})
    dataset = read(listed, task(named, id=2, data={"left": "c.png", "right": "d.png"}))
    assert dataset.file_names == ["a", "b", "c.png", "d.png"]
    assert [names_of(dataset, k) for k in range(4)] == [["cat"], ["dog"]] * 2
    with pytest.raises(workflow.InputError, match="which of 'one', 'two' is its image"):
        read(task(named, data={"one": "c.png", "two": "d.png"}))


@pytest.mark.parametrize(
    ("url", "place"),
    [
        ("/data/upload/3/0a1b2c3d-my%20cat.png", "0a1b2c3d-my cat.png"),
        ("/data/upload/3/0a1b2c3d-my%20cat.png", "my cat.png"),
        ("/data/local-files/?d=set%2Fday/a.png", "set/day/a.png"),
        ("/data/local-files/?d=set/day/a.png", "a.png"),
        ("s3://bucket/day/a.png", "day/a.png"),
        ("https://example.invalid/day/a.png?token=1", "a.png"),
    ],
)
def test_images_are_found_and_give_missing_sizes(tmp_path, read, url, place):
    (tmp_path / "in/images" / place).parent.mkdir(parents=True)
    Image.new("L", (200, 50), 7).save(tmp_path / "in/images" / place)
    unsized = [
        result("polygon", size=None, points=square(10, 20, 30, 60)),
        result("rectangle", size=None, x=10, y=20, width=20, height=40),
    ]
    for images in None, tmp_path / "in/images":
        sample = read(task(annotation(*unsized), image=url), images=images)[0]
        assert (sample.file_name, sample.image.mean()) == (place, 7)
        assert_array_equal(sample.masks, [CAT_MASK, CAT_MASK & False])
        assert sample.boxes.tolist() == [[20, 10, 60, 30]] * 2


def test_a_missing_size_is_that_of_the_image_as_it_is_shown(tmp_path, read):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("L", (50, 200)).save(tmp_path / "a.jpg", exif=exif)
    unsized = annotation(result("polygon", size=None, points=square(10, 20, 30, 60)))
    sample = read(task(unsized, image="a.jpg"), images=tmp_path)[0]
    assert_array_equal(sample.masks, [CAT_MASK])
    assert sample.image.shape == (50, 200, 3)


def test_two_uploads_of_one_name_are_not_taken_for_one_file(tmp_path, read):
    Image.new("L", (200, 50)).save(tmp_path / "a.png")
    names = ["00000000-a.png", "11111111-a.png"]
    tasks = [task(annotation(CAT), id=k, image=f"/data/upload/1/{n}") for k, n in enumerate(names)]
    assert read(*tasks, images=tmp_path).file_names == names


def test_json_min_is_read_as_the_full_export_is(read):
    def record(region, time):
        value = {"points": region["value"]["points"], "original_width": 200, "original_height": 50}
        labelled = value | {"labels": region["value"]["polygonlabels"]}
        own = {"annotator": 1, "annotation_id": time, "created_at": f"202{time}-01-01T00:00:00Z"}
        return {"image": "a.png", "id": 1, "outline": [value], "label": [labelled]} | own

    dataset = read({"image": "b.png", "id": 2}, record(CAT, 4), record(DOG, 3))
    assert (names_of(dataset), kinds_of(dataset)) == (["cat"], ["superseded", "unannotated_task"])
    assert_array_equal(dataset[0].masks, [CAT_MASK])


def test_the_sdks_test_files(real_data, build):
    folder = real_data / "formats/label_studio"
    [entry] = json.loads((folder / "polygons.json").read_text())
    points = np.array(entry["annotations"][0]["result"][0]["value"]["points"]) * (640, 426) / 100
    due = object_mask([points.ravel().tolist()], 426, 640)
    assert_array_equal(build(folder / "polygons.json")[0].masks, [due])
    assert build(folder / "rectangles.json")[0].annotation_ids == ["ipBS_GBGZp", "QtdGMXo-M0"]
    assert {len(p[0]) for p in build(folder / "rotated_rectangles.json")[0].polygons} == {4}
