"""Workers read and index the input, wherever it is; the driver only plans."""

import gzip
import io
import json
import shutil
import tarfile
import tracemalloc
import zipfile
from collections import Counter

import fsspec
import numpy as np
import pytest
from cutting import cut_finely, stored_bytes
from distributed import Client
from documents import document, random_document, rectangle
from oracles import assert_same_values
from PIL import Image
from rig import Rig

import workflow
from workflow import ClusterError, InputError, StoreError
from workflow.annotations.index import indexing
from workflow.io.scratch import SCRATCH_FOLDER, Scratch
from workflow.tasks import driver, input_workers, inputs

pytestmark = pytest.mark.slow

CONFIG = {"store.partition_size": 4, "objects.unusual": "allow"}
SOURCE = random_document(21, images=12)


def assert_same(store, other):
    assert_same_values(store, other, but=["input/problems"])  # Those name their files.


def per_image(source=SOURCE):
    """A file for each image, by name."""
    return {
        f"set/{image['id']:02}.json": json.dumps(
            source
            | {
                "images": [image],
                "annotations": [e for e in source["annotations"] if e["image_id"] == image["id"]],
            }
        ).encode()
        for image in source["images"]
    }


def write_all(folder, files):
    for name, content in files.items():
        with fsspec.open(f"{folder}/{name}", "wb") as file:
            file.write(content)
    return folder


