"""These run where torch and torchvision are installed; the package does not need them."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import scenes
from numpy.testing import assert_array_equal

from workflow import InputError, Loader, training

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
v2 = pytest.importorskip("torchvision.transforms.v2")
painted = scenes.painted


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_dataset_works_in_a_dataloader_after_the_parent_has_read(painted, start):
    collate = training.TransformAndCollate(training.ShortestSide(), training.DetectionCollation())
    expected = [collate(painted.read([first, first + 1])) for first in range(0, 6, 2)]
    loader = torch.utils.data.DataLoader(
        painted, 2, sampler=range(6), num_workers=1, collate_fn=collate, timeout=100,
        multiprocessing_context=start,
    )  # fmt: skip
    torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)


def test_workers_augment_differently_and_follow_torchs_seed(painted):
    def widths(seed):
        torch.manual_seed(seed)
        collate = training.TransformAndCollate(training.Expand(1))
        loader = torch.utils.data.DataLoader(
            painted, 3, sampler=[0] * 6, num_workers=2, collate_fn=collate,
            multiprocessing_context="fork",
        )  # fmt: skip
        return [[sample.image.shape[1] for sample in batch] for batch in loader]

    one, other = widths(0)
    assert one != other and widths(0) == [one, other] != widths(1)


def test_tv_tensors_go_through_v2(painted):
    images, targets = training.TvTensorCollation()(painted[:1])
    image, target = v2.RandomHorizontalFlip(1)(images[0], targets[0])
    mirrored = training.Mirror(1)(painted[0])
    assert_array_equal(image.permute(1, 2, 0), mirrored.image)
    assert_array_equal(target["boxes"], mirrored.boxes)
    assert_array_equal(target["masks"], mirrored.masks)


@pytest.mark.parametrize(
    "kind",
    [
        training.SsdCollation,
        training.ClassificationCollation,
        training.SemanticCollation,
        training.DenseCollation,
    ],
)
def test_a_device_gives_the_same_values_as_tensors(painted, kind):
    samples = [training.Resize(32, 32)(sample) for sample in painted[:3]]
    batches = (kind(device=device)(samples) for device in (None, "cpu", "meta"))
    for array, tensor, elsewhere in zip(*batches, strict=True):
        if array is not None:
            assert_array_equal(tensor.numpy(), array, strict=True)
            assert (elsewhere.device.type, elsewhere.shape) == ("meta", array.shape)


def test_mask_rcnn_takes_the_batches_and_its_predictions_map_back(painted):
    torch.manual_seed(0)
    models = torchvision.models.detection
    backbone = torch.nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    model = models.MaskRCNN(
        backbone, painted.num_classes, min_size=64, max_size=64, box_detections_per_img=3,
        rpn_anchor_generator=models.anchor_utils.AnchorGenerator(((16,),), ((1,),)),
    )  # fmt: skip
    transform, collate = training.LargeScaleJitter(64, 64), training.DetectionCollation()
    images, targets = next(iter(Loader(painted, 2, transform=transform, collate=collate)))
    assert np.isfinite(sum(model(images, targets).values()).item())
    results = painted.to_coco_results(model.eval()(images), targets)
    assert len(results) == 6
    for result in results:
        stored = painted.by_id(result["image_id"])
        assert result["segmentation"]["size"] == [stored.height, stored.width]


def test_results_are_refused_after_a_resize_that_the_origin_knows_nothing_of(painted):
    images, targets = training.TvTensorCollation()(painted[:1])
    scores = {"scores": torch.ones(len(targets[0]["labels"]))}
    assert painted.to_coco_results([targets[0] | scores], targets)
    _, target = v2.Resize((30, 30))(images[0], targets[0])
    with pytest.raises(InputError, match="cannot be undone"):
        painted.to_coco_results([target | scores], [target])


ONE_RANK = """
import datetime, itertools, json, sys
import torch.distributed as distributed
import workflow

store, rendezvous, rank = sys.argv[1:]
options = {"collate": lambda samples: [sample.index for sample in samples], "load": ()}
dataset = workflow.open(store)
loader = workflow.Loader(dataset, 4, **options)
alone = workflow.Loader(dataset, 4, world_size=1, **options)
distributed.init_process_group(
    "gloo", rendezvous, datetime.timedelta(seconds=100), world_size=2, rank=int(rank)
)
epochs = [list(itertools.islice(loader, 9)) for _ in range(2)]
print(json.dumps([loader.rank, loader.world_size, len(loader), len(alone), epochs]))
distributed.barrier()
distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface is named for Linux")
def test_ranks_come_from_a_process_group_that_starts_after_the_loader(painted, tmp_path):
    command = [sys.executable, "-c", ONE_RANK, painted.location, (tmp_path / "group").as_uri()]
    stale = os.environ | {"RANK": "0", "WORLD_SIZE": "3", "GLOO_SOCKET_IFNAME": "lo"}
    with (
        subprocess.Popen([*command, "0"], env=stale, stdout=subprocess.PIPE) as one,
        subprocess.Popen([*command, "1"], env=stale, stdout=subprocess.PIPE) as other,
    ):
        results = [json.loads(each.communicate()[0].splitlines()[-1]) for each in (one, other)]
    assert [result[:4] for result in results] == [[0, 2, 3, 6], [1, 2, 3, 6]]
    for number in range(2):
        order = [sample.index for batch in Loader(painted).epoch(number) for sample in batch]
        steps = zip(*(result[4][number] for result in results), strict=True)
        assert [index for ours, theirs in steps for index in ours + theirs] == [*order, order[0]]
