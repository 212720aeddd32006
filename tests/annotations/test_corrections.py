"""Files that repeat, add to or correct each other's objects."""

import json

import numpy as np
import pytest
from documents import compressed_rle, document, random_boxes, rectangle
from oracles import iou, object_mask

import workflow
from workflow.annotations.object_pairs import overlapping_pairs

SQUARE, OTHER = rectangle(2, 2, 12, 12), rectangle(20, 2, 28, 12)
UPPER = SQUARE | {"segmentation": [[2, 2, 12, 2, 12, 12]]}
AS_RLE = SQUARE | {"segmentation": compressed_rle(object_mask(SQUARE["segmentation"], 20, 30))}
BOX, NO_BOX = {"bbox": SQUARE["bbox"]}, {"bbox": None}


@pytest.fixture
def files(save):
    return lambda *lists: [save(document(((20, 30), entries))) for entries in lists]


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        (SQUARE, UPPER),
        (SQUARE, SQUARE | {"category_id": 2}),
        (SQUARE, rectangle(3, 3, 13, 13)),
        (UPPER, SQUARE | {"category_id": 2}),
        (SQUARE, rectangle(2, 2, 12, 13, category_id=2)),
        (SQUARE | NO_BOX, rectangle(3, 2, 12, 12) | NO_BOX),
        (BOX, {"bbox": [2, 2, 10, 11]}),
        (SQUARE | {"iscrowd": 1}, SQUARE),
        (SQUARE | {"keypoints": [3, 3, 2]}, SQUARE | {"keypoints": [4, 3, 2]}),
        (SQUARE | {"attributes": {"worn": 0}}, SQUARE | {"attributes": {"worn": 1}}),
    ],
)
def test_a_correction_stops_or_wins_or_is_added(build, files, earlier, later):
    paths = files([earlier, OTHER], [later])
    with pytest.raises(workflow.InputError, match=r"0\.json and .*1\.json.*objects\.conflict"):
        build(paths)
    [error] = workflow.check(paths).errors
    assert "objects.conflict" in error
    last = build(paths, {"objects.conflict": "last"})
    assert last.to_coco()["annotations"] == build(paths[1]).to_coco()["annotations"]
    assert last.summary.problems["replaced_by_later_file"] == 2
    assert len(build(paths, {"objects.conflict": "both"})[0].labels) == 3


@pytest.mark.parametrize(
    "versions",
    [
        (SQUARE | NO_BOX, SQUARE | NO_BOX),
        (SQUARE | NO_BOX, AS_RLE | NO_BOX),
        (BOX, AS_RLE, SQUARE | NO_BOX),
        (BOX, BOX, SQUARE),
        (SQUARE, SQUARE | {"bbox": [2, 2, 10.004, 10]}),
    ],
)
@pytest.mark.parametrize("conflict", ["stop", "both"])
def test_a_repeat_is_kept_once_with_the_values_of_all(build, files, versions, conflict):
    first, *others, last = versions
    first = first | {"score": 0.5, "a": 1}
    last = last | {"keypoints": [3, 4, 2], "difficult": 1, "b": 2}
    paths = files([first], *([each] for each in others), [last])
    sample = build(paths, {"objects.conflict": conflict})[0]
    assert (sample.masks.sum(), sample.boxes.tolist()) == (100, [[2, 2, 12, 12]])
    assert (sample.scores.tolist(), sample.is_difficult.tolist()) == ([0.5], [True])
    assert (sample.keypoints.tolist(), sample.attributes) == ([[[3, 4, 2]]], [{"a": 1, "b": 2}])


@pytest.mark.parametrize(
    ("earlier", "later", "count"),
    [
        ([SQUARE], [OTHER], 2),
        ([SQUARE], [rectangle(4, 2, 12, 12, category_id=2, id=9)], 2),
        ([UPPER], [rectangle(2, 3, 11, 12, id=9) | {"segmentation": [[2, 3, 11, 12, 2, 12]]}], 2),
        ([SQUARE, rectangle(3, 3, 13, 13)], [SQUARE, OTHER], 3),
        ([SQUARE, SQUARE], [SQUARE, SQUARE], 2),
    ],
)
def test_different_objects_merge(build, files, earlier, later, count):
    assert len(build(files(earlier, later))[0].labels) == count


def test_things_do_not_replace_stuff(build, save):
    stuff, things = (document(((20, 30), [SQUARE]), categories=[n]) for n in (1, 2))
    stuff["categories"][0]["isthing"] = 0
    for conflict in "stop", "last":
        dataset = build([save(stuff), save(things)], {"objects.conflict": conflict})
        assert dataset[0].is_stuff.tolist() == [True, False]


def test_real_objects_dealt_to_two_files_merge(build, save, real_data):
    source = json.loads((real_data / "coco" / "instances.json").read_text())
    people = [each for each in source["annotations"] if each["category_id"] == 1]
    posed = [each | {"keypoints": [1, 2, 2]} for each in people]
    dataset = build([save(source), save(source | {"annotations": posed})])
    assert sum(int(s.keypoints[..., 2].sum()) for s in dataset) == 2 * len(people)
    assert dataset.summary.objects == len(source["annotations"])
    parts = [save(source | {"annotations": source["annotations"][k::8]}) for k in range(8)]
    assert build(parts).summary.objects == len(source["annotations"])


def test_the_sweep_finds_every_overlapping_pair():
    random = np.random.default_rng(0)
    boxes = random_boxes(random, 600, extent=40, whole=True).astype(float)
    images, files = random.integers(3, size=(2, 600))
    due = (iou(boxes, boxes) >= 0.5) & (images == images[:, None]) & (files != files[:, None])
    found = np.zeros_like(due)
    for one, other, _ in overlapping_pairs(boxes, images, files):
        found[one, other] = found[other, one] = True
    assert due.any() and (found == due).all()
