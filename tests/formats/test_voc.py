"""VOC as other tools write it. tests/cases/folders has a small case of each kind."""

import hashlib
import random
import re
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import CASES, object_mask
from PIL import Image

import workflow
from workflow import InputError
from workflow.formats.source import Source
from workflow.formats.voc.voc_xml import Voc
from workflow.io.files import InputFile
from workflow.store.writer import StoreWriter

SIZE = 30, 40
CAT, DOG, BIRD = (2, 3, 12, 13), (20, 10, 36, 26), (4, 18, 14, 28)
VOC_PALETTE = Image.open(CASES / "folders/voc_plain/SegmentationObject/a.png").getpalette()[:12]
COLOURS = {"background": (0, 0, 0), "cat": (9, 200, 7), "dog": (250, 1, 1), "bird": (0, 0, 99)}


def entry(name, box=None, rest=""):
    corners = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    corners = corners.format(box[0] + 1, box[1] + 1, *box[2:]) if box else ""
    return f"<object><name>{name}</name>{corners}{rest}</object>"


def painted(*layers):
    """layers: each a value and a box."""
    pixels = np.zeros(SIZE, np.uint8)
    for value, (x1, y1, x2, y2) in layers:
        pixels[y1:y2, x1:x2] = value
    return pixels


class Folder:
    def __init__(self, root):
        self.root, self.annotations = root, root / "Annotations"

    def path(self, name):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / name

    def xml(self, *entries, name="a", filename="a.jpg"):
        size = "<size><width>40</width><height>30</height></size>"
        text = f"<annotation><filename>{filename}</filename>{size}{''.join(entries)}</annotation>"
        self.path(f"Annotations/{name}.xml").write_text(text)

    def png(self, folder, pixels, palette=None, mode="P"):
        picture = Image.fromarray(pixels)
        if mode != "L":
            colours = palette or VOC_PALETTE
            picture.putpalette([*colours, *[9] * (765 - len(colours)), 224, 224, 192])
        picture.convert(mode).save(self.path(f"Segmentation{folder}/a.png"))

    def classes(self, pixels, mode="P"):
        """pixels: indices into COLOURS."""
        self.png("Class", pixels, [part for colour in COLOURS.values() for part in colour], mode)
        lines = [f"{name}:{r},{g},{b}::\r\n" for name, (r, g, b) in COLOURS.items()]
        self.path("labelmap.txt").write_text("".join(lines), "utf-8-sig")

    def image(self, name, grey):
        Image.new("L", SIZE[::-1], grey).save(self.path(f"JPEGImages/{name}"))


@pytest.fixture
def voc(tmp_path):
    return Folder(tmp_path / "VOC")


def objects_of(dataset):
    """Each object's class and mask; None if it has none."""
    [sample] = dataset
    return [
        (dataset.classes[label], mask.tobytes() if has_mask else None)
        for label, mask, has_mask in zip(sample.labels, sample.masks, sample.has_mask, strict=True)
    ]


def mask_of(*boxes):
    return painted(*((1, box) for box in boxes)).tobytes()


@pytest.mark.parametrize("below", ["", "day/"])
@pytest.mark.parametrize("kind", ["Object", "Class"])
def test_a_mask_without_an_xml_file_is_reported(voc, build, kind, below):
    voc.xml(entry("bicycle", CAT), name=f"{below}a")
    for name in "a.png", "b.PNG", "._b.png", *["../night/c.png"] * bool(below):
        path = voc.path(f"Segmentation{kind}/{below}{name}")
        Image.fromarray(painted((1 if kind == "Object" else 2, CAT))).save(path, "PNG")
    for given in voc.root, voc.annotations / below:
        dataset = build(given)
        [problem] = dataset.problems
        assert problem.place == f"{voc.root}/Segmentation{kind}/{below}b.PNG"
        assert "1 file of VOC masks without an XML file" in str(dataset.summary)
        assert objects_of(dataset) == [("bicycle", mask_of(CAT))]
    assert not build(voc.annotations / f"{below}a.xml").problems
    assert not build(voc.root, subset=["a"]).problems


