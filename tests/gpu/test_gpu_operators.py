import numpy as np
import pytest
from documents import random_boxes, random_document
from numpy.testing import assert_allclose, assert_array_equal

from workflow import InputError, ops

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
    (ops.balanced_sample, (np.float32(MATCHES), 64), {"seed": 3}),
    (ops.box_encode, (SAMPLES, np.float32(MATCHES), CANDIDATES, TRUTH), {"means": (0, 1, 0, 1)}),
    (ops.box_encode, (SAMPLES > 0, MATCHES, np.float64(CANDIDATES[0]), TRUTH), {}),
    (ops.box_encode, (SAMPLES[0, :0], MATCHES[0, :0], NONE, NONE), {}),
    (ops.box_decode, (DELTAS, CANDIDATES[:1]), {"std2": 0.2, "clip": 0.3, "format": "corner"}),
    (ops.box_decode, (np.float64(DELTAS), np.asfortranarray(CANDIDATES)), {}),
    (ops.box_iou, (CANDIDATES, TRUTH[0]), {}),
    (ops.box_iou, (TRUTH[0, 0], np.float16(CANDIDATES), "center"), {}),
    (ops.bipartite_matching, (np.round(DELTAS, 1),), {"threshold": 0.1}),
    (ops.bipartite_matching, (MATCHES, True, 5, 1), {}),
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
    (ops.mask_targets, (ROIS, MASKS[0], OWNERS)),
    (ops.match, (TRUTH, spoilt(CANDIDATES, np.nan))),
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
def test_errors_are_the_cpus(any_gpu, operator, arguments):
    with pytest.raises(InputError) as expected:
        operator(*arguments)
    with pytest.raises(InputError) as raised:
        operator(*each_array(any_gpu.upload, arguments))
    assert str(raised.value) == str(expected.value)


def test_host_arguments_are_uploaded(any_gpu, build):
    anchors = ops.fpn_anchors((96, 128))
    matches = ops.match(any_gpu.upload(TRUTH), anchors, 0.3, 0.7, True)
    assert_array_equal(any_gpu.download(matches), ops.match(TRUTH, anchors, 0.3, 0.7, True))
    for sample in build(random_document(3, images=6)):
        owners = (OWNERS[0] % (len(sample.labels) + 1) - 1).tolist()
        targets = sample.mask_targets(any_gpu.upload(ROIS[0]), owners)
        assert_array_equal(any_gpu.download(targets), sample.mask_targets(ROIS[0], owners))


@pytest.mark.gpu
@pytest.mark.parametrize(("operator", "arguments", "options"), CALLS)
def test_cuda_tensors(real_gpu, operator, arguments, options):
    torch = pytest.importorskip("torch")

    def tensor(array):
        return torch.tensor(array, device="cuda", requires_grad=array.dtype.kind == "f")

    results = as_list(operator(*each_array(tensor, arguments), **options))
    assert all(result.is_cuda for result in results)
    assert_agree([result.cpu().numpy() for result in results], operator(*arguments, **options))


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
        assert_allclose(ops.mask_targets(*late).cpu(), expected, atol=1e-5)
        halved = ops.mask_targets(late[0], late[1].bfloat16(), late[2])
        assert halved.dtype == torch.bfloat16
        assert_allclose(halved.float().cpu(), expected, atol=5e-3)
