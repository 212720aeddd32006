import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import zarr
from documents import clean, compressed_rle, document, rectangle
from numpy.testing import assert_array_equal
from oracles import CASES, assert_same_values, object_mask
from PIL import Image

import workflow
from workflow import InputError, StoreError
from workflow.annotations.index.large_files import Cutting
from workflow.io.files import InputFile, ReadError
from workflow.store.writer import StoreWriter
from workflow.tasks.plan import Plan


def assert_pycocotools_masks(dataset, source):
    for sample in dataset:
        own = [entry for entry in source["annotations"] if entry["image_id"] == sample.image_id]
        own = [entry for entry in own if entry["id"] in sample.annotation_ids]
        for mask, entry in zip(sample.masks, own, strict=True):
            shape = entry["segmentation"]
            shape = [shape] if isinstance(shape, list) and np.isscalar(shape[0]) else shape
            assert_array_equal(mask, object_mask(shape, sample.height, sample.width))


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("exporters/makesense", 0),
        ("exporters/datumaro", 0),
        ("exporters/coco_annotator", 0),
        ("exporters/v7_darwin", 0),
        ("exporters/solaris_flat_polygons", 0),
        ("exporters/taco_duplicate_ids_subset", 0),
        ("exporters/taco_infinity_bbox_subset", 8),
        ("formats/keypoints/person_keypoints_val2017", 0),
        ("formats/lvis/lvis_val_100", 0),
        ("formats/stuff/stuff_examples", 2),
    ],
)
def test_real_files(build, real_data, name, left_out):
    source = json.loads((real_data / f"{name}.json").read_bytes())
    dataset = build(real_data / f"{name}.json")
    assert dataset.summary.objects == len(source["annotations"]) - left_out
    assert_pycocotools_masks(dataset[:6], source)


def test_boxes_that_are_not_cocos(build, real_data):
    path = real_data / "exporters" / "cvat_like_centre_bbox.json"
    with pytest.raises(InputError, match=r'objects\.boxes = "mask"'):
        build(path)
    assert build(path, {"objects.boxes": "mask"}).summary.objects == 29


@pytest.mark.parametrize("empty", [None, [], [[]], {}, ""], ids=str)
def test_a_file_without_masks(build, empty):
    source = clean()
    for entry in source["annotations"]:
        entry["segmentation"] = empty
    dataset = build(source, {"targets.rois": "jitter"})
    assert "has no masks" in str(dataset.summary)
    assert "masks" not in (root := zarr.open_group(dataset.path, mode="r"))
    assert "mask_targets" not in root["rois"]
    assert_array_equal(dataset[1].boxes, build(clean())[1].boxes)
    assert dataset[1].rois.box_targets.any()
    assert dataset[1].rois.mask_targets.shape == (0, 28, 28)
    with pytest.raises(StoreError, match="its input had none"):
        _ = dataset[1].semantic
    assert build(source, {"objects.missing_mask": "box"})[1].semantic.any()


def test_lvis(build, real_data):
    dataset = build(real_data / "formats" / "lvis" / "lvis_val_100.json")
    assert (dataset.num_classes, dataset[0].semantic.dtype) == (1231, np.uint16)
    assert dataset[0].file_name == "val2017/000000266409.jpg"


def test_image_info(build, real_data):
    dataset = build(real_data / "formats" / "image_info" / "images_info_examples.json")
    assert (len(dataset), dataset.num_classes, dataset[0].boxes.shape) == (2, 134, (0, 4))


def test_panoptic_pngs_and_rles_give_the_same_masks(build, real_data):
    folder = real_data / "formats" / "panoptic"
    from_pngs = build(folder / "panoptic_examples.json")
    from_rles = build(folder / "panoptic_coco_detection_format.json")
    source = json.loads((folder / "panoptic_examples.json").read_bytes())
    things = {category["id"] for category in source["categories"] if category["isthing"]}
    for sample, other, entry in zip(from_pngs, from_rles, source["annotations"], strict=True):
        ids = np.asarray(Image.open(folder / "panoptic_examples" / entry["file_name"]))
        is_void = ~ids.any(axis=2, keepdims=True)  # An instances file has no way to say so.
        for name in ("semantic", "instance"):
            assert_array_equal(getattr(sample, name), np.where(is_void, 255, getattr(other, name)))
        assert_array_equal(sample.masks, other.masks)
        segments = entry["segments_info"]
        assert_array_equal(sample.masks, [ids @ [1, 256, 65536] == s["id"] for s in segments])
        assert sample.is_stuff.tolist() == [s["category_id"] not in things for s in segments]