def write_tar(path, files, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    """A client of two worker processes."""
    with Rig(tmp_path_factory.mktemp("cluster")) as rig:
        rig.scheduler()
        rig.worker(), rig.worker()
        with Client(scheduler_file=str(rig.file), set_as_default=False) as client:
            client.wait_for_workers(2)
            yield client


@pytest.fixture
def indexed_here(monkeypatch):
    """Counts the spill files that this process makes."""
    calls = Counter()

    def counting(*arguments, original=indexing.pack):
        calls["spills"] += 1
        return original(*arguments)

    monkeypatch.setattr(indexing, "pack", counting)
    return calls


@pytest.fixture
def expected(build):
    return build(SOURCE, CONFIG).path


def one_file(kind, tmp_path):
    text, path = json.dumps(SOURCE).encode(), tmp_path / "a.json"
    if kind == "gzip":
        (path := tmp_path / "a.json.gz").write_bytes(gzip.compress(text))
    elif kind == "zip":
        with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("in/a.json", text)
        path = tmp_path / "a.zip" / "in" / "a.json"
    elif kind == "tar":
        path = write_tar(tmp_path / "a.tgz", {"a.json": text, "b.json": b""}, "w:gz") / "a.json"
    else:
        path.write_bytes(text.decode().encode(kind))
    return path


@pytest.mark.parametrize("kind", ["utf-8", "utf-16", "gzip", "zip", "tar"])
def test_workers_index_a_large_file(kind, remote, expected, indexed_here, tmp_path, monkeypatch):
    cut_finely(monkeypatch, 1024, 8192)
    path, store = one_file(kind, tmp_path), tmp_path / "out"
    indexed_here.clear()
    workflow.run(path, store, None, CONFIG, remote)
    assert not indexed_here
    assert not (store / SCRATCH_FOLDER).exists()
    assert_same(store, expected)
    workflow.run(path, tmp_path / "local", None, CONFIG)
    assert stored_bytes(store) == stored_bytes(tmp_path / "local")
    indexed_here.clear()
    assert not workflow.run(path, store, None, CONFIG).written
    assert not indexed_here


@pytest.mark.parametrize("kind", ["folder", "zip", "tar", "tars", "glob"])
def test_workers_index_small_files(kind, remote, expected, indexed_here, tmp_path, monkeypatch):
    cut_finely(monkeypatch, large=10**6, task=10**6, files_a_task=5)
    files, given = per_image(), tmp_path / "input"
    given.mkdir()
    if kind == "folder":
        write_all(given, files)
    elif kind == "zip":
        with zipfile.ZipFile(given := given / "a.zip", "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    else:  # As SA-1B's: gzipped but named .tar, in any order, among the images.
        parts = [list(files)] if kind == "tar" else [list(files)[:7], list(files)[7:]]
        for number, names in enumerate(parts):
            members = {name: files[name] for name in names[::-1]} | {"set/1.jpg": b"image"}
            write_tar(given / f"sa_{number}.tar", members, "w:gz")
        given = {"tar": given / "sa_0.tar", "tars": given, "glob": f"{given}/sa_*.tar"}[kind]
    indexed_here.clear()
    workflow.run(given, tmp_path / "out", None, CONFIG, remote)
    assert not indexed_here
    assert_same(tmp_path / "out", expected)


@pytest.mark.parametrize("is_large", [True, False])
def test_from_a_bucket_to_a_bucket(is_large, client, url, s3, expected, tmp_path, monkeypatch):
    files = {"a.json": json.dumps(SOURCE).encode()} if is_large else per_image()
    cut_finely(monkeypatch, 4096, 16384, large=10**6 * (not is_large))
    workflow.run(write_all(url.replace("out.zarr", "input"), files), url, None, CONFIG, client)
    assert not [key for key in s3.find(url) if SCRATCH_FOLDER in key]
    s3.get(f"{url}/", str(tmp_path / "out"), recursive=True)
    assert_same(tmp_path / "out", expected)


@pytest.mark.parametrize("is_large", [True, False])
def test_the_driver_indexes_what_workers_cannot_see(
    is_large, remote, expected, indexed_here, tmp_path, monkeypatch
):
    files = {"a.json": json.dumps(SOURCE).encode()} if is_large else per_image()
    cut_finely(monkeypatch, 1024, 8192, large=10**6 * (not is_large))
    indexed_here.clear()
    workflow.run(
        write_all(f"memory://{tmp_path.name}", files), tmp_path / "out", None, CONFIG, remote
    )
    assert indexed_here["spills"] > 2
    assert_same(tmp_path / "out", expected)


def test_workers_with_another_file_at_that_path_do_not_read_it(client, save, tmp_path, monkeypatch):
    path = save(SOURCE)
    monkeypatch.setattr(
        input_workers, "ask_workers", lambda *_: {"a worker": [(path.stat().st_size, 0)] * 3}
    )
    monkeypatch.setattr(input_workers.InputWorkers, "_on_workers", None)
    assert workflow.run(path, tmp_path / "out", None, CONFIG, client).images == 12


def test_a_tars_masks_and_links_are_found(build, tmp_path):
    xml = (
        "<annotation><size><width>4</width><height>2</height></size><object><name>cat</name>"
        "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></object>"
        "</annotation>"
    )
    Image.fromarray(np.array([[1, 1, 0, 0]] * 2, np.uint8)).save(png := io.BytesIO(), "PNG")
    files = {f"Annotations/{name}.xml": xml.encode() for name in "ab"}
    path = write_tar(tmp_path / "voc.tar", files | {"SegmentationObject/a.png": png.getvalue()})
    with tarfile.open(path, "a") as tar:
        link = tarfile.TarInfo("SegmentationObject/b.png")
        link.type, link.linkname = tarfile.SYMTYPE, "a.png"
        tar.addfile(link)
    assert [sample.masks.sum() for sample in build(path)] == [4, 4]


@pytest.mark.parametrize(
    "damage",
    ["between members", "in a member", "a header", "checksum", "a gap", "zeros", "two tars"],
)
def test_a_damaged_tar_is_refused(damage, client, tmp_path):
    path = write_tar(tmp_path / "a.tar", per_image())
    with tarfile.open(path) as tar:
        at, content = tar.getmembers()[5].offset, path.read_bytes()
    packed = gzip.compress(content)
    damaged = {
        "between members": content[:at],
        "in a member": content[: at + 600],
        "a header": content[:at] + b"x" + content[at + 1 :],
        "a gap": content[:at] + bytes(512) + content[at + 512 :],
        "zeros": content[:at] + bytes(200_000),
        "two tars": content * 2,
        "checksum": packed[:-8] + b"1234" + packed[-4:],
    }
    path.write_bytes(damaged[damage])
    with pytest.raises(InputError, match=r"a\.tar: cannot be read: .* Give a whole file"):
        workflow.run(path, tmp_path / "out", None, CONFIG, client)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["a.json", "a.jpg"])
def test_a_tar_that_expands_too_far_is_refused(name, client, tmp_path):
    path = write_tar(tmp_path / "a.tgz", {name: bytes(60_000_000)}, "w:gz")
    with pytest.raises(InputError, match="expands to over 200 times"):
        workflow.run(path, tmp_path / "out", None, CONFIG, client)


def test_tars_beside_other_files_are_not_passed_over(build, tmp_path):
    files, folder = list(per_image().items()), tmp_path / "input"
    write_all(folder, dict(files[:6]))
    write_tar(folder / "unpacked.tar", dict(files[:6]))
    write_tar(folder / "images.tar", {"1.jpg": b"image"})
    assert len(build(folder, CONFIG)) == 6
    write_tar(folder / "more.tar", dict(files[6:]))
    with pytest.raises(InputError, match=r"07\.json in .*more\.tar\. Give a glob"):
        build(folder, CONFIG)
    assert len(build([f"{folder}/*/*.json", folder / "more.tar"], CONFIG)) == 12
    with pytest.raises(InputError, match=r"images\.tar: there is no \.json"):
        build(folder / "images.tar")


def test_a_tar_at_a_signed_url(build, web, tmp_path):
    write_tar(tmp_path / "a.tar", per_image())
    assert len(build(f"{web.url}/a.tar?signature=a/b", CONFIG)) == 12


def test_a_damaged_copy_of_a_tar_is_never_used(client, tmp_path, monkeypatch):
    def damage(*arguments, original=inputs.SharedInput.of):
        [copy] = (tmp_path / "out").glob(f"{SCRATCH_FOLDER}/*/*-0-*")
        copy.write_bytes(copy.read_bytes().replace(b'"iscrowd": 0', b'"iscrowd": 1', 1))
        return original(*arguments)

    monkeypatch.setattr(inputs.SharedInput, "of", damage)
    with pytest.raises(StoreError, match="not as it was written"):
        workflow.run(write_tar(tmp_path / "a.tar", per_image()), tmp_path / "out", client=client)


def test_large_files_are_indexed_together_and_checked_each(save, monkeypatch):
    def counting(self, task, arguments, sizes, stage="", original=input_workers.InputWorkers.map):
        stages.append(task.__name__)
        return original(self, task, arguments, sizes, stage)

    stages, sources = [], [document(*[((9, 9), [rectangle(1, 1, 5, 5)] * 9)] * 3) for _ in range(4)]
    for number, source in enumerate(sources):
        for image in source["images"]:
            image["file_name"] = f"{number}-{image['id']}.png"
    cut_finely(monkeypatch)
    monkeypatch.setattr(input_workers.InputWorkers, "map", counting)
    assert workflow.check(list(map(save, sources))).objects == 108
    assert stages.count("index_range") == 1
    sources[0]["annotations"][20] = sources[2]["annotations"][10] = None
    errors = workflow.check(list(map(save, sources))).errors
    assert [error.partition("at `")[2][:15] for error in errors] == [
        "annotations[20]",
        "annotations[10]",
    ]


def test_scratch_that_a_killed_overwrite_left_is_removed(save, tmp_path, monkeypatch):
    path, store = save(SOURCE), tmp_path / "out"
    workflow.run(path, store, None, CONFIG)
    with monkeypatch.context() as patch:
        patch.setattr(Scratch, "delete", lambda *_, **__: None)
        workflow.run(path, store, None, CONFIG, overwrite=True)
    assert (store / SCRATCH_FOLDER).exists()
    assert not workflow.run(path, store, None, CONFIG).written
    assert not (store / SCRATCH_FOLDER).exists()


@pytest.fixture
def interrupted(client, tmp_path, monkeypatch):
    """Returns a function that runs a job until its input is indexed."""

    def fail(*_):
        raise ClusterError("stopped")

    def run(given):
        with monkeypatch.context() as patch, pytest.raises(ClusterError):
            patch.setattr(driver, "render", fail)
            workflow.run(given, tmp_path / "out", None, CONFIG, client)
        return tmp_path / "out"

    return run


@pytest.mark.parametrize("damage", ["none", "spill", "summary"])
@pytest.mark.parametrize("is_large", [True, False])
def test_a_resumed_job_indexes_only_what_is_lost(
    is_large, damage, interrupted, client, expected, indexed_here, tmp_path, monkeypatch
):
    files = {"a.json": json.dumps(SOURCE).encode()} if is_large else per_image()
    cut_finely(monkeypatch, 1024, 8192, large=10**6 * (not is_large))
    store = interrupted(given := write_all(tmp_path / "input", files))
    if damage != "none":  # as by a power cut
        spill = max(store.glob(f"{SCRATCH_FOLDER}/*/*-*"), key=lambda file: file.stat().st_size)
        lost = spill if damage == "spill" else spill.with_name(spill.name.partition("-")[0])
        lost.write_bytes(bytes(lost.stat().st_size))
    indexed_here.clear()
    workflow.run(given, store, None, CONFIG, client)
    assert indexed_here["spills"] == (damage != "none")
    assert_same(store, expected)
    assert not (store / SCRATCH_FOLDER).exists()


@pytest.mark.parametrize("change", ["text", "mask", "new mask"])
def test_a_resumed_job_notices_changed_input(change, interrupted, client, tmp_path):
    def write_mask(name, columns):
        Image.fromarray(np.array([columns] * 2, np.uint8)).save(masks / f"{name}.png")

    xml = (
        b"<annotation><size><width>4</width><height>2</height></size><object><name>cat</name>"
        b"<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></object>"
        b"</annotation>"
    )
    given = write_all(tmp_path / "voc", {f"Annotations/{name}.xml": xml for name in "ab"})
    (masks := given / "SegmentationObject").mkdir()
    write_mask("a", [1, 1, 0, 0])
    store = interrupted(given)
    if change == "text":
        write_all(given, {"Annotations/b.xml": xml.replace(b"cat", b"dog")})
    else:
        write_mask("a" if change == "mask" else "b", [1, 0, 0, 0])
    with pytest.raises(StoreError, match="unfinished store, made with other input files"):
        workflow.run(given, store, None, CONFIG, client)


@pytest.mark.parametrize("fill", [b"\0", b"\1", None])
def test_a_spill_file_that_is_damaged_during_a_run_is_never_used(
    fill, client, save, expected, tmp_path, monkeypatch
):
    def render(*arguments, original=driver.render):
        [spill] = (tmp_path / "out").glob(f"{SCRATCH_FOLDER}/*/*-*")
        spill.write_bytes(fill * spill.stat().st_size) if fill else spill.unlink()
        return original(*arguments)

    path = save(SOURCE)
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="not as it was written"):
        patch.setattr(driver, "render", render)
        workflow.run(path, tmp_path / "out", None, CONFIG, client)
    workflow.run(path, tmp_path / "out", None, CONFIG, client)
    assert_same(tmp_path / "out", expected)


