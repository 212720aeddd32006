"""General affine maps and several layers, against NumPy on painted masks."""

import numpy as np
import pytest
import scenes
from documents import document, rectangle
from numpy.testing import assert_allclose, assert_array_equal

from workflow import InputError, Sample, ops, training

painted = scenes.painted


def warped(sample, matrix, height, width):
    return sample.warp(matrix, height=height, width=width, fill=(1, 2, 3))


def under_centres(array, matrix, size, padding):
    """array: (H, W, ...). Each new pixel is the old one under its centre."""
    y, x = np.mgrid[: size[0], : size[1]] + 0.5
    points = np.linalg.solve(matrix[:, :2], np.stack([x.ravel(), y.ravel()]) - matrix[:, 2:])
    columns, rows = np.floor(points).astype(int).reshape(2, *size)
    inside = (columns >= 0) & (columns < array.shape[1]) & (rows >= 0) & (rows < len(array))
    result = np.full((*size, *array.shape[2:]), padding, array.dtype)
    result[inside] = array[rows[inside], columns[inside]]
    return result


def assert_rois_fit(sample):
    rois = sample.rois
    boxes, matches = rois.boxes[rois.has_mask], rois.matches[rois.has_mask]
    assert_array_equal(rois.labels, sample.labels[rois.matches])
    assert (ops.box_iou(rois.boxes, sample.boxes)[np.arange(len(rois)), rois.matches] >= 0.5).all()
    assert_allclose(rois.mask_targets, ops.mask_targets(boxes, sample.masks, matches), atol=1 / 255)


def test_stored_and_transformed_samples_are_of_one_class(painted):
    stored = painted[0]
    stored.weight = 3
    result = stored.resize(20, 30).mirror()
    assert type(result) is type(result.stored) is Sample and stored.stored is stored
    assert (result.weight, result.stored.weight, result.index) == (3, 3, 0)
    assert result.dataset is painted


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_quarter_turns_are_exact(painted, turns):
    sample = stored = painted[turns]
    for _ in range(turns):
        matrix = np.array([[0, 1, 0], [-1, 0, sample.width]], float)
        sample = warped(sample, matrix, sample.width, sample.height)
    for name in ("image", "semantic", "instance"):
        assert_array_equal(getattr(sample, name), np.rot90(getattr(stored, name), turns))
    assert_array_equal(sample.masks, np.rot90(stored.masks, turns, (1, 2)))
    assert_array_equal(sample.boxes, sample.spans.measure()[1])
    assert_allclose(sample.areas, stored.areas)
    assert len(sample.rois) == len(stored.rois)


def test_any_affine_map_between_other_steps_samples_the_stored_masks_once(painted):
    random, checked = np.random.default_rng(0), 0
    for stored in painted:
        linear = random.normal(size=(2, 2))
        matrix = np.column_stack([linear, (40, 45) - linear @ (17, 15)])
        cropped = stored.crop(3, 5, 35, 30)
        sample = warped(cropped, matrix, 90, 80).resize(45, 120).mirror().pad(2, 0, 125, 45)
        overall = np.array([[-1.5, 0, 120], [0, 0.5, 0]]) @ np.vstack([matrix, (0, 0, 1)])

        def expected(array, padding, overall=overall):
            moved = under_centres(array, overall, (45, 120), padding)
            return np.pad(moved, [(0, 0), (2, 3), (0, 0)], constant_values=padding)

        assert_array_equal(sample.semantic, expected(stored.semantic[5:35, 3:38], 255))
        assert_array_equal(sample.instance, expected(cropped.instance, 255))
        masks = stored.masks[sample.stored_objects, 5:35, 3:38].transpose(1, 2, 0)
        assert_array_equal(sample.masks.transpose(1, 2, 0), expected(masks, False))
        for mask, box, old in zip(sample.masks, sample.boxes, sample.stored_objects, strict=True):
            centres = np.argwhere(mask)[:, ::-1] + 0.5
            assert ((centres > box[:2] - 1e-3) & (centres < box[2:] + 1e-3)).all()
            if mask.sum() > 50:
                colour = np.median(sample.image[mask], axis=0)
                assert_allclose(colour, scenes.COLOURS[old], atol=40)
                checked += 1
        assert (sample.image[:, 2:122][sample.semantic[:, 2:122, 0] == 255] == [1, 2, 3]).all()
        assert_rois_fit(sample)
    assert checked > 10


def test_polygons_and_continued_borders_follow_a_shear(tmp_path, client):
    image = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    source = document(((20, 30), [rectangle(2, 4, 10, 8)]))
    stored = scenes.make_store(tmp_path, client, source, [image])[0]
    sample = warped(stored, np.array([[1, 0.5, 0], [0, 1, 1]]), 22, 30)
    assert sample.polygons[0][0].tolist() == [[4, 5], [12, 5], [14, 9], [6, 9]]
    assert sample.boxes.tolist() == [[4, 5, 14, 9]] == sample.spans.measure()[1].tolist()
    padded = np.pad(sample.image, [(1, 2), (3, 0), (0, 0)], "reflect")
    assert_array_equal(sample.pad(3, 1, 33, 25, "reflect").image, padded)


def test_they_are_collated_but_predictions_on_them_are_refused(painted):
    one, other = (painted[index].resize(40, 40) for index in (0, 1))
    mosaic = one.pad(0, 0, 80, 40).paste(other.pad(40, 0, 80, 40))
    turned = warped(one, np.array([[0, 1, 0], [-1, 0, 40]], float), 40, 80)
    samples = [mosaic, turned]
    counts = [len(one.labels) + len(other.labels), len(one.labels)]
    targets = training.DetectionCollation(device=None)(samples).targets
    assert [len(target["masks"]) for target in targets] == counts
    assert training.SsdCollation()(samples).labels.shape[2] == sum(counts)
    assert training.DenseCollation()(samples).gt_masks.sum() == sum(s.masks.sum() for s in samples)
    assert_array_equal(training.SemanticCollation()(samples).labels[0], mosaic.semantic[..., 0])
    for target in targets:
        with pytest.raises(InputError, match="cannot be undone"):
            painted.to_coco_results([target | {"scores": target["area"]}], [target])
