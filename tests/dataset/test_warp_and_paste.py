"""`warp`, `paste` and `replace`, and random chains of them, against NumPy on painted masks."""

import pickle

import cv2
import numpy as np
import pytest
import scenes
from documents import compressed_rle, document, rectangle
from numpy.testing import assert_allclose, assert_array_equal
from point_scenes import Scene

from workflow import InputError, ops, training
from workflow.dataset.images.image_files import ImageFile
from workflow.dataset.samples.rendering import pixel_plan

painted = scenes.painted


@pytest.fixture(scope="module")
def speckled(tmp_path_factory, client):
    """Noise for pixels, and overlapping masks from speckles to whole images."""
    random, arrays, images = np.random.default_rng(0), [], []
    for _ in range(8):
        size = tuple(random.integers(5, 60, 2).tolist())
        arrays.append(random.integers(256, size=(*size, 3), dtype=np.uint8))
        masks = [random.random(size) < share for share in random.choice([0.02, 0.5, 0.97, 1], 2)]
        masks += [cv2.resize(random.random((4, 4)), size[::-1]) > 0.6 for _ in range(3)]
        entries = [
            {"segmentation": compressed_rle(m), "category_id": 1 + k % 2}
            for k, m in enumerate(masks)
            if m.any()
        ]
        images.append((size, entries))
    source = document(*images, categories=(1, 2))
    return scenes.make_store(tmp_path_factory.mktemp("speckled"), client, source, arrays)


def random_step(random, dataset, sample, scene, depth):
    height, width = random.integers(8, 70, 2).tolist()
    kind = random.choice(["warp", "scale", "turn", "resize", "crop", "mirror", "paste", "invert"])
    fill = tuple(random.integers(2, size=3) * 200)
    if kind in ("warp", "scale", "turn"):
        linear = random.normal(size=(2, 2)) * (np.eye(2) if kind == "scale" else 1)
        shift = np.array([width, height]) / 2 - linear @ (sample.width, sample.height) / 2
        if kind == "turn":
            linear, shift = np.array([[0, 1], [-1, 0]]), (0, sample.width)
        matrix = np.column_stack([linear, shift])
        moved = sample.warp(matrix, height, width, fill=fill, interpolation="nearest")
        return moved, scene.warp(matrix, height, width, fill)
    if kind == "resize":
        return sample.resize(height, width, "nearest"), scene.resize(height, width)
    if kind == "crop":
        window = *random.integers(-6, 6, 2).tolist(), width, height
        return sample.crop(*window), scene.crop(*window)
    if kind == "mirror":
        is_vertical, size = random.random() < 0.5, (sample.height, sample.width)
        matrix = [[1, 0, 0], [0, -1, size[0]]] if is_vertical else [[-1, 0, size[1]], [0, 1, 0]]
        return sample.mirror("vertical" if is_vertical else "horizontal"), scene.warp(matrix, *size)
    if kind == "invert" or depth > 1:
        return sample.recolour(np.invert), scene.recolour(np.invert)
    other, its_scene = random_chain(random, dataset, 2, depth + 1)
    chosen = random.random(len(other.labels)) < 0.4
    pasted = sample.paste(other, objects=chosen)
    if len(pasted.sources) == len(sample.sources):
        return pasted, scene
    rows = pasted.stored_objects - sum(len(each.labels) for each in sample.sources)
    assert set(rows[rows >= 0]) <= set(other.stored_objects[chosen])
    return pasted, scene.under(its_scene.crop(0, 0, sample.width, sample.height), rows[rows >= 0])


def random_chain(random, dataset, steps, depth=0):
    index = int(random.integers(len(dataset)))
    sample, scene = dataset[index], Scene.of(dataset[index])
    for _ in range(steps):
        sample, scene = random_step(random, dataset, sample, scene, depth)
    return sample, scene


