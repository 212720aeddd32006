"""Steps that draw a chain or a crop's size, and the antialiased filter."""

from collections import Counter

import numpy as np
import PIL.Image
import pytest
import scenes
from documents import document

from workflow import ConfigError, Loader
from workflow.training import Mirror, OneOf, RandomSizeCrop, Resize, ShortestSide, load_recipe

painted = scenes.painted


def results(step, dataset, count=300):
    sample = scenes.seeded(dataset[0], 0)
    return [step(sample) for _ in range(count)]


def test_one_of_draws_each_option_alike(painted):
    step = OneOf([Resize(4, 4), [Resize(9, 9), lambda sample: sample.crop(0, 0, 5, 5)], []])
    counts = Counter(each.height for each in results(step, painted))
    assert counts.keys() == {4, 5, painted[0].height}
    assert min(counts.values()) > 75


def test_validation_takes_the_first_option_and_no_crop(painted):
    step = OneOf([[RandomSizeCrop(2, 3), Mirror(), Resize(4, 6)], Resize(9, 9)])
    [batch] = Loader(painted, 23, False, transform=step, threads=0)
    for sample, stored in zip(batch, painted, strict=True):
        np.testing.assert_array_equal(sample.image, stored.resize(4, 6).image)


def test_one_of_is_read_from_toml(painted, tmp_path):
    (path := tmp_path / "recipe.toml").write_text(
        'test = []\n[[train]]\nstep = "one-of"\noptions = [{ step = "mirror" }, '
        '[{ step = "random-size-crop", min_size = 3, max_size = 4, square = true }]]'
    )
    sides = {each.height for each in results(load_recipe(path).train, painted, 30)}
    assert sides == {3, 4, painted[0].height}
    path.write_text(path.read_text().replace("mirror", "miror"))
    with pytest.raises(ConfigError, match=r"\[\[train\]\] number 1: .*options.*'mirror'"):
        load_recipe(path)


@pytest.mark.parametrize("square", [False, True])
def test_a_crop_takes_every_size_and_place_that_fits(painted, square):
    sample = scenes.seeded(painted[0], 0).resize(4, 6)
    sample.image = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)
    crops = (RandomSizeCrop(3, 5, square)(sample) for _ in range(500))
    found = {(each.height, each.width, *divmod(each.image[0, 0, 0] // 3, 6)) for each in crops}
    sizes = [(3, 3), (4, 4)] if square else [(h, w) for h in (3, 4) for w in (3, 4, 5)]
    assert found == {(h, w, y, x) for h, w in sizes for y in range(5 - h) for x in range(7 - w)}
    larger = RandomSizeCrop(50, 60, square)(sample)
    assert (larger.height, larger.width) == (4, 4 if square else 6)


def test_bad_settings_are_explained(painted):
    with pytest.raises(ConfigError, match="options cannot be"):
        OneOf([])
    with pytest.raises(ConfigError, match="is not a transform"):
        OneOf([Mirror])
    with pytest.raises(ConfigError, match="at most max_size"):
        RandomSizeCrop(5, 4)
    with pytest.raises(ConfigError, match="batch_size=1"):
        Loader(painted, transform=OneOf([ShortestSide(), Resize(8, 8, "fit-small-size")]))


def test_antialiased_is_pillows_bilinear_filter(tmp_path, client):
    pixels = np.random.default_rng(0).integers(0, 256, (90, 130, 3), np.uint8)
    [sample] = scenes.make_store(tmp_path, client, document(((90, 130), [])), [pixels])
    for height, width in [(89, 65), (44, 43), (7, 3), (200, 50), (30, 131), (133, 301)]:
        expected = PIL.Image.fromarray(pixels).resize((width, height), PIL.Image.BILINEAR)
        resized = sample.resize(height, width, "antialiased")
        np.testing.assert_allclose(resized.image, np.array(expected, int), atol=1)
        np.testing.assert_allclose(resized.mirror().image, np.array(expected, int)[:, ::-1], atol=1)
