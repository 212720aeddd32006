import json

import numpy as np
import pytest

from workflow.formats.coco.segmentation_text import read_segmentation

COUNTS = [0, 7, 10, 123_456, 2**32, 5]


@pytest.mark.parametrize("style", [{}, {"separators": ",:"}, {"indent": "\t"}])
@pytest.mark.parametrize(
    "rle",
    [
        {"counts": COUNTS, "size": [4, 5]},
        {"size": [4, 5], "counts": COUNTS},
        {"counts": [9]},
    ],
)
def test_usual_counts_become_an_array(rle, style):
    read = read_segmentation(json.dumps(rle, **style).encode())
    assert read["counts"].dtype == np.int64
    assert read | {"counts": read["counts"].tolist()} == rle


@pytest.mark.parametrize(
    "text",
    [
        '{"counts": []}',
        '{"counts": [1, -2]}',
        '{"counts": [1, 2.0]}',
        '{"counts": [1, 2e1]}',
        '{"counts": [1, "2"]}',
        '{"counts": [1, [2]]}',
        '{"counts": [1, null]}',
        '{"counts": [18446744073709551617, 1]}',
        '{"counts": [1, 2], "counts": []}',
        '{"counts": [1, 2], "size": null}',
        '{"counts": "01]", "size": [1, 1]}',
        '[{"counts": [1, 2]}]',
    ],
)
def test_other_text_is_plain_json(text):
    assert repr(read_segmentation(text.encode())) == repr(json.loads(text))
