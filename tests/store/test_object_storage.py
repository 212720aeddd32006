"""Stores on S3, as moto's server on loopback gives it, and behind a web server of the test's."""

import multiprocessing
import pickle
import uuid

import pytest
import zarr
from documents import document, random_document, rectangle
from numpy.testing import assert_array_equal
from oracles import CASES
from rig import Rig, s3_environment
from soak import Soak

import workflow
from workflow import InputError, StoreError
from workflow.io.destinations.bucket_destination import BucketDestination
from workflow.tasks import driver

pytestmark = pytest.mark.slow

CLEAN = CASES / "clean.json"
SMALL = {"targets.rois": "none"}
BY_ID = SMALL | {"masks.labels": "id"}


@pytest.fixture
def run(client, url):
    def run(source=CLEAN, config=SMALL, **options):
        return workflow.run(source, url, config=config, client=client, **options)

    return run


def assert_same_masks(dataset, expected):
    for sample, other in zip(dataset, expected, strict=True):
        assert_array_equal(sample.semantic, other.semantic)
        assert_array_equal(sample.labels, other.labels)


def test_s3_holds_the_local_bytes_and_no_credentials(run, url, s3, build, cli):
    local = build(CLEAN)
    assert run(config=None, storage_options={"key": "given-id", "secret": "given-secret"}).written
    stored = {key.split("out.zarr/")[1]: value for key, value in s3.cat(s3.find(url)).items()}
    files = [file for file in local.path.rglob("*") if file.is_file()]
    assert stored == {file.relative_to(local.path).as_posix(): file.read_bytes() for file in files}
    assert_same_masks(pickle.loads(pickle.dumps(workflow.open(url))), local)
    first = local[0]
    stock = zarr.open(url, mode="r")["masks/semantic"][0, : first.height, : first.width]
    assert_array_equal(stock, first.semantic)
    assert "nothing was done" in cli("run", CLEAN, "-o", url).stderr
    assert "masks.labels" in cli("run", CLEAN, "-o", url, "--set", "masks.labels=id").stderr
    assert cli("verify", url, "--against", CLEAN).exit_code == 0


def test_damage_on_s3_raises_and_is_repaired(run, url, s3, build):
    config = SMALL | {"store.partition_size": 2}
    run(config=config)
    s3.rm_file(f"{url}/masks/semantic/c.1.0.0.0")
    with pytest.raises(StoreError, match="damaged"):
        _ = workflow.open(url)[2].semantic
    assert [damage.partition for damage in workflow.verify(url, repair=True)] == [1]
    with pytest.raises(StoreError, match="unfinished"):
        workflow.open(url)
    assert sum(run(config=config).devices.values()) <= 2
    assert_same_masks(workflow.open(url), build(CLEAN))


def test_others_objects_are_never_replaced(run, url, s3):
    s3.pipe_file(f"{url}/notes.txt", b"mine")
    with pytest.raises(StoreError, match="not a mask-workflow store"):
        run(overwrite=True)
    s3.rm_file(f"{url}/notes.txt")
    s3.pipe_file(url, b"a file, and not a folder")
    with pytest.raises(StoreError, match="not a mask-workflow store"):
        run(overwrite=True)
    s3.rm_file(url)
    s3.pipe_file(f"{url}.old/notes.txt", b"a neighbour")
    s3.call_s3("put_object", Bucket=url.split("/")[2], Key="sets/out.zarr/")  # a console's folder
    assert run().written


def test_a_missing_bucket_is_not_made(s3, client):
    with pytest.raises(StoreError, match="bucket does not exist"):
        workflow.run(CLEAN, "s3://mistyped/out.zarr", client=client)
    assert not s3.exists("mistyped")


def test_a_server_without_conditional_writes_is_refused(run, url, s3, monkeypatch):
    original = type(s3)._pipe_file

    async def careless(system, path, data, mode):
        return await original(system, path, data)

    monkeypatch.setattr(type(s3), "_pipe_file", careless)
    with pytest.raises(StoreError, match="ignores conditional writes"):
        run()
    assert s3.find(url) == []


def test_a_late_task_on_s3_is_detected_and_undone(run, url, build, late_task, monkeypatch):
    def render(*arguments, original=driver.render):
        with pytest.raises(StoreError, match="no other run may replace"):
            late_task()
        with monkeypatch.context() as patch:  # It saw its permit, and then stalled.
            patch.setattr(BucketDestination, "_require_permit", lambda _: None)
            patch.setattr("workflow.store.writer.record_key", lambda _: record)
            late_task()
        return original(*arguments)

    run()
    opened = workflow.open(url)
    _ = opened[0].semantic
    expected = build(CLEAN, BY_ID | {"masks.overlap": "last"})
    monkeypatch.setattr(driver, "render", render)
    for record in ("_workflow/records/0.json", "_workflow/never"):  # noqa: B007
        run(config=BY_ID | {"masks.overlap": "last"}, overwrite=True)
        assert_same_masks(workflow.open(url), expected)
    assert workflow.verify(url) == []
    with pytest.raises(StoreError, match="Open it again"):
        _ = opened[0].semantic


