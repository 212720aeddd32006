"""`to_coco`, the COCO export and `to_coco_results` agree, and COCOeval can use what they give."""

import json

import numpy as np
import pytest
from documents import document, random_document, rectangle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import workflow
from workflow import InputError
from workflow.training import Compose, Mirror, Resize

NEW, KEPT = True, False
KINDS = ("images", "annotations", "categories")
# Three ids, and whether they are renumbered for each of KINDS.
IDS = {
    "ordinary": ([30, 7, 2**40], KEPT, KEPT, KEPT),
    "negative": ([-1, 7, -9], KEPT, KEPT, KEPT),
    "zero": ([0, 1, 2], KEPT, NEW, KEPT),
    "past float64": ([2**53, 2**53 + 1, 2**63 - 1], KEPT, NEW, KEPT),
    "past int64": ([-1, 2**63, 2**63 + 1], NEW, NEW, NEW),
    "past every float": ([5, 10**30, 10**30 + 1], NEW, NEW, NEW),
    "text": (["b", "猫", "a7"], NEW, NEW, NEW),
    "digits": (["1", "2", "3"], NEW, NEW, NEW),
    "mixed": ([7, "x", 1], NEW, NEW, NEW),
    "fractions": ([0.5, 1.5, 1], NEW, NEW, NEW),
}


def three_images(images=(1, 2, 3), annotations=(1, 2, 3), categories=(1, 2, 3)):
    """Each has one object, of its own class and in its own place."""
    scenes = [((20, 30), [rectangle(8 * n, 2, 8 * n + 6, 9 + n)]) for n in range(3)]
    source = document(*scenes, categories=categories)
    for n, (image, entry) in enumerate(zip(source["images"], source["annotations"], strict=True)):
        image["id"] = images[n]
        entry |= {"id": annotations[n], "image_id": images[n], "category_id": categories[n]}
    return source


def indexed(ground_truth):
    coco = COCO()
    coco.dataset = ground_truth
    coco.createIndex()
    return coco


def average_precision(truth, results, kind):
    evaluation = COCOeval(truth, truth.loadRes(results), kind)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def perfect_results(dataset, samples, fields=("boxes", "masks")):
    predictions = [
        {name: getattr(s, name) for name in ("labels", *fields)} | {"scores": [1] * len(s.labels)}
        for s in samples
    ]
    return dataset.to_coco_results(predictions, samples)


@pytest.fixture
def evaluated(tmp_path):
    """Check a store's COCO output with COCOeval. Returns `to_coco()` and the export's notes."""

    def run(dataset, **options):
        notes = workflow.export(dataset.path, tmp_path / "out.json", "coco", **options).notes
        for truth in (COCO(tmp_path / "out.json"), indexed(dataset.to_coco())):
            assert len(truth.anns) == dataset.summary.objects and len(truth.imgs) == len(dataset)
            assert all(len(truth.getAnnIds(imgIds=id_)) == 1 for id_ in truth.imgs)
            for kind in ("bbox", "segm"):
                results = perfect_results(dataset, dataset[:])
                assert average_precision(truth, results, kind) == pytest.approx(1)
                assert average_precision(truth, results[1:], kind) < 0.9
        # This is after COCOeval has edited the first one.
        assert dataset.to_coco() == json.loads((tmp_path / "out.json").read_text())
        return dataset.to_coco(), notes

    return run


@pytest.mark.parametrize("name", IDS)
def test_every_kind_of_id_scores_ap_1(build, evaluated, name):
    ids, *are_new = IDS[name]
    config = {"store.partition_size": 2, "masks.labels": "listed"}
    coco, notes = evaluated(build(three_images(ids, ids, ids), config))
    assert len(notes) == sum(are_new)
    for kind, is_new in zip(KINDS, are_new, strict=True):
        assert [entry["id"] for entry in coco[kind]] == ([1, 2, 3] if is_new else ids)
        assert [entry.get("original_id") for entry in coco[kind]] == (ids if is_new else [None] * 3)


