"""Keypoints, scores and the fields without a column, from a file to samples and out again."""

import json
import pickle
import zipfile
from itertools import product

import numpy as np
import pytest
import zarr
from cutting import cut_finely
from documents import clean, document, random_document, rectangle
from numpy.testing import assert_allclose, assert_array_equal
from oracles import GOLDEN, object_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import workflow
from workflow.dataset.samples.moved_keypoints import mirror_orders
from workflow.problems import Kind

OPTIONAL = {"images/metadata", "objects/scores", "objects/keypoints", "objects/attributes"}
IMAGE_KEYS = {"id", "file_name", "height", "width"}
COLUMN_KEYS = {"id", "image_id", "category_id", "bbox", "segmentation", "area", "iscrowd"}


def without(entry, keys):
    return {key: value for key, value in entry.items() if key not in keys}


def posed():
    first = rectangle(2, 2, 12, 12, keypoints=[7, 3, 2, 4, 5, 1, 0, 0, 0], score=0.25, track=7)
    second = rectangle(20, 2, 28, 12, category_id=2, attributes={"occluded": True, "tags": ["é"]})
    source = document(((20, 30), [first, second]), ((8, 8), []))
    source["images"][1]["weather"] = {"rain": [1, None]}
    source["categories"][0] |= {
        "keypoints": ["nose", "left_eye", "right_eye"],
        "skeleton": [[1, 2]],
    }
    return source


def test_samples_have_what_was_annotated(build):
    dataset = build(posed())
    sample = dataset[0]
    assert sample.keypoints.tolist() == [[[7, 3, 2], [4, 5, 1], [0, 0, 0]], [[0, 0, 0]] * 3]
    assert (sample.keypoints.dtype, sample.scores.dtype) == (np.float32, np.float32)
    assert_array_equal(sample.scores, [0.25, np.nan])
    assert sample.attributes == [{"track": 7}, {"occluded": True, "tags": ["é"]}]
    assert [each.metadata for each in dataset] == [{}, {"weather": {"rain": [1, None]}}]
    assert (dataset[1].keypoints.shape, dataset[1].attributes) == ((0, 3, 3), [])
    assert dataset.categories[1] == without(posed()["categories"][0], {"id", "name"})
    sample.attributes[1]["tags"].clear()
    dataset.categories[1].clear()
    assert dataset[0].attributes[1]["tags"] == ["é"] and dataset.categories[1]
    assert_array_equal(zarr.open_group(dataset.path)["objects/keypoints"][0], sample.keypoints)
    assert pickle.loads(pickle.dumps(dataset[0].mirror())).attributes[0] == {"track": 7}


def test_a_store_has_only_the_columns_that_have_values(build, tmp_path):
    assert set(build(posed()).reader.arrays) >= OPTIONAL
    plain = build(document(((9, 9), [rectangle(1, 1, 5, 5, score=None, keypoints=[])])))
    assert not any((plain.path / path).exists() for path in OPTIONAL)
    zipfile.ZipFile(GOLDEN / "store_format_1.zip").extractall(tmp_path / "old")
    old = workflow.open(min((tmp_path / "old").rglob("_workflow")).parent)
    for dataset in plain, old:
        for sample in dataset[0], dataset[0].mirror():
            count = len(sample.labels)
            assert sample.keypoints.shape == (count, 0, 3) and np.isnan(sample.scores).all()
            assert (sample.attributes, sample.metadata) == ([{}] * count, {})
        assert dataset.categories == [{}] * dataset.num_classes


@pytest.mark.parametrize("path", sorted(OPTIONAL))
def test_damage_is_found(build, path):
    store = build(posed()).path
    [shard] = (store / path).glob("c.*")
    shard.unlink()
    [damage] = workflow.verify(store)
    assert list(damage.files) == [f"{path}/{shard.name}"]
    with pytest.raises(workflow.StoreError):
        getattr(workflow.open(store)[0], path.partition("/")[2])


def test_they_follow_transforms(build):
    stored = build(posed())[0]
    moved = stored.resize(40, 90).pad(5, 1, 100, 50)
    assert moved.keypoints[0].tolist() == [[26, 7, 2], [17, 11, 1], [0, 0, 0]]
    assert stored.mirror().keypoints[0].tolist() == [[23, 3, 2], [0, 0, 0], [26, 5, 1]]
    assert_array_equal(stored.mirror().mirror().keypoints, stored.keypoints)
    cropped = stored.crop(5, 0, 10, 20)
    assert cropped.pad(9, 0, 30, 20).keypoints.tolist() == [[[11, 3, 2], [0, 0, 0], [0, 0, 0]]]
    assert (cropped.attributes, cropped.scores.tolist()) == ([{"track": 7}], [0.25])
    assert stored.select([1, 0]).attributes == stored.attributes[::-1]