@pytest.mark.parametrize("steps", [1, 2, 3, 6])
def test_any_chain_gives_the_stored_pixel_under_each_centre(speckled, steps):
    objects = 0
    for seed in range(150):
        sample, scene = random_chain(np.random.default_rng([steps, seed]), speckled, steps)
        sample = pickle.loads(pickle.dumps(sample)) if seed % 10 == 0 else sample
        due = scene.painted()
        sure, masks = ~due.is_unsure, due.masks[..., sample.stored_objects]
        assert_array_equal(sample.masks.transpose(1, 2, 0)[sure], masks[sure], f"seed {seed}")
        assert_array_equal(sample.semantic[sure, 0], due.semantic[sure], f"seed {seed}")
        assert_array_equal(sample.image[sure], due.image[sure], f"seed {seed}")
        assert_allclose(sample.areas, sample.masks.sum(axis=(1, 2)), rtol=1e-5)
        labels = np.concatenate([each.labels for each in sample.sources])
        assert_array_equal(sample.labels, labels[sample.stored_objects])
        for number, mask in enumerate(sample.masks, 1):
            assert mask[sample.instance[..., 0] == number].all()
            assert sample.rles[number - 1]["counts"] == compressed_rle(mask)["counts"]
        objects += len(sample.labels)
    assert objects > 200


def tight(mask):
    y, x = np.nonzero(mask)
    return [x.min(), y.min(), x.max() + 1, y.max() + 1]


def rotation(degrees, x, y, scale=1):
    return cv2.getRotationMatrix2D((x, y), degrees, scale)


def test_after_a_rotation_boxes_stay_tight_and_only_what_is_gone_is_dropped(painted):
    random = np.random.default_rng(0)
    for stored in painted:
        matrix = rotation(random.uniform(1, 359), 30, 30, random.uniform(0.5, 2))
        turned, scene = stored.warp(matrix, 70, 60), Scene.of(stored).warp(matrix, 70, 60)
        later = turned.resize(150, 47).crop(5, 20, 40, 100).mirror("vertical")
        later_scene = scene.resize(150, 47).crop(5, 20, 40, 100)
        for sample, due in ((turned, scene), (later, later_scene)):
            shown = due.painted().masks.any(axis=(0, 1))
            assert sample.stored_objects.tolist() == np.flatnonzero(shown).tolist()
            assert sample.boxes.tolist() == list(map(tight, sample.masks))
            rois = sample.rois
            assert_allclose(rois.boxes, sample.boxes[rois.matches], atol=1e-4)
            assert sorted(rois.matches) == list(range(len(sample.labels)))
            targets = ops.mask_targets(rois.boxes, sample.masks, rois.matches)
            assert_allclose(rois.mask_targets, targets, atol=1 / 255)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, client):
    """Two masks, one with keypoints, and two boxes; then one mask, and a crowd that is ignored."""
    first = [
        rectangle(10, 10, 30, 20) | {"keypoints": [12, 12, 2, 28, 18, 2]},
        rectangle(2, 30, 6, 34),
        {"bbox": [20, 24, 12.5, 6]},
        {"bbox": [14, 2, 3, 3]},
    ]
    second = [rectangle(0, 0, 22, 40), rectangle(30, 30, 40, 40) | {"iscrowd": 1}]
    source = document(((40, 40), first), ((40, 40), second))
    source["categories"][0]["keypoints"] = ["left_eye", "right_eye"]
    arrays = [np.full((40, 40, 3), level, np.uint8) for level in (50, 200)]
    folder = tmp_path_factory.mktemp("mixed")
    return scenes.make_store(folder, client, source, arrays, {"objects.crowd": "ignore"})


def test_a_box_without_a_mask_encloses_its_own_corners(mixed):
    matrix = rotation(30, 20, 20)
    corners = np.array([[20, 24, 1], [32.5, 24, 1], [32.5, 30, 1], [20, 30, 1]]) @ matrix.T
    turned = mixed[0].warp(matrix)
    assert_allclose(turned.boxes[2], [*corners.min(axis=0), *corners.max(axis=0)], atol=1e-4)
    assert_allclose(turned.warp(rotation(-30, 20, 20)).boxes[2], [20, 24, 32.5, 30], atol=1e-4)
    turned.boxes[0] = 1, 2, 3, 4
    assert turned.resize(80, 80).boxes[0].tolist() == [2, 4, 6, 8]


