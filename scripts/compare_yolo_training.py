"""Train YOLO11n-seg on synthetic shapes with Ultralytics' loader and with ours, and print mask AP.

Both read one YOLO folder, ours through stores made from it. Each model is validated both ways,
because Ultralytics draws masks slightly larger than their polygons, and a model learns that.
With --exact-masks pycocotools draws Ultralytics' masks. With --scaled the images are saved at the
training size, so that both loaders resample them once. With both, only the random draws differ.
"""

import argparse
import json
import os
import time
from pathlib import Path

import cv2
import numpy as np
from pycocotools import mask as coco_mask

import workflow

# Each class's number of corners.
SHAPES = {"triangle": 3, "square": 4, "disc": 24}
IMAGES = {"train": 256, "val": 128}
SIDE = 96


def draw_scene(random: np.random.Generator) -> tuple[np.ndarray, str]:
    """An image of one to three shapes in any colours, and the text of its label file."""
    height, width = random.integers(140, 200, 2)
    image = random.normal(random.integers(20, 90, 3), 8, (height, width, 3))
    image, lines = image.clip(0, 255).astype(np.uint8), []
    for radius in np.sort(random.uniform(22, 50, random.integers(1, 4)))[::-1]:
        index = random.integers(len(SHAPES))
        corners = list(SHAPES.values())[index]
        angles = random.uniform(0, 2 * np.pi) + np.arange(corners) * 2 * np.pi / corners
        centre = random.uniform(radius, (width - radius, height - radius))
        points = centre + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        colour = random.integers(110, 256, 3).tolist()
        cv2.fillPoly(image, [np.int32((points - 0.5) * 16)], colour, cv2.LINE_8, 4)
        lines.append(" ".join([str(index), *(f"{x:.6f}" for x in (points / (width, height)).flat)]))
    return image, "\n".join(lines)


def write_data(folder: Path, is_scaled: bool) -> None:
    random = np.random.default_rng(0)
    description = {split: f"images/{split}" for split in IMAGES} | {"names": list(SHAPES)}
    for split, count in IMAGES.items():
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for number in range(count):
            image, text = draw_scene(random)
            if is_scaled:
                factor = SIDE / max(image.shape)
                image = cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
            cv2.imwrite(str(folder / "images" / split / f"{number:04}.jpg"), image)
            (folder / "labels" / split / f"{number:04}.txt").write_text(text)
    (folder / "data.yaml").write_text(json.dumps(description))
    for split in IMAGES:
        workflow.run(folder / "data.yaml", folder / f"{split}.zarr", split=split, progress=False)
    (folder / "stores.yaml").write_text("train: train.zarr\nval: val.zarr\n")


def exact_mask(size: tuple, polygons: list, color: int, downsample_ratio: int) -> np.ndarray:
    """Stands in for Ultralytics' `polygon2mask`."""
    height, width = (side // downsample_ratio for side in size)
    rings = [(np.ravel(polygon) / downsample_ratio).tolist() for polygon in polygons]
    return color * coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(rings, height, width)))


def hooks(loader: str, folder: Path) -> tuple[dict, dict]:
    """The arguments of `train` and of `val` that choose the loader."""
    if loader != "ours":
        return {"data": folder / "data.yaml"}, {"data": folder / "data.yaml"}
    from workflow.integrations.ultralytics import SegmentationTrainer, SegmentationValidator

    data = {"data": folder / "stores.yaml"}
    return data | {"trainer": SegmentationTrainer}, data | {"validator": SegmentationValidator}


def trained(folder: Path, loader: str, seed: int, epochs: int) -> Path:
    """The last weights of a run. It is trained unless the folder has it."""
    from ultralytics import YOLO

    name = f"{loader}-{seed}-{epochs}"
    weights = folder / "runs" / name / "weights" / "last.pt"
    if not weights.with_name("done").exists():
        started = time.process_time()
        YOLO("yolo11n-seg.yaml").train(
            **hooks(loader, folder)[0], seed=seed, epochs=epochs, close_mosaic=epochs // 5,
            imgsz=SIDE, batch=16, nbs=16, val=False, save=False, plots=False, device="cpu",
            project=folder / "runs", name=name, exist_ok=True,
        )  # fmt: skip
        weights.with_name("done").touch()
        print(f"{name}: {time.process_time() - started:.0f} CPU seconds", flush=True)
    return weights


def mask_and_box_ap(folder: Path, weights: Path, loader: str) -> tuple[float, float]:
    from ultralytics import YOLO

    options = {"device": "cpu", "plots": False, "project": folder / "runs", "exist_ok": True}
    metrics = YOLO(weights).val(**hooks(loader, folder)[1], **options)
    return metrics.seg.map, metrics.box.map


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the data and the runs, which are reused")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--exact-masks", action="store_true")
    parser.add_argument("--scaled", action="store_true", help="for a new folder")
    arguments = parser.parse_args()
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}

    folder = arguments.folder.resolve()
    if not (folder / "stores.yaml").exists():
        write_data(folder, arguments.scaled)
    loaders = ["Ultralytics", "ours"]
    if arguments.exact_masks:
        import ultralytics.data.utils

        ultralytics.data.utils.polygon2mask, loaders[0] = exact_mask, "Ultralytics-exact"
    runs = {
        loader: [trained(folder, loader, seed, arguments.epochs) for seed in range(arguments.seeds)]
        for loader in loaders
    }
    print("| Validated with | Trained with | Mask AP | Box AP |\n|---|---|---|---|")
    for validated in loaders:
        for loader in loaders:
            found = np.array([mask_and_box_ap(folder, each, validated) for each in runs[loader]])
            masks, boxes = (f"{x.mean():.3f} ({x.min():.3f} to {x.max():.3f})" for x in found.T)
            print(f"| {validated} | {loader} | {masks} | {boxes} |", flush=True)
