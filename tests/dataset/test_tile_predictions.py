"""Predictions on tiles, as those on whole images: against COCOeval, and plain sums of weights."""

import json
import tracemalloc

import numpy as np
import pytest
from documents import document, rectangle
from pycocotools import mask as coco_mask
from tile_scenes import average_precision, blobs, of_mask, scene

import workflow
from workflow import InputError, training


@pytest.fixture(scope="module")
def ds(tmp_path_factory, client):
    store = tmp_path_factory.mktemp("tiles") / "s.zarr"
    workflow.run(scene(), store, config={"objects.unusual": "allow"}, client=client)
    return workflow.open(store)


def perfect(tile, names=("boxes", "masks")):
    scores = np.random.default_rng(tile.index).uniform(0.1, 1, len(tile.labels))
    return {"labels": tile.labels, "scores": scores} | {n: getattr(tile, n) for n in names}


def objects_of(entries, key):
    return sorted(json.dumps([e["image_id"], e["category_id"], e[key]]) for e in entries)


@pytest.mark.parametrize("names", [("boxes",), ("masks",), ("boxes", "masks")])
@pytest.mark.parametrize(("size", "overlap"), [(40, 0.2), (24, 0.5), (64, 0.8), ((20, 50), 4)])
def test_perfect_predictions_give_the_whole_objects(ds, names, size, overlap):
    tiles = ds.tiles(size, overlap, pad=True)[::-1]
    results = tiles.to_coco_results((perfect(tile, names) for tile in tiles), tiles)
    truth = tiles.to_coco()
    assert truth == ds[::-1].to_coco()
    assert all(result.keys().isdisjoint({"tile", "window"}) for result in results)
    for name in names:
        key, kind = ("bbox", "bbox") if name == "boxes" else ("segmentation", "segm")
        assert objects_of(results, key) == objects_of(truth["annotations"], key)
        assert average_precision(truth, results, kind) == pytest.approx(1)


@pytest.mark.parametrize("name", ["boxes", "masks"])
def test_objects_are_joined_across_tiles_that_only_touch(build, name):
    corners = [(5, 5, 55, 12), (15, 15, 25, 26), (30, 14, 37, 20), (30, 23, 37, 30), (1, 20, 9, 40)]
    tiles = build(document(((40, 60), [rectangle(*each) for each in corners]))).tiles(20, 0)
    results = tiles.to_coco_results([perfect(tile, [name]) for tile in tiles], tiles)
    key = "bbox" if name == "boxes" else "segmentation"
    assert objects_of(results, key) == objects_of(tiles.to_coco()["annotations"], key)


def test_boxes_join_the_parts_of_a_mask_on_both_sides_of_an_overlap(build):
    mask = np.zeros((20, 36), bool)
    mask[4:9, 5:12] = mask[6:12, 25:30] = True
    tiles = build(document(((20, 36), [of_mask(mask)]))).tiles(20, 4)
    [result] = tiles.to_coco_results(map(perfect, tiles), tiles)
    np.testing.assert_array_equal(coco_mask.decode(result["segmentation"]), mask)


def test_resized_and_mirrored_batches_are_merged_afterwards(ds):
    tiles, steps = ds.tiles(40), training.Compose([training.Resize(80, 120), training.Mirror(1)])
    results = []
    for share in (tiles[::2], tiles[1::2]):  # as two ranks would
        for batch in workflow.Loader(share, 5, False, val_transform=steps):
            results += tiles.to_coco_results(map(perfect, batch), batch, merge=False)
    merged, truth = tiles.merge_results(json.loads(json.dumps(results))), ds.to_coco()
    assert objects_of(merged, "segmentation") == objects_of(truth["annotations"], "segmentation")
    assert average_precision(truth, merged, "bbox") == pytest.approx(1)
    with pytest.raises(InputError, match="only 2 of the 15 tiles of the image 1 are here"):
        tiles.to_coco_results(map(perfect, tiles[:2]), tiles[:2])
    with pytest.raises(InputError, match="differ in number"):
        tiles.to_coco_results(map(perfect, tiles[:2]), tiles)
    with pytest.raises(InputError, match="has no window"):
        tiles.merge_results(merged)


def test_whole_images_may_be_merged_with_their_tiles(ds):
    tiles = workflow.concat([ds.tiles(40), ds.tiles(65535), ds.tiles(40)[:3]])
    results = tiles.to_coco_results(map(perfect, tiles), tiles)
    truth = ds.to_coco()["annotations"]
    assert objects_of(results, "segmentation") == objects_of(truth, "segmentation")


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        # Both saw all of it: the better one stands.
        ([(62, 10, 90, 40, 0.6)], [(63, 11, 91, 42, 0.9)], [(63, 11, 91, 42, 0.9)]),
        # A poor sliver adds only its score.
        ([(30, 10, 63, 40, 0.6)], [(60, 20, 62, 30, 0.8)], [(30, 10, 63, 40, 0.8)]),
        # Neither saw all of it.
        ([(10, 10, 100, 40, 0.6)], [(60, 12, 150, 43, 0.7)], [(10, 10, 150, 43, 0.7)]),
        # Neighbours, and one inside another.
        ([(62, 10, 80, 40, 0.6)], [(75, 10, 95, 40, 0.7)], None),
        ([(62, 10, 98, 90, 0.6)], [(70, 20, 80, 30, 0.7)], None),
        # A weak duplicate in one tile stays, and does not keep the strong ones apart.
        (
            [(64, 10, 90, 40, 0.9)],
            [(64, 10, 90, 41, 0.1), (66, 10, 92, 42, 0.8)],
            [(64, 10, 90, 40, 0.9), (64, 10, 90, 41, 0.1)],
        ),
    ],
)
def test_imperfect_boxes(build, left, right, expected):
    tiles = build(document(((100, 160), [rectangle(1, 1, 5, 5)]))).tiles(100, 40)
    predictions = [
        {"boxes": rows[:, :4] - (x, 0, x, 0), "scores": rows[:, 4], "labels": [1] * len(rows)}
        for rows, x in ((np.array(left), 0), (np.array(right), 60))
    ]
    found = [
        (x, y, x + width, y + height, result["score"])
        for result in tiles.to_coco_results(predictions, tiles)
        for x, y, width, height in [result["bbox"]]
    ]
    assert sorted(found) == sorted(expected or left + right)
    predictions[1]["labels"] = [2] * len(right)
    assert len(tiles.to_coco_results(predictions, tiles)) == len(left + right)


