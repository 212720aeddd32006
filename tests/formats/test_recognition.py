"""Telling the JSON and XML formats apart by their first bytes."""

import json

import numpy as np
import pytest
from documents import document, rectangle
from tool_exports import annotation, cvat, fields, labelme, result, shape, square, task, write

import workflow
from workflow.formats.registry import format_of
from workflow.formats.source import Source
from workflow.io.files import InputFile

LONG = "x" * 20_000
COCO = document(((9, 9), [rectangle(1, 1, 5, 5, attributes={"shapes": [], "data": {}})]))
TASK = task(annotation(result("brush", format="rle", rle=[7] * 9000)))
RECORD = {"image": "a.png", "id": 1, "tag": [TASK["annotations"][0]["result"][0]["value"]]}
OUTLINE = fields(polygon=fields(pt=fields(x=1, y=1)))
CASES = [
    ("labelme", labelme(imageData=LONG)),
    ("labelme", labelme(flags={"images": True}) | {"description": 'a "{" ['}),
    ("coco", COCO),
    ("coco", {"info": {"shapes": [], "imagePath": "a"}} | COCO),
    ("coco", [{"image_id": 1, "category_id": 1, "data": {}, "original_width": 3}]),
    ("label-studio", [TASK]),
    ("label-studio", [task(image=LONG)]),
    ("label-studio", [RECORD]),
    ("cvat", '<?xml version="1.0"?>\n<!-- <annotation> -->\n' + cvat()),
    ("labelme", fields(annotation=fields(object=OUTLINE * 900, imagesize=""))),
    ("voc", fields(annotation=fields(object=fields(deleted=0, bndbox="") + OUTLINE))),
    ("voc", fields(annotation=fields(size=""))),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("sort_keys", [False, True])
@pytest.mark.parametrize("case", range(len(CASES)))
def test_formats_are_recognised_in_any_order_of_keys(case, sort_keys, encoding):
    name, content = CASES[case]
    text = content if isinstance(content, str) else json.dumps(content, sort_keys=sort_keys)
    source = Source(InputFile.at("a"), np.frombuffer(f"\r\n{text}".encode(encoding), np.uint8))
    assert format_of(source).name == name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labelme", {"notes": LONG} | labelme(shape("cat", square(1, 1, 5, 5)))),
        ("label-studio", task(annotation(result("polygon", points=square(10, 10, 50, 50))))),
        (
            "label-studio",
            [{"notes": LONG} | task(annotation(result("polygon", points=square(10, 10, 50, 50))))],
        ),
    ],
)
def test_a_file_in_doubt_is_refused_until_its_format_is_named(tmp_path, build, name, content):
    with pytest.raises(workflow.InputError, match="--format"):
        build(write(tmp_path / "a.json", content))
    assert build(tmp_path / "a.json", format=name)[0].masks.any()


@pytest.mark.parametrize("name", ["labelme", "cvat", "label-studio"])
def test_a_file_of_another_format_than_the_named_one_is_refused(save, build, name):
    with pytest.raises(workflow.InputError, match="--format"):
        build(save(COCO), format=name)


def test_an_unrelated_file_in_a_folder_of_a_named_format(tmp_path, build):
    write(tmp_path / "a.json", labelme(shape("cat", square(1, 1, 5, 5))))
    write(tmp_path / "config.json", {"rate": 1})
    with pytest.raises(workflow.InputError, match=r"config\.json: .*no annotations.*a glob"):
        build(tmp_path, format="labelme")
    assert build(tmp_path / "a*.json", format="labelme")[0].class_names == ["cat"]
