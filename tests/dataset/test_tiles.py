"""Tiles against crops of whole images, and of pycocotools' whole masks."""

import io
import json
import pickle
import tracemalloc

import numpy as np
import pytest
from documents import document, random_boxes, random_document, rectangle
from image_files import BYTES, LARGE, SIZE, WORDS, png, tiff
from image_files import data_set as data_set_of_files
from PIL import Image
from tile_scenes import blobs, scene, whole_masks

import workflow
from workflow import ConfigError, InputError, StoreError, training
from workflow.kernels.boxes.box_pairs import overlapping_pairs


@pytest.fixture(scope="module")
def ds(tmp_path_factory, client):
    folder, source = tmp_path_factory.mktemp("tiles"), scene()
    (folder / "images").mkdir()
    for image in source["images"]:
        pixels = LARGE[image["id"] :][: image["height"], : image["width"]]
        (folder / "images" / image["file_name"]).write_bytes(png(pixels))
    config = {"objects.unusual": "allow", "store.partition_size": 2}
    workflow.run(source, folder / "s.zarr", folder / "images", config=config, client=client)
    return workflow.open(folder / "s.zarr")


def cut(values, window):
    x1, y1, x2, y2 = window
    return values[y1:y2, x1:x2]


def places(tiles):
    return [(tile.image_id, tile.window, tile.annotation_ids) for tile in tiles]


def test_the_last_tile_of_a_row_moves_inwards(ds):
    tiles = ds.tiles(64, overlap=0.25)
    expected = [(x, y, x + 64, y + 64) for y in (0, 36) for x in (0, 48, 86)]
    expected += [(x, y, x + 64, y + 64) for y in (0, 48, 67) for x in (0, 6)]
    expected += [(0, 0, 35, 30)]
    assert [tile.window for tile in tiles] == expected == list(map(tuple, tiles.windows.tolist()))
    assert tiles.image_ids == [1] * 6 + [2] * 6 + [3]
    assert (tiles[-2].dataset, tiles[-2].index) == (tiles, 11)
    assert ds.tiles(64, overlap=16).windows.tolist() == tiles.windows.tolist()
    assert ds[:1].tiles((100, 75), 0).windows.tolist() == [[0, 0, 75, 100], [75, 0, 150, 100]]
    assert len(ds[:0].tiles(64, keep_empty=False)) == 0


def test_a_small_image_is_padded_on_request(ds):
    tile, whole = ds.tiles(64, pad=True)[-1], ds[2]
    assert tile.window == (0, 0, 35, 30)
    padding = [(0, 34), (0, 29), (0, 0)]
    np.testing.assert_array_equal(tile.image, np.pad(whole.image, padding))
    np.testing.assert_array_equal(
        tile.semantic, np.pad(whole.semantic, padding, constant_values=255)
    )


@pytest.mark.parametrize("min_visibility", [0, 0.3, 1])
def test_a_tile_has_the_objects_that_show_in_it(ds, min_visibility):
    tiles, oracle = ds.tiles(40, min_visibility=min_visibility), whole_masks(scene())
    for tile in tiles:
        (x1, y1, x2, y2), (annotations, masks) = tile.window, oracle[tile.image_id]
        inside = masks[:, y1:y2, x1:x2]
        share = inside.sum(axis=(1, 2)) / masks.sum(axis=(1, 2))
        [rows] = ((share > 0) & (share >= min_visibility)).nonzero()
        assert tile.annotation_ids == [annotations[row]["id"] for row in rows]
        np.testing.assert_array_equal(tile.masks, inside[rows])
        whole = ds.by_id(tile.image_id)
        boxes = (whole.boxes[rows] - (x1, y1, x1, y1)).clip(0, [x2 - x1, y2 - y1] * 2)
        np.testing.assert_array_equal(tile.boxes, boxes)
        np.testing.assert_array_equal(tile.semantic, cut(whole.semantic, tile.window))
        numbers = np.full(256, 255)
        numbers[[0, *rows + 1]] = np.arange(len(rows) + 1)
        np.testing.assert_array_equal(tile.instance, numbers[cut(whole.instance, tile.window)])


@pytest.mark.parametrize("has_masks", [True, False])
def test_whole_columns_agree_with_samples_on_unusual_geometry(build, has_masks):
    source = random_document(3, images=12, sides=(1, 17, 50))
    for entry in [] if has_masks else source["annotations"]:
        del entry["segmentation"]
    ds = build(source, {"store.partition_size": 5})
    for options in ({"pad": True}, {"min_visibility": 0.25}):
        tiles = ds.tiles(20, 3, **options)
        tiles = tiles[np.random.default_rng(0).permutation(len(tiles))]
        assert tiles._view.read("objects/id") == [i for t in tiles for i in t.annotation_ids]
        assert places(tiles.select(classes=1)) == places(t for t in tiles if 1 in t.labels)