@pytest.fixture
def panoptic(tmp_path):
    pixels = np.zeros((6, 8, 3), np.uint8)
    pixels[:2], pixels[3:5, 1:4] = (5, 0, 0), (1, 2, 3)
    (tmp_path / "pan").mkdir()
    Image.fromarray(pixels).save(tmp_path / "pan" / "1.png")
    segments = [{"id": 5, "category_id": 1}, {"id": 0x030201, "category_id": 2}]
    source = document(((6, 8), [{"file_name": "1.png", "segments_info": segments}]))
    source["categories"][0]["isthing"] = 0
    (tmp_path / "pan.json").write_text(json.dumps(source))
    return tmp_path / "pan.json", tmp_path / "pan" / "1.png", pixels


@pytest.mark.parametrize("overlap", ["smallest", "last", "highest-label", "ignore"])
def test_panoptic_void_is_ignored_and_is_no_object(build, panoptic, overlap):
    dataset = build(panoptic[0], {"masks.overlap": overlap})
    segments = panoptic[2][..., 0]
    assert_array_equal(
        dataset[0].semantic[..., 0], np.select([segments == 5, segments == 1], [1, 2], 255)
    )
    assert_array_equal(
        dataset[0].instance[..., 0], np.select([segments == 5, segments == 1], [0, 2], 255)
    )
    assert (dataset[0].labels.tolist(), dataset.summary.problems) == (
        [1, 2],
        {"box_from_geometry": 2},
    )
    assert dataset.statistics.ignored_pixels == np.count_nonzero(segments == 0)


def test_a_panoptic_png_is_part_of_the_job(panoptic, client, tmp_path):
    path, png, pixels = panoptic
    workflow.run(path, tmp_path / "out", client=client)
    sample = workflow.open(tmp_path / "out")[0]
    assert sample.boxes.tolist() == [[0, 0, 8, 2], [1, 3, 4, 5]]
    Image.fromarray(pixels[::-1]).save(png)
    with pytest.raises(StoreError, match="other input files"):
        workflow.run(path, tmp_path / "out", client=client)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda png, pixels: png.unlink(), r"1\.png: cannot be read.* the folder pan/ beside"),
        (lambda png, pixels: png.write_bytes(png.read_bytes()[:50]), "not a whole PNG"),
        (lambda png, pixels: Image.fromarray(pixels[1:]).save(png), "is 5 x 8, but its image"),
        (lambda png, pixels: Image.fromarray(pixels + 1).save(png), "which is not listed"),
    ],
)
def test_a_broken_panoptic_png(build, panoptic, spoil, message):
    spoil(*panoptic[1:])
    with pytest.raises(InputError, match=message):
        build(panoptic[0])


@pytest.mark.parametrize("overlap", ["smallest", "last", "highest-label", "ignore"])
def test_stuff_lies_beneath_things_and_other_is_left_out(build, overlap):
    entries = [
        rectangle(0, 0, 8, 4, category_id=1, iscrowd=1),
        rectangle(6, 0, 10, 4, category_id=1),
        rectangle(2, 2, 4, 6, category_id=124),
        rectangle(9, 3, 11, 5, category_id=500),
        rectangle(0, 0, 10, 4, category_id=183),
    ]
    source = document(((6, 12), entries))
    source["categories"] = [
        {"id": 1, "name": "person"},
        {"id": 124, "name": "grass"},
        {"id": 183, "name": "other"},
        {"id": 500, "name": "lava", "isthing": 0},
    ]
    dataset = build(source, {"masks.overlap": overlap})
    semantic, instance = np.zeros((2, 6, 12), np.uint8)
    semantic[2:6, 2:4], semantic[3:5, 9:11], semantic[:4, :10] = 2, 3, 1
    instance[:4, :8], instance[:4, 6:10] = 1, 2
    if overlap == "ignore":
        semantic[:4, 6:8] = instance[:4, 6:8] = 255
    assert_array_equal(dataset[0].semantic[..., 0], semantic)
    assert_array_equal(dataset[0].instance[..., 0], instance)
    assert dataset.classes == ["background", "person", "grass", "lava"]
    assert dataset[0].is_stuff.tolist() == [False, False, True, True]
    assert dataset[0].rois.matches.tolist() == [1]
    assert dataset.summary.problems == {"crowd": 1, "stuff_other": 1}


