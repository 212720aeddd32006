"""The quick readers of JSON, against Python's own."""

import json
from decimal import Decimal, localcontext

import numpy as np
import pytest

from workflow.formats.texts import Texts
from workflow.kernels.codecs.json_numbers import read_plain_lists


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