@pytest.mark.parametrize("seed", range(12))
def test_instances_in_any_order(voc, build, seed):
    chance = random.Random(seed)
    corners = [(chance.randrange(25), chance.randrange(15)) for _ in range(3)]
    boxes = [(x, y, x + 15 - 4 * k, y + 15 - 4 * k) for k, (x, y) in enumerate(corners)]
    numbers, names = chance.sample([1, 2, 3], 3), ["cat", "dog", "bird"]
    voc.xml(*map(entry, names, boxes))
    pixels = painted(*zip(numbers, boxes, strict=True))
    voc.png("Object", pixels, mode=chance.choice(["P", "RGB", "L"]))
    expected = [(name, (pixels == k).tobytes()) for name, k in zip(names, numbers, strict=True)]
    assert objects_of(build(voc.annotations, {"objects.unusual": "allow"})) == expected


def test_a_hidden_object_keeps_its_own_number(voc, build):
    voc.xml(entry("sofa", (0, 0, 40, 30)), entry("person", (5, 0, 40, 30)))
    voc.png("Object", pixels := painted((2, (6, 0, 40, 30)), (1, (30, 20, 36, 28))))
    expected = [("sofa", (pixels == 1).tobytes()), ("person", (pixels == 2).tobytes())]
    assert objects_of(build(voc.annotations)) == expected


@pytest.mark.parametrize("has_colour_map", [False, True])
def test_the_class_mask_tells_objects_of_one_box_apart(voc, build, has_colour_map):
    def crossed(one, other):
        parts = [(one, (0, 0, 20, 20)), (other, (0, 10, 10, 20)), (other, (10, 0, 20, 10))]
        return painted(*parts)

    voc.xml(entry("cat", (0, 0, 20, 20)), entry("dog", (0, 0, 20, 20)))
    voc.png("Object", pixels := crossed(2, 1))
    voc.classes(crossed(1, 2)) if has_colour_map else voc.png("Class", crossed(8, 12))
    expected = [("cat", (pixels == 2).tobytes()), ("dog", (pixels == 1).tobytes())]
    assert objects_of(build(voc.annotations)) == expected


@pytest.mark.parametrize("mode", ["P", "RGB", "L"])
def test_masks_that_have_no_object_in_the_xml(voc, build, mode):
    """CVAT lists only boxes there. The dog's mask fills the box of something else."""
    voc.xml(entry("bird", DOG), entry("cat", CAT))
    voc.png("Object", painted((1, DOG), (2, BIRD), (3, CAT)))
    with pytest.raises(InputError, match=r"instance 2 of .*a\.png lies in the box of no <object>"):
        build(voc.annotations)
    voc.classes(painted((2, DOG), (3, BIRD), (1, CAT)), mode)
    assert objects_of(build(voc.annotations)) == [
        ("bird", None),
        ("cat", mask_of(CAT)),
        ("dog", mask_of(DOG)),
        ("bird", mask_of(BIRD)),
    ]


@pytest.mark.parametrize("mode", ["P", "RGB", "L"])
def test_class_masks_alone(voc, build, mode):
    voc.xml(entry("cat", CAT), entry("dog", DOG), entry("cat", BIRD))
    layers = (1, CAT), (2, DOG), (1, BIRD), (3, (30, 0, 40, 5)), (255, (0, 0, 40, 1))
    voc.classes(pixels := painted(*layers), mode)
    dataset = build(voc.annotations)
    labels = np.full(256, 255)
    labels[:4] = list(map(dataset.classes.index, COLOURS))
    assert_array_equal(dataset[0].semantic[..., 0], labels[pixels])
    assert objects_of(dataset)[:4] == [
        ("cat", None),
        ("dog", mask_of(DOG)),
        ("cat", None),
        ("cat", mask_of(CAT, BIRD)),
    ]
    assert dataset[0].is_crowd.tolist() == [False, False, False, True, False]


def test_class_masks_are_never_named_by_a_guess(voc, build):
    voc.xml(entry("cat", CAT), entry("dog", DOG))
    voc.png("Class", pixels := painted((8, CAT), (12, DOG)))
    assert_array_equal(build(voc.annotations)[0].semantic[..., 0], pixels)
    voc.png("Class", painted((1, CAT), (2, DOG)))
    with pytest.raises(InputError, match=r"a\.png has pixels of a class .* no labelmap\.txt"):
        build(voc.annotations)
    voc.classes(painted((1, CAT), (7, DOG)))
    with pytest.raises(InputError, match=r"labelmap\.txt does not list"):
        build(voc.annotations)