def test_results_replace_the_annotations_of_their_images_file(build, save):
    mask = object_mask([[1, 1, 9, 1, 9, 7]], 30, 20)
    results = [
        {"image_id": 2, "category_id": 7, "segmentation": compressed_rle(mask), "score": score}
        for score in (0.2, 0.7)
    ]
    files = [save(results), CASES / "clean.json"]
    assert build(files).summary.objects == 2
    dataset = build(files, {"objects.min_score": 0.7})
    assert [len(sample.labels) for sample in dataset] == [0, 1, 0]
    assert_array_equal(dataset[1].masks, [mask])
    assert dataset.category_ids[dataset[1].labels[0]] == 7
    counts = {"box_from_geometry": 1, "low_score": 1, "replaced_by_results": 4}
    assert dataset.summary.problems == counts
    with pytest.raises(InputError, match=r"annotations\[2\]: its image_id 9 is not among"):
        build([save([*results, results[0] | {"image_id": 9}]), CASES / "clean.json"])


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_real_results(build, save, real_data, kind):
    folder = real_data / "formats" / "results"
    masks = json.loads((folder / "instances_val2014_fakesegm100_results.json").read_bytes())
    sizes = {entry["image_id"]: entry["segmentation"]["size"] for entry in masks}
    images = [{"id": key, "height": h, "width": w} for key, (h, w) in sizes.items()]
    files = [save({"images": images}), folder / f"instances_val2014_fake{kind}100_results.json"]
    dataset = build(files, {"objects.min_score": 0.5})
    assert dataset.summary.objects == sum(entry["score"] >= 0.5 for entry in masks)
    assert ("has no masks" in str(dataset.summary)) == (kind == "bbox")


def test_sa1b(build, tmp_path):
    masks = np.random.default_rng(0).random((3, 4, 5, 9)) < 0.5
    for number, own in enumerate(masks):
        image = {"image_id": number, "height": 5, "width": 9, "file_name": f"sa_{number}.jpg"}
        entries = [{"id": 0, "segmentation": compressed_rle(mask)} for mask in own]
        (tmp_path / f"sa_{number}.json").write_text(
            json.dumps({"image": image, "annotations": entries})
        )
    dataset = build(tmp_path)
    assert_array_equal([sample.masks for sample in dataset], masks)
    assert (dataset.classes, dataset.image_ids) == (["background", "object"], [0, 1, 2])
    assert_array_equal(build(tmp_path / "sa_1.json")[0].masks, masks[1])


def voc_xml(*objects, size="<size><width>8</width><height>6</height></size>"):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    texts = [
        f"<object><name>{name}</name><part><name>head</name></part><difficult>{hard}</difficult>"
        f"<bndbox>{corners.format(*box)}</bndbox></object>"
        for name, hard, box in objects
    ]
    return f"<annotation>{size}{''.join(texts)}</annotation>"


@pytest.fixture
def voc(tmp_path):
    root = tmp_path / "VOC"
    for folder in ("Annotations", "SegmentationObject", "ImageSets/Main"):
        (root / folder).mkdir(parents=True)
    objects = ("tvmonitor", 1, (1, 1, 3, 2)), ("cat", 0, (5, 3, 8, 6))
    (root / "Annotations" / "000001.xml").write_text(voc_xml(*objects))
    (root / "Annotations" / "000002.xml").write_text(voc_xml(objects[1]))
    indices = np.zeros((6, 8), np.uint8)
    indices[:2, :3], indices[2:, 4:], indices[:, 3] = 1, 2, 255
    picture = Image.fromarray(indices)
    picture.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0] + [9] * 756 + [224, 224, 192])
    picture.save(root / "SegmentationObject" / "000001.png")
    return root, picture


