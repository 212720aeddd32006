import json
import pickle

import numpy as np
import oracles
import pytest
from documents import document, random_boxes, random_document, rectangle
from numpy.testing import assert_allclose, assert_array_equal

import workflow
from workflow import ConfigError, InputError, ops
from workflow.config import load_config

SOURCE = random_document(16, images=14, sides=(40, 70, 90))
PROPOSALS = random_boxes(np.random.default_rng(0), 14, 300, extent=70, whole=True)
IDS = np.arange(1, 15)


@pytest.fixture
def npz(tmp_path):
    def write(**arrays):
        np.savez(tmp_path / "proposals.npz", **arrays)
        return tmp_path / "proposals.npz"

    return write


def as_rows(*columns):
    return sorted(map(tuple, np.column_stack(columns).tolist()))


def check_targets(dataset):
    settings = dataset.settings
    sampling = [settings[f"targets.{key}"] for key in ("mask_size", "sample_ratio", "aligned")]
    for sample in dataset:
        rois = sample.rois
        positives = np.count_nonzero(rois.matches >= 0)
        matches = rois.matches[:positives]
        assert (matches >= 0).all() and not sample.is_crowd[matches].any()
        assert rois.labels.tolist() == [*sample.labels[matches], *[0] * (len(rois) - positives)]
        stds = settings["targets.box_stds"]
        expected = oracles.encode(rois.boxes[:positives], sample.boxes[matches], stds=stds)
        assert_allclose(rois.box_targets[:positives], expected, rtol=1e-5, atol=1e-5)
        assert not rois.box_targets[positives:].any()
        assert len(rois.mask_targets) == positives
        for index in range(0, positives, 5):
            expected = oracles.roi_align(sample.masks[matches[index]], rois.boxes[index], *sampling)
            assert_allclose(rois.mask_targets[index], expected, atol=0.0021)
    assert dataset.summary.mask_targets > 20


def eligible(sample, candidates, matcher):
    """Every candidate that may be drawn, with its match."""
    objects = np.flatnonzero(~sample.is_crowd)
    matches = matcher(sample.boxes[objects], candidates)
    crowds = sample.boxes[sample.is_crowd][:, None]
    sides = np.minimum(crowds, candidates)[..., 2:] - np.maximum(crowds, candidates)[..., :2]
    areas = (candidates[:, 2:] - candidates[:, :2]).prod(axis=1)
    on_crowd = (2 * sides.clip(0).prod(axis=-1) > areas).any(axis=0)
    kept = (matches >= 0) | ((matches == -1) & ~on_crowd)
    return as_rows(candidates[kept], np.append(objects, -1)[matches[kept]])


@pytest.mark.parametrize("append", [True, False])
def test_proposals(build, npz, append):
    settings = {"proposals": npz(ids=IDS, boxes=PROPOSALS), "append_boxes": append, "iou_low": 0.2}
    everything = build(SOURCE, {"targets": settings | {"num_rois": 999, "positive_fraction": 1}})
    drawn = build(SOURCE, {"targets": settings | {"num_rois": 16}})
    for sample, fewer, proposals in zip(everything, drawn, PROPOSALS, strict=True):
        candidates = np.vstack([proposals, sample.boxes[~sample.is_crowd & append]])
        expected = eligible(sample, candidates, lambda *pair: oracles.match(*pair, 0.2, 0.5))
        assert as_rows(sample.rois.boxes, sample.rois.matches) == expected
        assert set(as_rows(fewer.rois.boxes, fewer.rois.matches)) <= set(expected)
        assert len(fewer.rois) == 16
        assert len(fewer.rois.mask_targets) == min(4, len(sample.rois.mask_targets))
    check_targets(everything)


