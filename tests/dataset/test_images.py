import io
import multiprocessing
import os
import pickle
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import numpy as np
import pytest
import scenes
from documents import document, rectangle
from fsspec.implementations.local import LocalFileSystem
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

import workflow
from workflow import InputError, Loader
from workflow.io.image_folder import ImageFolder, open_picture
from workflow.training import DetectionCollation, Resize

QUADRANTS = np.uint8([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [120, 120, 120]]])
IMAGE = Image.fromarray(QUADRANTS.repeat(32, axis=0).repeat(48, axis=1))
painted = scenes.painted


def naming(*images):
    """images: each a file name, a height and a width."""
    source = document(*[((height, width), []) for _, height, width in images])
    for image, (name, *_) in zip(source["images"], images, strict=True):
        image["file_name"] = name
    return source


def test_every_mode_is_read_as_rgb(build, tmp_path):
    names = ["L.jpg", "CMYK.jpg", "RGB.jpg", "L.png", "P.png", "RGBA.png", "1.png"]
    for name in names:
        IMAGE.convert(Path(name).stem).save(tmp_path / name, quality=98, subsampling=0)
    Image.fromarray(np.full((64, 96), 0x8080, np.uint16)).save(tmp_path / "deep.png")
    dataset = build(naming(*[(name, 64, 96) for name in [*names, "deep.png"]]), images=tmp_path)
    for name, sample in zip(names, dataset, strict=False):
        expected = np.asarray(Image.open(tmp_path / name).convert("RGB"), int)
        assert_allclose(sample.image, expected, atol=3)
    assert_array_equal(dataset[-1].image, np.full((64, 96, 3), 128, np.uint8), strict=True)
    for index in range(3):
        small = Resize(2, 2, reduced_decoding=True)(dataset[index]).image
        assert_allclose(small, dataset[index].image[16::32, 24::48].astype(int), atol=3)


