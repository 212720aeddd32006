"""Sheets of transformed samples, against sheets of stores that hold those samples."""

import cv2
import numpy as np
import pytest
from documents import document, rectangle
from numpy.testing import assert_array_equal
from scenes import make_store

import workflow
from workflow import training

PIXELS = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)


def store_with(folder, client, box, pixels):
    return make_store(folder, client, document(((60, 80), [rectangle(*box)])), [pixels])


def sheet(dataset, path, **options):
    return cv2.imread(workflow.preview(dataset, path, size=160, **options).output)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory, client):
    return store_with(tmp_path_factory.mktemp("store"), client, (4, 10, 30, 40), PIXELS)


def test_a_recipes_training_steps_are_drawn(dataset, tmp_path, client, cli):
    mirrored = store_with(tmp_path, client, (50, 10, 76, 40), PIXELS[:, ::-1])
    recipe, output = tmp_path / "recipe.toml", tmp_path / "sheet.png"
    recipe.write_text('test = []\n[[train]]\nstep = "mirror"\nprobability = 1.0\n')
    for plain in (False, True):
        options = ["--size", 160, "--transform", recipe, *["--plain"] * plain]
        assert cli("preview", dataset.location, "-o", output, *options).exit_code == 0
        assert_array_equal(cv2.imread(str(output)), sheet(mirrored, output, plain=plain))
    result = cli("preview", dataset.location, "-o", output, "--transform", "mask-rcn")
    assert result.exit_code == 1 and "mask-rcn" in result.output


def test_the_seed_decides_the_augmentation(dataset, tmp_path):
    first, again, other = (
        sheet(dataset, tmp_path / "sheet.png", transform="ssd300-coco", seed=seed)
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_each_result_of_a_function_is_drawn(dataset, tmp_path):
    output = tmp_path / "sheet.png"
    drawn = workflow.preview(dataset, output, size=160, transform=lambda s: [s, s.mirror()])
    assert drawn.image_ids == [1, 1]
    for transform in (lambda s: None, lambda s: s.boxes, training.Mirror):
        with pytest.raises(workflow.WorkflowError, match="transform"):
            workflow.preview(dataset, output, transform=transform)


def test_a_pixel_range_sets_black_and_white(dataset, tmp_path, client, cli):
    deep = store_with(tmp_path, client, (4, 10, 30, 40), PIXELS.astype(np.uint16) * 4)
    output, options = tmp_path / "sheet.png", ["--size", 160, "--pixel-range", 0, 1020]
    assert cli("preview", deep.location, "-o", output, *options).exit_code == 0
    assert_array_equal(cv2.imread(str(output)), sheet(dataset, output))
