import numpy as np
import pytest
from documents import compressed_rle, document, random_document, rectangle
from numpy.testing import assert_array_equal
from oracles import merged, scenes

from workflow import InputError, StoreError


def check(dataset, source, label_of, **rules):
    for sample, (_, entries, masks) in zip(dataset, scenes(source), strict=True):
        labels = [label_of[entry["category_id"]] for entry in entries]
        crowds = [entry["iscrowd"] for entry in entries]
        semantic, instance = merged(masks, labels, crowds, ignore=dataset.ignore_index, **rules)
        assert sample.labels.tolist() == labels
        assert sample.semantic.flags.c_contiguous and sample.semantic.flags.writeable
        assert_array_equal(sample.semantic, semantic)
        assert_array_equal(sample.instance, instance.astype(sample.instance.dtype))


@pytest.mark.parametrize("overlap", ["smallest", "last", "highest-label", "ignore"])
@pytest.mark.parametrize("most", [8, 200])
def test_overlap_rules(build, overlap, most):
    source = random_document(1, images=600 // most, most=most)
    check(build(source, {"masks.overlap": overlap}), source, {2: 1, 7: 2, 30: 3}, overlap=overlap)


@pytest.mark.parametrize(
    ("labels", "label_of", "classes"),
    [
        ("contiguous", {2: 1, 7: 2, 30: 3}, 4),
        ("listed", {7: 1, 2: 2, 30: 3}, 4),
        ("id", {7: 7, 2: 2, 30: 30}, 31),
        (["class 30", "class 7", "class 2"], {30: 1, 7: 2, 2: 3}, 4),
    ],
)
@pytest.mark.parametrize("unlabelled", ["background", "ignore"])
def test_labels(build, labels, label_of, classes, unlabelled):
    source = random_document(2, images=10)
    dataset = build(source, {"masks": {"labels": labels, "unlabelled": unlabelled}})
    shift = unlabelled == "ignore" and labels != "id"
    label_of = {category: label - shift for category, label in label_of.items()}
    check(dataset, source, label_of, unlabelled=255 if unlabelled == "ignore" else 0)
    assert dataset.num_classes == len(dataset.classes) == classes - shift
    assert (dataset.classes[0] == "background") == (unlabelled == "background")
    for category, label in label_of.items():
        assert dataset.classes[label] == f"class {category}"
        assert dataset.category_ids[label] == category


@pytest.mark.parametrize(
    ("largest", "dtype"), [(254, "uint8"), (255, "uint16"), (65_534, "uint16"), (65_535, "uint32")]
)
@pytest.mark.parametrize("unlabelled", ["background", "ignore"])
def test_dtype_holds_the_labels_and_the_ignore_index(build, largest, dtype, unlabelled):
    source = random_document(3, images=12, sides=(1, 60, 400), categories=(1, largest), most=4)
    dataset = build(source, {"masks.labels": "id", "masks.unlabelled": unlabelled})
    assert dataset[0].semantic.dtype == dtype
    assert dataset.ignore_index == np.iinfo(dtype).max
    nothing = dataset.ignore_index if unlabelled == "ignore" else 0
    check(dataset, source, {1: 1, largest: largest}, unlabelled=nothing)


def test_hundreds_of_objects_widen_the_instance_mask(build):
    cells = [rectangle(x, y, x + 3, y + 3) for x in range(0, 60, 2) for y in range(0, 30, 2)]
    source = document(((33, 64), cells))
    dataset = build(source)
    assert (dataset[0].semantic.dtype, dataset[0].instance.dtype) == (np.uint8, np.uint16)
    check(dataset, source, {1: 1})


def test_images_of_many_tiles_among_small_ones(build):
    source = random_document(4, images=30, most=3)
    large = random_document(6, images=2, sides=(1100, 2300), most=4)
    for entry in large["images"]:
        entry["id"] += 100
    for entry in large["annotations"]:
        entry["image_id"] += 100
    assert large["annotations"]
    source["images"][5:5] = large["images"]
    source["annotations"] += large["annotations"]
    check(build(source, {"store.partition_size": 8}), source, {2: 1, 7: 2, 30: 3})


def test_noise_fills_many_zstd_blocks(build):
    noise = np.random.default_rng(0).random((3, 700, 900)) < np.reshape([0.5, 0.1, 0.01], (3, 1, 1))
    entries = [{"segmentation": compressed_rle(mask), "category_id": 70_000} for mask in noise]
    source = document(*[((700, 900), [entry]) for entry in entries], categories=(70_000,))
    check(build(source, {"masks.labels": "id"}), source, {70_000: 70_000})


def test_id_zero_is_not_painted_as_background(build):
    source = document(((9, 7), [rectangle(1, 1, 4, 4)]), categories=(0, 1))
    with pytest.raises(InputError, match="would be painted as background"):
        build(source, {"masks.labels": "id"})
    sample = build(source, {"masks.labels": "id", "masks.unlabelled": "ignore"})[0]
    assert set(np.unique(sample.semantic)) == {0, 255}


def test_a_class_list_keeps_only_its_classes(build):
    entries = [rectangle(0, 0, 4, 4, category_id=1), rectangle(2, 2, 6, 6, category_id=3)]
    dataset = build(document(((9, 7), entries)), {"masks.labels": ["class 3"]})
    assert dataset[0].labels.tolist() == [1]
    assert dataset[0].semantic.sum() == 16
    assert dataset.summary.problems == {"other_class": 1}
    with pytest.raises(InputError, match="Did you mean 'class 3'"):
        build(document(((9, 7), entries)), {"masks.labels": ["clas 3"]})


def test_instance_masks_can_be_left_out(build):
    dataset = build(document(((9, 7), [rectangle(0, 0, 4, 4)])), {"masks.instance": "off"})
    assert dataset[0].semantic.sum() == 16
    assert not (dataset.path / "masks" / "instance").exists()
    with pytest.raises(StoreError, match=r"masks\.instance"):
        _ = dataset[0].instance