def test_a_box_without_a_mask_shows_by_its_area(build):
    ds = build(document(((20, 40), [{"bbox": [14, 2, 8, 4]}])))
    for least, counts in ((0, [1, 1]), (0.25, [1, 1]), (0.5, [1, 0]), (0.8, [0, 0])):
        assert [len(tile.boxes) for tile in ds.tiles(20, 0, min_visibility=least)] == counts


def test_a_mask_that_reaches_past_its_box_is_in_the_next_tile(build):
    ds = build(document(((20, 40), [rectangle(14, 2, 22, 6, bbox=[14, 1, 6, 6])])))
    left, right = ds.tiles(20, 0, keep_empty=False)
    assert (left.boxes.tolist(), right.boxes.tolist()) == ([[14, 1, 20, 7]], [[0, 2, 2, 6]])
    assert right.masks.sum() == (right.instance == 1).sum() == 8


def test_empty_tiles_are_kept_dropped_or_thinned(ds):
    every = places(ds.tiles(16))
    full = [place for place in every if place[2]]
    assert places(ds.tiles(16, keep_empty=False)) == full != every
    some = places(ds.tiles(16, keep_empty=0.25))
    assert [place for place in some if place[2]] == full
    assert len(some) == len(full) + round((len(every) - len(full)) / 4)
    assert some != places(ds.tiles(16, keep_empty=0.25, seed=1))


def jpeg(values):
    Image.fromarray(values).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


DEEP = np.dstack([LARGE, LARGE[..., :2]]).astype("u2") * 257
FILES = {
    "tiled": (LARGE, lambda: tiff(LARGE, tile=(256, 256), compression="zstd")),
    "striped": (LARGE, lambda: tiff(LARGE, rowsperstrip=37)),
    "planar": (DEEP, lambda: tiff(DEEP, planarconfig="separate", tile=(128, 256))),
    "png": (LARGE, lambda: png(LARGE)),
    "jpeg": (None, lambda: jpeg(LARGE)),
}


@pytest.mark.parametrize(
    ("kind", "is_stored"), [*((kind, False) for kind in FILES), ("planar", True), ("jpeg", True)]
)
def test_every_tile_is_a_crop_of_the_whole_image(build, tmp_path, kind, is_stored):
    (values, make), size = FILES[kind], LARGE.shape[:2]
    source = document((size, blobs(0, size, 80, (5, 200))))  # so many that they are found by place
    (tmp_path / "1.img").write_bytes(make())
    source["images"][0]["file_name"] = "1.img"
    ds = build(source, {"images.store": is_stored}, images=tmp_path)
    values = np.asarray(Image.open(tmp_path / "1.img")) if values is None else values
    whole, tiles = ds[0], ds.tiles(500)
    assert len(tiles) == 16
    masks = whole.masks.transpose(1, 2, 0) if kind == "tiled" else None
    assert tiles._view.read("objects/id") == [id_ for tile in tiles for id_ in tile.annotation_ids]
    for tile in tiles:
        if masks is not None:
            inside = cut(masks, tile.window).transpose(2, 0, 1)
            np.testing.assert_array_equal(tile.masks, inside[inside.any(axis=(1, 2))])
        np.testing.assert_array_equal(tile.pixels, cut(values, tile.window))
        np.testing.assert_array_equal(tile.image, cut(whole.image, tile.window))
        np.testing.assert_array_equal(tile.semantic, cut(whole.semantic, tile.window))