def test_masks_of_a_large_image_are_merged_without_its_bitmap(build):
    ds = build(document(((4000, 4000), blobs(0, (4000, 4000), 100, (20, 90)))))
    tiles = ds.tiles(256, keep_empty=False)
    tiles[:1].to_coco_results([perfect(tiles[0])], tiles[:1])  # It loads the kernels.
    tracemalloc.start()
    results = tiles.to_coco_results(map(perfect, tiles), tiles)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    truth = ds.to_coco()["annotations"]
    assert objects_of(results, "segmentation") == objects_of(truth, "segmentation")
    assert peak < 4000 * 4000 / 2


@pytest.mark.parametrize("options", [{"overlap": 0}, {"pad": True}, {"overlap": 0.7}])
def test_stitching_true_labels_gives_the_whole_masks(ds, options):
    tiles = ds.tiles(40, **options)
    tiles = tiles[np.random.default_rng(0).permutation(len(tiles))]
    wholes = [sample.semantic for sample in tiles.whole_images]
    for convert, axis in (
        (lambda labels: labels, slice(None)),
        (lambda labels: labels[..., 0].astype(np.int64), 0),
        (lambda labels: (labels[..., 0] == np.arange(4)[:, None, None]).astype(np.float16), 0),
    ):
        stitched = tiles.stitch(convert(tile.semantic) for tile in tiles)
        for labels, whole in zip(stitched, wholes, strict=True):
            np.testing.assert_array_equal(labels, whole[..., axis], strict=True)


@pytest.mark.parametrize("are_scores", [True, False])
def test_overlaps_are_blended_by_the_distance_from_each_tiles_edge(ds, are_scores):
    tiles = ds[:1].tiles(40, 0.6)[1:]
    scores = np.random.default_rng(0).normal(size=(len(tiles), 4, 40, 40)).astype(np.float32)
    labels = scores.argmax(axis=1)
    votes = scores if are_scores else labels[:, None] == np.arange(4)[:, None, None]
    ramp, sums = 20 - abs(np.arange(40) - 19.5), np.zeros((4, 100, 150))
    for (x1, y1, x2, y2), own in zip(tiles.windows, votes, strict=True):
        sums[:, y1:y2, x1:x2] += own * np.outer(ramp, ramp)

    def in_one_array(values):
        array = np.empty_like(values[0])
        for array[:] in values:
            yield array

    [stitched] = tiles.stitch(in_one_array(scores if are_scores else labels))
    assert (stitched[:16, :16] == 255).all() and (stitched == 255).sum() == 16 * 16
    chosen = np.take_along_axis(sums, stitched[None].clip(0, 3), 0)[0]
    np.testing.assert_allclose(chosen, sums.max(axis=0), atol=1e-3)


def test_stitching_holds_little_more_than_one_label_map(build):
    tiles = build(document(*[((1960, 1000), [rectangle(1, 1, 5, 5)])] * 2)).tiles(200)
    scores, taken = np.zeros((4, 200, 200), np.float32), []
    list(tiles[:1].stitch([scores]))
    tracemalloc.start()
    stitched = tiles.stitch(taken.append(k) or scores for k in range(len(tiles)))
    next(stitched)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(taken) == len(tiles) // 2
    assert peak < 2 * 1960 * 1000


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ([np.zeros((40, 40), int)], "1 predictions for 2 tiles"),
        ([np.zeros((40, 40), int)] * 3, "more predictions than the 2 tiles"),
        ([np.zeros((4, 10, 10))] * 2, r"float64 \(4, 10, 10\)\. Give that tile's"),
        ([np.zeros((40, 40))] * 2, "integer labels"),
        ([np.zeros((1, 40, 40))] * 2, r"scores \(4, 40, 40\)"),
        ([np.full((4, 40, 40), np.nan)] * 2, "is nan"),
        ([np.full((40, 40), 4)] * 2, "has the label 4"),
        ([np.zeros((40, 40), int), np.zeros((4, 40, 40))], "another form"),
    ],
)
def test_stitching_refuses_what_it_could_misread(ds, predictions, message):
    with pytest.raises(InputError, match=message):
        list(ds.tiles(40)[:2].stitch(predictions))
