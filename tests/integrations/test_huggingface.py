"""Mask2Former's and SegFormer's batches against their processors', and the real Trainer."""

import pickle

import cv2
import numpy as np
import pytest
from documents import document, rectangle
from oracles import object_mask
from scenes import make_store, painted_store, seeded
from trainers_page import run_example

import workflow
from workflow import training
from workflow.errors import ConfigError, WorkflowError
from workflow.integrations.huggingface import id2label, trainer_data
from workflow.training.transforms import recipes

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

SIZE = 48, 64
THINGS = [
    rectangle(4, 4, 40, 30, category_id=2),
    {"segmentation": [[20, 10, 34, 12, 30, 26]], "category_id": 1},  # on the first
    rectangle(44, 2, 60, 20, category_id=2),
    rectangle(44, 26, 62, 44, category_id=1, iscrowd=1),
]
STUFF = [rectangle(0, 24, 20, 48, category_id=3), rectangle(30, 34, 50, 48, category_id=3)]
SMALL = training.Compose([training.LargeScaleJitter(40, 40, (0.5, 2)), training.Mirror()])


def smooth_image(height, width):
    noise = np.random.default_rng(height).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return cv2.resize(noise, (width, height))


def store_of(folder, client, *scenes, config=None):
    source = document(*scenes)
    source["categories"][2]["isthing"] = 0
    return make_store(folder, client, source, [smooth_image(*size) for size, _ in scenes], config)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory, client):
    folder = tmp_path_factory.mktemp("scenes")
    return store_of(folder, client, (SIZE, THINGS + STUFF), (SIZE, []), ((60, 40), THINGS[1:2]))


@pytest.fixture(scope="module")
def shapes(tmp_path_factory, client):
    return painted_store(tmp_path_factory.mktemp("shapes"), client, images=4)


def masks_of(entries):
    return np.array([object_mask(entry["segmentation"], *SIZE) for entry in entries], bool)


def segment_map(entries, numbers):
    """Paint rectangles in order. 255 is no segment."""
    painted = np.full(SIZE, 255, np.uint8)
    for mask, number in zip(masks_of(entries), numbers, strict=True):
        painted[mask] = number
    return painted


def processed(images, maps, classes=None, **options):
    processor = transformers.Mask2FormerImageProcessor(ignore_index=255, **options)
    return dict(processor(images, maps, classes, return_tensors="pt"))


def assert_same_batch(ours, theirs, grey_levels=0.01):
    assert list(ours) == list(theirs)
    ours, theirs = dict(ours), dict(theirs)
    images = ours.pop("pixel_values"), theirs.pop("pixel_values")
    torch.testing.assert_close(*images, rtol=0, atol=grey_levels / 57)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize(
    ("task", "entries", "numbers", "classes"),
    [
        ("panoptic", STUFF + THINGS, [3, 3, 0, 1, 2, 255], {0: 1, 1: 0, 2: 1, 3: 2}),
        ("semantic", [rectangle(0, 0, 64, 48), *STUFF, *THINGS], [0, 3, 3, 2, 1, 2, 1], None),
    ],
)
def test_segments_equal_the_processors(scenes, task, entries, numbers, classes, is_training):
    image, collate = smooth_image(*SIZE), training.Mask2FormerCollation(task, training=is_training)
    theirs = processed([image], [segment_map(entries, numbers)], classes, do_resize=False)
    assert_same_batch(collate([scenes[0]]), theirs)


def test_the_recipes_test_steps_give_the_processors_default_batch(shapes):
    sample = next(each for each in shapes if len(each.labels) > 1)
    classes = dict(enumerate((sample.labels - 1).tolist()))
    theirs = processed([sample.image], [sample.instance[..., 0] - np.uint8(1)], classes)
    ours = training.Mask2FormerCollation()([training.load_recipe("mask2former").test(sample)])
    [own], [other] = ours["mask_labels"], theirs["mask_labels"]
    assert (own.shape, own.dtype) == (other.shape, other.dtype)
    # They differ only where a pixel's centre is on the border of two old pixels.
    grown, shrunk = (sign * torch.max_pool2d(sign * other, 3, 1, 1) for sign in (1, -1))
    assert ((shrunk <= own) & (own <= grown)).all()
    assert (own != other).sum() < other.sum() / 500
    assert_same_batch(ours | {"mask_labels": [other]}, theirs, grey_levels=2)


