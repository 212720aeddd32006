"""Every kind of URL reads the same, with the user's options and within the stated limits."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
from documents import clean, random_document
from fsspec.implementations.local import LocalFileSystem
from numpy.testing import assert_array_equal
from oracles import CASES
from PIL import Image

import workflow
from workflow import InputError, StoreError
from workflow.io.cache import DiskCache
from workflow.io.connections import Connection
from workflow.io.files import InputFile
from workflow.io.storage_options import by_protocol

pytestmark = pytest.mark.slow

CLEAN = CASES / "clean.json"


@pytest.fixture
def project(tmp_path, client):
    """A folder with annotations, images and their store."""
    source, folder = random_document(50, images=48, sides=(50, 90)), tmp_path / "project"
    (folder / "images").mkdir(parents=True)
    random = np.random.default_rng(0)
    for image in source["images"]:
        pixels = random.integers(0, 256, (image["height"], image["width"], 3), np.uint8)
        Image.fromarray(pixels).save(folder / "images" / image["file_name"])
    (folder / "a.json").write_text(json.dumps(source))
    run_in(folder, client)
    return folder


def run_in(folder, client, **options):
    config = {"objects.unusual": "allow", "store.partition_size": 12}
    arguments = folder / "a.json", folder / "a.zarr", folder / "images", config, client
    return workflow.run(*arguments, **options)


def assert_same_samples(samples, expected):
    for sample, due in zip(samples, expected, strict=True):
        for name in ("image", "semantic", "masks", "labels"):
            assert_array_equal(getattr(sample, name), getattr(due, name))


@pytest.fixture(params=["tar", "gztar", "zip", "ftp", "sftp", "simplecache", "dir"])
def elsewhere(request, project):
    """A function from a name in the project to its URL, and the options for that."""
    if request.param in ("ftp", "sftp"):
        url, options = request.getfixturevalue(request.param)
        return f"{url}/project/{{}}".format, options
    kind = "tar" if request.param in ("simplecache", "dir") else request.param
    archive = shutil.make_archive(project, kind, project.parent, project.name)
    url = f"{kind.removeprefix('gz')}://project/{{}}::{archive}"
    if request.param == "dir":
        return "dir://{}".format, {"path": "project", "fs": fsspec.filesystem("tar", fo=archive)}
    return ("simplecache::" * (request.param == "simplecache") + url).format, None


def test_file_systems_that_threads_cannot_share_read_correctly(project, elsewhere, client):
    (url, options), local = elsewhere, workflow.open(project / "a.zarr")
    dataset = workflow.open(url("a.zarr"), url("images"), options)
    assert_same_samples(dataset.read(range(48), "image", "semantic", "masks", "labels"), local)
    loader = workflow.Loader(dataset, shuffle=False, threads=2)
    assert_same_samples([sample for batch in loader for sample in batch], local)
    assert workflow.verify(url("a.zarr"), storage_options=options) == []
    with pytest.raises(StoreError, match="no mask-workflow store here"):
        workflow.open(url("absent"), storage_options=options)
    with pytest.raises(StoreError, match="for reading only"):
        workflow.run(CLEAN, url("new.zarr"), client=client, storage_options=options)
    config, again = {"objects.unusual": "allow"}, project / "again"
    workflow.run(url("a.json"), again, project / "images", config, client, storage_options=options)
    assert_same_samples(workflow.open(again), local)


def test_an_archive_that_was_replaced_is_read_anew(tmp_path):
    for text in (b"old", b"newer"):
        with zipfile.ZipFile(tmp_path / "new.zip", "w") as archive:
            archive.writestr("a.json", text)
        (tmp_path / "new.zip").replace(tmp_path / "a.zip")
        assert InputFile.at(f"{tmp_path}/a.zip/a.json").read().tobytes() == text


@pytest.fixture
def guarded():
    """guarded://PATH is PATH, for those who have the token."""

    class Guarded(LocalFileSystem):
        protocol = "guarded"

        def __init__(self, token=None, **options):
            if token != "dummy":
                raise PermissionError("access is denied")
            super().__init__(**options)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(os.fspath(path).removeprefix("guarded://"))

    fsspec.register_implementation("guarded", Guarded, clobber=True)


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize("options", [{"token": "dummy"}, {"guarded": {"token": "dummy"}}], ids=str)
@pytest.mark.parametrize("proposals", ["rpn.npz", "rpn.json"])
def test_all_input_takes_the_storage_options(build, tmp_path, options, proposals):
    np.savez(tmp_path / "rpn.npz", ids=[1], boxes=[[1, 2, 9, 9]])
    (tmp_path / "rpn.json").write_text('[{"image_id": 1, "bbox": [1, 2, 8, 7]}]')
    (tmp_path / "list.txt").write_text("1\n2\n")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(CLEAN, "a.json")
    labelled = build(CLEAN, {"masks.labels": "id"}).path

    def arguments(prefix):
        config = {"targets.proposals": f"{prefix}/{proposals}"}
        config["masks.labels"] = f"{prefix}/{labelled.name}"
        return {"config": config, "subset": f"{prefix}/list.txt"}

    url = f"guarded://{tmp_path}"
    expected = build(CLEAN, **arguments(tmp_path))
    dataset = build(f"{url}/a.zip/a.json", **arguments(url), storage_options=options)
    assert (dataset.classes, dataset.image_ids) == (expected.classes, [1, 2])
    assert_array_equal(dataset[0].rois.boxes, expected[0].rois.boxes)
    assert dataset.settings == expected.settings
    assert not workflow.check(f"{url}/a.zip", **arguments(url), storage_options=options).errors
    with pytest.raises(InputError, match="access is denied"):
        build(f"{url}/a.zip/a.json")


