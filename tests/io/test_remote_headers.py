"""Images' headers at a URL are read with the caller's options, and little else is fetched."""

import io

import fsspec
import numpy as np
import pytest
from documents import document, rectangle
from fsspec.implementations.local import LocalFileSystem
from PIL import Image

import workflow
from workflow import InputError
from workflow.io.fetched_file import FetchedFile
from workflow.io.image_folder import ImageFolder

OPTIONS = {"token": "dummy"}
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (700, 900, 3), np.uint8))


@pytest.fixture
def guarded():
    """The file system of guarded://, which needs OPTIONS and counts the bytes that it sends."""

    class Guarded(LocalFileSystem):
        protocol, sent, last_start = "guarded", 0, 2**62

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("guarded://"))

        def cat_file(self, path, start=None, end=None):
            if self.storage_options.get("token") != "dummy" or (start or 0) > self.last_start:
                raise PermissionError("access is denied")
            content = super().cat_file(path, start, end)
            Guarded.sent += len(content)
            return content

    fsspec.register_implementation("guarded", Guarded, clobber=True)
    return Guarded


@pytest.mark.parametrize(
    ("name", "saving"),
    [
        ("a.png", {}),
        ("a.jpg", {"quality": 100, "subsampling": 0, "icc_profile": bytes(100_000)}),
        ("a.tiff", {"compression": "tiff_lzw"}),  # Its header is at the end.
    ],
)
def test_run_fetches_only_the_header_and_check_each_file_once(
    build, save, guarded, tmp_path, name, saving
):
    NOISE.save(tmp_path / name, **saving)
    source, url = document(((0, 0), [rectangle(1, 1, 9, 9)])), f"guarded://{tmp_path}"
    source["images"][0]["file_name"] = name
    sample = build(source, images=url, storage_options=OPTIONS)[0]
    assert (sample.height, sample.width) == (700, 900)
    assert 0 < guarded.sent < (tmp_path / name).stat().st_size / 5
    header, guarded.sent = guarded.sent, 0
    report = workflow.check(save(source), url, storage_options=OPTIONS)
    assert guarded.sent == header + (tmp_path / name).stat().st_size
    assert (report.errors, [each.kind for each in report.problems]) == ([], ["size_from_header"])
    with pytest.raises(InputError, match="access is denied"):
        build(source, images=url)


def test_a_failure_inside_a_header_is_not_blamed_on_the_image(guarded, tmp_path):
    NOISE.save(tmp_path / "a.jpg", icc_profile=bytes(100_000))
    guarded.last_start = 0
    with pytest.raises(InputError, match="access is denied"):
        ImageFolder(f"guarded://{tmp_path}", OPTIONS).header("a.jpg")


@pytest.mark.parametrize("size", [0, 1000, 300_000])
@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_fetched_file_reads_as_a_local_one(size, serves_ranges):
    random = np.random.default_rng(size)
    content = random.bytes(size)

    def fetch(start=None, end=None):
        return content[start:end] if serves_ranges else content

    def measure():
        return size if serves_ranges else None

    for _ in range(30):
        ours, local = io.BufferedReader(FetchedFile(fetch, measure)), io.BytesIO(content)
        for whence in random.choice([io.SEEK_SET, io.SEEK_CUR, io.SEEK_END], 6, p=[0.6, 0.3, 0.1]):
            offset = int(random.integers(size + 1)) * (-1 if whence == io.SEEK_END else 1)
            assert ours.seek(offset, whence) == local.seek(offset, whence)
            count = random.choice([5, 70_000, -1], p=[0.5, 0.4, 0.1])
            assert ours.read(count) == local.read(count)
