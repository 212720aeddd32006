"""Exported tiles, as other libraries read them, against the tiles' own samples."""

import json

import numpy as np
import pytest
import tifffile
from documents import document, rectangle
from image_files import BYTES, LARGE, TWELVE, UNIT, WORDS, data_set, png, tiff
from PIL import Image
from tile_scenes import as_coco, scene

import workflow
from workflow import InputError, WorkflowError, training


@pytest.fixture
def tiles(build, tmp_path):
    source = scene()
    source["annotations"][0]["keypoints"] = [95, 27, 2, 3, 3, 2]
    source["images"][1]["file_name"] = "day/1.png"
    (tmp_path / "photos" / "day").mkdir(parents=True)
    for image in source["images"]:
        pixels = LARGE[image["id"] :][: image["height"], : image["width"]]
        (tmp_path / "photos" / image["file_name"]).write_bytes(png(pixels))
    ds = build(source, {"store.partition_size": 2}, images=tmp_path / "photos")
    return ds.tiles(48, pad=True, min_visibility=0.1)[::-1]


def stem(tile):
    return "{}_{}_{}_{}_{}".format(tile.file_name.removesuffix(".png"), *tile.window)


@pytest.mark.parametrize(
    ("output", "file", "folder", "polygons"),
    [
        ("out/a.json", "out/a.json", "out/a_images", False),
        ("out", "out/annotations.json", "out/images", True),
    ],
)
def test_coco(tiles, tmp_path, client, output, file, folder, polygons):
    workflow.export(tiles, tmp_path / output, "coco", polygons=polygons, client=client)
    coco = as_coco(json.loads((tmp_path / file).read_text()))
    for image, tile in zip(coco.dataset["images"], tiles, strict=True):
        assert (image["file_name"], image["window"]) == (f"{stem(tile)}.png", list(tile.window))
        assert (image["original_id"], image["original_file_name"]) == (
            tile.image_id,
            tile.file_name,
        )
        pixels = Image.open(tmp_path / folder / image["file_name"])
        np.testing.assert_array_equal(pixels, tile.image)
        own = coco.imgToAnns[image["id"]]
        assert [each["original_id"] for each in own] == tile.annotation_ids
        assert [each["category_id"] for each in own] == tile.category_ids
        for row, each in enumerate(own):
            np.testing.assert_array_equal(coco.annToMask(each), tile.masks[row])
            assert each["bbox"] == tile.boxes_as("xywh")[row].tolist()
            assert each["area"] == pytest.approx(tile.masks[row].sum())
            assert each.get("keypoints", [0] * 6) == tile.keypoints[row].ravel().tolist()


@pytest.mark.parametrize("masks", ["semantic", "instance"])
def test_png_from_a_saved_view(tiles, tmp_path, cli, masks):
    tiles.save(tmp_path / "tiles.json")
    (tmp_path / "photos").rename(tmp_path / "moved")
    out, options = tmp_path / "out", ["--masks", masks, "--images", tmp_path / "moved"]
    assert (
        cli("export", tmp_path / "tiles.json", "-o", out, "--format", "png", *options).exit_code
        == 0
    )
    (tmp_path / "moved").rename(tmp_path / "photos")
    for listed, tile in zip(
        json.loads((out / "tiles.json").read_text())["tiles"], tiles, strict=True
    ):
        name = f"{stem(tile)}.png"
        assert listed["file_name"] == name
        np.testing.assert_array_equal(Image.open(out / "images" / name), tile.image)
        np.testing.assert_array_equal(
            Image.open(out / "masks" / name), getattr(tile, masks)[..., 0]
        )


def test_yolo(tiles, tmp_path, build):
    workflow.export(tiles, tmp_path / "out", "yolo", val=tiles.whole_images)
    again = build(tmp_path / "out" / "data.yaml", {"objects.unusual": "allow"}, split="train")
    by_name = {sample.file_name.rpartition("train/")[2]: sample for sample in again}
    assert len(by_name) == len(tiles)
    for tile in tiles:
        sample = by_name[f"{stem(tile)}.png"]
        assert sample.class_names == tile.class_names
        np.testing.assert_array_equal(sample.masks, tile.masks)
        np.testing.assert_array_equal(sample.image, tile.image)