def test_keypoints_follow_and_any_mirror_swaps_their_sides(mixed):
    stored = mixed[0]
    assert stored.mirror("vertical").keypoints[0].tolist() == [[28, 22, 2], [12, 28, 2]]
    assert stored.warp([[0, 1, 0], [1, 0, 0]]).keypoints[0].tolist() == [[18, 28, 2], [12, 12, 2]]
    turned = stored.warp([[0, 1, 0], [-1, 0, 20]])
    assert turned.keypoints[0].tolist() == [[12, 8, 2], [0, 0, 0]]


def test_a_paste_hides_what_lies_beneath(mixed):
    pasted = mixed[0].paste(mixed[1], objects=[0])
    assert [each.index for each in pasted.sources] == [0, 1]
    assert pasted.stored_objects.tolist() == [0, 2, 4]
    assert pasted.boxes.tolist() == [[22, 10, 30, 20], [22, 24, 32.5, 30], [0, 0, 22, 40]]
    assert pasted.areas[[0, 2]].tolist() == [80, 880]
    assert pasted.keypoints[0, :, 2].tolist() == [1, 2]
    assert (pasted.image[:, :22] == 200).all() and (pasted.image[:, 22:] == 50).all()
    assert pasted.rois.boxes[0].tolist() == [22, 10, 30, 20]
    assert_allclose(pasted.rois.mask_targets[0, 6:-6, 6:-6], 1)
    assert mixed[0].paste(mixed[1], objects=[]).boxes.tolist() == mixed[0].boxes.tolist()
    ignored = mixed[1].paste(mixed[0]).warp([[0, 1, 0], [1, 0, 0]])
    assert (ignored.semantic[30:, 30:] == 255).all() and (ignored.semantic == 255).sum() == 100


def test_a_paste_takes_only_samples_of_the_same_classes(mixed, painted):
    for other in (painted[0], mixed[1].image):
        with pytest.raises(InputError, match="same classes"):
            mixed[0].paste(other)


@pytest.mark.parametrize("interpolation", ["linear", "cubic", "lanczos"])
def test_a_chain_resamples_once_and_only_what_shows(speckled, interpolation, monkeypatch):
    stored, calls, warp = speckled[0], [], pixel_plan.warp
    matrix = rotation(20, stored.width / 2, stored.height / 2)
    sample = stored.resize(3, 3, interpolation).resize(stored.height, stored.width, interpolation)
    assert_array_equal(sample.mirror().image, stored.image[:, ::-1])
    flags = {"linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC, "lanczos": cv2.INTER_LANCZOS4}
    centred = matrix + np.outer(matrix[:, :2].sum(axis=1) - 1, (0, 0, 0.5))
    size, border = (stored.width, stored.height), cv2.BORDER_REPLICATE
    due = cv2.warpAffine(stored.image, centred, size, None, flags[interpolation], border)
    monkeypatch.setattr(pixel_plan, "warp", lambda *a: calls.append(a[2].tolist()) or warp(*a))
    left, top = stored.width // 2 - 2, stored.height // 2 - 2
    window = sample.warp(matrix).recolour(np.invert).crop(left, top, 5, 4).image
    assert calls == [[[0, 5]] * 4]
    assert_allclose(window, ~due[top : top + 4, left : left + 5], atol=8)


def test_linear_pixels_are_those_of_real_arithmetic(speckled):
    random = np.random.default_rng(0)
    for stored in [*speckled, speckled[0].crop(1, 1, 2, 2), speckled[0].crop(1, 1, 1, 4)] * 4:
        linear, size = random.normal(size=(2, 2)) * 2, np.array([stored.width, stored.height])
        sample = stored.warp(np.column_stack([linear, 30 - linear @ size / 2]), 60, 60)
        y, x = np.nonzero(sample.semantic[..., 0] != 255)
        old = np.linalg.solve(linear, [x - 29.5, y - 29.5]).T + size / 2 - 0.5
        down, across = (
            (1 - abs(old[:, k, None].clip(0, size[k] - 1) - np.arange(size[k]))).clip(0)
            for k in (1, 0)
        )
        due = np.einsum("ny,nx,yxc->nc", down, across, stored.image, optimize=True)
        assert np.abs(sample.image[y, x] - due).max(initial=0) < 2


def test_masks_are_warped_without_bitmaps_or_pixels(build, monkeypatch):
    stored = build(document(((30_000, 30_000), [rectangle(100, 100, 20_100, 20_100)])))[0]
    monkeypatch.delattr(ImageFile, "rgb")
    turned = stored.warp(rotation(45, 10_100, 10_100, 0.5))
    assert_allclose(turned.areas, [10_000**2], rtol=1e-3)
    assert_allclose(turned.boxes, [10_100 + 5000 * 2**0.5 * np.array([-1, -1, 1, 1])], atol=1.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matrix": [[1, 2, 0], [2, 4, 0]]}, "singular"),
        ({"matrix": np.zeros((2, 3))}, "singular"),
        ({"matrix": [[1e9, 0, 0], [0, 1e9, 0]]}, "million"),
        ({"matrix": [[1, 0, 1e300], [0, 1, 0]]}, "too far"),
        ({"matrix": [[1, 0, np.nan], [0, 1, 0]]}, "finite"),
        ({"matrix": np.eye(2)}, r"\(2, 3\)"),
        ({"matrix": np.ones((3, 3))}, "affine"),
        ({"matrix": "turn"}, "affine"),
        ({"height": 0}, "whole pixels"),
        ({"fill": "reflect"}, "red, green and blue"),
        ({"interpolation": "best"}, "linear"),
    ],
)
def test_a_bad_warp_is_refused(mixed, options, message):
    with pytest.raises(InputError, match=message):
        mixed[0].warp(**{"matrix": np.eye(3)} | options)