def test_bad_input_on_s3_does_not_block_the_corrected_run(run, url, s3):
    with pytest.raises(InputError):
        run(CASES / "stop" / "rle_too_long.json")
    s3.pipe_file(f"{url}/masks/semantic/c.7.0.0.0", b"from a task that was still running")
    for key in ("zarr.json", "images/rgb/c.7.0"):
        s3.pipe_file(f"{url}/{key}", b"somebody else's")
        with pytest.raises(StoreError, match="not a mask-workflow store"):
            run()
        s3.rm_file(f"{url}/{key}")
    assert run().written
    assert not s3.exists(f"{url}/masks/semantic/c.7.0.0.0")


def test_faults_of_a_real_cluster_on_s3(url, endpoint, save, tmp_path):
    settings = ["store.partition_size=2", "objects.unusual=allow", "targets.rois=none"]
    command = [save(random_document(44, images=24)), *(f"--set={each}" for each in settings)]
    with Rig(tmp_path, s3_environment(endpoint)) as rig:
        assert Soak(rig, command, seed=3).job(url, ["duplicate", "worker", "driver"])
        assert not any("dummy-secret" in each.log.read_text() for each in rig.processes)


def test_memory_and_file_urls_are_written_to(client, build, tmp_path):
    for url in (f"memory://{uuid.uuid4().hex}/out", f"file://{tmp_path}/out"):
        workflow.run(CLEAN, url, client=client)
        assert_same_masks(workflow.open(url), build(CLEAN))


def test_a_batch_is_fetched_together_and_each_range_once(web, build):
    local = build(random_document(45, images=32))
    dataset = workflow.open(f"{web.url}/{local.path.name}")
    web.delay = 0.1
    samples = dataset.read(range(32), "semantic", "labels")
    assert web.most >= 16
    assert sum("objects/labels" in path for path in web.asked) == 2  # its index, and its chunk
    web.asked.clear()
    assert_same_masks(samples, local)
    assert web.asked == []


def test_passing_errors_are_retried_and_lasting_ones_hide_credentials(web, build, client):
    local = build(CLEAN)
    url = f"{web.url.replace('//', '//reader:hunter2@')}/{local.path.name}?sig=t0ps3cret"
    dataset = workflow.open(url)
    web.failures += [503, 429, 500]
    assert_same_masks(dataset, local)
    assert all(path.endswith("?sig=t0ps3cret") for path in web.asked)
    attempts = {
        "403": lambda: (web.failures.append(403), dataset[0].instance),
        "byte ranges": lambda: (setattr(web, "serves_ranges", False), dataset[1].instance),
        "no mask-workflow store": lambda: workflow.open(url.replace(".zarr", "")),
        "reading only": lambda: workflow.run(CLEAN, url, client=client),
    }
    for message, attempt in attempts.items():
        with pytest.raises(StoreError, match=message) as caught:
            attempt()
        told = str(caught.getrepr(funcargs=False, style="line")) + str(caught.value.__context__)
        assert "hunter2" not in told
        assert "t0ps3cret" not in told
    with_images = build(CLEAN, images=url)
    assert not any(b"hunter2" in f.read_bytes() for f in with_images.path.rglob("*.json"))


def test_a_question_mark_in_a_key_is_part_of_its_name(url, client):
    store, images = url.replace("out", "why?"), url.replace("out.zarr", "who?")
    workflow.run(CLEAN, store, images, SMALL, client)
    dataset = workflow.open(store)
    assert (dataset.location, dataset.image_folders) == (store, [images])
    with pytest.raises(StoreError, match=r"why\?\.zarr2: there is no"):
        workflow.open(f"{store}2")


def test_the_disk_cache_is_used_and_never_trusted(web, build, tmp_path, client):
    local, cache = build(CLEAN), tmp_path / "cache"
    url = f"{web.url}/{local.path.name}"
    assert_same_masks(workflow.open(url, cache=cache), local)
    web.asked.clear()
    assert_same_masks(workflow.open(url, cache=cache), local)
    assert not any("/c." in path for path in web.asked)
    for entry in cache.glob("*/*"):
        entry.write_bytes(entry.read_bytes()[1:])
    assert_same_masks(workflow.open(url, cache=cache), local)
    workflow.run(CLEAN, local.path, config=BY_ID, client=client, overwrite=True)
    assert_same_masks(workflow.open(url, cache=cache), workflow.open(local.path))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_after_its_parent(run, url):
    run()
    dataset = workflow.open(url)
    expected = dataset[0].semantic
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_array_equal(dataset[0].semantic, expected)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_views_statistics_and_tracing_damage_fetch_whole_shards(web, build, tmp_path):
    source = document(*[((8, 8), [rectangle(0, 0, 4, 4)])] * 600)
    store = build(source, {"store.partition_size": 600}).path
    assert workflow.open(f"{web.url}/{store.name}")[::10].statistics.pixels[1] == 60 * 16
    assert sum("masks/semantic" in each for each in web.asked) == 2
    [shard] = (store / "masks/semantic").glob("c.*")
    shard.write_bytes(b"x" + shard.read_bytes()[1:])
    web.asked.clear()
    [damage] = workflow.verify(f"{web.url}/{store.name}")
    assert damage.images == [0]
    assert sum("masks/" in each for each in web.asked) < 20


def test_a_prefix_without_the_images_is_noted(url, s3, save, client):
    source, folder = save(document(((8, 8), []))), url.replace("out.zarr", "images")
    summary = workflow.run(source, url, folder, client=client)
    assert f"no image was found, such as {folder}/" in str(summary)
    s3.pipe(f"{folder}/{workflow.open(url).file_names[0]}", b"")
    assert "no image" not in str(workflow.run(source, url, folder, client=client, overwrite=True))
