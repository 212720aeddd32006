import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import host_gpu as harness
import numpy as np
import pytest
from documents import document, random_boxes, random_document, rectangle
from numpy.testing import assert_allclose, assert_array_equal
from scenes import make_store, seeded

from workflow import DeviceError, Loader, ops, training
from workflow.training import (
    Collation,
    DenseCollation,
    DetectionCollation,
    DetrCollation,
    SemanticCollation,
)

torch = pytest.importorskip("torch")


def store_of(folder, client, source, config=None):
    random = np.random.default_rng(0)
    shapes = [(image["height"], image["width"], 3) for image in source["images"]]
    arrays = [random.integers(256, size=shape, dtype=np.uint8) for shape in shapes]
    return make_store(folder, client, source, arrays, config)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory, client):
    """Its semantic masks are uint16, and have ignored pixels."""
    source = random_document(5, images=8, sides=(1, 17, 50, 90), categories=(7, 2, 300))
    config = {"masks.labels": "id", "masks.overlap": "ignore"}
    return store_of(tmp_path_factory.mktemp("random"), client, source, config)


@pytest.fixture(scope="module")
def cells(tmp_path_factory, client):
    corners = np.random.default_rng(0).integers(232, size=(300, 2)).tolist()
    source = document(*[((256, 256), [rectangle(x, y, x + 24, y + 24) for x, y in corners])] * 2)
    return store_of(tmp_path_factory.mktemp("cells"), client, source, {"targets.rois": "none"})


def mixed_samples(dataset):
    """Stored, warped, in several layers, and edited."""
    samples = [seeded(sample, 0) for sample in dataset]
    samples[1] = training.Affine(degrees=40, shear=10)(samples[1])
    samples[2] = training.Mosaic(60, 70)(samples[2])
    samples[3] = training.Mirror(1)(samples[3])
    samples[3].masks[:, ::3] ^= True
    samples[3].semantic[::2] = 2
    return samples


def leaves(batch):
    if isinstance(batch, dict):
        batch = list(batch.values())
    if isinstance(batch, list | tuple):
        return [leaf for part in batch for leaf in leaves(part)]
    return [batch]


def assert_same(batch, expected):
    for got, wanted in zip(leaves(batch), leaves(expected), strict=True):
        if isinstance(wanted, torch.Tensor):
            assert got.is_cuda
            got, wanted = got.cpu().numpy(), wanted.numpy()
        assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize(
    ("collation", "options"),
    [
        (DetectionCollation, {}),
        (DenseCollation, {"multiple": 32}),
        (DetrCollation, {}),
        (SemanticCollation, {}),
        (SemanticCollation, {"ignore_index": -100, "multiple": 32}),
    ],
)
def test_a_batch_is_the_cpus(any_cuda, dataset, collation, options):
    collate = pickle.loads(pickle.dumps(collation(device="cuda", **options)))
    for samples in (mixed_samples(dataset), [dataset[0].select([])]):
        assert_same(collate(samples), collation(device="cpu", **options)(samples))


@pytest.mark.parametrize("overlap_mask", [True, False])
def test_a_yolo_batch_is_the_cpus(any_cuda, dataset, overlap_mask):
    samples = [sample.resize(48, 64) for sample in mixed_samples(dataset)]
    for batch in (samples, [samples[0].select([])]):
        collations = (
            training.YoloCollation(overlap_mask=overlap_mask, device=d) for d in ("cuda", "cpu")
        )
        assert_same(*(collate(batch) for collate in collations))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int32, np.float32, np.int64])
def test_masks_and_index_maps_of_any_dtype(any_cuda, dataset, dtype):
    samples, painter = mixed_samples(dataset), Collation(device="cuda")
    masks, size = [sample.spans for sample in samples], (90, 91)
    values = [(np.arange(len(each)) % 5 - 1).astype(dtype) for each in masks]
    expected = np.full((len(samples), *size), 3).astype(dtype)
    for sample, own, plane in zip(samples, values, expected, strict=True):
        bitmaps = sample.spans.to_bitmaps(*size)
        assert_array_equal(painter._object_masks(sample.spans, size, dtype).cpu(), bitmaps)
        for bitmap, value in zip(bitmaps, own, strict=True):
            plane[bitmap] = value
    for each in (painter, Collation(device="cpu")):
        maps = each._index_maps(masks, size, values, 3).cpu().numpy()
        assert_array_equal(maps, expected, strict=True)


def test_300_cells_are_kilobytes_one_launch_and_no_wait(host_cuda, cells):
    from host_torch import STREAM

    samples, painter = cells[:2], Collation(device="cuda")
    masks, size = [sample.spans for sample in samples], (256, 256)
    DetectionCollation(device="cuda")(samples[:1])  # The first batch has the self-check.
    for paint in (
        lambda: painter._batch_masks(masks, [size] * 2, np.uint8),
        lambda: painter._index_maps(masks, size, [np.arange(300)] * 2),
    ):
        host_cuda.clear_counts()
        paint()
        assert (host_cuda.launches.total(), host_cuda.streams) == (1, {STREAM})
        assert (host_cuda.counts["uploads"], host_cuda.counts["waits"]) == (1, 0)
        assert host_cuda.counts["uploaded"] < 2 * 60_000  # Their bitmaps have 20 MB an image.
    pixels = 2 * 256 * 256
    for collation, launches, most in [
        (DetectionCollation, 1, 140_000),
        (DenseCollation, 1, 140_000),
        (DetrCollation, 1, 140_000 + pixels),
        (SemanticCollation, 1, 140_000),
    ]:
        host_cuda.clear_counts()
        collation(device="cuda")(samples)
        assert (host_cuda.launches.total(), host_cuda.counts["waits"]) == (launches, 0)
        assert host_cuda.counts["uploaded"] - 3 * 4 * pixels <= most


