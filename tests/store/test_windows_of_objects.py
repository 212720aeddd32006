"""A window's masks and objects are those of the whole image, and cost no pass over it."""

import numpy as np
import pytest
from documents import document, rectangle
from numpy.testing import assert_array_equal
from oracles import object_rle
from pycocotools import mask as coco_mask

from workflow.store import codec
from workflow.store.image_objects import ImageObjects

pytestmark = pytest.mark.slow

SIZE = 4100, 4200


@pytest.fixture
def scene(build):
    random = np.random.default_rng(0)
    corners = random.uniform(-50, 4150, (400, 2))
    boxes = np.hstack([corners, corners + random.choice([3, 40, 255, 256, 900], (400, 2))]).round(1)
    objects = [rectangle(*box, score=0.5) for box in boxes.tolist()]
    objects[0]["bbox"] = [4000, 4000, 9, 9]  # far from its mask
    objects[1] = {"bbox": [600, 700, 0, 0]}
    objects[2]["segmentation"].append([1, 1, 9, 1, 9, 9])
    first = (SIZE, [rectangle(1, 1, 5, 5)] * 3)
    return build(document(first, (SIZE, objects), (SIZE, []))), objects


def test_objects_are_found_by_box_and_mask(scene):
    dataset, annotations = scene
    objects, sample = ImageObjects(dataset.reader, 0, 1), dataset[1]
    extents = sample.boxes.copy()
    for extent, each in zip(extents, annotations, strict=True):
        if "segmentation" in each:
            x, y, width, height = coco_mask.toBbox(object_rle(each["segmentation"], *SIZE))
            if width:
                extent[:2] = np.minimum(extent[:2], (x, y))
                extent[2:] = np.maximum(extent[2:], (x + width, y + height))
    low = np.floor(extents[:, :2])
    high = np.maximum(np.ceil(extents[:, 2:]), low + 1)
    corners = np.random.default_rng(1).integers(-600, 4700, (300, 2))
    for corner in [*corners, (600, 700), (88, 188), (0.5, 0.5)]:
        expected = np.flatnonzero(((low < np.add(corner, 512)) & (high > corner)).all(axis=1))
        assert_array_equal(objects.find(*corner, *np.add(corner, 512)), expected, strict=True)
    assert len(objects.find(-1e6, -1e6, 1e6, 1e6)) == len(objects) == 400
    assert not len(ImageObjects(dataset.reader, 0, 2).find(0, 0, 4200, 4100))

    for chosen in (np.array([0, 1, 2, 57, 399]), np.arange(400), np.arange(0)):
        for name in ("boxes", "is_crowd", "has_mask", "scores", "keypoints"):
            found = objects.rows(f"objects/{name}", chosen)
            assert_array_equal(found, getattr(sample, name)[chosen], strict=True)
        assert objects.entries("objects/id", chosen) == [4 + number for number in chosen]
        text, offsets = objects.rle_text(chosen)
        for place, (number, polygons) in enumerate(
            zip(chosen, objects.polygons(chosen), strict=True)
        ):
            given = annotations[number].get("segmentation", [])
            assert [each.ravel().tolist() for each in polygons] == [
                np.float32(each).tolist() for each in given
            ]
            if given:
                own = text[offsets[place] : offsets[place + 1]].tobytes()
                assert own == object_rle(given, *SIZE)["counts"]


def test_a_window_decodes_only_its_own_tiles(scene, monkeypatch):
    dataset, decoded, decode = scene[0], [], codec.decode_chunk
    whole = dataset[1].instance
    ImageObjects(dataset.reader, 0, 1).find(0, 0, 1, 1)
    monkeypatch.setattr(codec, "decode_chunk", lambda *a: decoded.append(1) or decode(*a))
    for window, tiles in ((np.s_[250:762, 512:1024], 6), (np.s_[4099:, :], 17), (np.s_[9:9, :], 0)):
        decoded.clear()
        found = dataset.reader.mask("masks/instance", 0, 1, *SIZE, window=window)
        assert_array_equal(found, whole[window], strict=True)
        assert len(ImageObjects(dataset.reader, 0, 1).find(0, 0, 999, 999))
        assert len(decoded) == tiles


def test_merging_a_row_of_tiles_at_a_time_changes_no_byte(build, save, monkeypatch):
    corners = np.random.default_rng(0).integers(0, 4000, (2, 60, 2))
    scenes = [(SIZE, [rectangle(x, y, x + 99, y + 300) for x, y in c.tolist()]) for c in corners]
    source, stores = save(document(scenes[0], (SIZE, []), scenes[1])), []
    for most in (10**9, 0):
        monkeypatch.setattr("workflow.kernels.backend._LOOKS_A_TILE", most)
        path = build(source).path
        files = [*path.glob("masks/*/c.*"), *path.glob("_workflow/records/*")]
        stores.append({file.relative_to(path): file.read_bytes() for file in files})
    assert stores[0] == stores[1]
