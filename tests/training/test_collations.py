import subprocess
import sys

import numpy as np
import pytest
import scenes
from documents import document, rectangle
from numpy.testing import assert_allclose, assert_array_equal
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scenes import make_store, seeded

from workflow import ConfigError, InputError, Loader, StoreError, ops
from workflow.training import (
    ClassificationCollation,
    Compose,
    DenseCollation,
    DetectionCollation,
    Expand,
    Mirror,
    Resize,
    SemanticCollation,
    ShortestSide,
    SsdCollation,
    load_recipe,
)

SOURCE = document(
    (
        (40, 50),
        [
            rectangle(5, 4, 15, 12, category_id=3),
            rectangle(0, 0, 50, 30, category_id=2, iscrowd=1),
            {"bbox": [20, 20, 20, 12], "category_id": 1, "difficult": 1},
            rectangle(30, 8, 40, 16, category_id=3, bbox=[30, 8, 0, 8]),
            rectangle(25, 30, 35, 38, category_id=3),
        ],
    ),
    ((40, 50), []),
    ((20, 70), [rectangle(10, 5, 30, 15, category_id=2)]),
)
painted = scenes.painted


def awkward_store(folder, client, config=None):
    """Its first image has a crowd, a box without a mask, and a mask whose box has no area."""
    arrays = [np.full((i["height"], i["width"], 3), 51, np.uint8) for i in SOURCE["images"]]
    return make_store(folder, client, SOURCE, arrays, config)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory, client):
    return awkward_store(tmp_path_factory.mktemp("awkward"), client)


def test_the_label_blob(awkward):
    batch = SsdCollation(training=False)([awkward[1], awkward[0]])
    assert (batch.images.shape, batch.images.dtype) == ((2, 3, 40, 50), np.float32)
    rows = [
        [1, 3, 0, 0.1, 0.1, 0.3, 0.3, 0],
        [1, 3, 2, 0.5, 0.75, 0.7, 0.95, 0],
        [1, 2, 0, 0, 0, 1, 0.75, 1],
        [1, 1, 0, 0.4, 0.5, 0.8, 0.8, 1],
    ]
    assert_array_equal(batch.labels, np.float32([[rows]]), strict=True)
    del rows[2]
    assert_array_equal(SsdCollation()([awkward[1], awkward[0]]).labels, np.float32([[rows]]))
    assert_array_equal(SsdCollation()([awkward[1]]).labels, np.full((1, 1, 1, 8), -1))
    with pytest.raises(InputError, match="one size"):
        SsdCollation()(awkward[:])


def test_priors_are_encoded_after_augmentation(painted, awkward):
    recipe = load_recipe("ssd300-coco")
    samples = [recipe.train(seeded(sample, sample.index)) for sample in [*painted[:8], *awkward]]
    batch = SsdCollation(recipe.priors, training=False)(samples)
    assert batch.prior_targets.shape == (11, 8732, 4)
    learnable = SsdCollation()(samples).labels[0, 0]
    for item, (labels, targets) in enumerate(zip(*batch[2:4], strict=True)):
        rows = learnable[learnable[:, 0] == item]
        matches = ops.ssd_match(rows[:, 3:7], recipe.priors)
        assert_array_equal(labels, np.append(rows[:, 1], 0)[matches])
        decoded = ops.box_decode(targets, recipe.priors, 0.1, 0.1, 0.2, 0.2, format="corner")
        assert_allclose(decoded[labels > 0], rows[matches[matches >= 0], 3:7], atol=1e-5)
        assert not targets[labels == 0].any() and len(set(matches)) == len(rows) + 1
    assert not SsdCollation(recipe.priors)([awkward[1]]).prior_labels.any()


def test_a_batch_that_is_held_is_never_overwritten(painted):
    options = {"transform": Resize(300, 300), "collate": SsdCollation(), "threads": 1}
    held = [(b.images[0, 1:], b.images[0, 1:].copy()) for b in Loader(painted, 1, False, **options)]
    for view, copy in held:
        assert_array_equal(view, copy)


def test_classification(awkward):
    assert ClassificationCollation()(awkward[:2]).labels.tolist() == [1, 0]
    assert ClassificationCollation(training=False)(awkward[:2]).labels.tolist() == [2, 0]
    labels = ClassificationCollation(multi_hot=True)(awkward[:2]).labels
    assert_array_equal(labels, np.float32([[0, 1, 0, 1], [0, 0, 0, 0]]), strict=True)


