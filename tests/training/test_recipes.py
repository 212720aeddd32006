import pytest
from numpy.testing import assert_array_equal

from workflow import ConfigError, ops
from workflow.training import (
    Distort,
    Expand,
    LargeScaleJitter,
    Mirror,
    Normalise,
    Resize,
    SampledCrop,
    Sampler,
    ShortestSide,
    load_recipe,
)


@pytest.fixture
def read(tmp_path):
    def write_and_load(text, encoding="utf-8"):
        (tmp_path / "recipe.toml").write_text(text, encoding)
        return load_recipe(tmp_path / "recipe.toml")

    return write_and_load


@pytest.mark.parametrize("name", ["voc", "coco"])
def test_the_ssd_presets_are_caffes(name):
    recipe = load_recipe(f"ssd300-{name}")
    samplers = [Sampler(max_trials=1)] + [
        Sampler((0.3, 1), (0.5, 2), (least, 1), max_trials=50, max_samples=1)
        for least in (0.1, 0.3, 0.5, 0.7, 0.9, 0)
    ]
    filters = ["linear", "area", "nearest", "cubic", "lanczos"]
    resize = Resize(300, 300, interpolation=filters, reduced_decoding=True)
    normalise = Normalise((104, 117, 123), channels="bgr")
    steps = Distort(), Expand(), SampledCrop(samplers), resize, Mirror(), normalise
    assert (recipe.train.steps, recipe.test.steps) == (steps, (Resize(300, 300), normalise))
    assert_array_equal(recipe.priors, ops.ssd300_priors(name))


def test_the_mask_rcnn_presets():
    usual, jittered = load_recipe("mask-rcnn"), load_recipe("mask-rcnn-lsj")
    assert jittered.train.steps == (LargeScaleJitter(), Mirror())
    assert usual.test.steps == jittered.test.steps == (ShortestSide(),)
    assert usual.priors is None


def test_a_file_replaces_parts_of_its_base(read):
    text = """base = "ssd300-coco"
        [[train]]
        step = "resize"
        height = 512
        width = 512
        [priors]
        image_size = [512, 512]
        grids = [2]
        scales = [0.5, 0.9]
        ratios = [[2]]
    """
    recipe = read(text, "utf-8-sig")
    assert recipe.train.steps == (Resize(512, 512),)
    assert recipe.test.steps == load_recipe("ssd300-voc").test.steps
    assert recipe.priors.shape == (16, 4)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ('step = "miror"', "Did you mean 'mirror'"),
        ("probability = 1", "name the step"),
        ('step = "mirror"\nprobabilty = 1', "Did you mean 'probability'"),
        ('step = "mirror"\nprobability = 50', "probability cannot be 50"),
        ('step = "resize"\nheight = 9', "needs width"),
        ('step = "shortest-side"\ninterpolation = "bilinear"', "Choose from: .*linear"),
        ('step = "distort"\ncontrast = [2, 1]', "lesser number first"),
        ('step = "normalise"\nmean = nan', "finite"),
        ('step = "normalise"\nscale = []', "length >= 1"),
        ('step = "sampled-crop"\nsamplers = []', "samplers cannot be"),
        ('step = "sampled-crop"\nsamplers = [{ jacard = [0, 1] }]', "Did you mean 'jaccard'"),
        ('step = "sampled-crop"\nsamplers = [{}]\nmin_overlap = 0.5', 'emit = "overlap"'),
    ],
)
def test_a_bad_step_is_named(read, step, message):
    with pytest.raises(ConfigError, match=rf"recipe.toml: \[\[train\]\] number 1: .*{message}"):
        read(f"test = []\n[[train]]\n{step}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train = []", r"\[\[test\]\] table"),
        ('test = []\n[train]\nstep = "mirror"', r"\[\[train\]\] table"),
        ("[[trian]]", "Did you mean 'train'"),
        ('base = "ssd"', "no preset 'ssd'"),
        ('base = "mask-rcnn"\npriors = "coco"', "ssd300-coco"),
        ('base = "mask-rcnn"\npriors = { grids = [1] }', "ops.ssd_priors"),
        ("train = [", "not valid TOML"),
    ],
)
def test_a_bad_file_is_explained(read, text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)
