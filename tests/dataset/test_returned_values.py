"""Nothing that a caller does to a returned value changes the data set or a later sample."""

import copy
import dataclasses
import heapq
import json
import operator
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import yaml
from documents import document, rectangle
from scenes import make_store

import workflow
from workflow.dataset import Rois, Sample
from workflow.dataset.copies import Copies
from workflow.kernels.masks.spans import Spans
from workflow.training import Compose, Mirror, Normalise, transformable

# These are the data set itself, its machinery, and a generator, which changes when it is used.
NOT_VALUES = {"dataset", "reader", "random", "render_seconds", "sources"}
LONG = 5000


def attributes(owner):
    names = [name for name in dir(owner) if not name.startswith("_") and name not in NOT_VALUES]
    values = {name: value for name in names if (value := getattr(owner, name)) is not owner}
    return {name: value for name, value in values.items() if not callable(value)}


def is_record(value):
    return isinstance(value, Sample | Rois) or dataclasses.is_dataclass(value)


def snapshot(value):
    if isinstance(value, Spans):  # Its table has unused rows.
        value = [
            value.table[start:stop] for start, stop in zip(value.start, value.stop, strict=True)
        ]
    if is_record(value):
        value = attributes(value)
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(snapshot, value))
    return getattr(value, "encoded", value.tolist() if isinstance(value, np.ndarray) else value)


def containers(value):
    """Every list, dict and writable array within `value`."""
    if is_record(value):
        value = attributes(value)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)
    if isinstance(value, dict | list) or (isinstance(value, np.ndarray) and value.flags.writeable):
        yield value


def spoil(value):
    for each in list(containers(value)):
        if isinstance(each, np.ndarray):
            each[...] = 113
        else:
            each.clear()


@pytest.fixture
def dataset(tmp_path, client):
    entries = [rectangle(1, 1, 7, 8), rectangle(3, 2, 9, 6, category_id=2, iscrowd=1)]
    for entry in entries:
        entry |= {"keypoints": [4, 3, 2], "score": 0.5, "attributes": {"tags": ["a"]}}
    source = document(((9, 12), entries), ((9, 12), entries[:1]))
    source["images"][0]["tags"] = source["categories"][0]["tags"] = ["a"]
    arrays = [np.full((9, 12, 3), shade, np.uint8) for shade in (40, 90)]
    return make_store(tmp_path, client, source, arrays, {"targets.rois": "jitter"})


@pytest.mark.parametrize(
    "step", [lambda t: t.select([0, 1]), lambda t: t.crop(0, 0, 12, 7), lambda t: t.mirror()]
)
def test_samples_that_are_made_from_one_share_no_edits(dataset, step):
    sample = dataset[0]
    attributes(sample)
    whole = transformable(sample)
    expected = snapshot([sample, step(whole)])
    for name in attributes(whole):
        if name not in ("stored", "spans"):  # These are the source's, and the kernels'.
            spoil(getattr(step(whole), name))
            assert snapshot([sample, step(whole)]) == expected, name


def test_every_public_value_is_the_callers_own(dataset):
    transform = Compose([Mirror(1), Normalise(mean=(1, 2, 3))])

    def everything(ds):
        sample = ds.by_id(2)
        prediction = {"masks": sample.masks, "labels": sample.labels, "scores": [1]}
        return attributes(ds) | {
            "samples": [sample, *ds[:], *ds.read([0], "semantic"), transform(ds[0])],
            "forms": [sample.boxes_as(), sample.polygons_as()],
            "targets": [sample.mask_targets(sample.boxes, [0]), ds.dense_mask_targets([sample])],
            "coco": [ds.to_coco(), ds.to_coco_results([prediction], [sample])],
            "weights": ds.class_weights(),
        }

    expected = snapshot(everything(workflow.open(dataset.location)))
    assert expected["problems"] and expected["settings"]["targets.mask_size"]
    for name in expected:
        spoil(everything(dataset)[name])
        assert snapshot(everything(dataset)) == expected, name
    assert snapshot(everything(pickle.loads(pickle.dumps(dataset)))) == expected


@pytest.fixture(scope="module")
def long(tmp_path_factory, client):
    folder = tmp_path_factory.mktemp("long")
    invalid = (2, 2), [rectangle(0, 0, 2, 2), rectangle(0, 0, 2, 2, category_id=-1)]
    source = document(*[invalid] * LONG, categories=range(1, LONG + 1))
    (folder / "annotations.json").write_text(json.dumps(source))
    config = {"objects.invalid": "skip", "targets.rois": "none"}
    workflow.run(folder / "annotations.json", folder / "store", config=config, client=client)
    return folder / "store"


def test_lists_are_shuffled_sorted_and_saved_as_any_other(long):
    dataset = workflow.open(long)
    ids = dataset.image_ids
    random.Random(0).shuffle(ids)
    assert ids != dataset.image_ids == sorted(ids)
    assert [dataset.by_id(id_).image_id for id_ in ids[:9]] == ids[:9]
    assert yaml.safe_dump(dataset.file_names).startswith("- 1.png\n- 2.png\n")
    heapq.heapify(dataset.file_names)
    assert dataset.file_names == [f"{id_}.png" for id_ in sorted(ids)]


@pytest.mark.parametrize("name", ["image_ids", "file_names", "classes", "category_ids", "problems"])
def test_a_loop_of_look_ups_copies_nothing(long, name):
    dataset = workflow.open(long)
    expected = getattr(dataset, name)

    def peak_of_a_loop():
        tracemalloc.start()
        for index in range(1, 30):
            held = getattr(dataset, name)
            assert getattr(dataset, name)[index] == held[index] == expected[index]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    # A copy takes at least 8 bytes an entry. The cluster's threads allocate too, now and then.
    assert min(peak_of_a_loop() for _ in range(5)) < LONG


def in_a_loop(original):
    copies = Copies()
    for _ in range(50):
        copies.of(original)
    return copies


@pytest.mark.parametrize("original", [list(range(LONG, 0, -1)), dict.fromkeys(range(LONG), 0)])
def test_no_method_of_a_reused_copy_reaches_another(original):
    copies, edited = in_a_loop(original), set()
    for name in set(dir(type(original))) - {"__class__", "__new__"}:
        for arguments in [(), (1,), (-1,), (1, 2), ([(1, 2)],)]:
            earlier, given = copies.of(original), copies.of(original)
            try:
                getattr(given, name)(*arguments)
            except (TypeError, ValueError, LookupError, AttributeError):
                continue
            edited |= {name} if given != original else set()
            del given
            assert [earlier, *(copies.of(original) for _ in range(4))] == [original] * 5, name
    assert {"__setitem__", "pop", "clear"} < edited


@pytest.mark.parametrize(
    "edit",
    [
        random.shuffle,
        np.random.default_rng(0).shuffle,
        heapq.heappop,
        lambda given: operator.setitem(given, slice(2), [0, 0]),
    ],
)
def test_libraries_edit_a_reused_copy(edit):
    original = list(range(LONG))
    copies = in_a_loop(original)
    edit(copies.of(original))
    assert copies.of(original) == original == json.loads(json.dumps(copies.of(original)))
    for duplicate in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        assert type(duplicate(copies.of(original))) is list
