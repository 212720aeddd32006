"""A shard's content and its place are both checked, and stores of format 1 still open."""

import json
import shutil

import numpy as np
import pytest
from cutting import cut_finely
from documents import document, rectangle
from forgeries import forge, forge_values
from numpy.testing import assert_allclose, assert_array_equal
from oracles import CASES, GOLDEN

import workflow
from workflow import StoreError

ONE_EACH = {"store.partition_size": 1}


def squares(*categories):
    return document(*(((20, 20), [rectangle(2, 2, 9, 9, category_id=each)]) for each in categories))


def swap(one, other):
    first, second = one.read_bytes(), other.read_bytes()
    assert len(first) == len(second)
    one.write_bytes(second)
    other.write_bytes(first)


@pytest.mark.parametrize("with_records", [False, True])
@pytest.mark.parametrize(
    ("key", "attribute"),
    [("masks/semantic/c.{}.0.0.0", "semantic"), ("objects/labels/c.{}.0", "labels")],
)
def test_swapped_shards_are_damage(build, key, attribute, with_records):
    store = build(squares(1, 2), ONE_EACH).path
    keys = [key.format(partition) for partition in range(2)]
    swap(*(store / each for each in keys))
    if with_records:
        paths = [store / f"_workflow/records/{partition}.json" for partition in range(2)]
        one, other = records = [json.loads(path.read_bytes()) for path in paths]
        one["shards"][keys[0]], other["shards"][keys[1]] = (
            other["shards"][keys[1]],
            one["shards"][keys[0]],
        )
        for path, record in zip(paths, records, strict=True):
            path.write_text(json.dumps(record))
    assert [list(damage.files) for damage in workflow.verify(store)] == [[each] for each in keys]
    for sample in workflow.open(store):
        with pytest.raises(StoreError, match="belongs elsewhere"):
            getattr(sample, attribute)


def test_another_stores_shard_is_damage(build):
    ours, theirs = (build(squares(category)).path for category in (1, 2))
    swap(ours / "masks/semantic/c.0.0.0.0", theirs / "masks/semantic/c.0.0.0.0")
    assert len(workflow.verify(ours)) == 1
    with pytest.raises(StoreError, match="damaged"):
        _ = workflow.open(ours)[0].semantic


def test_swapped_chunks_of_one_shard_are_damage(build, web, tmp_path):
    dataset = build(squares(1, 2))
    path = dataset.path / "masks/semantic/c.0.0.0.0"
    shard, url = path.read_bytes(), f"{web.url}/{dataset.path.name}"
    (_, size), (_, other) = np.frombuffer(shard[-36:-4], "<u8").reshape(2, 2).tolist()
    assert size == other
    path.write_bytes(shard[size : 2 * size] + shard[:size] + shard[2 * size :])
    assert workflow.verify(dataset.path)[0].image_ids == [1, 2]
    for opened in (dataset, workflow.open(url, cache=tmp_path / "cache")):
        with pytest.raises(StoreError, match="not the one that was written there"):
            _ = opened[0].semantic
    with pytest.raises(StoreError, match="not the one that was written there"):
        workflow.export(dataset.path, tmp_path / "masks", "png")
    path.write_bytes(shard)
    assert workflow.open(url, cache=tmp_path / "cache")[0].semantic.max() == 1


def test_swapped_records_are_damage(build):
    store = build(squares(1, 2), ONE_EACH).path
    one, other = (store / f"_workflow/records/{partition}.json" for partition in range(2))
    one.write_bytes(other.read_bytes())
    assert [damage.partition for damage in workflow.verify(store)] == [0]
    with pytest.raises(StoreError, match="damaged"):
        _ = workflow.open(store)[0].semantic


def test_a_chunk_with_a_sound_checksum_and_no_frame_is_damage(build):
    store = build(squares(1)).path
    forge(store, "masks/semantic/c.0.0.0.0", {0: b"not a frame"})
    with pytest.raises(StoreError, match="not a zstd frame"):
        _ = workflow.open(store)[0].semantic


@pytest.mark.parametrize(("key", "value"), [("images/width/c.0", 3), ("objects/rle/c.0.0", 79)])
def test_a_stored_rle_that_does_not_fit_its_image_is_never_painted(build, key, value):
    store = build(squares(1)).path
    forge_values(store, key, lambda values: values.put(0, value))
    with pytest.raises(StoreError, match="a mask does not fit its image"):
        _ = workflow.open(store)[0].masks


@pytest.fixture(params=["small", "large"])
def _any_input_size(request, monkeypatch):
    """Format 1 identifies a large file by one SHA-256, and format 2 by its blocks'."""
    if request.param == "large":
        cut_finely(monkeypatch)


@pytest.mark.usefixtures("_any_input_size")
@pytest.mark.parametrize(
    ("name", "config"), [("store_format_1", {}), ("store_format_1_partitions", ONE_EACH)]
)
def test_a_store_of_format_1_opens_whole(build, tmp_path, client, cli, name, config):
    shutil.unpack_archive(GOLDEN / f"{name}.zip", store := tmp_path / "released")
    before = {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    assert workflow.verify(store) == []
    assert "swapped for another of the same size cannot be detected" in cli("verify", store).stderr
    assert not workflow.run(CASES / "clean.json", store, config=config, client=client).written
    assert {path: path.read_bytes() for path in store.rglob("*") if path.is_file()} == before
    released, current = workflow.open(store), build(CASES / "clean.json")
    assert (released.classes, released.problems) == (current.classes, current.problems)
    for sample, due in zip(released, current, strict=True):
        assert (sample.image_id, sample.file_name) == (due.image_id, due.file_name)
        for name in ("semantic", "instance", "masks", "boxes", "labels", "is_crowd", "is_stuff"):
            assert_array_equal(getattr(sample, name), getattr(due, name))
        for name in ("boxes", "matches", "labels", "box_targets", "mask_targets"):
            assert_allclose(getattr(sample.rois, name), getattr(due.rois, name), atol=1 / 254)


@pytest.mark.usefixtures("_any_input_size")
def test_a_damaged_store_of_format_1_is_repaired_into_format_2(build, tmp_path, client, cli):
    shutil.unpack_archive(GOLDEN / "store_format_1_partitions.zip", store := tmp_path / "released")
    shard = store / "masks/semantic/c.1.0.0.0"
    shard.write_bytes(b"?" + shard.read_bytes()[1:])
    assert [damage.image_ids for damage in workflow.verify(store, repair=True)] == [[2]]
    assert workflow.run(CASES / "clean.json", store, config=ONE_EACH, client=client).written
    assert cli("verify", store).stderr.endswith("is whole.\n")
    assert not workflow.run(CASES / "clean.json", store, config=ONE_EACH, client=client).written
    for sample, due in zip(workflow.open(store), build(CASES / "clean.json"), strict=True):
        assert_array_equal(sample.semantic, due.semantic)
