"""Find the JSON texts that are plain lists of numbers, so that one parser call reads them all."""

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.compiler import kernel, scalar, u64

SEPARATOR = b"\0"  # never part of valid JSON
_OPEN, _CLOSE, _COMMA, _QUOTE, _NINE, _LOWER_E, _UPPER_E = b'[],"9eE'


def gather_plain_lists(
    texts: NDArray[np.uint8], offsets: NDArray[np.int64], shortest: int
) -> tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[np.int64]]:
    """Pick out the texts that are a list, or a list of lists, of at least `shortest` numbers each,
    and an even number of them.

    texts, offsets (M + 1,): valid or empty JSON texts, each ending in SEPARATOR. shortest: from 2.
    Returns the picked texts as one JSON list, the lengths of their inner lists (L,), and how many
    of those each text has (M,), 0 if it was not picked.
    """
    picked = np.empty(len(texts) + 2, np.uint8)
    lengths = np.empty(len(texts) // (2 * shortest) + 1, np.int64)
    lists = np.zeros(len(offsets) - 1, np.int64)
    texts = texts.view()
    texts.flags.writeable = False  # One compiled form then serves, however Dask delivered them.
    size = _gather(texts, np.array(offsets), shortest, picked, lengths, lists)
    return picked[:size], lengths[: lists.sum()], lists


@scalar
def _scan(texts: NDArray, at: int, shortest: int, lengths: NDArray, first: int) -> int:
    """Note the inner lists' lengths, and return their number; 0 if the text is not plain."""
    depth = lists = 0
    before = _CLOSE
    while True:
        commas = 0
        code = texts[u64(at)]
        while code != 0 and code <= _NINE and code != _QUOTE:
            commas += int(code == _COMMA)
            at += 1
            code = texts[u64(at)]
            if code in (_LOWER_E, _UPPER_E):
                code = _NINE
        if code == _CLOSE and before == _OPEN:
            if commas + 1 < shortest or commas % 2 == 0:
                return 0
            lengths[first + lists] = commas + 1
            lists += 1
        elif code == 0:
            return lists
        elif code not in (_OPEN, _CLOSE) or commas != int(code == _OPEN and lists > 0):
            return 0  # something other than numbers, or a number beside a list
        depth += 1 if code == _OPEN else -1
        if depth > 2:
            return 0
        before = code
        at += 1


@kernel
def _gather(
    texts: NDArray, offsets: NDArray, shortest: int, picked: NDArray, lengths: NDArray,
    lists: NDArray,
) -> int:  # fmt: skip
    size = total = 0
    for index in range(len(lists)):
        lists[index] = _scan(texts, offsets[index], shortest, lengths, total)
        if lists[index] > 0:
            total += lists[index]
            picked[size] = _COMMA
            source = texts[offsets[index] : offsets[index + 1] - 1]
            target = picked[size + 1 :]
            for byte in range(len(source)):
                target[byte] = source[byte]
            size += len(source) + 1
    size = max(size, 1)
    picked[0] = _OPEN
    picked[size] = _CLOSE
    return size + 1
