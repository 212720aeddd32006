import errno
import json
import os

import numpy as np
import pytest
import zarr
import zstandard
from documents import clean, random_document
from numpy.testing import assert_array_equal
from oracles import CASES

import workflow
from workflow import InputError, StoreError
from workflow.store.shards import Chunks
from workflow.store.writer import StoreWriter
from workflow.tasks import driver

pytestmark = pytest.mark.slow

CLEAN = CASES / "clean.json"
BROKEN = CASES / "stop" / "rle_too_long.json"


def snapshot(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture
def run(client, store):
    return lambda source=CLEAN, **options: workflow.run(source, store, client=client, **options)


def test_a_finished_store_is_left_alone(run, store, save):
    assert run().written
    before = snapshot(store)
    assert "nothing was done" in str(run())
    with pytest.raises(StoreError, match=r'masks.overlap = "smallest", not "last".*--overwrite'):
        run(config={"masks.overlap": "last"})
    with pytest.raises(StoreError, match="other input files"):
        run(save(clean() | {"info": 1}))
    assert snapshot(store) == before


def test_overwrite_always_rebuilds_and_keeps_the_users_files(run, store):
    run()
    (store / "masks" / "semantic" / "c.0.0.0.0").write_bytes(b"damaged")
    (store / "images" / "photo.jpg").write_bytes(b"mine")
    assert run(overwrite=True).written
    assert workflow.open(store)[0].semantic.any()
    run(config={"masks.instance": False, "targets.rois": "none"}, overwrite=True)
    assert not (store / "rois").exists()
    assert (store / "images" / "photo.jpg").read_bytes() == b"mine"


@pytest.mark.parametrize("source", [BROKEN, CASES / "stop" / "all_crowd.json", CASES / "absent"])
def test_overwrite_with_bad_input_loses_nothing(run, store, source):
    run()
    before = snapshot(store)
    with pytest.raises(InputError):
        run(source, overwrite=True)
    assert snapshot(store) == before


@pytest.mark.parametrize("name", ["notes.txt", "zarr.json", "_workflow/notes.txt"])
def test_a_foreign_folder_is_never_replaced(run, store, name):
    (store / name).parent.mkdir(parents=True)
    (store / name).write_text("{}")
    before = snapshot(store)
    with pytest.raises(StoreError, match="not a mask-workflow store"):
        run(overwrite=True)
    assert snapshot(store) == before
    with pytest.raises(StoreError, match="no mask-workflow store"):
        workflow.open(store)


def test_bad_input_does_not_block_the_corrected_run(run, store, save):
    source = random_document(11, images=200)
    config = {"store.partition_size": 4, "objects.unusual": "allow"}
    last = {"image_id": 150, "category_id": 7, "segmentation": [[1, 2, 3]]}
    with pytest.raises(InputError):
        run(save(source | {"annotations": [*source["annotations"], last]}), config=config)
    with pytest.raises(StoreError):
        workflow.open(store)
    assert run(save(source), config=config).images == 200


def test_an_interrupted_run_does_not_open_and_continues(run, store, monkeypatch, build):
    config = {"store.partition_size": 1}
    link = os.link

    def full_disk(staged, final):
        if str(final).endswith("c.2.0.0.0"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        link(staged, final)

    with monkeypatch.context() as patch:
        patch.setattr(os, "link", full_disk)
        with pytest.raises(StoreError, match="Free some space"):
            run(config=config)
    with pytest.raises(StoreError, match="unfinished"):
        workflow.open(store)
    with pytest.raises(FileNotFoundError):
        zarr.open(store, mode="r")
    written = snapshot(store / "masks")
    run(config=config)
    assert written and written.items() <= snapshot(store / "masks").items()
    for sample, expected in zip(workflow.open(store), build(CLEAN), strict=True):
        assert_array_equal(sample.semantic, expected.semantic)


def failing(number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    return refuse


@pytest.mark.parametrize("number", [errno.EPERM, errno.EINVAL, errno.ENOTSUP])
def test_a_file_system_without_hard_links(run, store, monkeypatch, build, number):
    expected = build(CLEAN)
    monkeypatch.setattr(os, "link", failing(number))
    run()
    assert workflow.verify(store) == []
    assert_array_equal(workflow.open(store)[0].semantic, expected[0].semantic)


@pytest.mark.parametrize("renames_files", [False, True])
def test_a_mounted_bucket_is_refused_before_any_work(run, store, build, monkeypatch, renames_files):
    def rename(source, target, original=os.rename):
        can = renames_files and os.path.isfile(source)
        (original if can else failing(errno.ENOSYS))(source, target)

    other = build(CLEAN).path
    monkeypatch.setattr(os, "link", failing(errno.ENOSYS))
    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(driver, "render", None)
    with pytest.raises(StoreError, match=r"cannot rename.*give the bucket's URL"):
        run()
    with pytest.raises(workflow.WorkflowError, match=r"cannot rename.*local disk"):
        workflow.export(other, store, "png")
    assert not store.exists()
    assert not any(store.parent.glob(".*"))


@pytest.mark.parametrize("key", ["masks/semantic/c.0.0.0.0", "objects/boxes/c.0.0.0"])
def test_damage_never_reads_as_data(run, store, key):
    run()
    path = store / key
    original = path.read_bytes()
    flips = [
        original[:at] + bytes([original[at] ^ 4]) + original[at + 1 :]
        for at in range(len(original))
    ]
    for content in [*flips, original[:-1], original + b"0", b"", None]:
        path.unlink() if content is None else path.write_bytes(content)
        with pytest.raises(StoreError, match=f"{key} is damaged"):
            [(sample.semantic, sample.boxes) for sample in workflow.open(store)]


def test_an_open_dataset_notices_another_job(run, store):
    run()
    dataset = workflow.open(store)
    expected = dataset[0].semantic
    os.utime(store / "masks" / "semantic" / "c.0.0.0.0", (1, 1))
    assert_array_equal(dataset[0].semantic, expected)
    run(config={"masks.labels": "id"}, overwrite=True)
    with pytest.raises(StoreError, match="Open it again"):
        _ = dataset[0].semantic


def test_a_newer_format_is_refused(run, store):
    run()
    root = json.loads((store / "zarr.json").read_bytes())
    root["attributes"]["mask_workflow"]["format_version"] += 1
    (store / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(StoreError, match="Upgrade mask-workflow"):
        workflow.open(store)


def test_a_late_task_cannot_touch_a_newer_store(run, store, late_task, monkeypatch):
    def render(*arguments, original=driver.render):
        with pytest.raises(StoreError, match="no other run may replace"):
            late_task()
        assert not any(store.glob("*/*/c.*"))
        return original(*arguments)

    run()
    monkeypatch.setattr(driver, "render", render)
    assert run(config={"masks.labels": "id"}, overwrite=True).written


def test_a_run_whose_twin_finishes_first_succeeds(run, store, monkeypatch):
    def render(cluster, writer, *rest, original=driver.render):
        monkeypatch.undo()
        run()
        (store / "_workflow/records/0.json").rename(store / "away")
        try:
            return original(cluster, writer, *rest)
        finally:
            (store / "away").rename(store / "_workflow/records/0.json")

    monkeypatch.setattr(driver, "render", render)
    assert run().images == len(clean()["images"])
    assert workflow.verify(store) == []


def test_an_attempt_that_encodes_differently_is_described_by_the_record(run, store, monkeypatch):
    def write_shards(writer, shards, original=StoreWriter.write_shards):
        heights = np.array([image["height"] for image in clean()["images"]], "<i4")
        frame = zstandard.ZstdCompressor(write_checksum=True).compress(heights.tobytes())
        # Its twin got there first, with a longer frame.
        twin = original(writer, [("images/height", Chunks("c.0", [frame], np.arange(1)))])
        shards = list(shards)
        assert [frame] != dict(shards)["images/height"].frames
        written = original(writer, shards)
        assert twin.items() <= written.items()
        return written

    monkeypatch.setattr(StoreWriter, "write_shards", write_shards)
    run()
    assert workflow.verify(store) == []
    assert workflow.open(store)[0].height == clean()["images"][0]["height"]


def test_a_shard_lost_between_two_runs_is_written_again(run, store):
    run(config={"store.partition_size": 1})
    (store / "zarr.json").unlink()
    (store / "masks/semantic/c.1.0.0.0").unlink()
    assert run(config={"store.partition_size": 1}).devices == {"CPU": 1}
    assert workflow.verify(store) == []


def test_partitions_of_another_release_are_not_mixed_in(run, store, monkeypatch):
    run()
    (store / "zarr.json").unlink()
    monkeypatch.setattr("workflow.tasks.plan._LARGEST_PARTITION", 1)
    with pytest.raises(StoreError, match=r"another layout.*--overwrite"):
        run()


def test_a_driver_that_was_superseded_removes_nothing(run, store, monkeypatch):
    def wake_up_late(writer, *rest, original=StoreWriter.records):
        monkeypatch.undo()
        run(config={"masks.labels": "id"}, overwrite=True)
        newer.update(snapshot(store))
        return original(writer, *rest)

    newer = {}
    monkeypatch.setattr(StoreWriter, "records", wake_up_late)
    with pytest.raises(StoreError, match="no other run may replace"):
        run()
    assert newer and snapshot(store) == newer


def test_a_copy_that_was_cut_short_is_noticed_and_completed(run, store):
    run()
    shard = store / "masks/semantic/c.0.0.0.0"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:10])
    with pytest.raises(StoreError, match=r"cut short.*--repair"):
        run()
    (store / "zarr.json").unlink()
    (store / "_workflow/records/0.json").unlink()
    run()
    assert shard.read_bytes() == whole


@pytest.mark.parametrize(
    "key", ["masks/zarr.json", "masks/semantic/zarr.json", "_workflow/job.json"]
)
def test_damaged_metadata_is_found_and_restored(run, store, key):
    run()
    whole = (store / key).read_bytes()
    altered = whole.replace(b'"."', b'"/"')
    (store / key).unlink() if altered == whole else (store / key).write_bytes(altered)
    assert [list(damage.files) for damage in workflow.verify(store, repair=True)] == [[key]]
    run()
    assert (store / key).read_bytes() == whole


def test_tasks_in_flight_leave_nothing_when_bad_input_ends_a_run(
    run, store, late_task, monkeypatch
):
    def discard(writer, partitions, original=StoreWriter.discard):
        original(writer, partitions)
        if partitions is None:
            with pytest.raises(StoreError):
                late_task()

    monkeypatch.setattr(StoreWriter, "discard", discard)
    with pytest.raises(InputError):
        run(CASES / "stop" / "all_crowd.json")
    assert not store.exists()