def test_a_batch_from_another_thread_is_finished(host_cuda, dataset):
    collate = DetectionCollation(device="cuda")
    collate(dataset[:1])
    host_cuda.clear_counts()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(collate, dataset[:4]).result()
    assert host_cuda.counts["waits"] == 1
    host_cuda.wait()
    assert host_cuda.counts["waits"] == 1, "work was queued after the wait"


def test_it_is_finished_without_cupy_too(host_cuda, dataset, monkeypatch):
    """Copies then wait, but a kernel of torch may come after them."""
    waited = []
    monkeypatch.setattr("workflow.gpu.open_gpu", harness.find_none)
    monkeypatch.setattr("workflow.training.collate.cuda_devices.find_spec", lambda _: None)
    monkeypatch.setattr(torch.cuda, "current_stream", waited.append)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(SemanticCollation(device="cuda"), dataset[:2]).result()
    assert waited == [torch.device("cuda", 0)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_is_refused_before_it_touches_pinned_memory(host_cuda, dataset):
    collate, boxes = DetectionCollation(device="cuda"), torch.ones(1, 4).to("cuda")
    calls = [partial(collate, list(dataset[:1])), partial(ops.box_iou, boxes, boxes)]
    for call in calls * 3:
        call()
    if (child := os.fork()) == 0:
        refused = 0
        try:
            for call in calls:
                with pytest.raises(DeviceError, match=r"forked .* num_workers=0"):
                    call()
                refused += 1
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("threads", [0, 3])
def test_batches_are_right_on_a_busy_device_and_another_stream(real_gpu, dataset, threads):
    """Copies lag far behind here, so pinned memory that was reused too soon would show."""

    def batches(device):
        return Loader(dataset, 2, collate=DetectionCollation(device=device), threads=threads)

    list(batches("cuda"))
    torch.cuda._sleep(300_000_000)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert_same(list(batches("cuda")), list(batches("cpu")))


def test_targets_from_uploaded_runs(any_cuda, dataset):
    samples, random = mixed_samples(dataset), np.random.default_rng(0)
    masks = DenseCollation()(samples).gt_masks
    rois = random_boxes(random, len(samples), 50, extent=60) - 10
    matches = random.integers(-1, masks.shape[1], rois.shape[:-1])
    runs = DenseCollation(masks="runs", device="cuda")(samples).gt_masks
    on_host = DenseCollation(masks="runs")(samples).gt_masks
    given = [torch.from_numpy(each).to("cuda") for each in (rois, matches)]
    for options in ({}, {"sample_ratio": 0, "aligned": True, "mask_size": (5, 9)}):
        exact = ops.mask_targets(rois, on_host, matches, **options)
        assert_allclose(exact, ops.mask_targets(rois, masks, matches, **options), atol=1e-5)
        for each in (runs, on_host, on_host.to("cuda")):
            targets = ops.mask_targets(given[0], each, given[1], **options)
            assert_array_equal(targets.cpu().numpy(), exact, strict=True)


def test_targets_from_runs_are_one_launch_without_a_bitmap(host_cuda, cells):
    collate = DenseCollation(masks="runs", device="cuda")
    rois, matches = torch.ones(2, 8, 4).to("cuda"), torch.full((2, 8), 299).to("cuda")
    ops.mask_targets(rois, collate(cells[:2]).gt_masks, matches)
    host_cuda.clear_counts()
    runs = collate(cells[:2]).gt_masks
    uploads = host_cuda.counts["uploads"]
    ops.mask_targets(rois, runs, matches)
    assert host_cuda.launches == {"batch_targets": 1}
    assert (host_cuda.counts["uploads"], host_cuda.counts["waits"]) == (uploads, 0)


@pytest.mark.parametrize("is_installed", [False, True])
def test_without_a_working_cupy_the_cpu_paints(
    host_cuda, dataset, monkeypatch, recwarn, is_installed
):
    monkeypatch.setattr("workflow.gpu.open_gpu", harness.find_none)
    monkeypatch.setattr("workflow.training.collate.cuda_devices.find_spec", lambda _: is_installed)
    for collation in (DetectionCollation, DenseCollation, SemanticCollation):
        assert_same(collation(device="cuda")(dataset[:4]), collation(device="cpu")(dataset[:4]))
    assert not host_cuda.launches
    assert sum("painted on the CPU" in str(each.message) for each in recwarn) == is_installed


def test_a_gpu_that_paints_otherwise_is_refused(host_cuda, dataset, monkeypatch):
    start = host_cuda.start
    monkeypatch.setattr(
        host_cuda, "start", lambda name, *rest: "maps" in name or start(name, *rest)
    )
    with pytest.raises(DeviceError, match="failed the self-check: its index maps"):
        DetectionCollation(device="cuda")(dataset[:1])
