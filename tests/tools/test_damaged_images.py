"""A damaged image is never returned as pixels, and `check` finds it."""

import subprocess
import sys
import zlib
from functools import partial

import cv2
import numpy as np
import pytest
from documents import document
from image_files import BYTES, DARK, SIZE, WORDS, data_set, jpeg, png, tiff, with_chunk
from numpy.testing import assert_array_equal

import workflow
from workflow import InputError
from workflow.tools import decoder_processes
from workflow.training import Resize

pytestmark = pytest.mark.slow

END = b"\xff\xd9"


@pytest.fixture
def of_files(build, tmp_path):
    return partial(data_set, build, tmp_path)


def with_stray_bytes(encoded):
    """libjpeg warns of these, and decodes the image whole."""
    return encoded.replace(b"\xff\xdb", b"abc\xff\xdb", 1)


def cuts(whole):
    """Not at a marker: a progressive JPEG that ends after any scan is valid."""
    sizes = np.linspace(1, len(whole) - 40, 23, dtype=int)
    return [whole[:size] for size in sizes if 0xFF not in whole[size - 1 : size + 1]]


def assert_all_refused(dataset, path, folder):
    for sample in dataset:
        for each in (sample, Resize(4, 4, reduced_decoding=True)(sample)):
            with pytest.raises(InputError, match=f"{sample.file_name}: not an image"):
                _ = each.image
    problems = workflow.check(path, folder).problems
    assert [each.kind for each in problems] == ["photograph_missing"] * len(dataset)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_a_cut_jpeg_is_refused_whatever_follows(of_files, save, tmp_path, options):
    files = [cut + tail for cut in cuts(jpeg(**options)) for tail in (b"", bytes(5000), END)]
    files.append(with_stray_bytes(jpeg())[:-400] + END)
    dataset = of_files(files)
    assert_all_refused(dataset, save(dataset.source), tmp_path)


def test_other_cut_files_are_refused(of_files, save, tmp_path):
    options = {}, {"tile": (16, 16)}, {"compression": "lzw"}, {"compression": "jpeg"}
    wholes = [png(WORDS[..., :3]), *[tiff(BYTES[..., :3], **each) for each in options]]
    dataset = of_files([cut for whole in wholes for cut in cuts(whole)])
    assert_all_refused(dataset, save(dataset.source), tmp_path)


def test_whole_jpegs_have_opencvs_pixels(of_files):
    grey = np.full((*SIZE, 3), 128, np.uint8)
    files = [jpeg(), jpeg(progressive=True), jpeg() + b"trailer", jpeg(grey), jpeg(mode="L")]
    files += [jpeg(BYTES[..., :4], "CMYK", subsampling=each) for each in (0, 2)]
    files += [with_stray_bytes(jpeg()), with_stray_bytes(jpeg(grey))]
    for sample, file in zip(of_files(files), files, strict=True):
        encoded = np.frombuffer(file, np.uint8)
        assert_array_equal(sample.image, cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))
        quarter = cv2.imdecode(encoded, cv2.IMREAD_REDUCED_COLOR_4)[..., ::-1]
        assert_array_equal(sample.photograph.rgb(np.s_[:, :], 4), quarter)


def test_check_gives_each_warning_to_its_file(of_files, save, tmp_path):
    plain, profile = png(BYTES[..., :3]), b"iCCPx\0\0" + zlib.compress(b"no profile")
    files = [jpeg(), with_stray_bytes(jpeg()), plain, with_chunk(plain, profile)] * 10
    path = save(
        of_files(
            [*files, plain[:200] + bytes(99) + plain[299:], png(DARK), png(WORDS[..., :3])]
        ).source
    )
    *warned, broken, dark = workflow.check(path, tmp_path).problems
    assert [(each.kind, each.position) for each in warned] == [
        ("decoder_warning", position) for position in range(1, 40, 2)
    ]
    assert all("Corrupt JPEG data: 3 extraneous bytes" in each.detail for each in warned[::2])
    assert all("iCCP" in each.detail and "JPEG" not in each.detail for each in warned[1::2])
    assert "libpng error" in broken.detail
    assert (broken.kind, dark.kind, dark.position) == ("photograph_missing", "low_contrast", 41)
    command = [sys.executable, "-m", "workflow", "check", path, "--images", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Noted: 20 images decoded with a warning" in result.stdout
    assert "Decoding: 43/43 images" in result.stderr
    assert all(" images, " in line or "Compiling" in line for line in result.stderr.splitlines())


def test_check_goes_on_when_a_file_ends_the_decoder(save, tmp_path, monkeypatch):
    source = document(*[(SIZE, [])] * 3)
    for image, content in zip(source["images"], (jpeg(), b"", jpeg()), strict=True):
        (tmp_path / image["file_name"]).write_bytes(content)
    dying = "f = m._inspect; m._inspect = lambda *a: f(*a) if a[0] else m.os._exit(1); m.serve()"
    monkeypatch.setattr(
        decoder_processes, "_PROGRAM", decoder_processes._PROGRAM.replace("m.serve()", dying)
    )
    [problem] = workflow.check(save(source), tmp_path).problems
    assert problem.position == 1 and "the decoder crashed" in problem.detail
