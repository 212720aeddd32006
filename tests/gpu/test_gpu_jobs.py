import numpy as np
import pytest
from documents import document, random_boxes, random_document, rectangle
from host_gpu import SOURCE
from numpy.testing import assert_array_equal
from oracles import CASES, assert_same_values

import workflow
from workflow import DeviceError
from workflow.gpu.cuda_kernels import CUDA_KERNELS
from workflow.gpu.self_check import PARTS, check_once
from workflow.kernels.backend import CPU
from workflow.kernels.masks.merge import KEEP_OVERLAPS
from workflow.kernels.masks.spans import Spans

JITTER = {"targets.rois": "jitter", "targets.jitter_copies": 4}
ANCHORS = {"targets.rois": "anchors", "targets.num_rois": 32}


@pytest.fixture
def compare(build):
    def run(source, config=None):
        on_gpu, on_cpu = build(source, config, device="cuda"), build(source, config, device="cpu")
        assert on_cpu.summary.devices == {"CPU": len(on_cpu)}
        assert_same_values(on_gpu.path, on_cpu.path)
        return on_gpu

    return run


def test_the_real_sample(any_gpu, compare, real_data):
    dataset = compare(real_data / "coco" / "instances.json", JITTER)
    assert dataset.summary.devices == {any_gpu.name: len(dataset)}
    assert f" s on {any_gpu.name}\n" in str(dataset.summary)


@pytest.mark.parametrize(
    ("seed", "config"),
    list(
        enumerate(
            [
                {
                    "masks.overlap": "ignore",
                    "masks.unlabelled": "ignore",
                    "targets.dtype": "float32",
                },
                {"masks.labels": "id", "targets.sample_ratio": 0, "targets.aligned": True},
                {"masks.instance": False, "targets.dtype": "bool", "targets.mask_size": [5, 1]},
                {"targets.rois": "none", "store.partition_size": 7},
                JITTER | {"targets.sample_ratio": 3, "targets.mask_size": [7, 33]},
                ANCHORS,
                ANCHORS | {"targets.anchors": "ssd300-voc"},
            ]
        )
    ),
)
def test_random_geometry(any_gpu, compare, seed, config):
    compare(random_document(seed, categories=(7, 2, 300)), config)


def test_many_objects_and_many_tiles(any_gpu, compare):
    source = random_document(8, images=3, sides=(60,), most=200)
    large = random_document(9, images=1, sides=(1100, 2100))
    source["images"] += [large["images"][0] | {"id": 9}]
    source["annotations"] += [entry | {"image_id": 9} for entry in large["annotations"]]
    assert max(len(sample.labels) for sample in compare(source)) > 64


def test_proposals_with_vast_boxes_and_images_without_any(any_gpu, compare, tmp_path):
    boxes = random_boxes(np.random.default_rng(0), 20, 50, extent=60, whole=True)
    boxes[:, 0], boxes[:, 1] = [-9e6, -9e6, 9e6, 9e6], [5, 5, 5, 9]
    np.savez(tmp_path / "proposals.npz", ids=np.arange(1, 21), boxes=boxes)
    config = {"targets.proposals": tmp_path / "proposals.npz", "targets.matcher": "low-quality"}
    compare(random_document(10), config | {"targets.append_boxes": False})
    vast = rectangle(2, 3, 30, 20) | {"bbox": [-9e4, -3e3, 2e5, 9e6]}
    compare(document(((40, 50), [vast])), {"targets.sample_ratio": 0, "targets.dtype": "float32"})


def test_images_without_objects(any_gpu, compare):
    compare(document(((4, 5), []), ((6, 3), [])), JITTER)