@pytest.mark.parametrize(
    ("shuffle", "masks", "objects"),
    [(True, None, [0, 4]), (True, False, [0, 2, 4]), (False, None, [0, 1, 2, 4])],
)
def test_training_sees_only_what_it_can_learn(awkward, shuffle, masks, objects):
    loader = Loader(awkward, 3, shuffle, collate=DetectionCollation(masks=masks, device=None))
    images, targets = next(iter(loader))
    [place] = [k for k, target in enumerate(targets) if target["image_id"] == 1]
    target, stored = targets[place], awkward[0]
    assert_allclose(images[place], np.full((3, 40, 50), 0.2), atol=1e-6)
    assert_array_equal(target["boxes"], stored.boxes[objects], strict=True)
    assert_array_equal(target["labels"], stored.labels[objects], strict=True)
    assert_array_equal(target["area"], stored.areas[objects])
    assert_array_equal(target["iscrowd"], stored.is_crowd[objects])
    if masks is None:
        assert_array_equal(target["masks"], np.uint8(stored.masks[objects]), strict=True)
    else:
        assert "masks" not in target


def test_a_mask_that_shrinks_to_nothing_is_not_learned(awkward):
    [target] = DetectionCollation(device=None)([Resize(1, 1)(awkward[0])]).targets
    assert target["masks"].shape == (0, 1, 1) and target["boxes"].shape == (0, 4)


@pytest.mark.parametrize("before", [lambda sample: sample, Mirror(1)])
def test_a_batch_has_the_masks_as_they_were_edited(awkward, before):
    sample = before(awkward[0])
    sample.masks[0], sample.masks[4, :3] = False, True
    [target] = DetectionCollation(device=None)([sample]).targets
    assert_array_equal(target["masks"], sample.masks[[4]])
    assert target["area"] == pytest.approx([awkward[0].areas[4] * (80 + 150) / 80])
    assert_array_equal(DenseCollation()([sample]).gt_masks[0], sample.masks[[4]])


def test_stores_that_a_collation_would_misread_are_refused(tmp_path, client, build):
    dataset = awkward_store(tmp_path / "a", client, {"masks.unlabelled": "ignore"})
    for collate in (DetectionCollation(device=None), SsdCollation(ops.ssd300_priors())):
        with pytest.raises(ConfigError, match="label 0"):
            collate(dataset[:1])
    assert ClassificationCollation()(dataset[:2]).labels.tolist() == [0, -1]
    source = document(((9, 9), [{"bbox": [1, 1, 4, 4]}]))
    boxes = make_store(tmp_path / "b", client, source, [np.zeros((9, 9, 3), np.uint8)])
    assert DetectionCollation(device=None)(boxes[:]).targets[0]["labels"].tolist() == [1]
    with pytest.raises(StoreError, match="no masks"):
        DetectionCollation(masks=True, device=None)(boxes[:])


def test_semantic_batches(awkward):
    padded = Resize(30, 70, "fit-large-size-and-pad")(awkward[2])
    images, labels = SemanticCollation(ignore_index=-100, multiple=16)([awkward[0], padded])
    expected = np.full((2, 48, 80), -100)
    expected[0, :40, :50] = awkward[0].semantic[..., 0]
    expected[1, 5:25, :70] = awkward[2].semantic[..., 0]
    assert_array_equal(labels, expected, strict=True)
    assert_array_equal(images[:, 0] > 0, expected >= 0)
    assert SemanticCollation()(awkward[:]).labels[2, -1, 0] == awkward.ignore_index
    with pytest.raises(ConfigError, match="class 2"):
        SemanticCollation(ignore_index=2)(awkward[:])


def test_dense_tensors_are_the_operators(tmp_path, client):
    dataset = awkward_store(
        tmp_path, client, {"targets.dtype": "float32", "targets.rois": "jitter"}
    )
    samples = [Compose([Resize(64, 64), Mirror(1)])(sample) for sample in dataset]
    batch = DenseCollation(num_rois=70)(samples)
    assert batch.gt_labels.tolist() == [[3, 3], [-1, -1], [2, -1]]
    assert_array_equal(batch.gt_masks[0], samples[0].masks[[0, 4]])
    classes = np.where(batch.matches >= 0, batch.cls_targets, -1)
    expected = ops.mrcnn_mask_target(
        batch.rois, batch.gt_masks, batch.matches, classes, num_rois=70, num_classes=4, mask_size=28
    )
    assert_allclose(batch.mask_targets, expected[0], atol=1e-5)
    assert_array_equal(batch.mask_cls, expected[1])
    assert batch.mask_cls.any()
    encoded = ops.box_encode(batch.matches >= 0, batch.matches, batch.rois, batch.gt_boxes)[0]
    assert_array_equal(batch.box_targets, encoded)
    validation = DenseCollation(training=False)(dataset[:])
    assert validation.gt_is_crowd[0].tolist() == [False, True, False, False]
    assert validation.sizes.tolist() == [[40, 50], [40, 50], [20, 70]]
    with pytest.raises(InputError, match="every positive"):
        DenseCollation(num_rois=1)(samples)


def average_precision(annotations, results, kind):
    truth = COCO(annotations)
    evaluation = COCOeval(truth, truth.loadRes(results), kind)
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, -1]
    return precision[precision > -1].mean()


def as_prediction(sample):
    return {"boxes": sample.boxes, "labels": sample.labels, "scores": np.ones(len(sample.labels))}


