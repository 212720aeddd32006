"""RF-DETR from stores. The oracle is its own data module, on the files that they were made from."""

import json
import shutil
from functools import partialmethod
from itertools import compress
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from documents import compressed_rle, document, listed_rle, rectangle
from trainers_page import run_example

import workflow
from workflow import training

torch = pytest.importorskip("torch")
rfdetr = pytest.importorskip("rfdetr")

from rfdetr.config import RFDETRSegMediumConfig, SegmentationTrainConfig  # noqa: E402
from rfdetr.models.backbone import dinov2  # noqa: E402
from rfdetr.training import COCOEvalCallback, RFDETRDataModule, RFDETRModelModule  # noqa: E402

from workflow.integrations.rfdetr import StoreDataModule, evaluate, train  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

NAMES = ["class 7", "class 30", "class 31"]
TINY = {
    "pretrain_weights": None, "device": "cpu", "resolution": 96, "out_feature_indexes": [1],
    "dec_layers": 1, "num_queries": 6, "num_select": 6, "group_detr": 1, "hidden_dim": 32,
    "sa_nheads": 2, "ca_nheads": 2, "dim_feedforward": 32,
}  # fmt: skip
QUIET = {"accelerator": "cpu", "eval_backend": "hotcoco", "tensorboard": False, "num_workers": 0}
PLAIN = {"aug_config": {}, "scale_jitter": False, "augmentation_backend": "torchvision"}


def scene(random, number):
    """Polygons, an RLE, a crowd and a box that passes the edge; or for every fifth, nothing."""
    height, width = random.integers(60, 240, 2).tolist()
    y, x = np.mgrid[:height, :width]
    disc = np.hypot(y - 30, x - 25) < 15
    triangle = [5.5, 8.2, width - 9.0, 20.0, 30.0, height - 4.5]
    entries = [
        rectangle(3, 4, 30, 22, category_id=31, area=27 * 18),
        {"segmentation": listed_rle(disc[::-1]), "bbox": [11, height - 45, 29, 29]}
        | {"iscrowd": 1, "area": 697, "category_id": 30},
        {"segmentation": [triangle], "bbox": [5.5, 8.2, width - 14.5, height - 12.7]}
        | {"area": cv2.contourArea(np.float32(triangle).reshape(3, 2))},
        {"segmentation": compressed_rle(disc), "bbox": [11, 16, 29, 29], "area": 697},
        rectangle(width - 20, 10, width + 6, 40, category_id=30, area=20 * 30),
    ]
    return (height, width), entries if number % 5 else []


@pytest.fixture(scope="module")
def folder(tmp_path_factory, client):
    """RF-DETR's layout, with a store beside each split."""
    folder, random = tmp_path_factory.mktemp("rfdetr"), np.random.default_rng(0)
    for split, store, count in [("train", "train.zarr", 12), ("valid", "val.zarr", 5)]:
        source = document(*(scene(random, n) for n in range(count)), categories=(7, 31, 30))
        (folder / split).mkdir()
        for image in source["images"]:
            noise = random.integers(0, 256, (image["height"], image["width"], 3), np.uint8)
            cv2.imwrite(str(folder / split / image["file_name"]), noise)
        (annotations := folder / split / "_annotations.coco.json").write_text(json.dumps(source))
        workflow.run(
            annotations, folder / store, images=folder / split, client=client, progress=False,
            config={"objects.unusual": "allow"},
        )  # fmt: skip
    return folder


@pytest.fixture(autouse=True)
def _one_layer(monkeypatch):
    """The backbone's depth is no setting."""
    whole = dinov2.get_config
    monkeypatch.setattr(dinov2, "get_config", lambda *key: whole(*key) | {"num_hidden_layers": 1})
    precision = torch.get_float32_matmul_precision()
    yield
    torch.set_float32_matmul_precision(precision)


@pytest.fixture
def steps(monkeypatch):
    """The epoch, the side and the image ids of each training step."""
    seen, step = [], RFDETRModelModule.training_step

    def record(module, batch, index):
        ids = [target["image_id"].item() for target in batch[1]]
        seen.append((module.current_epoch, batch[0].tensors.shape[-1], ids))
        return step(module, batch, index)

    monkeypatch.setattr(RFDETRModelModule, "training_step", record)
    return seen