def test_whole_floats_become_integers(build, evaluated):
    coco, _ = evaluated(build(three_images(*[[4.0, 5.0, 6.0]] * 3)))
    ids = [[entry["id"] for entry in coco[kind]] for kind in KINDS]
    assert repr(ids) == "[[4, 5, 6], [1, 2, 3], [4, 5, 6]]"
    assert [entry["original_id"] for entry in coco["annotations"]] == [4, 5, 6]


@pytest.mark.parametrize("ids", [[5, 6, 5], [None] * 3, [2, None, 1]])
def test_annotation_ids_that_repeat_or_are_missing(build, evaluated, client, ids):
    source = three_images((9, 8, 7), ids)
    coco, _ = evaluated(build(source, {"store.partition_size": 2}), client=client)
    assert [entry["id"] for entry in coco["annotations"]] == [1, 2, 3]
    assert [entry.get("original_id") for entry in coco["annotations"]] == ids
    assert [image["id"] for image in coco["images"]] == [9, 8, 7]


def test_files_that_use_the_same_ids(build, save, evaluated):
    sources = [document(((9, 9 + n), [rectangle(0, 0, 2, 2 + n)]), categories=[4]) for n in (0, 1)]
    sources[1]["categories"][0]["name"] = "another"
    coco, _ = evaluated(build(list(map(save, sources))))
    for kind, original in zip(KINDS, (1, 1, 4), strict=True):
        assert [(e["id"], e["original_id"]) for e in coco[kind]] == [(1, original), (2, original)]


def test_a_class_that_the_file_lacks_gives_up_its_id(build, save, evaluated):
    train = build(three_images())
    source = three_images(categories=(1, 5, 1))
    source["categories"] = [{"id": 1, "name": "class 2"}, {"id": 5, "name": "class 3"}]
    dataset = build(source, {"masks.labels": train.location})
    coco, _ = evaluated(dataset)
    assert [(entry["id"], entry["original_id"]) for entry in coco["categories"]] == [
        (6, 1), (1, 1), (5, 5),
    ]  # fmt: skip
    assert [result["category_id"] for result in perfect_results(dataset, dataset[:])] == [1, 5, 1]


def test_to_coco_is_the_exported_file(build, tmp_path):
    source = random_document(3)
    source["annotations"][0] |= {"difficult": 1, "segmentation": None}
    for number, given in enumerate([source, document(((4, 4), []))]):
        dataset = build(given, {"store.partition_size": 3})
        workflow.export(dataset.path, tmp_path / str(number), "coco")
        assert repr(dataset.to_coco()) == repr(json.loads((tmp_path / str(number)).read_text()))


def test_masks_without_boxes(build):
    dataset = build(three_images("abc"))
    samples = [Compose([Resize(40, 90), Mirror(1)])(sample) for sample in dataset]
    for kind in ("bbox", "segm"):
        results = perfect_results(dataset, samples, ["masks"])
        assert average_precision(indexed(dataset.to_coco()), results, kind) == pytest.approx(1)
    nothing = {"masks": np.zeros((0, 40, 90)), "labels": [], "scores": []}
    assert dataset.to_coco_results([nothing], samples[:1]) == []
    with pytest.raises(InputError, match="lacks boxes and masks"):
        perfect_results(dataset, samples, [])
    with pytest.raises(InputError, match="masks has the shape"):
        dataset.to_coco_results([nothing | {"labels": [1], "scores": [1]}], samples[:1])


def test_cocos_masks_score_ap_1_against_the_file_and_to_coco(real_data, build):
    annotations = real_data / "coco" / "instances_with_images.json"
    dataset = build(annotations)
    for truth in (COCO(annotations), indexed(dataset.to_coco())):
        for kind in ("bbox", "segm"):
            results = perfect_results(dataset, dataset[:])
            assert average_precision(truth, results, kind) == pytest.approx(1)