def test_a_large_file_that_changes_between_its_two_readings(client, save, tmp_path, monkeypatch):
    def change(*arguments, original=indexing.remembered):
        path.write_bytes(content.replace(b'"iscrowd": 0', b'"iscrowd": 1'))
        return original(*arguments)

    cut_finely(monkeypatch, 1024, 8192)
    content = (path := save(SOURCE)).read_bytes()
    monkeypatch.setattr(indexing, "remembered", change)
    with pytest.raises(InputError, match="has changed since the run began"):
        workflow.run(path, tmp_path / "out", None, CONFIG, client)


def test_invalid_input_leaves_nothing_behind(client, save, expected, tmp_path, monkeypatch):
    cut_finely(monkeypatch, 1024, 2048)
    path, before = save(SOURCE), stored_bytes(expected)
    path.write_bytes(path.read_bytes().replace(b'"bbox"', b"bbox").replace(b"bbox", b'"bbox"', 30))
    for store in tmp_path / "new" / "out", expected:
        with pytest.raises(InputError, match="not valid JSON at line 1"):
            workflow.run(path, store, None, CONFIG, client, overwrite=True)
    assert not (tmp_path / "new").exists()
    assert stored_bytes(expected) == before
    assert not (expected / SCRATCH_FOLDER).exists()