def test_instance_masks_that_cannot_be_right(voc, build):
    voc.xml(entry("cat", CAT))
    voc.png("Object", painted((1, CAT)), mode="RGB")
    picture = Image.open(path := voc.path("SegmentationObject/a.png"))
    for spoilt, cause in [
        (picture.resize((80, 60)), "is 60 x 80, but its image is 30 x 40"),
        (picture.resize((77, 55)).resize((40, 30)), "resized or lossy"),
    ]:
        spoilt.save(path)
        with pytest.raises(InputError, match=cause):
            build(voc.annotations)


def test_a_plain_jobs_digest_is_of_its_xml_its_instances_and_its_name(voc, build):
    """Stores of format 1 are compared by it. Here the class mask is read, and changes nothing."""
    voc.xml(entry("cat", (0, 0, 40, 30)))
    voc.png("Object", painted((1, CAT)))
    voc.png("Class", painted((8, CAT)))
    voc.image("a.jpg", 60)
    files = voc.path("Annotations/a.xml"), voc.path("SegmentationObject/a.png")
    parts = "".join(hashlib.sha256(file.read_bytes()).hexdigest() for file in files) + "a.xml"
    [found] = build(voc.annotations, images=voc.root / "JPEGImages").reader.manifest.job.inputs
    assert found.sha256 == hashlib.sha256(parts.encode()).hexdigest()


@pytest.mark.parametrize("changed", ["SegmentationClass/a.png", "labelmap.txt"])
@pytest.mark.parametrize("was_there", [False, True])
def test_a_resumed_job_sees_a_change_beside_the_xml(
    voc, client, tmp_path, monkeypatch, changed, was_there
):
    def interrupt(*_):
        raise KeyboardInterrupt

    voc.xml(entry("cat", CAT))
    voc.png("Object", painted((1, CAT)))
    voc.classes(painted((2, CAT)))
    later, store = (path := voc.path(changed)).read_bytes(), tmp_path / "store"
    if not was_there:
        path.unlink()
    elif path.suffix == ".png":
        voc.classes(painted((1, CAT)))
    else:
        path.write_text("cat:250,1,1::")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoreWriter, "claim", interrupt)
        workflow.run(voc.annotations, store, client=client)
    path.write_bytes(later)
    workflow.run(voc.annotations, store, client=client)
    assert objects_of(workflow.open(store)) == [("cat", None), ("dog", mask_of(CAT))]


@pytest.mark.parametrize(
    "polygon",
    [
        "<polygon><x1>2.5</x1><y1>3</y1><x2>30</x2><y2>4</y2><x3>9</x3><y3>25.25</y3></polygon>",
        "<polygon><x1>2.5</x1><x2>30</x2><x3>9</x3><y1>3</y1><y2>4</y2><y3>25.25</y3></polygon>",
        "<polygon><pt><x>2.5</x><y>3</y></pt><pt><y>4</y><x>30</x></pt>"
        "<pt><x>9</x><y>25.25</y></pt></polygon>",
        "<segmentation>[2.5, 3, 30, 4, 9, 25.25]</segmentation>",
        "<polygon><point>2.5,3</point><point>30,4</point><point>9,25.25</point></polygon>",
    ],
)
def test_polygons(voc, build, polygon):
    island = [33, 20, 39, 20, 39, 29]
    voc.xml(entry("cat", rest=f"{polygon}<polygon>{island}</polygon>"), entry("dog", DOG))
    expected = object_mask([[2.5, 3, 30, 4, 9, 25.25], island], *SIZE)
    assert objects_of(build(voc.annotations)) == [("cat", expected.tobytes()), ("dog", None)]


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("<polygon><x1>2</x1><y1>3</y1><x2>30</x2></polygon>", "2 x, but 1 y"),
        ("<polygon>1 2 3 4 5 six</polygon>", "'six'"),
        ("<polygon>1 2 3 4 5 nan</polygon>", "finite"),
        ("<robndbox><cx>1</cx></robndbox>", "no cy"),
    ],
)
def test_invalid_shapes(voc, build, shape, cause):
    voc.xml(entry("cat", CAT), entry("cat", CAT, shape))
    with pytest.raises(InputError, match=rf"a\.xml: object 2: .*{cause}"):
        build(voc.annotations)