def modules(folder, model=None, **settings):
    """Our data module, and RF-DETR's."""
    model = RFDETRSegMediumConfig(**TINY | (model or {}))
    config = SegmentationTrainConfig(dataset_dir=folder, batch_size=2, **QUIET | settings)
    theirs = RFDETRDataModule(model, config)
    theirs.setup("fit")
    stores = {name: workflow.open(folder / f"{name}.zarr") for name in ("train", "val")}
    return StoreDataModule(model, config, **stores), theirs


def assert_same_but_for_boundaries(ours, theirs, reach=2):
    """reach: in pixels. Its resizing moves masks by up to half of the coarser grid's."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    square = np.ones((2 * reach + 1,) * 2, np.uint8)
    for one, other in zip(ours.numpy(), theirs.numpy(), strict=True):
        boundary = cv2.morphologyEx(other.view(np.uint8), cv2.MORPH_GRADIENT, square)
        assert not ((one != other) & (boundary == 0)).any()
        assert one.any()


def assert_same_batch(ours, theirs):
    assert type(ours[0]) is type(theirs[0])
    assert ours[0].no_padding == theirs[0].no_padding
    assert torch.equal(ours[0].mask, theirs[0].mask)
    # Each rounds to whole levels twice, and a level is 0.0175.
    torch.testing.assert_close(ours[0].tensors, theirs[0].tensors, atol=0.036, rtol=0)
    for one, other in zip(ours[1], theirs[1], strict=True):
        assert one.keys() - other.keys() == {"origin"}
        for key, expected in other.items():
            if key == "masks":
                real = other.get("valid", slice(None))
                assert one[key].shape == expected.shape
                assert_same_but_for_boundaries(one[key][real], expected[real])
            else:
                tolerance = {"atol": 0, "rtol": 0.15} if key == "area" else {}
                torch.testing.assert_close(one[key], expected, **tolerance)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ({}, {}),
        ({"segmentation_head": False}, {"multi_scale": False, "eval_batch_size": 3}),
        ({}, {"square_resize_div_64": False, "multi_scale": False}),
        ({}, {"expanded_scales": False, "pad_targets_to": 6}),
        ({}, {"aug_config": {"VerticalFlip": {"p": 1}}, "augmentation_backend": "albumentations"}),
    ],
    ids=str,
)
def test_without_augmentation_a_batch_is_its_own(folder, model, settings):
    ours, theirs = modules(folder, model, **PLAIN | settings)
    assert ours.class_names == theirs.class_names == NAMES
    for pair in zip(ours.val_dataloader(), theirs.val_dataloader(), strict=True):
        assert_same_batch(*pair)
    for batch in ours.train_dataloader():
        samples = [theirs._dataset_train[target["image_id"].item() - 1] for target in batch[1]]
        if settings.get("aug_config"):
            # It then gives the boxes' areas, which nothing reads, and we may fit a box to its mask.
            for (_, other), one in zip(samples, batch[1], strict=True):
                torch.testing.assert_close(one["boxes"], other["boxes"], atol=0.02, rtol=0)
                other.update(area=one["area"], boxes=one["boxes"])
        assert_same_batch(batch, theirs._collate_fn_train(samples))


@pytest.mark.parametrize("multi_scale", ["per-batch", "per-sample"])
def test_augmentation_draws_what_its_own_does(folder, multi_scale):
    """The sizes; and the triangle's box, which shows the crop and the mirror."""
    from scipy.stats import ks_2samp

    settings = {"multi_scale": multi_scale, "augmentation_backend": "torchvision"}
    ours, theirs = modules(folder, {"segmentation_head": False}, **settings)
    sample, (transform, _) = ours.stores["train"][1], ours.options["transform"]
    sample.random = np.random.default_rng(0)
    torch.manual_seed(0)
    collate = training.DetrCollation(masks=False)
    drawn = [
        [collate([transform(sample)]).targets[0] for _ in range(200)],
        [theirs._dataset_train[1][1] for _ in range(200)],
    ]
    one, other = (
        np.array([[*t["size"], len(t["boxes"]), *t["boxes"][t["labels"] == 0][0]] for t in each])
        for each in drawn
    )
    assert set(one[:, 0]) == set(other[:, 0])
    assert ks_2samp(one.round(4), other.round(4)).pvalue.min() > 0.005