def test_annotations_on_s3_take_the_storage_options(s3, url, endpoint, build, monkeypatch):
    s3.pipe_file(f"{url}/a.json", CLEAN.read_bytes())
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    options = {"key": "dummy-id", "secret": "dummy-secret", "endpoint_url": endpoint}
    assert build(url, storage_options=options).image_ids == [1, 2, 3]


def test_one_hosts_credentials_go_to_no_other(web, build, tmp_path):
    shutil.copy(CLEAN, tmp_path / "a.json")
    options = {"headers": {"Authorization": "dummy"}}
    build(f"{web.url}/a.json", images="http://127.0.0.1:1/images", storage_options=options)
    assert not any("Authorization" in each for each in web.headers)
    build(f"{web.url}/a.json", images=f"{web.url}/images", storage_options=options)
    assert web.headers[-1]["Authorization"] == "dummy"


def test_a_download_goes_through_the_proxy(web, build, tmp_path, monkeypatch):
    shutil.copy(CLEAN, tmp_path / "a.json")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", web.url)
    assert len(build(f"{web.url}/a.json")) == 3
    assert set(web.asked) == {f"{web.url}/a.json"}  # Only a proxy is asked for a whole URL.


def test_only_silence_ends_a_download(web, tmp_path, monkeypatch):
    (tmp_path / "a.json").write_text("{}")
    timeout = Connection.to(web.url, by_protocol(web.url, None)).filesystem.client_kwargs["timeout"]
    assert (timeout.total, timeout.sock_read) == (None, 120)
    monkeypatch.setattr("workflow.io.connections.SILENCE_SECONDS", 0.05)
    monkeypatch.setattr("workflow.io.retries._PATIENCE_SECONDS", 0)
    web.delay = 0.5
    with pytest.raises(InputError, match="cannot be read: the server has stopped answering"):
        InputFile.at(f"{web.url}/a.json").read()


def test_a_server_that_fails_is_not_taken_to_lack_the_file(web, tmp_path):
    (tmp_path / "a.png").write_text("there")
    file = InputFile.at(f"{web.url}/a.png")
    web.failures += [503] * 4
    assert file.exists()
    assert not file.beside("b.png").exists()
    web.failures += [403] * 2
    with pytest.raises(InputError, match="403"):
        file.exists()


def test_a_folder_that_cannot_be_listed_stops_the_run(build, tmp_path, monkeypatch):
    def scandir(path, original=os.scandir):
        if str(path).endswith("closed"):
            raise PermissionError(13, "Permission denied", path)
        return original(path)

    (tmp_path / "set" / "closed").mkdir(parents=True)
    shutil.copy(CLEAN, tmp_path / "set")
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(InputError, match="Permission denied"):
        build(tmp_path / "set")