def test_the_driver_holds_no_text(remote, tmp_path, monkeypatch):
    entry = {"segmentation": [[1.23456789] * 10_000], "bbox": [1, 1, 1, 1]}
    path = tmp_path / "a.json"
    path.write_text(json.dumps(document(*[((9, 9), [entry] * 2)] * 100)))
    cut_finely(monkeypatch, 1 << 20, 1 << 22)
    for store in "warm", "out":
        tracemalloc.start()
        workflow.run(path, tmp_path / store, None, {"objects.unusual": "allow"}, remote)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        shutil.rmtree(tmp_path / store)
    assert peak < path.stat().st_size / 10


@pytest.mark.parametrize(("min_score", "dtype"), [(0.0, "uint16"), (0.5, "uint8")])
def test_the_instance_dtype_follows_the_objects_that_are_kept(build, min_score, dtype):
    scenes = [
        ((9, 9), [rectangle(1, 1, 5, 5, score=k / count) for k in range(count)])
        for count in (3, 400, 300)
    ]
    dataset = build(document(*scenes), {"objects.min_score": min_score})
    assert dataset[1].instance.dtype == dtype


def test_progress_covers_indexing(client, save, tmp_path, monkeypatch, capsys):
    cut_finely(monkeypatch, 1024, 8192)
    monkeypatch.setattr(input_workers, "_REPORTED_BYTES", 0)
    workflow.run(save(SOURCE), tmp_path / "out", None, CONFIG, client)
    stages = [line.partition(":")[0] for line in capsys.readouterr().err.splitlines()]
    assert list(dict.fromkeys(stages))[-3:] == ["Hashing", "Indexing", "Rendering"]
