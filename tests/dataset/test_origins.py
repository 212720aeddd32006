"""Batches hold no float64, which Apple's MPS lacks, and their origins are still exact."""

import numpy as np
import pytest
import scenes
from scenes import geometry_of

from workflow import InputError, ops, training
from workflow.dataset.samples.origins import pack_origin, unpack_origin

torch = pytest.importorskip("torch")
pytest.importorskip("torchvision")
TRANSFORM = training.Compose([training.Expand(1, 1.7), training.Resize(37, 53), training.Mirror(1)])
COLLATIONS = {
    name: getattr(training, name) for name in dir(training) if name.endswith("Collation")
} | {
    "priors": lambda **options: training.SsdCollation(np.float64(ops.ssd300_priors()), **options),
    "multi-hot": lambda **options: training.ClassificationCollation(multi_hot=True, **options),
}
COLLATIONS.pop("Collation", None)


@pytest.fixture(scope="module")
def samples(tmp_path_factory, client):
    folder = tmp_path_factory.mktemp("origins")
    dataset = scenes.painted_store(folder, client, 6, {"targets.rois": "jitter"})
    return [TRANSFORM(scenes.seeded(sample, sample.index)) for sample in dataset]


@pytest.mark.parametrize("name", COLLATIONS)
def test_no_batch_has_a_float64(samples, name):
    leaves = torch.utils._pytree.tree_leaves(COLLATIONS[name](device="cpu")(samples))
    dtypes = {leaf.dtype for leaf in leaves if isinstance(leaf, torch.Tensor)}
    assert dtypes and torch.float64 not in dtypes


def test_an_origin_loses_nothing(samples):
    for index, sample in zip([0, 2**24 + 1, 2**31, 2**32 - 1], samples, strict=False):
        y, x = map(list, geometry_of(sample))
        origin = torch.from_numpy(pack_origin((2**60 - 1, index, index // 2), y, x))
        assert unpack_origin(origin.numpy()) == ((2**60 - 1, index, index // 2), y, x)
        identity, *axes = unpack_origin(sample.origin)
        assert (identity[2], axes) == (sample.index, [y, x])


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_results_are_the_same_after_lightning_has_cast_the_batch(samples, precision):
    plugins = pytest.importorskip("lightning.pytorch.plugins")
    dataset, cast = samples[0].dataset, plugins.HalfPrecision(precision).convert_input
    targets = training.DetectionCollation()(samples).targets
    predictions = [target | {"scores": torch.ones(len(target["labels"]))} for target in targets]
    expected = dataset.to_coco_results(predictions, samples)
    boxes = np.concatenate([dataset[sample.index].boxes_as("xywh") for sample in samples])
    np.testing.assert_allclose([result["bbox"] for result in expected], boxes, atol=1e-3)
    assert cast(targets)[0]["boxes"].element_size() == 2
    batches = [kind(device="cpu") for kind in (training.SsdCollation, training.DenseCollation)]
    for origins in (cast(targets), *(cast(collate(samples)).origins for collate in batches)):
        assert dataset.to_coco_results(predictions, origins) == expected


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.int32])
def test_an_origin_that_was_cast_is_refused(samples, dtype):
    origins = training.SsdCollation(device="cpu")(samples[:1]).origins.to(dtype)
    with pytest.raises(InputError, match="Keep it as int64"):
        samples[0].dataset.to_coco_results([{"boxes": [], "labels": [], "scores": []}], origins)
