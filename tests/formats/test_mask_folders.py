"""Folders of masks, against the arrays that were saved."""

import io
import random
import shutil
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

import workflow
from workflow import InputError, StoreError

SEMANTIC, INSTANCE = {"format": "semantic-masks"}, {"format": "instance-masks"}
CLASSES = np.zeros((30, 44), np.uint8)
CLASSES[2:20, 3:15], CLASSES[10:, 20:41], CLASSES[:, 43] = 1, 3, 3
COLOURS = np.array([[0, 0, 0], [250, 0, 9], [7, 7, 90], [0, 128, 0]], np.uint8)
IMAGE = np.full((*CLASSES.shape, 3), 99, np.uint8)
_ROWS, _COLUMNS = np.ogrid[:90, :120]
DISC = 255 * (np.hypot(_ROWS - 40, _COLUMNS - 60) < 30).astype(np.uint8)


def write(root, files):
    for name, value in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(value, str | bytes):
            path.write_bytes(value.encode() if isinstance(value, str) else value)
        elif name.endswith(".tif"):
            tifffile.imwrite(path, value)
        else:
            (Image.fromarray(value) if isinstance(value, np.ndarray) else value).save(path)
    return root


def with_palette(indices, colours=COLOURS):
    picture = Image.fromarray(indices)
    picture.putpalette(np.resize(colours, 768).tobytes())
    return picture


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("a.png", np.asarray),
        ("a.PNG", with_palette),
        ("a.png", lambda mask: mask.astype(np.uint16)),
        ("a.png", lambda mask: np.dstack([mask] * 3)),
        ("a.png", lambda mask: Image.fromarray(mask).convert("RGBA")),
        ("a.tif", lambda mask: mask.astype(np.float32)),
    ],
)
def test_values_are_labels(build, tmp_path, name, convert):
    mask = CLASSES.copy()
    mask[25:, :5] = 255
    root = write(tmp_path / "set", {f"masks/{name}": convert(mask), "images/a.jpg": IMAGE})
    for given in (root, root / "masks"):
        dataset = build(given, **SEMANTIC)
        [sample] = dataset
        assert_array_equal(sample.semantic[..., 0], mask)
        assert sample.boxes.tolist() == [[3, 2, 15, 20], [20, 0, 44, 30]]
        assert (sample.file_name, sample.image.shape) == ("a.jpg", IMAGE.shape)
        assert (dataset.classes, dataset.problems) == (["background", "1", "2", "3"], [])
    dataset = build(root, {"masks.unlabelled": "ignore"}, **SEMANTIC)
    assert_array_equal(dataset[0].semantic[..., 0], mask)


def test_deep_values(build, tmp_path):
    mask = np.array([0, 255, 0, 700], np.uint16)[CLASSES]
    mask[0, 0] = 65535
    assert_array_equal(
        build(write(tmp_path, {"a.png": mask}), **SEMANTIC)[0].semantic[..., 0], mask
    )


