"""Exports as they are downloaded: zips with splits and images, and Roboflow's augmented copies."""

import hashlib
import json
import zipfile

import numpy as np
import pytest
from documents import document, rectangle
from image_files import png

import workflow
from workflow import InputError

CVAT = """<annotations><version>1.1</version>
<image id="0" name="a.png" subset="default" width="8" height="8">
<polygon label="class 1" points="0,0;4,0;4,4"/></image></annotations>"""


def grey(level):
    return png(np.full((8, 8, 3), level, np.uint8))


@pytest.fixture
def roboflow(tmp_path):
    """Ten images in three copies each, whose grey is their number."""
    (folder := tmp_path / "project").mkdir()
    source = document(*[((8, 8), [rectangle(0, 0, 4, 4)])] * 30)
    for number, image in enumerate(source["images"]):
        digest = hashlib.sha256(bytes([number])).hexdigest()[:32]
        image["file_name"] = f"{number // 3}_png.rf.{digest}.png"
    with zipfile.ZipFile(folder / "roboflow.zip", "w") as archive:
        for split in ("train", "valid"):
            archive.writestr(f"{split}/_annotations.coco.json", json.dumps(source))
            for number, image in enumerate(source["images"]):
                archive.writestr(f"{split}/{image['file_name']}", grey(number // 3))
    return folder / "roboflow.zip"


@pytest.mark.parametrize("is_given", [False, True])
def test_images_in_a_zip_are_found_and_move_with_the_store(roboflow, client, is_given):
    options = {"images": roboflow / "train" if is_given else None, "split": "train"}
    workflow.run(roboflow, roboflow.with_name("a.zarr"), client=client, **options)
    workflow.open(roboflow.with_name("a.zarr"))[3:].save(roboflow.with_name("view.json"))
    moved = roboflow.parent.rename(roboflow.parent.with_name("moved"))
    assert [s.image[0, 0, 0] for s in workflow.open(moved / "view.json")[::9]] == [1, 4, 7]
    options["images"] = options["images"] and moved / "roboflow.zip" / "train"
    again = workflow.run(moved / "roboflow.zip", moved / "a.zarr", client=client, **options)
    assert not again.written


@pytest.mark.parametrize("stratify", [False, True])
def test_a_split_keeps_an_images_augmented_copies_together(roboflow, build, stratify):
    parts = build(roboflow, split="train").split(0.8, stratify=stratify)
    train, val = ({name.partition("_")[0] for name in part.file_names} for part in parts)
    assert (len(train), len(val), train & val) == (8, 2, set())


def test_no_input_is_passed_over_whole_for_lacking_the_split(roboflow, build, cli):
    with zipfile.ZipFile(cvat := roboflow.with_name("cvat.zip"), "w") as archive:
        archive.writestr("annotations.xml", CVAT)
    for inputs in ([cvat, roboflow], [roboflow, cvat]):
        with pytest.raises(InputError, match=r"cvat\.zip.*no split 'train'"):
            build(inputs, split="train")
    result = cli("check", roboflow, "--split", "train", "--split", "valid")
    assert result.exit_code == 2
    assert "a store for each split" in result.output


def test_renaming_lists_the_classes_and_catches_near_misses(build):
    source = document(((8, 8), [rectangle(0, 0, 4, 4)]))
    source["categories"][0]["name"] = "St\u00fchle"
    summary = build(source, {"masks.rename": {"class 2": "Stu\u0308hle"}}).summary
    assert "Classes after renaming: 'St\u00fchle', 'class 3'" in str(summary)
    with pytest.raises(InputError, match="To merge them, write 'class 3'"):
        build(source, {"masks.rename": {"class 2": "Class 3"}})