def test_a_warp_out_of_the_frame_leaves_padding(mixed):
    for matrix in ([[1, 0, 500.5], [0, 1, 0]], [[1, 1, -1e9], [0, 1, 0]]):
        gone = mixed[0].warp(matrix, fill=(1, 2, 3))
        assert (gone.image == (1, 2, 3)).all() and (gone.semantic == 255).all()
        assert gone.masks.shape == (0, 40, 40) and len(gone.rois) == 0


def test_predictions_on_a_vertical_mirror_are_mapped_back(painted):
    sample = painted[0].resize(200, 200).mirror("vertical")
    prediction = {"boxes": sample.boxes, "masks": sample.masks, "labels": sample.labels}
    results = painted.to_coco_results([prediction | {"scores": sample.labels}], [sample])
    assert_allclose([each["bbox"] for each in results], painted[0].boxes_as("xywh"), atol=1e-3)
    assert [each["segmentation"] for each in results] == painted[0].rles


def test_replaced_values_are_copied_and_followed(painted):
    stored = next(each for each in painted if len(each.labels) == 3)
    image, masks = stored.image[::-1].copy(), stored.masks[:, ::-1].copy()
    sample, due = (
        stored.replace(image=image, masks=masks).mirror(),
        stored.mirror("vertical").mirror(),
    )
    image[:], masks[:] = 0, False
    for name in ("image", "masks", "semantic", "instance", "boxes", "areas", "annotation_ids"):
        assert_array_equal(getattr(sample, name), getattr(due, name))
    assert_allclose(sample.rois.mask_targets, due.rois.mask_targets)
    assert sample.polygons == [[]] * 3
    with pytest.raises(InputError, match="cannot be undone"):
        painted.to_coco_results([{"boxes": [], "labels": [], "scores": []}], [sample])
    assert_array_equal(stored.replace(image=image).origin, stored.origin)


def test_an_object_that_lands_on_anothers_place_stays_itself(tmp_path, client):
    pair = [rectangle(0, 0, 2, 2, category_id=1), rectangle(6, 0, 8, 2, category_id=2)]
    source = document(((8, 8), [*pair, rectangle(1, 4, 3, 6, category_id=3)]))
    stored = scenes.make_store(tmp_path, client, source, np.zeros((1, 8, 8, 3), np.uint8))[0]
    for sample, more in [(stored, {}), (stored.select([0, 1]), {"labels": [1, 2]})]:
        moved = {"image": sample.image[:, ::-1], "masks": sample.masks[..., ::-1]}
        for name in ("labels", "annotation_ids", "boxes", "masks"):
            found = getattr(sample.replace(**moved | more), name)
            assert_array_equal(found, getattr(sample.mirror(), name))
    with pytest.raises(InputError, match="moved or been reordered"):
        sample.replace(**moved)