@pytest.mark.parametrize("mode", ["P", "RGB"])
def test_voc(build, voc, mode):
    root, picture = voc
    picture.convert(mode).save(root / "SegmentationObject" / "000001.png")
    dataset = build(root)
    masked, boxed = dataset
    assert (dataset.num_classes, dataset.classes[8], dataset.classes[20]) == (
        21,
        "cat",
        "tvmonitor",
    )
    assert (masked.image_id, masked.file_name) == ("000001", "000001.jpg")
    assert masked.boxes.tolist() == [[0, 0, 3, 2], [4, 2, 8, 6]]
    assert masked.is_difficult.tolist() == [True, False]
    indices = np.asarray(picture)
    assert_array_equal(masked.instance[..., 0], indices)
    assert_array_equal(masked.semantic[..., 0], np.array([0, 20, 8, 255])[indices.clip(0, 3)])
    assert_array_equal(masked.masks, [indices == 1, indices == 2])
    assert (boxed.has_mask.tolist(), dataset.summary.problems) == ([False], {"no_mask": 1})
    assert dataset.problems[0].place == f"{root}/Annotations/000002.xml: object 1"


@pytest.mark.parametrize("overlap", ["smallest", "last", "highest-label", "ignore"])
def test_void_stays_with_its_image(build, voc, overlap):
    root, picture = voc
    shutil.copy(root / "Annotations" / "000001.xml", root / "Annotations" / "000002.xml")
    picture.save(root / "SegmentationObject" / "000002.png")
    archive = shutil.make_archive(root.parent / "voc", "zip", root)
    dataset = build(f"{archive}/Annotations/", {"masks.overlap": overlap})
    assert dataset.image_ids == ["000001", "000002"]
    for sample in dataset:
        assert_array_equal(sample.instance[..., 0], np.asarray(picture))