@pytest.mark.parametrize(
    "name", ["DetectionCollation", "DetrCollation", "Mask2FormerCollation", "YoloCollation"]
)
def test_a_trainer_gets_the_same_batches_from_tiles_and_from_their_export(
    tiles, tmp_path, build, name
):
    torch = pytest.importorskip("torch")
    workflow.export(tiles[:6], tmp_path / "out", "coco")
    again = build(
        tmp_path / "out" / "annotations.json", {"objects.unusual": "allow"},
        images=tmp_path / "out" / "images",
    )  # fmt: skip

    def tensors(value):
        if isinstance(value, dict):
            value = [
                each
                for key, each in value.items()
                if key not in ("origin", "orig_size", "image_id")
            ]
        if isinstance(value, list | tuple):
            return [tensor for each in value for tensor in tensors(each)]
        return [value] * isinstance(value, torch.Tensor)

    steps = training.Compose([training.Resize(96, 96, interpolation="nearest"), training.Mirror()])
    ours, theirs = (
        tensors(list(workflow.Loader(each, 3, transform=steps, collate=getattr(training, name)())))
        for each in (tiles[:6], again)
    )
    assert ours
    torch.testing.assert_close(ours, theirs)


def test_yolo_boxes(build, tmp_path):
    (tmp_path / "1.png").write_bytes(png(BYTES[:20, :40, :3]))
    ds = build(document(((20, 40), [{"bbox": [14, 2, 8, 4]}])), images=tmp_path)
    workflow.export(ds.tiles(20, 0), tmp_path / "out", "yolo")
    assert [file.read_text() for file in sorted(tmp_path.glob("out/labels/train/*"))] == [
        "0 0.850000 0.200000 0.300000 0.200000\n",
        "0 0.050000 0.200000 0.100000 0.200000\n",
    ]


@pytest.mark.parametrize("is_stored", [False, True])
def test_every_band_and_bit_is_kept(build, tmp_path, is_stored):
    images = [BYTES[..., :1], BYTES[..., :4], BYTES[..., :5], WORDS[..., :3], TWELVE[..., :1]]
    images += [UNIT[..., :2].astype("f4"), BYTES[..., :1]]
    files = list(map(tiff, images))
    files[6] = tiff(images[6], photometric="miniswhite")
    files[4] = tiff(images[4], extratags=[("MaxSampleValue", "H", 1, 4095, True)])
    tiles = data_set(build, tmp_path, files, {"images.store": is_stored}).tiles(32, 16)[1::2]
    workflow.export(tiles, tmp_path / "out", "coco")
    again = build(tmp_path / "out" / "annotations.json", images=tmp_path / "out" / "images")
    assert [name[-3:] for name in again.file_names] == ["png"] + ["tif"] * 6
    for values, sample, tile in zip(images, again, tiles, strict=True):
        file = tmp_path / "out" / "images" / sample.file_name
        read = tifffile.imread(file) if file.suffix == ".tif" else np.asarray(Image.open(file))
        np.testing.assert_array_equal(np.atleast_3d(read), values[:, 16:], strict=True)
        np.testing.assert_array_equal(sample.image, tile.image)
        np.testing.assert_array_equal(sample.planes, tile.planes)


def test_padding_stays_black_and_alpha_stays_alpha(build, tmp_path):
    files = [tiff(WORDS[..., :1].view("i2")), tiff(BYTES[..., :1], photometric="miniswhite")]
    files += [png(WORDS[..., :4]), png(BYTES[..., :2])]
    tiles = data_set(build, tmp_path, files).tiles(64, pad=True)
    workflow.export(tiles, tmp_path / "out", "coco")
    again = build(tmp_path / "out" / "annotations.json", images=tmp_path / "out" / "images")
    for sample, tile in zip(again, tiles, strict=True):
        assert not sample.image[-1].any()
        np.testing.assert_array_equal(sample.planes, tile.planes)


@pytest.mark.parametrize("format", ["png", "coco"])
def test_only_an_earlier_export_is_replaced(tiles, tmp_path, build, format):
    out = tmp_path / "out"
    workflow.export(tiles[:5], out, format)
    with pytest.raises(WorkflowError, match="holds an earlier export"):
        workflow.export(tiles[:2], out, format)
    workflow.export(tiles[:2], out, format, overwrite=True)
    assert len(list((out / "images").rglob("*.png"))) == 2
    source = document(((48, 48), [rectangle(1, 1, 5, 5)]))
    source["images"][0]["file_name"] = f"{stem(tiles[0])}.png"
    with pytest.raises(WorkflowError, match="own images are in here"):
        workflow.export(build(source, images=out / "images").tiles(9), out, format, overwrite=True)
    with pytest.raises(InputError, match="Give their folder with --images"):
        workflow.export(build(source).tiles(9), tmp_path / "other", format)
    next(out.glob("*.json")).unlink()
    with pytest.raises(WorkflowError, match="is not an earlier export"):
        workflow.export(tiles[:2], out, format, overwrite=True)