def test_the_recipe_is_the_default_for_the_medium_model(folder):
    ours, _ = modules(folder, {"resolution": 432})
    recipe, dataset = training.load_recipe("rf-detr"), ours.stores["train"]
    for pair in zip((recipe.train, recipe.test), ours.options["transform"], strict=True):
        one, other = (
            next(iter(training.Loader(dataset, 12, transform=each, load=["planes"], threads=0)))
            for each in pair
        )
        np.testing.assert_array_equal(*([each.planes for each in batch] for batch in (one, other)))


def test_it_trains_validates_resumes_and_leaves_checkpoints(folder, tmp_path, steps, build):
    stores = folder / "train.zarr", folder / "val.zarr"
    settings = QUIET | {"output_dir": tmp_path, "batch_size": 2, "checkpoint_interval": 1}
    train(model := rfdetr.RFDETRSegNano(**TINY), *stores, stores[1], epochs=2, **settings)
    epochs = [[n for e, _, ids in steps if e == epoch for n in ids] for epoch in (0, 1)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(1, 13))
    assert epochs[0] != epochs[1]
    assert len({side for _, side, _ in steps}) > 3
    columns = (tmp_path / "metrics.csv").read_text().splitlines()[0].split(",")
    assert {"train/loss", "val/ema_segm_mAP_50_95", "test/segm_mAP_50_95"} <= set(columns)

    loaded = rfdetr.RFDETR.from_checkpoint(tmp_path / "checkpoint_best_total.pth")
    assert loaded.class_names == model.class_names == NAMES
    assert loaded.model_config.num_classes == 3

    expected, resume = steps[6:], tmp_path / "checkpoint_0.ckpt"
    steps.clear()
    train(rfdetr.RFDETRSegNano(**TINY), *stores, epochs=2, resume=resume, **settings)
    assert steps == expected

    steps.clear()
    source = json.loads((folder / "valid" / "_annotations.coco.json").read_text())
    other = build(source, config={"masks.labels": NAMES[::-1], "objects.unusual": "allow"})
    for file in (resume, tmp_path / "checkpoint_best_total.pth"):
        with pytest.raises(workflow.InputError, match=r"checkpoint's classes are \['class 7'"):
            train(model, other, other, epochs=3, resume=file, **settings)
    with pytest.raises(workflow.InputError, match="Label 1 is 'class 7'"):
        train(model, *stores, other, **settings)
    with pytest.raises(workflow.InputError, match="no instances to train on"):
        train(model, workflow.open(stores[0])[::5], stores[1], **settings)
    with pytest.raises(workflow.ConfigError, match="val is one store"):
        train(model, stores[0], list(stores), **settings)
    assert not steps


def test_a_detector_trains_from_boxes_alone(folder, tmp_path, build, steps):
    source = json.loads((folder / "valid" / "_annotations.coco.json").read_text())
    for entry in source["annotations"]:
        del entry["segmentation"]
    boxes = build(source, images=folder / "valid")
    settings = QUIET | {"output_dir": tmp_path, "batch_size": 2, "grad_accum_steps": 2}
    train(model := rfdetr.RFDETRNano(**TINY), boxes, boxes, epochs=1, use_ema=False, **settings)
    assert [len(ids) for *_, ids in steps] == [2] * 10  # five steps of the optimiser
    assert "val/mAP_50_95" in evaluate(model, boxes, split="val", **settings)
    with pytest.raises(workflow.StoreError, match="has no masks"):
        train(rfdetr.RFDETRSegNano(**TINY), boxes, boxes, **settings)


def test_the_manuals_example_runs(folder, tmp_path, monkeypatch, steps):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    monkeypatch.setattr(rfdetr, "RFDETRSegMedium", lambda: rfdetr.RFDETRSegNano(**TINY))
    configure = partialmethod(rfdetr.RFDETR.get_train_config, **QUIET)
    monkeypatch.setattr(rfdetr.RFDETR, "get_train_config", configure)
    names = run_example("integrations.rfdetr ")
    assert len(steps) == 5
    assert "test/segm_mAP_50_95" in names["metrics"]


