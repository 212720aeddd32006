"""`images.store`: the pixels are in the store, as plain Zarr, and no folder is needed."""

import pickle
import shutil

import numpy as np
import pytest
import tensorstore
import zarr
from documents import document, rectangle
from image_files import BYTES, LARGE, TWELVE, UNIT, WORDS, jpeg, png, tiff
from numpy.testing import assert_array_equal
from PIL import Image

import workflow
from workflow import ConfigError, ImageError, InputError, StoreError
from workflow.store import layout
from workflow.tasks import plan

pytestmark = pytest.mark.slow

STORE = {"images.store": True}


@pytest.fixture
def write(tmp_path, save):
    """Write files, each with its size, into tmp_path/images. Returns the annotations' path."""

    def write(*files):
        (tmp_path / "images").mkdir(exist_ok=True)
        source = document(*[(size, [rectangle(2, 3, 20, 25)]) for _, size in files])
        for image, (content, _) in zip(source["images"], files, strict=True):
            image["file_name"] = f"{image['id']}.img"
            (tmp_path / "images" / image["file_name"]).write_bytes(content)
        return save(source)

    return write


def small(*files):
    return [(file, BYTES.shape[:2]) for file in files]


def test_mixed_images_come_back_as_their_files_give_them(write, build, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_PIXEL_SHARD_BYTES", 2**23)
    large = [(tiff(LARGE, rowsperstrip=9), (1400, 1530)), (png(LARGE[:1390]), (1390, 1530))]
    files = small(jpeg(), jpeg(mode="L"), png(WORDS[..., :4]), png(TWELVE[..., :3], 12))
    files += small(tiff(UNIT[..., :5].astype("f4")), tiff(WORDS[..., :1], photometric="miniswhite"))
    config = STORE | {"store.partition_size": 5}
    stored = build(write(*large, *files), config, images=tmp_path / "images")
    moved = (tmp_path / "images").rename(tmp_path / "moved")
    from_files = workflow.open(stored.path, images=moved)
    assert stored.has_images and not stored.image_folders
    ours = zarr.open(stored.path, mode="r")["images/pixels"]
    spec = {"driver": "zarr3", "kvstore": f"file://{stored.path}/images/pixels/"}
    theirs = tensorstore.open(spec).result()
    assert (ours.shape, ours.dtype) == ((8, 1400, 1530, 5), np.float32)
    for sample, other in zip(pickle.loads(pickle.dumps(stored)), from_files, strict=True):
        values = other.photograph.pixels().values
        assert_array_equal(sample.photograph.pixels().values, values, strict=True)
        assert_array_equal(sample.image, other.image, strict=True)
        window = np.s_[9 : sample.height // 2, 20 : sample.width - 1]
        assert_array_equal(sample.photograph.decode(window), other.image[window])
        own = sample.index, *map(slice, values.shape)
        assert np.array_equal(ours[own], values)
        assert np.array_equal(theirs[own].read().result(), values)
    assert workflow.verify(stored.path) == []


def test_nothing_needs_the_folder(write, build, tmp_path, cli, web):
    dataset = build(write(*small(png(BYTES[..., :3]))), STORE, images=tmp_path / "images")
    shutil.rmtree(tmp_path / "images")
    for each in (dataset, workflow.open(f"{web.url}/{dataset.path.name}")):
        [[sample]] = workflow.Loader(each, 1)
        assert_array_equal(sample.image, BYTES[..., :3])
    assert cli("export", dataset.path, "-o", tmp_path / "yolo", "--format", "yolo").exit_code == 0
    assert_array_equal(Image.open(tmp_path / "yolo/images/train/1.png"), BYTES[..., :3])
    assert cli("info", dataset.path).exit_code == 0
    assert cli("preview", dataset.path, "-o", tmp_path / "sheet.png").exit_code == 0
    assert len(Image.open(tmp_path / "sheet.png").getcolors(2**24)) > 9999
    with pytest.raises(ConfigError, match="cannot turn the pixels that are in the store"):
        workflow.open(dataset.path, exif="apply")


def test_stored_pixels_follow_the_range_and_the_bands(write, build, tmp_path):
    dataset = build(write(*small(tiff(TWELVE))), STORE, images=tmp_path / "images")
    with pytest.raises(ConfigError, match=r"such as \[0, 4095\]"):
        _ = dataset[0].image
    [sample] = workflow.open(dataset.path, pixel_range=(0, 4095), bands=(6, 1, 4))
    assert_array_equal(sample.image, np.rint(TWELVE[..., [6, 1, 4]] / 4095 * 255))


def test_a_run_continues_after_a_bad_image_and_after_a_repair(write, client, tmp_path):
    good, store = png(BYTES[..., :3]), tmp_path / "out.zarr"
    source = write(*small(good, good, good[:-99]))

    def run(store=store, **options):
        config = STORE | {"store.partition_size": 1}
        workflow.run(source, store, tmp_path / "images", config, client, **options)
        return {path.name: path.read_bytes() for path in store.glob("images/pixels/c*")}

    with pytest.raises(ImageError, match=r"3\.img: not an image"):
        run()
    assert (store / "_workflow/job.json").exists()
    (tmp_path / "images/3.img").write_bytes(good)
    clean = run(tmp_path / "clean.zarr")
    assert run() == clean
    (store / "images/pixels/c.1.0.0.0").write_bytes(clean["c.0.0.0.0"])
    with pytest.raises(StoreError, match=r"images/pixels/c\.1\.0\.0\.0 is damaged"):
        _ = workflow.open(store)[1].image
    assert [each.image_ids for each in workflow.verify(store, repair=True)] == [[2]]
    assert run() == clean
    (tmp_path / "images/3.img").write_bytes(good[:-99])
    with pytest.raises(ImageError):
        run(overwrite=True)
    assert workflow.verify(store) == []


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (tiff(BYTES.astype("i8")), r"2\.img: its values are int64, and no dtype holds both"),
        (png(BYTES[1:, :, :3]), r"2\.img: the image is 31 x 48"),
        (b"", r"2\.img: not an image"),
    ],
    ids=["dtype", "size", "empty"],
)
def test_bad_images_are_refused_before_any_work(write, build, tmp_path, other, message):
    source = write(*small(tiff(UNIT.astype("f4")), other))
    with pytest.raises(InputError, match=message):
        build(source, STORE, images=tmp_path / "images")
    with pytest.raises(InputError, match=r"images\.store needs the images"):
        build(source, STORE)
    assert not list(tmp_path.glob("*.zarr/**/job.json"))


def test_partitions_are_cut_so_that_their_pixels_fit(write, build, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_PARTITION_BYTES", 100_000)
    dataset = build(write(*small(*[tiff(UNIT)] * 4)), STORE, images=tmp_path / "images")
    assert dataset.reader.manifest.layout.partition_size == 2  # One waits, of 98,304 bytes.
