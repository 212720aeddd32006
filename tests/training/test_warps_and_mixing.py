"""The steps that rotate, recolour and mix images, and where a loader takes the others from."""

import colorsys
import pickle
from collections import Counter

import numpy as np
import pytest
import scenes
from numpy.testing import assert_allclose, assert_array_equal
from point_scenes import Scene
from scenes import COLOURS, seeded

from workflow import ConfigError, Loader
from workflow.images import decoding
from workflow.kernels.image.pixel_values import shift_hsv
from workflow.training import (
    Affine,
    Compose,
    CopyPaste,
    DetectionCollation,
    Hsv,
    Mirror,
    Mosaic,
    Resize,
    Rotate90,
    TransformAndCollate,
    load_recipe,
)
from workflow.training.loader import neighbours

painted = scenes.painted
MIXING = Compose(
    [Mosaic(64, 80, 0.8), CopyPaste(), Affine(20, 0.1, (0.7, 1.3), 5), Hsv(), Mirror()]
)


@pytest.fixture(scope="module")
def many(tmp_path_factory, client):
    return scenes.painted_store(tmp_path_factory.mktemp("many"), client, 150)


def test_mirrors_and_quarter_turns_are_exact(painted):
    stored, seen = painted[3], Counter()
    flipped = Mirror(1, direction="vertical")(stored)
    assert_array_equal(flipped.image, stored.image[::-1])
    assert_array_equal(flipped.masks, stored.masks[:, ::-1])
    assert_array_equal(flipped.boxes, flipped.spans.measure()[1])
    for seed in range(90):
        sample = Rotate90(0.75)(seeded(painted[3], seed))
        [turns] = [k for k in range(4) if np.array_equal(sample.image, np.rot90(stored.image, k))]
        assert_array_equal(sample.masks, np.rot90(stored.masks, turns, (1, 2)))
        assert_array_equal(sample.boxes, sample.spans.measure()[1])
        seen[turns] += 1
    assert min(seen[turns] for turns in range(4)) > 12


def test_affine_turns_anticlockwise_about_the_centre(painted):
    stored = painted[0]
    sample = Affine((90, 90), height=stored.width, width=stored.height)(painted[0])
    assert_array_equal(sample.image, np.rot90(stored.image))
    assert_array_equal(Affine()(painted[0]).image, stored.image)
    assert (Affine(scale=(0.5, 0.5))(painted[0]).image[0] == 114).all()


def test_affine_draws_from_its_ranges(painted):
    stored, draws = painted[0], []
    centre = np.array([stored.width, stored.height]) / 2
    for seed in range(300):
        matrix = scenes.geometry_of(Affine(30, 0.2, (0.5, 2))(seeded(stored, seed))).terms
        matrix = np.reshape(matrix, (2, 3))
        (cos, sin, _), shift = matrix[0], (matrix @ [*centre, 1] - centre) / centre / 2
        shear = scenes.geometry_of(Affine(shear=10)(seeded(stored, seed))).terms[1:4:2]
        draws.append([np.degrees(np.arctan2(sin, cos)), np.hypot(cos, sin), *shift, *shear])
    tan = np.tan(np.radians(10))
    assert_allclose(np.min(draws, axis=0), [-30, 0.5, -0.2, -0.2, -tan, -tan], rtol=0.06)
    assert_allclose(np.max(draws, axis=0), [30, 2, 0.2, 0.2, tan, tan], rtol=0.06)


@pytest.mark.parametrize("change", [(0, 1, 1), (0.013, 1.6, 0.7), (-0.4, 0.3, 1.4), (0.9, 0, 2)])
def test_hsv_is_colorsys(change):
    pixels = np.random.default_rng(0).integers(256, size=(20, 33, 3), dtype=np.uint8)
    pixels[0, :4] = [[0, 0, 0], [9, 9, 9], [255, 0, 0], [255, 0, 1]]

    def changed(colour):
        hue, saturation, value = colorsys.rgb_to_hsv(*colour / 255)
        moved = (hue + change[0]) % 1, min(saturation * change[1], 1), min(value * change[2], 1)
        return np.multiply(colorsys.hsv_to_rgb(*moved), 255)

    due = np.apply_along_axis(changed, 2, pixels)
    assert np.abs(shift_hsv(pixels, *change) - due).max() < 0.501


def test_hsv_changes_padding_too_and_nothing_else(painted):
    results = [
        Hsv(0, 0, 0.4)(seeded(painted[0], seed).pad(1, 0, 200, 200, (100,) * 3))
        for seed in range(80)
    ]
    levels = [each.image[0, 0, 0] for each in results]
    assert 60 <= min(levels) < 66 and 134 < max(levels) <= 140
    assert_allclose([each.image[0, 1, 0] for each in results], np.divide(levels, 5), atol=0.6)
    assert_array_equal(Hsv()(painted[0]).masks, painted[0].masks)


