import json

import numpy as np
import pytest
from documents import document, rectangle
from numpy.testing import assert_array_equal
from pycocotools.coco import COCO

from workflow import InputError, StoreError
from workflow.formats.voc import voc_masks

# The COCO id of each of Pascal's labels, in torchvision's references/segmentation.
RECIPE = [0, 5, 2, 16, 9, 44, 6, 3, 17, 62, 21, 67, 18, 19, 4, 1, 64, 20, 63, 7, 72]
# COCO-Stuff's ids, less the things that COCO never annotated.
STUFF_IDS = sorted(set(range(1, 183)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83, 91})


def test_voc21_is_torchvisions_recipe(build, real_data):
    path = real_data / "coco" / "instances_with_images.json"
    dataset, coco = build(path, "voc21"), COCO(path)
    assert dataset.classes == ["background", *voc_masks.CLASSES]
    assert list(dataset.category_ids.values()) == RECIPE[1:]
    for sample in dataset:
        due, depth = np.zeros((2, sample.height, sample.width), np.uint8)
        for entry in coco.imgToAnns[sample.image_id]:
            if entry["category_id"] in RECIPE:
                depth += (mask := coco.annToMask(entry))
                due[mask > 0] = RECIPE.index(entry["category_id"])
        assert_array_equal(sample.semantic[..., 0], np.where(depth > 1, 255, due))
    assert dataset.statistics.ignored_pixels > 0
    with pytest.raises(StoreError, match="no RoIs"):
        _ = dataset[0].rois


def test_voc21_takes_either_name_and_refuses_a_file_with_neither(build, save):
    source = document(((4, 9), [rectangle(n, 0, n + 1, 4, category_id=n) for n in (1, 2, 3)]))
    with pytest.raises(InputError, match="every mask would be blank"):
        build(save(source), "voc21")
    for category, name in zip(source["categories"], ("tv", "sofa", "zebra"), strict=True):
        category["name"] = name
    dataset = build(save(source), "voc21")
    assert dataset[0].semantic[0, :4, 0].tolist() == [0, 20, 18, 0]
    assert dataset.summary.problems == {"other_class": 1}


def test_stuff171(build, real_data, save):
    stuff = json.loads((real_data / "formats" / "stuff" / "stuff_examples.json").read_text())
    listed = json.loads((real_data / "coco" / "instances_with_images.json").read_text())
    image = stuff["images"][0]
    toothbrush = rectangle(0, 0, 30, 20, id=1, image_id=image["id"], category_id=90)
    things = {"images": [image], "annotations": [toothbrush], "categories": listed["categories"]}
    paths = [save(things), save(stuff)]
    dataset, alone, coco = build(paths, "stuff171"), build(paths[1], "stuff171"), COCO(paths[1])
    names = {each["id"]: each["name"] for each in listed["categories"] + stuff["categories"]}
    assert dataset.classes == alone.classes == [names[number] for number in STUFF_IDS]
    assert (dataset.num_classes, dataset.ignore_index, dataset.summary.rois) == (171, 255, 0)
    for sample in alone:
        due = np.full((sample.height, sample.width), 255)
        for entry in coco.imgToAnns[sample.image_id]:
            if entry["category_id"] != 183:
                due[coco.annToMask(entry) > 0] = STUFF_IDS.index(entry["category_id"])
        assert_array_equal(sample.semantic[..., 0], due)
        due[:20, :30] = 79 if sample.image_id == image["id"] else due[:20, :30]
        assert_array_equal(dataset.by_id(sample.image_id).semantic[..., 0], due)


def test_stuff171_refuses_another_class(build, save):
    with pytest.raises(InputError, match="'class 1' is not in stuff171"):
        build(save(document(((4, 4), [rectangle(0, 0, 2, 2)]))), "stuff171")
