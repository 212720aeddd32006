import gc
import re
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from documents import random_boxes, random_document
from numpy.testing import assert_allclose, assert_array_equal

from workflow import DeviceError, InputError, gpu, ops

RANDOM = np.random.default_rng(0)
TRUTH, CANDIDATES = random_boxes(RANDOM, 2, 9, whole=True), random_boxes(RANDOM, 2, 700, whole=True)
TRUTH[1, 3], TRUTH[0, 8] = TRUTH[1, 2], [900, 900, 910, 910]
MATCHES = RANDOM.integers(-1, 9, (2, 700))
SAMPLES = np.float32(RANDOM.integers(-1, 2, (2, 700)))
MASKS = RANDOM.random((2, 9, 70, 90)) < 0.5
ROIS, OWNERS = CANDIDATES[:, :40] * np.float32(0.93) - 15, MATCHES[:, :40]
VAST = np.float32([[-9e6, -2e3, 9e6, 5e3], [30, 30, 10, 10], [5, 5, 5, 5]])
DELTAS = np.float32(RANDOM.normal(size=(2, 700, 4)))
NONE = np.zeros((0, 4), np.float32)
DENSE = {"num_rois": 40, "num_classes": 3, "mask_size": (5, 8)}

CALLS = [
    (ops.match, (TRUTH, CANDIDATES, 0.3, 0.5), {}),
    (ops.match, (TRUTH, CANDIDATES[0], 0.3, 0.7, True), {}),
    (ops.match, (np.float64(TRUTH), CANDIDATES, 0.3, 0.7, True), {}),
    (ops.match, (NONE, CANDIDATES[0], 0.0, 0.0, True), {}),
    (ops.match, (TRUTH[0], NONE, 0.3, 0.7, True), {}),
    (ops.ssd_match, (TRUTH, CANDIDATES), {}),
    (ops.ssd_match, (TRUTH, CANDIDATES[:, :4]), {}),
    (ops.ssd_match, (TRUTH, CANDIDATES), {"method": "torchvision"}),
    (ops.box_encoder, (TRUTH, MATCHES[:, :9] + 2, CANDIDATES[0]), {}),
    (ops.box_encoder, (TRUTH, MATCHES[:, :9] + 2, CANDIDATES[0]), {"offset": True}),
    (ops.box_encoder, (np.float64(TRUTH[0]), MATCHES[0, :9], CANDIDATES[0]), {"offset": True}),
    (ops.box_encoder, (NONE, MATCHES[0, :0], CANDIDATES[0]), {}),
    (ops.balanced_sample, (np.float32(MATCHES), 64), {"seed": 3}),
    (ops.box_encode, (SAMPLES, np.float32(MATCHES), CANDIDATES, TRUTH), {"means": (0, 1, 0, 1)}),
    (ops.box_encode, (SAMPLES > 0, MATCHES, np.float64(CANDIDATES[0]), TRUTH), {}),
    (ops.box_encode, (np.int8(SAMPLES), MATCHES, CANDIDATES, TRUTH), {}),
    (ops.box_encode, (SAMPLES, np.int32(MATCHES), CANDIDATES, TRUTH), {}),
    (ops.box_encode, (SAMPLES[0, :0], MATCHES[0, :0], NONE, NONE), {}),
    (ops.box_decode, (DELTAS, CANDIDATES[:1]), {"std2": 0.2, "clip": 0.3, "format": "corner"}),
    (ops.box_decode, (np.float64(DELTAS), np.asfortranarray(CANDIDATES)), {}),
    (ops.box_decode, (DELTAS, np.float64(CANDIDATES[0])), {}),
    (ops.box_iou, (CANDIDATES, TRUTH[0]), {}),
    (ops.box_iou, (TRUTH[0, 0], TRUTH[0, 0]), {}),
    (ops.box_iou, (TRUTH[0, 0], np.float16(CANDIDATES), "center"), {}),
    (ops.bipartite_matching, (np.round(DELTAS, 1),), {"threshold": 0.1}),
    (ops.bipartite_matching, (np.asfortranarray(DELTAS[0, :30]),), {"threshold": 0.1}),
    (ops.bipartite_matching, (MATCHES, True, 5, 1), {}),
    (ops.bipartite_matching, (DELTAS[:, :0],), {"threshold": 0.1}),
    (ops.mask_targets, (ROIS, MASKS, OWNERS), {}),
    (ops.mask_targets, (ROIS, np.float64(MASKS), OWNERS), {"sample_ratio": 0, "aligned": True}),
    (ops.mask_targets, (ROIS, np.asfortranarray(MASKS, np.int16), np.int8(OWNERS)), {}),
    (ops.mask_targets, (VAST, MASKS[0], np.arange(3)), {"sample_ratio": 0, "aligned": True}),
    (ops.mask_targets, (VAST, MASKS[0], np.arange(3)), {"aligned": True, "mask_size": (9, 1)}),
    (ops.mask_targets, (ROIS / 30, MASKS[..., :1, :2], OWNERS), {}),
    (ops.mask_targets, (ROIS / 30, MASKS[..., :2, :2], OWNERS), {}),
    (ops.mask_targets, (NONE, MASKS[0], np.arange(0)), {}),
    (ops.mask_targets, (VAST, MASKS[0, :0], np.full(3, -1)), {}),
    (ops.mrcnn_mask_target, (ROIS, np.float32(MASKS), OWNERS, OWNERS % 4), DENSE),
    (ops.mrcnn_mask_target, (ROIS, MASKS, OWNERS, OWNERS % 4), DENSE | {"copy": True}),
]


