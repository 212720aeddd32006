"""DETR's batches without the trainer. integrations/test_rfdetr.py compares them with its own."""

import numpy as np
import pytest
import scenes
from documents import document, rectangle

from workflow import InputError
from workflow.training import DetrCollation, transformable


def store(folder, client, config=None, ids=(1, 2)):
    entries = [
        rectangle(2, 1, 6, 5, category_id=30),
        rectangle(0, 0, 3, 3, iscrowd=1),
        {"bbox": [5, 4, 5, 4]},
    ]
    source = document(((8, 10), entries), ((12, 6), []), categories=(7, 30))
    for image, id_ in zip(source["images"], ids, strict=True):
        image["id"] = id_
    for entry in source["annotations"]:
        entry["image_id"] = ids[0]
    arrays = [np.full((*size, 3), 255, np.uint8) for size in [(8, 10), (12, 6)]]
    return scenes.make_store(folder, client, source, arrays, config)


@pytest.mark.parametrize(
    "config", [{}, {"masks.labels": "id"}, {"masks.unlabelled": "ignore"}], ids=str
)
def test_classes_count_from_zero_and_crowds_are_left_out(tmp_path, client, config):
    dataset = store(tmp_path, client, config)
    collate = DetrCollation(device=None, training=False, multiple=4)
    images, padding, (target, empty) = collate(list(dataset))
    assert [dataset.classes[n] for n in collate.stored_labels(dataset)] == ["class 7", "class 30"]
    assert target["labels"].tolist() == [1, 0]
    np.testing.assert_allclose(target["boxes"], [[0.4, 0.375, 0.4, 0.5], [0.75, 0.75, 0.5, 0.5]])
    assert target["masks"].sum(axis=(1, 2)).tolist() == [16, 0]
    assert (empty["boxes"].shape, empty["masks"].shape) == ((0, 4), (0, 12, 6))
    assert images.shape == (2, 3, 12, 12)
    np.testing.assert_array_equal(padding, images[:, 0] == 0)


def test_training_needs_a_mask_only_if_masks_are_given(tmp_path, client):
    dataset = store(tmp_path, client, ids=("a", "b"))
    for masks, labels in [(None, [1]), (False, [1, 0])]:
        target, other = DetrCollation(device=None, masks=masks)(list(dataset)).targets
        assert (target["labels"].tolist(), "masks" in target) == (labels, masks is None)
    ids = [image["id"] for image in dataset.to_coco()["images"]]
    assert [*target["image_id"], *other["image_id"]] == ids

    edited = transformable(dataset[0])
    edited.labels = [0, 0, 0]
    with pytest.raises(InputError, match="label 0, which is no class"):
        DetrCollation(device=None)([edited])