def test_edits_go_to_the_next_step_and_no_further(build):
    for sample in build(posed())[0], build(posed())[0].mirror().mirror():
        sample.attributes[0]["track"], sample.metadata["seen"] = 8, [1]
        sample.keypoints[0, 0, 0] = 9
        chosen = sample.select([0])
        sample.attributes[0]["track"], sample.keypoints[0, 0, 0] = 0, 0
        sample.metadata["seen"].append(2)
        assert (chosen.attributes, chosen.metadata) == ([{"track": 8}], {"seen": [1]})
        assert chosen.keypoints[0, 0, 0] == 9
        with pytest.raises(workflow.InputError, match="a dict for each"):
            chosen.attributes = []
    plain = build(clean())[0]
    plain.keypoints = np.ones((len(plain.labels), 2, 3))
    assert plain.mirror().keypoints[0, 1].tolist() == [plain.width - 1, 1, 1]


@pytest.mark.parametrize(
    ("fields", "order"),
    [
        ({"keypoints": ["L_Eye", "tail", "R_Eye"]}, [2, 1, 0]),
        ({"keypoints": ["frontLeftPaw", "frontRightPaw", "left_horn"]}, [1, 0, 2]),
        ({"keypoints": ["LHip", "Lip", "RHip"]}, [2, 1, 0]),
        ({"keypoints": ["left", "right", "c"], "flip_idx": [0, 2, 1]}, [0, 2, 1]),
        ({"keypoints": 3, "flip_idx": [0, 0, 9]}, [0, 1, 2]),
    ],
)
def test_which_keypoints_a_mirror_swaps(fields, order):
    assert mirror_orders([fields], 3).tolist() == [order]


def test_unusual_keypoints_are_not_lost(build):
    entries = [rectangle(0, 0, 4, 4, keypoints=[1, 2, 3, 4]), {"keypoints": [1, 2, 2, 5, 7, 1]}]
    entries.append(rectangle(0, 0, 4, 4, keypoints=[[1, None, 2], [3, 4, 2]]))
    dataset = build(document(((9, 9), entries)))
    assert dataset[0].attributes[0] == {"keypoints": [1, 2, 3, 4]}
    assert dataset.summary.problems[Kind.ODD_KEYPOINTS] == 1
    assert dataset[0].boxes[1].tolist() == [1, 2, 5, 7]
    assert dataset[0].keypoints[2].tolist() == [[0, 0, 0], [3, 4, 2]]


def test_keypoints_in_pairs_are_not_taken_for_triples(build):
    numbers = [1, 2, 7, 8, 5, 6]
    entries = [rectangle(0, 0, 9, 9, keypoints=numbers, **more) for more in ({}, {"score": 0.5})]
    [sample] = build(document(((9, 9), entries)))
    assert sample.attributes == [{"keypoints": numbers}, {}]
    assert sample.keypoints.tolist() == [[[0, 0, 0]] * 2, [[1, 2, 7], [8, 5, 6]]]


def test_odd_text_in_a_field_can_be_read(build, tmp_path):
    text = json.dumps(document(((9, 9), [rectangle(0, 0, 4, 4, a="X", b=12345)])), indent=1)
    path = tmp_path / "a.json"
    path.write_bytes(text.encode().replace(b"X", b"\xe9").replace(b"12345", b"1e999"))
    assert build(path)[0].attributes == [{"a": "\ufffd", "b": np.inf}]


def test_the_export_has_them_all(build, tmp_path):
    dataset, source = build(posed()), posed()
    workflow.export(dataset.path, tmp_path / "out.json", "coco")
    exported = json.loads((tmp_path / "out.json").read_text())
    assert exported == dataset.to_coco() and exported["images"] == source["images"]
    assert [without(each, {"isthing"}) for each in exported["categories"]] == source["categories"]
    source["annotations"][0]["num_keypoints"] = 2
    for ours, given in zip(exported["annotations"], source["annotations"], strict=True):
        assert without(ours, COLUMN_KEYS) == without(given, COLUMN_KEYS)


def test_lists_of_categories_follow_new_ids(build):
    source = document(((9, 9), [rectangle(0, 0, 4, 4)]), categories=("b", "a"))
    source["images"][0]["neg_category_ids"] = ["a"]
    exported = build(source).to_coco()
    [own] = (each["id"] for each in exported["categories"] if each["original_id"] == "a")
    assert exported["images"][0]["neg_category_ids"] == [own]


def test_a_later_file_adds_to_an_image_and_a_class(build, save):
    one, other = (document(((9, 9), [])) for _ in "ab")
    one["images"][0] |= {"a": 1, "b": 2}
    other["images"][0] |= {"b": 3, "c": 4}
    other["categories"][0]["frequency"] = "r"
    dataset = build([save(one), save(other)])
    assert dataset[0].metadata == {"a": 1, "b": 2, "c": 4}
    assert dataset.categories[1] == {"frequency": "r"}