def spoilt(array, value, dtype=None):
    copy = np.array(array, dtype)
    copy.flat[-3] = value
    return copy


BAD_CALLS = [
    (ops.mask_targets, (ROIS, MASKS, spoilt(OWNERS, 9))),
    (ops.mask_targets, (ROIS, MASKS, spoilt(OWNERS, 0.5, np.float32))),
    (ops.mask_targets, (ROIS, MASKS, spoilt(OWNERS, np.nan, np.float32))),
    (ops.mask_targets, (spoilt(ROIS, np.inf), MASKS, OWNERS)),
    (ops.mask_targets, (spoilt(ROIS, np.nan), MASKS, OWNERS)),
    (ops.mask_targets, (ROIS, MASKS, spoilt(OWNERS, 2**62))),
    (ops.match, (TRUTH, spoilt(CANDIDATES, np.nan))),
    (ops.ssd_match, (spoilt(TRUTH, np.nan), CANDIDATES)),
    (ops.ssd_match, (TRUTH, spoilt(CANDIDATES, -np.inf))),
    (ops.box_encoder, (TRUTH, spoilt(MATCHES[:, :9], 0.5, np.float32), CANDIDATES[0])),
    (ops.box_iou, (spoilt(TRUTH, np.inf), CANDIDATES)),
    (ops.bipartite_matching, (spoilt(DELTAS, np.nan), False, 0.1)),
    (ops.box_decode, (spoilt(DELTAS, np.nan), CANDIDATES)),
    (ops.box_encode, (np.ones((2, 700)), spoilt(MATCHES, 9), CANDIDATES, TRUTH)),
    (ops.box_encode, (np.ones((2, 700)), MATCHES % 9, spoilt(CANDIDATES, 1e4), TRUTH)),
]


def each_array(convert, values):
    return [convert(value) if isinstance(value, np.ndarray) else value for value in values]


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def assert_agree(results, expected):
    for result, array in zip(results, as_list(expected), strict=True):
        assert (result.shape, result.dtype) == (array.shape, array.dtype)
        assert_allclose(result, array, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("operator", "arguments", "options"), CALLS)
def test_results_are_the_cpus_and_stay_on_the_gpu(any_gpu, operator, arguments, options):
    def upload(array):
        return any_gpu.upload(array.T).T if array.flags.f_contiguous else any_gpu.upload(array)

    results = as_list(operator(*each_array(upload, arguments), **options))
    assert all(hasattr(result, "__cuda_array_interface__") for result in results)
    assert_agree(map(any_gpu.download, results), operator(*arguments, **options))


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize(("operator", "arguments"), BAD_CALLS)
def test_an_invalid_value_is_named_as_on_the_cpu_but_later(any_gpu, operator, arguments):
    """The stand-in also fails any kernel that uses an index out of range."""
    with pytest.raises(InputError) as expected:
        operator(*arguments)
    place, remedy = re.fullmatch(r"(.*?\]) .*\. (.*)", str(expected.value)).groups()
    operator(*each_array(any_gpu.upload, arguments))
    with pytest.raises(InputError, match=f"^{re.escape(place)} .*{re.escape(remedy)}$"):
        ops.synchronize()
    ops.synchronize()


def test_invalid_targets_are_nan_and_stop_the_next_call(any_gpu):
    rois, masks, owners = map(any_gpu.upload, (ROIS, MASKS, spoilt(OWNERS, 9)))
    targets = any_gpu.download(ops.mask_targets(rois, masks, owners))
    assert np.argwhere(np.isnan(targets).any(axis=(2, 3))).tolist() == [[1, 37]]
    assert np.isnan(targets[1, 37]).all()
    with pytest.raises(InputError, match=r"mask_targets: matches\[1, 37\]"):
        ops.box_iou(rois, rois)
    with pytest.raises(InputError, match="the same leading axes"):
        ops.mask_targets(rois, masks[0], owners)


