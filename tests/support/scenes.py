"""Stores with images, in which every object is painted in a colour of its own."""

import json

import cv2
import numpy as np
import pytest
from documents import compressed_rle, document

import workflow

GROUND = (20, 20, 20)
COLOURS = np.array([(250, 0, 0), (0, 250, 0), (0, 0, 250), (250, 250, 0)], np.uint8)


def make_store(folder, client, source, arrays, config=None):
    """arrays: RGB, one for each of the document's images."""
    (folder / "images").mkdir(parents=True)
    for image, pixels in zip(source["images"], arrays, strict=True):
        cv2.imwrite(str(folder / "images" / image["file_name"]), pixels[..., ::-1])
    (folder / "annotations.json").write_text(json.dumps(source))
    config = {"objects.unusual": "allow", "store.partition_size": 5, **(config or {})}
    workflow.run(
        folder / "annotations.json", folder / "store.zarr", images=folder / "images",
        config=config, client=client, progress=False,
    )  # fmt: skip
    return workflow.open(folder / "store.zarr")


def painted_scene(random):
    """Object k is an ellipse with a hole, within quadrant k, in COLOURS[k]."""
    height, width = random.integers(40, 130, 2).tolist()
    pixels, entries = np.full((height, width, 3), GROUND, np.uint8), []
    y, x = np.mgrid[:height, :width]
    for quadrant in range(random.integers(1, 5)):
        centre = (np.array(divmod(quadrant, 2)) + random.uniform(0.4, 0.6, 2)) * (height, width) / 2
        radii = random.uniform(0.1, 0.19, 2) * (height, width)
        distance = np.hypot((y - centre[0]) / radii[0], (x - centre[1]) / radii[1])
        mask = (distance < 1) & ((distance > 0.3) | (x < centre[1]))
        pixels[mask] = COLOURS[quadrant]
        entries.append({"segmentation": compressed_rle(mask), "category_id": [30, 7][quadrant % 2]})
    return pixels, ((height, width), entries)


def painted_store(folder, client, images=23, config=None):
    random = np.random.default_rng(0)
    arrays, scenes = zip(*(painted_scene(random) for _ in range(images)), strict=True)
    return make_store(folder, client, document(*scenes, categories=(7, 30)), arrays, config)


@pytest.fixture(scope="module")
def painted(tmp_path_factory, client):
    return painted_store(tmp_path_factory.mktemp("painted"), client)


def seeded(sample, seed):
    sample.random = np.random.default_rng(seed)
    return sample


def geometry_of(sample):
    [layer] = sample.unedited().layers
    return layer.geometry