def test_stores_with_and_without_pixels_of_any_depth_are_concatenated(build, tmp_path):
    parts, images = [], [BYTES[..., :3], WORDS[..., :5], WORDS[..., :1], BYTES[..., :3] // 2]
    for number, values in enumerate(images):
        (folder := tmp_path / str(number)).mkdir()
        config = {"images.store": number > 0}
        parts.append(data_set_of_files(build, folder, [tiff(values)], config, SIZE))
    for order in ([0, 1, 2, 3], [2, 3, 1, 0]):
        workflow.concat([parts[k] for k in order]).save(tmp_path / "all.json")
        both = pickle.loads(pickle.dumps(workflow.open(tmp_path / "all.json")))
        assert both.has_images
        for number, sample, tile in zip(order, both, both.tiles(32, 16)[1::2], strict=True):
            np.testing.assert_array_equal(sample.pixels, images[number], strict=True)
            np.testing.assert_array_equal(tile.pixels, images[number][:, 16:], strict=True)
            np.testing.assert_array_equal(sample.image, parts[number][0].image)


def test_views_of_tiles_are_tiles(ds, tmp_path, cli):
    tiles = ds.tiles(40, min_visibility=0.3, pad=True)
    every = places(tiles)
    assert places(tiles[20:3:-3]) == every[20:3:-3]
    assert places(tiles[[5, -1, 5]]) == [every[5], every[-1], every[5]]
    assert places(tiles.select(ids=[3, 1])) == [p for id_ in (3, 1) for p in every if p[0] == id_]
    other = workflow.open(ds.location)[::-1].tiles(64, min_visibility=0.3)
    both = workflow.concat([other, tiles[:4]])
    assert places(both) == places(other) + every[:4]
    assert both.whole_images.image_ids == [3, 2, 1]
    both.save(tmp_path / "tiles.json")
    for copy in (workflow.open(tmp_path / "tiles.json"), pickle.loads(pickle.dumps(both))):
        assert places(copy) == places(both)
        assert copy._fingerprint == both._fingerprint != tiles._fingerprint
    assert "(tiles of " in cli("info", tmp_path / "tiles.json").output
    assert cli("verify", tmp_path / "tiles.json").exit_code == 0
    saved = json.loads((tmp_path / "tiles.json").read_text())
    (tmp_path / "tiles.json").write_text(json.dumps(saved | {"frames": saved["rows"]}))
    with pytest.raises(StoreError, match="this saved view is damaged"):
        workflow.open(tmp_path / "tiles.json")


@pytest.mark.parametrize("options", [{}, {"stratify": True}, {"groups": lambda s: s.image_id % 5}])
def test_a_split_keeps_the_tiles_of_an_image_together(build, options):
    tiles = build(document(*[((20, 40), blobs(k, (20, 40), 2)) for k in range(10)])).tiles(20, 0)
    train, val = tiles.split(0.8, **options)
    assert (len(train), len(val)) == (16, 4)
    assert not set(train.image_ids) & set(val.image_ids)
    assert sorted(places(train) + places(val)) == places(tiles)


def test_statistics_count_what_the_tiles_hold(ds):
    tiles = ds.tiles(40, pad=True, min_visibility=0.2)[::-1]
    statistics, samples = tiles.statistics, list(tiles)
    pixels = np.bincount(np.concatenate([s.semantic.ravel() for s in samples]))
    labels = np.concatenate([s.labels for s in samples])
    assert statistics.pixels.tolist() == pixels[:4].tolist()
    assert statistics.ignored_pixels == pixels[255] == 40 * 40 - 30 * 35
    assert statistics.objects.tolist() == np.bincount(labels).tolist()
    assert statistics.images[1:].tolist() == [
        sum(k in s.labels for s in samples) for k in (1, 2, 3)
    ]
    assert statistics.rois.sum() == sum((s.rois.matches >= 0).sum() for s in samples) > 0
    weights = tiles.class_weights("inverse")
    np.testing.assert_allclose(weights * pixels[:4], pixels[:4].mean(), rtol=1e-5)
    assert tiles[:0].statistics.total_pixels == 0
    masks = tiles.to_dask(crop=(44, 30))[::2, 1::3].compute()
    expected = [np.pad(s.semantic[:, :30], [(0, 4), (0, 0), (0, 0)]) for s in samples]
    np.testing.assert_array_equal(masks, np.stack(expected)[::2, 1::3])


@pytest.mark.parametrize("selection", ["shuffled", "class-balanced", "repeat-factor"])
def test_a_loader_gives_tiles(ds, selection):
    tiles = ds.tiles(24)
    loader = workflow.Loader(tiles, 7, selection=selection, group_by_aspect=True)
    samples = [sample for batch in loader for sample in batch]
    assert len(samples) >= len(tiles)
    assert all(len(s.labels) for s in samples) == (selection == "class-balanced")
    for sample in samples:
        assert sample.window == tuple(tiles.windows[sample.index])
        np.testing.assert_array_equal(sample.image, cut(sample.stored.image, sample.window))
    with pytest.raises(ConfigError, match="their orders differ"):
        other = ds.tiles(24, min_visibility=0.5)
        workflow.Loader(other, 7, selection=selection).load_state_dict(loader.state_dict())


def test_a_tile_is_pickled_and_follows_edits_as_any_sample(ds):
    tiles = ds.tiles(40)
    tile = pickle.loads(pickle.dumps(tiles[7]))
    assert places([tile, pickle.loads(pickle.dumps(tile))]) == places(tiles[[7, 7]])
    tile.semantic[:, 0] = 3
    mirrored = training.Mirror(1)(tile)
    assert (mirrored.window, mirrored.index) == (tile.window, 7)
    np.testing.assert_array_equal(mirrored.semantic, tile.semantic[:, ::-1])


def test_a_mosaic_is_made_of_tiles(build, tmp_path):
    """Each tile has its own grey and label, and the last is not in the view."""
    entries = [rectangle(16 * k, 0, 16 * k + 16, 16, category_id=k + 1) for k in range(6)]
    greys = np.arange(1, 7, dtype="u1").repeat(16) * 10
    (tmp_path / "1.png").write_bytes(png(np.broadcast_to(greys[:, None], (16, 96, 3))))
    ds = build(document(((16, 96), entries), categories=range(1, 7)), images=tmp_path)
    tiles, mosaic = ds.tiles(16, 0)[:5], training.Mosaic(32, 32, long_side=16)
    loaded = [sample for batch in workflow.Loader(tiles, 2, transform=mosaic) for sample in batch]
    for sample in [*loaded, mosaic(tiles[0])]:
        assert len(set(sample.labels)) == 4 and 6 not in sample.labels
        stored = np.concatenate([source.labels for source in sample.sources])
        assert stored[sample.stored_objects].tolist() == sample.labels.tolist()
        for label, mask in zip(sample.labels, sample.masks, strict=True):
            assert (sample.image[mask] == 10 * label).all() and (
                sample.semantic[mask] == label
            ).all()


def test_a_preview_draws_tiles(ds, tmp_path):
    tiles = ds.tiles(64)
    sheet = workflow.preview(tiles, tmp_path / "sheet.png", ids=[2], size=160)
    assert (sheet.image_ids, sheet.notes) == ([2] * 6, [])


def test_a_million_tiles_take_little_memory(build, tmp_path):
    ds = build(document(((1000, 1000), [rectangle(1, 1, 4, 4)])))
    tracemalloc.start()
    tiles = ds.tiles(1)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    tiles.save(tmp_path / "tiles.json")
    assert (len(tiles), tiles[-1].window) == (10**6, (999, 999, 1000, 1000))
    assert held < 17e6
    assert max(len(pickle.dumps(tiles)), (tmp_path / "tiles.json").stat().st_size) < 60_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size must be"),
        ({"size": 32.5}, "size must be"),
        ({"size": (8, 8, 8)}, "size must be"),
        ({"overlap": 1.0}, "overlap must be"),
        ({"overlap": 32}, "overlap must be"),
        ({"overlap": -0.1}, "overlap must be"),
        ({"min_visibility": 10}, "min_visibility must be"),
        ({"keep_empty": "no"}, "keep_empty must be"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_options_are_refused(ds, options, message):
    with pytest.raises(ConfigError, match=message):
        ds.tiles(**{"size": 32, **options})


def test_what_tiles_cannot_do_is_refused(ds):
    tiles = ds.tiles(32)
    with pytest.raises(ConfigError, match="tiles already"):
        tiles.tiles(16)
    with pytest.raises(KeyError, match=r"select\(ids=\[1\]\)"):
        tiles.by_id(1)
    with pytest.raises(InputError, match="only to tiles"):
        workflow.concat([ds, tiles])
    with pytest.raises(InputError, match="differ in min_visibility"):
        workflow.concat([tiles, ds.tiles(32, min_visibility=0.1)])


@pytest.mark.parametrize("extent", [10, 3000])
def test_overlapping_boxes_are_paired_once(extent):
    random = np.random.default_rng(extent)
    one, other = (random_boxes(random, count, extent=extent, whole=True) for count in (90, 200))
    other[::2, 2:] = other[::2, :2] + random.integers(0, 9, (100, 2))
    groups, other_groups = random.integers(3, size=90), random.integers(3, size=200)
    sides = np.minimum(one[:, None], other)[..., 2:] - np.maximum(one[:, None], other)[..., :2]
    expected = np.argwhere((sides > 0).all(axis=2) & (groups[:, None] == other_groups))
    found = overlapping_pairs(one, groups, other, other_groups)
    assert sorted(found.T.tolist()) == expected.tolist() != []
