"""A reader's work and memory for each image do not grow with the store."""

import gc
import json
import pickle
import shutil
import tracemalloc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from documents import compressed_rle, document, rectangle
from forgeries import forge, frames_of
from numpy.testing import assert_array_equal

import workflow
from workflow import StoreError, training
from workflow.io.local import LocalFileSystem
from workflow.store import memory_cache
from workflow.store.memory_cache import CompactList, compact_rows

IMAGES, OBJECTS = 3000, 4


def box_of(index, number):
    return [index % 7, number, 9 + index % 11, 6 + number + index % 5]


@pytest.fixture(scope="module")
def store(tmp_path_factory, client):
    """One that outgrows the cache would take too long to make, so tests shrink the cache."""
    folder = tmp_path_factory.mktemp("scale")
    scenes = [
        ((16, 24), [rectangle(*box_of(index, n), category_id=1 + n % 3) for n in range(OBJECTS)])
        for index in range(IMAGES)
    ]
    (folder / "in.json").write_text(json.dumps(document(*scenes)))
    config = {"objects.unusual": "allow", "store.partition_size": 1000}
    workflow.run(folder / "in.json", folder / "store", config=config, client=client)
    return folder / "store"


@pytest.fixture
def small_cache(monkeypatch):
    monkeypatch.setattr(memory_cache, "CACHE_BYTES", 250_000)


@pytest.fixture
def reads(monkeypatch):
    """The array and the size of each range that is read from a local file."""
    found = []

    def read_range(system, path, start, size, stamped, original=LocalFileSystem.read_range):
        found.append(("/".join(path.split("/")[-3:-1]), size))
        return original(system, path, start, size, stamped)

    monkeypatch.setattr(LocalFileSystem, "read_range", read_range)
    return found


def check(sample):
    index = sample.index
    boxes = [box_of(index, number) for number in range(OBJECTS)]
    assert (sample.image_id, sample.file_name) == (index + 1, f"{index + 1}.png")
    assert (sample.boxes.tolist(), sample.labels.tolist()) == (boxes, [1, 2, 3, 1])
    assert (sample.labels.dtype, sample.is_crowd.dtype) == (np.int64, np.bool_)
    assert sample.is_crowd.flags.writeable and not sample.is_crowd.any()
    assert sample.spans.measure()[1].tolist() == boxes
    assert sample.rois.mask_targets.shape == (OBJECTS, 28, 28)
    assert sample.semantic.any()


def shuffled(count):
    return np.random.default_rng(count).integers(IMAGES, size=count).tolist()


def kept_by(work):
    """The bytes that it leaves allocated, without those of the cluster's threads."""
    tracemalloc.start(40)
    try:
        work()
        gc.collect()
        ours = tracemalloc.Filter(True, __file__, all_frames=True)
        return sum(each.size for each in tracemalloc.take_snapshot().filter_traces([ours]).traces)
    finally:
        tracemalloc.stop()


def test_large_columns_do_not_push_small_ones_out_of_the_cache(store, small_cache, reads):
    dataset = workflow.open(store)
    for index in shuffled(300):
        check(dataset[index])
    reads.clear()
    for index in shuffled(400):
        check(dataset[index])
    counts = Counter(path for path, _ in reads)
    assert counts.pop("masks/semantic") == 400
    assert counts.pop("rois/mask_targets") < 1.2 * 400
    assert set(counts) == {"objects/boxes", "objects/rle", "objects/rle_offsets"}
    assert max(counts.values()) < 1.1 * 400
    assert max(size for path, size in reads if path in counts) < 8300


def test_reading_in_order_reads_each_chunk_once(store, small_cache, reads):
    for sample in workflow.open(store)[:1000]:
        assert len(sample.rois.mask_targets) == OBJECTS
    chunks = len(frames_of(store, "rois/mask_targets/c.0.0.0.0"))
    assert Counter(path for path, _ in reads)["rois/mask_targets"] == 1 + chunks


@pytest.mark.parametrize("limit", [400_000, 1_000_000])
def test_memory_stays_within_the_cache(store, monkeypatch, limit):
    check(workflow.open(store)[0])
    monkeypatch.setattr(memory_cache, "CACHE_BYTES", limit)
    dataset = workflow.open(store)
    kept = kept_by(lambda: [check(dataset[index]) for index in shuffled(150)])
    assert limit / 2 < kept < limit + 100_000