@pytest.mark.parametrize("exif", ["ignore", "apply"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif(build, tmp_path, exif, orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    IMAGE.save(tmp_path / "a.jpg", exif=tags)
    stored = Image.open(tmp_path / "a.jpg")
    upright, is_turned = ImageOps.exif_transpose(stored), orientation > 4
    path = build(naming(("a.jpg", 64, 96), ("./a.jpg", 96, 64))).path
    wide, tall = workflow.open(path, tmp_path, exif=exif)
    cases = [(wide, upright if exif == "apply" and not is_turned else stored)]
    for sample, expected in cases + [(tall, upright)] * is_turned:
        small = Resize(2, 2, reduced_decoding=True)(sample).image
        assert_allclose(small, np.asarray(expected.resize((2, 2), Image.NEAREST), int), atol=4)
        assert_allclose(sample.image, np.asarray(expected, int), atol=2)
    if not is_turned:
        with pytest.raises(InputError, match=r"a\.jpg: the image is 64 x 96"):
            _ = tall.image


@pytest.mark.parametrize("options", [{}, {"big_tiff": True}, {"compression": "tiff_lzw"}])
def test_a_tiffs_orientation_follows_the_same_rules(build, tmp_path, options):
    path = build(naming(("a.tif", 64, 96), ("./a.tif", 96, 64))).path
    for orientation in range(1, 9):
        tagged = IMAGE.copy()
        tagged.getexif()[0x0112] = orientation
        tagged.save(tmp_path / "a.tif", exif=tagged.getexif(), **options)
        upright, is_turned = ImageOps.exif_transpose(tagged), orientation > 4
        ignoring, applying = (workflow.open(path, tmp_path, exif=e) for e in ("ignore", "apply"))
        assert_array_equal(ignoring[0].image, IMAGE)
        assert_array_equal(applying[0].image, IMAGE if is_turned else upright)
        if is_turned:
            assert_array_equal(ignoring[1].image, upright)


def test_zeros_may_follow_a_jpeg_but_not_replace_its_end(build, tmp_path):
    IMAGE.save(tmp_path / "a.jpg")
    whole = (tmp_path / "a.jpg").read_bytes()
    (tmp_path / "padded.jpg").write_bytes(whole + bytes(5000))
    (tmp_path / "zeroed.jpg").write_bytes(whole[:-30] + bytes(5000))
    source = naming(*[(name, 64, 96) for name in ("a.jpg", "padded.jpg", "zeroed.jpg")])
    intact, padded, zeroed = build(source, images=tmp_path)
    assert_array_equal(padded.image, intact.image)
    for sample in (zeroed, Resize(8, 8, reduced_decoding=True)(zeroed)):
        with pytest.raises(InputError, match=r"zeroed\.jpg: not an image"):
            _ = sample.image


def test_reduced_decoding_hides_no_fault(build, tmp_path):
    IMAGE.save(tmp_path / "a.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-150])
    (tmp_path / "empty.jpg").touch()
    source = naming(("a.jpg", 63, 96), ("cut.jpg", 64, 96), ("empty.jpg", 64, 96))
    messages = "annotated as 63 x 96", "cut.jpg: not an image", "empty.jpg: not an image"
    for sample, message in zip(build(source, images=tmp_path), messages, strict=True):
        with pytest.raises(InputError, match=message):
            _ = Resize(8, 8, reduced_decoding=True)(sample).image


@pytest.fixture
def served(tmp_path):
    """The URL of tmp_path, and the paths that were asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_images_at_a_url(build, tmp_path, served):
    url, asked = served
    (tmp_path / "val" / "a b").mkdir(parents=True)
    for name in ("val/a b/#1.png", "val/2.png", "outside.png"):
        IMAGE.save(tmp_path / name)
    inside = ["a b\\#1.png", "val/2.png", f"{url}/val/2.png"]
    outside = ["..\\outside.png", "/outside.png", "C:\\outside.png", f"{url}/outside.png"]
    names = [*inside, *outside, "%2e%2e/outside.png"]
    path = build(naming(*[(name, 64, 96) for name in names])).path
    dataset = pickle.loads(pickle.dumps(workflow.open(path, f"{url}/val", cache=tmp_path / "kept")))
    for sample in dataset[:3]:
        assert_array_equal(sample.image, IMAGE)
    asked.clear()
    assert_array_equal(dataset[0].image, IMAGE)
    for sample in dataset[3:-1]:
        with pytest.raises(InputError, match="not inside"):
            _ = sample.image
    assert asked == []
    with pytest.raises(InputError, match="no such file"):
        _ = dataset[-1].image


def test_run_takes_a_url_and_reads_sizes_from_it(build, tmp_path, served):
    IMAGE.save(tmp_path / "1.png")
    source = document(((0, 0), [rectangle(1, 1, 9, 9)]))
    assert_array_equal(build(source, images=served[0])[0].image, IMAGE)


class Gathering(LocalFileSystem):
    """Answers for images only once twelve are asked for at the same time."""

    protocol = "gathering"
    barrier = threading.Barrier(12, timeout=20)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gathering://"))

    def cat_file(self, path, **span):
        assert self.storage_options["token"] == "dummy"
        if path.endswith(".png") and int(Path(path).stem) <= 12:
            self.barrier.wait()
        return super().cat_file(path, **span)


def test_the_loader_has_many_remote_reads_in_flight(painted):
    fsspec.register_implementation("gathering", Gathering, clobber=True)
    places = (f"gathering://{place}" for place in (painted.location, *painted.image_folders))
    remote = workflow.open(*places, storage_options={"token": "dummy"})
    options = {
        "transform": Resize(20, 20),
        "collate": DetectionCollation(device=None),
        "threads": 1,
    }
    loaders = (Loader(dataset, 2, False, **options) for dataset in (remote, painted))
    for ours, local in zip(*loaders, strict=True):
        assert_array_equal(ours.images, local.images)
        assert_array_equal(ours.targets[0]["masks"], local.targets[0]["masks"])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_fork_while_a_thread_reads_a_header_leaves_the_child_able_to(tmp_path):
    IMAGE.save(tmp_path / "a.jpg")
    has_begun = threading.Event()

    class Slow(io.BytesIO):
        def read(self, *size):
            if not has_begun.is_set():
                has_begun.set()
                time.sleep(0.2)
            return super().read(*size)

    def read_slowly():
        with open_picture(Slow((tmp_path / "a.jpg").read_bytes())):
            pass

    threading.Thread(target=read_slowly).start()
    assert has_begun.wait(10)
    context = multiprocessing.get_context("fork")
    child = context.Process(target=ImageFolder(str(tmp_path)).header, args=["a.jpg"], daemon=True)
    child.start()
    child.join(10)
    assert child.exitcode == 0
