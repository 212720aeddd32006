"""A crop of a large, crowded image reads only its window, and equals that of the whole image."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest
import scenes
from documents import document, rectangle
from image_files import tiff
from numpy.testing import assert_allclose, assert_array_equal
from scenes import geometry_of, seeded

import workflow
from workflow import Loader, training
from workflow.dataset.samples import sources
from workflow.training import Compose, FixedCrop, Mirror, ObjectCrop

pytestmark = pytest.mark.slow
painted = scenes.painted
SIZE = 4100, 4200


@pytest.fixture(scope="module")
def large(tmp_path_factory, client):
    """3,000 small objects of class 1, two of class 2, and a long diagonal of class 3."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("large")
    corners = random.uniform(-10, 4090, (3000, 2))
    boxes = np.hstack([corners, corners + random.uniform(11, 70, (3000, 2))]).round(1).tolist()
    objects = [
        rectangle(*box, score=0.5, colour=k) | {"keypoints": [*box[2:], 2]}
        for k, box in enumerate(boxes)
    ]
    objects[7]["category_id"] = objects[900]["category_id"] = 2
    objects[8]["iscrowd"] = 1
    objects.append({"segmentation": [[0, 0, 9, 0, 4009, 4000, 4000, 4000]], "category_id": 3})
    source = document((SIZE, objects), categories=(1, 2, 3))
    source["images"][0]["file_name"] = "large.tif"
    pixels = np.add.outer(np.arange(SIZE[0]), np.arange(SIZE[1]) * 7).astype("u1")
    (folder / "large.tif").write_bytes(
        tiff(np.dstack([pixels, ~pixels, pixels >> 1]), tile=(256, 256))
    )
    config = {"objects.unusual": "allow"}
    workflow.run(
        source, folder / "store.zarr", folder, config=config, client=client, progress=False
    )
    return workflow.open(folder / "store.zarr")


def edited(sample):
    sample.labels[::2], sample.boxes[0] = 3, (0, 0, 4000, 4000)
    return sample


@pytest.mark.parametrize(
    "steps",
    [
        [FixedCrop(200, 300)],
        [Mirror(1), training.Resize(3000, 5000), FixedCrop(150, 150, emit="overlap"), Mirror(1)],
        [training.Affine(90, 0.4, (0.5, 2), height=120, width=160)],
        [lambda s: s.pad(50, 9, 4300, 4200), lambda s: s.crop(0, 0, 300, 200)],
        [edited, FixedCrop(200, 200, emit="overlap")],
        [ObjectCrop(128, 128), training.CopyPaste(1, others=ObjectCrop(128, 128))],
    ],
)
def test_it_equals_the_same_steps_on_the_whole_image(large, steps, monkeypatch):
    found = [Compose(steps)(seeded(large[0], seed)) for seed in range(2)]
    names = "image", "semantic", "instance", "masks", "labels", "stored_objects", "annotation_ids"
    names += "attributes", "is_crowd", "scores", "origin"
    close = "boxes", "areas", "keypoints"
    for sample in found:
        _ = [getattr(sample, name) for name in (*names, *close, "polygons", "rois")]
        assert (
            len(sample.stored.labels) == 3001 > 100 > len(sample.unedited().stored_column("labels"))
        )
    monkeypatch.setattr(sources, "LARGE_PIXELS", 2**40)
    for seed, sample in enumerate(found):
        due = Compose(steps)(seeded(large[0], seed))
        for name in names:
            assert_array_equal(getattr(sample, name), getattr(due, name), name)
        for name in close:
            assert_allclose(getattr(sample, name), getattr(due, name), 1e-4, 1e-2, err_msg=name)
        assert str(sample.polygons) == str(due.polygons)
        assert_array_equal(sample.rois.matches, due.rois.matches)
        assert_allclose(sample.rois.mask_targets, due.rois.mask_targets, atol=0.01)
    assert sum(len(sample.labels) for sample in found) > 4


@pytest.mark.parametrize("step", [FixedCrop(128, 128), ObjectCrop(128, 128)])
def test_a_loader_reads_and_keeps_only_the_window(large, step, monkeypatch):
    loader = Loader(large[[0] * 40], 40, transform=Compose([Mirror(), step]), threads=0)
    list(loader)
    monkeypatch.delattr(sources.Source, "_rows_of")  # It reads a whole image's column.
    monkeypatch.delattr(sources.Source, "rle_text")
    tracemalloc.start()
    [batch] = loader
    for sample in batch:
        assert sample.instance.shape == (128, 128, 1) and len(sample.areas) == len(sample.masks)
    kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*/images/*")])
    tracemalloc.stop()
    assert sum(each.size for each in kept.statistics("filename")) < SIZE[0] * SIZE[1]


def test_an_object_crop_draws_classes_evenly_and_holds_the_object(large):
    step, classes, whole = ObjectCrop(96, 80), Counter(), []
    rare = large[0].boxes[[7, 900]]
    for seed in range(150):
        sample = step(seeded(large[0], seed))
        assert (sample.height, sample.width) == (96, 80)
        classes.update(set(sample.labels[sample.has_mask].tolist()))
        assert sample.has_mask.any()
        for box in sample.boxes[sample.labels == 2]:
            errors = np.abs(rare[:, 2:] - rare[:, :2] - (box[2:] - box[:2])).max(axis=1)
            whole.append((errors.min() < 1e-2, *box[:2]))
    assert 35 < classes[2] < 65 and 35 < classes[3] < 70
    # A window for another class may cut one, once in a while.
    assert sum(not each[0] for each in whole) <= 1 and len(set(whole)) > 25
    by_chance = [ObjectCrop(96, 80, 1)(seeded(large[0], seed)).labels for seed in range(30)]
    assert not any(2 in labels for labels in by_chance)


def test_a_small_image_is_padded_with_the_ignore_index(painted, build):
    stored = painted[0]
    for step in (FixedCrop(200, 30, pad=True, fill=(1, 2, 3)), ObjectCrop(200, 30, fill=(1, 2, 3))):
        sample = step(seeded(painted[0], 0))
        left = -int(geometry_of(sample).x.offset)
        assert_array_equal(sample.image[: stored.height], stored.image[:, left : left + 30])
        assert_array_equal(sample.semantic[: stored.height], stored.semantic[:, left : left + 30])
        assert (sample.image[stored.height :] == (1, 2, 3)).all() and sample.height == 200
        assert (sample.semantic[stored.height :] == 255).all()
    assert ObjectCrop(5, 5)(build(document(((9, 9), [])))[0]).semantic.shape == (5, 5, 1)
