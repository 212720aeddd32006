import json

import numpy as np
import pytest
from documents import clean, compressed_rle, document, rectangle
from numpy.testing import assert_array_equal
from oracles import CASES, object_mask

import workflow
from workflow import InputError

TRIANGLE = [4, 5, 16, 6.5, 9, 25]
POINTS = np.reshape(TRIANGLE, (3, 2)).tolist()
RLE = compressed_rle(object_mask([TRIANGLE], 30, 20))


def with_third(**fields):
    source = clean()
    source["annotations"][2] |= fields
    return source


def assert_same_masks(dataset, reference):
    for sample, expected in zip(dataset, reference, strict=True):
        assert_array_equal(sample.semantic, expected.semantic)
        assert_array_equal(sample.instance, expected.instance)


@pytest.mark.parametrize("path", sorted((CASES / "same").iterdir()), ids=lambda path: path.name)
def test_other_spellings_of_a_file(build, path):
    assert_same_masks(build(path), build(CASES / "clean.json"))


@pytest.mark.parametrize(
    "fields",
    [
        {"segmentation": POINTS},
        {"segmentation": [POINTS]},
        {"segmentation": [[[point] for point in POINTS]]},
        {"segmentation": [[{"x": x, "y": y} for x, y in POINTS]]},
        {"segmentation": [list(map(str, TRIANGLE))]},
        {"segmentation": [[], TRIANGLE]},
        {"segmentation": [RLE]},
        {"segmentation": RLE | {"size": [30.0, "20"]}},
        {"bbox": ["4", "5", "12", "20"], "area": "", "iscrowd": "False", "category_id": 7.0},
    ],
)
def test_other_spellings_of_an_annotation(build, fields):
    dataset = build(with_third(**fields))
    assert_same_masks(dataset, build(clean()))
    assert dataset[1].boxes[0].tolist() == [4, 5, 16, 25]


def test_exponents_and_white_space(build, tmp_path):
    path = tmp_path / "spaced [1].json"
    path.write_text(
        json.dumps(clean(), indent=2).replace("6.5", "0.65E+1").replace("14.5", "145e-1")
    )
    assert_same_masks(build(path), build(clean()))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("odd_coordinate_count", "odd number of coordinates"),
        ("nan_vertex", "NaN"),
        ("rle_too_long", "RLE covers"),
        ("rle_size_swapped", "swapped"),
        ("unknown_image", "image_id"),
        ("unknown_category", "category_id"),
    ],
)
def test_an_invalid_annotation_is_named_or_skipped(build, name, cause):
    path = CASES / "stop" / f"{name}.json"
    with pytest.raises(InputError, match=rf"{name}\.json: annotation 3 .*{cause}.*\"skip\""):
        build(path)
    dataset = build(path, {"objects.invalid": "skip"})
    assert [number for sample in dataset for number in sample.annotation_ids] == [1, 2, 4]
    assert dataset[1].semantic.sum() == 48
    [problem] = dataset.problems
    assert (problem.kind, problem.position, problem.annotation_id) == ("invalid", 2, 3)
    assert cause in problem.detail


