"""Ultralytics' trainer on stores. The oracle is its own loader, on the same YOLO folder."""

import io
import json
import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
from documents import document, rectangle
from numpy.lib.stride_tricks import sliding_window_view
from scenes import make_store

import workflow
from workflow import ConfigError
from workflow.io.image_folder import header_of
from workflow.training import load_recipe

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("ultralytics"), reason="Ultralytics is not installed"),
]

NAMES = ["wedge", "kite", "disc"]
IMAGES = {"train": 10, "val": 7}
NO_AUGMENTATION = dict.fromkeys(["mosaic", "translate", "scale", "fliplr"], 0.0)
NO_AUGMENTATION |= {"hsv_h": 0.0, "hsv_s": 0.0, "hsv_v": 0.0, "augmentations": []}
# Five convolutions, and the head that has a loss for `sem_masks` too.
TINY_MODEL = {
    "nc": 3,
    "backbone": [[-1, 1, "Conv", [8, 3, 2]]] * 5,
    "head": [[[2, 3, 4], 1, "Segment26", ["nc", 8, 8]]],
}


@pytest.fixture(scope="module")
def yolo(tmp_path_factory):
    """The package. It gets a font, which it would download, and its global patches are undone."""
    settings = tmp_path_factory.mktemp("settings")
    (settings / "Arial.ttf").touch()
    with pytest.MonkeyPatch.context() as patch, np.printoptions():
        patch.setenv("YOLO_CONFIG_DIR", str(settings))
        patch.setattr(PIL.Image, "open", PIL.Image.open)
        package = import_module("ultralytics")
        patch.setattr("ultralytics.utils.checks.USER_CONFIG_DIR", settings)
        yield package


@pytest.fixture(scope="module")
def ours(yolo):
    return import_module("workflow.integrations.ultralytics")


def draw_scene(random):
    """A smooth image, with a polygon in each of up to three quadrants and a small one on the first.

    Each is painted in its class's channel. Returns the RGB image and the lines of its labels.
    """
    height, width = random.integers(90, 260, 2)
    image = cv2.resize(random.integers(60, size=(3, 3, 3), dtype=np.uint8), (width, height))
    places = [((0.25, 0.3), 0.22), ((0.72, 0.7), 0.17), ((0.75, 0.2), 0.13)]
    lines = []
    for centre, radius in [*places[: random.integers(1, 4)], ((0.25, 0.3), 0.07)][::-1]:
        index = random.integers(3)
        angles = random.uniform(0, 7) + np.linspace(0, 2 * np.pi, [5, 6, 16][index], endpoint=False)
        points = centre + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        cv2.fillPoly(image, [np.int32(points * (width, height))], (250 * np.eye(3)[index]).tolist())
        lines.append(" ".join(map(str, [index, *points.round(6).flat])))
    return image, lines


@pytest.fixture(scope="module")
def folder(tmp_path_factory, client):
    """A YOLO folder with `data.yaml`, its stores with `stores.yaml`, and a model."""
    folder, random = tmp_path_factory.mktemp("yolo"), np.random.default_rng(0)
    splits = {split: f"images/{split}" for split in IMAGES}
    (folder / "data.yaml").write_text(json.dumps(splits | {"names": NAMES}))
    (folder / "stores.yaml").write_text("train: train.zarr\nval: val.zarr\n")
    (folder / "tiny-seg.yaml").write_text(json.dumps(TINY_MODEL))
    for split, count in IMAGES.items():
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for number in range(count):
            image, lines = draw_scene(random)
            cv2.imwrite(str(folder / "images" / split / f"{number}.png"), image[..., ::-1])
            (folder / "labels" / split / f"{number}.txt").write_text("\n".join(lines))
    for split in IMAGES:
        workflow.run(folder / "data.yaml", folder / f"{split}.zarr", split=split, client=client)
    return folder


@pytest.fixture
def settings(folder, tmp_path):
    return {
        "data": str(folder / "stores.yaml"), "imgsz": 128, "batch": 4, "device": "cpu",
        "project": str(tmp_path), "plots": False, "deterministic": False,
    }  # fmt: skip


@pytest.fixture
def make_trainer(yolo, ours, folder, settings):
    """Returns a function that makes a trainer, ours by default, as far as it needs for loaders."""

    def make(is_ours=True, **changes):
        module = ours if is_ours else import_module("ultralytics.models.yolo.segment")
        changes = changes if is_ours else changes | {"data": str(folder / "data.yaml")}
        model = {"model": str(folder / "tiny-seg.yaml")}
        trainer = module.SegmentationTrainer(overrides=settings | model | changes)
        trainer.stride = 32
        if not is_ours:
            trainer.setup_model()
        return trainer

    return make