def test_devices_evaluate_in_step_and_count_each_image_once(folder):
    """Its loss waits for all devices, so one with a batch more would never finish."""
    (ours, _), counted = modules(folder), []
    for rank in (0, 1):
        ours.trainer = SimpleNamespace(
            distributed_sampler_kwargs={"rank": rank, "num_replicas": 2},
            strategy=SimpleNamespace(root_device=torch.device("cpu")),
            datamodule=ours,
            overfit_batches=0,
        )
        callback = COCOEvalCallback()
        callback._reset_padding_filter(loader := ours.val_dataloader())
        assert [len(targets) for _, targets in loader] == [2, 1]
        crowds = callback._get_crowd_regions(ours.trainer, "val")
        for _, targets in loader:
            kept = compress(targets, callback._next_real_sample_mask(len(targets), 0))
            counted += [(*t["orig_size"].tolist(), t["image_id"].item() in crowds) for t in kept]
    expected = [(s.height, s.width, s.is_crowd.any()) for s in ours.stores["val"]]
    assert sorted(counted) == sorted(expected)


def test_tiles_are_evaluated_each_with_its_own_crowds(folder, tmp_path, monkeypatch):
    truths, convert = [], COCOEvalCallback._convert_targets

    def record(*arguments, **options):
        truths.extend(converted := convert(*arguments, **options))
        return converted

    monkeypatch.setattr(COCOEvalCallback, "_convert_targets", record)
    model = rfdetr.RFDETRSegNano(**TINY, num_classes=3)
    model.model.class_names = NAMES
    tiles = workflow.open(folder / "val.zarr")[1:3].tiles(100)
    evaluate(model, tiles, **QUIET, output_dir=tmp_path)
    for truth, tile in zip(truths, tiles, strict=True):
        boxes = np.vstack([tile.boxes[~tile.is_crowd], tile.boxes[tile.is_crowd]])
        np.testing.assert_allclose(truth["boxes"], boxes, atol=1e-3)


def test_evaluation_gets_its_own_ground_truth_with_the_crowds(folder, tmp_path, monkeypatch):
    truths, convert = [], COCOEvalCallback._convert_targets

    def record(*arguments, **options):
        truths.extend(converted := convert(*arguments, **options))
        return converted

    monkeypatch.setattr(COCOEvalCallback, "_convert_targets", record)
    model, settings = rfdetr.RFDETRSegNano(**TINY, num_classes=3), QUIET | {"output_dir": tmp_path}
    with pytest.raises(workflow.InputError, match=r"model's classes are \['person'"):
        evaluate(model, folder / "val.zarr", **settings)
    model.model.class_names = NAMES
    evaluate(model, folder / "val.zarr", **settings)
    model.evaluate(split="val", dataset_dir=folder, **settings)
    assert [each["iscrowd"].sum() for each in truths] == [0, 1, 1, 1, 1] * 2
    for ours, theirs in zip(truths[:5], truths[5:], strict=True):
        one, other = ours.pop("masks"), theirs.pop("masks")
        assert_same_but_for_boundaries(one, other, reach=3)
        assert torch.equal(one[-1:], other[-1:])
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ({}, {"dataset_dir": "elsewhere"}),
        ({}, {"dataset_file": "coco"}),
        ({}, {"augmentation_backend": "kornia"}),
        ({}, {"class_names": NAMES[::-1]}),
        ({}, {"run_test": True}),
        ({"num_classes": 2}, {}),
        ({"num_channels": 1}, {}),
    ],
    ids=str,
)
def test_what_cannot_be_followed_is_refused_by_name(folder, model, settings):
    [name] = model | settings
    with pytest.raises(workflow.ConfigError, match=f"cannot have {name}="):
        train(rfdetr.RFDETRNano(**TINY | model), *[folder / "val.zarr"] * 2, **settings)
    assert rfdetr.training.RFDETRDataModule is RFDETRDataModule