@pytest.mark.parametrize("long_side", [None, 40])
def test_a_mosaic_is_four_scaled_images_around_a_point(painted, long_side):
    step, quadrants = Mosaic(64, 80, long_side=long_side, interpolation="nearest"), set()
    for seed in range(40):
        sample = step(seeded(painted[seed % 23], seed))
        assert sample.image_id == sample.sources[0].image_id == painted[seed % 23].image_id
        assert len({each.index for each in sample.sources}) == 4
        scene, corners = None, []
        for stored, (_, (y, x)) in zip(sample.sources, sample.unedited().layers, strict=True):
            scale = (long_side or 80) / max(stored.height, stored.width)
            height, width = round(stored.height * scale), round(stored.width * scale)
            part = Scene.of(stored).resize(height, width)
            part = part.crop(-x.offset, -y.offset, 80, 64, (114,) * 3)
            scene = part if scene is None else scene.under(part)
            corners.append({(x.offset + a, y.offset + b) for a in (0, width) for b in (0, height)})
        [(x, y)] = set.intersection(*corners)
        assert max(abs(x - 40), abs(y - 32)) <= (long_side or 80) / 2
        quadrants.add((min(corners[0])[0] < x, min(y for _, y in corners[0]) < y))
        due = scene.painted()
        assert_array_equal(sample.image, due.image)
        assert_array_equal(sample.semantic[..., 0], due.semantic)
        assert_array_equal(sample.masks.transpose(1, 2, 0), due.masks[..., sample.stored_objects])
        assert set(np.flatnonzero(due.masks.any(axis=(0, 1)))) <= set(sample.stored_objects)
    assert len(quadrants) == 4


def test_random_chains_keep_each_colour_under_its_mask_and_box(painted):
    how = {"interpolation": "nearest"}
    steps = [
        Mosaic(90, 70, **how), CopyPaste(1, scale=(0.5, 1.5), **how), Rotate90(1), Mirror(1),
        Affine(180, 0.1, (0.6, 1.6), 20, **how), Mirror(1, "vertical"), Resize(60, 75, **how),
        CopyPaste(1, others=Compose([Mosaic(80, 80, **how), Affine(45, **how)]), **how),
    ]  # fmt: skip
    random, objects = np.random.default_rng(0), 0
    for seed in range(150):
        chain = Compose(steps[k] for k in random.integers(len(steps), size=random.integers(1, 5)))
        sample = chain(seeded(painted[seed % 23], seed))
        numbers = np.concatenate([np.arange(len(each.labels)) for each in sample.sources])
        image = np.where(sample.semantic == 255, 114, scenes.GROUND)
        for number, (mask, box) in enumerate(zip(sample.masks, sample.boxes, strict=True)):
            image[mask] = COLOURS[numbers[sample.stored_objects[number]]]
            assert_array_equal(sample.instance[..., 0] == number + 1, mask)
            assert (sample.semantic[mask] == sample.labels[number]).all()
            centres = np.argwhere(mask)[:, ::-1] + 0.5
            assert ((centres > box[:2] - 1) & (centres < box[2:] + 1)).all(), chain
        # An object with no pixel in one step's frame is dropped, but a later one may enlarge it.
        is_dropped = ((sample.instance == 255) & (sample.semantic != 255))[..., 0]
        assert is_dropped.sum() < 9
        assert_array_equal(sample.image[~is_dropped], image[~is_dropped], repr(chain))
        assert_array_equal(sample.rois.labels, sample.labels[sample.rois.matches])
        objects += len(sample.labels)
    assert objects > 500


def test_copy_paste_takes_a_share_of_the_objects_and_at_least_one(painted):
    def pasted(share, seed):
        sample = CopyPaste(1, share)(seeded(painted[0], seed))
        return (sample.stored_objects >= len(painted[0].labels)).sum(), len(
            sample.sources[1].labels
        )

    assert {pasted(0, seed)[0] for seed in range(20)} == {1}
    assert all(taken == there for taken, there in (pasted(1, seed) for seed in range(20)))
    assert len(CopyPaste(0)(painted[0]).sources) == 1


def described(samples):
    return [
        ([each.index for each in s.sources], s.image.tobytes(), s.boxes.tobytes()) for s in samples
    ]


def epoch(loader):
    return [each for batch in loader for each in described(batch)]


def test_other_images_depend_on_the_seed_the_epoch_and_the_position_alone(many, monkeypatch):
    monkeypatch.setattr(neighbours, "_MOST", 12)

    def loader(batch_size=5, seed=3, **options):
        return Loader(many, batch_size, seed=seed, transform=MIXING, **options)

    first = loader(threads=0)
    due = epoch(first)
    assert due == epoch(loader(3, threads=3)) == epoch(loader(150, threads=1))
    assert due != epoch(first) and due != epoch(loader(seed=4))
    ranks = [epoch(loader(1, rank=rank, world_size=3)) for rank in range(3)]
    assert due == [each for step in zip(*ranks, strict=True) for each in step]
    resumed = loader(7)
    resumed.load_state_dict(first.state_dict() | {"epoch": 0, "position": 80})
    assert epoch(resumed) == due[80:]