def loader_of(trainer, split, rank=-1, batch=4):
    return trainer.get_dataloader(trainer.data[split], batch, rank, split)


def by_image(batches, overlap_mask):
    """Each image's part of its batch, as arrays, by the file's name."""
    images = {}
    for batch in batches:
        for k, file in enumerate(batch["im_file"]):
            rows = (batch["batch_idx"] == k).numpy()
            parts = {key: batch[key][k] for key in ("img", "sem_masks", "ori_shape", "ratio_pad")}
            parts |= {key: batch[key][rows] for key in ("cls", "bboxes")}
            masks, numbers = batch["masks"].numpy(), np.arange(1, rows.sum() + 1)[:, None, None]
            parts["masks"] = masks[k] == numbers if overlap_mask else masks[rows]
            images[file.rpartition("/")[2]] = {key: np.asarray(x) for key, x in parts.items()}
    return images


def near_outlines(masks):
    """(h, w), the pixels beside the outline of any of the masks (M, h, w)."""
    squares = sliding_window_view(np.pad(masks, [(0, 0), (1, 1), (1, 1)]), (3, 3), axis=(1, 2))
    return (squares.any(axis=(3, 4)) != squares.all(axis=(3, 4))).any(axis=0)


@pytest.mark.parametrize(
    ("split", "changes"),
    [
        ("val", {}),
        ("val", {"overlap_mask": False, "mask_ratio": 2, "classes": [0, 2]}),
        ("val", {"single_cls": True, "fraction": [1.0, 5], "imgsz": 160, "mask_ratio": 1}),
        ("train", {}),
        ("train", {"fliplr": 1.0, "flipud": 1.0, "bgr": 1.0, "fraction": 0.5, "mask_ratio": 2}),
        ("train", {"scale": (1.25, 1.25), "overlap_mask": False}),
    ],
    ids=str,
)
def test_batches_equal_its_own_but_for_boundary_pixels(make_trainer, split, changes):
    trainers = (make_trainer(is_ours, **NO_AUGMENTATION | changes) for is_ours in (True, False))
    loaders = [loader_of(trainer, split) for trainer in trainers]
    found, expected = batches = [list(loader) for loader in loaders]
    assert len(found) == len(expected) == len(loaders[0])
    for one, other in zip(found, expected, strict=True):
        assert one.keys() == other.keys()
        assert np.array_equal(one["resized_shape"], other["resized_shape"])
        for key, value in other.items():
            assert type(one[key]) is type(value)
            if hasattr(value, "dtype") and (key != "masks" or other["masks"].any((1, 2)).all()):
                assert (one[key].dtype, one[key].shape[1:]) == (value.dtype, value.shape[1:]), key
    found, expected = (by_image(each, changes.get("overlap_mask", True)) for each in batches)
    assert found.keys() == expected.keys()
    for name, theirs in expected.items():
        image = found[name]
        assert np.array_equal(image["ori_shape"], theirs["ori_shape"])
        assert np.array_equal(image["cls"], theirs["cls"])
        difference = abs(image["img"].astype(int) - theirs["img"])
        if split == "val":
            assert difference.max() <= 1
            assert np.allclose(image["ratio_pad"], theirs["ratio_pad"])
            assert np.allclose(image["bboxes"], theirs["bboxes"], atol=1e-5)
        else:  # It resamples twice, so edges are softer; and a box may be fitted to its mask.
            assert np.median(difference) <= 1
            assert difference.mean() < 4
            assert np.allclose(image["bboxes"], theirs["bboxes"], atol=2 / 128)
        inside = ~near_outlines(theirs["masks"])
        assert not ((image["masks"] != theirs["masks"]) & inside).any()
        is_object = inside & theirs["masks"].any(axis=0)  # Its loss reads no other pixel.
        assert np.array_equal(image["sem_masks"][is_object], theirs["sem_masks"][is_object])
    for one, other in zip(*(loader.dataset.labels for loader in loaders), strict=True):
        assert np.array_equal(one["cls"], other["cls"])
        assert np.allclose(one["bboxes"], other["bboxes"], atol=1e-5)


