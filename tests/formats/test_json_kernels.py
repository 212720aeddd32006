"""The quick readers of JSON, against Python's own."""

import json
from decimal import Decimal, localcontext

import numpy as np
import pytest
from documents import random_document

from workflow import InputError
from workflow.formats.coco.records import index_annotations
from workflow.formats.texts import Texts
from workflow.formats.values import as_list
from workflow.kernels.codecs.json_numbers import read_plain_lists

pytestmark = pytest.mark.slow


def random_number(random):
    whole, fraction = (str(random.integers(10 ** random.integers(1, 10))) for _ in "ab")
    fraction = "." + fraction.zfill(random.integers(1, 5)) if random.random() < 0.7 else ""
    exponent = random.choice(["", "e2", "E-3", "e+1"], p=[0.85, 0.05, 0.05, 0.05])
    return random.choice(["", "-"], p=[0.9, 0.1]) + whole + fraction + exponent


def random_value(random, depth=0):
    def space():
        return random.choice(["", " ", "\n\t  "], p=[0.7, 0.2, 0.1])

    if depth and random.random() < 0.02:
        return random.choice(['"1,2"', "null", "true", '{"a":[1,2]}', "[]", "[[1,2]]", "7"])
    if depth == 2 or (depth == 1 and random.random() < 0.05):
        return random_number(random)
    inner = 2 if depth or random.random() < 0.3 else 1
    count = random.choice([0, 1, 2, 3] if inner == 1 else [0, 2, 4, 4, 5, 6, 10])
    return f"[{','.join(space() + random_value(random, inner) + space() for _ in range(count))}]"


@pytest.mark.parametrize("seed", range(3))
def test_plain_lists_equal_pythons(seed):
    random = np.random.default_rng(seed)
    texts = [random_value(random) for _ in range(2000)] + ["", "5", '"[1,2,3,4]"', "[1,2,3,4]"]
    joined = Texts.join([text.encode() for text in texts])
    numbers, lengths, lists = read_plain_lists(joined.content, joined.offsets, 4)

    def is_plain(ring):
        is_list = isinstance(ring, list) and len(ring) >= 4 and len(ring) % 2 == 0
        return is_list and all(type(number) in (int, float) for number in ring)

    values = [json.loads(text or "null") for text in texts]
    expected = [
        [v] if is_plain(v) else v if isinstance(v, list) and all(map(is_plain, v)) else []
        for v in values
    ]
    assert lists.tolist() == list(map(len, expected))
    assert lengths.tolist() == [len(ring) for rings in expected for ring in rings]
    assert numbers.tolist() == [x for rings in expected for ring in rings for x in ring]
    assert len(numbers) > 2000


def test_long_numbers_equal_pythons_to_the_bit():
    random = np.random.default_rng(0)
    values = random.uniform(-1, 1, 20_000) * 10.0 ** random.integers(-70, 90, 20_000)
    values = [*values.tolist(), *random.uniform(0, 640, 20_000).astype(np.float32).tolist()]
    texts = [form.format(x) for x in values for form in ("{!r}", "{:.18e}", "{:.30f}", "{:.0f}")]
    with localcontext(prec=400):  # Halfway between two floats, and just to each side.
        for x in values[::10]:
            tie = (Decimal(x) + Decimal(np.nextafter(x, np.inf))) / 2
            texts += [str(tie), str(tie.next_plus()), f"{tie:.17E}", f"{tie:.18e}", f"{tie:.19e}"]
    texts += ["-0", "-0.0", "0e999", "1e-999", "5e-324", "1e23", "9007199254740993", "1E+2"]
    texts += ["9999999999999999999", "18446744073709551616", f"0.{'0' * 99}1e100", f"1e-{'9' * 30}"]
    expected = np.array([float(json.loads(text)) for text in texts]).tobytes()
    joined = Texts.join([f"[{' ,'.join(texts)} ]".encode()])
    assert read_plain_lists(joined.content, joined.offsets, 2)[0].tobytes() == expected


@pytest.mark.parametrize(
    ("annotations", "place"),
    [(5, "annotations`"), ([{}, 5], r"annotations\[1\]`"), ([{}, {"id": [1]}], r"s\[1\]\.id`")],
)
def test_a_value_of_the_wrong_type_is_named(build, annotations, place):
    with pytest.raises(InputError, match=f"not in a format of annotations: Expected .*{place}"):
        build(random_document(0, images=1) | {"annotations": annotations})


@pytest.mark.parametrize("seed", range(40))
def test_indexed_columns_equal_pythons_values(seed, monkeypatch):
    monkeypatch.setattr("workflow.kernels.codecs.json_members._OBJECTS_AT_ONCE", 3)
    random = np.random.default_rng(seed)
    ids = [0, -1, 7.0, "7", None, 2**53 + 1, 2**63 - 1, 2**63, 2**64 + 1, 1e300, 'a"}\\']
    entries = random_document(seed, images=4, sides=(5, 23), most=5)["annotations"]
    for entry in entries:
        extras = {"area": random.uniform(), "score": 1, "difficult": True, "\u540d": ['}"\\', "]"]}
        extras |= {"id": ids[random.integers(len(ids))], "bbox": [[-1e-9, "2", 3, None]]}
        entry.update({key: extras[key] for key in extras if random.random() < seed % 5 / 4})
    text = json.dumps(entries, indent=seed % 3 or None).replace(
        '"bbox"', '"\\u0062box"', seed % 7 == 0
    )
    document, _ = index_annotations(text.encode())
    rows = document.annotations
    for name, key in [
        ("id", "id"),
        ("image_id", "image_id"),
        ("areas", "area"),
        ("scores", "score"),
        ("is_crowd", "iscrowd"),
        ("is_difficult", "difficult"),
    ]:
        assert as_list(rows.get(name, [None] * rows.count)) == [each.get(key) for each in entries]
    assert [json.loads(bytes(piece)) for piece in rows.get("piece", ())] == [
        json.loads(json.dumps(each["segmentation"])) for each in entries
    ]
    boxes = np.array([np.ravel(each["bbox"]) for each in entries], float).ravel()
    np.testing.assert_array_equal(document.boxes, boxes)