def test_launches_waits_and_bytes_do_not_follow_objects_or_pixels(host_gpu, build, real_data):
    device = host_gpu()
    build(CASES / "clean.json", device="cuda")
    device.clear_counts()
    config = JITTER | {"store.partition_size": 1000, "targets.jitter_copies": 1}
    dataset = build(real_data / "coco" / "instances.json", config, device="cuda")
    assert (device.launches.total(), device.counts["waits"]) == (12, 7)
    assert device.counts["uploads"] <= 13 and device.counts["uploaded"] / len(dataset) < 30_000
    assert device.counts["downloaded"] / len(dataset) < 40_000


def scattered_squares(side):
    """`mask_frames`' arguments for an empty image between two that have 32 objects a tile."""
    count, random = side**2 // 128, np.random.default_rng(0)
    x, y = random.integers(side - 5, size=(2, 2 * count, 1)) + np.zeros(5, int)
    table = np.stack([x + np.arange(5), y, y + 5], axis=-1).reshape(-1, 3).astype(np.uint16)
    edges, corners = np.arange(2 * count + 1) * 5, range(0, side, 64)
    order = np.append(random.permutation(count), count + random.permutation(count))
    tiles = np.array([[i, top, left] for i in range(3) for top in corners for left in corners])
    return (
        Spans(table, edges[:-1], edges[1:]), order, np.array([0, 1, 1, 2]) * count, tiles,
        (64, 64), KEEP_OVERLAPS, [np.arange(2 * count + 2, dtype=np.uint16)],
    )  # fmt: skip


def test_merging_a_large_crowded_image_takes_bytes_in_step_with_its_area(host_gpu):
    costs = []
    for side in (704, 1408):
        device, arguments = host_gpu(), scattered_squares(side)
        (frames, coverage), expected = device.mask_frames(*arguments), CPU.mask_frames(*arguments)
        assert frames == expected[0]
        assert_array_equal(coverage.visible, expected[1].visible)
        assert_array_equal(coverage.covered, expected[1].covered)
        assert device.launches["merge_tiles"] == 1
        costs.append(device.counts["uploaded"] + device.counts["downloaded"])
    assert costs[1] < 4.5 * costs[0]
    small = host_gpu(budget=8 << 20)
    assert small.mask_frames(*arguments)[0] == frames
    assert small.launches["merge_tiles"] > 10
    # Each batch takes a few bytes for every object, but only its own objects' spans.
    assert small.counts["uploaded"] / small.launches["merge_tiles"] < arguments[0].table.nbytes


def test_batches_fit_the_budget(host_gpu, compare):
    device = host_gpu(budget=20_000)
    compare(random_document(11), ANCHORS)
    assert device.launches["rasterise_polygons"] > 5
    assert device.releases == 0


def test_a_batch_is_halved_when_memory_runs_out(host_gpu, compare):
    device = host_gpu(memory=3_000_000)
    compare(random_document(12), ANCHORS | {"targets.anchors": "ssd300-coco"})
    assert device.releases > 3


def test_too_little_memory_for_anything_is_explained(host_gpu, build):
    device = host_gpu()
    build(CASES / "clean.json", device="cuda")
    device._memory = 1000
    with pytest.raises(DeviceError, match=r"out of memory, even for one .* --device cpu"):
        build(CASES / "clean.json", device="cuda")


def test_the_self_check_runs_every_kernel_in_every_dtype(host_gpu):
    device = host_gpu()
    for part in PARTS:
        check_once(device, part)
    assert set(device.launches) == {name for each in CUDA_KERNELS for name in each.names.values()}


def test_a_gpu_that_differs_stops_the_run_before_it_writes(host_gpu, client, tmp_path):
    rounding = "(slope * float64(step))) + 0.5"
    assert rounding in SOURCE.read_text()
    (tmp_path / SOURCE.name).write_text(SOURCE.read_text().replace(rounding, rounding + " - 1e-14"))
    host_gpu(source=tmp_path / SOURCE.name)
    with pytest.raises(DeviceError, match="failed the self-check: its outlines"):
        workflow.run(CASES / "clean.json", tmp_path / "out", client=client, device="cuda")
    assert not (tmp_path / "out").exists()