def statistics(loader, epochs):
    """For each image: its objects, their summed sides, its share of padding, and its level."""
    rows = []
    for batch in (batch for _ in range(epochs) for batch in loader):
        for k, image in enumerate(batch["img"].numpy()):
            boxes = batch["bboxes"][batch["batch_idx"] == k].numpy()
            is_grey = np.ptp(image, axis=0) == 0
            rows.append([len(boxes), boxes[:, 2:].sum(), is_grey.mean(), image.mean()])
    return np.array(rows)


@pytest.mark.parametrize(
    "changes",
    [{}, {"degrees": 40.0, "shear": 10.0, "mosaic": 0.5}, {"copy_paste": 0.7, "mixup": 0.5}],
    ids=str,
)
def test_augmented_batches_have_the_statistics_of_its_own(make_trainer, changes):
    found, expected = (
        statistics(loader_of(make_trainer(is_ours, **changes), "train"), 25)
        for is_ours in (True, False)
    )
    error = np.sqrt((found.var(axis=0) + expected.var(axis=0)) / len(found))
    assert (abs(found.mean(axis=0) - expected.mean(axis=0)) < 4 * error).all()


def test_the_recipe_is_what_the_trainer_does_by_default(yolo):
    from workflow.integrations.yolo_settings import training_transform

    pytest.importorskip("albumentations")
    assert training_transform(yolo.cfg.get_cfg()).steps == load_recipe("yolo-seg").train.steps


def test_its_albumentations_setting_is_followed(make_trainer):
    invert = pytest.importorskip("albumentations").InvertImg(p=1)
    plain, inverted = (
        next(iter(loader_of(make_trainer(**NO_AUGMENTATION | {"augmentations": each}), "train")))
        for each in ([], [invert])
    )
    assert np.array_equal(255 - plain["img"], inverted["img"])
    assert np.array_equal(plain["masks"], inverted["masks"])


