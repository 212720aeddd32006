"""The steps of YOLO's augmentation that are not geometry alone. Effects follow Albumentations."""

import numpy as np
import pytest
import scenes
from documents import document, rectangle
from scenes import make_store, seeded

from workflow import ConfigError
from workflow.training import (
    Blur,
    Clahe,
    FitBoxes,
    Greyscale,
    Letterbox,
    LongestSide,
    MirrorPaste,
    SwapChannels,
)

painted = scenes.painted
TRIANGLE = {"segmentation": [[0, 0, 200, 0, 0, 100]], "bbox": [0, 0, 200, 100]}


@pytest.fixture
def scene(tmp_path, client):
    """Returns a function from annotations to a sample of 300 x 400 pixels of noise."""
    image = np.random.default_rng(0).integers(256, size=(1, 300, 400, 3), dtype=np.uint8)
    return lambda *entries: make_store(tmp_path, client, document(((300, 400), entries)), image)[0]


def test_sizes_and_places(scene):
    sample = scene(rectangle(0, 0, 400, 300))
    sizes = [LongestSide(size)(sample).image.shape[:2] for size in (1, 99, 800)]
    assert sizes == [(1, 1), (75, 99), (600, 800)]
    assert Letterbox(503, 500)(sample).boxes.tolist() == [[50, 101, 450, 401]]
    shrunk = Letterbox(150, 301, fill=(1, 2, 3))(sample)
    assert shrunk.boxes.tolist() == [[50, 0, 250, 150]]
    assert (shrunk.image[:, 250:] == (1, 2, 3)).all()


def test_a_cut_box_is_fitted_to_its_mask_and_a_whole_one_stays(scene):
    sample = scene(TRIANGLE, rectangle(150.25, 120.5, 190.75, 140.5), {"bbox": [90, 150, 30, 20]})
    fitted = FitBoxes()(sample.crop(100, 0, 300, 300))
    assert np.allclose(fitted.boxes[0], [0, 0, 100, 50], atol=1)
    assert fitted.boxes[1:].tolist() == [[50.25, 120.5, 90.75, 140.5], [0, 150, 20, 170]]
    assert FitBoxes()(sample.crop(150, 60, 200, 200)).stored_objects.tolist() == [1]


@pytest.mark.parametrize(("scale", "kept"), [(1, [0, 4]), (2, [0, 1, 4])])
def test_barely_visible_objects_are_dropped(scene, scale, kept):
    sample = scene(
        rectangle(300, 100, 303, 103),
        rectangle(300, 110, 302, 150),  # two pixels wide
        rectangle(95, 200, 400, 203),  # over a hundred times as long as it is wide
        rectangle(0, 0, 99, 99),  # 9 x 9 is left: under a hundredth
        rectangle(0, 0, 101, 101),
    )
    cut = sample.crop(90, 90, 310, 210).resize(210 * scale, 310 * scale)
    assert FitBoxes()(cut).stored_objects.tolist() == kept


def test_mirror_images_are_pasted_where_they_hide_little(scene):
    sample = scene(
        rectangle(180, 0, 220, 40),  # It would hide itself.
        rectangle(10, 100, 50, 140, category_id=2),
        rectangle(10, 200, 50, 240, iscrowd=1),
        rectangle(155, 250, 205, 290, category_id=3),  # It hides a fifth of itself.
    )
    pasted = MirrorPaste(0.5)(sample)
    assert pasted.boxes[4:].tolist() == [[350, 100, 390, 140]]
    expected = sample.image.copy()
    expected[100:140, 350:390] = expected[100:140, 49:9:-1]
    assert np.array_equal(pasted.image, expected)
    assert MirrorPaste(1)(sample).labels[4:].tolist() == [2, 3]
    assert len(MirrorPaste(1)(sample.select([])).boxes) == 0


@pytest.mark.parametrize(
    ("step", "name", "options"),
    [
        (Blur(1, sizes=(5,)), "Blur", {"blur_limit": (5, 5)}),
        (Blur(1, "median", (7,)), "MedianBlur", {"blur_limit": (7, 7)}),
        (Greyscale(1), "ToGray", {}),
        (Clahe(1, (3, 3)), "CLAHE", {"clip_limit": (3, 3)}),
    ],
)
def test_effects_equal_those_of_albumentations(painted, step, name, options):
    effect = getattr(pytest.importorskip("albumentations"), name)(p=1, **options)
    sample = painted[0].resize(64, 80)
    changed = step(sample).mirror()
    assert np.array_equal(changed.image[:, ::-1], effect(image=sample.image)["image"])
    assert np.array_equal(changed.masks[..., ::-1], sample.masks)


@pytest.mark.parametrize("step", [Greyscale(0.2), SwapChannels(0.2)], ids=repr)
def test_an_effect_has_its_probability(painted, step):
    image = painted[0].image
    changed = [(step(seeded(painted[0], seed)).image != image).any() for seed in range(200)]
    assert 25 < sum(changed) < 55


def test_an_even_blur_is_refused():
    with pytest.raises(ConfigError, match="Give odd numbers"):
        Blur(sizes=(3, 4))