@pytest.mark.parametrize(
    "convert",
    [np.asarray, lambda mask: mask > 0, lambda mask: np.dstack([0 * mask] * 3 + [mask])],
)
def test_black_and_white_are_one_class(build, tmp_path, convert):
    files = {f"set/{number}.png": 0 * DISC for number in range(40)} | {"set/z.png": convert(DISC)}
    dataset = build(write(tmp_path, files) / "set", **SEMANTIC)
    assert_array_equal(dataset.by_id("z").semantic[..., 0], DISC // 255)
    assert (dataset.num_classes, dataset[0].semantic.any()) == (2, False)


def two_values(first, second):
    return np.uint8([0, first, 0, second])[CLASSES]


@pytest.mark.parametrize("count", [4, 70])
@pytest.mark.parametrize(
    ("usual", "odd"), [(255, (1, 1)), (255, (1, 255)), (255, (254, 255)), (1, (255, 255))]
)
def test_white_that_could_be_a_class_or_void(build, tmp_path, count, usual, odd):
    files = {f"{number}.png": two_values(usual, usual) for number in range(count)}
    root = write(tmp_path / "set", files | {"odd.png": two_values(*odd)})
    with pytest.raises(InputError, match=r"odd\.png: .*255.* could be a class or void"):
        build(root, **SEMANTIC)
    if 254 not in odd:
        write(root, {"class_names.txt": "background\ncat\nvoid"})
        assert_array_equal(build(root, **SEMANTIC).by_id("odd").semantic[..., 0], two_values(*odd))


def test_a_rare_class_over_255_does_not_leave_255_void(build, tmp_path):
    files = {f"{number:03}.png": two_values(3, 255).astype(np.uint16) for number in range(200)}
    files["101.png"] = files["101.png"] * 100
    with pytest.raises(InputError, match=r"101\.png: it has the value 300.* a class or void"):
        build(root := write(tmp_path / "set", files), **SEMANTIC)
    files["101.png"] = files["101.png"].clip(0, 300)
    names = "\n".join(["background", *(f"class {number}" for number in range(1, 301))])
    dataset = build(write(root, files | {"class_names.txt": names}), **SEMANTIC)
    assert (dataset[0].labels.tolist(), dataset.by_id("101").labels.tolist()) == ([3, 255], [300])


def test_a_nearly_white_value_in_every_mask(build, tmp_path):
    with pytest.raises(InputError, match=r"a\.png: it has the value 254"):
        build(write(tmp_path, {"a.png": two_values(254, 255)}), **SEMANTIC)


def test_white_is_void_where_it_mostly_lies_beside_a_class(build, tmp_path):
    masks = {"a.png": two_values(1, 255), "b.png": two_values(255, 1), "c.png": two_values(0, 255)}
    for sample in build(write(tmp_path / "set", masks), **SEMANTIC):
        assert_array_equal(sample.semantic[..., 0], masks[sample.file_name])


LABELMAP = "# label:color_rgb:parts:actions\r\ncat:250,0,9::\r\nfox:7,7,90::\r\n"
LISTS = {
    "labelmap.txt": f"\ufeff{LABELMAP}background:0,0,0::\r\n\r\nbig dog:0,128,0::\r\n",
    "class_dict.csv": "id;B;G;R;name\n1; 9; 0; 250;cat\n2;90;7;7;fox;\n3;0;128;0;big dog\n",
}


@pytest.mark.parametrize("name", LISTS)
@pytest.mark.parametrize("mask", [COLOURS[CLASSES], with_palette(3 - CLASSES, COLOURS[::-1])])
def test_colours_are_named_by_a_list(build, tmp_path, name, mask):
    dataset = build(write(tmp_path / "set", {name: LISTS[name], "masks/a.png": mask}), **SEMANTIC)
    assert dataset.classes == ["background", "cat", "fox", "big dog"]
    assert_array_equal(dataset[0].semantic[..., 0], CLASSES)


@pytest.mark.parametrize("first", ["_background_\n", ""])
def test_indices_are_named_by_a_list(build, tmp_path, first):
    files = {"class_names.txt": f"{first}cat\nfox\ndog", "masks/a.png": CLASSES}
    dataset = build(write(tmp_path / "set", files), **SEMANTIC)
    assert dataset.classes == ["background", "cat", "fox", "dog"]
    assert_array_equal(dataset[0].semantic[..., 0], CLASSES)


@pytest.mark.parametrize(
    ("name", "ids"),
    [("a.png", np.uint8([0, 255, 9])), ("a.png", np.uint16([0, 65535, 300])),
     ("a.tif", np.uint32([0, 2**32 - 1, 2**24]))],
)  # fmt: skip
def test_instances(build, tmp_path, name, ids):
    mask = np.random.default_rng(0).choice(ids, (9, 13))
    [sample] = build(write(tmp_path / "set", {name: mask}), **INSTANCE)
    assert sample.annotation_ids == sorted(ids[1:].tolist())
    assert_array_equal(sample.masks, [mask == each for each in sample.annotation_ids])
    assert (sample.class_names, len(sample.rois.boxes)) == (["object"] * 2, 2)


def test_instances_as_colours_and_with_void(build, tmp_path):
    voided = np.where(CLASSES == 3, 255, CLASSES).astype(np.uint8)
    files = {"a.png": COLOURS[CLASSES], "b.png": with_palette(voided)}
    coloured, indexed = build(write(tmp_path / "set", files), **INSTANCE)
    assert_array_equal(coloured.masks, [CLASSES == 3, CLASSES == 1])
    assert_array_equal(indexed.instance[..., 0], voided)


@pytest.mark.parametrize(
    ("files", "given", "due"),
    [
        (["a.jpg", "a_mask.png", "a_1.jpg", "a_1_mask.png"], "", ["a_1.jpg", "a.jpg"]),
        (["img/x/0.jpg", "img/y/0.jpg", "gt/x/0.png", "gt/y/0.png"], "", ["x/0.jpg", "y/0.jpg"]),
        (["my_masks/photos/a.png", "my_masks/labels/a.png"], "", ["a.png"]),
        (["Images/A.JPG", "Masks/a.png", "__MACOSX/Masks/a.png"], "", ["A.JPG"]),
        (["JPEGImages/a.jpg", "SegmentationClass/a.png", "SegmentationObject/a.png"], "",
         ["a.jpg"]),
        (
            ["leftImg8bit/val/ulm/u_1_leftImg8bit.png", "gtFine/val/ulm/u_1_gtFine_labelIds.png",
             "gtFine/val/ulm/u_1_gtFine_color.png"],
            "gtFine/val/*/*_labelIds.png",
            ["u_1_leftImg8bit.png"],
        ),
    ],
)  # fmt: skip
def test_pairing(build, tmp_path, files, given, due):
    root = write(tmp_path / "set", dict.fromkeys(files, CLASSES))
    for place in (
        root,
        shutil.make_archive(root, "zip", root),
        shutil.make_archive(root, "tar", root),
    ):
        dataset = build(f"{place}/{given}", **SEMANTIC)
        assert dataset.file_names == due
        assert dataset[0].image.shape == IMAGE.shape


def test_splits_and_files_without_a_partner(build, tmp_path):
    names = ["train/a", "val/a", "val/b", "val/c"]
    files = {f"masks/{name}.png": CLASSES * ("val" in name) for name in names}
    files |= {f"images/{name}.jpg": IMAGE for name in [*names[:3], "val/d"]}
    root = write(tmp_path / "set", files)
    with pytest.raises(InputError, match=r"several splits.*--split"):
        build(root, **SEMANTIC)
    for options in {}, {"images": root / "images"}:
        dataset = build(root, split="val", **SEMANTIC, **options)
        assert [name[-5:] for name in dataset.file_names] == ["a.jpg", "b.jpg"]
        assert_array_equal(dataset[0].semantic[..., 0], CLASSES)
        assert dataset.summary.problems == {"no_image": 1, "no_mask_file": 1}


def test_the_kind_is_never_guessed(build, tmp_path, client):
    root = write(tmp_path / "set", {"masks/a.png": CLASSES})
    for given in (root, root / "masks" / "a.png"):
        with pytest.raises(InputError, match=r"semantic-masks.*instance-masks"):
            build(given)
    store = build(root, **SEMANTIC).path
    with pytest.raises(StoreError, match="other input files"):
        workflow.run(root, store, client=client, **INSTANCE)


def as_jpeg(mask):
    Image.fromarray(mask).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def png_of_size(side):
    def chunk(text):
        return struct.pack(">I", len(text) - 4) + text + struct.pack(">I", zlib.crc32(text))

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(bytes(99)))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.jpg": DISC}, "this is a JPEG, whose lossy"),
        ({"a.png": as_jpeg(DISC)}, "this is a JPEG"),
        ({"a.png": Image.open(io.BytesIO(as_jpeg(DISC))).copy()}, "saved as a JPEG"),
        ({"a.png": Image.fromarray(DISC).resize((60, 45), Image.BILINEAR)}, "resized smoothly"),
        ({"a.png": Image.fromarray(DISC).resize((200, 150), Image.BICUBIC)}, "resized smoothly"),
        ({"a.png": COLOURS[CLASSES]}, "colours, and nothing says.*labelmap.txt"),
        ({"a.png": COLOURS[CLASSES], "../labelmap.txt": LABELMAP}, "colour 0, 128, 0 is not in"),
        ({"a.png": CLASSES, "../classes.txt": "background\ncat"}, "value 3, but only 2 classes"),
        ({"a.png": CLASSES, "../labelmap.txt": "cat:1,2::"}, "line 1 is not a class's name"),
        ({"a.png": DISC, "../classes.txt": "cat\ndog"}, "0 could be background, or 'cat'"),
        ({"a.png": CLASSES, "../class_dict.csv": "a,1,2,3\nb, 1, 2, 3"}, "the same colour"),
        ({"a.tif": CLASSES / 4}, "not whole numbers"),
        ({"a.tif": np.stack([CLASSES] * 5)}, "a stack of planes"),
        ({"a.tif": CLASSES * np.uint32(70000)}, "instance-masks"),
        ({"a.png": png_of_size(70000)}, "the limits are"),
        ({"a.png": png_of_size(30000)}, "too short to hold"),
        ({"a.png": DISC, "../images/a.jpg": IMAGE}, "90 x 120, but its image 'a.jpg' is 30 x 44"),
        ({"a.png": DISC, "../images/b.jpg": IMAGE}, "1 of its 1 mask has no image"),
        ({"a_x.png": DISC, "a_y.png": DISC, "../images/a.jpg": IMAGE}, "both masks of 'a.jpg'"),
    ],
    ids=range(19),
)
def test_refusals(build, tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        build(write(tmp_path / "set" / "masks", files), **SEMANTIC)


def test_thin_and_noisy_masks_are_not_taken_for_smoothed_ones(build, tmp_path):
    noise = np.random.default_rng(0).integers(0, 40, (30, 44), np.uint8)
    ringed = DISC // 255 + np.roll(DISC, 1, axis=0) // 255
    points = np.zeros((90, 120), np.uint8)
    points[::9, ::9] = np.arange(140).reshape(10, 14)
    masks = {"a.png": noise, "b.png": ringed, "c.png": points}
    for sample in build(write(tmp_path / "set", masks), **SEMANTIC):
        assert_array_equal(sample.semantic[..., 0], masks[sample.file_name])


def test_mutated_files_give_only_our_error(build, tmp_path):
    rng, read = random.Random(0), 0
    files = {"a.png": with_palette(CLASSES), "a.tif": CLASSES.astype(np.uint16)}
    for number in range(50):
        name = rng.choice(list(files))
        root = write(
            tmp_path / str(number), {name: files[name], "labelmap.txt": LISTS["labelmap.txt"]}
        )
        content = bytearray((path := root / rng.choice([name, name, "labelmap.txt"])).read_bytes())
        for _ in range(rng.randrange(3)):
            content[rng.randrange(min(len(content), 260))] = rng.randrange(256)
        path.write_bytes(content)
        with suppress(InputError):
            build(root, progress=False, **rng.choice([SEMANTIC, INSTANCE]))
            read += 1
    assert 5 < read < 45


def test_check(tmp_path):
    root = write(tmp_path, {"a.png": CLASSES, "b.png": as_jpeg(DISC), "c.png": b""})
    report = workflow.check(root, **INSTANCE)
    assert (report.images, report.objects, len(report.errors)) == (1, 2, 2)


def test_real_masks(build, real_data):
    root = real_data / "formats" / "masks"
    dataset = build(root / "labelme_converted", **SEMANTIC)
    assert (len(dataset), dataset.classes[15]) == (3, "person")
    for sample in dataset:
        due = Image.open(root / "labelme_converted" / "SegmentationClass" / sample.file_name)
        assert_array_equal(sample.semantic[..., 0], due)
    [sample], due = (
        build(root / "nuclei", **INSTANCE),
        tifffile.imread(root / "nuclei/masks/nuclei.tif"),
    )
    assert_array_equal(sample.masks, [due == each for each in np.unique(due)[1:]])
    assert sample.image.shape == (256, 256, 3)


def test_the_lists_of_sub_folders(build, tmp_path):
    names, files = "background\ncat\nfox\ndog", {}
    for part in "ab":
        files |= {f"{part}/masks/{part}.png": CLASSES, f"{part}/images/{part}.jpg": IMAGE}
    root = write(tmp_path / "set", files | {"a/classes.TXT": names})
    with pytest.raises(InputError, match=r"b/masks: it has no list of classes.*a/classes\.TXT"):
        build(root, **SEMANTIC)
    write(root, {"b/classes.txt": f"{names}\r\n"})
    for given in root, root / "a" / "masks":
        assert build(given, **SEMANTIC)[-1].class_names == ["cat", "dog"]
    write(root, {"b/classes.txt": "background\nfox\ndog\ncat"})
    with pytest.raises(InputError, match=r"a/classes\.TXT and .*b/classes\.txt .*Name each folder"):
        build(root, **SEMANTIC)
    dataset = build([root / "a", root / "b"], **SEMANTIC)
    assert [each.class_names for each in dataset] == [["cat", "dog"], ["fox", "cat"]]


@pytest.mark.parametrize(
    ("lines", "mask", "due", "classes"),
    [
        ("0, background\n3, big dog\n1, cat", CLASSES, CLASSES, ["cat", "2", "big dog"]),
        ("0, background\n255, cat", two_values(255, 0), two_values(1, 0), ["cat"]),
        ("1, cat\n255, void", two_values(1, 255), two_values(1, 255), ["cat"]),
    ],
)
def test_roboflows_list(build, tmp_path, lines, mask, due, classes):
    files = {"a_jpg.rf.1f.jpg": IMAGE, "a_jpg.rf.1f_mask.png": mask}
    root = write(tmp_path / "set/train", files | {"_classes.csv": f"Pixel Value, Class\n{lines}"})
    dataset = build(root.parent, **SEMANTIC)
    assert dataset.classes == ["background", *classes]
    assert_array_equal(dataset[0].semantic[..., 0], due)
    write(root, {"_classes.csv": "Pixel Value, Class\n1, cat\n1, dog"})
    with pytest.raises(InputError, match=r"_classes\.csv: line 3 is not a pixel value of its own"):
        build(root, **SEMANTIC)


@pytest.mark.parametrize("format", [SEMANTIC, INSTANCE])
def test_an_image_is_not_taken_for_a_mask(build, tmp_path, format):
    noisy = np.random.default_rng(0).poisson(DISC + 100.0).astype(np.uint16)
    with pytest.raises(InputError, match=r"a\.tif: this looks like an image"):
        build(write(tmp_path / "set", {"a.tif": noisy, "a_nuclei.tif": DISC}), **format)


def test_a_thresholded_mask_is_not_taken_for_one_object(build, tmp_path):
    cells = write(tmp_path / "cells", {"a.png": np.tile(DISC, (3, 4))})
    with pytest.raises(InputError, match="its 12 separate regions have one value"):
        build(cells, **INSTANCE)
    assert len(build(cells, {"objects.unusual": "allow"}, **INSTANCE)[0].labels) == 1
    specked = DISC.copy()
    specked[2, ::4] = 255
    assert len(build(write(tmp_path / "one", {"a.png": specked}), **INSTANCE)[0].labels) == 1


@pytest.mark.parametrize("name", ["s_masks.ome.tif", "s_masks.tif", "masks/s.tif"])
def test_ome_is_no_part_of_a_name(build, tmp_path, name):
    image = "images/s.ome.tif" if "/" in name else "s.ome.tif"
    [sample] = build(write(tmp_path / "set", {image: IMAGE, name: CLASSES}), **INSTANCE)
    assert (sample.file_name, sample.annotation_ids) == ("s.ome.tif", [1, 3])
    assert_array_equal(sample.image, IMAGE)