def test_the_recipe_trains_on_normalised_squares(shapes):
    sample = training.load_recipe("mask2former").train(seeded(shapes[0], 0))
    batch = training.Mask2FormerCollation()([sample])
    theirs = transformers.Mask2FormerImageProcessor(do_resize=False)(sample.image)
    assert batch["pixel_values"].shape == (1, 3, 1024, 1024)
    np.testing.assert_allclose(batch["pixel_values"][0], theirs["pixel_values"][0], atol=1e-4)
    np.testing.assert_array_equal(batch["mask_labels"][0], sample.masks[sample.has_mask])


@pytest.mark.parametrize("is_training", [True, False])
def test_instances_are_whole_and_padded_with_zeros(scenes, is_training):
    batch = training.Mask2FormerCollation(training=is_training)(list(scenes))
    theirs = processed([each.image for each in scenes], None, do_resize=False)
    assert_same_batch({key: batch[key] for key in theirs}, theirs)
    assert [each.tolist() for each in batch["class_labels"]] == [[1, 0, 1], [], [0]]
    assert [each.shape for each in batch["mask_labels"]] == [(n, 60, 64) for n in (3, 0, 1)]
    padded = np.pad(masks_of(THINGS[:3]), [(0, 0), (0, 12), (0, 0)])
    np.testing.assert_array_equal(batch["mask_labels"][0], padded)


@pytest.mark.parametrize("task", ["instance", "semantic", "panoptic"])
def test_ignored_pixels_and_padding_are_in_no_mask(tmp_path, client, task):
    config = {"masks.overlap": "ignore", "masks.unlabelled": "ignore", "objects.crowd": "ignore"}
    dataset = store_of(tmp_path, client, (SIZE, THINGS), config=config)
    collate = training.Mask2FormerCollation(task, device=None)
    batch = collate([training.transformable(dataset[0]).mirror().pad(3, 2, 70, 50)])
    large, _, apart, _ = masks = masks_of(THINGS)
    expected = np.array([large & ~masks[1], apart])
    expected = expected.any(axis=0, keepdims=True) if task == "semantic" else expected
    padded = np.pad(expected[..., ::-1], [(0, 0), (2, 0), (3, 3)])
    np.testing.assert_array_equal(batch["mask_labels"][0], padded)
    assert {collate.id2label(dataset)[label] for label in batch["class_labels"][0]} == {"class 2"}


@pytest.mark.parametrize("task", ["semantic", "panoptic"])
def test_hundreds_of_objects_and_classes_keep_their_labels(tmp_path, client, task):
    corners = [divmod(number, 20) for number in range(300)]
    cells = [
        rectangle(3 * x, 3 * y, 3 * x + 2, 3 * y + 2, category_id=300 - number)
        for number, (y, x) in enumerate(corners)
    ]
    source = document((SIZE, cells), categories=range(1, 301))
    dataset = make_store(tmp_path, client, source, [smooth_image(*SIZE)])
    collate = training.Mask2FormerCollation(task, device=None)
    batch, names = collate([dataset[0]]), collate.id2label(dataset)
    found = dict(zip(map(names.get, batch["class_labels"][0]), *batch["mask_labels"], strict=True))
    assert len(found) == 300 + (task == "semantic")
    for cell, mask in zip(cells, masks_of(cells), strict=True):
        np.testing.assert_array_equal(found[f"class {cell['category_id']}"], mask)


def test_stuff_stays_when_a_crop_drops_its_box(scenes):
    cropped = training.FixedCrop(48, 36, position="centre")(scenes[0])
    [*_, stuff] = training.Mask2FormerCollation("panoptic")([cropped])["mask_labels"][0]
    expected = segment_map(STUFF + THINGS, [1, 1, 0, 0, 0, 0]) == 1
    np.testing.assert_array_equal(stuff, expected[:, 14:50])


def test_smaller_masks_cover_the_padded_frame(scenes):
    whole, small = (
        training.Mask2FormerCollation(mask_ratio=ratio, multiple=32)(list(scenes))["mask_labels"]
        for ratio in (1, 4)
    )
    torch.testing.assert_close(small, [masks[:, 2::4, 2::4] for masks in whole])


