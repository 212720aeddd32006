"""Decode the JSON of one COCO segmentation."""

import re
from typing import Any

from workflow.formats.coco.records import read_json_value
from workflow.kernels.codecs.json_counts import read_counts

_SIZE = rb'"size"\s*:\s*\[[\d\s,]*\]'
_BEFORE_COUNTS = re.compile(rb'\{\s*(%b\s*,\s*)?"counts"\s*:\s*\[\s*(?=\d)' % _SIZE)
_AFTER_COUNTS = re.compile(rb"\]\s*(,\s*%b\s*)?\}" % _SIZE)


def read_segmentation(text: bytes) -> Any:
    """An uncompressed RLE in the usual form, as a crowd's is, gets its counts as an array."""
    if (before := _BEFORE_COUNTS.match(text)) and (read := read_counts(text, before.end())):
        counts, end = read
        if after := _AFTER_COUNTS.fullmatch(text, end):
            return read_json_value(before[0] + after[0]) | {"counts": counts}
    return read_json_value(text)
