import numpy as np
import pytest
from documents import random_document, rectangle
from numpy.testing import assert_array_equal
from oracles import merged, object_rle, scenes

from workflow import InputError, ops


@pytest.mark.parametrize("overlap", ["smallest", "last", "highest-label", "ignore"])
def test_random_images(overlap):
    for image, entries, masks in scenes(random_document(15, images=80, categories=(3, 9, 400))):
        size = image["height"], image["width"]
        labels, crowds = ([entry[key] for entry in entries] for key in ("category_id", "iscrowd"))
        ignore = 65_535 if 400 in labels else 255
        semantic, instance = merged(masks, labels, crowds, overlap, ignore=ignore)
        assert_array_equal(ops.render_objects(entries, *size), masks)
        assert_array_equal(ops.render_semantic(entries, *size, overlap=overlap), semantic)
        assert_array_equal(ops.render_instance(entries, *size, overlap=overlap), instance % 256)


def test_labels_and_forms_from_python():
    [polygon] = rectangle(1, 1, 4, 3)["segmentation"]
    forms = [[np.float32(polygon)], np.reshape(polygon, (4, 2)), (tuple(polygon),)]
    forms.append(object_rle([polygon], 5, 6))
    for form in forms:
        entries = [{"segmentation": form, "category_id": "cat"}, {"category_id": "cat"}]
        assert ops.render_semantic(entries, 5, 6, {"cat": 7}).sum() == 7 * 6
        assert ops.render_semantic(entries, 5, 6, np.array([2, 3])).sum() == 2 * 6


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"segmentation": [[0, 0, 1, 1, 2]]}, r"annotations\[0\]: .*odd number"),
        ({"segmentation": [[0, 0, 1, 1, 2, np.nan]]}, r"annotations\[0\]: .*not within"),
        ({"segmentation": {"counts": [99]}}, "covers 99 pixels"),
        ({"segmentation": object()}, "neither polygons nor an RLE"),
        ({"category_id": 0}, "0 is background"),
    ],
)
def test_mistakes(entry, message):
    with pytest.raises(InputError, match=message):
        ops.render_semantic([{"category_id": 1} | entry], 5, 6)
