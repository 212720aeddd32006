"""Train a small torchvision Mask R-CNN from random weights, and print its loss as it falls."""

import argparse
from itertools import islice

import torch
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import Conv2dNormActivation

import workflow
from workflow import training

SIDE, WIDTH, REPORT_EVERY = 128, 32, 20


def small_mask_rcnn(num_classes: int) -> MaskRCNN:
    layers = [(3, WIDTH, 3, 2), (WIDTH, WIDTH, 3, 2), (WIDTH, WIDTH, 3, 2), (WIDTH, WIDTH, 3, 1)]
    backbone = torch.nn.Sequential(*(Conv2dNormActivation(*layer) for layer in layers))
    backbone.out_channels = WIDTH
    return MaskRCNN(
        backbone,
        min_size=SIDE,
        max_size=SIDE,
        rpn_anchor_generator=AnchorGenerator(((16, 32, 64),), ((1.0,),)),
        rpn_post_nms_top_n_train=100,
        box_head=TwoMLPHead(WIDTH * 7 * 7, 128),
        box_predictor=FastRCNNPredictor(128, num_classes),
        box_batch_size_per_image=32,
        mask_head=MaskRCNNHeads(WIDTH, [WIDTH], 1),
        mask_predictor=MaskRCNNPredictor(WIDTH, WIDTH, num_classes),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="such as the one that `mask-workflow demo` makes")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    dataset = workflow.open(arguments.store)
    jitter = training.LargeScaleJitter(SIDE, SIDE, scale=(0.7, 1.4))
    loader = workflow.Loader(
        dataset,
        batch_size=4,
        transform=training.Compose([jitter, training.Mirror()]),
        collate=training.DetectionCollation(device=arguments.device),
    )
    model = small_mask_rcnn(dataset.num_classes).to(arguments.device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
    total = 0.0
    for step, (images, targets) in enumerate(islice(loader.forever(), arguments.steps), 1):
        loss = sum(model(images, targets).values())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        total += loss.item()
        if step % REPORT_EVERY == 0:
            print(f"step {step:4}: loss {total / REPORT_EVERY:.3f}", flush=True)
            total = 0.0