def test_a_bad_answer_does_not_stay_in_the_cache(project, web, tmp_path):
    def read():
        dataset = workflow.open(project / "a.zarr", f"{web.url}/project/images", cache=cache)
        return dataset[0].image

    cache, path = tmp_path / "cache", project / "images" / "1.png"
    content = path.read_bytes()
    for answer in (b"<html>Please log in</html>", content[:-200]):
        shutil.rmtree(cache, ignore_errors=True)
        path.write_bytes(answer)
        with pytest.raises(InputError, match="decoded"):
            read()
        path.write_bytes(content)
        assert_array_equal(read(), Image.open(path))
    web.asked.clear()
    read()
    assert web.asked == []


def test_the_cache_stays_within_its_size(tmp_path):
    def fill(number):  # Each has its own object, as a process would.
        content = bytes([number % 256]) * 5000
        assert DiskCache(str(tmp_path), 400_000).get(str(number), lambda: content) == content

    (tmp_path / "ab").mkdir()
    (tmp_path / "ab" / "mine.txt").write_text("mine")
    with ThreadPoolExecutor(4) as pool:
        for first in range(0, 400, 40):
            list(pool.map(fill, range(first, first + 40)))
            assert 100_000 < sum(file.stat().st_size for file in tmp_path.glob("*/*")) < 400_000
    assert DiskCache(str(tmp_path), 400_000).get("399", None) == bytes([143]) * 5000
    assert (tmp_path / "ab" / "mine.txt").exists()


def test_open_bounds_its_cache(project, web, tmp_path):
    url, cache = f"{web.url}/project", tmp_path / "cache"
    dataset = workflow.open(f"{url}/a.zarr", f"{url}/images", cache=cache, cache_size=200_000)
    assert_same_samples(dataset, workflow.open(project / "a.zarr"))
    assert 0 < sum(file.stat().st_size for file in cache.glob("*/*")) < 200_000


SPACES = b" " * 20_000_000


def gzip_bomb(folder):
    (folder / "a.json.gz").write_bytes(gzip.compress(SPACES) * 400)
    return folder / "a.json.gz"


def many_gzip_bombs(folder):
    member = gzip.compress(CLEAN.read_bytes() + SPACES[:15_000_000])
    for number in range(400):
        (folder / f"{number}.json.gz").write_bytes(member)
    return folder