@pytest.mark.parametrize("kind", ["fpn", "fpn-torchvision", "ssd300-voc"])
def test_anchors(build, kind):
    dataset = build(SOURCE, {"targets": {"rois": "anchors", "anchors": kind, "num_rois": 20_000}})
    for sample in dataset:
        if kind == "ssd300-voc":
            anchors = ops.ssd300_priors("voc") * np.float32([sample.width, sample.height] * 2)
            expected = eligible(sample, anchors, oracles.caffe_match)
        else:
            padded = [-(-side // 32) * 32 for side in (sample.height, sample.width)]
            anchors = ops.fpn_anchors(
                padded, style="detectron2" if kind == "fpn" else "torchvision"
            )
            expected = eligible(sample, anchors, lambda *pair: oracles.match(*pair, 0.3, 0.7, True))
        assert as_rows(sample.rois.boxes, sample.rois.matches) == expected
    check_targets(dataset)


def test_jitter(build):
    check_targets(build(SOURCE, {"targets.rois": "jitter"}))
    settings = {"rois": "jitter", "jitter_copies": 400, "jitter_scale": 0.1, "append_boxes": False}
    source = document(((300, 400), [rectangle(100, 100, 200, 150)]))
    rois = build(source, {"targets": settings | {"positive_fraction": 1}})[0].rois
    moves = oracles.encode(np.tile([100, 100, 200, 150], (400, 1)), rois.boxes, stds=1)
    assert_allclose(np.quantile(moves, [0, 0.5, 1], axis=0).T, [[-0.1, 0, 0.1]] * 4, atol=0.015)


@pytest.mark.parametrize("rois", ["jitter", "anchors"])
def test_randomness_depends_on_the_seed_and_the_image_alone(build, rois):
    settings = {"targets.rois": rois, "targets.num_rois": 20}
    reference = build(SOURCE, settings)
    images = SOURCE["images"][::-2]
    entries = [entry for entry in SOURCE["annotations"] if entry["image_id"] % 2 == 0]
    some = build(
        SOURCE | {"images": images, "annotations": entries}, settings | {"store.partition_size": 2}
    )
    for sample in some:
        assert_array_equal(sample.rois.boxes, reference.by_id(sample.image_id).rois.boxes)
    reseeded = build(SOURCE, settings | {"targets.seed": 1})
    for sample, other in zip(reference, reseeded, strict=True):
        assert not len(sample.rois) or not np.array_equal(sample.rois.boxes, other.rois.boxes)


def test_crowds_maskless_objects_and_padding(build, npz):
    entries = [
        {"bbox": [0, 0, 10, 10]},
        rectangle(20, 0, 30, 10),
        rectangle(0, 20, 40, 40, iscrowd=1),
    ]
    proposals = [[0, 0, 9, 10], [5, 18, 15, 28], [5, 12, 15, 22], [21, 0, 30, 10], [0, 0, 0, 0]]
    settings = {"proposals": npz(ids=[1], boxes=[proposals]), "append_boxes": False}
    source = document(((40, 50), entries))
    rois = build(source, {"targets": settings})[0].rois
    assert rois.boxes.tolist() == [proposals[3], proposals[0], proposals[2]]
    assert rois.has_mask.tolist() == [True, False, False]
    assert rois.box_targets.any(axis=1).tolist() == [True, True, False]
    rois = build(source, {"targets": settings, "masks.unlabelled": "ignore"})[0].rois
    assert rois.labels.tolist() == [0, 0, 3]


def test_every_form_of_proposals_gives_the_same_rois(build, npz, tmp_path):
    def rois_from(path):
        return np.concatenate([s.rois.boxes for s in build(SOURCE, {"targets.proposals": path})])

    expected = rois_from(npz(ids=IDS, boxes=PROPOSALS, objectness_logits=np.ones((14, 300))))
    flat, owners = PROPOSALS.reshape(-1, 4), IDS.repeat(300)
    sized = np.hstack([flat[:, :2], flat[:, 2:] - flat[:, :2]])
    interleaved = np.arange(len(flat)).reshape(14, 300).T.ravel()
    padded = np.pad(PROPOSALS, [(0, 0), (0, 5), (0, 0)], constant_values=np.nan)
    for arrays in [
        {"ids": IDS[::-1].astype(str), "boxes": PROPOSALS[::-1].astype(np.float16)},
        {"ids": IDS, "counts": [300] * 14, "boxes": sized.astype(int), "bbox_mode": 1},
        {"ids": IDS, "counts": [300] * 14, "boxes": padded},
        {"ids": owners[interleaved], "boxes": flat[interleaved]},
    ]:
        assert_array_equal(rois_from(npz(**arrays)), expected)
    results = [
        {"image_id": i, "bbox": box, "score": 1}
        for i, box in zip(owners.tolist(), sized.tolist(), strict=True)
    ]
    (tmp_path / "results.json").write_text(json.dumps(results), encoding="utf-8-sig")
    assert_array_equal(rois_from(tmp_path / "results.json"), expected)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"ids": IDS + 1, "boxes": PROPOSALS}, "300 for other image ids, such as 15"),
        ({"ids": IDS, "boxes": PROPOSALS / 200}, "look normalised"),
        ({"ids": IDS, "boxes": PROPOSALS * np.nan}, "proposal 0, of image 1"),
        ({"ids": IDS[1:], "boxes": PROPOSALS}, "do not fit"),
        ({"ids": IDS, "boxes": PROPOSALS[0], "counts": IDS}, "do not fit"),
        ({"ids": IDS, "boxes": PROPOSALS, "bbox_mode": 3}, "bbox_mode is 3"),
        ({"ids": IDS, "boxes": np.array([None] * 14)}, "unpickled"),
        ({"rois": PROPOSALS}, "needs arrays named ids and boxes"),
    ],
)
def test_unusable_proposals(npz, save, tmp_path, client, arrays, message):
    config = {"targets.proposals": npz(**arrays)}
    with pytest.raises(InputError, match=message):
        workflow.run(save(SOURCE), tmp_path / "out", config=config, client=client)


