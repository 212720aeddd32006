import io
import subprocess
import sys

import numpy as np
import pytest
from documents import document, rectangle
from numpy.testing import assert_allclose
from PIL import Image, ImageDraw, features

from workflow import ConfigError, WorkflowError
from workflow.tools.preview import preview
from workflow.viz import fonts
from workflow.viz.class_colours import class_colour
from workflow.viz.fonts import Lettering
from workflow.viz.panels import Panels

TOP = 21  # of the image, under a panel's caption


@pytest.fixture
def dataset(build):
    """Image 1 has a crowd, 2 an empty mask, 3 an invalid annotation; each fifth has class 2."""
    scenes = [[rectangle(2, 2, 9, 9, category_id=1 + (n % 5 == 0))] for n in range(1, 31)]
    scenes[0].append(rectangle(0, 0, 5, 5, iscrowd=1))
    scenes[1].append({"segmentation": [[1, 1, 1.1, 1, 1.1, 1.1]], "bbox": [1, 1, 0.1, 0.1]})
    scenes[2].append(rectangle(0, 0, 5, 5, category_id=77))
    source = document(*(((12, 16), entries) for entries in scenes))
    return build(source, {"objects.invalid": "skip", "store.partition_size": 7})


def test_choosing(dataset, tmp_path):
    def shown(**choice):
        return preview(dataset.path, tmp_path / "sheet.png", size=160, **choice).image_ids

    assert shown(ids=[9, "2", "30,4"]) == [9, 2, 30, 4]
    assert len(shown(ids=range(1, 15))) == 14
    assert sorted(shown(classes="class 2")) == sorted(shown(classes=[2])) == [5, 10, 15, 20, 25, 30]
    assert shown(ids=[4, 5], classes=["class 2"]) == [5]
    assert len(set(shown())) == 12 and shown(count=3) == shown()[:3] != shown(count=3, seed=1)
    *faults, routine = shown(problems=True)
    assert (sorted(faults), routine) == ([2, 3], 1)
    assert shown(problems=["invalid"]) == [3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--id", "31"], "No image has the id '31'"),
        (["--class", "clas 2"], "Did you mean 'class 2'"),
        (["--class", "class 3"], "no image has a class that you asked for"),
        (["--problem", "empty"], "Did you mean 'empty_mask'"),
        (["--size", "9000"], "too large"),
    ],
)
def test_mistakes(dataset, cli, tmp_path, arguments, message):
    result = cli("preview", dataset.path, "-o", tmp_path / "sheet.png", *arguments)
    assert result.exit_code == 1 and message in result.stderr
    assert not (tmp_path / "sheet.png").exists()


def test_only_an_earlier_sheet_is_replaced_unasked(dataset, tmp_path):
    Image.new("RGB", (3, 3)).save(image := tmp_path / "mine.png")
    with pytest.raises(WorkflowError, match="--overwrite"):
        preview(dataset.path, image, count=1)
    assert Image.open(image).size == (3, 3)
    preview(dataset.path, image, count=1, overwrite=True)
    narrow = Image.open(image).width
    preview(dataset.path, image, count=2)
    assert Image.open(image).width > narrow > 3
    with pytest.raises(ConfigError, match=r"ends in \.png"):
        preview(dataset.path, tmp_path / "sheet.jpg")


def test_what_a_panel_shows(build, tmp_path):
    triangle = {"segmentation": [[40, 40, 140, 40, 40, 140]], "bbox": [40, 40, 100, 100]}
    crowd = rectangle(200, 100, 300, 200, category_id=2, iscrowd=1)
    Image.new("RGB", (320, 240), (0, 100, 0)).save(tmp_path / "1.png")
    dataset = build(document(((240, 320), [triangle, crowd])), images=tmp_path)
    panel = np.asarray(Panels(dataset, 320).draw(dataset[0]))[TOP:].astype(int)
    image, colour = np.array([0, 100, 0]), np.array(class_colour(0))
    assert (panel[220, 20] == image).all() and (panel[125, 125] == image).all()
    assert_allclose(panel[60, 60], 0.55 * image + 0.45 * colour, atol=1)
    assert (panel[139, 45:139] == colour).all()  # the box
    assert panel[90, 80:100].sum(axis=1).max() > colour.sum()  # the outline
    assert len(np.unique(panel[27:38, 42:70].reshape(-1, 3), axis=0)) > 10  # the name
    assert len(np.unique(panel[150, 220:280], axis=0)) == 2  # the crowd's stripes
    target = panel[1:57, 329:385, 0]
    assert_allclose(target[::2, ::2], dataset[0].rois.mask_targets[0] * 255, atol=0.5)