def test_replaced_labels_reach_the_semantic_mask_and_spare_the_rest(mixed, painted):
    stored = next(each for each in painted if len(each.labels) == 3)
    sample = stored.select([0, 1]).pad(1, 0, 200, 200).replace(labels=3 - stored.labels[:2])
    due = stored.pad(1, 0, 200, 200).semantic
    due[sample.masks[:2].any(axis=0)] ^= 3
    assert_array_equal(sample.semantic, due)
    mirrored = mixed[1].replace(image=mixed[1].image, masks=mixed[1].masks[..., ::-1])
    assert_array_equal(mirrored.semantic, mixed[1].mirror().semantic)


def test_replace_takes_another_size_and_other_objects(painted):
    masks = np.zeros((6, 9, 12), bool)
    masks[range(6), range(6), 3:7] = True
    labels, image = [1, 2] * 3, np.zeros((9, 12, 3), np.uint8)
    sample = painted[0].replace(image=image, masks=masks, labels=labels).resize(18, 12)
    assert_array_equal(sample.masks, masks.repeat(2, axis=1))
    assert sample.boxes.tolist() == [[3, 2 * k, 7, 2 * k + 2] for k in range(6)]
    assert sample.semantic[:14:2, 4, 0].tolist() == [*labels, 0]
    assert sample.instance[:14:2, 4, 0].tolist() == [1, 2, 3, 4, 5, 6, 0]
    assert sample.annotation_ids == [None] * 6 and sample.areas.tolist() == [8] * 6
    assert sample.rois.labels.tolist() == labels and len(sample.sources) == 1
    [target] = training.DetectionCollation(device=None)([sample]).targets
    assert target["labels"].tolist() == labels and not target["iscrowd"].any()
    assert sample.replace(masks=[], labels=[]).masks.shape == (0, 18, 12)


def test_objects_with_the_same_mask_keep_their_values_in_any_order(mixed):
    for stored in mixed:
        masks, added = stored.masks, np.eye(40, dtype=bool)[None]
        for rows in ([1], [1, 0]):
            sample, due = stored.replace(masks=masks[rows]), stored.select(rows)
            for name in ("boxes", "labels", "is_crowd", "keypoints", "annotation_ids", "masks"):
                assert_array_equal(getattr(sample, name), getattr(due, name))
        sample = stored.replace(masks=np.vstack([masks, added]), labels=[*stored.labels, 1])
        assert_array_equal(sample.keypoints[:-1], stored.keypoints)
        assert sample.is_crowd.tolist() == [*stored.is_crowd, False]
        same = stored.crop(0, 0, 35, 45).select([1])
        for name in ("semantic", "instance"):
            assert_array_equal(getattr(same.replace(masks=same.masks), name), getattr(same, name))
        with pytest.raises(InputError, match="separate calls"):
            stored.replace(masks=added, labels=[1])
    with pytest.raises(InputError, match="Give its semantic too"):
        same.replace(image=same.image[::2, ::2], masks=same.masks[:, ::2, ::2])


def test_boxes_rois_and_polygons_follow_a_moved_mask(mixed):
    masks = mixed[0].masks
    masks[1] = np.roll(masks[1], 5, axis=1)
    sample = mixed[0].replace(masks=masks)
    assert sample.boxes[1].tolist() == sample.rois.boxes[1].tolist() == [7, 30, 11, 34]
    assert list(map(len, sample.polygons)) == [1, 0, 0, 0]


def test_replace_refuses_what_would_not_stay_in_step(painted):
    stored = next(each for each in painted if len(each.labels) == 3)
    for given, message in [
        ({"image": stored.image[1:]}, "Give its masks too"),
        ({"image": stored.image / 2}, "uint8"),
        ({"masks": ~stored.masks[1:]}, "Give its labels too"),
        ({"labels": [1]}, "Give its masks too"),
        ({"masks": stored.masks[:, 1:]}, "Give bool"),
        ({"masks": stored.masks * 0.5}, "Give bool"),
        ({"masks": stored.masks, "boxes": stored.boxes[1:]}, "shape"),
        ({"labels": [1, 2, 9]}, "not a class"),
        ({"semantic": stored.semantic + 7}, "not a class"),
    ]:
        with pytest.raises(InputError, match=message):
            stored.replace(**given)
