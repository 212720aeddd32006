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


def test_plain_and_other_forms_mix_in_one_image():
    [square], [wide] = (rectangle(*box)["segmentation"] for box in ((1, 1, 4, 3), (0, 4, 6, 5)))
    forms = [[square, wide], [square, [1, 1]], None, [], object_rle([wide], 5, 6), wide, [wide]]
    forms += [[list(map(str, square))], [[[1, 1], [4, 1], [4, 3], [1, 3]]]]
    areas = [12, 6, 0, 0, 6, 6, 6, 6, 6]
    for seed in range(30):
        chosen = np.random.default_rng(seed).integers(len(forms), size=seed % 5)
        masks = ops.render_objects([{"segmentation": forms[each]} for each in chosen], 5, 6)
        assert masks.sum(axis=(1, 2)).tolist() == [areas[each] for each in chosen]


def test_an_outline_past_the_limit_is_refused_before_it_is_drawn():
    zigzag = [number for turn in range(2100) for number in (turn % 2 * 65_535, turn / 300)]
    with pytest.raises(InputError, match=r"annotations\[0\]: .*vertical runs, the limit"):
        ops.render_objects([{"segmentation": [zigzag]}], 8, 65_535)