@pytest.mark.parametrize("threads", [0, 3])
def test_a_loader_decodes_each_image_once_and_keeps_few(many, threads, monkeypatch):
    monkeypatch.setattr(neighbours, "_MOST", 12)
    decoded, kept, decode, release = [], [], decoding.decode, neighbours.Neighbours.release
    monkeypatch.setattr(decoding, "decode", lambda *a, **k: decoded.append(1) or decode(*a, **k))
    monkeypatch.setattr(
        neighbours.Neighbours, "release", lambda n, at: kept.append(len(n._kept)) or release(n, at)
    )
    collate = DetectionCollation(device=None)
    assert len(list(Loader(many, 4, transform=MIXING, collate=collate, threads=threads))) == 38
    assert 150 <= len(decoded) <= 160 and max(kept) <= 12 + 4 * (threads + 3)


def test_editing_or_pickling_a_loaders_sample_changes_no_other(painted):
    due, found = epoch(Loader(painted, 1, transform=Mosaic(40, 40, 0.5), threads=0)), []
    for [sample] in Loader(painted, 1, transform=Mosaic(40, 40, 0.5), threads=0, load=[]):
        found += described([pickle.loads(pickle.dumps(sample))])
        for each in (sample, *sample.sources):
            each.image[:], each.boxes[:] = 0, 0
    assert found == due


def test_validation_mixes_nothing_and_keeps_the_size(painted):
    steps = Compose([*MIXING.steps, Rotate90(1), Affine(9, height=140, width=140)])
    for [sample], stored in zip(Loader(painted, 1, False, transform=steps), painted, strict=True):
        top, left = round(70 - stored.height / 2), round(70 - stored.width / 2)
        assert_array_equal(sample.image, stored.pad(left, top, 140, 140, (114,) * 3).image)


def test_a_bad_image_costs_no_other_sample(tmp_path, client):
    dataset = scenes.painted_store(tmp_path, client, 9)
    (tmp_path / "images" / dataset[4].file_name).unlink()
    loader = Loader(dataset, 3, transform=Mosaic(50, 50), max_bad_images=1)
    with pytest.warns(UserWarning, match="skips an image"):
        used = [indices for indices, *_ in epoch(loader)]
    assert sorted(each[0] for each in used) == [0, 1, 2, 3, 5, 6, 7, 8]
    assert all(len(each) == 4 and 4 not in each for each in used)


def test_one_image_is_enough(tmp_path, client):
    dataset = scenes.painted_store(tmp_path, client, 1)
    [[sample]] = Loader(dataset, transform=Mosaic(50, 50))
    assert len(sample.sources) == len(Mosaic(50, 50)(dataset[0]).sources) == 4


@pytest.mark.slow
def test_torchs_workers_follow_its_seed(painted):
    torch = pytest.importorskip("torch")

    def run(seed):
        torch.manual_seed(seed)
        collate = TransformAndCollate(MIXING, described)
        return list(torch.utils.data.DataLoader(painted, 6, num_workers=2, collate_fn=collate))

    assert run(1) == run(1) != run(2)


def test_a_recipe_has_each_step(tmp_path, painted):
    (tmp_path / "recipe.toml").write_text("""
        test = []
        train = [
            { step = "mosaic", height = 64, width = 80, probability = 0.8 },
            { step = "copy-paste", others = [{ step = "rotate90" }] },
            { step = "affine", degrees = [-20, 20], scale = [0.7, 1.3], translate = 0.1, shear=5 },
            { step = "hsv" },
            { step = "mirror", direction = "vertical" },
        ]
    """)
    steps = [
        MIXING.steps[0],
        CopyPaste(others=Rotate90()),
        *MIXING.steps[2:4],
        Mirror(0.5, "vertical"),
    ]
    loaded, built = (
        Loader(painted, transform=t)
        for t in (load_recipe(tmp_path / "recipe.toml"), Compose(steps))
    )
    assert epoch(loaded) == epoch(built)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (Mirror, "direction", "diagonal"), (Rotate90, "turns", [4]), (Rotate90, "probability", 2),
        (Affine, "degrees", -5), (Affine, "degrees", (5, -5)), (Affine, "scale", (0, 1)),
        (Affine, "shear", 90), (Affine, "translate", 40), (Affine, "height", 0), (Hsv, "hue", 18),
        (CopyPaste, "share", np.nan), (CopyPaste, "others", Mirror),
    ],
)  # fmt: skip
def test_bad_settings_are_refused_by_name(kind, name, value):
    with pytest.raises(ConfigError, match=f"{kind.__name__}: {name} cannot be"):
        kind(**{name: value})