def test_batches_follow_the_seed_and_not_the_workers(make_trainer):
    def first_epoch(seed, workers):
        trainer = make_trainer(seed=seed)
        trainer.args.workers = workers  # On a CPU the trainer has set it to 0.
        loader = loader_of(trainer, "train")
        assert loader.num_workers == workers
        return np.concatenate([batch["img"] for batch in loader])

    assert np.array_equal(first_epoch(1, 0), first_epoch(1, 1))
    assert not np.array_equal(first_epoch(1, 0), first_epoch(2, 0))


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_two_ranks_train_and_validate_on_disjoint_shares(yolo, folder, settings, tmp_path):
    settings |= {"model": str(folder / "tiny-seg.yaml"), "epochs": 2, "name": "run"}
    script = Path(__file__).with_name("ultralytics_rank.py")
    ranks = [
        subprocess.Popen(
            [sys.executable, script, json.dumps(settings)],
            env=os.environ | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"},
        )
        for rank in "01"
    ]
    try:
        assert [each.wait(300) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    for key in ("train 0", "train 1", "val 0", "val 1"):
        assert sorted(first[key] + second[key]) == [f"{k}.png" for k in range(IMAGES[key[:-2]])]
    assert first["train 0"] != first["train 1"]
    assert len(first["train 0"]) == len(second["train 0"])
    assert first["objects"] == sum(len(each.labels) for each in workflow.open(folder / "val.zarr"))


def test_a_compiled_model_gets_no_short_batch(make_trainer):
    loader = loader_of(make_trainer(compile=True), "train")
    assert [len(batch["img"]) for batch in loader] == [4, 4]


@pytest.mark.parametrize(
    "changes",
    [
        {"cache": "ram"},
        {"rect": True},
        {"perspective": 0.001, "cutmix": 0.1},
        {"copy_paste_mode": "mixup"},
    ],
    ids=str,
)
def test_a_setting_that_is_not_followed_is_refused_by_name(make_trainer, changes):
    with pytest.raises(ConfigError) as refusal:
        make_trainer(copy_paste=0.1, **changes)
    assert all(f"{name}={value!r}" in str(refusal.value) for name, value in changes.items())


def test_it_trains_closes_the_mosaic_resumes_and_validates(yolo, ours, folder, settings, tmp_path):
    seen = {}

    class Recording(ours.SegmentationTrainer):
        def preprocess_batch(self, batch):
            seen.setdefault(self.epoch, []).append(dict(batch))
            return super().preprocess_batch(batch)

    def keep_first_checkpoint(trainer):
        trainer.last.with_name("first.pt").write_bytes(trainer.last.read_bytes())
        trainer.callbacks["on_model_save"].remove(keep_first_checkpoint)

    model = yolo.YOLO(folder / "tiny-seg.yaml")
    model.add_callback("on_model_save", keep_first_checkpoint)
    metrics = model.train(trainer=Recording, epochs=3, close_mosaic=1, cls_pw=1.0, **settings)
    assert model.names == dict(enumerate(NAMES))
    assert type(model.trainer.validator) is ours.SegmentationValidator
    assert all(loss > 0 for loss in model.trainer.tloss.values())
    labels = [line for file in folder.glob("labels/val/*") for line in file.read_text().split("\n")]
    counts = np.bincount([int(line[0]) for line in labels])
    assert np.array_equal(metrics.nt_per_class, counts)
    most = [max(b["batch_idx"].long().bincount().max() for b in seen[epoch]) for epoch in range(3)]
    assert min(most[:2]) > 4 >= most[2]  # No one image has over four objects.
    assert seen[0][0]["im_file"] != seen[1][0]["im_file"]

    unbroken, seen = seen, {}
    yolo.YOLO(model.trainer.last.with_name("first.pt")).train(trainer=Recording, resume=True)
    assert seen.keys() == {1, 2}
    for epoch, batches in seen.items():
        for batch, expected in zip(batches, unbroken[epoch], strict=True):
            assert np.array_equal(batch["img"], expected["img"])

    other = {split: str(folder / f"{split}.zarr") for split in IMAGES} | {"names": NAMES[::-1]}
    (data := tmp_path / "reversed.yaml").write_text(json.dumps(other))
    first = yolo.YOLO(model.trainer.last.with_name("first.pt"))
    with pytest.raises(workflow.InputError, match=r"checkpoint's classes are \['wedge'"):
        first.train(trainer=Recording, resume=True, data=str(data))

    del settings["data"]
    later = model.val(validator=ours.SegmentationValidator, **settings)
    assert np.array_equal(later.nt_per_class, counts)


@pytest.mark.parametrize("rect", [True, False])
def test_saved_predictions_equal_those_from_its_own_loader(yolo, ours, folder, settings, rect):
    model = yolo.YOLO(folder / "tiny-seg.yaml")
    model.model.names = dict(enumerate(NAMES))
    settings |= {"save_json": True, "save_txt": True, "conf": 1e-9, "max_det": 4, "rect": rect}
    results = [
        model.val(validator=ours.SegmentationValidator, **settings).save_dir,
        model.val(**settings | {"data": folder / "data.yaml"}).save_dir,
    ]
    found, expected = (json.loads((each / "predictions.json").read_text()) for each in results)
    assert len(found) == 4 * IMAGES["val"]
    assert found == expected
    assert len({frozenset(file.name for file in each.glob("labels/*")) for each in results}) == 1


def test_predictions_on_tiles_are_those_on_exported_tiles(yolo, ours, folder, settings, tmp_path):
    tiles = workflow.open(folder / "val.zarr")[:2].tiles(128)
    tiles.save(tmp_path / "tiles.json")
    (tmp_path / "tiles.yaml").write_text("train: tiles.json\nval: tiles.json\n")
    workflow.export(tiles, tmp_path / "cut", "yolo")
    model = yolo.YOLO(folder / "tiny-seg.yaml")
    model.model.names = dict(enumerate(NAMES))
    settings |= {"save_json": True, "conf": 1e-9, "max_det": 2, "rect": False}
    results = [
        model.val(
            validator=ours.SegmentationValidator, **settings | {"data": tmp_path / "tiles.yaml"}
        ),
        model.val(**settings | {"data": tmp_path / "cut" / "data.yaml"}),
    ]
    found, expected = (
        sorted(map(str, json.loads((each.save_dir / "predictions.json").read_text())))
        for each in results
    )
    assert len(found) == 2 * len(tiles) > 4
    assert found == expected


def test_classes_are_matched_by_name(yolo, ours, folder, settings, make_trainer, tmp_path, client):
    source = document(((40, 40), [rectangle(0, 0, 20, 20), rectangle(5, 5, 9, 9, category_id=2)]))
    source["categories"] = [{"id": 1, "name": "disc"}, {"id": 2, "name": "ring"}]
    make_store(tmp_path, client, source, np.zeros((1, 40, 40, 3), np.uint8))
    (tmp_path / "images").rename(tmp_path / "moved")
    data, train = tmp_path / "other.yaml", str(folder / "train.zarr")
    workflow.open(train)[:3].save(tmp_path / "some.json")
    stores = {"train": [train, "some.json"], "val": {"store": "store.zarr", "images": "moved"}}

    def val_classes(**entries):
        data.write_text(json.dumps(stores | entries))
        trainer = make_trainer(data=str(data))
        assert len(trainer.data["train"]) == IMAGES["train"] + 3
        [batch] = loader_of(trainer, "val")
        return list(trainer.data["names"].values()), batch["cls"].ravel().tolist()

    assert val_classes() == ([*NAMES, "ring"], [2, 3])
    assert val_classes(names={1: "ring", 0: "disc"})[1] == [0, 1]
    model = yolo.YOLO(folder / "tiny-seg.yaml")
    model.model.names = dict(enumerate(NAMES))
    settings |= {"validator": ours.SegmentationValidator, "data": data}
    with pytest.raises(ConfigError, match="'ring', which is not among the model's names"):
        model.val(**settings)
    assert model.val(classes=[2], **settings).nt_per_class.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: train.zarr", "no store for 'val'"),
        ("[train.zarr]", "YAML file that names stores"),
        ("{train: train.zarr, val: val.zarr, channels: 1}", "unknown field `channels`"),
        ("{train: train.zarr, val: val.zarr, nc: 80}", "nc is 80, but there are 3"),
        ("{train: train.zarr, val: val.zarr, names: {1: disc}}", "from 0 without a gap"),
        ("{train: images/train, val: images/val}", "images/train"),
    ],
)
def test_a_bad_data_file_is_explained(make_trainer, folder, text, message):
    (folder / "bad.yaml").write_text(text)
    with pytest.raises(workflow.WorkflowError, match=message):
        make_trainer(data=str(folder / "bad.yaml"))


