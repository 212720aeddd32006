"""Missing and broken image files stop the loader, unless it may skip them."""

import shutil

import cv2
import numpy as np
import pytest
import scenes
from documents import document
from numpy.testing import assert_array_equal

import workflow
from workflow import InputError, Loader, StoreError, training
from workflow.errors import ImageError

BAD = {2: "no such file", 3: "decoded", 11: "annotated as"}
GOOD = [index for index in range(23) if index not in BAD]
painted = scenes.painted
pytestmark = pytest.mark.filterwarnings("ignore:The loader skips")


@pytest.fixture(scope="module")
def broken(painted, tmp_path_factory):
    folder = shutil.copytree(painted.image_folders[0], tmp_path_factory.mktemp("broken") / "images")
    missing, cut, small = (folder / painted.file_names[index] for index in BAD)
    missing.unlink()
    cut.write_bytes(cut.read_bytes()[:40])
    cv2.imwrite(str(small), np.zeros((3, 3, 3), np.uint8))
    return workflow.open(painted.location, images=folder)


def indices(samples):
    return [sample.index for sample in samples]


def ssd(dataset, **options):
    collate = training.SsdCollation()
    return Loader(dataset, 4, False, transform="ssd300-voc", collate=collate, **options)


@pytest.mark.parametrize("threads", [0, 2])
def test_the_loader_stops_by_default_and_past_its_limit(broken, threads):
    for most, index in enumerate(BAD):
        options = {"max_bad_images": most} if most else {}
        with pytest.raises(ImageError, match=rf"(?s)/{broken.file_names[index]}.*max_bad_images"):
            list(ssd(broken, threads=threads, **options))


@pytest.mark.parametrize("threads", [0, 2])
def test_bad_images_are_skipped_named_and_counted(painted, broken, threads):
    loader = ssd(broken, threads=threads, max_bad_images=3)
    with pytest.warns(UserWarning, match="skips an image") as warned:
        passes = [np.concatenate([batch.images for batch in loader]) for _ in range(2)]
    expected = np.concatenate([batch.images for batch in ssd(painted)])[GOOD]
    assert_array_equal(passes, [expected, expected])
    assert len(warned) == 3 and list(loader.skipped.values()) == [2, 2, 2]
    for error, (index, cause) in zip(loader.skipped, BAD.items(), strict=True):
        assert f"/{broken.file_names[index]}" in error and cause in error


@pytest.mark.parametrize("threads", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"load": ["planes"]},
        {"transform": lambda sample: sample.image},
        {"collate": lambda samples: [sample.image for sample in samples]},
        {"collate": training.DenseCollation()},
        {"collate": training.SemanticCollation(), "transform": training.Mirror(), "load": ()},
    ],
)
def test_each_image_is_decoded_once(painted, broken, monkeypatch, options, threads):
    calls, decode = [], cv2.imdecode
    monkeypatch.setattr(cv2, "imdecode", lambda *given: calls.append(1) or decode(*given))
    list(Loader(painted, threads=threads, max_bad_images=3, **options))
    assert len(calls) == 23
    loader = Loader(broken, threads=threads, max_bad_images=3, **options)
    assert len(list(loader)) == 3 and (loader.timings.samples, len(loader.skipped)) == (20, 3)


def test_no_training_rank_misses_a_step_and_threads_change_nothing(broken):
    def shares(threads):
        options = {"world_size": 2, "collate": indices, "max_bad_images": 3, "threads": threads}
        return [list(Loader(broken, 1, rank=rank, **options)) for rank in range(2)]

    one, other = shares(0)
    assert len(one) == len(other) == 12 and [one, other] == shares(3)
    assert {index for [index] in one + other} == set(GOOD)


def test_images_that_are_not_loaded_are_not_skipped(broken):
    loader = Loader(broken, 23, False, collate=indices, load=["semantic"], max_bad_images=3)
    assert list(loader) == [list(range(23))] and not loader.skipped


@pytest.mark.parametrize("shuffle", [True, False])
def test_nothing_else_is_skipped(painted, build, tmp_path, shuffle):
    def run(dataset, **options):
        list(Loader(dataset, shuffle=shuffle, max_bad_images=1000, **options))

    with pytest.raises(FileNotFoundError):
        run(painted, transform=lambda _: (tmp_path / "mine").read_bytes())
    with pytest.raises(InputError, match="Resize it first"):
        run(painted, transform=training.FixedCrop(500, 500))
    with pytest.raises(InputError, match="does not know where"):
        run(build(document(((9, 9), []), ((9, 9), []))), load=["image"])
    with pytest.raises(ImageError, match="Check the folder"):
        run(workflow.open(painted.location, images=tmp_path))
    store = shutil.copytree(painted.location, tmp_path / "damaged.zarr")
    for shard in (store / "masks/semantic").rglob("*"):
        if shard.is_file() and shard.name != "zarr.json":
            shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(StoreError):
        run(workflow.open(store, images=painted.image_folders))