def test_an_invalid_value_in_the_last_call_is_printed_on_exit(host_gpu):
    program = f"""
import sys
sys.path[:0] = {sys.path!r}
import host_gpu, numpy as np
from workflow import gpu, ops
host_gpu.install()
gpu.open_gpu().checked.add("boxes")
ops.box_iou(gpu.open_gpu().upload(np.float32([0, 0, np.nan, 1])), [0, 0, 1, 1])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "box_iou: lhs[2] was invalid" in result.stderr


@pytest.mark.parametrize(
    ("kernel", "operator", "arguments", "part"),
    [
        ("fill_ious", ops.box_iou, (TRUTH, TRUTH), "IoUs"),
        ("batch_targets", ops.mask_targets, (ROIS, MASKS, OWNERS), "mask targets"),
        ("flag_outside", ops.match, (TRUTH, TRUTH), "value checks"),
    ],
)
def test_a_gpu_that_skips_a_kernel_is_refused(host_gpu, kernel, operator, arguments, part):
    device = host_gpu()
    start = device.start
    device.start = lambda name, *rest: kernel in name or start(name, *rest)
    for _ in range(2):
        with pytest.raises(DeviceError, match=f"failed the self-check: its {part}"):
            operator(*each_array(device.upload, arguments))


def test_host_arguments_are_uploaded(any_gpu, build):
    anchors = ops.fpn_anchors((96, 128))
    matches = ops.match(any_gpu.upload(TRUTH), anchors, 0.3, 0.7, True)
    assert_array_equal(any_gpu.download(matches), ops.match(TRUTH, anchors, 0.3, 0.7, True))
    for sample in build(random_document(3, images=6)):
        owners = (OWNERS[0] % (len(sample.labels) + 1) - 1).tolist()
        targets = sample.mask_targets(any_gpu.upload(ROIS[0]), owners)
        assert_array_equal(any_gpu.download(targets), sample.mask_targets(ROIS[0], owners))


def tensor(array, has_grad=False):
    """On the CUDA device, in the array's own memory order."""
    import torch

    copy = torch.from_numpy(array.copy("K")).to("cuda")
    return copy.requires_grad_(has_grad and array.dtype.kind == "f")


@pytest.mark.parametrize(
    ("operator", "arguments", "options"), [c for c in CALLS if c[1][0] is not VAST]
)
def test_cuda_tensors(any_cuda, operator, arguments, options):
    """The second call is recorded, and the third, on other values, replays it if it can."""
    reversed_ = each_array(lambda array: np.ascontiguousarray(array[::-1]), arguments)
    for values, has_grad in [(arguments, True), (arguments, False), (reversed_, False)]:
        tensors = each_array(partial(tensor, has_grad=has_grad), values)
        results = as_list(operator(*tensors, **options))
        assert all(result.is_cuda and not result.requires_grad for result in results)
        assert_agree([result.cpu().numpy() for result in results], operator(*values, **options))


def test_a_replay_follows_each_argument_and_checks_its_values(any_cuda):
    one, other, stds = tensor(TRUTH), tensor(TRUTH[::-1]), tensor(np.float32([1, 1, 1, 1]))
    encodable = each_array(tensor, (np.int8(SAMPLES), MATCHES, CANDIDATES, TRUTH))
    for _ in range(3):
        ops.box_iou(one, one)
        first = ops.box_encode(*encodable, stds=stds)[0].cpu()
        ops.mask_targets(*each_array(tensor, (ROIS, MASKS, OWNERS)))
    assert_allclose(ops.box_iou(one, other).cpu(), ops.box_iou(TRUTH, TRUTH[::-1]), atol=1e-6)
    assert_allclose(ops.box_encode(*encodable, stds=stds.mul_(2))[0].cpu(), first / 2)
    ops.mask_targets(*each_array(tensor, (ROIS, MASKS, spoilt(OWNERS, 9))))
    with pytest.raises(InputError, match=r"mask_targets: matches\[1, 37\] .* under 9"):
        ops.synchronize()


def test_a_recorded_call_holds_no_tensor(any_cuda):
    gc.disable()
    try:
        for _ in range(3):
            arguments = each_array(tensor, (ROIS[:, :7].copy(), MASKS, OWNERS[:, :7].copy()))
            alive = list(map(weakref.ref, [*arguments, ops.mask_targets(*arguments)]))
            del arguments
            assert [each() is None for each in alive] == [True] * 4
    finally:
        gc.enable()