def test_a_batch_stays_intact_while_others_are_made_and_edited(scenes):
    collate, large = training.Mask2FormerCollation(), training.Resize(480, 640)(scenes[0])
    [kept] = collate([large])["mask_labels"]
    for _ in range(3):
        [masks] = collate([large])["mask_labels"]
        np.testing.assert_array_equal(masks, large.masks[:3])
        masks.numpy().fill(7)
    np.testing.assert_array_equal(kept, large.masks[:3])


def test_instances_of_a_store_of_stuff_are_refused(tmp_path, client):
    source = document((SIZE, STUFF), categories=[3])
    source["categories"][0]["isthing"] = 0
    dataset = make_store(tmp_path, client, source, [smooth_image(*SIZE)])
    with pytest.raises(ConfigError, match='task="semantic"'):
        training.Mask2FormerCollation()([dataset[0]])


def tiny_mask2former(**options):
    backbone = transformers.SwinConfig(
        embed_dim=4, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[1, 2, 3, 4]
    )
    config = transformers.Mask2FormerConfig(
        backbone_config=backbone, feature_size=32, mask_feature_size=32, hidden_dim=32,
        encoder_feedforward_dim=8, dim_feedforward=8, encoder_layers=1, decoder_layers=2,
        num_attention_heads=1, num_queries=6, train_num_points=32, **options,
    )  # fmt: skip
    return transformers.models.mask2former.Mask2FormerForUniversalSegmentation(config)


def tiny_segformer(**options):
    config = transformers.SegformerConfig(
        depths=[1] * 4, hidden_sizes=[4] * 4, num_attention_heads=[1] * 4, decoder_hidden_size=4,
        **options,
    )  # fmt: skip
    return transformers.SegformerForSemanticSegmentation(config)


def trainer_of(model, folder, data, compute_metrics=None, **arguments):
    defaults = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "save_strategy": "no"}
    given = transformers.TrainingArguments(
        folder, use_cpu=True, report_to=[], disable_tqdm=True, **defaults | arguments
    )
    return transformers.Trainer(model, given, compute_metrics=compute_metrics, **data)


def inputs_of(model):
    """Lists that fill with the model's arguments in training, and in evaluation."""
    seen = [], []
    model.register_forward_pre_hook(
        lambda model, _, inputs: seen[not model.training].append(inputs), with_kwargs=True
    )
    return seen


@pytest.mark.parametrize(("task", "workers"), [("instance", 0), ("semantic", 0), ("panoptic", 1)])
def test_trainer_trains_and_evaluates_mask2former(scenes, tmp_path, task, workers):
    model = tiny_mask2former(id2label=id2label(scenes, task))
    (trained, evaluated), before = inputs_of(model), model.class_predictor.weight.clone()
    data = trainer_data(model, scenes, scenes.location, task, transform=SMALL)
    trainer = trainer_of(
        model, tmp_path, data, lambda given: {"images": len(given.label_ids[0][1])},
        eval_strategy="epoch", dataloader_num_workers=workers, eval_do_concat_batches=False,
    )  # fmt: skip
    assert np.isfinite(trainer.train().training_loss)
    assert len(trained) == 4
    assert not torch.equal(model.class_predictor.weight, before)
    metrics = trainer.evaluate()
    assert metrics["eval_images"] == 3
    assert np.isfinite(metrics["eval_loss"])
    plain = training.Mask2FormerCollation(task)(list(map(SMALL.for_validation(), scenes)))
    assert len(evaluated) == 3
    for inputs in evaluated:
        assert_same_batch({key: inputs[key] for key in plain}, plain)


def test_trainer_gives_segformer_the_processors_batch(scenes, tmp_path):
    model = tiny_segformer(id2label=id2label(scenes, "semantic"))
    trained, evaluated = inputs_of(model)
    data = trainer_data(
        model, scenes, scenes, transform=SMALL, val_transform=training.Resize(96, 128)
    )
    trainer = trainer_of(model, tmp_path, data, per_device_eval_batch_size=1, max_steps=2)
    assert np.isfinite(trainer.train().training_loss)
    assert len(trained) == 2
    assert trainer.predict(scenes).predictions.shape == (3, 4, 24, 32)
    labels = segment_map([rectangle(0, 0, 64, 48), *STUFF, *THINGS], [0, 3, 3, 2, 1, 2, 1])
    processor = transformers.SegformerImageProcessor(size={"height": 96, "width": 128})
    theirs = processor(smooth_image(*SIZE), labels, return_tensors="pt")
    assert_same_batch({key: evaluated[0][key] for key in theirs}, theirs, grey_levels=2)


