"""torchvision's Mask R-CNN on mask targets from runs, against itself on bitmaps."""

import copy
import pickle

import numpy as np
import pytest
from documents import document, rectangle
from scenes import make_store, painted_store
from trainers_page import run_example

from workflow import training
from workflow.errors import ConfigError, InputError
from workflow.kernels.masks.moved_spans import spans_of_bitmaps
from workflow.kernels.masks.spans import Spans

pytest.importorskip("torchvision")

import torch
from torchvision.models.detection import roi_heads, transform
from train_mask_rcnn import small_mask_rcnn

from workflow.integrations.torchvision import MaskRunsCollation, ObjectRuns, use_mask_runs


@pytest.fixture(scope="module")
def shapes(tmp_path_factory, client):
    return painted_store(tmp_path_factory.mktemp("shapes"), client, images=4)


@pytest.fixture
def models():
    """torchvision's own, and a copy that uses runs. Their mask logits are far from 0."""
    torch.manual_seed(0)
    theirs = small_mask_rcnn(3)
    theirs.roi_heads.mask_predictor.mask_fcn_logits.weight.data *= 10
    return theirs, use_mask_runs(copy.deepcopy(theirs))


def losses_and_gradients(model, batch, is_mixed=False):
    torch.manual_seed(1)
    with torch.autocast("cpu", enabled=is_mixed):
        losses = model(*batch)
    sum(losses.values()).backward()
    return losses, {name: each.grad for name, each in model.named_parameters()}


def test_targets_follow_torchvisions_own_resize_at_any_size():
    random = np.random.default_rng(0)
    sizes = [((30, 40), (30, 40)), ((30, 40), (60, 80)), ((427, 6), (1199, 9))]
    for old, new in [*sizes, *random.integers(1, 200, (40, 2, 2)).tolist()]:
        masks = random.random((2, *old)) < 0.5
        target = {"masks": torch.from_numpy(masks).byte(), "boxes": torch.zeros(2, 4)}
        resizing = transform.GeneralizedRCNNTransform(1, 1, [0], [1], fixed_size=new[::-1])
        resized = resizing.resize(torch.zeros(1, *old), target)[1]["masks"]
        corners = np.sort(random.random((6, 2, 2)), axis=1) * new[::-1]
        rois, matches = torch.tensor(corners).reshape(6, 4).float(), torch.arange(6) % 2
        torch.testing.assert_close(
            ObjectRuns(spans_of_bitmaps(masks), old).targets(new, rois, matches, 14),
            roi_heads.project_masks_on_boxes(resized, rois, matches, 14),
            rtol=0,
            atol=1e-4,
        )


@pytest.mark.parametrize("sizes", [(128,), (37, 50, 91)])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_losses_and_gradients_are_torchvisions(shapes, models, monkeypatch, sizes, is_mixed):
    theirs, ours = models
    theirs.transform.min_size = ours.transform.min_size = sizes
    samples = [training.Mirror(1)(shapes[0]), shapes[1], shapes[2].select([])]
    expected = losses_and_gradients(theirs, training.DetectionCollation()(samples), is_mixed)
    monkeypatch.delattr(Spans, "to_bitmaps")
    monkeypatch.setattr(training.Collation, "_object_masks", None)
    batch = pickle.loads(pickle.dumps(MaskRunsCollation()(samples)))
    found = losses_and_gradients(ours, batch, is_mixed)
    torch.testing.assert_close(found[0], expected[0], rtol=1e-6, atol=0)
    torch.testing.assert_close(found[1], expected[1], rtol=0, atol=1e-2 if is_mixed else 2e-4)


def test_a_batch_without_objects_gives_every_parameter_a_gradient(shapes, models):
    empty = [shapes[0].select([])]
    torch.testing.assert_close(
        losses_and_gradients(models[1], MaskRunsCollation()(empty)),
        losses_and_gradients(models[0], training.DetectionCollation()(empty)),
    )


def test_it_trains_from_a_store_and_then_predicts_as_torchvisions_does(shapes, models):
    theirs, ours = models
    train, validation = training.loaders(shapes, shapes, 2, collate=MaskRunsCollation(), threads=1)
    optimiser, losses = torch.optim.AdamW(ours.parameters(), lr=3e-3), []
    for images, targets in [*train, *train]:
        optimiser.zero_grad()
        losses.append(losses_and_gradients(ours, (images, targets))[0]["loss_mask"].item())
        optimiser.step()
    assert losses[-1] < losses[0]
    assert vars(ours.roi_heads).keys() == vars(theirs.roi_heads).keys()
    theirs.load_state_dict(ours.state_dict())
    theirs.roi_heads.detections_per_img = ours.roi_heads.detections_per_img = 3
    images, targets = next(iter(validation))
    with torch.no_grad():
        predictions = pickle.loads(pickle.dumps(ours)).eval()(images)
        torch.testing.assert_close(predictions, theirs.eval()(images))
    assert "segmentation" in shapes.to_coco_results(predictions, targets)[0]


def test_other_models_and_bitmaps_are_refused(shapes, models):
    theirs, ours = models
    with pytest.raises(InputError, match="MaskRunsCollation"):
        ours(*training.DetectionCollation()([shapes[0]]))
    theirs.roi_heads.mask_head = None
    for model in (theirs, torch.nn.DataParallel(ours)):
        with pytest.raises(ConfigError, match="Give it a MaskRCNN"):
            use_mask_runs(model)


def test_the_pages_example_runs(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.zarr").symlink_to(shapes.location)
    monkeypatch.setattr(
        "torchvision.models.detection.maskrcnn_resnet50_fpn",
        lambda num_classes, weights_backbone: small_mask_rcnn(num_classes),
    )
    model = run_example("use_mask_runs(")["model"]
    assert model.roi_heads.mask_predictor.mask_fcn_logits.weight.grad.any()


def test_training_without_an_instance_is_refused(tmp_path, client):
    source = document(((8, 8), [rectangle(0, 0, 4, 4, iscrowd=1)]))
    crowds = make_store(tmp_path, client, source, np.zeros((1, 8, 8, 3), np.uint8))
    with pytest.raises(InputError, match="no instances to train on"):
        MaskRunsCollation()([crowds[0]])
    assert MaskRunsCollation(training=False)([crowds[0]]).targets[0]["iscrowd"].tolist() == [1]