def zip_bomb(folder, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(folder / "a.zip", "w", method) as archive:
        archive.writestr("a.json", CLEAN.read_bytes() + SPACES * 2)
    return folder / "a.zip"


def gzip_in_a_zip(folder):
    digits = np.random.default_rng(0).integers(48, 50, 20_000, np.uint8).tobytes()
    with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.json.gz", gzip.compress(digits + SPACES[:500_000]) * 2500)
    return folder / "a.zip"


@pytest.mark.skipif(sys.platform != "linux", reason="it limits a process's memory")
def test_what_expands_past_the_limit_is_refused_in_little_memory(tmp_path):
    cases = []
    for make in (gzip_bomb, many_gzip_bombs, zip_bomb, gzip_in_a_zip):
        (folder := tmp_path / make.__name__).mkdir()
        cases.append([str(make(folder)), {}])
    np.savez_compressed(tmp_path / "rpn.npz", ids=[1], boxes=np.zeros((1, 2_000_000, 4)))
    (big := tmp_path / "big").mkdir()
    (big / "a.json").write_bytes(CLEAN.read_bytes() + SPACES * 2)
    cases.append([f"tar://a.json::{shutil.make_archive(big, 'gztar', big, 'a.json')}", {}])
    cases.append([f"simplecache::zip://a.json::{tmp_path}/zip_bomb/a.zip", {}])
    cases.append([str(CLEAN), {"targets.proposals": str(tmp_path / "rpn.npz")}])
    script = f"""
import resource, workflow
resource.setrlimit(resource.RLIMIT_DATA, (3_000_000_000,) * 2)
for path, config in {cases!r}:
    try:
        workflow.run(path, {str(tmp_path / "out")!r}, config=config, workers=2)
    except workflow.InputError as error:
        print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.count("over 200 times its compressed size") == len(cases), result


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_member_is_read_in_any_method(build, tmp_path, method):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        archive.writestr("a.json", json.dumps(clean(), indent=8))
    assert build(tmp_path / "a.zip").image_ids == [1, 2, 3]
    with pytest.raises(InputError, match="over 200 times"):
        build(zip_bomb(tmp_path, method))


def test_the_next_export_removes_what_a_killed_one_left(project, tmp_path):
    script = f"""
import time, workflow
from workflow.exporters import png_folder
png_folder.write_pngs = lambda *_: (print(flush=True), time.sleep(60))
workflow.export({str(project / "a.zarr")!r}, {str(tmp_path / "masks")!r}, "png")
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        held = set(tmp_path.glob(".*"))
        workflow.export(project / "a.zarr", tmp_path / "others", "png")
        assert held and set(tmp_path.glob(".*")) == held  # It is still running.
        process.kill()
    workflow.export(project / "a.zarr", tmp_path / "masks", "png")
    assert not any(tmp_path.glob(".*"))
    assert len(list((tmp_path / "masks").iterdir())) == 48


def test_a_copied_project_is_not_taken_to_hold_its_own_images(project, client, tmp_path):
    copy = shutil.copytree(project, tmp_path / "copy")
    with pytest.raises(StoreError, match="images folder"):
        run_in(copy, client)


def test_links_lead_where_the_system_takes_them(project, client, tmp_path):
    (tmp_path / "link").symlink_to(project / "images")
    (project / "loop").symlink_to("loop")
    shutil.copy(CLEAN, tmp_path / "a.json")
    config = {"objects.unusual": "allow"}
    assert (
        workflow.run(f"{tmp_path}/link/../a.json", tmp_path / "out", None, config, client).images
        == 48
    )
    workflow.run(project, project / "b.zarr", tmp_path / "link", config, client)
    assert workflow.open(project.rename(tmp_path / "moved") / "b.zarr")[0].image.any()


@pytest.mark.parametrize("url", ["{}", "zip://::{}"])
def test_files_at_the_top_of_a_zip_keep_their_names(build, tmp_path, url):
    size = "<size><width>8</width><height>6</height></size>"
    with zipfile.ZipFile(tmp_path / "labels.zip", "w") as archive:
        for name in "ab":
            archive.writestr(f"{name}.xml", f"<annotation>{size}</annotation>")
    assert build(url.format(tmp_path / "labels.zip")).image_ids == ["a", "b"]


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="it names a pipe by its descriptor")
def test_results_and_proposals_may_come_from_pipes(build):
    def piped():
        reader, writer = os.pipe()
        os.write(writer, b'[{"image_id": 2, "category_id": 3, "bbox": [1, 2, 8, 7]}]')
        os.close(writer)
        return f"/dev/fd/{reader}"

    dataset = build([CLEAN, piped()], {"targets.proposals": piped(), "targets.append_boxes": False})
    assert dataset[1].boxes.tolist() == dataset[1].rois.boxes.tolist() == [[1, 2, 9, 9]]


def test_a_project_that_is_packed_or_served_finds_its_images(project, web, tmp_path):
    expected = workflow.open(project / "a.zarr")[5].image
    archive = shutil.make_archive(project, "tar", project)
    project.rename(tmp_path / "served")
    for url in (f"tar://a.zarr::{archive}", f"{web.url}/served/a.zarr?sig=dummy"):
        assert_array_equal(workflow.open(url)[5].image, expected)


def test_a_moved_project_finds_its_images_and_continues(project, client, tmp_path):
    expected = [sample.image for sample in workflow.open(project / "a.zarr")]
    moved = project.rename(tmp_path / "moved")
    dataset = workflow.open(moved / "a.zarr")
    assert dataset.image_folders == [str(moved / "images")]
    assert_array_equal(dataset[5].image, expected[5])
    assert not run_in(moved, client).written
    with pytest.raises(workflow.WorkflowError, match="itself"):
        workflow.export(moved / "a.zarr", moved / "images", "png", overwrite=True)
    (moved / "a.zarr" / "masks/semantic/c.1.0.0.0").unlink()
    workflow.verify(moved / "a.zarr", repair=True)
    again = moved.rename(tmp_path / "again")
    assert run_in(again, client).devices == {"CPU": 12}
    (again / "a.zarr").rename(tmp_path / "alone.zarr")  # Now it is the absolute path that holds.
    assert_array_equal(workflow.open(tmp_path / "alone.zarr")[5].image, expected[5])