@pytest.mark.parametrize("order", ["file", "id"])
def test_a_large_file_gives_the_same_wherever_it_is_cut(build, tmp_path, monkeypatch, order):
    source = random_document(3, images=30, sides=(17, 50))
    for number, entry in enumerate(source["annotations"]):
        entry |= {"ignore": True} if number % 7 == 0 else {}
        entry |= {"名": '}"\\', "keypoints": [1, 2, 2] * (number // 10)} if number % 19 == 0 else {}
    source["annotations"][-1] |= {"segmentation": [], "attributes": {"rotation": 30}}
    for image in source["images"][::3]:
        image["note"] = "x" * image["id"]
    source["images"].reverse()
    (path := tmp_path / "a.json").write_text(json.dumps(source, indent=1))
    config = {"objects.unusual": "allow", "images.order": order, "store.partition_size": 7}
    whole = build(path, config)
    for image in source["images"]:
        assert whole.by_id(image["id"]).metadata == without(image, IMAGE_KEYS)
    for task in 512, 5000:
        cut_finely(monkeypatch, 256, task)
        assert build(path, config).to_coco() == whole.to_coco()


@pytest.mark.parametrize(
    "name", ["lvis/lvis_val_100.json", "keypoints/person_keypoints_val2017.json"]
)
def test_real_files_come_back(build, real_data, name):
    source = json.loads((path := real_data / "formats" / name).read_text())
    exported = build(path).to_coco()
    changed = {"bbox", "segmentation", "area", "iscrowd", "isthing", "file_name"}
    for member in "images", "categories", "annotations":
        ours, theirs = (
            {each["id"]: without(each, changed) for each in whole[member]}
            for whole in (exported, source)
        )
        assert ours == theirs


def test_cocoeval_scores_exported_keypoints(build, real_data):
    path = real_data / "formats" / "keypoints" / "person_keypoints_val2017.json"
    truth, ours = COCO(path), COCO()
    ours.dataset = build(path).to_coco()
    ours.createIndex()
    random, stats = np.random.default_rng(0), []
    results = [
        {"image_id": each["image_id"], "category_id": 1, "score": random.random()}
        | {"keypoints": (each["keypoints"] + random.normal(0, 2, 51)).tolist()}
        for each in truth.dataset["annotations"]
    ]
    for coco in truth, ours:
        coco.dataset.setdefault("info", {})
        evaluation = COCOeval(coco, coco.loadRes(results), "keypoints")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        stats.append(evaluation.stats)
    assert stats[0][0] > 0
    assert_allclose(*stats)


def test_exported_polygons_have_the_masks_pixels(build, cli, tmp_path):
    source = random_document(5, images=12, sides=(17, 50))
    source["annotations"][0]["segmentation"] = []
    dataset, output = build(source), tmp_path / "out.json"
    assert (
        cli("export", dataset.path, "-o", output, "--format", "coco", "--polygons").exit_code == 0
    )
    entries = iter(json.loads(output.read_text())["annotations"])
    for sample in dataset:
        for mask in sample.masks:
            polygons = next(entries)["segmentation"]
            assert isinstance(polygons, list) and bool(polygons) == mask.any()
            if polygons:
                assert_array_equal(object_mask(polygons, *mask.shape), mask)
    with pytest.raises(workflow.ConfigError, match="polygons is for COCO"):
        workflow.export(dataset.path, tmp_path / "png", "png", polygons=True)


def test_any_value_in_a_field_is_kept_or_refused(build, save):
    junk = [None, True, -1, 1e308, 2**70, "", "x", [], {}, [[]], [None] * 3, [1e308] * 3, ["1"] * 3]
    junk += [{"x": []}, {"rotation": "nan"}, {"rotation": 1e308}, {"rotation": 9}, [0] * 3075]
    keys = {
        "annotations": ["keypoints", "score", "attributes", "ignore", "bbox", "segmentation"],
        "images": ["coco_url", "neg_category_ids", "file_name", "metadata"],
        "categories": ["keypoints", "flip_idx"],
    }
    random, built = np.random.default_rng(0), 0
    for _ in range(25):
        sources = [posed(), posed()]
        for source, (member, names) in product(sources, keys.items()):
            for entry in source[member]:
                entry[random.choice(names)] = junk[random.integers(len(junk))]
        try:
            dataset = build(list(map(save, sources)), {"objects.conflict": "both"})
        except workflow.InputError:
            continue
        built += 1
        json.dumps(dataset.to_coco(), allow_nan=False)
        for sample in dataset:
            assert len(sample.mirror().keypoints) == len(sample.attributes) == len(sample.labels)
    assert built >= 3