@pytest.mark.parametrize(
    "transform",
    [
        lambda sample: sample,
        ShortestSide(333),
        Compose([Resize(300, 400, "fit-large-size-and-pad"), Mirror()]),
        Compose([Expand(1, 1.5), Mirror(), Resize(400, 400)]),
    ],
)
def test_ground_truth_comes_back_as_it_was(painted, tmp_path, transform):
    samples = [transform(seeded(sample, sample.index)) for sample in painted]
    predictions = [as_prediction(s) | {"masks": np.float32(s.masks[:, None])} for s in samples]
    results = painted.to_coco_results(predictions, samples)
    assert [result["segmentation"] for result in results] == [r for s in painted for r in s.rles]
    boxes = np.concatenate([sample.boxes_as("xywh") for sample in painted])
    assert_allclose([result["bbox"] for result in results], boxes, atol=1e-3)
    ids = [(s.image_id, category) for s in painted for category in s.category_ids]
    assert [(result["image_id"], result["category_id"]) for result in results] == ids


def test_ground_truth_through_ssd_scores_ap_1(tmp_path, client, save):
    random = np.random.default_rng(0)

    def entry():
        x, y, w, h = random.uniform(1, 40, 4).tolist()
        return rectangle(x, y, x + w, y + h, area=w * h, category_id=int(random.choice([90, 4])))

    sizes = random.integers(80, 120, (9, 2)).tolist()
    source = document(*[(size, [entry() for _ in range(4)]) for size in sizes], categories=(90, 4))
    dataset = make_store(tmp_path, client, source, [np.zeros((*s, 3), np.uint8) for s in sizes])
    results = []
    for batch in Loader(dataset, 4, False, transform="ssd300-coco", collate=SsdCollation()):
        tables = [batch.labels[batch.labels[..., 0] == k] for k in range(len(batch.images))]
        predictions = [{"boxes": t[:, 3:7], "labels": t[:, 1], "scores": t[:, 1]} for t in tables]
        results += dataset.to_coco_results(predictions, batch.origins, normalised=True)
    assert average_precision(save(source), results, "bbox") == pytest.approx(1)


def test_cocos_boxes_through_a_resize_score_ap_1(real_data, build):
    annotations = real_data / "coco" / "instances_with_images.json"
    dataset = build(annotations)
    samples = [ShortestSide()(sample) for sample in dataset]
    results = dataset.to_coco_results(list(map(as_prediction, samples)), samples)
    assert average_precision(annotations, results, "bbox") == pytest.approx(1)


def test_bad_predictions(painted, awkward):
    good = as_prediction(painted[0])
    for change, message in [
        ({"labels": good["labels"] * 0}, "no category has the label 0"),
        ({"boxes": np.ones((1, 2, 4))}, r"in the shape \(K, 4\)"),
        ({"scores": [1] * 9}, "scores has the shape"),
        ({"masks": np.ones((len(good["labels"]), 28, 28))}, "masks has the shape"),
    ]:
        with pytest.raises(InputError, match=message):
            painted.to_coco_results([good | change], painted[:1])
    nested = good | {"boxes": good["boxes"][:, None]}
    assert painted.to_coco_results([nested], painted[:1]) == painted.to_coco_results(
        [good], painted[:1]
    )
    with pytest.raises(InputError, match="not from"):
        awkward.to_coco_results([good], SsdCollation()(painted[:1]).origins)
    with pytest.raises(InputError, match="1 predictions for 2 images"):
        painted.to_coco_results([good], painted[:2])


def test_training_imports_neither_torch_nor_dask(painted):
    program = (
        "import sys, workflow as w; c = w.training.SsdCollation();"
        "next(iter(w.Loader(w.open(sys.argv[1]), transform='ssd300-voc', collate=c)));"
        "print({'torch', 'dask'} & {*sys.modules})"
    )
    output = subprocess.check_output([sys.executable, "-c", program, painted.location], timeout=120)
    assert output.strip() == b"set()"


def test_a_class_that_the_file_lacks_is_not_scored_as_another(build, save):
    train = build(document(((9, 9), [rectangle(1, 1, 5, 5)])))
    source = document(((9, 9), [rectangle(1, 1, 5, 5, area=16)]), categories=(1,))
    source["categories"][0]["name"] = "class 2"
    dataset = build(source, {"masks.labels": train.location})
    boxes = [[6, 6, 9, 9], [1, 1, 5, 5], [6, 6, 9, 9]]
    prediction = {"boxes": boxes, "labels": [1, 2, 3], "scores": [1, 0.5, 1]}
    results = dataset.to_coco_results([prediction], dataset[:])
    assert [result["category_id"] for result in results] == [1, 3]
    assert average_precision(save(source), results, "bbox") == pytest.approx(1)


def test_a_semantic_batch_refuses_labels_that_its_masks_do_not_have(awkward):
    sample = awkward[2]
    sample.labels = [1]
    with pytest.raises(InputError, match="other labels"):
        SemanticCollation()([Mirror(1)(sample)])
