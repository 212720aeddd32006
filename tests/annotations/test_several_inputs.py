import functools
import gzip
import http.server
import json
import threading
import zipfile

import numpy as np
import pytest
from documents import clean, document, random_document, rectangle
from numpy.testing import assert_array_equal
from oracles import CASES, assert_same_values
from PIL import Image

import workflow
from workflow import InputError
from workflow.annotations.index.large_files import Cutting

pytestmark = pytest.mark.slow

CLEAN = CASES / "clean.json"
ALLOW = {"objects.unusual": "allow"}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def save_image(path, height, width, value=0, orientation=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    Image.new("RGB", (width, height), (value,) * 3).save(path, exif=exif)


def assert_same_samples(dataset, expected):
    assert dataset.image_ids == expected.image_ids
    for sample, other in zip(dataset, expected, strict=True):
        for name in ("semantic", "instance", "boxes", "labels", "annotation_ids"):
            assert_array_equal(getattr(sample, name), getattr(other, name))


@pytest.mark.parametrize("size", [1, 7])
def test_a_file_cut_into_many(build, tmp_path, size, monkeypatch):
    monkeypatch.setattr("workflow.tasks.inputs.CUTTING", Cutting(files_a_task=2))
    source, folder = random_document(20), tmp_path / "parts"
    for first in range(0, 40, size):
        images = source["images"][first : first + size]
        own = [a for a in source["annotations"] if first < a["image_id"] <= first + size]
        write(folder / f"{first:02}.json", source | {"images": images, "annotations": own})
    (folder / "._00.json").write_bytes(b"\0\5\x16\7")  # as macOS leaves them
    (folder / "00.json").rename(tmp_path / "elsewhere.json")
    (folder / "00.json").symlink_to(tmp_path / "elsewhere.json")
    expected = build(source)
    for given in (folder, folder / "*.json", sorted(folder.glob("[0-9]*"))):
        assert_same_samples(build(given, ALLOW), expected)


def test_a_store_inside_the_input_folder_is_not_input(tmp_path, client):
    write(tmp_path / "a.json", clean())
    assert workflow.run(tmp_path, tmp_path / "out", client=client).written
    assert not workflow.run(tmp_path, tmp_path / "out", client=client).written


def test_archives_and_urls(build, tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as opened:
        opened.write(CLEAN, "annotations/instances_val2017.json")
        opened.write(CLEAN, "annotations/instances_train2017.json")
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(CLEAN.read_bytes()))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url, expected = f"http://user:secret@127.0.0.1:{server.server_port}", build(CLEAN)
    try:
        for given in (
            archive / "annotations" / "instances_val2017.json",
            archive / "annotations" / "*_val*",
            f"zip://annotations/instances_val2017.json::{archive}",
            CLEAN.as_uri(),
            f"{url}/a.json.gz?token=secret",
        ):
            assert_same_values((store := build(given).path), expected.path)
            assert b"secret" not in (store / "zarr.json").read_bytes()
        for given in (f"{url}/b.json?token=secret", archive / "b.json", tmp_path / "b*.json"):
            with pytest.raises(InputError, match=r"b\*?\.json: .*there is no") as raised:
                build(given)
            assert "secret" not in str(raised.value)
    finally:
        server.shutdown()
        server.server_close()
    with pytest.raises(InputError, match=r"several splits.*instances_train2017.*instances_val2017"):
        build(archive)


def test_a_folder_of_splits_is_refused(build, tmp_path):
    for split in ("train", "valid", "test"):
        write(tmp_path / "export" / split / "_annotations.coco.json", clean())
    with pytest.raises(InputError, match=r"test \(test/.*train \(train/.*val \(valid/"):
        build(tmp_path / "export")
    assert len(build(tmp_path / "export" / "train")) == 3


@pytest.mark.parametrize(
    "names",
    [
        [
            "annotations_trainval2017/instances_train2017",
            "annotations_trainval2017/instances_val2017",
        ],
        ["crash-test/train/a", "crash-test/valid/a", "other"],
        ["instancesTrain", "instancesVal"],
    ],
)
def test_splits_under_other_names(build, tmp_path, names):
    for name in names:
        write(tmp_path / "data" / f"{name}.json", clean())
    for given in ("data", "dat*"):
        with pytest.raises(InputError, match="several splits"):
            build(tmp_path / given)


def test_linked_folders_are_searched(build, tmp_path):
    write(tmp_path / "data" / "a.json", document(((4, 5), [])))
    write(tmp_path / "elsewhere" / "b.json", document(((6, 7), [])))
    (tmp_path / "data" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "back").symlink_to(tmp_path / "data")
    assert [sample.height for sample in build(tmp_path / "data")] == [4, 6]


def test_the_repeat_that_stays_has_the_mask(build, save):
    boxes = clean()
    boxes["images"] += boxes["images"][:1]
    for entry in boxes["annotations"]:
        entry |= {"id": None, "segmentation": [], "bbox": list(map(float, entry["bbox"]))}
    assert_same_samples(build([save(boxes), save(clean())]), build(CLEAN))


def test_exports_that_name_their_frames_alike(build, tmp_path):
    for number in (1, 2):
        source = document(((6, 8), [rectangle(0, 0, 4, 4)]), categories=[number])
        write(tmp_path / f"task{number}" / "a.json", source)
    with pytest.raises(InputError, match=r"both have objects on '1\.png'"):
        build(tmp_path)


def test_two_subsets_and_sizes_that_only_others_lack(cli, save, tmp_path):
    source = clean()
    del source["images"][1]["height"]
    for name in "13":
        (tmp_path / f"{name}.txt").write_text(name)
    subsets = ["--subset", tmp_path / "1.txt", "--subset", tmp_path / "3.txt"]
    path = save(source)
    assert cli("run", path, "-o", tmp_path / "out", *subsets).exit_code == 0
    assert workflow.open(tmp_path / "out").image_ids == [1, 3]
    report = workflow.check(path, tmp_path)
    assert (report.images, len(report.errors), len(report.problems)) == (2, 1, 2)


def test_instances_with_stuff(build, save):
    things = document(((6, 8), [rectangle(0, 0, 4, 4)]), ((5, 5), []), categories=[1])
    stuff = document(((6, 8), [rectangle(2, 2, 4, 6)]), categories=[124])
    stuff["categories"][0]["name"], things["images"][0]["file_name"] = "grass", "val2017/1.png"
    dataset = build([save(stuff), save(things)])
    expected = np.zeros((6, 8))
    expected[2:, 2:4], expected[:4, :4] = 2, 1
    assert dataset.image_ids == [1, 2]
    assert_array_equal(dataset[0].semantic[..., 0], expected)
    assert_array_equal(dataset[0].instance[..., 0], 2 * (expected == 1))


def test_an_annotation_that_two_files_have_is_kept_once(build, save):
    keypoints = clean()
    keypoints["annotations"] = keypoints["annotations"][1:3]
    dataset = build([save(clean()), second := save(keypoints)])
    assert_same_samples(dataset, build(CLEAN))
    assert [problem.place for problem in dataset.problems] == [
        f"{second}: annotation 2 (annotations[0])",
        f"{second}: annotation 3 (annotations[1])",
    ]


def test_different_images_whose_ids_collide(build, cli, tmp_path):
    files, folders = [], [tmp_path / "a", tmp_path / "b"]
    for number, (folder, names) in enumerate(zip(folders, ["cat dog", "dog eel"], strict=True)):
        source = document(((6, 8), [rectangle(0, 0, 4, 4), rectangle(4, 0, 6, 4, category_id=2)]))
        source["categories"] = [{"id": n, "name": name} for n, name in enumerate(names.split(), 1)]
        files.append(write(folder / "labels.json", source))
        save_image(folder / "1.png", 6, 8, value=number)
    with pytest.raises(InputError, match="give each file its own folder with --images"):
        build(files)
    store = tmp_path / "out"
    result = cli("run", *files, "--images", folders[0], "--images", folders[1], "-o", store)
    assert result.exit_code == 0
    dataset = workflow.open(store)
    names = [[dataset.classes[label] for label in sample.labels] for sample in dataset]
    assert names == [["cat", "dog"], ["dog", "eel"]]
    assert [sample.image.max() for sample in dataset] == [0, 1]
    assert [sample.image.max() for sample in workflow.open(store, folders[::-1])] == [1, 0]
    with pytest.raises(KeyError, match="Several images have the id 1"):
        dataset.by_id(1)
    with pytest.raises(InputError, match="'dog' and 'eel' would both be 2"):
        build(files, {"masks.labels": "id"}, images=folders)


def test_one_image_under_two_ids(build, save, tmp_path):
    other = clean()
    other["images"], other["annotations"] = [other["images"][0] | {"id": 99}], []
    with pytest.raises(InputError, match=r"is image 1 of .* but image 99 of"):
        build([CLEAN, save(other)], images=tmp_path)


def test_each_file_is_judged_on_its_own(build, save):
    many = document(*[((9, 9), [rectangle(0, 0, 4, 4)])] * 20)
    with pytest.raises(InputError, match=r"normalised_polygons\.json: most objects \(4 of 4\)"):
        build([save(many), CASES / "stop" / "normalised_polygons.json"])


@pytest.mark.parametrize("subset", [[3, 1], ["3", "001"], "3, 1", "list.txt"])
def test_a_subset(build, save, tmp_path, monkeypatch, subset):
    source = clean()
    source["annotations"][2]["category_id"] = "invalid, but of image 2"
    first, _, last = (image["file_name"] for image in source["images"])
    (tmp_path / "list.txt").write_text(f"images\\{last}\n{first.rpartition('.')[0]}\n")
    monkeypatch.chdir(tmp_path)
    dataset = build(save(source), subset=subset)
    assert (dataset.image_ids, dataset.problems) == ([1, 3], [])
    assert_array_equal(dataset[0].semantic, build(CLEAN)[0].semantic)


def test_a_subset_of_other_images(build):
    with pytest.raises(InputError, match="1 of its 2 entries name no image, such as 4"):
        build(CLEAN, subset=[1, 4])
    with pytest.raises(InputError, match="it is empty"):
        build(CLEAN, subset=[])
    with pytest.raises(InputError, match="name no image"):
        build(CLEAN, subset=["another folder/a.jpg"])


def test_sizes_from_the_images(build, save, tmp_path):
    source = clean()
    image = source["images"][1]
    path = tmp_path / image["file_name"]
    size = image.pop("height"), image.pop("width")
    with pytest.raises(InputError, match=r"image 2 .* no declared size.*--images"):
        build(source)
    with pytest.raises(InputError, match=r"no declared size, and .*cannot be read"):
        build(source, images=tmp_path)
    save_image(path, *size)
    dataset = build(source, images=tmp_path)
    assert_same_samples(dataset, build(CLEAN))
    assert [(each.kind, each.place) for each in dataset.problems] == [
        ("size_from_header", "image 2 (images[1])")
    ]
    save_image(path, *size, orientation=6)
    with pytest.raises(InputError, match="EXIF rotation, so it could be 30 x 20 or 20 x 30"):
        build(source, images=tmp_path)


def test_check_lists_everything(cli, save, tmp_path):
    source = clean()
    source["annotations"][0]["image_id"] = 50
    source["annotations"][2]["segmentation"] = [[1, 2, 3]]
    source["annotations"][3]["bbox"] = None
    turned, resized, _ = source["images"]
    save_image(tmp_path / turned["file_name"], turned["width"], turned["height"], orientation=8)
    save_image(tmp_path / resized["file_name"], 5, 5)
    path = save(source)
    before = sorted(tmp_path.rglob("*"))
    result = cli("check", path, "--images", tmp_path)
    assert result.exit_code == 1
    assert "Invalid: 2 objects\n  annotation 1 (annotations[0]): its image_id 50" in result.stdout
    assert "only after EXIF rotation\n  image 1 (images[0])" in result.stdout
    result = cli("check", path, "--images", tmp_path, "--json", "--set", "objects.invalid=skip")
    assert result.exit_code == 0
    assert json.loads(result.stdout)["counts"] == {
        "invalid": 2,
        "box_from_geometry": 1,
        "photograph_missing": 1,
        "photograph_size": 1,
        "photograph_turned": 1,
    }
    assert sorted(tmp_path.rglob("*")) == before


def test_check_goes_on_past_a_broken_file():
    broken = [CASES / "stop" / name for name in ("cut_short.json", "image_id_twice.json")]
    report = workflow.check([*broken, CLEAN])
    assert (len(report.errors), report.objects) == (2, 4)
    assert str(workflow.check(CLEAN)) == "3 images, 4 objects\nNo problems"


@pytest.mark.parametrize("path", sorted((CASES / "stop").iterdir()), ids=lambda path: path.name)
def test_check_fails_as_run_does(build, path):
    with pytest.raises(InputError) as raised:
        build(path)
    assert workflow.check(path).errors == [str(raised.value)]
