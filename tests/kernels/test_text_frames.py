import numpy as np
import pytest
import zstandard
from documents import compressed_rle, document
from numpy.testing import assert_array_equal

from workflow.kernels.codecs.zstd_text import encode_rle_text


@pytest.mark.parametrize("length", [1024, 1036, 32_768, 65_536])
def test_the_library_decodes_text_frames(length):
    random = np.random.default_rng(0)
    every = random.integers(48, 112, (8, length))
    longest, straight = np.full(length, ord("0") + 16), np.full(length, ord("0"))
    chunks = [bytes(chunk.astype(np.uint8)) for chunk in (*every, straight, longest, straight[:9])]
    passed_on = []

    def compress(text):
        passed_on.append(text.tobytes())
        return [zstandard.compress(passed_on[-1])]

    frames = encode_rle_text(np.frombuffer(bytearray(b"".join(chunks)), np.uint8), length, compress)
    assert list(map(zstandard.decompress, frames)) == chunks
    assert passed_on == [chunks[-3], chunks[-1]]


def test_masks_with_several_chunks_of_text_are_read_back(build):
    random = np.random.default_rng(0)
    rows = random.integers(1, 600, (12, 1, 3000))
    masks = (np.arange(700)[:, None] >= rows) & (np.arange(700)[:, None] < rows + 40)
    entries = [{"segmentation": compressed_rle(mask)} for mask in masks]
    assert sum(len(entry["segmentation"]["counts"]) for entry in entries) > 3 * 32_768
    assert_array_equal(build(document(((700, 3000), entries)))[0].masks, masks)
