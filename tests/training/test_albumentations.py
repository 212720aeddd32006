"""The oracle is the same pipeline with the same seed, given a bitmap for each object."""

import copy
import pickle

import cv2
import numpy as np
import pytest
import scenes
from documents import document, rectangle
from numpy.testing import assert_allclose, assert_array_equal
from scenes import seeded

from workflow import ConfigError, InputError, Loader
from workflow.training import Albumentations, Compose, Mirror, SemanticCollation

A = pytest.importorskip("albumentations")
pytestmark = pytest.mark.slow
painted = scenes.painted

PIPELINES = {
    "flips": lambda: [A.HorizontalFlip(), A.RandomRotate90(), A.RandomBrightnessContrast()],
    "affine": lambda: [A.Affine((0.7, 1.4), rotate=(-40, 40), p=1), A.CenterCrop(35, 38)],
    "elastic": lambda: [A.GridDistortion(p=1), A.Resize(70, 50)],
    "padding": lambda: [A.PadIfNeeded(140, 140), A.RandomCrop(90, 90)],
    "by content": lambda: [A.CropNonEmptyMaskIfExists(24, 24)],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_masks_boxes_and_labels_stay_in_step(painted, name):
    compose = A.Compose(PIPELINES[name]())
    for seed, stored in enumerate(painted):
        sample = Albumentations(compose)(seeded(painted[seed], seed))
        oracle = copy.deepcopy(compose)
        oracle.set_random_seed(int(np.random.default_rng(seed).integers(2**32)))
        bitmaps = [*stored.masks, np.ones_like(stored.masks[0])]
        given = {f"object{k}": each.view(np.uint8) for k, each in enumerate(bitmaps)}
        oracle.add_targets(dict.fromkeys(given, "mask"))
        due = oracle(image=stored.image, mask=stored.semantic[..., 0], **given)
        moved = np.array([due[name] > 0 for name in given])
        masks, is_image = moved[:-1], moved[-1]
        shown = masks.any(axis=(1, 2))
        assert_array_equal(sample.image, due["image"])
        assert_array_equal(sample.masks, masks[shown])
        assert_array_equal(sample.semantic[..., 0], np.where(is_image, due["mask"], 255))
        assert_array_equal(sample.labels, stored.labels[shown])
        assert_array_equal(sample.annotation_ids, np.array(stored.annotation_ids)[shown])
        assert_array_equal(sample.boxes, sample.spans.measure()[1])
        assert_allclose(sample.areas, masks[shown].sum(axis=(1, 2)), rtol=1e-5)
        assert_allclose(sample.rois.boxes, sample.boxes[sample.rois.matches], atol=1e-4)
        assert_array_equal(sample.mirror().masks, masks[shown][..., ::-1])
        assert_array_equal(SemanticCollation()([sample]).labels[0], sample.semantic[..., 0])


@pytest.fixture(scope="module")
def posed(tmp_path_factory, client):
    objects = [
        rectangle(10, 10, 30, 20) | {"keypoints": [12, 12, 2, 27.5, 18, 1]},
        {"bbox": [20.25, 24, 19.75, 6]},
        rectangle(0, 0, 2, 2),
    ]
    source = document(((30, 40), objects))
    source["categories"][0]["keypoints"] = ["left_eye", "right_eye"]
    image = np.zeros((30, 40, 3), np.uint8)
    return scenes.make_store(tmp_path_factory.mktemp("posed"), client, source, [image])[0]


@pytest.mark.parametrize("kind", ["pascal_voc", "coco", "yolo", "albumentations"])
def test_the_pipelines_own_boxes_keypoints_and_filters_are_followed(posed, kind):
    compose = A.Compose(
        [A.HorizontalFlip(p=1)],
        bbox_params=A.BboxParams(kind, label_fields=["classes"], min_area=10),
        keypoint_params=A.KeypointParams("xy"),
    )
    sample, due = Albumentations(compose)(posed), posed.mirror().select([0, 1])
    assert_allclose(sample.boxes, due.boxes, atol=0.01)
    for name in ("keypoints", "masks", "semantic", "has_mask", "stored_objects"):
        assert_array_equal(getattr(sample, name), getattr(due, name))


def test_ignored_pixels_and_loose_boxes_are_only_mirrored(painted):
    compose = A.Compose([A.HorizontalFlip(p=1)], bbox_params=A.BboxParams("coco"))
    sample = next(s for s in painted if len(s.labels) == 4).select([0, 3]).pad(9, 9, 150, 150)
    sample.boxes[0] += (-4, -4, 4, 4)
    flipped, due = Albumentations(compose)(sample), sample.mirror()
    assert_array_equal(flipped.instance, due.instance)
    assert_allclose(flipped.clipped_boxes(), due.clipped_boxes(), atol=0.01)
    with pytest.raises(ConfigError, match=r"training\.Albumentations"):
        Loader(painted, transform=compose)


def test_a_pipeline_of_colours_changes_only_the_image(posed):
    sample = Albumentations(A.Compose([A.InvertImg(p=1)]))(posed)
    assert (sample.image == 255).all() and len(sample.polygons[0]) == 1
    for name in ("boxes", "keypoints", "origin"):
        assert_array_equal(getattr(sample, name), getattr(posed, name))


def test_it_follows_the_loaders_seed_on_any_thread_and_is_left_out_of_validation(painted):
    step = Albumentations(A.Compose([*PIPELINES["affine"](), A.GaussNoise(p=1)]))

    def images(transform, **options):
        return [
            s.image.tobytes() for b in Loader(painted, transform=transform, **options) for s in b
        ]

    due = images(step, threads=0)
    assert due == images(pickle.loads(pickle.dumps(step)), batch_size=2, threads=3)
    assert not set(due) & set(images(step, seed=1))
    assert images(Compose([step, Mirror()]), shuffle=False) == [s.image.tobytes() for s in painted]


def test_what_cannot_stay_in_step_is_refused(posed):
    class Relabel(A.NoOp):
        def apply_to_mask(self, mask, **_):
            return np.where(mask == 1, 0, mask)

    flip, boxes, points = [A.HorizontalFlip(p=1)], A.BboxParams("coco"), A.KeypointParams("xy")
    for compose, message in [
        (A.Compose(flip), "bbox_params"),
        (A.Compose(flip, bbox_params=boxes), "keypoint_params"),
        (A.Compose([A.Normalize()]), "training.Normalise"),
        (
            A.Compose([Relabel(p=1)], bbox_params=boxes, keypoint_params=points),
            "changed the labels",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            Albumentations(compose)(posed)
    with pytest.raises(ConfigError, match="blend labels"):
        Albumentations(A.Compose([A.OneOf([A.Rotate(mask_interpolation=cv2.INTER_LINEAR)])]))
    with pytest.raises(ConfigError, match="Compose"):
        Albumentations(flip)