def test_an_entry_that_is_larger_than_the_cache_is_kept_until_the_next(store, monkeypatch, reads):
    monkeypatch.setattr(memory_cache, "CACHE_BYTES", 10)
    samples = list(workflow.open(store)[:20])
    reads.clear()
    assert [sample.image_id for sample in samples] == list(range(1, 21))
    assert len(reads) == 2


def test_threads_share_a_cache_that_is_too_small(store, monkeypatch):
    monkeypatch.setattr(memory_cache, "CACHE_BYTES", 30_000)
    dataset = workflow.open(store)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, map(dataset.__getitem__, shuffled(300))))


def test_a_remote_reader_fetches_neighbouring_chunks_together(store, web, tmp_path):
    shutil.copytree(store, tmp_path / "store")
    for sample in workflow.open(f"{web.url}/store")[:1000]:
        assert sample.boxes.tolist()[0] == box_of(sample.index, 0)
    assert len(frames_of(store, "objects/boxes/c.0.0.0")) == 8
    assert sum("objects/boxes" in path for path in web.asked) == 1 + 2


@pytest.mark.parametrize("slot", [0, 1, 3, 7])
@pytest.mark.parametrize("is_absent", [False, True])
def test_each_of_the_chunks_fetched_together_is_checked(store, web, tmp_path, slot, is_absent):
    shutil.copytree(store, copy := tmp_path / "store")
    frames = frames_of(copy, key := "objects/boxes/c.0.0.0")
    if is_absent:
        forge(copy, key, {each: frames[each] for each in frames if each != slot})
    else:
        shard = bytearray((copy / key).read_bytes())
        shard[sum(len(frames[each]) + 4 for each in range(slot)) + 20] ^= 1
        (copy / key).write_bytes(shard)
    for location in (copy, f"{web.url}/store"):
        with pytest.raises(StoreError, match=f"{key} is damaged"):
            _ = workflow.open(location, cache=tmp_path / "cache")[slot * 512 // OBJECTS].boxes


def test_an_image_with_much_rle_text_is_read_in_large_ranges(build, reads):
    noise = np.random.default_rng(0).random((400, 400)) < 0.5
    dataset = build(document(((400, 400), [{"segmentation": compressed_rle(noise)}])))
    assert_array_equal(dataset[0].masks, [noise])
    assert len(frames_of(dataset.path, "objects/rle/c.0.0")) == 10
    assert Counter(path for path, _ in reads)["objects/rle"] == 1 + 3


def test_batches_from_a_worker_share_their_reader(store, reads):
    dataset, collate = workflow.open(store), training.TransformAndCollate(training.Mirror(), list)
    sent = [pickle.dumps(collate([dataset[index]])) for index in range(20)]
    reads.clear()
    assert all(pickle.loads(batch)[0].is_crowd.size == OBJECTS for batch in sent)
    assert [path for path, _ in reads] == ["objects/is_crowd"] * 2


def test_a_reader_is_freed_without_the_garbage_collector(store):
    gc.disable()
    try:
        check((dataset := workflow.open(store))[0])
        sent, memory = pickle.dumps(dataset), weakref.ref(dataset.reader.memory)
        del dataset
        assert memory() is None
    finally:
        gc.enable()
    check(pickle.loads(sent)[5])


def test_by_id_and_file_names_keep_no_object_for_each_image(store):
    def look_up(dataset):
        assert [dataset.by_id(str(each)).file_name for each in (1, 1500, 3000)] == [
            "1.png", "1500.png", "3000.png"
        ]  # fmt: skip

    # The least of several, since first uses allocate too.
    datasets = [workflow.open(store) for _ in range(5)]
    kept = min(kept_by(partial(look_up, dataset)) for dataset in datasets)
    assert kept < 30 * IMAGES + 20_000


@pytest.mark.parametrize(
    "items",
    [
        [], [0, 65_535], [65_536, 1], [-1, 2**40], [2**63, 1], [1, 2.5], [7.0], [1, None], [None],
        ["", "é", "😀\0", ""], ["a", 1], [1, "a"],
    ],
)  # fmt: skip
def test_a_compact_list_gives_back_the_same_values(items):
    compact = CompactList(items.copy())
    assert repr([compact[index] for index in range(len(items))]) == repr(items)
    assert repr(compact.part(1, 9)) == repr(items[1:9])


@pytest.mark.parametrize(
    "values",
    [[5, 5], [0, 255], [0, 256], [-1, 127], [-1, 128], [-129, 0], [0, 2**62], [-1, 2**31]],
)
def test_compact_rows_keep_their_values(values):
    assert compact_rows(np.array(values))[0].tolist() == values
