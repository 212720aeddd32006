import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import golden

from workflow import InputError, ops

TORCHVISION = golden("torchvision_boxes")


def golden_case(name):
    return (TORCHVISION[f"{name}/{part}"] for part in ("image_hw", "grids", "anchors"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fpn", {}),
        ("fpn_uneven", {}),
        ("multi_size", {"sizes": [(20, 50, 70)], "ratios": (0.5, 1, 3)}),
    ],
)
def test_torchvision_anchors(name, options):
    size, grids, expected = golden_case(name)
    assert_array_equal(ops.fpn_anchors(size, grids=grids, style="torchvision", **options), expected)
    if not options:
        assert_array_equal(ops.fpn_anchors(size, style="torchvision"), expected)


def test_detectron2_anchors():
    expected = []
    for stride, sizes in [(8, (20, 50)), (16, (90,))]:
        for y, x in np.ndindex(-(-20 // stride), -(-40 // stride)):
            for size in sizes:
                for ratio in (0.5, 3):
                    half = np.array([size / ratio**0.5, size * ratio**0.5]) / 2
                    centre = np.array([x, y]) * stride
                    expected.append([*centre - half, *centre + half])
    anchors = ops.fpn_anchors((20, 40), [(20, 50), 90], (0.5, 3), (8, 16))
    assert_allclose(anchors, expected, atol=1e-4)
    assert ops.fpn_anchors((640, 640)).shape == (102_300, 4)


def test_ssd_priors():
    size, grids, expected = golden_case("ssd300")
    scales = [0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05]
    ratios = [[2], [2, 3], [2, 3], [2, 3], [2], [2]]
    options = (size, grids, scales, ratios, [8, 16, 32, 64, 100, 300])
    assert_allclose(ops.ssd_priors(*options, clip="sizes") * 300, expected, atol=1e-4)
    assert_allclose(ops.ssd300_priors("coco"), ops.ssd_priors(*options), atol=1e-6)
    assert_allclose(
        ops.ssd300_priors("coco").clip(0, 1), ops.ssd_priors(*options, clip="corners"), atol=1e-6
    )
    assert_allclose(ops.ssd300_priors("voc")[0] * 300, [-11, -11, 19, 19], atol=1e-4)
    size, grids, expected = golden_case("ssd_small")
    priors = ops.ssd_priors(size, grids, [0.2, 0.55, 0.9, 1], [[2], [2, 3], [2]])
    assert_allclose(priors * np.tile(size[::-1], 2), expected, atol=1e-4)


def test_mistakes():
    with pytest.raises(InputError, match="1 sizes, 5 grids"):
        ops.fpn_anchors((64, 64), sizes=[32])
    with pytest.raises(InputError, match="the limit is"):
        ops.fpn_anchors((60_000, 60_000))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.ssd_priors((9, 9), [2], [0.1, 0.2], [[2]], [np.nan]), "steps must be"),
        (lambda: ops.ssd_priors((9, 9), [(2, 2, 2)], [0.1, 0.2], [[2]]), "each of grids must"),
        (lambda: ops.fpn_anchors((9, 9), [8], [1], [np.nan], grids=[(2, 2)]), "strides must be"),
        (lambda: ops.fpn_anchors((9, 9), [8], [1], [4], grids=[(2, 0)]), "grids must be a whole"),
    ],
)
def test_bad_steps_and_grids(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_a_square_grid_may_be_given_by_its_side():
    anchors = ops.fpn_anchors((8, 8), [2], [1], [4], grids=[2])
    assert anchors.tolist() == [[-1, -1, 1, 1], [3, -1, 5, 1], [-1, 3, 1, 5], [3, 3, 5, 5]]