def test_segformers_padding_is_its_own_ignore_index(scenes):
    model = tiny_segformer(num_labels=4, semantic_loss_ignore_index=-100)
    collate = trainer_data(model, scenes, transform=training.Mirror())["data_collator"]
    labels = pickle.loads(pickle.dumps(collate))([scenes[1], scenes[2]])["labels"]
    assert labels[0, :48].unique().tolist() == [0]
    assert labels[0, 48:].unique().tolist() == [-100]


def images_trained_on(dataset, folder, resume=None, **arguments):
    model = tiny_segformer(id2label=id2label(dataset, "semantic"))
    trained, _ = inputs_of(model)
    steps = training.Compose([SMALL, lambda each: training.Normalise(each.random.random())(each)])
    trainer_of(model, folder, trainer_data(model, dataset, transform=steps), **arguments).train(
        resume
    )
    return [hash(image.numpy().tobytes()) for inputs in trained for image in inputs["pixel_values"]]


@pytest.mark.parametrize("workers", [0, 1])
def test_augmentation_follows_trainers_seed_and_never_repeats(shapes, tmp_path, workers):
    one, again, other = (
        images_trained_on(shapes, tmp_path, seed=seed, dataloader_num_workers=workers)
        for seed in (1, 1, 2)
    )
    assert one == again
    assert len({*one, *other}) == 16


def test_a_checkpoint_resumes_with_the_same_images(shapes, tmp_path):
    whole = images_trained_on(shapes, tmp_path, save_strategy="epoch")
    assert images_trained_on(shapes, tmp_path, str(tmp_path / "checkpoint-2")) == whole[4:]


def test_ranks_with_one_seed_draw_differently_for_their_images(shapes):
    draws = []
    data = trainer_data(
        tiny_segformer(num_labels=3),
        shapes,
        transform=lambda sample: draws.append(sample.random.random()) or sample,
    )
    for index in range(2):
        transformers.set_seed(0)
        data["data_collator"]([data["train_dataset"][index]])
    assert draws[0] != draws[1]
    with pytest.raises(ConfigError, match="val_transform"):
        data["data_collator"]([shapes[0]])


def test_a_batch_leaves_a_worker_as_bytes_and_runs(shapes):
    data = trainer_data(tiny_mask2former(num_labels=2), shapes)
    batch = data["data_collator"]([data["train_dataset"][0]])
    assert len(pickle.dumps(batch)) < 3 * 1024 * 1024 + 100_000
    assert batch.to("cpu")["mask_labels"][0].shape[1:] == (1024, 1024)
    with pytest.raises(WorkflowError, match="get_train_dataloader"):
        batch["mask_labels"]


def test_trainers_batch_is_the_collations_with_options_padding_and_deep_pixels(tmp_path, client):
    images = [smooth_image(*size) * np.uint16(251) for size in (SIZE, (60, 40))]
    source = document((SIZE, THINGS), ((60, 40), THINGS[1:2]))
    samples = list(dataset := make_store(tmp_path, client, source, images))
    options = {"mask_ratio": 2, "multiple": 7}
    for steps in (training.Mirror(1), training.Normalise((1, 2, 3), 0.5, "bgr")):
        data = trainer_data(tiny_mask2former(num_labels=3), dataset, transform=steps, **options)
        sent = pickle.loads(pickle.dumps(data["data_collator"](samples)))
        plain = training.Mask2FormerCollation(**options)(list(map(steps, samples)))
        assert_same_batch(sent.to("cpu"), plain)


@pytest.mark.parametrize("task", ["instance", "semantic", "panoptic"])
def test_mixed_samples_keep_each_mask_on_its_object(shapes, task):
    steps = training.Compose([training.Mosaic(96, 96), training.CopyPaste(1), training.Affine(30)])
    samples = [steps(seeded(sample, 0)) for sample in shapes]
    batch = training.Mask2FormerCollation(task, device=None)(samples)
    for sample, masks, labels in zip(samples, *list(batch.values())[2:], strict=True):
        for label in (1, 2):
            own = masks[labels == label - (task != "semantic")].any(axis=0)
            np.testing.assert_array_equal(own, sample.masks[sample.labels == label].any(axis=0))


