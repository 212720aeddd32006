import re

import pytest
import zarr
from documents import random_document, rectangle
from forgeries import forge

import workflow
from workflow import StoreError
from workflow.tools.reference import compare_with_pycocotools

pytestmark = pytest.mark.slow

CONFIG = {"store.partition_size": 10, "objects.unusual": "allow"}


def contents(store):
    return {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}


def flip_first_byte(path):
    content = path.read_bytes()
    path.write_bytes(bytes([content[0] ^ 1]) + content[1:])


@pytest.mark.parametrize(
    ("key", "spoil", "named"),
    [
        ("masks/semantic/c.1.0.0.0", flip_first_byte, "1 image, ids 11\n"),
        ("masks/instance/c.1.0.0.0", lambda path: path.unlink(), "10 images, ids 11, 12, 13"),
        ("rois/mask_targets/c.1.0.0.0", flip_first_byte, "10 images, ids 11, 12, 13"),
        ("images/height/c.1", lambda path: path.write_bytes(b""), "10 images, ids 11, 12, 13"),
        ("images/id/c.1.0", flip_first_byte, "10 images, positions 10 to 19"),
        ("_workflow/records/1.json", flip_first_byte, "10 images, positions 10 to 19"),
        ("masks/semantic/zarr.json", lambda path: path.unlink(), "missing or altered"),
    ],
)
def test_damage_is_named_and_repaired(build, save, cli, client, key, spoil, named):
    source = save(random_document(30, images=120))
    store = build(source, CONFIG).path
    whole, others = contents(store), list(store.glob("*/*/c.1[01]*"))
    written = [path.stat().st_mtime_ns for path in others]
    assert cli("verify", store, "--repair").exit_code == 0
    assert contents(store) == whole

    spoil(store / key)
    spoilt, result = contents(store), cli("verify", store)
    assert (result.exit_code, key in result.stderr, named in result.stderr) == (1, True, True)
    assert contents(store) == spoilt

    assert cli("verify", store, "--repair").exit_code == 1
    with pytest.raises(StoreError, match="unfinished"):
        workflow.open(store)
    with pytest.raises(FileNotFoundError):
        zarr.open(store, mode="r")
    workflow.run(source, store, config=CONFIG, client=client)
    assert contents(store) == whole
    assert [path.stat().st_mtime_ns for path in others] == written


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"masks.overlap": "ignore", "masks.unlabelled": "ignore", "objects.crowd": "ignore"},
        {"masks.overlap": "highest-label", "objects.crowd": "drop", "images.order": "id"},
        {
            "masks.labels": ["class 30", "class 7"],
            "objects.min_box_size": 2,
            "masks.instance": False,
        },
    ],
)
def test_against_pycocotools(build, save, config):
    source = random_document(31)
    source["categories"][0]["isthing"] = 0
    path = save(source)
    outcome = compare_with_pycocotools(str(build(path, CONFIG | config).path), str(path), None)
    assert (len(outcome.equal), outcome.different, outcome.skipped) == (40, [], [])


def test_against_a_panoptic_file_is_refused(build, real_data, cli):
    path = real_data / "formats" / "panoptic" / "panoptic_examples.json"
    assert "it is a panoptic file" in cli("verify", build(path).path, "--against", path).stderr


def test_against_other_annotations(build, save, cli):
    source = random_document(32, images=5, sides=(20, 30))
    store = build(source).path
    assert "5 images equal" in cli("verify", store, "--against", save(source)).stderr
    source["annotations"].append(rectangle(0, 0, 1, 1, id=99, image_id=4, category_id=7))
    result = cli("verify", store, "--against", save(source), "--sample", "all")
    assert (result.exit_code, "1 image of 5" in result.stderr) == (1, True)
    assert "ids 4." in result.stderr


@pytest.mark.parametrize(
    "key", ["masks/instance/c.0.0.0.0", "images/height/c.0", "images/id/c.0.0"]
)
def test_against_a_shard_that_is_as_recorded_but_undecodable(build, save, cli, key):
    source = random_document(33, images=5)
    dataset = build(source)
    store, slots = dataset.path, dataset.reader.arrays[key.rpartition("/")[0]].slots
    forge(store, key, dict.fromkeys(range(slots), b"no zstd frame"))
    result = cli("verify", store, "--against", save(source))
    assert result.exit_code == 1
    assert re.search("Zarr cannot read it .* rebuild it with --overwrite", result.stderr)