ROTATION = "<attributes><attribute><name>rotation</name><value>{}</value></attribute></attributes>"
CORNERS = [[17.2, 9.2], [25.2, 15.2], [22.8, 18.4], [14.8, 12.4]]  # of 10 x 4 about 20, 13.8


@pytest.mark.parametrize(
    "shape",
    [
        "<robndbox><cx>20</cx><cy>13.8</cy><w>10</w><h>4</h><angle>0.643501</angle></robndbox>",
        "<bndbox><xmin>15</xmin><ymin>11.8</ymin><xmax>25</xmax><ymax>15.8</ymax></bndbox>"
        + ROTATION.format(36.8699),
        "<robndbox>{}</robndbox>".format(
            "".join(f"<x_{k}>{x}</x_{k}><y_{k}>{y}</y_{k}>" for k, (x, y) in enumerate(CORNERS))
        ),
    ],
)
def test_rotated_boxes_turn_clockwise(voc, build, shape):
    voc.xml(entry("cat", rest=shape))
    [sample] = dataset = build(voc.annotations)
    assert_allclose(sample.polygons[0][0], CORNERS, atol=1e-3)
    assert_allclose(sample.boxes, [[14.8, 9.2, 25.2, 18.4]], atol=1e-3)
    assert not dataset.has_masks


def test_boxes_that_count_from_zero(build):
    dataset = build(CASES / "folders/voc_counted_from_zero/Annotations")
    assert dataset[0].boxes.tolist() == [[0, 0, 12, 13], [20, 10, 36, 26]]
    assert dataset.summary.problems == {"zero_based": 1}


def test_other_fields_are_kept(voc, build):
    parts = "<part><name>head</name></part><part><name>hand</name></part>"
    fields = f"<pose>Left</pose><truncated>1</truncated><serial>007</serial>{parts}"
    entries = (
        entry("cat", CAT, fields + ROTATION.format(0.0)),
        entry("dog", DOG, "<score>0.5</score>"),
    )
    voc.xml("<folder>cats</folder>", *entries, entry("dog", BIRD, "<ignore>1</ignore>"))
    [sample] = build(voc.annotations)
    assert sample.attributes[0] == {
        "pose": "Left",
        "truncated": 1,
        "serial": "007",
        "part": [{"name": "head"}, {"name": "hand"}],
        "rotation": 0.0,
    }
    assert (sample.metadata, sample.scores[1]) == ({"folder": "cats"}, 0.5)
    assert sample.is_crowd.tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("xml", "filename", "image"),
    [
        ("frame.0001", "frame.0001", "frame.0001.jpg"),
        ("frame.0001", "", "frame.0001.png"),
        ("scan.left", "scan.left", "scan.left.png"),
        ("a", "a.jpg", "a.PNG"),
        ("a", r"C:\Users\me\a.jpg", "a.jpg"),
        ("a", "IMG_1.png", "a.jpg"),
        ("a.png", "IMG_1.jpg", "a.png"),
        ("a", "b", "b.png"),
        ("day/a", "a.jpg", "a.jpg"),
        ("day/one/a", "old.jpg", "day/one/a.jpg"),
    ],
)
def test_the_image_is_found(voc, build, xml, filename, image):
    voc.xml(entry("cat", CAT), name=xml, filename=filename)
    voc.image(image, 60)
    [sample] = build(voc.annotations, images=voc.root / "JPEGImages")
    assert (sample.file_name, sample.image.mean()) == (image, 60)


def test_a_setting_chooses_between_two_images(voc, build):
    voc.xml(entry("cat", CAT), filename="b.jpg")
    voc.image("a.jpg", 60), voc.image("b.jpg", 180)
    images = voc.root / "JPEGImages"
    with pytest.raises(InputError, match=r"a\.xml: its <filename> is 'b\.jpg'.*images\.named_by"):
        build(voc.annotations, images=images)
    for choice, grey in ("annotation-file", 60), ("declared", 180):
        dataset = build(voc.annotations, {"images.named_by": choice}, images=images)
        assert dataset[0].image.mean() == grey