def test_what_would_train_on_wrong_labels_is_refused(scenes, shapes):
    swapped = {0: "class 2", 1: "class 1", 2: "class 3"}
    for model, arguments, message in [
        (tiny_mask2former(num_labels=4), (), r'has 3\. .*id2label\(train, "instance"\)'),
        (tiny_mask2former(id2label=swapped), (), "'class 2' as label 0"),
        (tiny_mask2former(num_labels=3), (shapes,), "Label 1 is"),
        (tiny_mask2former(num_labels=3), (None, "boxes"), "panoptic"),
        (tiny_segformer(num_labels=3), (), r'id2label\(train, "semantic"\)'),
        (tiny_segformer(num_labels=4), (None, "instance"), 'SegFormer is "semantic"'),
    ]:
        with pytest.raises(WorkflowError, match=message):
            trainer_data(model, scenes, *arguments)


def test_later_evaluation_on_other_labels_is_refused(scenes, tmp_path, client):
    config = {"masks.labels": ["class 2", "class 1", "class 3"]}
    other = store_of(tmp_path, client, (SIZE, THINGS), config=config)
    for model in (tiny_mask2former(num_labels=3), tiny_segformer(num_labels=4)):
        trainer = trainer_of(model, tmp_path, trainer_data(model, scenes, transform=SMALL))
        for run in (trainer.evaluate, trainer.predict):
            with pytest.raises(workflow.InputError, match="Label 1 is 'class 1'"):
                run(other)


def test_training_without_an_instance_is_refused(scenes):
    with pytest.raises(workflow.InputError, match="no instances to train on"):
        trainer_data(tiny_mask2former(num_labels=3), scenes[1:2])


def test_a_normalisation_on_one_side_alone_is_refused(scenes):
    model, plain = tiny_segformer(num_labels=4), training.Resize(32, 32)
    own = training.Compose([plain, lambda each: training.Normalise(scale=1 / 255)(each)])
    for one, other in [(own, plain), (plain, own), (None, own), ("mask2former", own)]:
        with pytest.raises(ConfigError, match="same Normalise"):
            trainer_data(model, scenes, transform=one, val_transform=other)
    for pair in [(own, own), ("mask2former", plain)]:
        data = trainer_data(model, scenes, transform=pair)
        assert data["data_collator"]([scenes[0]])["pixel_values"].shape == (1, 3, 32, 32)


def test_paths_and_several_validation_sets_are_taken(scenes, shapes, tmp_path):
    assert id2label(scenes.location) == {0: "class 1", 1: "class 2", 2: "class 3"}
    model = tiny_segformer(id2label=id2label(scenes.location, "semantic"))
    for sets, key in [({"a": scenes[:1], "b": scenes.location}, "b"), ([scenes[:1]] * 2, "1")]:
        data = trainer_data(model, scenes.location, sets, transform=SMALL)
        assert np.isfinite(trainer_of(model, tmp_path, data).evaluate()[f"eval_{key}_loss"])
    with pytest.raises(workflow.InputError, match="Label 1 is"):
        trainer_data(model, scenes, [scenes, shapes])


def test_segformers_ignore_index_must_be_the_models(scenes):
    model = tiny_segformer(num_labels=4)
    data = trainer_data(model, scenes, transform=training.Mirror(), ignore_index=255)
    assert data["data_collator"](list(scenes))["labels"].max() == 255
    with pytest.raises(ConfigError, match="semantic_loss_ignore_index=-100"):
        trainer_data(model, scenes, ignore_index=-100)


def test_the_plain_collation_goes_into_trainer_too(shapes, tmp_path):
    collate = training.TransformAndCollate(SMALL, training.Mask2FormerCollation())
    data = {"train_dataset": workflow.open(shapes.location), "data_collator": collate}
    trainer = trainer_of(tiny_mask2former(num_labels=2), tmp_path, data, max_steps=1)
    assert np.isfinite(trainer.train().training_loss)


def test_the_pages_example_runs(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.zarr", "val.zarr"):
        (tmp_path / name).symlink_to(shapes.location)
    monkeypatch.setattr(
        "transformers.Mask2FormerForUniversalSegmentation",
        lambda config: tiny_mask2former(id2label=config.id2label),
    )
    small = training.Recipe(SMALL, SMALL.for_validation(), None)
    monkeypatch.setattr(recipes, "load_recipe", {"mask2former": small}.get)
    state = run_example("trainer_data(")["trainer"].state
    assert state.global_step == 3
    assert np.isfinite(state.log_history[-1]["eval_loss"])