def test_voc_files_are_never_one_image(build, tmp_path):
    for name in ("cat/1", "dog/1", "dog/2"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        text = voc_xml((name[:3], 0, (1, 1, 2, 2))).replace(
            "<size>", "<filename>a.png</filename><size>"
        )
        (tmp_path / f"{name}.xml").write_text(text)
    found = [(sample.file_name, *sample.labels) for sample in build(tmp_path)]
    assert found == [("1.png", 8), ("1.png", 12), ("2.png", 12)]


def test_results_in_shards_for_voc(build, voc, save):
    entry = {"image_id": "000002", "bbox": [1, 1, 2, 2]}
    shards = [[entry | {"category_id": 12}], [], [entry | {"category_id": "cat"}]]
    dataset = build([voc[0], *map(save, shards)])
    assert [sample.labels.tolist() for sample in dataset] == [[], [12, 8]]


def test_results_in_shards_without_categories(build, save):
    images = save({"images": [{"id": 1, "height": 5, "width": 5}]})
    shards = [[{"image_id": 1, "category_id": own, "bbox": [1, 1, 2, 2]}] for own in (10, 3)]
    assert build([images, *map(save, shards)]).classes == ["background", "3", "10"]


def test_stray_results_do_not_replace_a_folders_annotations(build, save, tmp_path):
    save(clean())
    save([{"image_id": 2, "category_id": 7, "bbox": [1, 1, 2, 2]}])
    with pytest.raises(InputError, match="found beside annotations"):
        build(tmp_path)


def test_real_voc(build, real_data):
    root = real_data / "formats" / "voc" / "with_masks"
    classes = np.asarray(Image.open(root / "SegmentationClass" / "2007_000063.png"))
    assert_array_equal(build(root).by_id("2007_000063").semantic[..., 0], classes)


def test_voc_splits_must_be_chosen(build, voc):
    root, _ = voc
    (root / "ImageSets" / "Main" / "train.txt").write_text("000001\n")
    (root / "ImageSets" / "Main" / "val.txt").write_bytes(b"\xef\xbb\xbf000002 -1\r\n\r\n")
    for folder in (root, root / "Annotations"):
        with pytest.raises(InputError, match=r"several splits.*train \(.*val \(.*--subset"):
            build(folder)
    dataset = build(root, subset=root / "ImageSets" / "Main" / "val.txt")
    assert (dataset.image_ids, dataset.num_classes) == (["000002"], 21)
    assert "1 image not in the subset" in str(dataset.summary)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-8859-1"])
def test_voc_of_other_classes_and_encodings(build, tmp_path, encoding):
    text = voc_xml(("zèbre", 0, (1, 1, 2, 2.5)), ("ape", "", (1, 1, 2, 2)))
    path = tmp_path / "a.xml"
    path.write_text(f'<?xml version="1.0" encoding="{encoding}"?>{text}', encoding)
    assert build(path).classes == ["background", "ape", "zèbre"]


def test_a_voc_box_that_is_no_number(build, tmp_path):
    (tmp_path / "a.xml").write_text(voc_xml(("cat", 0, (1, 1, 2, 2)), ("cat", 0, (1, "x", 2, 2))))
    with pytest.raises(InputError, match=r"a\.xml: object 2: its bbox has 'x'"):
        build(tmp_path / "a.xml")


def test_xml_entities_are_bounded_and_stay_within_the_file(build, tmp_path):
    doubling = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    (tmp_path / "name.txt").write_text("cat")
    for entities in (f'<!ENTITY e0 "cat">{doubling}', f'<!ENTITY e9 SYSTEM "{tmp_path}/name.txt">'):
        text = f"<!DOCTYPE annotation [{entities}]>{voc_xml(('&e9;', 0, (1, 1, 2, 2)))}"
        (tmp_path / "a.xml").write_text(text)
        with pytest.raises(InputError, match="not valid XML"):
            build(tmp_path / "a.xml")


@pytest.mark.parametrize("invalid", ["stop", "skip"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [(Path.unlink, "no such file"), (lambda png: png.write_bytes(b"new"), "has changed")],
)
def test_a_png_that_changes_during_a_run_stops_it_and_loses_nothing(
    panoptic, build, client, tmp_path, monkeypatch, spoil, message, invalid
):
    (path, png, _), store = panoptic, tmp_path / "out"
    content, config = png.read_bytes(), {"objects.invalid": invalid, "store.partition_size": 1}

    def run_and_spoil_after(owner, step, **options):
        original = getattr(owner, step)

        def then_spoil(*arguments):
            result = original(*arguments)
            spoil(png)
            return result

        with monkeypatch.context() as patch:
            patch.setattr(owner, step, then_spoil)
            with pytest.raises(InputError, match=rf"1\.png.*{message}.* continues"):
                workflow.run(path, store, config=config, client=client, **options)
        png.write_bytes(content)

    run_and_spoil_after(StoreWriter, "claim")
    with pytest.raises(StoreError, match="unfinished"):
        workflow.open(store)
    workflow.run(path, store, config=config, client=client)
    assert_same_values(store, build(path, config).path)
    run_and_spoil_after(Plan, "job", overwrite=True)
    assert_same_values(store, build(path, config).path)


def test_workers_that_cannot_read_the_input_are_sent_it(build, voc, panoptic, monkeypatch):
    monkeypatch.setattr("workflow.tasks.inputs.CUTTING", Cutting(files_a_task=1))
    expected = build(given := [voc[0], panoptic[0]])

    def send(batch, original=workflow.tasks.plan.with_attachments_read):
        sent = original(batch)
        shutil.rmtree(voc[0])
        panoptic[1].unlink()
        return sent

    monkeypatch.setattr("workflow.tasks.input_workers.InputWorkers.can_read", False)
    monkeypatch.setattr("workflow.tasks.plan.with_attachments_read", send)
    assert_same_values(build(given).path, expected.path)


def test_a_late_worker_that_cannot_read_the_input_is_sent_it(build, voc, panoptic, monkeypatch):
    monkeypatch.setattr("workflow.tasks.inputs.CUTTING", Cutting(files_a_task=1))
    expected = build(given := [voc[0], panoptic[0]])

    def blind_on_workers(file, original=InputFile.read):
        if "Dask" in threading.current_thread().name and file.content is None:
            raise ReadError("no such file")
        return original(file)

    monkeypatch.setattr(InputFile, "read", blind_on_workers)
    assert_same_values(build(given).path, expected.path)