def test_a_class_keeps_its_colour_whatever_else_is_there(build):
    def colour_in(entries, config=None):
        dataset = build(document(((120, 160), entries)), config)
        return Panels(dataset, 160).draw(dataset[0]).getpixel((130, TOP + 100))

    own = rectangle(100, 80, 150, 115, category_id=3)
    others = [rectangle(0, 0, 30, 30, category_id=n) for n in (1, 2)]
    assert colour_in([own]) == colour_in([*others, own], {"masks.unlabelled": "ignore"})
    assert colour_in([own]) != colour_in([own | {"category_id": 2}])
    assert len({class_colour(rank) for rank in range(255)}) == 255


def test_a_missing_image_is_said(build, tmp_path):
    dataset = build(document(((9, 9), [rectangle(0, 0, 5, 5)])), images=tmp_path)
    assert "plain background: 1 image" in str(preview(dataset.path, tmp_path / "sheet.png"))
    assert preview(dataset.path, tmp_path / "sheet.png", plain=True).notes == []


@pytest.mark.parametrize(
    "config", [{}, {"masks.instance": False, "targets.rois": "none"}, {"targets.rois": "jitter"}]
)
def test_odd_images(build, tmp_path, config):
    many = [rectangle(n, n, n + 20, n + 9, category_id=1 + n % 99) for n in range(300)]
    off = [rectangle(-90, -90, -5, -5, iscrowd=1), {"bbox": [0, 0, 1e6, 0]}]
    scenes = ((1, 1), off), ((1, 5000), []), ((5000, 1), off), ((320, 320), many)
    dataset = build(document(*scenes, categories=range(1, 100)), config)
    assert len(preview(dataset.path, tmp_path / "sheet.png", size=160).image_ids) == 4


def test_a_notebook_shows_a_sample_even_of_boxes(build):
    dataset = build(document(((30, 40), [{"bbox": [5, 5, 20, 20]}])))
    drawn = Image.open(io.BytesIO(dataset[0]._repr_png_()))
    assert class_colour(0) in {colour for _, colour in drawn.getcolors(1 << 20)}


def test_a_sheet_needs_neither_dask_nor_numba(dataset, tmp_path):
    command = ["-X", "importtime", "-m", "workflow", "preview", dataset.path, "-o", "sheet.png"]
    result = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True)
    imported = {line.split(b"|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and b"PIL" in imported
    assert not imported & {b"dask", b"numba", b"zarr"}


def inked(text):
    drawn, writer = Image.new("RGB", (300, 30)), Lettering()
    writer.write(ImageDraw.Draw(drawn), 0, 0, text, 16, (255, 255, 255))
    return drawn.tobytes(), writer.undrawn


@pytest.fixture
def no_system_fonts(monkeypatch):
    monkeypatch.setattr(fonts, "_system_fonts", list)
    fonts._font_with.cache_clear()
    yield
    fonts._font_with.cache_clear()


def test_ascii_needs_no_system_font(no_system_fonts):
    drawings = [inked(each) for each in ["a", "b", "…", "<b>x</b>", "x", "$x$"]]
    assert len({pixels for pixels, _ in drawings}) == len(drawings)
    assert not any(undrawn for _, undrawn in drawings)


def test_other_scripts_come_from_the_systems_fonts():
    if not any("DejaVuSans." in path for path in fonts._system_fonts()):
        pytest.skip("this machine lacks DejaVu Sans")
    drawings = [inked(each) for each in "кшγλéêß"]
    assert len({pixels for pixels, _ in drawings}) == len(drawings)
    assert not any(undrawn for _, undrawn in drawings)
    assert inked("e\u0301") == inked("é")


def test_what_no_font_has_is_spelled_out_and_said(no_system_fonts, build, tmp_path):
    assert inked("aก猫e\u0301") == (inked("a\\u0e01\\u732b\\xe9")[0], set("ก猫é"))
    source = document(((9, 9), [rectangle(0, 0, 5, 5)]))
    source["categories"][0]["name"] = "ก"
    assert "escapes: ก. Install" in str(preview(build(source).path, tmp_path / "sheet.png"))


def test_arabic_is_joined_or_else_spelled_out():
    if not (features.check("raqm") and fonts._font_with("ق")):
        assert inked("قطة")[1] == set("قطة")
        return
    assert not inked("قطة cat")[1]
    writer = Lettering()
    assert writer.width("قطة", 40) < sum(writer.width(letter, 40) for letter in "قطة")


def test_real_images(build, real_data, cli, tmp_path):
    coco = real_data / "coco"
    dataset = build(coco / "instances_with_images.json")
    sheet = tmp_path / "[b]é.png"
    result = cli(
        "preview", dataset.path, "-o", sheet, "--images", coco / "images", "-n", 36, "--size", 160
    )
    assert result.stderr == f"Wrote {sheet} (36 of 36 images)\n"
