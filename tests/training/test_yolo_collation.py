"""YOLO's batches, without the trainer. Rectangles on a grid of 4 have exact masks at a quarter."""

import numpy as np
import pytest
from documents import document, rectangle
from scenes import make_store

from workflow import ConfigError, InputError, Loader, StoreError
from workflow.training import Letterbox, LongestSide, Normalise, YoloCollation

SMALL, LARGE = rectangle(8, 8, 16, 20, category_id=90), rectangle(4, 4, 40, 24, category_id=7)
CROWD, BOX_ONLY = rectangle(44, 0, 64, 32, iscrowd=1), {"bbox": [0, 24, 8, 8]}
CELLS = [rectangle(x, y, x + 2, y + 2) for x in range(0, 64, 2) for y in range(0, 18, 2)]


@pytest.fixture(scope="module", params=[{}, {"masks.unlabelled": "ignore"}], ids=str)
def store(request, tmp_path_factory, client):
    scenes = [((32, 64), each) for each in ([CROWD, SMALL, BOX_ONLY, LARGE], [], [SMALL], CELLS)]
    images = np.random.default_rng(0).integers(256, size=(4, 32, 64, 3), dtype=np.uint8)
    source = document(*scenes, categories=(3, 7, 90))
    return make_store(tmp_path_factory.mktemp("yolo"), client, source, images, request.param)


def collate(samples, **options):
    return YoloCollation(device=None, **options)(samples)


def painted(*layers):
    plane = np.zeros((8, 16))
    for annotation, value in layers:
        x, y, width, height = (each // 4 for each in annotation["bbox"])
        plane[y : y + height, x : x + width] = value
    return plane


@pytest.mark.parametrize("shuffle", [True, False])
def test_small_objects_are_on_top_and_crowds_are_never_objects(store, shuffle):
    options = {"selection": "sequential"} if shuffle else {"shuffle": False}
    batch = next(iter(Loader(store, 3, collate=YoloCollation(device=None), **options)))
    assert np.array_equal(batch["img"], [store[k].image.transpose(2, 0, 1) for k in range(3)])
    assert batch["cls"].tolist() == [[1], [2], [2]]
    assert batch["batch_idx"].tolist() == [0, 0, 2]
    boxes = batch["bboxes"] * (64, 32, 64, 32)
    assert boxes.tolist() == [[22, 14, 36, 20], [12, 14, 8, 12], [12, 14, 8, 12]]
    masks = [painted((LARGE, 1), (SMALL, 2)), painted(), painted((SMALL, 1))]
    assert np.array_equal(batch["masks"], masks)
    assert np.array_equal(batch["sem_masks"], [*masks[:2], 2 * masks[2]])
    assert batch["im_file"] == ("1.png", "2.png", "3.png")


def test_without_overlap_masks_are_whole_and_in_file_order(store):
    batch = collate([store[0], store[1]], overlap_mask=False)
    assert batch["cls"].tolist() == [[2], [1]]
    assert np.array_equal(batch["masks"], [painted((SMALL, 1)), painted((LARGE, 1))])
    assert np.array_equal(batch["sem_masks"][0], painted((LARGE, 1), (SMALL, 2)))


@pytest.mark.parametrize("overlap_mask", [True, False])
def test_a_batch_without_objects(store, overlap_mask):
    batch = collate([store[1]], overlap_mask=overlap_mask)
    shapes = [batch[key].shape for key in ("cls", "bboxes", "batch_idx", "masks")]
    assert shapes == [(0, 1), (0, 4), (0,), (int(overlap_mask), 8, 16)]


def test_numbers_past_255_do_not_wrap(store):
    masks = collate([store[0], store[3]], mask_ratio=1)["masks"]
    assert masks.dtype == np.int32
    assert np.bincount(masks[1].ravel())[1:].tolist() == [4] * len(CELLS)


def test_an_object_too_small_for_its_mask_keeps_its_box(store):
    batch = collate([store[3]])
    assert len(batch["bboxes"]) == len(CELLS) > len(np.unique(batch["masks"]))


def test_class_indices_renumber_and_choose(store):
    batch = collate([store[0]], class_indices={store.classes.index("class 7"): 5})
    assert batch["cls"].tolist() == [[5]]
    assert np.array_equal(batch["masks"][0], painted((LARGE, 1)))


def test_edits_are_followed(store):
    sample = store[2]
    sample.image[:], sample.masks[0, :12] = 9, False
    batch = collate([sample])
    assert (batch["img"] == 9).all()
    assert np.array_equal(batch["masks"][0], painted((rectangle(8, 12, 16, 20), 1)))


def test_a_letterbox_can_be_undone(store):
    batch = collate([Letterbox(48, 40)(LongestSide(32)(store[2]))])
    assert batch["ratio_pad"] == (((0.5, 0.5), (4, 16)),)
    assert (batch["ori_shape"], batch["resized_shape"]) == (((32, 64),), ((48, 40),))
    assert (batch["img"][..., :16, :] == 114).all()


def test_what_cannot_be_collated_is_explained(store, build):
    with pytest.raises(InputError, match="Resize them to one size"):
        collate([store[0], store[1].resize(8, 8)])
    with pytest.raises(ConfigError, match="mask_ratio = 33 leaves no pixel"):
        collate([store[0]], mask_ratio=33)
    with pytest.raises(ConfigError, match="Leave Normalise out"):
        collate([Normalise(mean=5)(store[0])])
    relabelled = store[2]
    relabelled.labels = np.array([200])
    with pytest.raises(InputError, match=r"label 200.*Give class_indices"):
        collate([relabelled])
    with pytest.raises(StoreError, match="no masks"):
        collate([build(document(((32, 64), [BOX_ONLY])))[0]])