def test_a_copied_xml_file_describes_the_image_of_its_own_name(voc, build):
    for name, grey in ("a", 60), ("b", 180):
        voc.xml(entry("cat", CAT), name=name), voc.image(f"{name}.jpg", grey)
    dataset = build(voc.annotations, images=voc.root / "JPEGImages")
    assert [sample.image.mean() for sample in dataset] == [60, 180]


def test_frames_of_one_name(build, tmp_path):
    case = CASES / "folders/voc_a_folder_for_each_clip"
    assert build(case / "Annotations").file_names == ["clip1/0.jpg", "clip2/0.jpg"]
    for folder in ("Annotations", "JPEGImages"):
        shutil.copytree(case / folder, tmp_path / "clips", dirs_exist_ok=True)
    archive = shutil.make_archive(tmp_path / "clips", "zip", tmp_path / "clips")
    for given, images in [
        (tmp_path / "clips", tmp_path / "clips"),
        (sorted(tmp_path.glob("clips/*/0.xml")), tmp_path / "clips"),
        (archive, f"zip://::{archive}"),
    ]:
        assert [round(sample.image.mean()) for sample in build(given, images=images)] == [60, 180]


def test_a_moved_image_makes_another_job(voc, client, tmp_path):
    voc.xml(entry("cat", CAT)), voc.image("a.jpg", 60)
    images, store = voc.root / "JPEGImages", tmp_path / "store"
    workflow.run(voc.annotations, store, images=images, client=client)
    (images / "a.jpg").rename(images / "a.jpeg")
    with pytest.raises(workflow.StoreError, match="--overwrite"):
        workflow.run(voc.annotations, store, images=images, client=client)


def test_mutated_files_give_a_store_or_our_error(voc, build):
    polygon = "<polygon><x1>2</x1><y1>3</y1><x2>30</x2><y2>4</y2><x3>9</x3><y3>25</y3></polygon>"
    turned = "<robndbox><cx>20</cx><cy>14</cy><w>10</w><h>4</h><angle>0.6</angle></robndbox>"
    voc.xml(
        entry("cat", CAT, polygon + "<difficult>1</difficult><score>1</score>"),
        entry("dog", DOG, ROTATION.format(30)),
        entry("bird", rest=turned),
    )
    voc.png("Object", painted((1, DOG), (2, CAT))), voc.classes(painted((2, DOG), (1, CAT)))
    files = {path: path.read_bytes() for path in sorted(voc.root.rglob("*.*"))}
    odd = b"", b"0", b"-1", b"nan", b"inf", b"1e999", b"1e300", b"9" * 30, b"x", b"<a/>", b"0.5"
    chance, refused = random.Random(0), 0
    for case in range(1500):
        for path, content in files.items():
            parts = re.split(rb"(?<=>)([^<]+)", content)
            if path.suffix == ".xml":
                for _ in range(chance.randrange(4)):
                    parts[chance.randrange(1, len(parts), 2)] = chance.choice(odd)
                tag = chance.choice(re.findall(rb"<(\w+)>", content)[1:])
                content = re.sub(rb"<%s>.*?</%s>" % (tag, tag), b"", b"".join(parts), count=1)
            elif chance.random() < 0.15:
                at = chance.randrange(len(content))
                content = content[:at] + chance.randbytes(1) + content[at + 1 :]
            path.write_bytes(content)
            if path.suffix != ".xml" and chance.random() < 0.3:
                path.unlink()
        try:
            Voc().cut(Source(InputFile.at(str(voc.annotations / "a.xml"))))
            if case % 25 == 0:
                build(voc.annotations)
        except InputError:
            refused += 1
    assert 10 < refused < 750


@pytest.mark.parametrize("folder", ["Object", "Class"])
def test_suffixes_in_upper_case(voc, build, folder):
    voc.xml(entry("cat", CAT))
    assert not build(voc.root).has_masks
    if folder == "Class":
        voc.classes(painted((1, CAT)))
        voc.path("labelmap.txt").rename(voc.path("labelmap.TXT"))
    else:
        voc.png(folder, painted((1, CAT)))
    voc.path(f"Segmentation{folder}/a.png").rename(voc.path(f"Segmentation{folder}/a.PNG"))
    assert objects_of(build(voc.root)) == [("cat", mask_of(CAT))]