def test_threads_that_open_a_gpu_at_once_share_it(monkeypatch):
    together = threading.Barrier(2)

    def load(number):
        with suppress(threading.BrokenBarrierError):
            together.wait(0.2)
        return object()

    monkeypatch.setitem(sys.modules, "workflow.gpu.cuda", SimpleNamespace(CudaGpu=load))
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(gpu.open_gpu, [99, 99])
    assert one is other


def test_tensors_beside_host_arrays_and_in_half_precision(any_cuda):
    halved = ops.mask_targets(ROIS, tensor(MASKS).bfloat16(), OWNERS.tolist())
    assert str(halved.dtype) == "torch.bfloat16"
    assert_allclose(halved.float().cpu(), ops.mask_targets(ROIS, MASKS, OWNERS), atol=5e-3)
    with pytest.raises(InputError, match="must hold numbers"):
        ops.box_iou(tensor(np.complex64(TRUTH)), TRUTH)


@pytest.mark.parametrize(
    ("operator", "arguments", "options", "launches", "uploads"),
    [
        (ops.mask_targets, (ROIS, MASKS, OWNERS), {}, 1, 0),
        (ops.mrcnn_mask_target, (ROIS, MASKS, OWNERS, OWNERS), DENSE, 2, 0),
        (ops.box_encode, (np.int8(SAMPLES), MATCHES, CANDIDATES, TRUTH), {}, 1, 0),
        (ops.box_decode, (DELTAS, CANDIDATES), {}, 2, 0),
        (ops.box_iou, (TRUTH, CANDIDATES), {}, 2, 0),
        (ops.match, (TRUTH, CANDIDATES), {}, 2, 0),
        (ops.match, (TRUTH, CANDIDATES, 0.3, 0.7, True), {}, 4, 0),
        (ops.ssd_match, (TRUTH, CANDIDATES), {}, 5, 0),
        (ops.box_encoder, (TRUTH, MATCHES[:, :9].copy(), CANDIDATES[0]), {}, 6, 0),
        (ops.balanced_sample, (MATCHES,), {"seed": 0}, 1, 1),
        (ops.bipartite_matching, (DELTAS,), {"threshold": 0.1}, 2, 0),
    ],
)
def test_a_call_does_not_wait(
    host_cuda, monkeypatch, operator, arguments, options, launches, uploads
):
    from host_torch import STREAM

    tensors = each_array(tensor, arguments)
    operator(*tensors, **options)  # The first call has the self-check.
    operator(*tensors, **options)
    host_cuda.clear_counts()
    if operator not in (ops.balanced_sample, ops.bipartite_matching):
        monkeypatch.delattr("workflow.ops.dispatch.TorchCall")  # A replay converts nothing.
    operator(*tensors, **options)
    counts = host_cuda.counts
    assert (counts["waits"], counts["downloaded"], counts["uploads"]) == (0, 0, uploads)
    assert (host_cuda.launches.total(), host_cuda.streams) == (launches, {STREAM})


@pytest.mark.gpu
def test_work_is_queued_on_the_callers_stream(real_gpu):
    torch = pytest.importorskip("torch")
    expected = ops.mask_targets(ROIS, MASKS, OWNERS)
    given = [torch.tensor(array, device="cuda") for array in (ROIS, MASKS, OWNERS)]
    late = [torch.zeros_like(tensor) for tensor in given]
    ops.mask_targets(*late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # Any other stream would read the zeros.
        for target, tensor in zip(late, given, strict=True):
            target.copy_(tensor)
        targets = ops.mask_targets(*late)
        assert not torch.cuda.current_stream().query(), "it waited"
        assert_allclose(targets.cpu(), expected, atol=1e-5)


@pytest.mark.gpu
def test_a_call_can_be_captured_in_a_graph(real_gpu):
    torch = pytest.importorskip("torch")
    rois, masks, owners = (torch.tensor(array, device="cuda") for array in (ROIS, MASKS, OWNERS))
    ops.mask_targets(rois, masks, owners)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        targets = ops.mask_targets(rois, masks, owners)
    masks.logical_not_()
    graph.replay()
    assert_allclose(targets.cpu(), ops.mask_targets(ROIS, ~MASKS, OWNERS), atol=1e-5)


@pytest.mark.gpu
def test_tensors_on_a_gpu_that_is_not_the_current_one(real_gpu):
    torch = pytest.importorskip("torch")
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    given = [torch.tensor(array, device="cuda:1") for array in (ROIS, MASKS, OWNERS)]
    for _ in range(3):
        targets = ops.mask_targets(*given)
        assert (targets.get_device(), torch.cuda.current_device()) == (1, 0)
        assert_allclose(targets.cpu(), ops.mask_targets(ROIS, MASKS, OWNERS), atol=1e-5)
    with pytest.raises(InputError, match="on GPUs 0 and 1"):
        ops.mask_targets(given[0].to("cuda:0"), *given[1:])
