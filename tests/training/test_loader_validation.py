"""Validation draws nothing unless it is told to. The oracles are the fixed steps, written out."""

import pickle
import shutil

import pytest
import scenes
from numpy.testing import assert_array_equal
from scenes import geometry_of

from workflow import ConfigError, InputError, Loader, training
from workflow.training import (
    Affine,
    Compose,
    CopyPaste,
    Distort,
    Expand,
    FixedCrop,
    Hsv,
    LargeScaleJitter,
    Mirror,
    Mosaic,
    Normalise,
    ObjectCrop,
    OneOf,
    RandomSizeCrop,
    Resize,
    Rotate90,
    SampledCrop,
    Sampler,
    ShortestSide,
    load_recipe,
    loaders,
    transformable,
)
from workflow.training.transforms import recipes

painted = scenes.painted


def fitted(sample, side=64):
    scale = side / max(sample.height, sample.width)
    return transformable(sample).resize(round(sample.height * scale), round(sample.width * scale))


FIXED = [
    (Distort(), transformable),
    (Expand(1), transformable),
    (SampledCrop([Sampler((0.3, 0.6))]), transformable),
    (Mirror(), transformable),
    (RandomSizeCrop(5, 9), transformable),
    (OneOf([Resize(9, 9), Mirror(1)]), Resize(9, 9)),
    (Mirror(1, "vertical"), Mirror(1, "vertical")),
    *(
        (step, transformable)
        for step in (Rotate90(1), Affine(9), Mosaic(9, 9), CopyPaste(1), Hsv())
    ),
    *(
        (getattr(training, name)(), transformable)
        for name in ("Blur", "Clahe", "FitBoxes", "Greyscale", "MirrorPaste", "SwapChannels")
    ),
    (training.LongestSide(20, interpolation=["cubic", "linear"]), training.LongestSide(20)),
    (training.Letterbox(20, 30, interpolation=["area", "linear"]), training.Letterbox(20, 30)),
    (ObjectCrop(30, 99), FixedCrop(30, 99, "centre", pad=True, emit="overlap")),
    (Mirror(1), Mirror(1)),
    (Normalise(9), Normalise(9)),
    (FixedCrop(30, 31), FixedCrop(30, 31, "centre")),
    (Resize(20, 30, interpolation=["cubic", "linear"]), Resize(20, 30)),
    (
        ShortestSide([30, 50, 40], interpolation=["area", "cubic"]),
        ShortestSide(50, interpolation="area"),
    ),
    (
        LargeScaleJitter(64, 64, interpolation=["area", "linear"]),
        lambda sample: fitted(sample).pad(0, 0, 64, 64, (128, 128, 128)),
    ),
    (
        Compose([Compose([Distort(), Compose([Mirror()])]), lambda s: s.crop(1, 2, 30, 20)]),
        lambda sample: transformable(sample).crop(1, 2, 30, 20),
    ),
    (load_recipe("mask-rcnn").train, load_recipe("mask-rcnn").test),
]


def samples(loader):
    return [sample for batch in loader.epoch(0) for sample in batch]


def mirrored(loader):
    return [geometry_of(transformable(sample)).x.scale < 0 for sample in samples(loader)]


def test_every_step_is_covered():
    assert set(recipes._STEPS.values()) <= {type(step) for step, _ in FIXED}


@pytest.mark.parametrize(("transform", "fixed"), FIXED)
def test_random_steps_are_left_out_or_fixed(painted, transform, fixed):
    paired = loaders(painted, painted, transform=transform)[1]
    for loader in (paired, Loader(painted, shuffle=False, transform=transform)):
        for sample in next(iter(loader)):
            expected = fixed(painted[sample.index])
            assert_array_equal(sample.planes, expected.planes)
            assert_array_equal(sample.boxes, expected.boxes)


def test_training_still_draws_and_validation_pickles(painted):
    transform = Compose([LargeScaleJitter(64, 64, (2, 3)), Mirror()])
    train, validation = pickle.loads(pickle.dumps(loaders(painted, painted, transform=transform)))
    assert set(mirrored(train)) == {True, False} and set(mirrored(validation)) == {False}
    for sample in samples(validation):
        x, width = geometry_of(sample).x, fitted(sample.stored, 128).width
        assert abs(-2 * x.offset - max(width - 64, 0)) <= 1


@pytest.mark.parametrize(
    "function",
    [
        lambda sample: sample if sample.random.random() < 0.5 else None,
        lambda sample: Mirror()(sample),
        lambda sample: Mirror()(sample.dataset[0]),
        lambda sample: (Mirror()(sample) for _ in range(2)),
    ],
)
def test_a_function_that_draws_is_refused(painted, function):
    for transform in (function, Compose([Resize(9, 9), function])):
        train, validation = loaders(painted, painted, transform=transform)
        assert samples(train)
        with pytest.raises(ConfigError, match="val_transform"):
            samples(validation)


def test_draws_after_the_transform_follow_the_seed(painted):
    def drawn(transform):
        return [s.random.random() for s in samples(Loader(painted, 8, False, transform=transform))]

    assert drawn(Resize(9, 9)) == drawn(None)


def test_a_transform_that_is_given_for_validation_runs_as_it_is(painted, tmp_path):
    (tmp_path / "recipe.toml").write_text('train = []\n[[test]]\nstep = "mirror"')
    expected = mirrored(Loader(painted, selection="sequential", transform=Mirror()))
    for loader in (
        loaders(painted, painted, transform=Distort(), val_transform=Mirror())[1],
        loaders(painted, painted, transform=(Distort(), Mirror()))[1],
        loaders(painted, painted, transform=tmp_path / "recipe.toml")[1],
        Loader(painted, shuffle=False, val_transform=Mirror()),
    ):
        assert mirrored(loader) == expected
    assert not any(mirrored(loaders(painted, painted, transform=(Mirror(1), None))[1]))
    with pytest.raises(ConfigError, match="val_transform"):
        loaders(painted, painted, transform=(None, None), val_transform=Mirror())


def test_loaders_takes_opens_options(painted, tmp_path):
    store, [stored] = painted.location, painted.image_folders
    moved = str(shutil.copytree(stored, tmp_path / "moved"))

    def folders(*stores, **options):
        return [loader.dataset.image_folders[0] for loader in loaders(*stores, **options)]

    assert folders(store, store, images=moved, exif="apply", seed=1) == [moved, moved]
    assert folders(store, store, images=(moved, stored)) == [moved, stored]
    assert folders(painted, store, images=(None, moved)) == [stored, moved]
    with pytest.raises(ConfigError, match="open already, so images="):
        loaders(painted, store, images=moved)
    with pytest.raises(InputError, match=r"1\.png"):
        samples(loaders(store, store, images=(moved, tmp_path))[1])