def test_training_without_an_instance_is_refused(make_trainer):
    with pytest.raises(workflow.InputError, match=r"no instances to train on: .*classes="):
        loader_of(make_trainer(classes=[9]), "train")


def test_a_detection_model_is_refused(yolo, ours, settings, tmp_path):
    detector = TINY_MODEL | {"head": [[[2, 3, 4], 1, "Detect", ["nc"]]]}
    (tmp_path / "tiny.yaml").write_text(json.dumps(detector))
    model = yolo.YOLO(tmp_path / "tiny.yaml")
    with pytest.raises(ConfigError, match="task is 'detect'"):
        model.val(validator=ours.SegmentationValidator, **settings)
    with pytest.raises(ConfigError, match="task is 'detect'"):
        model.train(trainer=ours.SegmentationTrainer, epochs=1, **settings)


def test_a_damaged_image_does_not_reach_its_installer(monkeypatch):
    monkeypatch.delattr("ultralytics.utils.checks.check_requirements")
    with pytest.raises(ValueError, match="image"):
        header_of(io.BytesIO(b"not an image"))


@pytest.fixture
def data_of(tmp_path, client):
    """Returns a function that writes a data file for two stores of one image of 1,200 x 1,600."""

    def write(objects, train=None, val=None):
        source = document(((1200, 1600), objects))
        for split, config in {"train": train, "val": val}.items():
            (tmp_path / split).mkdir()
            image = np.zeros((1, 1200, 1600, 3), np.uint8)
            store = make_store(tmp_path / split, client, source, image, config=config)
            with (tmp_path / "own.yaml").open("a") as file:
                print(f"{split}: {store.location}", file=file)
        return str(tmp_path / "own.yaml")

    return write


@pytest.mark.parametrize("rect", [False, True])
def test_validation_counts_objects_too_thin_to_show(make_trainer, data_of, ours, rect):
    scratches = [rectangle(101 * n, 100, 101 * n + 2, 300) for n in range(1, 11)]
    loader = loader_of(make_trainer(data=data_of([rectangle(0, 500, 900, 900), *scratches])), "val")
    loader.dataset.is_rect = rect
    loader.reset()
    [batch] = loader
    assert len(batch["cls"]) == 11 > len(batch["masks"].unique())


def test_a_class_that_only_one_split_renames_is_refused(make_trainer, data_of):
    merged = {"masks.rename": {"class 2": "class 1"}}
    with pytest.raises(ConfigError, match="the val store still has 'class 2'"):
        make_trainer(data=data_of([rectangle(0, 0, 99, 99)], train=merged))


def test_a_class_of_boxes_alone_is_refused(make_trainer, data_of):
    box = {"bbox": [200, 200, 50, 50], "segmentation": [], "category_id": 2}
    data = data_of([rectangle(0, 0, 99, 99), box])
    with pytest.raises(workflow.InputError, match="'class 2' has 1 object with only a box"):
        loader_of(make_trainer(data=data), "train")
    assert len(loader_of(make_trainer(data=data, classes=[0]), "train")) == 1