def test_a_pickle_is_refused_and_skips_are_counted(build, npz, tmp_path):
    (tmp_path / "proposals.bin").write_bytes(pickle.dumps({"ids": [1]}))
    with pytest.raises(InputError, match="this is a pickle"):
        build(SOURCE, {"targets.proposals": tmp_path / "proposals.bin"})
    path = npz(ids=IDS + 1, boxes=PROPOSALS)
    summary = str(build(SOURCE, {"targets.proposals": path, "objects.invalid": "skip"}).summary)
    assert "Left out: 300 proposals" in summary and "1 image without proposals" in summary
    with pytest.raises(ConfigError, match="go together"):
        load_config({"targets.rois": "proposals"})


def test_other_proposals_are_another_job(save, npz, tmp_path, client):
    def run(boxes):
        config = {"targets.proposals": npz(ids=IDS, boxes=boxes), "objects.unusual": "allow"}
        return workflow.run(save(SOURCE), tmp_path / "out", config=config, client=client)

    run(PROPOSALS)
    with pytest.raises(workflow.StoreError, match="other input files"):
        run(PROPOSALS + 1)


@pytest.mark.parametrize(
    ("preset", "ratio", "aligned"),
    [("mxnet", 2, False), ("torchvision", -1, False), ("detectron2", -1, True)],
)
def test_presets(build, save, preset, ratio, aligned):
    dataset = build(save(SOURCE), load_config(preset, ["objects.unusual=allow"]))
    for sample in dataset:
        rois = sample.rois
        for target, box, match in zip(rois.mask_targets, rois.boxes, rois.matches, strict=True):
            soft = oracles.roi_align(sample.masks[match], box, (28, 28), ratio, aligned)
            clear = np.abs(soft - 0.5) > 1e-4
            expected = soft >= 0.5 if preset == "detectron2" else soft
            assert_allclose(target[clear], expected[clear], atol=1e-4)


def test_a_batch_expands_to_the_operators_pair(build):
    dataset = build(SOURCE, {"targets": {"rois": "jitter", "num_rois": 24, "dtype": "float32"}})
    samples = dataset[:6]
    targets, weights = dataset.dense_mask_targets(samples, num_rois=24)
    assert targets.shape == weights.shape == (6, 24, 4, 28, 28)
    for image, sample in enumerate(samples):
        rois, count = sample.rois, len(sample.rois)
        expected = ops.mrcnn_mask_target(
            rois.boxes, sample.masks, rois.matches, np.where(rois.has_mask, rois.labels, -1),
            num_rois=count, num_classes=4, mask_size=28,
        )  # fmt: skip
        assert_allclose(targets[image, :count], expected[0], atol=1e-6)
        assert_array_equal(weights[image, :count], expected[1])
        assert not weights[image, count:].any()
    with pytest.raises(InputError, match="to hold every mask target"):
        dataset.dense_mask_targets(samples, num_rois=2)