@pytest.mark.parametrize(
    "fields",
    [
        {"segmentation": [[0, 0, 1e8, 0, 5, 5]]},
        {"segmentation": [[0, 0, 10**400, 0, 5, 5]]},
        {"segmentation": [[0, 0, "nan", 0, 5, 5]]},
        {"segmentation": [[0, 0, [], 0, 5, 5]]},
        {"segmentation": [TRIANGLE, 3]},
        {"segmentation": [3, TRIANGLE]},
        {"segmentation": [TRIANGLE, 3, TRIANGLE]},
        {"segmentation": [[TRIANGLE]]},
        {"segmentation": "mask.png"},
        {"segmentation": 7},
        {"segmentation": RLE | {"counts": "not ~ RLE"}},
        {"segmentation": RLE | {"counts": RLE["counts"][:-3]}},
        {"segmentation": RLE | {"counts": "o" * 40}},
        {"segmentation": RLE | {"counts": [700, -100]}},
        {"segmentation": RLE | {"counts": [599.5, 0.5]}},
        {"segmentation": RLE | {"counts": [2**62] * 4 + [600]}},
        {"segmentation": RLE | {"counts": []}},
        {"bbox": [1, 2, 3, 4, 5, 6]},
        {"bbox": [1, 2, 3e9, 4]},
        {"iscrowd": 2},
        {"image_id": None},
    ],
    ids=str,
)
def test_invalid_geometry(build, fields):
    with pytest.raises(InputError, match=r"annotation 3 \(annotations\[2\]\)"):
        build(with_third(**fields))
    assert build(with_third(**fields), {"objects.invalid": "skip"})[1].annotation_ids == [4]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("image_id_twice", r"id \d is given to two images, '.*\.jpg'.* and '.*\.jpg'"),
        ("cut_short", "ends early"),
        ("all_crowd", 'marked crowd.*no targets.*objects.crowd = "object"'),
        ("sizes_too_small", "outside their images, so the declared image sizes"),
        ("normalised_polygons", "look normalised, not in pixels"),
    ],
)
def test_a_useless_file_leaves_nothing(cli, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        workflow.run(CASES / "stop" / f"{name}.json", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_unusual_file_can_be_allowed(build):
    dataset = build(CASES / "stop" / "all_crowd.json", {"objects.unusual": "allow"})
    assert (dataset.summary.objects, dataset.summary.rois) == (4, 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"[1, 2]", "not in a format of annotations"),
        (b"[{}]", "a list, but not of results"),
        (b"name,x,y", "not an annotation file in a known format"),
        (b'{"regions": [], "asset": ""}', "not an annotation file: it has 'regions'"),
        (b'{"images": [{"id": 1}], "annotations": [{"image_id": 1, "caption": ""}]}', "captions"),
        (b'{"images": [{"id": 1}], "annotations": [{"image_id": 1}]}', "categories is missing"),
        (b'{"annotations": [], "categories": []}', "images is missing"),
        (b'{"annotations": [7], "categories": []}', "not in a format"),
        (b'[{"image_id": 1, "bbox": [1, 2, 3, 4]}]', "a list of results"),
        (b"<dataset><image/></dataset>", "XML of <dataset>"),
        (b"<annotation><object>", "not valid XML: Premature end of data.*line 1"),
        (b'{"images": [],\n "annotations": [,]}', "line 2"),
        (b'{"info": ' + b"[" * 100_000, "nested"),
        (json.dumps(clean(), ensure_ascii=False).encode("cp1252"), "Save the file as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files(build, tmp_path, content, message):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        build(tmp_path / "bad.json")


@pytest.mark.parametrize(
    "size", [(0, 5), (None, 5), (2.5, 5), (65_536, 1), (40_000, 40_000), (10**400, 1)], ids=range(6)
)
def test_impossible_sizes(build, size):
    with pytest.raises(InputError, match=r"image 1 \(images\[0\], '1.png'\)"):
        build(document((size, [])))


def test_ids_and_names_are_kept_as_written(build):
    ids = [2**127 + 1, "007", 7, -1, 'a "NaN" \n[b]\0']
    source = document(*[((5, 6), [rectangle(0, 0, 2, 2)]) for _ in ids])
    for value, image, entry in zip(ids, source["images"], source["annotations"], strict=True):
        image["id"] = entry["id"] = entry["image_id"] = value
        image["file_name"] = f"图 {value}"
        entry["area"] = float("nan")
    dataset = build(source)
    assert dataset.image_ids == ids
    for value in ids:
        assert dataset.by_id(value).file_name == f"图 {value}"
        assert dataset.by_id(value).annotation_ids == [value]


def test_whole_ids_lose_their_point(build):
    source = clean()
    source["images"][0]["id"] = 1.0
    assert repr(build(source).image_ids) == "[1, 2, 3]"


def test_a_file_without_annotations(build):
    sample = build(document(((5, 6), [])))[0]
    assert not sample.semantic.any()
    assert (sample.masks.shape, sample.boxes.shape, sample.polygons) == ((0, 5, 6), (0, 4), [])
    assert sample.rois.mask_targets.shape == (0, 28, 28)
